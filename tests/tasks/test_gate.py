"""The gate's decision, on simulated returns."""

import re

import numpy as np
import pytest
from scipy import stats

from rollyard import InputError
from rollyard.core.seeds import Purpose, episode_seed, purpose_of
from rollyard.tasks.models.decision import decide
from rollyard.tasks.records.scores import Score
from tests.support.contests import gate_of

TRIALS, DEFAULT = 2000, gate_of()
SHAPES = {
    "normal": stats.norm(),
    "exponential": stats.expon(),
    "lognormal": stats.lognorm(1),
    "rare disasters": stats.pearson3(-4),
}


def score(returns, **metrics):
    returns = list(map(float, returns))
    known = {"mean_return": None, "interval": None, "capped": 0, "seeds": []}
    return Score(returns=returns, lengths=[1] * len(returns), metrics=metrics, **known)


def promoted(candidate, incumbent, shift=0):
    """The share of trials. The two draws are independent, so pairing gains nothing."""
    rng, size = np.random.default_rng(0), (TRIALS, DEFAULT.episodes)
    pairs = zip(
        candidate.rvs(size=size, random_state=rng) + shift,
        incumbent.rvs(size=size, random_state=rng),
        strict=True,
    )
    return sum(decide(score(a), score(b), DEFAULT).verdict == "promote" for a, b in pairs) / TRIALS


@pytest.mark.parametrize("shape", SHAPES)
def test_an_equal_policy_rarely_passes_and_a_better_one_mostly_does(shape, record_property):
    returns = SHAPES[shape]
    equal, better = promoted(returns, returns), promoted(returns, returns, returns.std() / 2)
    record_property("rates", (equal, better))
    assert equal <= 0.05 and better >= 0.9


@pytest.mark.parametrize(("low", "high"), [(0.02, 0.16), (0.1, 0.3), (0.5, 0.74), (0.8, 0.96)])
def test_so_too_with_returns_of_0_or_1(low, high, record_property):
    worse, finer = stats.bernoulli(low), stats.bernoulli(high)
    assert (high - low) / np.sqrt((worse.var() + finer.var()) / 2) == pytest.approx(0.5, abs=0.02)
    equal, better = promoted(worse, worse), promoted(finer, worse)
    record_property("rates", (equal, better))
    assert equal <= 0.05 and better >= 0.9


def test_against_a_steady_incumbent_rare_disasters_pass_as_often_as_the_manual_says():
    for returns, rate in [(SHAPES["rare disasters"], 0.07), (stats.bernoulli(0.98), 0.13)]:
        steady = stats.norm(returns.mean(), 1e-9)
        assert promoted(returns, steady) == pytest.approx(rate, abs=0.015)


def test_the_interval_is_that_of_the_paired_t_test():
    rng = np.random.default_rng(0)
    luck = 100 * rng.normal(size=30)
    ours, theirs = luck + rng.normal(2, 1, 30), luck + rng.normal(0, 1, 30)
    decision = decide(score(ours), score(theirs), DEFAULT)
    assert decision.interval == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())
    assert decision.verdict == "promote"


@pytest.mark.parametrize(
    ("gain", "settings", "verdict"),
    [
        (0, [], "inconclusive"),
        (0, ["margin=5"], "inconclusive"),
        (5, ["margin=5"], "inconclusive"),
        (6, ["margin=5"], "promote"),
        (-1, [], "reject"),
        (6, ["limits.crashes.max=0.25"], "promote"),
        (6, ["limits.crashes.max=0.2"], "reject"),
        (6, ["limits.crashes.min=0.3"], "reject"),
        (6, ["limits.odd.max=1"], "reject"),
        (6, ["limits.length.max=0.5"], "reject"),
        (None, [], "promote"),
        (None, ["floor=2"], "promote"),
        (None, ["floor=2.1"], "reject"),
        (None, ["limits.crashes.max=0"], "reject"),
    ],
)
def test_ties_margins_limits_and_floors(gain, settings, verdict):
    ours = score(range(5), crashes=[1, 0, 0, 0, None], odd=[float("nan")] * 5)
    theirs = None if gain is None else score(np.arange(5) - gain)
    assert decide(ours, theirs, gate_of(*settings)).verdict == verdict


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
        ("incumbent=pid", "gate.incumbent: must be module:callable"),
    ],
)
def test_a_bad_setting_names_its_key(setting, message):
    with pytest.raises(InputError, match=re.escape(message)):
        gate_of(setting)


@pytest.mark.parametrize("purpose", Purpose)
def test_a_seed_has_one_purpose_whatever_it_derives_from(purpose):
    assert {purpose_of(episode_seed(seed, purpose, 0)) for seed in range(100)} == {purpose}
