"""The estimates, against `rliable` on the same scores, and how often their intervals hold."""

import math

import numpy as np
import pytest
from rliable import metrics
from scipy.stats import binom, binomtest, ttest_1samp

from benchmarks import coverage
from rollyard.tasks.reports.statistics import improvement, interquartile_mean, is_better
from tests.support.scored_runs import score_of

DRAWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "skewed": lambda rng, shape: rng.lognormal(size=shape),
    "tied": lambda rng, shape: rng.integers(0, 4, shape).astype(float),
}


def scores(kind, runs, environments, seed=0):
    """[run, environment], with the environments far apart, so that stratifying matters."""
    drawn = DRAWS[kind](np.random.default_rng(seed), (runs, environments))
    return drawn + 3 * np.arange(environments)


@pytest.mark.parametrize("kind", DRAWS)
def test_the_estimates_are_those_of_rliable(kind):
    for runs in range(1, 12):
        for environments in (1, 3):
            x, y = scores(kind, runs, environments), scores(kind, 5, environments, seed=1)
            assert interquartile_mean(x.T).value == pytest.approx(metrics.aggregate_iqm(x))
            expected = metrics.probability_of_improvement(x, y)
            assert improvement(x.T, y.T).value == pytest.approx(expected)


def test_the_interval_of_three_seeds_is_student_s():
    given = [1, 2, 6]
    expected = ttest_1samp(given, 0).confidence_interval(0.97)
    assert interquartile_mean([given]).interval == pytest.approx(expected)


def test_one_or_two_seeds_in_any_environment_give_no_interval():
    assert interquartile_mean([[1, 2, 3], [7, 9]]) == (4, None)
    assert improvement([[1, 2, 3]], [[2]]) == (0.5, None)


def test_seeds_that_tie_give_no_interval_rather_than_one_of_no_width():
    assert interquartile_mean([[500] * 3]) == (500, None)
    assert interquartile_mean([[20, 500, 500, 500, 500]]) == (500, None)
    assert interquartile_mean([[0.1] * 3, [0.7] * 3]).interval is None


def test_an_infinite_score_is_the_highest_of_all():
    assert interquartile_mean([[1, 2, 3, 4, math.inf]]) == interquartile_mean([[1, 2, 3, 4, 5]])
    assert interquartile_mean([[1, 2, math.inf]]) == (math.inf, None)
    assert interquartile_mean([[-math.inf, 2, math.inf]]) is None
    assert improvement([[math.inf]], [[1, math.inf]]).value == 0.75


def test_the_order_of_the_runs_changes_nothing():
    x, y = scores("normal", 7, 2).T, scores("normal", 5, 2, seed=1).T
    assert interquartile_mean(x) == interquartile_mean(x[:, ::-1])
    assert improvement(x, y) == improvement(x[:, ::-1], y[:, ::-1])


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("kind", ["Normal", "Uniform", "Exponential", "One seed in five fails"])
def test_an_interval_over_few_seeds_covers(kind, seeds):
    assert 0.92 <= coverage.over_seeds(coverage.SEED_SCORES[kind], seeds, 2000) < 0.99


@pytest.mark.parametrize("kind", ["Normal", "Exponential"])
def test_an_interval_over_several_environments_covers(kind):
    assert coverage.over_environments(coverage.SEED_SCORES[kind], 3, 500) >= 0.92


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize(("gain", "spread"), [(0, 1), (2, 1), (0, 10)])
def test_the_interval_of_an_improvement_covers(gain, spread, seeds):
    assert coverage.of_improvement(gain, spread, seeds, 1000) >= 0.92


def test_equal_recipes_rarely_have_a_winner_however_many_there_are():
    assert coverage.with_winner([0, 0], 5, 1000) <= 0.05
    assert coverage.with_winner([0] * 6, 10, 200) <= 0.05
    assert coverage.with_winner([4, 0], 5, 200) >= 0.95


@pytest.mark.parametrize(
    ("seeds", "environments", "pairs", "is_shown"),
    [(3, 1, 1, False), (4, 1, 1, False), (5, 1, 3, True), (5, 1, 6, False), (3, 2, 1, True)],
)
def test_winning_every_run_shows_a_winner_only_with_enough_seeds(
    seeds, environments, pairs, is_shown
):
    worse = np.tile(np.arange(seeds), (environments, 1))
    assert is_better(worse + seeds, worse, pairs) == is_shown
    assert not is_better(worse, worse + seeds, pairs)


@pytest.mark.parametrize("kind", ["Normal", "Exponential", "Normal, with 69% at a ceiling"])
def test_an_interval_over_ten_episodes_covers(kind):
    assert 0.92 <= coverage.over_episodes(coverage.RETURNS[kind], 10, 1500) < 0.99


@pytest.mark.parametrize("episodes", [2, 10, 100])
def test_the_interval_of_any_rate_covers(episodes):
    counts, rates = np.arange(episodes + 1), np.linspace(0.001, 0.999, 999)[:, None]
    intervals = [score_of([1] * k + [0] * (episodes - k)).interval for k in counts]
    low, high = np.transpose(intervals)
    chances = binom.pmf(counts, episodes, rates) * ((low <= rates) & (rates <= high))
    assert chances.sum(axis=1).min() >= 0.95
    assert intervals[1] == pytest.approx(binomtest(1, episodes).proportion_ci())


def test_equal_returns_do_not_claim_certainty():
    assert score_of([500] * 10).interval == pytest.approx((345.75, 500), abs=0.01)
    assert score_of([-200] * 10).interval == pytest.approx((-200, -138.3), abs=0.01)
    assert score_of([0.1 + 0.2, 0.3] * 5).interval == pytest.approx((0.207, 0.3), abs=0.001)


def test_a_stored_interval_is_worked_out_anew():
    score = score_of([1] * 10)
    assert score.model_validate(score.model_dump() | {"interval": (1, 1)}).interval[0] < 0.7
