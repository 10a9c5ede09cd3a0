"""One process's work on a run: what its steps share and keep warm."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from rollyard.core.errors import DamagedError, Interrupted, RollyardError, SupersededError
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store, open_store
from rollyard.tasks import interrupts
from rollyard.tasks.records.manifests import Checkpoint
from rollyard.tasks.records.record import M, Ref, Stored, digest, find, load
from rollyard.tasks.runs.admission import Ticket
from rollyard.tasks.runs.run import Run
from rollyard.tasks.watchdog import Watchdog

logger = logging.getLogger(__name__)
T = TypeVar("T")
_PATIENCE_AT_START = 30  # until the run's own `outage_seconds` has been read


class Job:
    def __init__(self, run: Run, watchdog: Watchdog, resources: contextlib.ExitStack) -> None:
        self.run = run
        self.config = run.config
        self.attempt = run.state.attempt.id
        self.spaces = Spaces.from_description(run.birth.manifest.spaces)
        self.watchdog = watchdog
        self.resources = resources
        """What is entered here is closed when the job ends."""
        self.checkpoint: Stored[Checkpoint] | None = None
        """The newest good one, once the train step has looked for it."""
        self._warm: dict[object, Any] = {}

    def tick(self) -> None:
        """Call while working, wherever it is safe to stop."""
        self.watchdog.beat()
        interrupts.raise_if_pending()

    def warm(self, build: Callable[["Job"], T]) -> T:
        """`build(job)`, made once: a compiled trainer and open environments outlast a round."""
        if build not in self._warm:
            self._warm[build] = build(self)
        kept: T = self._warm[build]
        return kept

    def open(self, ref: Ref, kind: type[M]) -> Stored[M]:
        return load(self.run.folder / str(self.run.folder.key_of(ref["uri"])), kind, ref["sha256"])

    def done(self, folder: Store, kind: type[M]) -> Stored[M] | None:
        """A step's result, if it is committed. A damaged one is cleared away, to be made again."""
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

    def inexact_with(self, *reasons: str | None) -> list[str]:
        return list(dict.fromkeys(filter(None, [*self.run.state.inexact, *reasons])))


@contextlib.contextmanager
def open_job(ticket: Ticket) -> Iterator[Job]:
    """If the work inside fails or is interrupted, the run's log is told why."""
    folder = open_store(ticket["uri"])
    config = Run(ticket["run"], replace(folder, patience=_PATIENCE_AT_START)).config
    watchdog = Watchdog(config.stall_seconds, "The run")
    patient = replace(folder, patience=config.outage_seconds, on_wait=watchdog.beat)
    with interrupts.deferred(), watchdog, contextlib.ExitStack() as resources:
        try:
            run = Run(ticket["run"], patient)
            _require_holder(run, ticket)
            yield Job(run, watchdog, resources)
        except Exception as error:
            _record_ending(Run(ticket["run"], folder), ticket, error)
            raise


def _require_holder(run: Run, ticket: Ticket) -> None:
    if run.state.attempt.id != ticket["attempt"]:
        holder = run.state.attempt
        raise SupersededError(
            f"Process {holder.pid} on {holder.host} has taken {run.name} over, so this one stops. "
            "Their work is not mixed."
        )


def _record_ending(run: Run, ticket: Ticket, error: Exception) -> None:
    try:
        # Being replaced explains any other error, such as a checkpoint that has gone.
        _require_holder(run, ticket)
        status = "interrupted" if isinstance(error, Interrupted) else "failed"
        run.record(status=status, error=str(error) or type(error).__name__)
    except SupersededError as superseded:
        raise superseded from None
    except RollyardError:
        logger.debug("The ending could not be recorded.", exc_info=True)
