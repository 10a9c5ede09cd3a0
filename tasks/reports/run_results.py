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
from rollyard.tasks.records.commits import FORMAT, Part, Record, Stored, find
from rollyard.tasks.records.manifests import Evaluation, Prefill, Rollout
from rollyard.tasks.records.metrics import Row, decode_rows
from rollyard.tasks.records.scores import Score, mean_of
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.run_summary import RunSummary, summarize

CACHE_FILE = "report.json"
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


class CachedResult(Record):
    """What a report has read of a completed run, which spares the next dozens of requests.

    It is only a copy, so it is overwritten, and ignored whenever it is in doubt.
    """

    as_of: datetime
    """The time of the log entry that was the newest."""
    summary: RunSummary
    evaluations: dict[str, Evaluation]
    baseline: Score | None
    rollout: Rollout
    training: dict[str, list[tuple[float, float]]]
    training_reported: dict[str, int] = {}
    spent: TimeSpent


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

    def to_cache(self) -> CachedResult | None:
        """The cache of a run that is complete and timed, and has no notes."""
        if self.notes or not (self.rollout and self.spent):
            return None
        return CachedResult(
            as_of=self.run.state.time,
            summary=self.summary,
            evaluations=self.evaluations,
            baseline=self.baseline,
            rollout=self.rollout.manifest,
            training=self.training,
            training_reported=self.training_reported,
            spent=self.spent,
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


def training_files(run: Run) -> list[str]:
    names = (run.folder / "metrics").names()
    return [f"metrics/{name}" for name in names if name.removesuffix(".jsonl").isdecimal()]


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
    if (link := run.state.rollout) and (cached := _read_cache(run)):
        rollout = Stored(run.folder / link.path, cached.rollout, link.sha256)
        parts = (cached.summary, cached.evaluations, cached.baseline, rollout, cached.training)
        return RunResult(run, *parts, cached.training_reported, spent=cached.spent)
    conditions, evaluations = run.conditions(), run.evaluations()
    result = RunResult(run, summarize(run))
    scores = run.scores(list(evaluations))
    result.evaluations = {
        name: e.but(score=scores[name])
        for name, e in evaluations.items()
        if e.conditions == conditions
    }
    if others := len(evaluations) - len(result.evaluations):
        result.notes.append(f"Evaluations under earlier conditions are left out: {others}.")
    try:
        if result.is_complete and run.state.rollout:
            result.rollout = run.follow(run.state.rollout, Rollout)
        if prefill := find(run.folder / "prefill", Prefill):
            result.baseline = prefill.manifest.baseline
    except DamagedError as error:
        result.notes.append(str(error))
    rows: list[Row] = []
    for key in subsample(training_files(run), most_files):
        try:
            rows += rows_in(run, key)
        except DamagedError as error:
            result.notes.append(str(error))
    result.training = _smoothed(rows, max((row["step"] for row in rows), default=0))
    counts: Counter[str] = Counter()
    for row in rows:
        counts.update(numbers_in(row, "episode_reported"))
    result.training_reported = dict(counts)
    return result


def _read_cache(run: Run) -> CachedResult | None:
    if run.state.status == "completed" and (data := run.folder.read(CACHE_FILE)):
        with contextlib.suppress(DamagedError, InputError):
            cache = CachedResult.decode(data, CACHE_FILE)
            if (cache.as_of, cache.format) == (run.state.time, FORMAT):
                return cache
    return None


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
