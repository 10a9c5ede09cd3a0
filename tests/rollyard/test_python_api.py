"""Reading and looking after a store from Python."""

import json
import math
import shutil
from pathlib import Path

import pandas as pd
import pytest

import rollyard
import rollyard.flows.pipeline  # in a test, this import of Prefect would remove caplog's handler
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.records.metrics import read_rows
from tests.support.pipelines import ROOT, TOY, command, flip_a_bit
from tests.support.scored_runs import written

FIXTURES = ROOT / "tests/fixtures"


def copy_to(store, folder):
    opened = open_store(store)
    for path in filter(Path.is_file, folder.rglob("*")):
        opened.write(str(path.relative_to(folder)), path.read_bytes())


@pytest.fixture
def mixed(store):
    written(store, "maze")
    written(store, "failed", "agent.kind=dqn", status="failed", error="<script>$x$</script>")
    written(store, "pole", "env.id=CartPole-v1")
    return store


def test_curves_and_evaluations_go_into_a_dataframe_from_any_store(unbroken, any_store):
    copy_to(any_store, Path(unbroken.uri).parent)
    run = rollyard.open_run(unbroken.run, store=any_store)
    curves, evaluations = pd.DataFrame(run.curves()), pd.DataFrame(run.evaluations())
    assert curves.step.is_unique and curves.step.is_monotonic_increasing
    stored = read_rows(open_store(unbroken.uri))
    for column in ("episode/return", "evaluation/return"):
        expected = {row["step"]: row[column] for row in stored if column in row}
        assert expected and curves.set_index("step")[column].dropna().to_dict() == expected
    assert evaluations.set_index("step").mean_return.to_dict() == expected
    assert (evaluations.interval_low <= evaluations.mean_return).all()
    assert list(evaluations.snapshot[evaluations.is_best]) == [run.summary().snapshot]
    assert set(curves.run) == {unbroken.run} and run.config()["steps"] == 1300


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_every_run_of_an_old_format_has_tables(folder):
    for summary in (summaries := rollyard.list_runs(store=folder)):
        run = rollyard.open_run(summary.run, store=folder)
        curves, evaluations = pd.DataFrame(run.curves()), pd.DataFrame(run.evaluations())
        assert 0 < curves.step.max() <= summary.steps and curves["episode/return"].notna().any()
        if not summary.snapshot:  # it was stopped in its first round
            assert evaluations.empty
            continue
        assert list(curves["evaluation/return"].dropna()) == list(evaluations.mean_return)
        assert evaluations.is_best.sum() == 1 and evaluations.is_current.all()
    assert summaries


def test_a_group_s_rows_name_their_run_and_recipe():
    store = FIXTURES / "format-4"
    [group] = rollyard.list_groups(store=store, agent="ppo")
    rows = pd.DataFrame(rollyard.open_run("group", store=store).evaluations())
    assert set(zip(rows.run, rows.seed, strict=True)) == {(run.run, run.seed) for run in group.runs}
    assert "recipe" in rows and rollyard.show("group", store=store) == group
    assert rollyard.list_groups(store=store, agent="sac") == []


def test_an_open_run_reads_what_came_since_and_leaves_out_damage(run, store, caplog):
    opened = rollyard.open_run(run("steps=400").run, store=store)
    assert len(opened.evaluations()) == 1
    result = run("steps=800")
    assert len(opened.evaluations()) == 2 and opened.summary() == result
    Path(result.uri, "metrics/000000000800_evaluation.jsonl").write_text("{")
    assert sum("evaluation/return" in row for row in opened.curves()) == 1
    assert "is damaged" in caplog.text


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        ({}, ["maze", "failed", "pole"]),
        ({"env": "cartpole"}, ["pole"]),
        ({"agent": "PPO", "env": "Maze-v0"}, ["maze"]),
        ({"status": "failed"}, ["failed"]),
        ({"agent": "pp"}, []),
    ],
)
def test_runs_are_filtered_by_environment_agent_and_status(mixed, wanted, names):
    assert [run.run for run in rollyard.list_runs(store=mixed, **wanted)] == names


