"""Trained policies, exported and then played where there is nothing of Rollyard's."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import rollyard
from rollyard.agents.mlsh.networks import Ensemble
from rollyard.agents.nn.onnx import tracing
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.player import EpisodeSpec, Player
from rollyard.envs.vec_env import open_vec_env
from rollyard.infra.stores import open_store
from rollyard.tasks.evaluation.policies import policy_of
from rollyard.tasks.evaluation.standalone import open_evaluator
from rollyard.tasks.exports.onnx import destination, export_onnx
from rollyard.tasks.players.onnx_policy import OnnxPolicy
from rollyard.tasks.records.commits import load
from rollyard.tasks.records.manifests import Snapshot
from tests.agents.test_rllib import sources as rllib
from tests.support.exports import playback_of, python_with, spaced
from tests.support.pipelines import ENVS, MLSH, PPO, ROOT, WORLD, command

FIXTURES = ROOT / "tests/fixtures"
PENDULUM = "pendulum-v1-ppo-s0-445ef379"
SHORT = ["steps=400", "evaluate={every: 400, episodes: 6}", "rollout.episodes=6"]
SWINGING = [
    "env={id: Pendulum-v1, kwargs: {g: 9}, time_limit: 41, action_repeat: 2}",
    "env.wrappers=[{id: 'gymnasium.wrappers:FrameStackObservation', kwargs: {stack_size: 2}}]",
]
MASKED = spaced({"observation": "nested", "action": "multi", "mask": [1, 1, 0, 1, 1, 0]})


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """Runs Python in a folder with the example and the tests' environments."""
    folder = tmp_path_factory.mktemp("elsewhere")
    python = python_with(folder / "venv", "onnxruntime", "gymnasium")
    shutil.copy(ROOT / "examples/play_onnx.py", folder)
    (folder / "tests/support").mkdir(parents=True)
    shutil.copy(ROOT / "tests/support/environments.py", folder / "tests/support")
    return lambda *arguments: subprocess.check_output(
        [python, *map(str, arguments)], cwd=folder, env={}, text=True
    ).split()


def exported(ref, store, *overrides):
    with open_evaluator(ref, open_store(store), overrides, None, False) as playback:
        return export_onnx(playback)


def returns_of(elsewhere, export, folder, seeds):
    (folder / "policy.onnx").write_bytes(export.model)
    return list(map(float, elsewhere("play_onnx.py", folder / "policy.onnx", *seeds)))


def test_the_other_python_holds_only_onnxruntime_gymnasium_and_their_needs(elsewhere):
    listing = "import importlib.metadata as m; print(*(d.name.lower() for d in m.distributions()))"
    needs = {"numpy", "cloudpickle", "farama-notifications", "typing_extensions"}
    needs |= {"flatbuffers", "packaging", "protobuf"}
    assert set(elsewhere("-c", listing)) - needs == {"onnxruntime", "gymnasium"}
    absent = ("rollyard", "agents", "onnx", "keras", "tensorflow", "torch")
    finding = f"import importlib.util as u; print(*filter(u.find_spec, {absent}))"
    assert elsewhere("-c", finding) == []


@pytest.mark.parametrize(
    "sources",
    [
        pytest.param([*PPO, *MASKED], id="ppo"),
        pytest.param([*WORLD, *SWINGING], id="dreamer"),
        pytest.param(
            [*WORLD, "env.id=CartPole-v1", "agent.kind=tia"], id="tia", marks=pytest.mark.slow
        ),
        pytest.param([*WORLD, "agent.kind=inverse"], id="inverse", marks=pytest.mark.slow),
        pytest.param(rllib("PPO", *SWINGING), id="rllib", marks=pytest.mark.slow),
    ],
)
def test_a_model_earns_its_snapshot_s_return_in_each_episode(elsewhere, store, tmp_path, sources):
    summary = rollyard.run(*sources, *SHORT, store=store)
    score = load(open_store(summary.snapshot), Snapshot).manifest.score
    export = exported(summary.run, store)
    found = returns_of(elsewhere, export, tmp_path, score.seeds)
    np.testing.assert_allclose(found, score.returns, rtol=1e-4)
    assert np.ptp(score.returns) > 0 and export.metadata.mean_return == score.mean_return


