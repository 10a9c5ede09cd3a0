"""`rollyard report`, and the report that ends a run."""

import re
import shutil

import pytest

from rollyard.core.errors import EnvError, InputError
from rollyard.infra.stores import open_store
from rollyard.tasks.reports import publishing
from rollyard.tasks.reports.html_page import render
from rollyard.tasks.reports.publishing import select
from rollyard.tasks.reports.report_data import build_report
from rollyard.tasks.reports.sections import time_spent
from rollyard.tasks.runs.garbage_collection import collect
from rollyard.tasks.runs.verification import verify
from tests.support.pipelines import ENVS, ROOT, command, flip_a_bit, stored_run
from tests.support.scored_runs import failed_group, seeds, written


def test_a_group_a_pattern_and_a_run_make_one_page(bucket, tmp_path):
    runs = seeds(bucket, "slow", [1, 2, 3])
    seeds(bucket, "fast", [4, 5, 6], "agent.gamma=0.5")
    failed_group(bucket, "slow", [*(run.name for run in runs), "slow-3"])

    arguments = ("report", "slow", "fast-*", "slow-0", "--store", bucket)
    result, _ = command(*arguments, "--json", cwd=tmp_path)
    assert result["report"] == str(tmp_path / "report.html")
    assert [
        (row["best"], row["best_interval"], row["best_seeds"]) for row in result["recipes"]
    ] == [
        (5, pytest.approx([1.742, 8.258], abs=0.001), 3),
        (2, pytest.approx([-1.258, 5.258], abs=0.001), 3),
    ]
    assert result["improvements"][0]["probability"] == 1 and list(result["unscored"]) == ["slow-3"]
    assert result["winner"] is result["improvements"][0]["winner"] is None

    text, _ = command(*arguments, "--goal", "MIN", "--out", f"{bucket}/pages/", cwd=tmp_path)
    assert text.startswith("ppo gamma=0.99 on Maze-v0") and "slow-3 is not scored" in text
    assert "The seeds do not show which recipe is the best" in text
    assert b"less <b>return</b> is better" in open_store(bucket).read("pages/report.html")


def test_bad_input_is_named_and_no_file_of_the_user_s_is_replaced(store, tmp_path):
    written(store, "maze")
    (tmp_path / "report.html").write_text("mine")
    _, errors = command("report", "maze", "--store", store, status=2, cwd=tmp_path)
    assert "is not a report" in errors and errors.count("\n") == 1
    assert (tmp_path / "report.html").read_text() == "mine"
    for word, message in [
        ("mace", "Did you mean maze"),
        ("x*", "matches x"),
        ("../x", "cannot be"),
    ]:
        with pytest.raises(InputError, match=message):
            select(open_store(store), [word])
    with pytest.raises(InputError, match=r"must end in \.html"):
        publishing.destination(str(store / "maze/run.json"))
    with pytest.raises(InputError, match="lacks a bucket"):
        publishing.destination("s3://page.html")
    folder, name = publishing.destination(str(store))
    assert (folder.uri, name) == (str(store), "report.html")


def test_runs_of_every_old_format_are_reported_without_heavy_libraries(store, tmp_path):
    for number in (1, 2, 3):
        [folder] = (ROOT / f"tests/fixtures/format-{number}").iterdir()
        shutil.copytree(folder, store / f"format-{number}")
        publishing.publish_run(stored_run(store, f"format-{number}"))
    _, imports = command("report", "format-*", "--store", store, cwd=tmp_path, PYTHONVERBOSE=1)
    loaded = re.findall(r"^import '(\w+)'", imports, re.MULTILINE)
    assert "jinja2" in loaded and not {"keras", "tensorflow", "prefect"} & set(loaded)
    found = build_report(*select(open_store(store), ["format-*"]))
    scores = {result.name: result.score("return") for result in found.results}
    assert scores["format-2"] is None and scores["format-1"] < 0 <= scores["format-3"]
    assert [len(result.curve("return")) for result in found.results] == [1, 0, 1]
    assert all(own.seconds["train"] > 0 for own in time_spent.timings(found))


def test_a_run_ends_with_a_report_that_verify_and_gc_leave_alone(unbroken, store):
    shutil.copytree(unbroken.uri, store / unbroken.run)
    (store / unbroken.run / "report.json").write_text("damaged")
    page, run = store / unbroken.run / "report.html", stored_run(store, unbroken.run)
    assert f"<b>{unbroken.mean_return:.4g}</b>" in page.read_text()
    [timed] = time_spent.timings(build_report("", [run], {}))
    assert {time_spent.STARTING, "train", "evaluate", "snapshot", "rollout"} <= timed.seconds.keys()
    whole = (run.state.time - run.log.read(0).time).total_seconds()
    assert sum(timed.seconds.values()) == pytest.approx(whole)
    page.write_text("edited")
    collect(open_store(store), [run], hours=0, dry_run=False)
    assert verify(run).problems == [] and len(list(store.glob("*/report.*"))) == 2


def test_a_run_s_cache_says_what_its_records_do_and_is_ignored_when_in_doubt(unbroken, store):
    def page():
        found = build_report("", [stored_run(store, unbroken.run)], {})
        return render(found).partition(b"<footer")[0]

    folder = shutil.copytree(unbroken.uri, store / unbroken.run)
    (folder / "evaluations").rename(store / "aside")
    from_cache = page()
    stored_run(store, unbroken.run).update(lambda state: state.but(owner="a later entry"))
    assert b"Evaluation return" in from_cache and b"There is none yet" in page()
    max(folder.glob("log/*.json")).unlink()
    flip_a_bit(folder / "report.json")
    assert b"There is none yet" in page()
    (store / "aside").rename(folder / "evaluations")
    assert page() == from_cache


def test_a_failed_run_has_a_report_with_its_error(run, store):
    with pytest.raises(EnvError):
        run(f"env.id={ENVS}:Faulty", "env.kwargs.fault=raise", name="bad")
    assert "cannot reach" in (store / "bad/report.html").read_text()


def test_a_report_that_cannot_be_written_does_not_fail_the_run(run, store, meter, caplog):
    meter.hooks[200] = (store / "blocked/report.html").mkdir
    assert run("steps=400", name="blocked").status == "completed"
    assert "No report was written: Cannot use" in caplog.text
