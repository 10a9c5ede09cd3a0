"""Entries of any scale are learned, and outliers leave the statistics alone."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces as gs

import rollyard
from rollyard.agents.dreamer.preprocessing import DreamerInputs
from rollyard.agents.mlsh.networks import MLSHInputs, MLSHNetworks
from rollyard.agents.nn.features import Features
from rollyard.agents.nn.normalization import ObservationStatistics, RewardScaler, clipped
from rollyard.agents.nn.outliers import Outliers
from rollyard.api.training import plan_run
from rollyard.cli import run_output
from rollyard.core.communicator import ALONE
from rollyard.core.errors import InputError
from rollyard.envs.actions import Continuous
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import open_store
from tests.support import scales
from tests.support.pipelines import MLSH, WORLD, config_of, curve
from tests.support.scales import HERE

rng = np.random.default_rng(0)
TABLE = (8, 10, 4)
LARGEST = float(np.finfo(np.float32).max)


def spaces_of(observation, **keys):
    return Spaces(observation, gs.Discrete(2), **keys)


def fitted(space, rows, outliers=None):
    blank = ObservationStatistics.blank(Features(spaces_of(space), (0, 1)))
    return blank.including([{"observation": rows}], outliers or Outliers())


@pytest.mark.parametrize(
    ("name", "steps"), [("PriceTable", 3100), ("Hertz", 8200), ("Glitch", 4600)]
)
def test_ppo_learns(name, steps, store, caplog, monkeypatch):
    monkeypatch.setattr(scales.Glitch, "frames", 0)
    summary = rollyard.run(
        f"env.id={HERE}:{name}",
        "agent={kind: ppo, n_steps: 64, learning_rate: 0.002, n_epochs: 4}",
        f"steps={steps}",
        f"evaluate={{every: {steps}, episodes: 1}}",
        "rollout={episodes: 10, videos: 0}",
        store=store,
    )
    assert summary.mean_return >= 9.5
    assert ("observation[0] was 1e+09, an outlier" in caplog.text) == (name == "Glitch")
    assert curve(summary.uri)[-1].get("train/outliers", 0) == (name == "Glitch")


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (2.4e9, 2.5e9, "f8"),
        (0, 1e9, "f4"),
        (1e9, 1e10, "f8"),
        (-3e9, 3e9, "f8"),
        (-5e12, -4e12, "f4"),
        (0, 2**32, "f8"),
        (2e9, 2**31 - 1, "i4"),
        (0, 255, "u1"),
    ],
)
def test_finite_action_bounds_are_bounds(low, high, dtype):
    actions = Continuous(gs.Box(low, high, (1,), np.dtype(dtype)))
    found = actions.to_env(np.float32([[-1], [0], [1]])).ravel()
    np.testing.assert_allclose(found, [low, (low + high) / 2, high], 1e-6, 0.5)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (-1e9, 1e9, "f4"),
        (-1e20, 1e20, "f4"),
        (-LARGEST, LARGEST, "f4"),
        (-LARGEST, LARGEST, "f8"),
        (0, LARGEST, "f4"),
        (-65504, 65504, "f2"),
        (-np.inf, 1e9, "f8"),
        (-(2**31), 2**31 - 1, "i4"),
        (0, 2**31 - 1, "i4"),
        (0, 2**63 - 1, "i8"),
    ],
)
def test_a_plain_stand_in_for_infinity_is_no_bound(low, high, dtype):
    actions = Continuous(gs.Box(low, high, (1,), np.dtype(dtype)))
    assert np.abs(actions.to_env(np.float32([[-1], [1]]))).max() <= 3


@pytest.mark.parametrize(
    ("space", "offset", "size"),
    [
        (gs.Box(0, 1, (3,)), 0, 1e-8),
        (gs.Box(0, 1e10, (3,), np.float64), 2.4e9, 1),
        (gs.Box(-1e6, 1e6, TABLE), 0, 1),
        (gs.Box(0, 100, TABLE), np.arange(320).reshape(TABLE) / 4, 0.01),
        (gs.Box(0, 65535, (8, 8, 1), np.uint16), 1000, 20),
    ],
    ids=["tiny", "offset", "loose bounds", "cells", "depth"],
)
def test_entries_are_standardised_by_what_is_seen(space, offset, size):
    rows = (offset + size * rng.normal(size=(500, *space.shape))).astype(space.dtype)
    seen = {"observation": rows}
    world = DreamerInputs.blank(config_of(*WORLD).agent, spaces_of(space))
    world = world.fitted([seen | {"reward": np.ones(500)}], Outliers())
    for inputs in (fitted(space, rows).inputs(seen, clipped), world.observation(seen)):
        [scores] = inputs.values()
        assert np.abs(scores.mean(axis=0)).max() < 0.01
        assert np.abs(scores.std(axis=0) - 1).max() < 0.2


def test_both_levels_of_mlsh_read_a_tiny_or_a_huge_entry_near_unit_size():
    space = gs.Box(-np.inf, np.inf, (2,))
    rows = (rng.normal(size=(500, 2)) * [1e-6, 1e6]).astype("f")
    networks = MLSHNetworks(config_of(*MLSH).agent, spaces_of(space, tasks=2))
    for inputs in MLSHInputs(networks, fitted(space, rows))({"observation": rows}):
        np.testing.assert_allclose(inputs.std(axis=0), 1, atol=0.05)


@pytest.mark.parametrize("space", [gs.Box(-9, 9, (3,)), gs.Box(-9, 9, TABLE)], ids=str)
@pytest.mark.parametrize(
    ("places", "value"), [([0], 1e9), ([70], -3e38), ([9, 499], 9999), (range(100, 150), 1e9)]
)
def test_outliers_are_left_out_of_the_statistics_and_reported(space, places, value, caplog):
    rows, outliers = rng.normal(size=(500, *space.shape)).astype("f"), Outliers()
    rows[list(places), 1] = value
    weights = fitted(space, rows, outliers).weights()
    assert max(x.max(initial=0) for name, x in weights.items() if "variance" in name) < 1.5
    assert outliers.count == len(places) and caplog.text.count(f"was {value:.4g}") == 1


def test_rare_flags_heavy_tails_and_large_amounts_are_no_outliers():
    flag, amount = np.arange(2000) == 7, 1e9 * (rng.random(2000) < 0.1)
    rows = np.stack([flag, amount, rng.lognormal(size=2000), np.arange(2000) ** 3], axis=1)
    outliers = Outliers()
    statistics = fitted(gs.Box(0, np.inf, (4,), np.float64), rows, outliers)
    assert outliers.count == 0
    np.testing.assert_allclose(statistics.weights()["observation.variance"], rows.var(axis=0))


@pytest.mark.parametrize("name", ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1"])
def test_classic_tasks_have_no_outliers(name):
    env, rows, outliers = gym.make(name), [], Outliers()
    env.action_space.seed(0), env.reset(seed=0)
    for _ in range(500):
        observation, _, *ended, _ = env.step(env.action_space.sample())
        rows.append(env.reset()[0] if any(ended) else observation)
    fitted(env.observation_space, np.array(rows), outliers)
    assert outliers.count == 0


def test_one_outlying_reward_leaves_the_scale_alone_but_one_that_returns_is_part_of_the_task():
    scale, first = RewardScaler(0.9, 4, ALONE, 2, Outliers()), np.ones((50, 4), bool)
    reward = rng.normal(size=(50, 4))
    reward[3, 1] = 1e9
    assert np.median(np.abs(scale.scaled({"reward": reward, "first": first}))) > 0.5
    scale.scaled({"reward": reward, "first": first})
    assert scale.weights()["return.variance"] > 1e14


def test_env_images_overrides_the_guess():
    space = gs.Dict(prices=gs.Box(-9, 9, TABLE), depth=gs.Box(0, np.inf, (6, 6)))
    found = [
        list(spaces_of(space, named_images=config_of(*WORLD, *named).env.images).images)
        for named in ([], ["env.images=[]"], ["env.images=[depth]"])
    ]
    assert found == [["observation.prices"], [], ["observation.depth"]]


@pytest.mark.parametrize(("key", "error"), [("camra", "mean camera"), ("speed", "cannot be an")])
def test_env_images_must_name_what_can_be_an_image(key, error):
    space = gs.Dict(camera=gs.Box(0, 1, TABLE), speed=gs.Box(0, 1, (2,)))
    with pytest.raises(InputError, match=f"env.images: .*{error}"):
        spaces_of(space, named_images=[key])


@pytest.mark.parametrize(
    ("sources", "line"),
    [
        (["PriceTable"], "an image of height 8, width 10 and 4 channels; scaling: standardised"),
        (["PriceTable", "env.images=[]"], "observation: a vector of 320; scaling: standardised"),
        (["Hertz"], "action: numbers; scaling: -1 to 1 becomes 2400000000 to 2500000000"),
        (["Cue", "agent.normalize_observations=false"], "a vector of 2; scaling: none"),
    ],
)
def test_check_lists_how_each_entry_is_read_and_scaled(sources, line, store):
    given = [f"env.id={HERE}:{sources[0]}", "agent.kind=ppo", "steps=9000", *sources[1:]]
    plan = plan_run(given, None, open_store(store), False, False)
    data, text = run_output.check(plan, plan.env_check)
    assert [entry["name"] for entry in data["entries"]] == ["observation", "action", "reward"]
    assert line in text.plain


def test_an_earlier_releases_spaces_are_read_as_they_were():
    now = Spaces(scales.PriceTable.observation_space, scales.Hertz.action_space)
    stored = {key: value for key, value in now.describe().items() if key != "version"}
    old = Spaces.from_description(stored)
    assert old.actions.to_env(np.float32([[1]])) == 2.4e9
    [image] = Features(old, (0, 1)).images
    assert (image.low, image.high, image.standardized) == (-1e6, 1e6, False)
