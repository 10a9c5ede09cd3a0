"""The statistics, against `rliable` on the same scores."""

import numpy as np
import pytest
from rliable import library, metrics

from rollyard.tasks.reports.statistics import improvement, interquartile_mean

DRAWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "skewed": lambda rng, shape: rng.lognormal(size=shape),
    "tied": lambda rng, shape: rng.integers(0, 4, shape).astype(float),
}


def scores(kind, runs, environments, seed=0):
    """[run, environment], with the environments far apart, so that stratifying matters."""
    drawn = DRAWS[kind](np.random.default_rng(seed), (runs, environments))
    return drawn + 3 * np.arange(environments)


def interval_of_rliable(given, statistic, resamples):
    np.random.seed(0)
    found = library.get_interval_estimates({"": given}, statistic, reps=resamples)
    return found[1][""].ravel()


@pytest.mark.parametrize("kind", DRAWS)
def test_the_estimates_are_those_of_rliable(kind):
    for runs in range(1, 12):
        for environments in (1, 3):
            x, y = scores(kind, runs, environments), scores(kind, 5, environments, seed=1)
            assert interquartile_mean(x.T, 10).value == pytest.approx(metrics.aggregate_iqm(x))
            expected = metrics.probability_of_improvement(x, y)
            assert improvement(x.T, y.T).value == pytest.approx(expected)


@pytest.mark.parametrize("kind", DRAWS)
@pytest.mark.parametrize("shape", [(10, 1), (6, 4)])
def test_the_stratified_interval_is_that_of_rliable(kind, shape):
    x = scores(kind, *shape)
    expected = interval_of_rliable(x, lambda s: np.array([metrics.aggregate_iqm(s)]), 5000)
    # Both are random: two seeds of rliable's own differ by as much.
    assert interquartile_mean(x.T).interval == pytest.approx(expected, abs=0.04 * np.ptp(expected))


@pytest.mark.parametrize("kind", ["skewed", "tied"])
def test_the_interval_of_an_improvement_is_that_of_rliable(kind):
    x, y = scores(kind, 8, 2), scores(kind, 6, 2, seed=1)
    expected = interval_of_rliable((x, y), metrics.probability_of_improvement, 1500)
    assert improvement(x.T, y.T).interval == pytest.approx(expected, abs=0.025)


def test_one_or_two_seeds_in_any_environment_give_no_interval():
    assert interquartile_mean([[1, 2, 3], [7, 9]]) == (4, None)
    assert improvement([[1, 2, 3]], [[2]]) == (0.5, None)
    assert interquartile_mean([[1, 2, 3]]) == (2, (1, 3))


def test_the_order_of_the_runs_changes_nothing():
    x, y = scores("normal", 7, 2).T, scores("normal", 5, 2, seed=1).T
    assert interquartile_mean(x) == interquartile_mean(x[:, ::-1])
    assert improvement(x, y) == improvement(x[:, ::-1], y[:, ::-1])


@pytest.mark.parametrize(("seeds", "coverage"), [(3, 0.75), (5, 0.89), (10, 0.94)])
def test_intervals_over_few_seeds_are_as_narrow_as_the_docs_say(seeds, coverage):
    trials = np.random.default_rng(0).normal(size=(2000, seeds))
    intervals = np.array([interquartile_mean([trial], 1000).interval for trial in trials])
    covered = (intervals[:, 0] < 0) & (intervals[:, 1] > 0)
    assert covered.mean() == pytest.approx(coverage, abs=0.01)
