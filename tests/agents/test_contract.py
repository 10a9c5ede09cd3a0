"""What every agent must do, through the whole pipeline."""

import re

import gymnasium as gym
import pytest
import safetensors.numpy

import rollyard
from tests.support.environments import Spaced
from tests.support.pipelines import ENVS, PPO, WORLD, curve

SHORT = (
    "prefill.steps=20",
    "steps=250",
    "evaluate={every: 250, episodes: 1}",
    "rollout.episodes=1",
)


AGENTS = {
    "ppo": [*PPO, "agent.final_learning_rate="],
    **{kind: [*WORLD, f"agent.kind={kind}"] for kind in ("dreamer", "tia", "inverse")},
}


@pytest.fixture
def kind():
    return "ppo"


@pytest.fixture
def run(kind, store):
    return lambda *more, **options: rollyard.run(
        *AGENTS[kind], *more, **{"store": store, **options}
    )


def weights_of(snapshot):
    return safetensors.numpy.load_file(f"{snapshot}/weights.safetensors")


SPACES = [
    {"observation": "scalar", "action": "box"},
    {"observation": "matrix", "action": "open"},
    {"observation": "whole", "action": "scalar"},
    {"observation": "discrete", "action": "whole"},
    {"observation": "multi", "action": "binary", "mask": [1, 0, 1]},
    {"observation": "binary", "action": "multi", "mask": [1, 0, 0, 1, 1, 0]},
    {"observation": "nested", "action": "discrete", "mask": [1, 1, 0]},
    {"observation": "image", "action": "multi"},
]
# The world models share all that reads spaces, so they take turns; each gets the nested one.
TURNS = ["dreamer", "tia", "inverse", "dreamer", "tia", "inverse", "dreamer", "inverse"]


@pytest.mark.parametrize(
    ("kind", "kwargs"),
    [*(("ppo", kwargs) for kwargs in SPACES), *zip(TURNS, SPACES, strict=True)],
    ids=lambda given: given if isinstance(given, str) else "-".join(map(str, given.values())),
)
def test_every_space_trains_and_its_snapshot_acts_in_it(run, store, kind, kwargs):
    """The environment raises on any action outside its space or its mask."""
    mask = ["env.action_mask=legal.now"] if "mask" in kwargs else []
    summary = run(*SHORT, f"env.id={ENVS}:Spaced", f"env.kwargs={kwargs}", *mask)
    assert summary.exact and len(curve(summary.uri)) == (3 if kind == "ppo" else 4)
    for deterministic in (True, False):
        policy = rollyard.load_policy(summary.run, store=store, deterministic=deterministic, seed=0)
        env, state = Spaced(**kwargs), None
        observation, _ = env.reset(seed=1)
        for _ in range(6):
            action, state = policy.act(observation, state)
            observation, *_ = env.step(action)
        assert (policy.observation_space, policy.action_space) == (
            env.observation_space,
            env.action_space,
        )


@pytest.mark.parametrize(
    ("kind", "env"), [("ppo", "mujoco"), *((kind, "images") for kind in AGENTS)]
)
def test_a_run_in_two_parts_equals_one_in_one(run, tmp_path, env):
    nested = [f"env.id={ENVS}:Spaced", "env.kwargs.observation=nested"]
    env = ["env.id=Hopper-v4"] if env == "mujoco" else nested
    whole = run(*SHORT, *env, store=tmp_path / "whole")
    run(*SHORT, *env, "steps=131")
    parts = run(*SHORT, *env)
    assert parts.exact and parts.weights_sha256 == whole.weights_sha256
    assert curve(parts.uri) == curve(whole.uri)


def test_it_learns_to_balance_a_pole(store):
    summary = rollyard.run(
        "cartpole", "stop.target_return=400", "rollout={episodes: 5, videos: 0}", store=store
    )
    assert summary.mean_return > 300 > 10 * summary.baseline_return
    policy, env = rollyard.load_policy(summary.run, store=store), gym.make("CartPole-v1")
    observation, state = env.reset(seed=0)[0], None
    for _ in range(150):
        action, state = policy.act(observation, state)
        observation, _, fell, *_ = env.step(action)
        assert not fell


def test_it_learns_continuous_actions(run):
    box = (f"env.id={ENVS}:Spaced", "env.kwargs.action=scalar")  # pays the action, at most 2
    assert run(*box, "steps=3000", "agent.learning_rate=0.01").mean_return > 0.9 * 6 * 2


@pytest.mark.parametrize(("kind", "size"), [("ppo", "net_arch=[8]"), ("dreamer", "num_units=4")])
def test_a_warm_start_has_all_weights_and_is_pinned_at_the_first_start(run, store, kind, size):
    source = run(*SHORT, name="source")
    idle = ["init_from=source", *(["agent.pretrain=0"] if kind != "ppo" else [])]
    warm = run(*SHORT, *idle, "steps=24", name="warm")  # too short for an update
    assert warm.weights_sha256 == source.weights_sha256
    assert weights_of(warm.snapshot)["observation.count"] > (200 if kind == "ppo" else 20)

    moved = (store / "source").rename(store.parent / "gone")
    longer = run(*SHORT, *idle, name="warm")
    assert longer.status == "completed" and longer.weights_sha256 != source.weights_sha256

    [snapshot] = moved.glob("snapshots/*")
    with pytest.raises(rollyard.InputError, match=re.escape(f"Set agent.{size}")):
        run(f"init_from={snapshot}", "agent." + re.sub(r"\d", "9", size))
    with pytest.raises(rollyard.InputError, match="its observation is Box"):
        run(f"init_from={snapshot}", "env.id=CartPole-v1")


def test_an_extension_warns_if_a_schedule_jumps(run, caplog):
    run(*SHORT, "agent.final_learning_rate=0")
    run(*SHORT, "agent.final_learning_rate=0", "steps=504")
    assert "agent.learning_rate jumps from 0 to 0.00015" in caplog.text


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(run, meter, tmp_path):
    raw = "agent.normalize_rewards=false"
    meter.hooks[600] = lambda: {1: 1e30}
    with pytest.raises(rollyard.RollyardError, match="value_loss became non-finite"):
        run(raw)
    meter.steps = 0
    resumed = run(raw)
    assert meter.steps <= 900 + 4 * 30
    assert resumed.weights_sha256 == run(raw, store=tmp_path / "whole").weights_sha256
