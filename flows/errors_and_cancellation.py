"""How errors, signals and the Cancel button end a flow run, in this process and on a pool."""

import contextlib
import functools
import inspect
import logging
import re
import signal
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec
from uuid import UUID

import httpx
from prefect import states
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import TaskRunFilter
from prefect.client.schemas.objects import State
from prefect.exceptions import Abort, ObjectNotFound, TerminationSignal
from prefect.runtime import flow_run

from rollyard.core.errors import Cancelled, Interrupted, RollyardError
from rollyard.core.periodic import repeating
from rollyard.flows.logs import logging_to_prefect
from rollyard.flows.server import has_own_server, impatient_client
from rollyard.infra.flow_run_states import SUBMITTED_BY, is_cancelled, state_for
from rollyard.tasks.jobs import signals
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)
P = ParamSpec("P")
_POLL_SECONDS = 5


# Flows that this process calls


@dataclass
class FlowOutcome:
    """What a flow has told its caller. Prefect's own state would lose the type of an error."""

    on_start: Callable[[UUID], None]
    has_ended: bool = False
    error: Exception | None = None
    final_state: State[Any] | None = None
    """The caller sets this to the state that the flow's call has returned."""

    @property
    def error_state(self) -> State[Any] | None:
        return None if self.error is None else state_for(self.error)


_outcome: ContextVar[FlowOutcome] = ContextVar("outcome")


@contextlib.contextmanager
def reraising_errors(
    name: str, on_start: Callable[[UUID], None] = lambda _: None
) -> Iterator[FlowOutcome]:
    """Goes around the call of a flow, and raises the error that `catching_errors` caught in it.

    `on_start` is given the id of the flow run.
    """
    token = _outcome.set(outcome := FlowOutcome(on_start))
    try:
        with _prefect_kept_off_the_terminal():
            yield outcome
        if not outcome.has_ended:
            message = outcome.final_state and outcome.final_state.message
            raise RollyardError(f"Prefect did not run the flow: {message}")
    except TerminationSignal:  # it came before the job had taken the signals back
        raise Interrupted(signal.SIGTERM) from None
    except (httpx.HTTPError, ObjectNotFound, Abort):
        if not outcome.has_ended:
            raise
        logger.warning("Prefect's server could not be told how %s ended.", name)
    finally:
        _outcome.reset(token)
    if outcome.error:
        raise outcome.error


@contextlib.contextmanager
def catching_errors() -> Iterator[FlowOutcome]:
    """Goes around the body of a flow, which then returns the outcome's `error_state`."""
    outcome = _outcome.get()
    try:
        outcome.on_start(UUID(flow_run.get_id()))
        yield outcome
    except Exception as error:
        outcome.error = error
    outcome.has_ended = True


@contextlib.contextmanager
def _prefect_kept_off_the_terminal() -> Iterator[None]:
    """Prefect's lines for each task, and its tracebacks, go only to the UI."""
    loggers = [logging.getLogger(f"prefect.{name}") for name in ("flow_runs", "task_runs")]
    before = [logger.propagate for logger in loggers]
    for logger in loggers:
        logger.propagate = False
    try:
        yield
    finally:
        for logger, propagate in zip(loggers, before, strict=True):
            logger.propagate = propagate


# Flows that a worker runs


class Skipped(RollyardError):
    """Another flow run does this one's work."""


class _CancelledByItsWorker(Cancelled):
    """A worker has passed a cancel on, and forces the state Cancelled after the process has left.

    Until then the flow run has to stay Cancelling, or the worker would undo an early Retry.
    """


def errors_as_states(body: Callable[P, Any]) -> Callable[P, Any]:
    """Makes a deployed flow log to Prefect, and end with a message in place of a traceback."""

    @functools.wraps(body)
    def reported(*arguments: P.args, **options: P.kwargs) -> Any:
        logging.getLogger("rollyard").setLevel(logging.INFO)
        with logging_to_prefect():
            try:
                result = body(*arguments, **options)
            except Skipped as error:
                result = states.Cancelled(name="Skipped", message=str(error))
            except _CancelledByItsWorker as error:
                logger.info("%s Retry resumes it.", error)
                raise Abort from None
            except RollyardError as error:
                result = state_for(error)
                result.message = _in_the_forms_terms(str(error), inspect.signature(body).parameters)
        if isinstance(result, State):  # the engine would go on to log it as a traceback
            logging.getLogger("prefect.flow_runs").addFilter(lambda record: not record.exc_info)
        return result

    return reported


