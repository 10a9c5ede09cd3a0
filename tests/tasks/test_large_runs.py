"""What an operation asks of the store and of memory does not grow with the run."""

import shutil
import tracemalloc
from collections import Counter

import numpy as np
import pytest

import rollyard
from rollyard.core.errors import DamagedError, StoreError
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.records import array_trees, commits, metrics
from rollyard.tasks.records.append_log import AppendLog, slot_key
from rollyard.tasks.records.caches import REPORT_CACHE, SUMMARY_CACHE, read_cache
from rollyard.tasks.records.commits import Manifest, Record, commit, sha256, write_files
from rollyard.tasks.reports import run_results
from rollyard.tasks.reports.publishing import publish_run
from rollyard.tasks.reports.run_results import CachedResult
from rollyard.tasks.runs.lookup import RunIndex
from rollyard.tasks.runs.run_summary import cache_summary, summarize, summarize_all, summarize_store
from tests.support.pipelines import stored_run
from tests.support.scored_runs import written


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(commits, "LARGE", 1000)
    return {"big": np.arange(3 * 10**6).reshape(1000, -1), "turned": np.eye(3, 2).T}


def stored_in(uri, arrays):
    folder = open_store(uri)
    return commit(folder, Manifest(files=write_files(folder, {"arrays": arrays})))


def test_a_large_file_has_the_bytes_of_a_small_one_and_is_checked_in_pieces(any_store, large):
    stored = stored_in(any_store, large)
    assert stored.manifest.files["arrays"].sha256 == sha256(array_trees.pack_arrays(large))
    loaded = stored.arrays("arrays")
    np.testing.assert_equal(loaded, large)
    assert loaded["big"].flags.writeable

    tracemalloc.start()
    try:
        stored.verify()
        assert tracemalloc.get_traced_memory()[1] < large["big"].nbytes / 4
    finally:
        tracemalloc.stop()
    stored.folder.write("arrays", array_trees.pack_arrays(large | {"turned": np.eye(2, 3) + 1}))
    with pytest.raises(DamagedError, match="does not match its checksum"):
        stored.arrays("arrays")


def test_a_temporary_folder_that_cannot_be_used_is_named(store, large, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(store / "missing"))
    with pytest.raises(StoreError, match="Set TMPDIR"):
        stored_in(store, large)


def test_rounds_and_summaries_never_go_through_all_evaluations(run, store, monkeypatch):
    listed, read = [], []
    names, scan = Store.names, Store.scan
    monkeypatch.setattr(Store, "names", lambda self: listed.append(self.name) or names(self))
    summary = run("evaluate={every: 60, episodes: 1}", "stop.target_return=1e9", "snapshot.keep=2")
    assert len(list(store.glob("*/evaluations/*"))) > 20
    assert listed.count("evaluations") == 1  # for the report

    monkeypatch.setattr(Store, "scan", lambda self, *rest: read.append(self) or scan(self, *rest))
    stored = stored_run(store, summary.run)
    assert len(stored.ranking()) <= 3 and summarize(stored) == summary
    assert sum("/evaluations/" in folder.uri for folder in read) <= 3

    listed.clear()
    rollyard.load_policy(f"{summary.run}@latest", store=store)
    assert "evaluations" not in listed


def test_one_more_round_reads_only_the_end_of_a_run_and_reports_all_of_it(run, store, monkeypatch):
    monkeypatch.setattr(run_results, "MOST_POINTS", 12)
    brief = ["evaluate={every: 64, episodes: 1}", "rollout.episodes=1", "env.time_limit=4"]
    run(*brief, f"steps={64 * 40}", name="long")
    read, scan = set(), Store.scan

    def noting(self, key, consume):
        read.add(f"{self.path}/{key}".partition("/long/")[2])
        return scan(self, key, consume)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "scan", noting)
        run(*brief, f"steps={64 * 41}", name="long")
        stored_run(store, "long").evaluations()
    files = Counter(key.partition("/")[0] for key in read)
    assert files["log"] <= 20 and files["evaluations"] <= 10 and files["metrics"] <= 18

    folder = open_store(store) / "long"
    extended = read_cache(folder, REPORT_CACHE, CachedResult)
    folder.delete(REPORT_CACHE)
    publish_run(stored_run(store, "long"))
    whole = read_cache(folder, REPORT_CACHE, CachedResult)
    assert extended.evaluations == whole.evaluations and len(whole.evaluations) >= 40
    assert extended.spent.seconds == pytest.approx(whole.spent.seconds)


