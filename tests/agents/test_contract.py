"""What every agent must do, through the whole pipeline.

To hold an installed agent of your own to it, and no other, set TEST_AGENT to a YAML file or an
override with its kind and small sizes. docs/guides/extending.md has an example.
"""

import contextlib
import os
import re
import subprocess
import sys
import warnings
from importlib.metadata import distribution
from typing import NamedTuple

import numpy as np
import pytest

import rollyard
from rollyard.agents import config as registry
from rollyard.envs.spaces import Spaces
from tests.support.environments import Spaced
from tests.support.pipelines import DQN, ENVS, MLSH, PPO, SAC, TOY, WORLD, config_of, curve

SHORT = [
    "prefill.steps=20",
    "steps=250",
    "evaluate={every: 250, episodes: 1}",
    "rollout.episodes=1",
]
SPACES = {
    "vector": {"observation": "vector", "action": "discrete"},
    "scalar": {"observation": "scalar", "action": "box"},
    "matrix": {"observation": "matrix", "action": "open"},
    "whole": {"observation": "whole", "action": "scalar"},
    "discrete": {"observation": "discrete", "action": "whole"},
    "multi": {"observation": "multi", "action": "binary", "mask": [1, 0, 1]},
    "binary": {"observation": "binary", "action": "multi", "mask": [1, 0, 0, 1, 1, 0]},
    "nested": {"observation": "nested", "action": "discrete", "mask": [1, 1, 0]},
    "image": {"observation": "image", "action": "multi"},
}
IMAGES, MASKS = ("nested", "image"), ("multi", "binary", "nested")
BOXES = ("scalar", "matrix", "whole", "discrete")
ALL = (*SPACES, "parts", "warm")
NET_ARCH = ("agent.net_arch=[9]", "agent.net_arch=[8]")
RLLIB = (
    "agent={kind: rllib, normalize_observations: true, settings: {num_epochs: 1, "
    "train_batch_size_per_learner: 100, minibatch_size: 50, "
    "model_config: {fcnet_hiddens: [8], conv_filters: [[4, 8, 8]]}}}"
)


class Agent(NamedTuple):
    sources: list[str]
    quick: tuple[str, ...]
    """The spaces and tests that `make test` has time for. The others are marked slow."""
    refuses: tuple[str, ...] | None = ()
    """Spaces. With None, it may refuse any."""
    updates: int | None = 3
    """In a short run. With None, any number but 0."""
    misfit: tuple[str, str] | None = None
    """A change that its weights would not fit, and what it then asks for."""


def world_model(kind, *quick):
    """They share all that reads spaces, so they take turns at those."""
    misfit = ("agent.num_units=9", "agent.num_units=4")
    return Agent([*WORLD, f"agent.kind={kind}"], (*quick, "parts"), updates=4, misfit=misfit)


SHIPPED = {
    "ppo": Agent([*PPO, "agent.final_learning_rate="], ALL[1:], misfit=NET_ARCH),
    "sac": Agent(
        SAC,
        ("vector", "scalar", "matrix", "parts", "warm"),
        refuses=("vector", "matrix", "image", *MASKS),
        updates=1,
        misfit=("agent.batch_norm=false", "agent.batch_norm=True"),
    ),
    "dqn": Agent(
        DQN, ("scalar", "binary", "nested", "parts", "warm"), BOXES, updates=1, misfit=NET_ARCH
    ),
    "dreamer": world_model("dreamer", "scalar", "discrete", "nested", "warm"),
    "tia": world_model("tia", "matrix", "multi"),
    "inverse": world_model("inverse", "whole", "binary", "image"),
    "mlsh": Agent(MLSH, IMAGES, refuses=IMAGES, misfit=NET_ARCH),
    "rllib": Agent(
        [*TOY, RLLIB], MASKS, refuses=MASKS, misfit=("agent.algorithm=APPO", "agent.algorithm=PPO")
    ),
}
RECURRENT = Agent(
    [*SHIPPED["ppo"].sources, "agent={memory: gru, memory_size: 4, sequence_length: 4}"],
    ("nested", "parts"),
    misfit=("agent.memory_size=5", "agent.memory_size=4"),
)
ENCODER = "agent.encoder=tests.support.encoders:Mixed"
WITH_ENCODER = {
    f"{kind}-encoder": SHIPPED[kind]._replace(
        sources=[*SHIPPED[kind].sources, ENCODER], quick=quick
    )
    for kind, quick in {"ppo": ("nested", "parts"), "sac": ("parts",), "dqn": ()}.items()
}
EXAMPLES = {
    "linear": Agent([*TOY, "agent={kind: linear, n_steps: 16}"], ALL, refuses=IMAGES),
    "q": Agent(
        [*TOY, "agent={kind: q, n_steps: 16, gradient_steps: 2, batch_size: 8, net_arch: [8]}"],
        ("scalar", "binary", "parts", "warm"),
        refuses=BOXES,
        misfit=NET_ARCH,
    ),
}
if own := os.environ.get("TEST_AGENT"):
    sources = [source for source in TOY if not source.startswith("agent")]
    AGENTS = {"own": Agent([*sources, own], ALL, refuses=None, updates=None)}
