"""What an operation asks of the store and of memory does not grow with the run."""

import tracemalloc

import numpy as np
import pytest

import rollyard
from rollyard.core.errors import DamagedError, StoreError
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.records import array_trees, commits
from rollyard.tasks.records.commits import Manifest, commit, sha256, write_files
from rollyard.tasks.runs.run_summary import summarize
from tests.support.pipelines import stored_run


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
