"""Statistics over seeds, as `rliable` defines them. A stratum is one environment's scores."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from rollyard.core.protocols import Array
from rollyard.core.seeds import generator

FEWEST_SEEDS = 3
"""The bootstrap of fewer only repeats their range."""
RESAMPLES = 10_000
Strata: TypeAlias = Sequence[Sequence[float]]


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None
    """95%, by the percentile bootstrap, if every stratum has `FEWEST_SEEDS`."""


def interquartile_mean(strata: Strata, resamples: int = RESAMPLES) -> Estimate:
    """Of all the scores together. Each stratum is resampled by itself."""
    value = float(_trimmed_mean(np.concatenate(strata)))
    if _are_few(strata):
        return Estimate(value, None)
    rng = generator(0, "bootstrap")
    # Sorted, so that the order in which runs are named changes nothing.
    drawn = [rng.choice(np.sort(scores), (resamples, len(scores))) for scores in strata]
    return Estimate(value, _central(_trimmed_mean(np.hstack(drawn))))


def improvement(ours: Strata, theirs: Strata) -> Estimate:
    """The chance that a run of ours beats one of theirs in a random stratum. Ties count half."""
    wins = [
        (1 + np.sign(np.subtract.outer(np.sort(x), np.sort(y)))) / 2  # [ours, theirs]
        for x, y in zip(ours, theirs, strict=True)
    ]
    value = float(np.mean([table.mean() for table in wins]))
    if _are_few([*ours, *theirs]):
        return Estimate(value, None)
    rng, drawn = generator(0, "bootstrap"), []
    for table in wins:
        rows, columns = (rng.multinomial(n, [1 / n] * n, RESAMPLES) / n for n in table.shape)
        drawn.append((rows @ table * columns).sum(axis=1))
    return Estimate(value, _central(np.mean(drawn, axis=0)))


def _are_few(strata: Strata) -> bool:
    return min(map(len, strata)) < FEWEST_SEEDS


def _trimmed_mean(scores: Array) -> Array:
    """Over the last axis. Importing SciPy's would add a second to the end of every run."""
    count = scores.shape[-1]
    return np.asarray(np.sort(scores)[..., count // 4 : count - count // 4].mean(axis=-1))


def _central(drawn: Array) -> tuple[float, float]:
    low, high = np.percentile(drawn, [2.5, 97.5]).tolist()
    return low, high
