"""The events that tell Prefect's automations of a gate's verdict, or of a rollback."""

import logging
import uuid
from typing import Any

import httpx
from prefect.events import Event, Resource

from rollyard.flows.server import has_own_server, impatient_client
from rollyard.tasks.records.model_registry import Model

logger = logging.getLogger(__name__)
_OUTCOMES = {"promote": "promoted", "reject": "rejected"}
_PAYLOAD = "model verdict reason version production difference interval episodes run onnx record"


def verdict_event(result: dict[str, Any], model: Model) -> Event:
    """`result` is a promotion's JSON summary, with its `run` and `onnx`.

    A repeated event has the same id, so the server stores it only once.
    """
    outcome = _OUTCOMES.get(result["verdict"], "inconclusive")
    event = _event(outcome, model, {key: result[key] for key in _PAYLOAD.split()})
    identity = f"{model.folder.uri} {outcome} {result['run']} {result['record']} {result['onnx']}"
    return event.model_copy(update={"id": uuid.uuid5(uuid.NAMESPACE_URL, identity)})


def rollback_event(model: Model, withdrawn: list[int]) -> Event:
    assert model.log.head
    payload = {"model": model.name, "reason": model.log.head.reason, "withdrawn": withdrawn}
    return _event("rolled-back", model, payload | {"production": model.aliases()["production"]})


def send(event: Event) -> None:
    """Sends an event from outside a flow, if the user has a server. A failure is a warning."""
    if not has_own_server():
        return
    try:
        with impatient_client() as client:
            client.request("POST", "/events", json=[event.model_dump(mode="json")])
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        logger.warning("Prefect was not sent the event %s: %s", event.event, cause)


def _event(outcome: str, model: Model, payload: dict[str, Any]) -> Event:
    labels = {
        "prefect.resource.id": f"rollyard.model.{model.name}",
        "prefect.resource.name": model.name,
    }
    return Event(event=f"rollyard.model.{outcome}", resource=Resource(labels), payload=payload)
