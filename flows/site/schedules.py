"""Which schedules are on: one is off until it is told what to train, or is switched on."""

from collections.abc import Mapping
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.responses import DeploymentResponse

_EXAMPLE = "cartpole"


def keeps_its_switch(found: DeploymentResponse, parameters: Mapping[str, Any]) -> bool:
    """Whether a deploy of `parameters` that does not give `active` leaves it as it is."""
    if _was_on_by_default(found):
        return False
    return _is_configured(found.parameters) or not _is_configured(parameters)


def delete_unasked_firings(client: SyncPrefectClient, found: DeploymentResponse) -> None:
    """Prefect deletes a changed schedule's future firings, but would still run the late ones."""
    if _was_on_by_default(found):
        only = {"deployment_id": {"any_": [found.id]}, "state": {"type": {"any_": ["SCHEDULED"]}}}
        for run in client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(only)):
            if run.auto_scheduled:
                client.delete_flow_run(run.id)


def _is_configured(parameters: Mapping[str, Any]) -> bool:
    if "model" in parameters:
        return bool(parameters["model"])
    return bool(parameters.get("overrides")) or parameters.get("preset", _EXAMPLE) != _EXAMPLE


def _was_on_by_default(found: DeploymentResponse) -> bool:
    """Releases that switched the nightly example on unasked deployed it without `overrides`."""
    given = found.parameters
    return found.name == "nightly" and given.get("preset") == _EXAMPLE and "overrides" not in given
