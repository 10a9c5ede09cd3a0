import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import rollyard
from tests.support.pipelines import ENVS, TOY, command, config_of, flip_a_bit


@pytest.fixture
def ask(unbroken, tmp_path):
    """A command on the finished toy run's store, from an empty folder."""
    store = Path(unbroken.uri).parent
    return lambda *arguments, **options: command(
        *arguments, cwd=tmp_path, ROLLYARD_STORE=store, **options
    )[0]


def test_a_user_s_own_envs_module_runs_and_cannot_spoil_the_json(tmp_path):
    (tmp_path / "envs.py").write_text(f"from {ENVS} import ChattyWalk as Mine\n")
    program = Path(sys.executable).with_name("rollyard")
    root = Path(__file__).parents[2]
    # The checkout has an `envs` too, so the user's is found only if their folder comes first.
    done = subprocess.run(
        [program, "run", *TOY, "env.id=envs:Mine", "env.parallel=process", "--json"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": f"{root}:{root}/tests/support/site"},
        capture_output=True,
        text=True,
    )
    result = json.loads(done.stdout)
    assert result["status"] == "completed" and Path(result["snapshot"]).is_relative_to(
        tmp_path / "runs"
    )
    assert result.keys() >= {"run", "steps", "exact", "weights_sha256", "mean_return"}
    assert "python says hello" in done.stderr and "C says hello" in done.stderr
    assert "train 1,300/1,300" in done.stderr and "steps/s" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "cartpole", "agent.gama=[/b]"], "agent.gama: unknown key. Did you mean gamma?"),
        (["run", "cartpole", "steps=[/b]"], "got ['/b']"),
        (["run"], "env.id is required"),
        (["check", "cartpole", "env.id=Nope-v1"], "unknown environment Nope-v1"),
        (["run", "cartpole", "--name", "../x"], "cannot be a run's name"),
        (["run", "cartpole", "--seeds", "0;1"], "'0;1' is not a seed"),
        (["show", "nobody"], "There is no run nobody"),
        (["evaluate", "no/where"], "There is no snapshot at no/where"),
    ],
)
def test_bad_input_gets_exit_2_and_one_line(tmp_path, arguments, message):
    output, errors = command(*arguments, status=2, cwd=tmp_path)
    assert message in errors and errors.count("\n") == 1 and output == ""
    assert list(tmp_path.iterdir()) == []


def test_a_missing_bucket_gets_exit_2_and_json_gets_the_error(bucket):
    result, errors = command("run", "cartpole", "--store", "s3://absent/x", "--json", status=2)
    assert result == {"status": "failed", "error": errors.removeprefix("Error: ").strip()}
    assert "bucket absent does not exist" in errors


def test_check_prints_a_config_that_can_be_run(ask, tmp_path, unbroken):
    (tmp_path / "resolved.yaml").write_text(
        printed := ask("check", "pendulum", "seed=3", "env.kwargs.g=1e1")
    )
    assert config_of(tmp_path / "resolved.yaml") == config_of(
        "pendulum", "seed=3", "env.kwargs.g=10.0"
    )
    assert "# would: start" in printed and "# action_space: Box(-2.0, 2.0" in printed
    assert ask("check", *TOY, "steps=2000", "--json")["would"] == "resume"
    assert [run["target_steps"] for run in ask("list", "--json")["runs"]] == [1300]


def test_check_warns_once_of_an_unseeded_environment_and_ends_with_that_warning(tmp_path):
    (tmp_path / "dice.py").write_text(
        f"import random, gymnasium\nfrom {ENVS} import Walk\n\n"
        "def make():\n"
        "    return gymnasium.wrappers.TransformReward(Walk(), lambda _: random.random())\n"
    )
    for sweep in ([], ["sweep.grid.env.count=[2, 3]"]):
        config = ["env.id=dice:make", "agent.kind=toy", "steps=2000", *sweep]
        output, errors = command("check", *config, cwd=tmp_path)
        assert errors.count("played differently twice") == 1
        assert output.splitlines()[-2].startswith("# Warning: dice:make played differently")


def test_version_prints_the_installed_one():
    assert command("--version")[0] == f"rollyard {metadata.version('rollyard')}\n"