def _in_the_forms_terms(message: str, parameters: Collection[str]) -> str:
    """Where a message advises a command's option, names the flow's parameter for it."""

    def reworded(found: re.Match[str]) -> str:
        name = {"import": "imports"}.get(found["option"], found["option"].replace("-", "_"))
        if name not in parameters:
            return found[0]
        verb = found["verb"] or ""
        if name in ("fresh", "accept_changes", "trust"):
            verb = verb.replace("Add", "Switch on").replace("add", "switch on")
        return f"{verb}`{name}`"

    return re.sub(r"(?P<verb>\b[Aa]dd )?(?<!\S)--(?P<option>[a-z-]+)", reworded, message)


@contextlib.contextmanager
def advising_a_new_flow_run() -> Iterator[None]:
    """Rewords the advice of an error inside, for a schedule's flow.

    Such a flow has no `fresh`, `name` or `accept_changes`: each of its flow runs starts a new run.
    """
    try:
        yield
    except RollyardError as error:
        if "--fresh" not in (text := str(error)):
            raise
        text = re.sub(r", choose another --name|, or --accept-changes[^.]*", "", text)
        for verb, ours in [("Add ", "Submit "), ("add ", "submit "), ("", "")]:
            text = text.replace(f"{verb}--fresh", f"{ours}a new flow run")
        raise type(error)(text) from None


@contextlib.contextmanager
def rescheduled_by_a_signal() -> Iterator[None]:
    """Inside, a signal waits until the work is saved. The pool then starts the flow run again."""
    was_signalled = False
    try:
        with signals.deferred():
            try:
                yield
                signals.raise_if_pending()
            finally:
                was_signalled = signals.pending()
    except Interrupted as error:
        if isinstance(error, Cancelled) and not was_signalled:
            raise
        flow_run_id, message = UUID(flow_run.get_id()), f"{error} It resumes where it has saved."
        with get_client(sync_client=True) as client:
            state = client.read_flow_run(flow_run_id).state
            if state and state.is_cancelling():
                raise _CancelledByItsWorker from None
            if is_cancelled(state) or isinstance(error, Cancelled):
                raise Cancelled from None
            client.set_flow_run_state(flow_run_id, states.AwaitingRetry(message=message))
        # A flow that returned this state would exit with 1, which its worker reports as a crash.
        raise Abort from None


# The Cancel button


def cancel_was_pressed(client: SyncPrefectClient, flow_run_id: UUID) -> bool:
    with contextlib.suppress(httpx.HTTPError, ObjectNotFound):
        return is_cancelled(client.read_flow_run(flow_run_id).state)
    return False


def _was_cancelled_with_an_earlier_parent(
    client: SyncPrefectClient, flow_run_id: UUID, run: Run
) -> bool:
    """Prefect cancels a flow run's subflows with it, even if a new parent has taken them over."""
    ours = client.read_flow_run(flow_run_id)
    if ours.labels.get(SUBMITTED_BY) in (None, run.state.attempt.id) or not ours.parent_task_run_id:
        return False
    only = TaskRunFilter.model_validate({"id": {"any_": [ours.parent_task_run_id]}})
    return any(is_cancelled(parent.state) for parent in client.read_flow_runs(task_run_filter=only))


@contextlib.contextmanager
def watching_cancel_button(job: Job) -> Iterator[None]:
    """Turns a cancel in Prefect into one in the store, where every job of the run sees it."""
    if not has_own_server():
        yield
        return
    flow_run_id = UUID(flow_run.get_id())

    with impatient_client() as client:

        def cancel_if_pressed(patience: float = 0) -> bool:
            if not cancel_was_pressed(client, flow_run_id):
                return False
            run = job.run.reopened(patience)
            if _was_cancelled_with_an_earlier_parent(client, flow_run_id, run):
                return False
            # A job that was replaced has its flow run cancelled too, which must not end the run.
            run.update_as(job.attempt, lambda state: state.end(Cancelled()))
            return True

        # Actors are too many to ask each for itself. The parent reads their states together.
        polling = repeating(cancel_if_pressed, _POLL_SECONDS, exit_seconds=1)
        try:
            with polling if job.actor is None else contextlib.nullcontext():
                yield
        except Interrupted:  # a process worker passes the button on as a plain SIGTERM
            with contextlib.suppress(httpx.HTTPError, ObjectNotFound):
                if cancel_if_pressed(job.run.folder.patience):
                    raise Cancelled from None
            raise