def test_the_command_shows_and_filters_by_them_too(mixed):
    head, row = command("list", "--agent", "dqn", "--store", mixed)[0].splitlines()
    assert head.split()[4:6] == ["env", "agent"] and row.split()[3:5] == ["Maze-v0", "dqn"]
    _, errors = command("list", "--status", "complete", "--store", mixed, status=2)
    assert "Did you mean completed?" in errors


def test_a_filter_costs_no_request(mixed, monkeypatch):
    keys, read = [], Store.read
    monkeypatch.setattr(Store, "read", lambda self, key: keys.append(key) or read(self, key))
    rollyard.list_runs(store=mixed)
    unfiltered = len(keys)
    rollyard.list_runs(store=mixed, env="maze", agent="ppo", status="completed")
    assert len(keys) == 2 * unfiltered > 0


def test_users_text_stays_text_in_a_notebook(mixed):
    written(mixed, "odd", "env.id='<img src=x>'")
    summary = rollyard.show("failed", store=mixed)._repr_html_()
    assert "&lt;script&gt;$x$" in summary and "<script" not in summary
    listed = rollyard.list_runs(store=mixed)._repr_html_()
    assert "&lt;img" in listed and "<img" not in listed
    frame = rollyard.report("*", store=mixed, out=None)._repr_html_()
    assert frame.count("<") == 2 and 'sandbox="allow-downloads"' in frame


def test_a_report_is_what_the_command_prints(mixed, tmp_path):
    out = tmp_path / "page.html"
    made = rollyard.report("maze", "failed", store=mixed, out=out)
    assert (
        made.report == str(out) and out.read_text() == made.html and [*made.unscored] == ["failed"]
    )
    printed, _ = command("report", "maze", "failed", "--store", mixed, "--out", out, "--json")
    assert printed == json.loads(made.model_dump_json())


def test_check_tries_a_run_or_a_group_and_creates_neither(store):
    found = rollyard.check(*TOY, store=store)
    assert (found.would, found.repeatable, found.config["steps"]) == ("start", True, 1300)
    group = rollyard.check(*TOY, seeds=[3, 4], store=store)
    assert [run.config["seed"] for run in group.runs] == [3, 4]
    assert rollyard.list_runs(store=store) == [] and "cartpole" in rollyard.presets()


def test_the_check_of_a_group_keeps_an_infinite_value_in_its_json(store):
    group = rollyard.check(*TOY, "env.kwargs.horizon=.inf", seeds=[3], store=store)
    [run] = group.model_dump(mode="json")["runs"]
    assert run["config"]["env"]["kwargs"]["horizon"] == math.inf


def test_verify_gc_and_cancel(unbroken, store):
    folder = Path(shutil.copytree(unbroken.uri, store / unbroken.run))
    assert rollyard.verify(unbroken.run, store=store).ok
    assert rollyard.cancel(unbroken.run, store=store).status == "completed"
    (left := folder / "pulses/0123456789ab.json").parent.mkdir(exist_ok=True)
    left.write_text("{}")
    assert rollyard.gc(store=store).removed == []
    assert rollyard.gc(unbroken.run, older_than=0, store=store).removed == [str(left)]
    flip_a_bit(next(folder.glob("snapshots/*/weights.safetensors")))
    found = rollyard.verify(unbroken.run, store=store)
    assert not found.ok and "weights.safetensors" in found.problems[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: rollyard.open_run("mase", store=store), "Did you mean maze?"),
        (lambda store: rollyard.report(store=store), "Name the runs"),
        (lambda store: rollyard.report("maze", goal="up", store=store), "max or min"),
        (lambda store: rollyard.gc(older_than=-1, store=store), "0 hours or more"),
    ],
)
def test_bad_input_is_refused(mixed, call, message):
    with pytest.raises(rollyard.InputError, match=message):
        call(mixed)
