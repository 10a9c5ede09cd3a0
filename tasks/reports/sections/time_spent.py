"""The section "Where the time went".

Each log entry tells what every process did until the next.
"""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rollyard.core.errors import DamagedError
from rollyard.infra.stores import at_once
from rollyard.tasks.config.placement import Step
from rollyard.tasks.reports.report_data import Arm, Report
from rollyard.tasks.reports.run_results import (
    RunResult,
    TimeSpent,
    TimeTotals,
    numbers_in,
    rows_in,
)
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.state import RunState

STARTING, SAVING = "start-up and prefill", "set-up and checkpoints"
WAITING, UNKNOWN = "waiting to start", "other steps"
PARTS = (STARTING, "train", SAVING, "evaluate", "snapshot", "rollout", WAITING, UNKNOWN)
_MOST_RUNS = 10
_ENOUGH_ENTRIES = 400


class Timing(NamedTuple):
    arm: Arm
    result: RunResult
    seconds: dict[str, float]
    training: dict[str, float]


def timings(report: Report) -> list[Timing]:
    """Times some of the runs, one of each recipe first, since timing reads a run's log."""
    found, read = [], 0
    for arm, result in itertools.islice(report.interleaved_runs(), _MOST_RUNS):
        if not result.spent and read < _ENOUGH_ENTRIES:
            slots = range(result.totals.slot, result.run.log.length)
            read += len(slots)
            result.spent, result.totals = _timed(result, slots)
        if result.spent and result.spent.seconds:
            found.append(Timing(arm, result, result.spent.seconds, result.spent.training))
    return sorted(found, key=lambda timing: report.arms.index(timing.arm))


def _timed(result: RunResult, slots: range) -> tuple[TimeSpent, TimeTotals]:
    """Adds to the result's totals the log's slots, and the curves' files, that they lack."""
    run, earlier = result.run, result.totals
    entries = [*filter(None, at_once(functools.partial(_entry, run), slots))]
    files = {key: step for key, step in result.training_files.items() if step >= earlier.step}
    settled_step = max(earlier.step, run.state.oldest_step)
    training, settled = defaultdict(float, earlier.training), defaultdict(float, earlier.training)
    columns = at_once(functools.partial(_columns, run), files)
    for step, cells in zip(files.values(), columns, strict=True):
        for name, value in cells:
            training[name] += value
            settled[name] += value if step < settled_step else 0
    checkpoint = run.newest_checkpoint()
    spent = TimeSpent(
        seconds=seconds_by_part(entries, checkpoint.seconds if checkpoint else 0, earlier.logged),
        training={name: total for name, total in training.items() if total > 0},
    )
    logged = _logged(entries, earlier.logged)
    return spent, TimeTotals(
        slot=slots.stop - 1, logged=logged, step=settled_step, training=settled
    )


def seconds_by_part(
    entries: Sequence[RunState], trained: float, earlier: Mapping[str, float] = {}
) -> dict[str, float]:
    """The seconds that a run's log shows for each of `PARTS`.

    Nothing counts while a run is stopped, or between a lost process's last commit and its
    replacement. `trained` is the trainer's own count of seconds, without set-up and saving.
    """
    seconds = _logged(entries, earlier)
    seconds[STARTING] = seconds.pop("prefill", 0)
    rest = seconds.pop("train", 0) - trained
    seconds["train"], seconds[SAVING] = trained, rest
    seconds[UNKNOWN] += min(0, rest)
    return {part: seconds[part] for part in PARTS if seconds[part] > 0}


def _logged(entries: Sequence[RunState], earlier: Mapping[str, float]) -> dict[str, float]:
    """The seconds of each activity: those between the entries, added to the `earlier` ones."""
    seconds = defaultdict(float, earlier)
    for before, after in itertools.pairwise(entries):
        if before.is_live and after.status != "cancelled":  # it may have been dead for days
            for part in set(_activities(before, after)):
                seconds[part] += max(0, (after.time - before.time).total_seconds())
    return seconds


def _activities(state: RunState, after: RunState) -> Iterator[str]:
    """What each of the run's processes did between two log entries."""
    alive = {attempt.id for attempt in after.attempts}
    if state.status == "queued":
        yield WAITING
        return
    workers = [(job.attempt, job.steps) for job in state.jobs]
    for attempt, steps in [*workers, (state.attempt, state.parent_steps)]:
        step = next((step for step in _due(state) if step in steps), None)
        if step and attempt is None:
            yield WAITING
        elif step and attempt and attempt.id in alive and attempt.ending is None:
            yield step if state.format > 1 else UNKNOWN  # the first format logs only checkpoints


def _due(state: RunState) -> list[Step]:
    """The steps whose input is there, in the order in which one process would take them."""
    if state.latest is None:
        return ["prefill"]
    due: list[Step] = [round_.awaits for round_ in state.rounds]
    return [*due, "train"] if state.stopped_by is None else due or ["rollout"]


def _entry(run: Run, slot: int) -> RunState | None:
    with contextlib.suppress(DamagedError):
        return run.log.read(slot)
    return None


def _columns(run: Run, key: str) -> list[tuple[str, float]]:
    with contextlib.suppress(DamagedError):
        return [item for row in rows_in(run, key) for item in numbers_in(row, "time").items()]
    return []