else:
    AGENTS = SHIPPED | {"recurrent": RECURRENT} | WITH_ENCODER | EXAMPLES


def case(kind, name, *values):
    return pytest.param(kind, *values, marks=[] if name in AGENTS[kind].quick else pytest.mark.slow)


def env_with(space):
    """A family of tasks, which suits every agent. It raises on an action that it rules out."""
    mask = ["env.action_mask=legal.now"] if "mask" in SPACES[space] else []
    return [f"env.id={ENVS}:SpacedFamily", f"env.kwargs={SPACES[space]}", *mask]


def first_env_taken(agent, *preferred):
    for space in (*preferred, *SPACES):
        config, env = config_of(*agent.sources, *env_with(space)), Spaced(**SPACES[space])
        spaces = Spaces(env.observation_space, env.action_space, config.env.action_mask, tasks=2)
        with contextlib.suppress(rollyard.InputError):
            config.agent.check(spaces, config.env.count)
            return env_with(space)
    pytest.fail("It refuses every space.")


@pytest.fixture
def agent(kind, request):
    if kind in EXAMPLES:
        request.getfixturevalue("example")
    return AGENTS[kind]


@pytest.fixture
def run(agent, store):
    return lambda *more, **options: rollyard.run(
        *agent.sources, *SHORT, *more, **{"store": store, **options}
    )


def test_every_kind_that_ships_is_held_to_this():
    registered = distribution("rollyard").entry_points.select(group=registry.ENTRY_POINT_GROUP)
    assert registered.names == SHIPPED.keys()


@pytest.mark.parametrize("kind", AGENTS)
def test_reading_its_config_loads_no_framework(agent):
    module = type(config_of(*agent.sources).agent).__module__
    code = f"import sys; sys.path[:] = {sys.path}; import {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "keras", "prefect", "ray", "tensorflow", "torch"} & set(loaded)


@pytest.mark.parametrize(("kind", "space"), [case(k, s, s) for k in AGENTS for s in SPACES])
def test_a_space_is_refused_at_once_or_trains_and_its_snapshot_acts(agent, run, store, space):
    try:
        summary = run(*env_with(space))
    except rollyard.InputError as error:
        assert not list(store.glob("*/run.json")), "Refuse it in `check`, before a run is made."
        if agent.refuses is None:
            warnings.warn(f"It refuses {SPACES[space]}: {error}", stacklevel=1)
        else:
            assert space in agent.refuses
        return
    assert space not in (agent.refuses or ())
    updates = len(curve(summary.uri))
    assert updates == agent.updates if agent.updates else updates > 0
    assert summary.exact == (config_of(*agent.sources).agent.why_inexact() is None)

    def played(deterministic, seed):
        policy = rollyard.load_policy(summary.snapshot, deterministic=deterministic, seed=seed)
        env, state, actions = Spaced(**SPACES[space]), None, []
        assert policy.observation_space == env.observation_space
        assert policy.action_space == env.action_space
        observation, _ = env.reset(seed=1)
        for _ in range(6):
            action, state = policy.act(observation, state)
            observation, *_ = env.step(action)
            actions.append(action)
        return actions

    np.testing.assert_array_equal(played(True, seed=0), played(True, seed=1))
    np.testing.assert_array_equal(played(False, seed=0), played(False, seed=0))


@pytest.mark.parametrize("kind", [case(kind, "parts") for kind in AGENTS])
def test_a_run_in_two_parts_equals_one_in_one_or_says_why_not(agent, run, tmp_path):
    env = first_env_taken(agent, "nested")
    first = run(*env, "steps=131")
    parts = run(*env)
    assert parts.run == first.run and parts.steps >= 250
    assert parts.weights_sha256 != first.weights_sha256, "It has learned nothing since."
    if reason := config_of(*agent.sources).agent.why_inexact():
        assert parts.inexact_reasons == [reason]
        return
    whole = run(*env, store=tmp_path / "whole")
    assert parts.exact and parts.weights_sha256 == whole.weights_sha256
    assert curve(parts.uri) == curve(whole.uri)


@pytest.mark.parametrize("kind", [case(kind, "warm") for kind in AGENTS])
def test_a_warm_start_has_all_weights_and_is_pinned_at_the_first_start(agent, run, store):
    env, config = first_env_taken(agent), config_of(*agent.sources).agent
    source = run(*env, name="source")
    idle = ["init_from=source", *(["agent.pretrain=0"] if hasattr(config, "pretrain") else [])]
    warm = run(*env, *idle, "steps=24", name="warm")
    if config.steps_per_update() > 1:  # so it has made no update
        assert warm.weights_sha256 == source.weights_sha256

    moved = (store / "source").rename(store.parent / "gone")
    longer = run(*env, *idle, name="warm")
    assert longer.status == "completed" and longer.weights_sha256 != source.weights_sha256

    [snapshot] = moved.glob("snapshots/*")
    with pytest.raises(rollyard.InputError, match="The environment does not fit init_from"):
        run(*env, f"init_from={snapshot}", "env.kwargs.observation=whole")
    if agent.misfit:
        with pytest.raises(rollyard.InputError, match=re.escape(f"Set {agent.misfit[1]}")):
            run(*env, f"init_from={snapshot}", agent.misfit[0])
