"""What is checked before a run starts, and which run a command means."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import rollyard
from rollyard import InputError
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.fingerprint import code_fingerprint
from tests.support.pipelines import ENVS, PPO, stored_run

SPACED = f"env.id={ENVS}:Spaced"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.id=CartPol-v1"], "unknown environment CartPol-v1.*CartPole"),
        (["env.id=no_such_module:Env"], "cannot import no_such_module"),
        (["env.id=envs/mine.py:Env"], "no .py"),
        ([f"env.id={ENVS}:Wakl"], "has no Wakl. Did you mean Walk"),
        ([f"env.id={ENVS}:not_an_environment"], "must return a gymnasium.Env"),
        (["env.id=CartPole-v1", "env.kwargs.gravty=1"], "cannot build.*gravty"),
        (["env.wrappers=[gymnasium.wrappers.ClipAction]"], "env.wrappers: write .* with a colon"),
        (["env.kwargs.token=${env:NOT_SET_ANYWHERE}"], "NOT_SET_ANYWHERE is not set"),
        ([SPACED, "env.kwargs.observation=text"], "space Text at name is not supported"),
        ([SPACED, "env.kwargs.action=text"], "action space Text.* at name is not supported"),
        ([*PPO, SPACED, "env.kwargs.observation=huge"], "the limit is 100,000"),
        ([SPACED, "env.action_mask=mask"], "env.action_mask: the observation has no mask"),
        ([SPACED, "env.kwargs.mask=[1, 1]", "env.action_mask=legal.now"], "has 2 entries"),
        ([f"evaluate.env.id={ENVS}:Spaced"], "does not fit evaluate.env"),
        ([f"env.id={ENVS}:UnsavableWalk"], "cannot be saved"),
        ([f"env.id={ENVS}:ForgetfulWalk"], "After set_state, the environment goes on differently"),
        ([f"env.id={ENVS}:MisfitWalk"], "set_state failed: TypeError.*env.restore=replay"),
        ([*PPO, "agent.batch_size=65"], "agent.batch_size: 65 is more than the 64"),
        (["init_from=nobody"], "init_from: There is no run nobody"),
    ],
)
def test_bad_input_is_refused_before_anything_is_stored(run, store, overrides, message):
    with pytest.raises(InputError, match=message):
        run(*overrides)
    assert not store.exists()


@pytest.mark.parametrize(
    "name", ["..", "../up", "/abs", "a/b", "a\\b", "", "a@b", "_x", "x" * 300, "a\n"]
)
def test_a_name_cannot_leave_the_store(run, tmp_path, name):
    with pytest.raises(InputError, match="cannot be a run's name"):
        run(name=name)
    assert list(tmp_path.iterdir()) == []


def test_a_change_that_affects_learning_is_refused_with_the_difference(run):
    run(name="mine")
    with pytest.raises(
        InputError, match=r"agent.n_steps was 16 and is now 8; seed was 0 and is now 1"
    ):
        run("seed=1", "agent.n_steps=8", name="mine")


def test_a_name_alone_stands_for_the_stored_config(run, store, unbroken):
    run("steps=700", name="mine")
    extended = rollyard.run("steps=1300", name="mine", store=store)
    assert extended.weights_sha256 == unbroken.weights_sha256


def test_a_resume_keeps_the_defaults_that_the_run_began_with(run, store, unbroken, monkeypatch):
    from tests.support.toy_agent import ToyConfig

    run("steps=700")
    with monkeypatch.context() as patch:
        patch.setattr(ToyConfig.model_fields["n_steps"], "default", 5)
        ToyConfig.model_rebuild(force=True)
        assert ToyConfig(kind="toy").n_steps == 5
        summary = run()
    ToyConfig.model_rebuild(force=True)
    assert (summary.run, summary.weights_sha256) == (unbroken.run, unbroken.weights_sha256)


def test_fresh_starts_anew_and_keeps_the_old_run(run, store):
    old = run(name="mine")
    new = run("seed=1", name="mine", fresh=True)
    assert new.run == "mine" and new.weights_sha256 != old.weights_sha256
    assert run("seed=1", name="mine") == new
    assert stored_run(store, "mine~1").newest_checkpoint().weights_sha256 == old.weights_sha256


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder, with an environment whose reward comes from a second module."""
    package = tmp_path / "project" / "plant"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "unused.py").touch()
    (package / "prices.py").write_text("SCALE = 1\n")
    (package / "sim.py").write_text(
        f"from {ENVS} import Walk\n"
        "def make(**kwargs):\n"
        "    from . import prices\n"
        "    return Walk(scale=prices.SCALE)\n"
    )
    monkeypatch.chdir(package.parent)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield package
    for name in [name for name in sys.modules if name.partition(".")[0] == "plant"]:
        del sys.modules[name]


