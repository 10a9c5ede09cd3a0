"""The gate's decision, on simulated returns."""

import contextlib
import math
import re

import numpy as np
import pytest

from benchmarks.gate import BETTER, EQUAL, SHAPES, contest, limited
from rollyard import InputError
from rollyard.core.seeds import Purpose, episode_seed, purpose_of
from rollyard.tasks.records.scores import Score
from rollyard.tasks.registry.gate.sequential_test import looks
from rollyard.tasks.registry.gate.verdict import decide, is_final, require_showable
from tests.support.gate_policies import gate_of

TRIALS = 300


def score(returns, **metrics):
    returns = list(map(float, returns))
    known = {"mean_return": None, "capped": 0, "seeds": []}
    return Score(returns=returns, lengths=[1] * len(returns), metrics=metrics, **known)


@pytest.mark.parametrize("knowledge", ["declared", "seen"])
@pytest.mark.parametrize("case", EQUAL)
def test_a_policy_of_equal_mean_rarely_passes(case, knowledge):
    assert contest(EQUAL[case], knowledge, TRIALS, 0, episodes=30, max_episodes=400).share <= 0.05


@pytest.mark.parametrize("knowledge", ["declared", "seen"])
@pytest.mark.parametrize("case", [case for case in BETTER if "Negated" not in case])
def test_a_policy_that_is_better_by_half_a_standard_deviation_mostly_passes(case, knowledge):
    assert contest(BETTER[case], knowledge, TRIALS, 0).share >= 0.9


def test_a_rate_at_its_limit_rarely_passes_and_one_well_within_mostly_does():
    assert limited(0.01, TRIALS, 0).share <= 0.05
    assert limited(0.001, TRIALS, 0).share >= 0.9


def test_the_interval_covers_the_gain_though_most_samples_miss_a_disaster():
    shape, gate = SHAPES["A disaster in 1 of 200"], gate_of("range=[0, 1]")
    samples = shape.draw(np.random.default_rng(0), (40, 100))
    intervals = [decide(score(one), score([0.5] * 100), gate, {}).interval for one in samples]
    assert all(low < shape.mean - 0.5 < high < low + 0.15 for low, high in intervals)


@pytest.mark.parametrize(
    ("settings", "first", "last"),
    [([], 100, 2000), (["episodes=5000"], 5000, 5000), (["max_episodes=50"], 50, 50)],
)
def test_the_gate_looks_from_episodes_to_max_episodes(settings, first, last):
    counts = list(looks(gate_of(*settings)))
    assert (counts[0], counts[-1]) == (first, last) and counts == sorted(set(counts))


@pytest.mark.parametrize(
    ("gain", "settings", "verdict", "stops"),
    [
        (0, [], "inconclusive", False),
        (0, ["max_episodes=100"], "inconclusive", True),
        (0, ["margin=5"], "inconclusive", True),
        (5, ["margin=5"], "inconclusive", False),
        (6, ["margin=5"], "promote", True),
        (-1, [], "reject", True),
        (6, ["limits.crashes.max=0.5"], "promote", True),
        (6, ["limits.crashes.max=0.22"], "inconclusive", False),
        (6, ["limits.crashes.max=0.05"], "reject", True),
        (6, ["limits.crashes.min=0.5"], "reject", True),
        (6, ["limits.crashes={max: 0.5, range: [0, 100]}"], "inconclusive", False),
        (6, ["limits.odd.max=1"], "reject", True),
        (6, ["limits.cost.max=2"], "reject", True),
        (6, ["limits.cost.min=2"], "promote", True),
        (6, ["limits.length.max=0.5"], "reject", True),
        (None, [], "promote", True),
        (None, ["floor=1.5"], "promote", True),
        (None, ["floor=2"], "inconclusive", False),
        (None, ["floor=3"], "reject", True),
    ],
)
def test_ties_margins_limits_and_floors(gain, settings, verdict, stops):
    returns = np.arange(100) % 5
    metrics = {"crashes": [1, 0, 0, 0, 0] * 20, "odd": [math.nan] * 100}
    ours = score(returns, cost=[math.inf] + [1] * 99, **metrics)
    asked = ours, None if gain is None else score(returns - gain), gate_of(*settings), {}
    assert (decide(*asked).verdict, is_final(*asked)) == (verdict, stops)


