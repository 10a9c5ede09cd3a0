"""The automation that catches dead runs, which Prefect would otherwise show as Running for ever."""

from datetime import timedelta

from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.events.schemas.events import ResourceSpecification

from rollyard.flows.placement.pools import STEP_FLOW
from rollyard.flows.server import HEARTBEAT


def dead_runs() -> AutomationCore:
    """Only Rollyard's flows: others on the server may beat too slowly for its window."""
    seconds = 4 * HEARTBEAT
    ours = {"prefect.resource.role": "flow", "prefect.resource.name": ["rollyard", STEP_FLOW]}
    return AutomationCore(
        name="Rollyard: mark dead runs as crashed",
        trigger=EventTrigger(
            match=ResourceSpecification.model_validate(
                {"prefect.resource.id": "prefect.flow-run.*"}
            ),
            match_related=ResourceSpecification.model_validate(ours),
            after={"prefect.flow-run.heartbeat"},
            expect={"prefect.flow-run.*"},
            for_each={"prefect.resource.id"},
            posture=Posture.Proactive,
            threshold=1,
            within=timedelta(seconds=seconds),
        ),
        actions=[
            ChangeFlowRunState(
                state=StateType.CRASHED,
                message=f"No heartbeat for {seconds} s. A retry, or its command, resumes it.",
                name="Crashed",
                force=False,
            )
        ],
    )