def test_edited_code_is_noticed_and_never_given_the_old_score(run, project):
    first = run("env.id=plant.sim:make")
    (project / "unused.py").write_text("x = 1\n")
    assert run("env.id=plant.sim:make") == first

    (project / "prices.py").write_text("SCALE = -2\n")
    importlib.reload(sys.modules["plant.prices"])
    with pytest.raises(InputError, match=r": plant/prices.py. Add --fresh.*--accept-changes"):
        run("env.id=plant.sim:make")
    accepted = run("env.id=plant.sim:make", accept_changes=True)
    assert accepted.inexact_reasons == ["plant/prices.py changed at step 1,300"]
    assert accepted.mean_return != first.mean_return and Path(first.snapshot).exists()
    assert run("env.id=plant.sim:make") == accepted


def test_a_module_that_is_named_only_in_a_text_is_watched_too(project):
    (project / "door.py").write_text("ENTRY = 'plant.sim:make'\nmake = len\n")
    watched = code_fingerprint(Factory.of(EnvConfig(id="plant.door:make")))
    assert "plant/prices.py" in watched and "plant/unused.py" not in watched


def test_an_unfinished_run_is_not_abandoned_over_an_edited_file(run, meter, tmp_path):
    level = tmp_path / "level.txt"
    level.write_text("easy")
    meter.hooks[600] = lambda: 1 / 0
    with pytest.raises(rollyard.RollyardError, match="ZeroDivisionError"):
        run(f"evaluate.env.kwargs.level={level}")
    level.write_text("hard")
    with pytest.raises(InputError, match=r"has changed.*level.txt"):
        run(f"evaluate.env.kwargs.level={level}")
    assert run(f"evaluate.env.kwargs.level={level}", fresh=True).exact


def test_a_file_that_the_arguments_name_is_part_of_the_run(run, tmp_path):
    level = tmp_path / "level.txt"
    level.write_text("easy")
    easy, _ = run(f"env.kwargs.level={level}"), run(f"env.kwargs.level={level}", name="named")
    level.write_text("hard")
    assert run(f"env.kwargs.level={level}").run != easy.run
    with pytest.raises(InputError, match=r"has changed.*level.txt"):
        run(f"env.kwargs.level={level}", name="named")
    level.write_text("easy")
    assert run(f"env.kwargs.level={level}") == easy


@pytest.mark.parametrize(("before", "at"), [(None, 9), ("earlier\n", 1), ("earlier\n", 9)])
def test_a_file_that_the_environment_writes_is_not(run, tmp_path, before, at):
    log = tmp_path / "log.txt"
    if before:
        log.write_text(before)
    overrides = (f"env.id={ENVS}:LoggingWalk", f"env.kwargs.log={log}", f"env.kwargs.at={at}")
    assert run(*overrides, "steps=700").uri == run(*overrides).uri


def test_a_variable_reaches_the_environment_but_never_the_store(run, store, monkeypatch):
    monkeypatch.setenv("SIM_TOKEN", "hunter2-hunter2")
    with pytest.raises(rollyard.RollyardError, match=r"cannot reach at/\$\{env:SIM_TOKEN\}"):
        run(f"env.id={ENVS}:Faulty", "env.kwargs={fault: raise, secret: 'at/${env:SIM_TOKEN}'}")
    stored = b"".join(path.read_bytes() for path in store.rglob("*") if path.is_file())
    assert b"${env:SIM_TOKEN}" in stored and b"hunter2" not in stored


def test_an_infinite_argument_survives_the_store(run, store):
    summary = run("env.kwargs.horizon=.inf", "steps=200")
    assert stored_run(store, summary.run).config.env.kwargs == {"horizon": float("inf")}
    assert run("env.kwargs.horizon=.inf", "steps=200") == summary


def test_a_run_records_its_config_versions_and_commit(run, project):
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "x"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    (project / "unused.py").write_text("x = 1\n")
    manifest = json.loads(Path(run().uri, "run.json").read_text())
    assert manifest["git"] == {"commit": head, "dirty": True}
    assert manifest["packages"]["gymnasium"] == sys.modules["gymnasium"].__version__
    assert manifest["config"]["train"].items() >= {"checkpoint_seconds": 60, "keep": 3}.items()
