"""The commands that look after runs, stores and servers. Like the others, they import late."""

import contextlib
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollyard.cli.options import Json, RunName, Site, StoreUri
from rollyard.cli.terminal import Terminal
from rollyard.core.errors import Interrupted

if TYPE_CHECKING:
    from rollyard.flows.site.desired_state import DesiredState
    from rollyard.tasks.runs.lease import Attempt

logger = logging.getLogger(__name__)


def cancel(name: RunName, store: StoreUri = None, json: Json = False) -> None:
    """Stop a run or a group, and all its jobs, after a checkpoint. Its command resumes it."""
    with Terminal(json) as terminal:
        from rollyard.cli import group_views, views
        from rollyard.infra.stores import open_store
        from rollyard.tasks.groups import lifecycle
        from rollyard.tasks.groups.group import find_group
        from rollyard.tasks.groups.summary import summarize_group
        from rollyard.tasks.runs.names import Names
        from rollyard.tasks.runs.summary import summarize

        opened = open_store(store)
        if group := find_group(opened, name):
            runs = lifecycle.cancel(group)
            unstarted = [flow_run for run in runs for flow_run in run.state.unstarted]
            unstarted += filter(None, [group.state.queued_as])
            _dismiss(name, group.state.status == "cancelled" or bool(runs), unstarted)
            _warn_of(lifecycle.await_stop(group, runs))
            terminal.result(*group_views.summary(summarize_group(group)))
            return
        run = Names(opened).get(name)
        run.cancel()
        _dismiss(name, run.state.status == "cancelled", run.state.unstarted)
        _warn_of(run.await_stop())
        terminal.result(*views.summary(summarize(run)))


def _dismiss(name: str, is_cancelled: bool, unstarted: list[str]) -> None:
    if not is_cancelled:
        logger.info("%s is not running, so there is nothing to cancel.", name)
    elif unstarted:
        from rollyard.flows.placement.supervisor import dismiss

        dismiss(unstarted)


def _warn_of(unconfirmed: list["Attempt"]) -> None:
    for attempt in unconfirmed:
        logger.warning(
            "Process %d on %s has not confirmed. If it is alive, it stops when it next can.",
            *(attempt.pid, attempt.host),
        )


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
    with Terminal(json) as terminal:
        from rollyard.cli import views
        from rollyard.infra.stores import open_store
        from rollyard.tasks.groups.group import find_group
        from rollyard.tasks.runs import garbage_collection
        from rollyard.tasks.runs.names import Names

        opened = open_store(store)
        known = Names(opened)
        runs = [] if names else known.all()
        for name in names or []:
            group = find_group(opened, name)
            runs += group.runs() if group else [known.get(name)]
        runs = list({run.name: run for run in runs}.values())
        terminal.result(
            *views.swept(garbage_collection.collect(opened, runs, older_than, dry_run), dry_run)
        )


def deploy(site: Site = None, store: StoreUri = None, json: Json = False) -> None:
    """Make pools, deployments, result storage and an automation on Prefect's server."""
    with Terminal(json) as terminal:
        blueprint = _blueprint(site, store)

        from rollyard.cli import views
        from rollyard.flows.site.deploy import deploy

        is_named = bool(store or os.environ.get("ROLLYARD_STORE"))
        terminal.result(*views.deployed(deploy(blueprint, store_is_named=is_named)))


def up(
    site: Site = None,
    store: StoreUri = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="On 127.0.0.1.")] = 4200,
    home: Annotated[
        Path, typer.Option(help="Holds the server's database, its password and the logs.")
    ] = Path("~/.rollyard"),
    json: Json = False,
) -> None:
    """Run a local Prefect server, its UI and workers, with everything deployed."""
    with Terminal(json) as terminal, contextlib.suppress(KeyboardInterrupt, Interrupted):
        blueprint = _blueprint(site, store)

        from rollyard.cli import views
        from rollyard.flows.site.up import up

        logger.info("Starting Prefect's server and workers.")
        with up(blueprint, home.expanduser().resolve(), port) as yard:
            terminal.result(*views.is_up(yard))
            yard.wait()


def _blueprint(site: list[str] | None, store: str | None) -> "DesiredState":
    from rollyard.infra.stores import open_store
    from rollyard.tasks.config.site import SiteConfig
    from rollyard.tasks.config.sources import combine, validate_as

    config = validate_as(SiteConfig, combine(site or []))

    from rollyard.flows.site.desired_state import desired_state

    return desired_state(config, open_store(store))


COMMANDS = (cancel, gc, deploy, up)
