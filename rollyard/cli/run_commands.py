"""The commands for runs and groups: run, check, presets, list, show, verify, cancel and gc."""

from typing import Annotated

import typer
from rich.text import Text

from rollyard.cli import printing
from rollyard.cli.options import AcceptChanges, Config, Detach, Fresh, Json, Local, StoreUri
from rollyard.cli.printing import Output, Printer
from rollyard.core.errors import RollyardError
from rollyard.infra.stores import open_store

RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's name, or a group's.")]
Name = Annotated[
    str | None, typer.Option(help="The run's or group's name. By default, made from the config.")
]
Seeds = Annotated[
    list[str] | None,
    typer.Option("--seeds", metavar="0,1,2", help="Make a group, with a run for each. Also 0-4."),
]


def run(
    config: Config = None,
    name: Name = None,
    seeds: Seeds = None,
    store: StoreUri = None,
    fresh: Fresh = False,
    accept_changes: AcceptChanges = False,
    local: Local = False,
    detach: Detach = False,
    json: Json = False,
) -> None:
    """Train, evaluate and roll out a policy, or resume that run.

    With --seeds or a sweep, it makes a group of runs.
    """
    with Printer(json) as printer:
        from rollyard.api import training

        plan = training.plan_any(
            config or [], name, seeds or None, open_store(store), fresh, accept_changes, local
        )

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
    """Try a config's environment, agent, store and pools.

    It trains nothing. It prints the config with every key, and then its findings as comments.
    """
    with Printer(json) as printer:
        from rollyard.api import checking, training

        plan = training.plan_any(
            config or [], name, seeds or None, open_store(store), False, False, local
        )

        from rollyard.cli import group_output, run_output
        from rollyard.tasks.groups.group_plan import GroupPlan

        if isinstance(plan, GroupPlan):
            checking.try_group(plan)
            data, text = group_output.check(plan)
        else:
            data, text = run_output.check(plan, checking.try_run(plan))
        # The config has pushed the warnings off the screen.
        ending = [*printer.warnings(), "It can run: give `rollyard run` the same config."]
        printer.result(Output(data, printing.paragraphs(text, printing.comments(ending))))


def presets(json: Json = False) -> None:
    """List the configs that ship with Rollyard."""
    with Printer(json) as printer:
        from rollyard.api import checking

        described = checking.presets()
        data = [{"name": name, "description": text} for name, text in described.items()]
        printer.result(Output({"presets": data}, printing.facts(described.items())))


def list_runs(
    env: Annotated[str | None, typer.Option(help="Only those whose env.id contains this.")] = None,
    agent: Annotated[str | None, typer.Option(help="Only those with this agent.kind.")] = None,
    status: Annotated[
        str | None, typer.Option(help="Only those with this status, such as failed.")
    ] = None,
    store: StoreUri = None,
    json: Json = False,
) -> None:
    """List a store's runs and groups, newest last."""
    with Printer(json) as printer:
        from rollyard.api.runs import RunFilter
        from rollyard.cli import group_output
        from rollyard.tasks.runs.run_summary import summarize_store

        wanted, opened = RunFilter.of(env, agent, status), open_store(store)
        runs = summarize_store(opened)
        data, text = group_output.listing(wanted.runs(runs), wanted.groups(opened, runs))
        nothing = Text(f"There are no {'such ' * any(wanted)}runs in {opened.uri}.")
        printer.result(Output(data, text or nothing))


def show(name: RunName, store: StoreUri = None, json: Json = False) -> None:
    """Show a run's scores, a group's members or a search's result."""
    with Printer(json) as printer:
        from rollyard.api import runs
        from rollyard.cli import group_output, run_output
        from rollyard.tasks.groups.group import Group

        found = runs.find(name, open_store(store))
        printer.result(
            group_output.details(found) if isinstance(found, Group) else run_output.details(found)
        )


def verify(name: RunName, store: StoreUri = None, json: Json = False) -> None:
    """Compare a run's or a group's files with their checksums."""
    with Printer(json) as printer:
        from rollyard.api import runs
        from rollyard.cli import run_output

        found = runs.verify(name, store=store)
        printer.result(run_output.verification(found))
    if not found.ok:
        raise typer.Exit(1)


def cancel(name: RunName, store: StoreUri = None, json: Json = False) -> None:
    """Stop a run or a group, and all its jobs, after a checkpoint.

    Its command resumes it.
    """
    with Printer(json) as printer:
        from rollyard.api import runs
        from rollyard.cli import group_output, run_output
        from rollyard.tasks.groups.group_summary import GroupSummary

        ended = runs.cancel(name, store=store)
        printer.result(
            group_output.summary(ended)
            if isinstance(ended, GroupSummary)
            else run_output.summary(ended)
        )


def gc(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="RUN", help="By default, every run.")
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
    """Remove what killed jobs have left behind."""
    with Printer(json) as printer:
        from rollyard.api import runs
        from rollyard.cli import run_output

        collected = runs.gc(*names or [], dry_run=dry_run, older_than=older_than, store=store)
        printer.result(run_output.gc(collected, dry_run))
