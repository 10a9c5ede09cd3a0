"""The score of a set of episodes: returns, metrics, their means, and a mean's 95% interval.

`benchmarks/coverage.py` measures how often the interval holds. SciPy is imported late, so that a
command that shows no interval does not wait for it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Self

import numpy as np
from pydantic import computed_field

from rollyard.core.protocols import Array, Episode, Outcome
from rollyard.tasks.records.commits import Part

_QUANTILE = 0.975
_STUDENT_QUANTILE = 0.98
"""Ten skewed returns understate their skew. At 0.975, exponential ones are covered in under 94%."""
_ROUNDING = 1e-9


def mean_of(values: Sequence[float]) -> float | None:
    """Return the mean, which may be infinite. None for no values, or for both `inf` and `-inf`."""
    try:
        mean = fmean(values)
    except OverflowError:  # of the sum
        mean = sum(value / len(values) for value in values)
    except ValueError:
        return None
    return None if math.isnan(mean) else mean


def count_text(reported: Mapping[str, int], metric: str) -> str:
    """Return a text such as "in 9 of 100 episodes". It is empty if all reported the metric."""
    count, episodes = reported.get(metric, 0), reported.get("return", 0)
    return f"in {count:,} of {episodes:,} episodes" if count < episodes else ""


def crash_text(crashed: int, others: int) -> str:
    return f"{crashed:,} of {crashed + others:,} episodes kept crashing the simulator"


def mean_texts(means: Mapping[str, float], reported: Mapping[str, int]) -> dict[str, str]:
    """Format each mean, with its count of episodes unless every episode reported it."""
    texts = {}
    for name, count in reported.items():
        text = f"{means[name]:.5g}" if name in means else "undefined" if count else "not reported"
        some = count_text(reported, name)
        texts[name] = f"{text} ({some})" if some else text
    return texts


class TaskResult(Part):
    """How a meta-learner did on one task."""

    task: int
    frames: int
    """The adaptation budget that each fresh master had."""
    mean_return: float | None
    """The mean return of those masters after adapting."""
    curve: list[tuple[int, float]]
    """The masters' mean return while they adapted, by the frames so far."""
    subpolicies: list[float]
    """The mean return of each sub-policy alone."""

    def whole_curve(self) -> list[tuple[int, float]]:
        return self.curve + ([] if self.mean_return is None else [(self.frames, self.mean_return)])

    def means(self) -> dict[str, float]:
        adapted = {} if self.mean_return is None else {"adapted": self.mean_return}
        return adapted | {f"subpolicy_{k}": mean for k, mean in enumerate(self.subpolicies)}


class Score(Part):
    """The results of some episodes. Each list has a value for each episode."""

    mean_return: float | None
    returns: list[float]
    lengths: list[int]
    seeds: list[int]
    metrics: dict[str, list[float | None]]
    """The user's metrics. An episode that did not report one has None."""
    capped: int
    """How many episodes were cut off at `max_frames`."""
    tasks: list[TaskResult] = []
    crashed: list[int] = []
    """The seeds of further episodes, which kept crashing the simulator. Those may be the worst
    ones, so a score with any has no mean and no interval."""

    @classmethod
    def of(cls, episodes: Sequence[Episode], metrics: Iterable[str] = ()) -> Self:
        """Score the episodes. Each of `metrics` gets a column, even if no episode reported it."""
        whole = [episode for episode in episodes if "crashed" not in episode]
        score = cls.of_outcomes([episode["outcome"] for episode in whole], metrics)
        score = score.but(capped=sum(episode["capped"] for episode in whole))
        crashed = [episode["crashed"] for episode in episodes if "crashed" in episode]
        return score.but(crashed=crashed, mean_return=None) if crashed else score

    @classmethod
    def of_outcomes(cls, outcomes: Sequence[Outcome], metrics: Iterable[str] = ()) -> Self:
        returns = [outcome["reward"] for outcome in outcomes]
        names = sorted({*metrics, *(name for outcome in outcomes for name in outcome["metrics"])})
        return cls(
            mean_return=mean_of(returns),
            returns=returns,
            lengths=[outcome["frames"] for outcome in outcomes],
            seeds=[outcome["seed"] for outcome in outcomes],
            metrics={name: [o["metrics"].get(name) for o in outcomes] for name in names},
            capped=0,
        )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of the mean return. It is always computed, never read back."""
        return self.interval_of("return")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def reported(self) -> dict[str, int]:
        """How many episodes have a value in each column. All have a `return`."""
        return {name: len(self._values(name)) for name, own in self.columns().items() if own}

    def columns(self) -> dict[str, Sequence[float | None]]:
        """`return`, `length` and the user's metrics, with a value for each episode."""
        return {"return": self.returns, "length": self.lengths, **self.metrics}

    def means(self) -> dict[str, float]:
        """Return each column's mean, over the episodes that reported it."""
        return {name: mean for name in self.columns() if (mean := self.mean(name)) is not None}

    def mean(self, metric: str) -> float | None:
        return None if self.crashed else mean_of(self._values(metric))

    def cautious_mean(self, metric: str, worst: float) -> float | None:
        """Return the mean with `worst` for each episode that crashed. It serves only to rank."""
        values = self._values(metric)
        return mean_of(values + [worst] * len(self.crashed)) if values else None

    def crash_text(self) -> str:
        return crash_text(len(self.crashed), len(self.returns))

    def mean_texts(self) -> dict[str, str]:
        if self.crashed:
            return {"return": f"unknown ({self.crash_text()})"}
        return mean_texts(self.means(), self.reported)

    def is_partial(self, metric: str) -> bool:
        """Whether some episodes lack the metric, so that its mean cannot be compared."""
        return None in self.metrics.get(metric, ())

    def interval_of(self, metric: str) -> tuple[float, float] | None:
        return None if self.crashed else mean_interval(self._values(metric))

    def ranking(self, metric: str, goal: str) -> list[int]:
        """Return the episodes' numbers, best first, or none if an episode lacks the metric."""
        column = [] if self.is_partial(metric) else self._values(metric)
        return sorted(range(len(column)), key=column.__getitem__, reverse=goal == "max")

    def _values(self, metric: str) -> list[float]:
        return [value for value in self.columns().get(metric, ()) if value is not None]