@pytest.mark.parametrize(
    ("env", "stack", "repeat", "inside"),
    [
        ("{id: MountainCarContinuous-v0}", "stack_size: 3", 3, 3),
        ("{id: Pendulum-v1}", "stack_size: 2, padding_type: zero", 1, 2),
        ("{id: Pendulum-v1}", "stack_size: 1", 2, 1),
        (
            f"{{id: '{ENVS}:Spaced', kwargs: {{observation: nested, action: box}}}}",
            "stack_size: 2",
            2,
            2,
        ),
        (
            f"{{id: '{ENVS}:Spaced', kwargs: {{observation: discrete, action: box}}}}",
            "stack_size: 2, padding_type: zero",
            2,
            1,
        ),
    ],
    ids=["reset", "zero", "one", "nested", "no zeros"],
)
def test_a_model_stacks_frames_and_repeats_actions_itself(tmp_path, env, stack, repeat, inside):
    """As a player, it acts alike whether or not the environment does those as well."""
    wrapper = f"{{id: 'gymnasium.wrappers:FrameStackObservation', kwargs: {{{stack}}}}}"
    sources = [*PPO, f"env={env}", f"env.wrappers=[{wrapper}]", f"env.action_repeat={repeat}"]
    sources += ["env.time_limit=12", "agent={memory: gru, memory_size: 4}"]
    with playback_of(tmp_path, *sources) as playback:
        export, config = export_onnx(playback), playback.context.config
        policy = policy_of(playback.snapshot)

    def actions(env, policy=None):
        with open_vec_env(Factory.of(env), 1) as envs:
            policy = policy or OnnxPolicy("model", export.model, envs.spaces, env.action_repeat)
            [episode] = Player(policy, envs.spaces, True, 12, True).play(envs, [EpisodeSpec(3)])
        return episode["steps"]["action"]

    wanted = actions(config.env, policy)
    assert export.metadata.frame_stack == inside and np.ptp(wanted, axis=0).any()
    np.testing.assert_allclose(actions(config.env), wanted, atol=1e-5)
    each_frame = actions(EnvConfig(**export.metadata.env))
    np.testing.assert_allclose(each_frame, wanted.repeat(repeat, 0)[: len(each_frame)], atol=1e-5)


def test_a_model_that_has_learned_balances_the_pole_there(elsewhere, store, tmp_path):
    brief = ("stop.target_return=400", "evaluate.episodes=5", "rollout={episodes: 1, videos: 0}")
    summary = rollyard.run("cartpole", *brief, store=store)
    score = load(open_store(summary.snapshot), Snapshot).manifest.score
    assert (
        returns_of(elsewhere, exported(summary.run, store), tmp_path, score.seeds) == score.returns
    )
    assert score.mean_return >= 400


def test_a_hierarchy_earns_its_rollout_s_return_in_each_task(elsewhere, store, tmp_path):
    """A snapshot keeps each task's best master, so its rollout is what it scores."""
    family = (f"env={{id: '{ENVS}:Targets', time_limit: null}}", "evaluate.deterministic=true")
    summary = rollyard.run(*MLSH, *family, *SHORT, store=store)
    [manifest] = Path(summary.uri).glob("rollouts/*/manifest.json")
    score = json.loads(manifest.read_text())["score"]
    found = returns_of(elsewhere, exported(summary.run, store), tmp_path, score["seeds"])
    np.testing.assert_allclose(found, score["returns"], rtol=1e-4)


def test_format_1_exports_the_same_bytes_each_time_and_repeats_its_rollout():
    export = exported(PENDULUM, FIXTURES / "format-1")
    [episode] = map(np.load, FIXTURES.glob("format-1/*/rollouts/*/*/*.npz"))
    session = onnxruntime.InferenceSession(export.model)
    [actions] = session.run(None, {"observation": episode["observation"][:-1]})
    np.testing.assert_allclose(actions, episode["action"], atol=1e-6)
    assert export.model == exported(PENDULUM, FIXTURES / "format-1").model


def test_format_3_repeats_its_rollout_with_both_tasks_in_one_batch():
    episodes = list(map(np.load, sorted(FIXTURES.glob("format-3/*/rollouts/*/*/*.npz"))))
    export = exported("goals", FIXTURES / "format-3")
    session = onnxruntime.InferenceSession(export.model)
    state = [np.zeros(2, np.int32)] * 2
    for step in range(len(episodes[0]["action"])):
        seen = np.array([episode["observation"][step] for episode in episodes])
        inputs = {"observation": seen, "state.subpolicy": state[0], "state.age": state[1]}
        action, *state = session.run(None, inputs | {"task": np.array([0, 1])})
        assert action.tolist() == [episode["action"][step] for episode in episodes]
        assert state[0].tolist() == [episode["subpolicy"][step] for episode in episodes]
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, inputs | {"task": np.array([0, 2])})


