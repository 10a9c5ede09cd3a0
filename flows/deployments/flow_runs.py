"""What a deployed flow learns from its own flow run: a typed name, a Retry, a double click."""

import re
from datetime import timedelta
from typing import Any

from coolname.data import config as slug_words
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.context import FlowRunContext

from rollyard.flows.errors_and_cancellation import Skipped

_SUGGESTED_BY_THE_FORM = re.compile(
    "(Awesome|Rustic|Small|Gorgeous|Fantastic|Sleek|Intelligent|Unbranded|Refined|Licensed|Generic"
    "|Practical|Ergonomic|Handcrafted|Tasty|Handmade|Incredible)-[A-Z].{1,5}"
)
_DOUBLE_CLICK = timedelta(seconds=5)


def current_flow_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context and context.flow_run
    return context.flow_run


def owner() -> str:
    """Returns this flow run's name in a run's log. `--detach` chooses it before submitting."""
    return current_flow_run().idempotency_key or str(current_flow_run().id)


def rename(name: str) -> None:
    with get_client(sync_client=True) as client:
        client.set_flow_run_name(current_flow_run().id, name)


def typed_name(flow_run: FlowRun) -> str | None:
    """Returns the flow run's name in the form of a run's, unless Prefect has made it up.

    Prefect does not record who chose a name, so its own are known by their words.
    """
    name = flow_run.name
    if flow_run.auto_scheduled or _SUGGESTED_BY_THE_FORM.fullmatch(name) or _is_slug(name):
        return None
    return re.sub(r"[^\w.-]+", "-", name.strip()).lstrip("-._") or None


def _is_slug(name: str) -> bool:
    """Whether the name is an adjective and an animal from the lists that the server draws from."""
    adjective, _, animal = name.partition("-")
    return adjective in _words("adj_any") and animal in _words("subj")


def _words(key: str) -> set[str]:
    entry: Any = slug_words[key]
    return set(entry.get("words", [])).union(*map(_words, entry.get("lists", [])))


def was_retried() -> bool:
    """Whether this is the first start since a Retry of a cancelled or failed flow run.

    A start after a crash or an eviction is not, since Prefect may make those by itself.
    """
    with get_client(sync_client=True) as client:
        history = [state.type for state in client.read_flow_run_states(current_flow_run().id)]
    endings = (StateType.CANCELLED, StateType.FAILED)
    last = max((index for index, kind in enumerate(history) if kind in endings), default=None)
    return last is not None and history[last:].count(StateType.RUNNING) == 1


def require_first_submission(run: str | None = None) -> None:
    """Raises Skipped in the second of the two flow runs that a double click on Submit makes.

    The first may have taken the name of its `run` by now. A flow run with an idempotency key comes
    from a program, such as `--detach`, and is meant.
    """
    ours = current_flow_run()
    created, start = ours.created, ours.expected_start_time
    if not (ours.deployment_id and created and start) or ours.idempotency_key or ours.run_count > 1:
        return
    only = {
        "deployment_id": {"any_": [ours.deployment_id]},
        "name": {"any_": [ours.name, run or ours.name]},
        "expected_start_time": {"after_": start - _DOUBLE_CLICK, "before_": start + _DOUBLE_CLICK},
        "state": {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING", "COMPLETED"]}},
    }
    with get_client(sync_client=True) as client:
        others = client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(only))
    for other in others:
        is_earlier = other.created and (other.created, other.id) < (created, ours.id)
        had_ended = other.end_time and other.end_time < created
        if is_earlier and not had_ended and other.parameters == ours.parameters:
            raise Skipped(f"Submitted twice: the first flow run {run or ours.name} does the work.")
