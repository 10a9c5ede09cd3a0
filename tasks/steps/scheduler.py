"""Whose turn it is. Jobs never speak to each other: each reads that from the run's log."""

import time
from collections import defaultdict
from dataclasses import dataclass

from rollyard.core.errors import StallError
from rollyard.tasks.config.placement import STEPS, Step
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.records.heartbeats import SilenceTimer, read_heartbeat
from rollyard.tasks.training.checkpoints import recover
from rollyard.tasks.training.stopping import stop_rule

_POLL_SECONDS = 0.5
_LEAD = 2  # how many finished rounds may wait for their snapshots while the next one trains


@dataclass(frozen=True)
class ReadyStep:
    step: Step
    input: str | None = None
    """The key of the result that the step takes."""


class Scheduler:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._idle = False
        self._silences: dict[str, SilenceTimer] = defaultdict(SilenceTimer)

    def has_more(self) -> bool:
        """If no step was performed since the last call, this first waits a moment for others."""
        job = self._job
        steps = STEPS if job.is_parent else job.steps
        if self._idle and job.run.state.has_work(steps):
            self._wait()
        self._idle = True
        job.refresh()
        return job.run.state.has_work(steps)

    def turn(self, name: str) -> ReadyStep | None:
        """If the step is this job's, and its input is there."""
        state = self._job.run.state
        step = next((step for step in self._job.steps if step == name), None)
        if step is None or not state.has_work([step]):
            return None
        if step == "prefill":
            return ReadyStep(step)
        if step == "train":
            return ReadyStep(step, state.latest) if state.latest and self._may_train() else None
        if step == "rollout":
            return None if state.has_work(["snapshot"]) else ReadyStep(step, state.latest)
        return next((ReadyStep(step, r.result) for r in state.rounds if r.awaits == step), None)

    def hand_on(self, turn: ReadyStep, result: str) -> None:
        """Commit that the turn is taken, and where the next step finds its input."""
        self._idle = False
        self._job.record(lambda state: state.finish_step(turn.step, turn.input, result))

    def _may_train(self) -> bool:
        job = self._job
        job.warm(recover)
        state = job.run.state
        if any(round_.awaits == "train" for round_ in state.rounds):
            return True
        if job.config.stop.target_return is not None and state.awaits_evaluation:
            return False  # training on would make the result depend on who is faster
        if rule := stop_rule(job):
            job.record(lambda state: state.stop_training(rule))
            self._idle = False
            return False
        return len(state.rounds) <= _LEAD

    def _wait(self) -> None:
        job = self._job
        time.sleep(_POLL_SECONDS)
        job.tick()
        if not job.is_parent and self._is_deserted():  # the parent keeps its jobs' deadlines
            raise StallError(
                f"Its parent, and a job that it waits for, have both been silent for "
                f"{job.config.stall_seconds:g} s. Run the same command again."
            )

    def _is_deserted(self) -> bool:
        job, state = self._job, self._job.run.state

        def is_silent(attempt: str) -> bool:
            heartbeat = read_heartbeat(job.run.folder, attempt)
            return self._silences[attempt].hear(heartbeat) > job.config.stall_seconds

        if not is_silent(state.attempt.id):
            return False
        # Only now are the others listened to, so that they get that long again.
        doers = {step: (order.attempt or order).id for order in state.jobs for step in order.steps}
        awaited = {doers.get(s, state.attempt.id) for s in STEPS[:-1] if state.has_work([s])}
        return any([is_silent(attempt) for attempt in awaited - {job.attempt}])  # noqa: C419
