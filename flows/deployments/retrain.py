"""One firing of `retrain`: train on from production, gate, promote, export, emit an event.

Each stage finds its own record in the store, so a retry goes on where the firing was killed.
"""

from collections.abc import Sequence
from typing import Any

from prefect.events import emit_event
from prefect.runtime import flow_run

from rollyard.flows.artifacts import show_table
from rollyard.flows.deployments import scheduled_runs
from rollyard.flows.deployments.parent import run_as_parent
from rollyard.flows.model_events import verdict_event
from rollyard.tasks.config.gate import GateConfig
from rollyard.tasks.config.loading import Source
from rollyard.tasks.records.model_registry import Model
from rollyard.tasks.registry import retraining
from rollyard.tasks.registry.summaries import PromotionSummary
from rollyard.tasks.runs.run import Run


def retrain_and_promote(
    model: Model, sources: Sequence[Source], gate: GateConfig, code: str
) -> Any:
    store, prefix = model.store, f"retrain-{model.name}"
    name, seed = scheduled_runs.name_and_seed(prefix, flow_run.get_scheduled_start_time())
    return scheduled_runs.skip_if_busy(store, prefix, name) or run_as_parent(
        [*sources, {"seed": seed}, retraining.warm_start(model, name)],
        name,
        store,
        code,
        check=lambda config: retraining.require_fit(config, model, gate),
        finish=lambda run: _conclude(run, model, gate),
    )


def _conclude(run: Run, model: Model, gate: GateConfig) -> dict[str, Any]:
    ruling = retraining.judge(run, model, gate)
    summary = PromotionSummary.of_result(ruling, model)
    result = summary.model_dump(mode="json") | {"run": run.name, "onnx": None}
    if ruling.decision.verdict != "promote":
        _emit_verdict(result, model)
    elif ruling.version and ruling.version == model.production:  # on a retry, it may be no longer
        try:
            result["onnx"] = retraining.export(model, ruling.version)
        finally:  # production has moved, with or without an export
            _emit_verdict(result, model)
    show_table(verdict_event(result, model).payload)
    return result


def _emit_verdict(result: dict[str, Any], model: Model) -> None:
    """Prefect's own function relates the event to this flow run and its deployment."""
    event = verdict_event(result, model)
    emit_event(event.event, dict(event.resource.items()), payload=event.payload, id=event.id)
