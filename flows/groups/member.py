"""The process of a group's member, which runs the pipeline as a subflow of the group's flow."""

import contextlib
import dataclasses
import logging
import pickle
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext, hydrated_context, serialize_context
from prefect.results import ResultStore
from prefect.task_runners import ThreadPoolTaskRunner

from rollyard.core.errors import Revoked, RollyardError
from rollyard.core.gpus import take_gpus
from rollyard.flows import server
from rollyard.flows.errors_and_cancellation import reraising_errors
from rollyard.flows.logs import logging_prints
from rollyard.flows.pipeline import pipeline
from rollyard.flows.work_pools.supervisor import claim_with_pools
from rollyard.infra.stores import open_store
from rollyard.tasks.dependencies import bundles
from rollyard.tasks.jobs import signals
from rollyard.tasks.jobs.progress import listening
from rollyard.tasks.planning import run_plan
from rollyard.tasks.records.heartbeats import Progress
from rollyard.tasks.runs.run import Run, RunHandle, open_run_handle

_PROGRESS_SECONDS = 0.25


class Logged(NamedTuple):
    level: int
    text: str


class GPUShare(NamedTuple):
    """A member's part of the machine's GPUs."""

    place: int
    """No other member that is running has the same."""
    gpus: int


@dataclass(frozen=True)
class MemberOptions:
    """How all members of a group run."""

    store: str
    local: bool = False
    """Whether the steps' pools are ignored."""
    on_pool: bool = False
    """Whether the group itself runs on a pool, and so takes the user's code from the store."""
    registrations: bytes = pickle.dumps({})


@dataclass(frozen=True)
class ParentFlowRun:
    """The group's flow run, and how to reach its server."""

    flow_run: FlowRun
    context: dict[str, Any]
    is_temporary: bool
    runs_at_once: int

    @classmethod
    def current(cls, runs_at_once: int) -> Self:
        flow, context = FlowRunContext.get(), serialize_context()
        assert flow and flow.flow_run
        kept = {key: context[key] for key in ("settings_context", "tags_context")}
        return cls(flow.flow_run, kept, not server.has_own_server(), runs_at_once)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Inside, a flow becomes the group's subflow. `detached` gives each a task of its own."""
        if self.is_temporary:
            server.bypass_proxies()
        with (
            server.sharing(self.is_temporary, self.runs_at_once),
            hydrated_context(self.context),
            get_client(sync_client=True) as client,
            FlowRunContext(
                flow_run=self.flow_run,
                client=client,
                task_runner=ThreadPoolTaskRunner(),
                result_store=ResultStore(),
                detached=True,
            ),
        ):
            yield


def work(
    handle: RunHandle,
    share: GPUShare,
    options: MemberOptions,
    parent: ParentFlowRun,
    send: Callable[[object], None],
) -> None:
    """Runs one member, and sends any error to the parent. `handle` names the group's owner."""
    np.random.seed()  # or every fork would draw the same numbers
    sender = _EventSender(send)
    ours = logging.getLogger("rollyard")
    ours.setLevel(logging.INFO)
    ours.handlers, ours.propagate = [sender], False
    try:
        run = open_run_handle(handle)
        take_gpus(share.place, share.gpus)
        with contextlib.ExitStack() as stack:
            gym.registry.update(pickle.loads(options.registrations))
            if options.on_pool:
                stack.enter_context(bundles.working_in(bundles.bundle_of(run)))
                stack.enter_context(logging_prints(run.config))
            stack.enter_context(listening(sender.note))
            stack.enter_context(parent.entered())
            _execute(run, handle["attempt"], options, sender)
    except RollyardError as error:
        sender.send(error)
    except Exception as error:
        traceback.print_exc()
        sender.send(RollyardError(repr(error)))


def _execute(run: Run, owner: str, options: MemberOptions, sender: "_EventSender") -> None:
    """Plans the run again, since its files may have been edited while it waited, and runs it."""
    if owner in run.state.revoked:
        raise Revoked
    plan = dataclasses.replace(run_plan.replan(run, open_store(options.store)), local=options.local)
    if plan.finished:
        return
    plan.prepare_process()
    signals.raise_if_pending()
    handle = claim_with_pools(plan, bundles.bundle_of(run), owner)
    with reraising_errors(run.name, on_start=sender.send) as outcome:
        outcome.final_state = pipeline(handle, return_state=True)


class _EventSender(logging.Handler):
    """Sends log records and progress to the group's parent, from any thread."""

    def __init__(self, send: Callable[[object], None]) -> None:
        super().__init__()
        self._send = send
        self._sending = threading.Lock()
        self._due = 0.0

    def send(self, message: object) -> None:
        with self._sending:
            self._send(message)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Logged(record.levelno, record.getMessage()))

    def note(self, progress: Progress) -> None:
        if time.monotonic() >= self._due or progress.done >= progress.total:
            self._due = time.monotonic() + _PROGRESS_SECONDS
            self.send(progress)
