"""How often each 95% interval holds the true value, and how often a report names a winner.

.venv/bin/python -m benchmarks.coverage [TRIALS]

It prints tables of docs/reference/benchmarks.md. Scores are simulated, so true values are known.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy.stats import trim_mean

from rollyard.core.protocols import Array
from rollyard.tasks.records.scores import mean_interval
from rollyard.tasks.reports.statistics import improvement, interquartile_mean, is_better

Draw: TypeAlias = Callable[[np.random.Generator, Any], Array]
"""Scores of a given shape."""
Interval: TypeAlias = tuple[float, float] | None
_POPULATION = 2_000_000
_SEED = 2024


def rate(chance: float) -> Draw:
    return lambda rng, shape: (rng.random(shape) < chance).astype(float)


def failing(chance: float) -> Draw:
    """About 1, or about 0 after a failure."""
    return lambda rng, shape: rng.normal(0, 0.05, shape) + (rng.random(shape) >= chance)


SMOOTH: dict[str, Draw] = {
    "Normal": lambda rng, shape: rng.normal(size=shape),
    "Uniform": lambda rng, shape: rng.random(shape),
    "Exponential": lambda rng, shape: rng.exponential(size=shape),
    "Log-normal": lambda rng, shape: rng.lognormal(size=shape),
}
SEED_SCORES = SMOOTH | {"One seed in five fails": failing(0.2), "Half of them fail": failing(0.5)}
RETURNS = SMOOTH | {
    "Normal, with 69% at a ceiling": lambda rng, shape: np.minimum(
        rng.normal(550, 100, shape), 500
    ),
    **{
        f"0 or 1, at a rate of {chance:.0%}": rate(chance) for chance in (0.02, 0.1, 0.5, 0.9, 0.98)
    },
    "-1 or 1, at a rate of 84%": lambda rng, shape: 2 * rate(0.84)(rng, shape) - 1,
    "0 or 100, at a rate of 5%": lambda rng, shape: 100 * rate(0.05)(rng, shape),
    "Nearly steady, but one episode in 20 fails": failing(0.05),
}


def covered(intervals: Iterable[Interval], truth: float) -> float:
    """A trial that gets no interval counts as a miss."""
    return float(np.mean([bool(ends and ends[0] <= truth <= ends[1]) for ends in intervals]))


def over_episodes(draw: Draw, episodes: int, trials: int) -> float:
    rng = np.random.default_rng(_SEED)
    truth = draw(rng, _POPULATION).mean()
    return covered(map(mean_interval, draw(rng, (trials, episodes)).tolist()), truth)


def over_seeds(draw: Draw, seeds: int, trials: int) -> float:
    rng = np.random.default_rng(_SEED)
    truth = trim_mean(draw(rng, _POPULATION), 0.25)
    return covered(map(_interval, draw(rng, (trials, 1, seeds))), truth)


def over_environments(draw: Draw, seeds: int, trials: int) -> float:
    """Three, each scaled as a report does, by the runs of this recipe and of a rival.

    The rival is a standard deviation worse in the first, equal in the second, and better in the
    third. The true value is that of all possible runs, on the scales of the trial.
    """
    rng = np.random.default_rng(_SEED)
    population = np.quantile(draw(rng, _POPULATION), (np.arange(400) + 0.5) / 400)
    hits = []
    for ours, theirs in draw(rng, (trials, 2, 3, seeds)):  # each [environment, seed]
        both = np.hstack([ours, theirs + population.std() * np.c_[[-1, 0, 1]]])
        worst, width = both.min(axis=1, keepdims=True), np.ptp(both, axis=1, keepdims=True)
        truth = trim_mean(((population - worst) / width).ravel(), 0.25)
        hits.append(covered([_interval((ours - worst) / width)], truth))
    return float(np.mean(hits))


def _interval(strata: Array) -> Interval:
    estimate = interquartile_mean(strata.tolist())
    return estimate.interval if estimate else None


def of_improvement(gain: float, spread: float, seeds: int, trials: int) -> float:
    """Of normal scores with this mean and standard deviation, over standard normal ones."""
    rng = np.random.default_rng(_SEED)
    truth = np.mean(rng.normal(gain, spread, _POPULATION) > rng.normal(size=_POPULATION))
    samples = rng.normal([[[gain]], [[0]]], [[[spread]], [[1]]], (trials, 2, 1, seeds)).tolist()
    return covered((improvement(*pair).interval for pair in samples), float(truth))


def with_winner(means: Sequence[float], seeds: int, trials: int, spread: float = 1) -> float:
    """In how many reports any recipe is shown to beat another. `spread` is the first one's."""
    spreads = [spread] + [1] * (len(means) - 1)
    shape = (trials, 1, seeds, len(means))
    samples = np.random.default_rng(_SEED).normal(means, spreads, shape).transpose(0, 3, 1, 2)
    pairs = len(means) * (len(means) - 1) // 2
    shown = [
        any(is_better(x, y, pairs) for x, y in itertools.permutations(recipes, 2))
        for recipes in samples.tolist()
    ]
    return float(np.mean(shown))


def table(title: str, unit: str, sizes: Sequence[int], rows: Mapping[str, list[float]]) -> None:
    print(f"\n| {title} | {' | '.join(f'{size} {unit}' for size in sizes)} |")
    print("|---" * (len(sizes) + 1) + "|")
    for name, shares in rows.items():
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


def main(trials: int) -> None:
    seeds, episodes = (3, 5, 10), (10, 30, 100)
    rows = {name: [over_seeds(d, n, trials) for n in seeds] for name, d in SEED_SCORES.items()}
    for name in ("Normal", "Exponential", "One seed in five fails"):
        shares = [over_environments(SEED_SCORES[name], n, trials) for n in seeds]
        rows[f"{name}, over three environments"] = shares
    table("A recipe's score", "seeds", seeds, rows)

    rivals = {
        "Equal recipes": (0, 1),
        "One has ten times the spread": (0, 10),
        "One is better by a standard deviation": (1, 1),
    }
    rows = {name: [of_improvement(*how, n, trials) for n in seeds] for name, how in rivals.items()}
    table("Probability of improvement", "seeds", seeds, rows)

    rows = {name: [over_episodes(d, n, trials) for n in episodes] for name, d in RETURNS.items()}
    table("A mean over episodes", "episodes", episodes, rows)

    fields: dict[str, tuple[list[float], float]] = {
        "Two equal recipes": ([0, 0], 1),
        "Four equal recipes": ([0] * 4, 1),
        "Two equal recipes, one with ten times the spread": ([0, 0], 10),
        "One of two is better by two standard deviations": ([2, 0], 1),
        "By four": ([4, 0], 1),
    }
    rows = {k: [with_winner(m, n, trials, s) for n in seeds] for k, (m, s) in fields.items()}
    table("A winner is named", "seeds", seeds, rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