def test_presets_list_and_show(ask, unbroken):
    assert "cartpole Balance a pole" in " ".join(ask("presets").split())
    assert ask("list").splitlines()[1].split()[:3] == [unbroken.run, "completed", "1,300"]
    shown = ask("show", unbroken.run, "--json")
    assert shown.items() >= unbroken.model_dump(mode="json").items()
    assert [evaluation["step"] for evaluation in shown["evaluations"]] == [400, 800, 1200, 1300]
    assert unbroken.snapshot in (text := ask("show", unbroken.run)) and text.count("best") == 1


def test_evaluate_takes_any_ref_seed_and_environment(ask, unbroken):
    name = unbroken.run
    assert ask("evaluate", name, "--json")["mean_return"] == unbroken.mean_return
    latest = ask("evaluate", f"{name}@latest", "--episodes", 2, "--seed", 5, "--json")
    doubled = ask(
        "evaluate", f"{name}@1300", "env.kwargs.scale=2", "--episodes", 2, "--seed", 5, "--json"
    )
    assert (
        doubled["returns"] == [2 * value for value in latest["returns"]]
        and len(latest["returns"]) == 2
    )
    assert (
        ask("evaluate", latest["snapshot"], "--episodes", 2, "--json")["seeds"] != latest["seeds"]
    )
    assert "400, 800, 1200, 1300" in ask("evaluate", f"{name}@5", "--json", status=2)["error"]
    assert "cannot be set" in ask("evaluate", name, "agent.n_steps=3", "--json", status=2)["error"]
    assert (
        "does not fit" in ask("evaluate", name, "env.id=CartPole-v1", "--json", status=2)["error"]
    )


def test_rollout_stops_at_the_first_limit_and_overwrites_nothing(ask, unbroken, tmp_path):
    short = ("rollout", unbroken.run, "env.kwargs.length=3", "--json")
    by_steps = ask(*short, "--steps", 20, "--videos", 1, "--out", "out")
    assert by_steps["lengths"] == [3] * 6 and by_steps["steps"] == 20
    assert sum(len(np.load(path)["reward"]) for path in tmp_path.glob("out/*.npz")) == 20
    assert by_steps["videos"] == [str(tmp_path / "out/video-00000.mp4")]
    by_episodes = ask(*short, "--steps", 20, "--episodes", 2)
    assert by_episodes["returns"] == by_steps["returns"][:2]
    assert Path(by_episodes["rollout"]).parent == tmp_path / "rollouts"
    assert "is not empty" in ask(*short, "--out", "out", status=2)["error"]


def test_a_foreign_snapshot_runs_no_code_without_trust(run, tmp_path, monkeypatch):
    (tmp_path / "foreign.py").write_text(
        f"open('imported', 'w').close()\nfrom {ENVS} import Walk\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    summary = run("env.id=foreign:Walk")
    del sys.modules["foreign"]
    (tmp_path / "imported").unlink()
    copy = shutil.copytree(summary.snapshot, tmp_path / "download")

    assert rollyard.load_policy(copy).act(np.zeros(2))[0] in (0, 1, 2)
    assert "add --trust" in command("evaluate", copy, status=2)[1]
    assert "add --trust" in command("rollout", "store/../download", "--store", "store", status=2)[1]
    assert not (tmp_path / "imported").exists()
    assert command("evaluate", copy, "--trust", "--json")[0]["mean_return"] == summary.mean_return


def test_verify_names_every_damaged_file(unbroken, store):
    copy = shutil.copytree(unbroken.uri, store / "copy")
    assert command("verify", "copy", "--store", store, "--json")[0]["ok"]
    patterns = [
        "log/*1.json",
        "prefill/*/*/*",
        "evaluations/*/*.json",
        "snapshots/*/w*",
        "rollouts/*/*/*",
    ]
    victims = [min(copy.glob(pattern)) for pattern in patterns]
    for victim in victims:
        flip_a_bit(victim)
    problems = command("verify", "copy", "--store", store, "--json", status=1)[0]["problems"]
    assert sorted(problem.split()[0] for problem in problems) == sorted(map(str, victims))


def test_a_policy_refuses_an_observation_that_does_not_fit(unbroken):
    with pytest.raises(rollyard.InputError, match=r"its shape is \(5,\)"):
        rollyard.load_policy(unbroken.snapshot).act(np.zeros(5))