def test_the_metadata_says_how_to_feed_it_and_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("SEEN", "nested")
    sources = [*WORLD, *MASKED, "env.kwargs.observation=${env:SEEN}", "env.action_repeat=2"]
    with playback_of(tmp_path, *sources) as playback:
        model = export_onnx(playback).model
    session = onnxruntime.InferenceSession(model)
    guide = json.loads(session.get_modelmeta().custom_metadata_map["rollyard"])
    assert b"nested" not in model and guide["env"]["kwargs"]["observation"] == "${env:SEEN}"
    assert (guide["env"]["action_repeat"], guide["action_repeat"]) == (1, 2)
    assert guide["spaces"]["action_mask"] == "legal.now"
    fed = [*guide["observations"], *guide["state"]]
    assert [(port["name"], ["batch", *port["shape"]]) for port in fed] == [
        (given.name, given.shape) for given in session.get_inputs()
    ]
    leaf = {"name": "observation.seen.z.1.b", "dtype": "float32", "shape": [2]}
    assert leaf | {"path": ["seen", "z", 1, "b"]} in guide["observations"]
    assert guide["action"] == {"name": "action", "dtype": "int64", "shape": [1, 2]}


def wrong_operator(ufunc, op):
    return lambda monkeypatch: monkeypatch.setitem(tracing._OPERATORS, ufunc, op)


def one_master(monkeypatch):
    weights_of = Ensemble.weights_of

    def of_task_zero(ensemble, member):
        return weights_of(ensemble, member * 0 if getattr(member, "name", "") == "task" else member)

    monkeypatch.setattr(Ensemble, "weights_of", of_task_zero)


@pytest.mark.parametrize(
    ("sources", "fault"),
    [
        ([*PPO, "env.id=Pendulum-v1"], wrong_operator(np.tanh, "Softsign")),
        (PPO, wrong_operator(np.subtract, "Add")),
        (
            [*PPO, "env.id=Pendulum-v1", "evaluate.deterministic=false"],
            wrong_operator(np.multiply, "Div"),
        ),
        (WORLD, wrong_operator(np.equal, "Less")),  # only the action that it remembers
        (MLSH, wrong_operator(np.remainder, "Mul")),  # only the period
        (MLSH, one_master),
    ],
)
def test_a_faulty_graph_fails_the_check(tmp_path, monkeypatch, sources, fault):
    fault(monkeypatch)
    failing = pytest.raises(rollyard.RollyardError, match="does not act as the snapshot does")
    with playback_of(tmp_path, *sources) as playback, failing:
        export_onnx(playback)


def test_a_failed_check_leaves_the_file_that_was_there(tmp_path):
    (file := tmp_path / "policy.onnx").write_bytes(b"in production")
    faulty = (
        "import numpy; from rollyard.agents.nn.onnx import tracing; from rollyard.cli import app; "
        "tracing._OPERATORS[numpy.add] = 'Sub'; app.main()"
    )
    arguments = ["export", PENDULUM, "--onnx", file, "--store", FIXTURES / "format-1"]
    done = subprocess.run(
        [sys.executable, "-P", "-c", faulty, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 1 and "does not act as the snapshot does" in done.stderr
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == b"in production"


def test_the_command_replaces_a_file_in_any_store(any_store):
    open_store(any_store).write("models/policy.onnx", b"old")
    arguments = ["goals", "evaluate.deterministic=false", "--task", 1, "--json"]
    file = f"{any_store}/models/policy.onnx"
    result, errors = command("export", *arguments, "--onnx", file, "--store", FIXTURES / "format-3")
    model = onnx.load_from_string(open_store(any_store).read("models/policy.onnx"))
    assert [x.name for x in model.graph.input] == ["observation", "state.subpolicy", "state.age"]
    assert (result["onnx"], result["metadata"]["tasks"], errors) == (file, [1], "")
    assert not result["metadata"]["deterministic"]


def test_an_agent_without_a_graph_is_refused(unbroken):
    with pytest.raises(rollyard.InputError, match="a ToyPolicy, offers no ONNX graph"):
        exported(unbroken.run, Path(unbroken.uri).parent)


@pytest.mark.parametrize("file", ["", ".", "/", "new/", "fifo", "fifo/x", "x" * 300, "s3://bucket"])
def test_what_cannot_be_a_file_is_refused(tmp_path, monkeypatch, file):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("fifo")
    with pytest.raises(rollyard.InputError, match="cannot write a file at"):
        destination(file)


@pytest.mark.slow
def test_jax_exports_the_same_model(tmp_path):
    for name, agent in {"ppo": PPO, "dreamer": WORLD}.items():
        with playback_of(tmp_path / name, *agent, *MASKED) as playback:
            ref, model = playback.snapshot.folder.uri, export_onnx(playback).model
        file = tmp_path / f"{name}.onnx"
        command("export", ref, "--onnx", file, "--store", tmp_path, KERAS_BACKEND="jax")
        assert file.read_bytes() == model
