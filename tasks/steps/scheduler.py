"""The order of the steps, and the scheduler that follows it.

Jobs never speak to each other. Each reads from the run's log which of its steps are ready.
"""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from rollyard.core.errors import StallError
from rollyard.tasks.config.placement import STEPS, Step
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.records.heartbeats import SilenceTimer, read_heartbeat
from rollyard.tasks.runs.state import RunState
from rollyard.tasks.training.checkpoints import recover
from rollyard.tasks.training.stop_rules import stop_rule

_POLL_SECONDS = 0.5
_MOST_PENDING_ROUNDS = 2  # finished rounds that may wait for snapshots while the next one trains

Keys: TypeAlias = list[str | None]
"""Keys of results, in the run's `results/`. None stands for a result that is not there yet."""


class StartedStep(NamedTuple):
    name: Step
    input_keys: list[str]
    result_key: str


class StepRule(NamedTuple):
    takes: Callable[[RunState], Keys]
    """The results that the step is called with."""
    leaves: Callable[[RunState, StartedStep], RunState]
    """The transition that records where the next step finds the result."""
    waits_for: Callable[[Job], bool] = lambda job: True
    """What has to hold before the step starts, besides that its inputs are there."""


def _may_train(job: Job) -> bool:
    """Whether another round may start. If a stop rule is met, this records the end of training."""
    job.warm(recover)
    state = job.run.state
    if state.round_awaiting("train"):
        return True
    if job.config.waits_for_evaluations and state.awaits_evaluation:
        return False  # training on would make the result depend on which job is faster
    # Hooks see the last evaluation too, so with any, the train step applies the rules.
    if not job.config.train.hooks and (rule := stop_rule(job)):
        job.record(lambda state: state.stop_training(rule))
        return False
    return len(state.rounds) <= _MOST_PENDING_ROUNDS


def _oldest_result_for(state: RunState, step: Step) -> Keys:
    round_ = state.round_awaiting(step)
    return [round_.result if round_ else None]


STEP_RULES: dict[Step, StepRule] = {
    "prefill": StepRule(
        takes=lambda state: [],
        leaves=lambda state, step: state.finish_prefill(step.result_key),
    ),
    "train": StepRule(
        takes=lambda state: [state.latest],
        waits_for=_may_train,
        leaves=lambda state, step: state.advance_round(None, "evaluate", step.result_key),
    ),
    "evaluate": StepRule(
        takes=lambda state: _oldest_result_for(state, "evaluate"),
        leaves=lambda state, step: state.advance_round(
            step.input_keys[0], "snapshot", step.result_key
        ),
    ),
    "snapshot": StepRule(
        takes=lambda state: _oldest_result_for(state, "snapshot"),
        leaves=lambda state, step: state.finish_round(step.input_keys[0], step.result_key),
    ),
    "rollout": StepRule(
        takes=lambda state: [state.latest],
        waits_for=lambda job: not job.run.state.has_work(["snapshot"]),
        leaves=lambda state, step: state,  # the step itself has completed the run
    ),
}


class Scheduler:
    """Schedules one job's steps by `STEP_RULES`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._last_state: RunState | None = None
        self._silences: dict[str, SilenceTimer] = defaultdict(SilenceTimer)

    def has_more(self) -> bool:
        """Whether work is left. If nothing has happened since the last call, this waits first."""
        job = self._job
        steps = STEPS if job.is_parent else job.steps
        if job.run.state == self._last_state and job.run.state.has_work(steps):
            self._wait()
        job.refresh()
        self._last_state = job.run.state
        return job.run.state.has_work(steps)

    def start(self, name: str) -> StartedStep | None:
        """Returns the step to execute now, or None if it is another job's or is not ready."""
        job = self._job
        step = next((step for step in job.steps if step == name), None)
        if step is None or not job.run.state.has_work([step]):
            return None
        rule = STEP_RULES[step]
        keys = rule.takes(job.run.state)
        if None in keys or not rule.waits_for(job):
            return None
        job.watchdog.activity = f"The {step} step"
        job.tick()
        return StartedStep(step, list(filter(None, keys)), f"{step}-{uuid.uuid4()}.json")

    def finish(self, step: StartedStep) -> None:
        self._job.record(lambda state: STEP_RULES[step.name].leaves(state, step))

    def _wait(self) -> None:
        job = self._job
        time.sleep(_POLL_SECONDS)
        job.tick()
        if not job.is_parent and self._is_orphaned():  # the parent keeps its jobs' deadlines
            raise StallError(
                f"Its parent, and a job that it waits for, have both been silent for "
                f"{job.config.stall_seconds:g} s. Run the same command again."
            )

    def _is_orphaned(self) -> bool:
        job, state = self._job, self._job.run.state

        def is_silent(attempt: str) -> bool:
            heartbeat = read_heartbeat(job.run.folder, attempt)
            return self._silences[attempt].hear(heartbeat) > job.config.stall_seconds

        if not is_silent(state.attempt.id):
            return False
        # The other jobs' timers start only now, so that they get that long again.
        owners = {step: (spec.attempt or spec).id for spec in state.jobs for step in spec.steps}
        awaited = {owners.get(s, state.attempt.id) for s in STEPS[:-1] if state.has_work([s])}
        return any([is_silent(attempt) for attempt in awaited - {job.attempt}])  # noqa: C419
