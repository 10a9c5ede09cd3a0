"""The commands for runs and groups: run, check, presets, list, show, verify, cancel and gc."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from rollyard.cli import printing
from rollyard.cli.options import Json, StoreUri
from rollyard.cli.printing import Output, Printer
from rollyard.core.errors import RollyardError
from rollyard.infra.stores import open_store

if TYPE_CHECKING:
    from rollyard.tasks.groups.group_plan import GroupPlan
    from rollyard.tasks.planning.run_plan import RunPlan
    from rollyard.tasks.runs.lease import Attempt

logger = logging.getLogger(__name__)
Config = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG]... [KEY=VALUE]...", help="Presets and YAML files, then overrides."
    ),
]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's name, or a group's.")]
Name = Annotated[
    str | None, typer.Option(help="The run's or group's name. By default, made from the config.")
]
Seeds = Annotated[
    list[str] | None,
    typer.Option("--seeds", metavar="0,1,2", help="Make a group, with a run for each. Also 0-4."),
]
Local = Annotated[
    bool, typer.Option("--local", help="Ignore every pool and its steps' ranks, and run here.")
]


def run(
    config: Config = None,
    name: Name = None,
    seeds: Seeds = None,
    store: StoreUri = None,
    fresh: Annotated[
        bool,
        typer.Option("--fresh", help="Start anew although the run exists. The old one is kept."),
    ] = False,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Go on although the environment was edited.")
    ] = False,
    local: Local = False,
    detach: Annotated[
        bool, typer.Option("--detach", help="Hand the whole run over to Prefect, and return.")
    ] = False,
    json: Json = False,
) -> None:
    """Run the pipeline, or resume it. With --seeds or a sweep, a group of them."""
    with Printer(json) as printer:
        plan = _plan(config, name, seeds, store, fresh, accept_changes, local)

        from rollyard.api import training
        from rollyard.cli import group_output, run_output
        from rollyard.tasks.groups.group_plan import GroupPlan

        try:
            with printer.progress_bars():
                if isinstance(plan, GroupPlan):
                    output = group_output.summary(training.execute_group(plan, detach))
                else:
                    output = run_output.summary(training.execute(plan, detach))
        except (RollyardError, KeyboardInterrupt) as error:
            if isinstance(plan, GroupPlan):
                printer.add_to_error(*group_output.unfinished(plan, error, fresh))
            else:
                printer.add_to_error(*run_output.unfinished(plan, error, fresh))
            raise
        printer.result(output)


def check(
    config: Config = None,
    name: Name = None,
    seeds: Seeds = None,
    store: StoreUri = None,
    local: Local = False,
    json: Json = False,
) -> None:
    """Print the resolved config, and try the environment, the agent, the store and the pools."""
    with Printer(json) as printer:
        plan = _plan(config, name, seeds, store, False, False, local)

        from rollyard.cli import group_output, run_output
        from rollyard.tasks.dependencies.env_dependencies import environments
        from rollyard.tasks.groups.group_plan import GroupPlan
        from rollyard.tasks.planning.env_check import check_environments, play_to_an_end

        if isinstance(plan, GroupPlan):
            plan.require_startable()
            plans = [member_plan for _, member_plan in plan.members]
            for one in {repr(environments(one.config)): one for one in plans}.values():
                play_to_an_end(one.config, one.spaces)
            _try_pools(plans)
            printer.result(group_output.check(plan))
        else:
            plan.require_launcher()
            plan.prepare_process()
            env_check = plan.env_check or check_environments(plan.config, plan.spaces.version)
            play_to_an_end(plan.config, plan.spaces)
            _try_pools([plan])
            printer.result(run_output.check(plan, env_check))


def presets(json: Json = False) -> None:
    """List the configs that ship with Rollyard."""
    with Printer(json) as printer:
        from rollyard.tasks.config.loading import preset_description, presets

        described = {name: preset_description(path) for name, path in presets().items()}
        data = [{"name": name, "description": text} for name, text in described.items()]
        printer.result(Output({"presets": data}, printing.facts(described.items())))


def list_runs(store: StoreUri = None, json: Json = False) -> None:
    """List a store's runs and groups, newest last."""
    with Printer(json) as printer:
        from rollyard.cli import group_output, run_output
        from rollyard.tasks.groups.group import groups_of
        from rollyard.tasks.groups.group_summary import summarize_groups
        from rollyard.tasks.runs.run_summary import summarize_store

        opened = open_store(store)
        runs = summarize_store(opened)
        groups = summarize_groups(groups_of(opened).all(), runs)
        printer.result(group_output.listing(run_output.listing(runs, opened.uri), groups))


