"""A run's log: numbered entries, each created only if its slot is free.

That is all the locking there is. Whoever finds its slot taken reads on, and learns whether it may
still commit. Every entry holds the run's whole state, so that reading the newest is enough.
"""

import logging
import os
import socket
import uuid
from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import model_validator

from rollyard.core.credentials import masked_text, secret_values
from rollyard.core.errors import DamagedError
from rollyard.infra.stores import Store
from rollyard.tasks.config.placement import Step
from rollyard.tasks.records.dependencies import Dependencies
from rollyard.tasks.records.log import slot_key, taken_slots
from rollyard.tasks.records.record import FORMAT, File, Part, Record, now

logger = logging.getLogger(__name__)


def new_id() -> str:
    return uuid.uuid4().hex[:12]


class Attempt(Part):
    """One process's try at a run, or at some of its steps."""

    id: str
    host: str
    pid: int
    ending: str | None = None
    """Why it has left, if it could still tell."""

    @classmethod
    def new(cls) -> Self:
        return cls(id=new_id(), host=socket.gethostname(), pid=os.getpid())

    def may_be_alive(self) -> bool:
        if self.ending is not None or self.host != socket.gethostname():
            return self.ending is None
        try:
            os.kill(self.pid, 0)
        except OSError as error:
            return not isinstance(error, ProcessLookupError)
        return True


class JobSpec(Part):
    """A job that is asked of a pool. Only the first process to take it up may work on it."""

    id: str
    pool: str
    steps: list[Step]
    actor: int | None = None
    """Which actor it is, in place of any steps."""
    flow_run: str | None = None
    attempt: Attempt | None = None
    failures: int = 0
    """How many jobs in a row were lost before this one, if none has committed anything since."""

    @property
    def role(self) -> str:
        return "+".join(self.steps) or f"actor {self.actor}"

    @property
    def title(self) -> str:
        return f"The {self.role} job on {self.pool}"


class Link(Part):
    """A committed folder of the run, and its manifest's checksum."""

    path: str
    sha256: str


class Round(Part):
    """A checkpoint that ended a round, on its way to becoming a snapshot."""

    checkpoint: Link
    awaits: Step = "train"
    result: str | None = None
    """The key, in `results/`, of what the step before has handed on."""


class Extension(Part):
    at_step: int
    old_steps: int
    new_steps: int


def with_errors_masked(entry: Any) -> Any:
    """A run's or a group's stored state, whose errors may quote a password of its config."""

    def masked(value: Any, key: str) -> Any:
        if isinstance(value, dict) and key != "config":
            return {inner: masked(item, inner) for inner, item in value.items()}
        if isinstance(value, list):
            return [masked(item, key) for item in value]
        is_error = key in ("error", "ending") and isinstance(value, str)
        return masked_text(value, secret_values(entry.get("config"))) if is_error else value

    return masked(entry, "")


