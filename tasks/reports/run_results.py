"""Reads what a report needs of each run, in a bounded number of requests to the store."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeAlias, TypeVar

from pydantic import ValidationError

from rollyard.core.errors import DamagedError, InputError
from rollyard.infra.stores import at_once
from rollyard.tasks.records.caches import REPORT_CACHE, CachedEvaluations, read_cache
from rollyard.tasks.records.commits import Part, Stored, find
from rollyard.tasks.records.manifests import Evaluation, Prefill, Rollout
from rollyard.tasks.records.metrics import Row, decode_rows
from rollyard.tasks.records.scores import Score, mean_of
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.run_summary import RunSummary, summarize

MOST_POINTS = 100
_BINS = 50
_MOST_FILES, _FEWEST_FILES_EACH = 1200, 12
Points: TypeAlias = list[tuple[float, float]]
"""Steps, each with a value."""
T = TypeVar("T")


class TimeSpent(Part):
    seconds: dict[str, float]
    """The seconds of each part of the run. On pools these overlap."""
    training: dict[str, float]
    """The sum of each `time/NAME` column of the curves."""


class TimeTotals(Part):
    """The sums behind `TimeSpent`, as far as no resume can change them."""

    slot: int = 0
    logged: dict[str, float] = {}
    """The seconds of each activity, up to that slot of the log."""
    step: int = 0
    training: dict[str, float] = {}
    """The sum of each `time/NAME` column, before that step."""


class CachedResult(CachedEvaluations):
    """What a report has read of a completed run.

    It spares the next report dozens of requests. If the run has been extended since, that report
    reads only what is new.
    """

    as_of: datetime
    """The time of the log entry that was the newest, in the slot `totals.slot`."""
    summary: RunSummary
    baseline: Score | None
    rollout: Rollout
    training: dict[str, list[tuple[float, float]]]
    training_reported: dict[str, int] = {}
    spent: TimeSpent
    totals: TimeTotals


@dataclass(eq=False)
class RunResult:
    """What a report shows of one run."""

    run: Run
    summary: RunSummary
    evaluations: dict[str, Evaluation] = field(default_factory=dict)
    """The evaluations under the run's present conditions, scored by its present metrics."""
    baseline: Score | None = None
    rollout: Stored[Rollout] | None = None
    """The rollout, once the run has completed."""
    training: dict[str, Points] = field(default_factory=dict)
    """The training episodes' means, by metric."""
    training_reported: dict[str, int] = field(default_factory=dict)
    """How many episodes those means are of, if the user has metrics."""
    notes: list[str] = field(default_factory=list)
    spent: TimeSpent | None = None
    """Set once the run has been timed."""
    totals: TimeTotals = field(default_factory=TimeTotals)
    """The sums from which timing goes on."""
    stored_evaluations: dict[str, Evaluation] = field(default_factory=dict)
    training_files: dict[str, int] = field(default_factory=dict)
    """The keys of the training curves' files, with their last steps."""
    is_damaged: bool = False

    @property
    def name(self) -> str:
        return self.run.name

    @property
    def is_complete(self) -> bool:
        return self.summary.status == "completed"

    @property
    def best(self) -> Evaluation | None:
        return self.evaluations.get((self.summary.snapshot or "").rpartition("/")[2])

    @property
    def rollout_score(self) -> Score | None:
        return self.rollout.manifest.score if self.rollout else None

    @property
    def scores(self) -> list[Score]:
        """The scores of the evaluations and of the rollout."""
        scores = [evaluation.score for evaluation in self.evaluations.values()]
        return scores + ([self.rollout_score] if self.rollout_score else [])

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for score in self.scores for name in score.columns()))

    def score(self, metric: str) -> float | None:
        """The best snapshot's score, on episodes that had no part in choosing it."""
        return self.rollout_score.mean(metric) if self.rollout_score else None

    def curve(self, metric: str) -> Points:
        means = {e.step: e.score.mean(metric) for e in self.evaluations.values()}
        return [(step, mean) for step, mean in means.items() if mean is not None]

    def take_evaluations(self, stored: dict[str, Evaluation]) -> None:
        conditions, metrics = self.run.conditions(), self.run.config.evaluation_env.metrics
        self.stored_evaluations = stored
        self.evaluations = {
            name: e.but(score=e.score_under(metrics))
            for name, e in stored.items()
            if e.conditions == conditions
        }
        if others := len(stored) - len(self.evaluations):
            self.notes.append(f"Evaluations under earlier conditions are left out: {others}.")

    def note_damage(self, error: DamagedError) -> None:
        self.notes.append(str(error))
        self.is_damaged = True

    def to_cache(self) -> CachedResult | None:
        """The cache of a run that is complete, whole and timed."""
        if self.is_damaged or not (self.rollout and self.spent):
            return None
        return CachedResult(
            as_of=self.run.state.time,
            summary=self.summary,
            evaluations=self.stored_evaluations,
            settled_step=self.totals.step,
            baseline=self.baseline,
            rollout=self.rollout.manifest,
            training=self.training,
            training_reported=self.training_reported,
            spent=self.spent,
            totals=self.totals,
        )


