"""A job: one process's work on a run, with its lease and its heartbeat."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace

from rollyard.core.communicator import ALONE, Communicator
from rollyard.core.errors import DamagedError, RollyardError
from rollyard.core.periodic import repeating
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store
from rollyard.tasks.jobs import signals
from rollyard.tasks.jobs.context import StepContext
from rollyard.tasks.jobs.progress import listening
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.records.commits import M, Ref, Stored, digest, find, load
from rollyard.tasks.records.heartbeats import HEARTBEAT_SECONDS, Progress, write_heartbeat
from rollyard.tasks.records.manifests import Checkpoint
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.state import RunState

logger = logging.getLogger(__name__)
_SECONDS_TO_LEAVE = 12


class HeartbeatSender:
    """Writes a job's heartbeat and notices a cancel. `send` runs in a thread, with its own run."""

    def __init__(self, run: Run, attempt: str, watchdog: Watchdog, is_on_a_pool: bool) -> None:
        self._watchdog = watchdog
        self._run = run
        self._is_on_a_pool = is_on_a_pool
        self._attempt = attempt
        self._progress: dict[str, Progress] = {}
        self.ending: RollyardError | None = None
        """Why the job has to stop, once the log says so."""

    def note(self, progress: Progress) -> None:
        self._progress[progress.activity] = progress

    def send(self) -> None:
        run = self._run
        state = run.refresh()
        try:
            run.require_going_on(self._attempt)
        except RollyardError as error:
            if self._is_on_a_pool:  # nobody could stop a stuck pod
                self._watchdog.hurry(_SECONDS_TO_LEAVE)
            self.ending = error
        if state.jobs or state.owner:  # otherwise nobody listens
            write_heartbeat(run.folder, self._attempt, list(self._progress.values()))


class Job(StepContext):
    """The context of a process that holds a run's lease, and so may commit to the store."""

    def __init__(
        self,
        run: Run,
        attempt: str,
        watchdog: Watchdog,
        resources: contextlib.ExitStack,
        communicator: Communicator = ALONE,
    ) -> None:
        folder = replace(run.folder, patience=run.config.outage_seconds, on_wait=watchdog.beat)
        self.run = run = Run(run.name, folder)
        spaces = Spaces.from_description(run.manifest.spaces)
        super().__init__(run.config, spaces, watchdog, resources, communicator)
        self.input_files = lambda: run.state.files
        self.attempt = attempt
        spec = run.state.job_of(attempt)
        self.is_parent = spec is None
        self.actor = spec.actor if spec else None
        self.steps = spec.steps if spec else run.state.parent_steps
        impatient = run.reopened(patience=0)
        self.heartbeat = HeartbeatSender(impatient, attempt, watchdog, spec is not None)
        self.checkpoint: Stored[Checkpoint] | None = None
        """The newest undamaged checkpoint. Only the job that trains has it."""

    def ranks(self, step: str) -> int:
        """Returns how many MPI ranks this job starts for a step: 0 if the step runs in the job."""
        return self.config.ranks(step, pooled=not self.is_parent) or 0

    def must_stop(self) -> bool:
        return signals.pending() or self.heartbeat.ending is not None

    def tick(self) -> None:
        self.beat()
        signals.raise_if_pending()
        if self.heartbeat.ending:
            raise self.heartbeat.ending

    def refresh(self) -> None:
        """Catch up with the other jobs. It is safe to stop here."""
        self.run.refresh()
        self.run.require_going_on(self.attempt)

    def record(self, change: Callable[[RunState], RunState]) -> None:
        """Commit to the log. That still works after a cancel, but not after being replaced."""

        def with_retries_back(state: RunState) -> RunState:
            changed = change(state)
            return changed if changed == state else changed.reset_failures(self.attempt)

        self.run.update_as(self.attempt, with_retries_back)

    def note_progress(self) -> None:
        """Gives the job its retries back, for work that was committed outside the log."""
        if (spec := self.run.state.job_of(self.attempt)) and spec.failures:
            self.record(lambda state: state.reset_failures(self.attempt))

    def follow_checkpoints(self) -> None:
        """Takes the newest checkpoint from the log, which the job shares with its rank 0."""
        links = self.run.state.checkpoints
        self.checkpoint = self.run.follow(links[-1], Checkpoint) if links else None

    def open(self, ref: Ref, kind: type[M]) -> Stored[M]:
        return load(self.run.folder / str(self.run.folder.key_of(ref["uri"])), kind, ref["sha256"])

    def done(self, folder: Store, kind: type[M]) -> Stored[M] | None:
        """Returns a step's committed result. A damaged one is removed, to be made again."""
        try:
            stored = find(folder, kind)
            return stored and stored.verify()
        except DamagedError as error:
            logger.warning("%s Making it again.", error)
            folder.delete(kind.filename)
            return None

    def round_name(self, checkpoint: Checkpoint) -> str:
        """Names a checkpoint's evaluation and snapshot. Other weights or rules get another name."""
        tag = digest([checkpoint.weights_sha256, self.run.conditions()])
        return f"{checkpoint.step:012d}-{tag[:8]}"


@contextlib.contextmanager
def open_job(run: Run, attempt: str) -> Iterator[Job]:
    """Opens a job with its watchdog and heartbeat, and records in the log how it ends."""
    watchdog = Watchdog(run.config.stall_seconds, "The run")
    with signals.deferred(), watchdog, contextlib.ExitStack() as resources:
        try:
            job = Job(run, attempt, watchdog, resources)
            job.refresh()
            resources.enter_context(repeating(job.heartbeat.send, HEARTBEAT_SECONDS))
            if not job.is_parent:
                resources.enter_context(listening(job.heartbeat.note))
            yield job
        except Exception as error:
            ending = signals.explaining(error)
            run.reopened(patience=0).release(attempt, ending)
            if ending is error:
                raise
            raise ending from None
        if not job.is_parent:
            job.run.release(attempt, None)
