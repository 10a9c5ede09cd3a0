"""The gate on data that moves."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

import rollyard
from rollyard import InputError
from rollyard.cli import model_output
from rollyard.envs.portable import file_accesses
from rollyard.infra.stores import open_store
from rollyard.tasks.records.commits import sha256
from rollyard.tasks.records.model_registry import Model
from rollyard.tasks.registry import retraining
from tests.support.gate_policies import ask, gate_of, shelve
from tests.support.moving_data import HERE, STOCKING, Shop
from tests.support.pipelines import ROOT, command, config_of, stored_run

DEMAND = {"january.csv": "0.55", "march.csv": "1", "april.csv": "2", "lull.csv": "0"}
SHOP = [
    f"env={{id: '{HERE}:Shop', count: 1, kwargs: {{demand: january.csv}}}}",
    "agent={kind: toy, n_steps: 4}",
    "prefill.steps=4",
    "steps=8",
    "evaluate={every: 8, episodes: 2}",
    "rollout={episodes: 1, videos: 0}",
]
FEW = "gate={episodes: 20, max_episodes: 40}"


def on(month):
    return f"gate.env.kwargs.demand={month}.csv"


def write_data(folder):
    for name, demand in DEMAND.items():
        (folder / name).write_text(demand)
        os.utime(folder / name, (0, 0))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("shop")
    write_data(home)
    with contextlib.chdir(home):
        return rollyard.run(*SHOP, store=home / "runs").snapshot


@pytest.fixture
def stocking(store, trained, tmp_path, monkeypatch):
    """Makes a snapshot that stocks an amount. The model `shop` has one that stocks nothing."""

    def snapshot(amount, twin=0):
        return shelve(store, trained, STOCKING[amount][twin], "env.metrics=null")

    write_data(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROLLYARD_STORE", str(store))
    assert promote(snapshot(0)).version == 1
    return snapshot


def promote(ref, *settings):
    return rollyard.promote(ref, FEW, *settings, model="shop")


def demand_of(summary):
    return summary.env["kwargs"]["demand"]


def test_a_gain_on_todays_data_is_credited_recorded_and_moves_the_model(stocking, store):
    tuned = stocking(1)
    assert rollyard.compare(tuned, "model:shop", FEW).difference == pytest.approx(1)
    today = rollyard.compare(tuned, "model:shop", FEW, on("march"))
    assert today.difference == pytest.approx(10)
    assert demand_of(rollyard.models("shop")) == "january.csv"

    verdict = promote(tuned, on("march"))
    assert (verdict.version, verdict.difference) == (2, pytest.approx(10))
    assert verdict.inputs == {"march.csv": sha256(b"1")} and demand_of(verdict) == "march.csv"
    assert [path.read_text() for path in store.glob("_models/shop/inputs/*/march.csv")] == ["1"]
    text, _ = command("models", "shop")
    assert "has moved to another env.kwargs" in text and 'kwargs.demand="march.csv"' in text

    later = promote(stocking(0, twin=1))
    assert (demand_of(later), later.difference) == ("march.csv", pytest.approx(-10))
    assert promote(stocking(2), on("lull")).verdict == "reject"
    rollyard.rollback("shop")
    assert demand_of(rollyard.models("shop")) == "march.csv"


def test_the_environment_moves_without_a_new_version_only_if_the_model_is_named(stocking, caplog):
    assert promote(stocking(0)).repeated and "another gate.env" not in caplog.text
    assert promote(stocking(0), on("march")).repeated
    assert "promoted with another gate.env, and is not judged again" in caplog.text
    assert demand_of(rollyard.models("shop")) == "january.csv"
    with pytest.raises(rollyard.RollyardError, match=r"missing\.csv"):
        promote("model:shop", on("missing"))

    moved = promote("model:shop", on("march"))
    assert (moved.production, moved.inputs) == (1, {"march.csv": sha256(b"1")})
    assert promote("model:shop", on("march")).repeated
    model = rollyard.models("shop")
    assert [event.action for event in model.history] == ["promote", "move"]
    assert (demand_of(model), model.history[-1].record) == ("march.csv", moved.record)
    assert promote(stocking(1)).difference == pytest.approx(10)


def test_no_change_of_the_environment_gives_a_candidate_another_chance(
    stocking, monkeypatch, caplog
):
    first = promote(stocking(2))
    assert first.verdict == "reject"
    assert "To ask again, train a new one" in model_output.promotion(first).plain
    assert rollyard.compare(stocking(2), "model:shop", FEW, on("april")).verdict == "promote"
    promote("model:shop", on("april"))

    shutil.copy("january.csv", "renamed.csv")
    Path("january.csv").write_text("2")
    monkeypatch.setattr(Shop, "watcher", pytest.fail)
    for settings in [
        [],
        [on("january")],
        [on("renamed")],
        [on("april")],
        ["gate.env.kwargs.salt=4"],
    ]:
        again = promote(stocking(2), *settings)
        assert again == first.but(repeated=True)
    assert "judged with another gate.env, and that verdict stands" in caplog.text


def test_an_ask_that_was_stopped_undecided_goes_on_only_as_it_began(stocking, monkeypatch):
    def stop_at_the_second_look(seed):
        seen.add(seed)
        if len(seen) > 20:
            raise KeyboardInterrupt

    seen, tie = set(), stocking(0, twin=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Shop, "watcher", stop_at_the_second_look)
        promote(tie, on("march"))
    for settings in [[], [on("april")], [on("march"), "gate.env.kwargs.salt=4"]]:
        with pytest.raises(InputError, match=r"begun to judge .* with another env\.kwargs"):
            promote(tie, *settings)
    Path("march.csv").write_text("2")
    with pytest.raises(InputError, match=r"begun to judge .* with another march\.csv"):
        promote(tie, on("march"))
    Path("march.csv").write_text("1")
    verdict = promote(tie, on("march"))
    assert verdict.verdict == "inconclusive" and seen < set(verdict.seeds)


@pytest.mark.parametrize(
    ("data", "edit", "named"),
    [
        ("os.environ['MONTH'] + '.csv'", "os.environ['MONTH'] = 'april'", "april.csv, march.csv"),
        ("DATA_FILE", "DATA_FILE = 'april.csv'", "__main__:DATA_FILE"),
        ("'march.csv'", "def make(**_): return Shop('april.csv')", "__main__:make"),
        ("'march.csv'", "os.environ['SALT'] = '4'", "${env:SALT}"),
    ],
)
def test_a_stopped_ask_is_held_to_its_code_variables_and_files(
    stocking, monkeypatch, data, edit, named
):
    def stop_at_the_second_look(seed):
        seen.add(seed)
        if len(seen) > 20:
            raise KeyboardInterrupt

    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
    monkeypatch.setenv("MONTH", "march")
    monkeypatch.setenv("SALT", "0")
    vars(main).update(os=os, Shop=Shop, DATA_FILE="march.csv")
    exec(f"def make(**_): return Shop({data})", vars(main))
    seen, tie = set(), stocking(0, twin=1)
    env = {"gate.env": {"id": "__main__:make", "kwargs": {"salt": "${env:SALT}"}}}
    monkeypatch.setattr(Shop, "watcher", stop_at_the_second_look)
    with pytest.raises(KeyboardInterrupt):
        promote(tie, env)
    monkeypatch.setattr(Shop, "watcher", None)
    monkeypatch.setattr(file_accesses, "_logs", {})  # as in a new process
    exec(edit, vars(main))
    with pytest.raises(InputError, match=f"with another {re.escape(named)}, and can only"):
        promote(tie, env)


def test_of_two_asks_at_once_on_other_data_only_the_first_to_look_counts(stocking, monkeypatch):
    def ask_meanwhile(seed):
        seen.add(seed)
        if len(seen) > 20 and Shop.watcher:
            monkeypatch.setattr(Shop, "watcher", None)
            arguments = ["promote", candidate, "--model", "shop", FEW, on("april")]
            errors.append(command(*arguments, cwd=Path.cwd(), status=2)[1])

    seen, errors, candidate = set(), [], stocking(2)
    Path("even.csv").write_text("1")
    monkeypatch.setattr(Shop, "watcher", ask_meanwhile)
    assert promote(candidate, on("even")).verdict == "inconclusive"
    assert "has begun to judge" in errors[0]


def test_new_data_that_changes_while_the_gate_plays_gives_no_verdict(stocking, monkeypatch):
    def edit(_):
        monkeypatch.setattr(Shop, "watcher", None)
        subprocess.run("echo 2 > march.csv", shell=True, check=True)

    monkeypatch.setattr(Shop, "watcher", edit)
    with pytest.raises(InputError, match=r"march\.csv changed while the gate played"):
        promote(stocking(1), on("march"))


def test_a_schedule_judges_on_its_runs_data_unless_the_gate_names_other(stocking, store):
    recipe = [*SHOP, "env.kwargs.demand=march.csv", "init_from=model:shop"]
    rollyard.run(*recipe, name="night")
    model, gate = Model(open_store(store), "shop"), gate_of("max_episodes=20")
    retraining.require_fit(config_of(*recipe), model, gate)
    judged = retraining.judge(stored_run(store, "night"), model, gate).comparison.manifest
    assert list(judged.inputs) == ["march.csv"]

    tuned = shelve(store, stocking(2), 4, "env.metrics=null", "env.kwargs.demand=march.csv")
    held_out = ask(store, tuned, "env.kwargs.demand=april.csv", model="shop", unattended=True)
    assert held_out.version and list(held_out.comparison.manifest.inputs) == ["april.csv"]
    with pytest.raises(rollyard.RollyardError, match=r"missing\.csv"):
        retraining.require_fit(config_of(*recipe), model, gate_of("env.kwargs.demand=missing.csv"))


def test_bad_changes_of_the_environment_are_refused_and_record_nothing(stocking, store):
    candidate = stocking(1)
    before = open_store(store).files()
    for setting, message in [
        ("env.kwargs.demand=march.csv", "write gate.env.KEY=VALUE"),
        ("gate.env.action_repeat=2", "gate.env.action_repeat: a policy is judged as it is served"),
        ("gate.env.wrappers=a:b", "gate.env.wrappers: a policy is judged as it is served"),
    ]:
        with pytest.raises(InputError, match=re.escape(message)):
            promote(candidate, setting)
    assert open_store(store).files() == before


def test_a_model_of_format_4_moves_on(store):
    shutil.copytree(ROOT / "tests/fixtures/format-4", store)
    settings = {"gate.env.time_limit": 3, "gate.episodes": 10}
    moved = rollyard.promote("model:swing", settings, model="swing", store=store)
    assert moved.candidate.metrics["length"] == 3
    assert rollyard.models("swing", store=store).env["time_limit"] == 3
