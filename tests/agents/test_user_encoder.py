"""`agent.encoder`. The contract suite holds it to every space, exact resumes and warm starts."""

import json
import shutil
import subprocess
import sys

import gymnasium as gym
import numpy as np
import onnx
import pytest

import rollyard
from rollyard.agents.nn.user_encoder import GRAPH, UserEncoder
from rollyard.envs.spaces import Spaces
from tests.support.environments import Spaced
from tests.support.pipelines import DQN, PPO, ROOT, SAC, command, trainer_for

ENCODERS = "tests.support.encoders"
MIXED = f"agent.encoder={ENCODERS}:Mixed"
BRIEF = ("evaluate={every: 1e6, episodes: 2}", "rollout={episodes: 1, videos: 0}")
VECTOR = Spaces(gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2))
IMAGE = Spaces(gym.spaces.Box(0, 255, (3, 16, 16), np.uint8), gym.spaces.Discrete(2))


def own(weights):
    """By key, for the first network that has an encoder."""
    found = {name.partition(".user.")[2]: x for name, x in weights.items() if ".user." in name}
    return {key: x.copy() for key, x in found.items()}


@pytest.mark.parametrize("base", [PPO, SAC, DQN], ids=["ppo", "sac", "dqn"])
def test_each_kind_of_variable_changes_as_it_does_in_keras(base):
    with trainer_for(MIXED, base=base) as (trainer, _):
        before = own(trainer.weights())
        metrics = trainer.advance(bool)
        after = own(trainer.weights())
    steps = metrics.get("shared_gradient_steps") or metrics["updates"]
    changed = {key for key in before if not np.array_equal(before[key], after[key])}
    frozen, mean, variance, seed = "untrained.0", "untrained.2", "untrained.3", "untrained.4"
    assert {"0", "1", mean, variance, seed} <= changed and frozen not in changed
    assert after[seed].tolist() == [before[seed][0], steps]
    assert np.abs(after[mean]).max() > 0.02 and (after[variance] > 0).all()


def test_the_seed_sets_the_weights_and_actor_and_critic_may_each_have_their_own():
    def kernels(*more):
        with trainer_for(MIXED, "agent.share_features_extractor=false", *more) as (trainer, _):
            return [trainer.weights()[f"{network}.user.1"] for network in ("actor", "critic")]

    actor, critic = kernels()
    assert not np.allclose(actor, critic) and not np.allclose(actor, kernels("seed=1")[0])
    assert np.array_equal(actor, kernels()[0])


def test_a_regularizer_joins_the_loss():
    with trainer_for(f"agent.encoder={ENCODERS}:decaying", base=DQN) as (trainer, _):
        before = own(trainer.weights())["0"]
        trainer.advance(bool)
        large = np.abs(before) > 0.05
        assert (np.abs(own(trainer.weights())["0"])[large] < np.abs(before)[large]).all()


def test_the_function_is_told_what_its_layer_gets():
    env = Spaced(observation="nested", action="discrete")
    spaces = Spaces(env.observation_space, env.action_space)
    told = Spaces(
        UserEncoder.built(f"{ENCODERS}:Mixed", spaces).layer.layer.space, env.action_space
    )
    assert [leaf.path for leaf in told.observed] == [leaf.path for leaf in spaces.observed]
    for given, real in zip(told.observed, spaces.observed, strict=True):
        if real.name in spaces.images:
            assert given.space == gym.spaces.Box(0, 1, spaces.images[real.name].shape)
        elif real.categories:
            assert given.space == gym.spaces.Box(0, 1, (gym.spaces.flatdim(real.space),))
        else:
            assert given.space == real.space


@pytest.mark.parametrize(
    ("name", "spaces", "message"),
    [
        ("spectral", VECTOR, r"cannot be exported to ONNX.*its layer spectrum \(Lambda\) uses"),
        ("noisy", VECTOR, r"could not resume exactly: its layer noise \(Noisy\) draws"),
        ("unseeded", VECTOR, "does not give the same features each time"),
        ("unseeded_weights", VECTOR, "draws its first weights without a seed"),
        ("centred", VECTOR, "does not give the same features each time"),
        ("unflattened", VECTOR, r"gives the shape \(2, 4, 1\) for two rows"),
        ("constrained", VECTOR, "has a constraint on .*kernel"),
        ("rescaled", IMAGE, "already scaled to 0 to 1. Remove its layer bytes"),
        ("forgetful", VECTOR, "must return a Keras layer, not a NoneType"),
        ("mistaken", VECTOR, r"failed:.*layers.Dense\(space.width\).*AttributeError"),
        ("mixed", VECTOR, "has no mixed.*Mixed"),
    ],
)
def test_a_layer_that_cannot_be_used_is_refused_by_name(name, spaces, message):
    with pytest.raises(rollyard.InputError, match=f"(?s)agent.encoder: .*{message}"):
        UserEncoder.built(f"{ENCODERS}:{name}", spaces)