def show(name: RunName, store: StoreUri = None, json: Json = False) -> None:
    """Show a run's status, scores and evaluations, or a group's members."""
    with Printer(json) as printer:
        from rollyard.cli import group_output, run_output
        from rollyard.tasks.groups.group import find_group
        from rollyard.tasks.runs.lookup import RunIndex

        opened = open_store(store)
        group = find_group(opened, name)
        printer.result(
            group_output.details(group) if group else run_output.details(RunIndex(opened).get(name))
        )


def verify(name: RunName, store: StoreUri = None, json: Json = False) -> None:
    """Compare all that a run, or a group's runs, have committed with its checksums."""
    with Printer(json) as printer:
        from rollyard.cli import run_output
        from rollyard.tasks.groups.group import find_group, verify_group
        from rollyard.tasks.runs import verification
        from rollyard.tasks.runs.lookup import RunIndex

        opened = open_store(store)
        group = find_group(opened, name)
        findings = verify_group(group) if group else verification.verify(RunIndex(opened).get(name))
        printer.result(run_output.verification(name, findings))
    if findings.problems:
        raise typer.Exit(1)


def cancel(name: RunName, store: StoreUri = None, json: Json = False) -> None:
    """Stop a run or a group, and all its jobs, after a checkpoint. Its command resumes it."""
    with Printer(json) as printer:
        from rollyard.cli import group_output, run_output
        from rollyard.tasks.groups import lifecycle
        from rollyard.tasks.groups.group import find_group
        from rollyard.tasks.groups.group_summary import summarize_group
        from rollyard.tasks.runs.lookup import RunIndex
        from rollyard.tasks.runs.run_summary import summarize

        opened = open_store(store)
        if group := find_group(opened, name):
            runs = lifecycle.cancel(group)
            unstarted = [flow_run for run in runs for flow_run in run.state.unstarted]
            unstarted += filter(None, [group.state.queued_as])
            _dismiss(name, group.state.status == "cancelled" or bool(runs), unstarted)
            _warn_of_unconfirmed(lifecycle.await_stop(group, runs))
            printer.result(group_output.summary(summarize_group(group)))
            return
        run = RunIndex(opened).get(name)
        run.cancel()
        _dismiss(name, run.state.status == "cancelled", run.state.unstarted)
        _warn_of_unconfirmed(run.await_stop())
        printer.result(run_output.summary(summarize(run)))


def gc(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="By default, every run.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the files.")] = False,
    older_than: Annotated[
        float,
        typer.Option(
            min=0,
            metavar="HOURS",
            help="Younger files stay. What a starting command may be using stays for an hour.",
        ),
    ] = 24,
    store: StoreUri = None,
    json: Json = False,
) -> None:
    """Remove what killed jobs have left behind, and nothing refers to."""
    with Printer(json) as printer:
        from rollyard.cli import run_output
        from rollyard.tasks.groups.group import find_group
        from rollyard.tasks.runs import garbage_collection
        from rollyard.tasks.runs.lookup import RunIndex

        opened = open_store(store)
        known = RunIndex(opened)
        runs = [] if names else known.all()
        for name in names or []:
            group = find_group(opened, name)
            runs += group.runs() if group else [known.get(name)]
        runs = list({run.name: run for run in runs}.values())
        collected = garbage_collection.collect(opened, runs, older_than, dry_run)
        printer.result(run_output.garbage(collected, dry_run))


def _plan(
    config: list[str] | None,
    name: str | None,
    seeds: list[str] | None,
    store: str | None,
    fresh: bool,
    accept_changes: bool,
    local: bool,
) -> "RunPlan | GroupPlan":
    from rollyard.tasks.groups.request import GroupRequest, requested

    opened = open_store(store)
    request = requested(config or [], name, opened, seeds or None)

    from rollyard.tasks.groups.group_plan import plan_group
    from rollyard.tasks.planning.run_plan import plan

    if isinstance(request, GroupRequest):
        return plan_group(request, opened, name, fresh, accept_changes, local)
    return replace(plan(request, opened, name, fresh, accept_changes), local=local)


def _try_pools(plans: list["RunPlan"]) -> None:
    """Tries each distinct placement once. Plans without pools do not load Prefect."""
    for plan in {repr(plan.placements): plan for plan in plans if plan.placements}.values():
        from rollyard.flows.work_pools.check import try_pools

        try_pools(plan)


def _dismiss(name: str, is_cancelled: bool, unstarted: list[str]) -> None:
    """Cancels in Prefect the flow runs that have not started, which cannot see the store."""
    if not is_cancelled:
        logger.info("%s is not running, so there is nothing to cancel.", name)
    elif unstarted:
        from rollyard.flows.work_pools.supervisor import dismiss

        dismiss(unstarted)


def _warn_of_unconfirmed(unconfirmed: list["Attempt"]) -> None:
    for attempt in unconfirmed:
        logger.warning(
            "Process %d on %s has not confirmed. If it is alive, it stops when it next can.",
            *(attempt.pid, attempt.host),
        )