def total_reported(scores: Iterable[Score]) -> dict[str, int]:
    """Add up the `reported` counts of several scores."""
    total: Counter[str] = Counter()
    for score in scores:
        total.update(score.reported)
    return dict(total)


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return the mean's 95% interval. None for fewer than two values, or an infinite one."""
    sample = np.array(values, float)
    if len(sample) < 2 or not np.isfinite(sample).all():
        return None
    unit = float(sample[np.abs(sample).argmax()]) or 1.0
    sample /= unit
    ones = sample > 1 - _ROUNDING
    if (ones | (np.abs(sample) < _ROUNDING)).all():
        # A rate, in some unit. Values that are all equal are read so too: having no spread, they
        # would otherwise get an interval of no width, however few they are.
        count, successes = len(sample), int(ones.sum())
        ends = 1 - _rate_bound(count - successes, count), _rate_bound(successes, count)
    else:
        ends = -_upper_bound(-sample), _upper_bound(sample)
    low, high = sorted(unit * end + 0 for end in ends)
    return low, high


def _rate_bound(successes: int, count: int) -> float:
    """Return the Clopper-Pearson upper bound of a success rate."""
    from scipy.special import betaincinv

    if successes == count:
        return 1.0
    return float(betaincinv(successes + 1, count - successes, _QUANTILE))


def _upper_bound(sample: Array) -> float:
    return max(_student_bound(sample), _beta_bound(sample))


def _student_bound(sample: Array) -> float:
    """Return Student's upper bound, with Hall's correction for skew where that widens it."""
    from scipy.special import stdtrit

    count, mean, deviation = len(sample), sample.mean(), sample.std(ddof=1)
    skew = max(0.0, np.mean(((sample - mean) / deviation) ** 3))
    a = skew / (3 * math.sqrt(count))
    q = stdtrit(count - 1, _STUDENT_QUANTILE) + a / 2
    u = np.cbrt(1 - 3 * a * q)
    return float(mean + deviation / math.sqrt(count) * 3 * q / (u * u + u + 1))


def _beta_bound(sample: Array) -> float:
    """Return an upper bound that allows for the highest value to be more frequent than it was.

    It is a quantile of the mean under Dirichlet weights, with half an episode more at the highest
    value, by the beta distribution that has the same mean and variance.
    """
    from scipy.special import betaincinv

    lowest, width = sample.min(), np.ptp(sample)
    shares = np.append((sample - lowest) / width, 1)
    weights = np.append(np.ones(len(sample)), 0.5)
    mean = np.average(shares, weights=weights)
    variance = np.average((shares - mean) ** 2, weights=weights) / (weights.sum() + 1)
    size = mean * (1 - mean) / variance - 1
    return float(lowest + width * betaincinv(mean * size, (1 - mean) * size, _QUANTILE))
