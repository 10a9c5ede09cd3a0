"""What `run` and `check` do with a group."""

from rollyard import api
from rollyard.cli import group_views
from rollyard.cli.terminal import Terminal
from rollyard.core.errors import RollyardError
from rollyard.tasks.groups.group_plan import GroupPlan


def run(terminal: Terminal, plan: GroupPlan, detach: bool, fresh: bool) -> None:
    try:
        with terminal.progress_bars():
            summary = api.execute_group(plan, detach)
    except (RollyardError, KeyboardInterrupt) as error:
        terminal.add_to_error(*group_views.unfinished(plan, error, fresh))
        raise
    terminal.result(*group_views.summary(summary))


def check(terminal: Terminal, plan: GroupPlan) -> None:
    plan.require_startable()
    plans = [its_plan for _, its_plan in plan.members]
    for placed in {repr(one.placements): one for one in plans if one.placements}.values():
        from rollyard.flows.placement.probes import try_pools

        try_pools(placed)
    terminal.result(*group_views.checked(plan))
