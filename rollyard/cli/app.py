"""The commands. Each imports what it needs late, so that help and errors come at once."""

import gc
import signal
import sys
from typing import Annotated

import typer

from rollyard.cli import exports, models, operations, reports
from rollyard.cli.options import (
    Config,
    Episodes,
    Imports,
    Json,
    Local,
    Name,
    Overrides,
    Ref,
    RunName,
    Seed,
    Seeds,
    StoreUri,
    Trust,
)
from rollyard.cli.terminal import Terminal
from rollyard.core.errors import Interrupted, RollyardError

app = typer.Typer(
    help="Reinforcement-learning pipelines that survive preemption.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command()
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
    with Terminal(json) as terminal:
        from rollyard import api
        from rollyard.infra.stores import open_store
        from rollyard.tasks.groups.requests import Request, requested

        opened = open_store(store)
        request = requested(config or [], name, opened, seeds or None)
        if isinstance(request, Request):
            planned = api.plan_group(request, name, opened, fresh, accept_changes, local)

            from rollyard.cli import groups

            groups.run(terminal, planned, detach, fresh)
            return
        plan = api.plan_config(request, name, opened, fresh, accept_changes, local)

        from rollyard.cli import views

        try:
            with terminal.progress_bars():
                summary = api.execute(plan, detach)
        except (RollyardError, KeyboardInterrupt) as error:
            terminal.add_to_error(*views.unfinished(plan, error, fresh))
            raise
        terminal.result(*views.summary(summary))


@app.command()
def check(
    config: Config = None,
    name: Name = None,
    seeds: Seeds = None,
    store: StoreUri = None,
    local: Local = False,
    json: Json = False,
) -> None:
    """Print the resolved config, and try the environment, the agent, the store and the pools."""
    with Terminal(json) as terminal:
        from rollyard import api
        from rollyard.infra.stores import open_store
        from rollyard.tasks.groups.requests import Request, requested

        opened = open_store(store)
        request = requested(config or [], name, opened, seeds or None)
        if isinstance(request, Request):
            planned = api.plan_group(request, name, opened, False, False, local)

            from rollyard.cli import groups

            groups.check(terminal, planned)
            return
        plan = api.plan_config(request, name, opened, False, False, local)

        from rollyard.cli import views
        from rollyard.tasks.planning.env_check import check_environments

        plan.require_launcher()
        trial = plan.trial or check_environments(plan.config, plan.spaces.version)
        if plan.placements:
            from rollyard.flows.placement.probes import try_pools

            try_pools(plan)
        terminal.result(*views.checked(plan, trial))


@app.command()
def presets(json: Json = False) -> None:
    """List the configs that ship with Rollyard."""
    with Terminal(json) as terminal:
        from rollyard.cli import views

        terminal.result(*views.presets())


@app.command("list")
def list_runs(store: StoreUri = None, json: Json = False) -> None:
    """List a store's runs and groups, newest last."""
    with Terminal(json) as terminal:
        from rollyard.cli import group_views, views
        from rollyard.infra.stores import open_store
        from rollyard.tasks.groups.group import groups_of
        from rollyard.tasks.groups.summary import summarize_groups
        from rollyard.tasks.runs.names import Names
        from rollyard.tasks.runs.summary import summarize_all

        opened = open_store(store)
        runs = summarize_all(Names(opened).all())
        groups = summarize_groups(groups_of(opened).all(), runs)
        terminal.result(*group_views.listed(views.runs(runs, opened.uri), groups))


@app.command()
def show(name: RunName, store: StoreUri = None, json: Json = False) -> None:
    """Show a run's status, scores and evaluations, or a group's members."""
    with Terminal(json) as terminal:
        from rollyard.cli import group_views, views
        from rollyard.infra.stores import open_store
        from rollyard.tasks.groups.group import find_group
        from rollyard.tasks.runs.names import Names

        opened = open_store(store)
        group = find_group(opened, name)
        terminal.result(
            *group_views.details(group) if group else views.details(Names(opened).get(name))
        )


@app.command()
def evaluate(
    ref: Ref,
    overrides: Overrides = None,
    episodes: Episodes = None,
    seed: Seed = None,
    store: StoreUri = None,
    trust: Trust = False,
    imports: Imports = None,
    json: Json = False,
) -> None:
    """Score a snapshot."""
    with Terminal(json) as terminal:
        from rollyard.cli import views
        from rollyard.infra.stores import open_store
        from rollyard.tasks.evaluation.standalone import open_evaluator

        opened = open_evaluator(ref, open_store(store), overrides or [], seed, trust, imports or [])
        with opened as playback, terminal.progress_bars():
            score = playback.evaluate(episodes)
        terminal.result(*views.played(playback.snapshot, score))


@app.command()
def rollout(
    ref: Ref,
    overrides: Overrides = None,
    episodes: Episodes = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Stop after this many frames.")] = None,
    videos: Annotated[int | None, typer.Option(min=0, help="How many episodes to film.")] = None,
    out: Annotated[
        str | None,
        typer.Option(help="An empty folder or S3 prefix. By default, one in ./rollouts."),
    ] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Also write the episodes as CSV.")] = False,
    task: Annotated[
        int | None, typer.Option(min=0, help="For MLSH: adapt a fresh master to this task.")
    ] = None,
    subpolicy: Annotated[
        int | None, typer.Option(min=0, help="For MLSH: have this sub-policy act throughout.")
    ] = None,
    seed: Seed = None,
    store: StoreUri = None,
    trust: Trust = False,
    imports: Imports = None,
    json: Json = False,
) -> None:
    """Play a snapshot, saving every step and some videos."""
    with Terminal(json) as terminal:
        from rollyard.cli import views
        from rollyard.infra.stores import open_store
        from rollyard.tasks.evaluation.standalone import open_evaluator

        choices = {"task": task, "subpolicy": subpolicy, "csv": csv or None}
        chosen = [f"rollout.{key}={value}" for key, value in choices.items() if value is not None]
        opened = open_evaluator(
            ref, open_store(store), [*(overrides or []), *chosen], seed, trust, imports or []
        )
        with opened as playback, terminal.progress_bars():
            stored = playback.rollout(episodes, steps, videos, out)
        terminal.result(*views.played(playback.snapshot, stored.manifest.score, stored))


@app.command()
def verify(name: RunName, store: StoreUri = None, json: Json = False) -> None:
    """Compare all that a run, or a group's runs, have committed with its checksums."""
    with Terminal(json) as terminal:
        from rollyard.cli import views
        from rollyard.infra.stores import open_store
        from rollyard.tasks.groups.group import find_group
        from rollyard.tasks.groups.verification import verify_group
        from rollyard.tasks.runs import verification
        from rollyard.tasks.runs.names import Names

        opened = open_store(store)
        group = find_group(opened, name)
        findings = verify_group(group) if group else verification.verify(Names(opened).get(name))
        terminal.result(*views.verified(name, findings))
    if findings.problems:
        raise typer.Exit(1)


for group in (reports, exports, models, operations):
    for command in group.COMMANDS:
        app.command()(command)


def main() -> None:
    from rollyard.envs.portable import forks
    from rollyard.tasks.jobs.watchdog import exit_despite_threads

    forks.supervise()
    received: list[Interrupted] = []

    def interrupt(number: int, _frame: object) -> None:
        received.append(Interrupted(number))
        raise received[-1]

    try:
        signal.signal(signal.SIGTERM, interrupt)
        app(prog_name="rollyard")
    except Exception:
        if not received:
            raise
        # It came outside a command's work, or a library that was loading wrapped it in an error.
        typer.echo(received[0], err=True)
        sys.exit(received[0].exit_code)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # from here on, nobody would catch it
        ending = sys.exception()
        exit_despite_threads(int(ending.code or 0) if isinstance(ending, SystemExit) else 1)
        gc.freeze()  # collecting all of TensorFlow's objects on the way out would take seconds