class RunState(Record):
    status: Literal["queued", "running", "interrupted", "cancelled", "failed", "completed"]
    attempt: Attempt
    """The parent: it does the steps that have no pool, and looks after the `jobs`."""
    config: dict[str, Any]
    code: dict[str, str]
    inputs: dict[str, str]
    inexact: list[str]
    dependencies: dict[str, Dependencies] = {}
    """For each environment. A run from before format 5 gains them when it is resumed."""
    agent_code: dict[str, str] = {}
    """Checksums of the agent's source, as far as that is not Rollyard's."""
    changes: int = 0
    """How often a dependency has changed, so that earlier scores no longer compare."""
    checkpoints: list[Link] = []
    """Those that are kept, oldest first."""
    extensions: list[Extension] = []
    rollout: Link | None = None
    stopped_by: str | None = None
    error: str | None = None
    bad_input: bool = False
    """Whether that error is for the user to correct."""
    jobs: list[JobSpec] = []
    trainer: str | None = None
    """The attempt that actors on a pool work for, once it has reached Redis."""
    rounds: list[Round] = []
    latest: str | None = None
    """The key, in `results/`, of the newest snapshot's reference or else the prefill's."""
    bundle: File | None = None
    release: str | None = None
    owner: str | None = None
    """Names the deployment's flow run that is, or is to be, the parent."""
    queued_as: str | None = None
    """That flow run's id, until it starts."""
    revoked: list[str] = []
    """Owners that were cancelled or replaced, and may not come back."""

    _masked = model_validator(mode="before")(with_errors_masked)

    @property
    def is_live(self) -> bool:
        return self.status in ("queued", "running")

    @property
    def outputs(self) -> set[str]:
        return {path for known in self.dependencies.values() for path in known.outputs}

    @property
    def files(self) -> dict[str, str]:
        """The checksums of all input files."""
        found = dict(self.inputs)
        for known in self.dependencies.values():
            found |= known.checksums
        outputs = self.outputs
        return {path: checksum for path, checksum in found.items() if path not in outputs}

    @property
    def attempts(self) -> list[Attempt]:
        """Those that may commit."""
        return [self.attempt, *(order.attempt for order in self.jobs if order.attempt)]

    @property
    def unstarted(self) -> list[str]:
        """Flow runs that are submitted, and have not taken their work up."""
        waiting = (order.flow_run for order in self.jobs if not order.attempt)
        return list(filter(None, [self.queued_as, *waiting]))

    def with_job(self, order: JobSpec, /, **changes: Any) -> Self:
        return self.but(jobs=[o.but(**changes) if o.id == order.id else o for o in self.jobs])

    def job_of(self, attempt: str) -> JobSpec | None:
        return next((o for o in self.jobs if o.attempt and o.attempt.id == attempt), None)


class Log:
    def __init__(self, folder: Store) -> None:
        self.folder = folder
        slots = self.slots()
        self._next = slots[-1] + 1 if slots else 0
        self.head: RunState | None = None
        for slot in reversed(slots):
            if self._adopt(slot, self.folder.read(slot_key(slot)) or b""):
                break

    def slots(self) -> list[int]:
        return taken_slots(self.folder)

    def read(self, slot: int) -> RunState:
        return self._decode(slot, self.folder.read(slot_key(slot)) or b"")

    def refresh(self) -> None:
        """Read what others have appended."""
        while (data := self.folder.read(slot_key(self._next))) is not None:
            self._adopt(self._next, data)
            self._next += 1

    def append(self, entry: RunState) -> bool:
        """False if another writer was first."""
        entry = entry.but(time=now(), format=FORMAT)
        if not self.folder.create(slot_key(self._next), entry.encode()):
            return False
        self._next += 1
        self.head = entry
        return True

    def _adopt(self, slot: int, data: bytes) -> bool:
        try:
            self.head = self._decode(slot, data)
        except DamagedError as error:
            logger.warning("%s Falling back to the entry before.", error)
            return False
        return True

    def _decode(self, slot: int, data: bytes) -> RunState:
        return RunState.decode(data, f"{self.folder.uri}/{slot_key(slot)}")


def remains(steps: Sequence[Step], state: RunState) -> bool:
    """Whether one of these steps has work ahead."""
    training = state.stopped_by is None
    ahead: dict[Step, bool] = {
        "prefill": state.latest is None,
        "train": training,
        "evaluate": training or awaits_evaluation(state),
        "snapshot": training or bool(state.rounds),
        "rollout": state.status != "completed",
    }
    return any(ahead[step] for step in steps)


def is_due(order: JobSpec, state: RunState) -> bool:
    """Whether its job should be running. One that only rolls out is not paid for in training."""
    if order.actor is not None:
        return state.trainer is not None and remains(["train"], state)
    return remains(order.steps, state) and (order.steps != ["rollout"] or bool(state.stopped_by))


def awaits_evaluation(state: RunState) -> bool:
    return any(round_.awaits != "snapshot" for round_ in state.rounds)
