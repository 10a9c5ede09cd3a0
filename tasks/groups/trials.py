"""A search's trials, as its group's log stores them, and successive halving over their scores.

All trials reach a rung before any goes on, so the order in which they finish decides nothing.
"""

import math
from collections.abc import Collection
from typing import Any, Literal, Self

from rollyard.core.errors import InputError
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.config.search import Space
from rollyard.tasks.records.commits import Part

SKIPPED = "It is listed in search.skip."
_RUNGS = (0.2, 0.5)
"""Shares of the training. Any sooner, settings that learn nothing outscore those that have begun
to. No trial trains to the end, since the finalists do that on fresh seeds."""
_REDUCTION = 4


class Trial(Part):
    number: int
    overrides: dict[str, Any]
    scores: list[float] = []
    """The score at each rung that the trial has reached."""
    failure: str | None = None
    """Why the trial has no score at its next rung, and so counts as bad."""


class Search(Part):
    settings: dict[str, Any]
    """All that the scores depend on, by dotted key. It may not change."""
    space: Space
    rungs: list[int]
    """The steps at which trials are scored."""
    metric: str
    goal: Literal["max", "min"]
    retest: int
    seeds: list[int]
    """The fresh seeds."""
    init_from: str | None = None
    """The URI of what the config's `init_from` meant at first, so that all runs start alike."""
    pinned: list[tuple[str, str]] = []
    """The same for the REFs among the fixed players."""
    trials: list[Trial] = []
    finalists: list[int] = []
    """The trials that are trained again. A search that is extended keeps the earlier ones."""
    is_retesting: bool = False

    def merit(self, score: float) -> float:
        return score if self.goal == "max" else -score

    def ranked(self, rung: int) -> list[Trial]:
        """Return the trials with a score at the rung, best first. Earlier rungs settle a tie."""
        scored = [trial for trial in self.trials if not trial.failure and len(trial.scores) > rung]
        return sorted(scored, key=lambda trial: [-self.merit(x) for x in trial.scores[rung::-1]])

    def unscored(self) -> list[Trial]:
        """Return the trials that have yet to reach the first rung."""
        return [trial for trial in self.trials if not trial.failure and not trial.scores]

    def promoted(self) -> list[Trial]:
        """Return the trials that go on to their next rung. A failed one gives up its place."""
        for rung in range(1, len(self.rungs)):
            places = max(self.retest, math.ceil(len(self.trials) / _REDUCTION**rung))
            if behind := [t for t in self.ranked(rung - 1)[:places] if len(t.scores) <= rung]:
                return behind
        return []

    def stage(self) -> str:
        """Say what is being trained now."""
        if self.is_retesting:
            finalists, seeds = _named(self.finalists), ", ".join(map(str, self.seeds))
            return f"Training {finalists} and the untuned config anew, with the seeds {seeds}."
        trials = self.unscored() or self.promoted()
        step = self.rungs[len(trials[0].scores)] if trials else self.rungs[-1]
        return f"Training {_named([trial.number for trial in trials])} to step {step:,}."

    def with_trials(self, changed: list[Trial]) -> Self:
        """Add these trials, or replace those with their numbers."""
        trials = {trial.number: trial for trial in [*self.trials, *changed]}
        return self.but(trials=list(trials.values()), is_retesting=False)

    def skipping(self, numbers: Collection[int]) -> Self:
        skipped = [t.but(failure=SKIPPED) for t in self.trials if t.number in numbers]
        finalists = [number for number in self.finalists if number not in numbers]
        return self.with_trials(skipped).but(finalists=finalists)

    def with_finalists(self) -> Self:
        best = [trial.number for trial in self.ranked(len(self.rungs) - 1)[: self.retest]]
        return self.but(finalists=sorted({*self.finalists, *best}), is_retesting=True)


def rungs_of(config: RunConfig, first_update: int) -> list[int]:
    """Return the steps at a fifth and a half of the training after `first_update`.

    A rung moves to the end of a round nearby, where the run is evaluated anyway.
    """
    last = min(config.stop.at_step or config.steps, config.steps)
    if first_update >= last:
        raise InputError(
            f"steps: no trial would learn anything in {last:,} steps, as learning starts at step "
            f"{first_update:,}. Raise it."
        )
    rungs = set()
    for share in _RUNGS:
        span = math.ceil((last - first_update) * share)
        step = first_update + span
        nearest = round(step / config.round_steps) * config.round_steps
        rungs.add(min(last, nearest if abs(nearest - step) <= span / 4 else step))
    return sorted(rungs)


def _named(numbers: list[int]) -> str:
    return f"trial{'s' * (len(numbers) != 1)} {', '.join(map(str, sorted(numbers)))}"