@pytest.mark.parametrize(
    ("name", "spaces", "size"), [("fourier", VECTOR, 256), ("attention", IMAGE, 8)]
)
def test_constants_and_common_layers_are_exported(name, spaces, size):
    """Building it compares the graph with the layer."""
    graph = onnx.load_from_string(UserEncoder.built(f"{ENCODERS}:{name}", spaces).graph).graph
    assert graph.output[0].type.tensor_type.shape.dim[1].dim_value == size


def test_it_is_refused_before_a_run_is_made(store):
    with pytest.raises(rollyard.InputError, match="cannot be exported"):
        rollyard.run(*PPO, f"agent.encoder={ENCODERS}:spectral", store=store)
    assert not list(store.glob("*/run.json"))


def test_a_snapshot_acts_and_is_judged_without_the_module_or_tensorflow(tmp_path, monkeypatch):
    module, store = tmp_path / "my_nets.py", tmp_path / "store"
    shutil.copy(ROOT / "tests/support/encoders.py", module)
    monkeypatch.syspath_prepend(tmp_path)
    sources = [*PPO, *BRIEF, "env.id=Pendulum-v1", "agent.encoder=my_nets:Mixed", "steps=300"]
    summary = rollyard.run(*sources, "env.time_limit=9", store=store, name="mine")
    module.unlink()
    code = f"""
import json, sys, numpy as np, rollyard
from pathlib import Path
from rollyard.cli.app import app
[file] = Path({summary.uri!r}).glob("rollouts/*/*/*.npz")
episode, policy = np.load(file), rollyard.load_policy({summary.snapshot!r})
actions = [policy.act(x)[0] for x in episode["observation"][:-1]]
assert np.array_equal(actions, episode["action"]) and np.ptp(actions) > 0
for words in ("promote mine --model m", "export mine --onnx {tmp_path}/policy.onnx"):
    assert not app([*words.split(), "--store", {str(store)!r}], standalone_mode=False)
Path("{tmp_path}/modules.json").write_text(json.dumps(list(sys.modules)))
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
    loaded = json.loads((tmp_path / "modules.json").read_text())
    assert not {"keras", "tensorflow", "my_nets"} & set(loaded)
    assert (tmp_path / "policy.onnx").exists() and next(store.glob(f"mine/snapshots/*/{GRAPH}"))


def test_weights_do_not_load_into_an_encoder_of_other_shapes():
    with trainer_for(MIXED) as (trainer, _):
        weights = trainer.weights()
    with (
        trainer_for(f"agent.encoder={ENCODERS}:decaying") as (trainer, _),
        pytest.raises(rollyard.InputError, match="does not have the shapes that it had"),
    ):
        trainer.load(weights, None)


@pytest.mark.integration
def test_an_edit_is_noticed_and_jax_trains_the_same_graph(tmp_path):
    """A GRU is a loop in the graph. Each process also orders its sets in another way."""
    module = tmp_path / "nets.py"
    shutil.copy(ROOT / "tests/support/encoders.py", module)
    sources = [*PPO, *BRIEF, "env.id=CartPole-v1", "agent.encoder=nets:recurrent", "steps=200"]
    words = ["run", *sources, "--store", tmp_path / "store", "--json"]
    for backend in ("tensorflow", "jax"):
        _, log = command(*words, "--name", backend, cwd=tmp_path, under=(), KERAS_BACKEND=backend)
        assert "deprecated" not in log
    first, second = (file.read_bytes() for file in tmp_path.glob(f"store/*/snapshots/*/{GRAPH}"))
    assert first == second
    module.write_text(module.read_text().replace("GRU(3)", "GRU(3, go_backwards=True)"))
    _, errors = command(*words, "--name", "tensorflow", cwd=tmp_path, status=2)
    assert "The encoder of tensorflow has changed since it last ran: nets.py" in errors


@pytest.mark.parametrize(("example", "least"), [("memory", 1), ("encoder", 150)])
def test_the_example_learns(store, monkeypatch, example, least):
    monkeypatch.chdir(ROOT / "examples")
    monkeypatch.syspath_prepend(ROOT / "examples")
    brief = ("evaluate.episodes=3", "rollout={episodes: 10, videos: 0}")
    assert rollyard.run(f"{example}.yaml", *brief, store=store).mean_return >= least