def test_times_that_a_resume_has_redone_count_once(store):
    run = written(store, "run")  # four rounds of 2 s, and the last one's checkpoint
    publish_run(run)
    for step, seconds in {400: 10, 500: 100}.items():
        metrics.publish(run.folder, step, [metrics.row(step, time={"collect": seconds})])
    run.update(lambda state: state.but(owner="a later entry"))
    publish_run(run)
    assert read_cache(run.folder, REPORT_CACHE, CachedResult).spent.training["collect"] == 116


@pytest.mark.parametrize("length", [99, 100, 101, 301, 4000])
@pytest.mark.parametrize("missing", [(), (100,), (300, 700)])
def test_the_end_of_a_log_is_found_whatever_is_missing(store, length, missing):
    store.mkdir()
    data = Record().encode()
    for slot in {*range(length - 1)} - {*missing} | {length - 1}:
        (store / slot_key(slot)).write_bytes(data)
    assert AppendLog(open_store(store), Record).length == length


def test_a_long_log_whose_end_is_damaged_falls_back_as_far_as_it_must(store):
    store.mkdir()
    first = Record()
    for slot in range(150):
        (store / slot_key(slot)).write_bytes(b"damaged" if slot else first.encode())
    log = AppendLog(open_store(store), Record)
    assert (log.length, log.head) == (150, first)


def requests_to(store):
    """A list that gains the name of each of S3's operations from now on."""
    made = []
    events = store.backend._s3.meta.events
    events.register("before-call.s3", lambda model, **_: made.append(model.name))
    return made


def test_a_long_log_on_s3_is_opened_without_listing_all_of_it(bucket, monkeypatch):
    monkeypatch.setattr("rollyard.tasks.records.append_log._FEW_SLOTS", 4)
    folder, listed = open_store(bucket), []
    for slot in range(50):
        folder.create(slot_key(slot), Record().encode())
    events = folder.backend._s3.meta.events
    events.register(
        "after-call.s3.ListObjectsV2", lambda parsed, **_: listed.append(parsed["KeyCount"])
    )
    made = requests_to(folder)
    assert AppendLog(folder, Record).length == 50
    assert listed == [4, 2] and len(made) == 10


def test_listing_costs_one_request_for_each_completed_run(bucket):
    store = open_store(bucket)
    for name in ("a", "b", "b~2"):
        publish_run(written(bucket, name))
    expected = summarize_all(RunIndex(store).all())
    made = requests_to(store)
    assert summarize_store(store) == expected
    assert made == ["ListObjectsV2", *["GetObject"] * 3]
    assert [summary.run for summary in expected] == ["a", "b~1", "b"]


def test_a_listing_follows_a_run_that_is_copied_or_resumed(unbroken, store):
    def statuses():
        listed = summarize_store(open_store(store))
        assert listed == summarize_all(RunIndex(open_store(store)).all())
        return [summary.status for summary in listed]

    assert (shutil.copytree(unbroken.uri, store / "copy") / SUMMARY_CACHE).exists()
    assert statuses() == ["completed"]
    outdated = stored_run(store, "copy")
    summary = summarize(outdated)
    stored_run(store, "copy").update(lambda state: state.but(status="failed"))
    assert statuses() == ["failed"]
    cache_summary(outdated, summary)  # by a parent that was slow to end
    assert statuses() == ["failed"]