@pytest.mark.parametrize(
    ("crashes", "seen", "message"),
    [
        ([1] + [None] * 99, {}, "only 1 of 100 episodes reported it"),
        ([0] * 99 + [None], {}, "only 99 of 100 episodes reported it"),
        ([0] * 100, {"crashes": (0, math.inf)}, "an earlier episode's crashes was inf"),
    ],
)
def test_a_limit_that_more_episodes_could_not_show_gets_no_verdict(crashes, seen, message):
    asked = score([0] * 100, crashes=crashes), None, gate_of("limits.crashes.max=0.01"), seen
    assert is_final(*asked)
    with pytest.raises(InputError, match=message):
        decide(*asked)


@pytest.mark.parametrize(
    ("setting", "seen", "message"),
    [
        ("limits.crashes.max=0.001", {}, "takes 3,"),
        ("limits.crashes.max=0", {}, "no number of episodes"),
        ("limits.crashes.min=1", {"crashes": (1, 1)}, "no number of episodes"),
        ("limits.crashes.max=0.01", {"crashes": (0, 40)}, "between 0 and 40"),
        ("limits.crashes={max: 0.01, range: [0, 40]}", {}, "between 0 and 40"),
        ("floor=499.9", {"return": (8, 500)}, "gate.floor: with return between 8 and 500"),
        ("limits.crashes.max=0.01", {}, None),
        ("limits.crashes.max=50", {}, None),
        ("limits.crashes.max=0.001", {"crashes": (0, 0.002)}, None),
        ("limits.crashes={max: 0.001, range: [0, 0.01]}", {}, None),
        ("floor=0.9999", {}, None),
        ("floor=600", {"return": (8, 500)}, None),
    ],
)
def test_only_a_limit_that_faultless_episodes_would_not_show_is_refused(setting, seen, message):
    with pytest.raises(InputError, match=message) if message else contextlib.nullcontext():
        require_showable(gate_of(setting), seen)


def test_the_episodes_that_a_refusal_asks_for_are_just_enough():
    limit = "limits.crashes.max=0.01"
    with pytest.raises(InputError) as refused:
        require_showable(gate_of(limit, "max_episodes=100"), {})
    needed = int(re.search(r"takes (\d+) episodes", str(refused.value))[1])
    for count, verdict in [(needed - 1, "inconclusive"), (needed, "promote")]:
        faultless = score([0] * count, crashes=[0] * count)
        assert decide(faultless, None, gate_of(limit), {}).verdict == verdict


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("margin=-1", "gate.margin: must be greater than or equal to 0"),
        ("episodes=2", "gate.episodes: must be greater than or equal to 10"),
        ("episodes=1e9", "gate.episodes: must be less than or equal to 100000"),
        ("flor=1", "Did you mean floor?"),
        ("floor=nan", "gate.floor: must be a finite number"),
        ("limits.left=3", "gate.limits.left: must be a section"),
        ("limits.left={}", "gate.limits.left: needs a min or a max"),
        ("limits.left={min: 2, max: 1}", "its min is above its max"),
        ("range=5", "gate.range: must be [low, high], such as"),
        ("range=[1, 0]", "gate.range: must be [low, high]: two finite numbers"),
        ("range=[0, .inf]", "finite"),
        ("limits.return={min: 1, range: [0, 2]}", "declare it as gate.range"),
        ("limits.length={min: 1, missing: 0}", "every episode has a length"),
        ("env.kwarg.demand=march.csv", "gate.env.kwarg: unknown key. Did you mean kwargs?"),
        ("env.time_limit=0", "gate.env.time_limit: must be greater than 0"),
        ("env.kwargs.password=hunter2-x9", "gate.env.kwargs.password: a password or token"),
    ],
)
def test_a_bad_setting_names_its_key(setting, message):
    with pytest.raises(InputError, match=re.escape(message)):
        gate_of(setting)


@pytest.mark.parametrize("purpose", Purpose)
def test_a_seed_has_one_purpose_whatever_it_derives_from(purpose):
    assert {purpose_of(episode_seed(seed, purpose, 0)) for seed in range(100)} == {purpose}