def read_results(runs: Sequence[Run]) -> tuple[list[RunResult], dict[str, str]]:
    """The results of the readable runs and, by name, why each other run cannot be read."""
    files = max(_FEWEST_FILES_EACH, min(MOST_POINTS, _MOST_FILES // max(1, len(runs))))

    def read(run: Run) -> RunResult | str:
        try:
            return _read(run, files)
        except (DamagedError, InputError) as error:
            return str(error)
        except ValidationError as error:  # such as an agent that is not installed here
            return f"Its config cannot be read here: {error.errors()[0]['msg']}"

    found = list(zip(runs, at_once(read, runs), strict=True))
    results = [result for _, result in found if isinstance(result, RunResult)]
    return results, {run.name: reason for run, reason in found if isinstance(reason, str)}


def subsample(items: Sequence[T], most: int) -> list[T]:
    """At most so many evenly spaced items, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[index * (len(items) - 1) // (most - 1)] for index in range(most)]


def rows_in(run: Run, key: str) -> list[Row]:
    """The rows of a metrics file. They are checked here, as these files have no checksum."""
    try:
        rows = decode_rows(run.folder.read(key) or b"")
        if all(isinstance(row["step"], int) for row in rows):
            return rows
    except (ValueError, LookupError, TypeError):
        pass
    raise DamagedError(f"{run.folder.uri}/{key} is damaged: it does not hold rows of a curve.")


def numbers_in(row: Row, group: str) -> dict[str, float]:
    prefix = f"{group}/"
    return {
        key.removeprefix(prefix): value
        for key, value in row.items()
        if key.startswith(prefix) and isinstance(value, int | float) and not math.isnan(value)
    }


def _read(run: Run, most_files: int) -> RunResult:
    run.stored_manifest, run.config  # noqa: B018  (read here, where a fault is one run's alone)
    cache = _read_cache(run)
    if cache and cache.as_of == run.state.time and (link := run.state.rollout):
        return _from_cache(run, cache, Stored(run.folder / link.path, cache.rollout, link.sha256))
    if cache:
        run.recall(cache)
    result = RunResult(run, summarize(run), totals=cache.totals if cache else TimeTotals())
    result.take_evaluations(run.evaluations())
    try:
        if result.is_complete and run.state.rollout:
            result.rollout = run.follow(run.state.rollout, Rollout)
        if prefill := find(run.folder / "prefill", Prefill):
            result.baseline = prefill.manifest.baseline
    except DamagedError as error:
        result.note_damage(error)
    steps = (name.removesuffix(".jsonl") for name in (run.folder / "metrics").names())
    result.training_files = {f"metrics/{n}.jsonl": int(n) for n in steps if n.isdecimal()}
    rows: list[Row] = []
    for key in subsample([*result.training_files], most_files):
        try:
            rows += rows_in(run, key)
        except DamagedError as error:
            result.note_damage(error)
    result.training = _smoothed(rows, max((row["step"] for row in rows), default=0))
    counts: Counter[str] = Counter()
    for row in rows:
        counts.update(numbers_in(row, "episode_reported"))
    result.training_reported = dict(counts)
    return result


def _read_cache(run: Run) -> CachedResult | None:
    """The cache, if the log holds the entry that it was made from."""
    if cache := read_cache(run.folder, REPORT_CACHE, CachedResult):
        with contextlib.suppress(DamagedError):
            if cache.as_of == run.state.time or cache.as_of == run.log.read(cache.totals.slot).time:
                return cache
    return None


def _from_cache(run: Run, cache: CachedResult, rollout: Stored[Rollout]) -> RunResult:
    result = RunResult(
        run,
        cache.summary.moved_to(run),
        baseline=cache.baseline,
        rollout=rollout,
        training=cache.training,
        training_reported=cache.training_reported,
        spent=cache.spent,
        totals=cache.totals,
    )
    result.take_evaluations(cache.evaluations)
    return result


def _smoothed(rows: Iterable[Row], end: int) -> dict[str, Points]:
    """Each metric of the training episodes, averaged over equal bins of steps."""
    bins: dict[str, dict[int, Points]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for name, value in numbers_in(row, "episode").items():
            bins[name][row["step"] * _BINS // (end + 1)].append((row["step"], value))
    return {
        name: [
            (points[-1][0], mean)
            for points in own.values()
            if (mean := mean_of([value for _, value in points])) is not None
        ]
        for name, own in bins.items()
    }
