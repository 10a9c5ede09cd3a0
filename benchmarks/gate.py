"""The gate's error rates, its power and the episodes that it uses, on simulated returns.

python -m benchmarks.gate [--trials N] [--seed N]

It runs the gate's own test, and prints tables of docs/reference/benchmarks.md.
"""

import argparse
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from rollyard.core.protocols import Array
from rollyard.tasks.config.gate import GateConfig, Limit
from rollyard.tasks.registry.gate.sequential_test import assess, looks

Knowledge: TypeAlias = Literal["declared", "seen", "nothing"]
"""Of the range, before the gate plays."""
KNOWLEDGE: tuple[Knowledge, ...] = ("declared", "seen", "nothing")
EARLIER_EPISODES = 1000
FIRST_LOOKS = (30, 100, 300)


@dataclass(frozen=True)
class Distribution:
    draw: Callable[[np.random.Generator, tuple[int, int]], Array]
    mean: float
    std: float
    range: tuple[float, float]
    """Where it has no bound, fewer than one draw in 10^8 lies outside."""
    disaster: float | None = None

    def shifted(self, by: float) -> "Distribution":
        ends = (self.range[0] + by, self.range[1] + by)
        disaster = None if self.disaster is None else self.disaster + by
        return Distribution(
            lambda rng, size: self.draw(rng, size) + by, self.mean + by, self.std, ends, disaster
        )

    def steady(self) -> "Distribution":
        """The same mean, in every episode."""
        return Distribution(lambda _, size: np.full(size, self.mean), self.mean, 0, self.range)


def rate(share: float) -> Distribution:
    std = math.sqrt(share * (1 - share))
    return Distribution(lambda rng, size: 1.0 * (rng.random(size) < share), share, std, (0, 1))


def disasters(one_in: int) -> Distribution:
    """Nearly steady just below 1, and otherwise 0."""

    def draw(rng: np.random.Generator, size: tuple[int, int]) -> Array:
        return rng.uniform(0.98, 1, size) * (rng.random(size) >= 1 / one_in)

    share = 1 - 1 / one_in
    return Distribution(draw, 0.99 * share, 0.99 * math.sqrt(share / one_in), (0, 1), disaster=0)


NORMAL = Distribution(lambda rng, size: rng.normal(size=size), 0, 1, (-6, 6))
SHAPES = {
    "Normal": NORMAL,
    "Negated exponential (skewness -2)": Distribution(
        lambda rng, size: -rng.exponential(size=size), -1, 1, (-20, 0)
    ),
    "Negated gamma (skewness -4)": Distribution(
        lambda rng, size: -rng.gamma(0.25, size=size), -0.25, 0.5, (-16, 0)
    ),
    "Negated log-normal (skewness -6)": Distribution(
        lambda rng, size: -rng.lognormal(size=size), -math.exp(0.5), 2.1612, (-300, 0)
    ),
    **{f"A disaster in 1 of {one_in}": disasters(one_in) for one_in in (20, 50, 200)},
}
EQUAL = {
    **{f"{name}, against steady": (shape, shape.steady()) for name, shape in SHAPES.items()},
    "Both succeed half the time": (rate(0.5), rate(0.5)),
    **{f"Both have a disaster in 1 of {n}": (disasters(n), disasters(n)) for n in (20, 50, 200)},
}
"""Candidates and incumbents of the same mean."""
BETTER = {
    **{name: (shape.shifted(shape.std / 2), shape) for name, shape in list(SHAPES.items())[:4]},
    **{
        f"{high:.0%} successes against {low:.0%}": (rate(high), rate(low))
        for low, high in [(0.02, 0.16), (0.1, 0.3), (0.5, 0.74), (0.8, 0.96)]
    },
}
"""By half a standard deviation; for 0 or 1, the pooled one."""
CRASH_RATES = (0, 0.001, 0.005, 0.01, 0.02, 0.05)


@dataclass(frozen=True)
class Trials:
    promoted: Array
    episodes: Array

    @property
    def share(self) -> float:
        return float(self.promoted.mean())

    def __str__(self) -> str:
        median, most = np.percentile(self.episodes, [50, 95], method="higher")
        return f"{self.share:.1%} ({median:,} / {most:,})"


def contest(
    pair: tuple[Distribution, Distribution],
    knowledge: Knowledge,
    trials: int,
    seed: int,
    **keys: Any,
) -> Trials:
    """The two policies' returns are independent, so that sharing seeds gains nothing."""
    rng, seen = np.random.default_rng(seed), {}
    if knowledge == "declared":
        keys["range"] = (min(side.range[0] for side in pair), max(side.range[1] for side in pair))
    if knowledge == "seen":
        earlier = np.hstack([side.draw(rng, (trials, EARLIER_EPISODES)) for side in pair])
        if pair[0].disaster is not None:
            earlier[:, 0] = pair[0].disaster
        seen["return"] = np.stack([earlier.min(axis=1), earlier.max(axis=1)])
    gate = GateConfig(**keys)
    ours, theirs = (side.draw(rng, (trials, gate.most_episodes)) for side in pair)
    return _play({"return": ours}, theirs, gate, seen)


def limited(crash_rate: float, trials: int, seed: int, **keys: Any) -> Trials:
    """A first version, whose only hurdle is `max: 0.01`."""
    gate = GateConfig(limits={"crashes": Limit(max=0.01)}, **keys)
    crashes = rate(crash_rate).draw(np.random.default_rng(seed), (trials, gate.most_episodes))
    return _play({"return": np.zeros_like(crashes), "crashes": crashes}, None, gate, {})


def _play(
    columns: Mapping[str, Array], incumbent: Array | None, gate: GateConfig, seen: Mapping[str, Any]
) -> Trials:
    """Columns are `[trial, episode]`, and ranges `[2, trial]`."""
    going = np.arange(len(columns["return"]))
    promoted, episodes = np.zeros(len(going), bool), np.zeros(len(going), int)
    for count in looks(gate):
        assessment = assess(
            {name: column[going, :count] for name, column in columns.items()},
            None if incumbent is None else incumbent[going, :count],
            gate,
            {name: (ends[0, going], ends[1, going]) for name, ends in seen.items()},
        )
        promoted[going], episodes[going] = assessment.promotes, count
        going = going[~assessment.is_final]
        if not going.size:
            break
    return Trials(promoted, episodes)


def tables(trials: int, seed: int) -> Iterator[str]:
    header = "Range declared | Seen before | Nothing known |\n|---|---|---|---|"
    yield f"| Equal means | {header}"
    for name, pair in EQUAL.items():
        shares = (
            max(contest(pair, known, trials, seed, episodes=first).share for first in FIRST_LOOKS)
            for known in KNOWLEDGE
        )
        yield f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} |"
    yield f"\n| Better by half a standard deviation | {header}"
    for name, pair in BETTER.items():
        yield f"| {name} | {' | '.join(str(contest(pair, k, trials, seed)) for k in KNOWLEDGE)} |"
    yield "\n| Crashes in | Passes `max: 0.01` |\n|---|---|"
    for crash_rate in CRASH_RATES:
        yield f"| {crash_rate:.1%} | {limited(crash_rate, trials, seed)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=2026)
    arguments = parser.parse_args()
    for line in tables(arguments.trials, arguments.seed):
        print(line, flush=True)


if __name__ == "__main__":
    main()
