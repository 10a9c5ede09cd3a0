"""The commands that set up a Prefect server: deploy and up."""

import contextlib
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from rollyard.cli import printing
from rollyard.cli.options import Json, StoreUri
from rollyard.cli.printing import Output, Printer
from rollyard.core.errors import Interrupted

if TYPE_CHECKING:
    from rollyard.flows.server_setup.deploy import Change
    from rollyard.flows.server_setup.up import LocalServer

logger = logging.getLogger(__name__)
Site = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FILE|KEY=VALUE",
        help="Pools and the schedule: YAML files, then overrides.",
    ),
]


def deploy(site: Site = None, store: StoreUri = None, json: Json = False) -> None:
    """Set up your Prefect server for Rollyard.

    It gets pools, deployments, result storage and an automation.
    """
    with Printer(json) as printer:
        from rollyard.api.deploying import deploy

        printer.result(_changes_output(deploy(*site or [], store=store)))


def up(
    site: Site = None,
    store: StoreUri = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="On 127.0.0.1.")] = 4200,
    home: Annotated[
        Path, typer.Option(help="Holds the server's database, its password and the logs.")
    ] = Path("~/.rollyard"),
    json: Json = False,
) -> None:
    """Run a local Prefect server and workers, ready to use."""
    with Printer(json) as printer, contextlib.suppress(KeyboardInterrupt, Interrupted):
        from rollyard.api.deploying import desired_state_of

        desired = desired_state_of(site or [], store, is_local=True)

        from rollyard.flows.server_setup.up import up

        logger.info("Starting Prefect's server and workers.")
        with up(desired, home.expanduser().resolve(), port) as server:
            printer.result(_server_output(server))
            server.wait()


def _changes_output(changes: Sequence["Change"]) -> Output:
    table = printing.table(["what", "name", "outcome"], [list(change) for change in changes])
    return Output({"changes": [change._asdict() for change in changes]}, table)


def _server_output(server: "LocalServer") -> Output:
    variables_file = str(server.variables_file)
    data = {"url": server.url, "variables_file": variables_file, "workers": server.workers}
    facts = [
        ("UI", server.url),
        ("password", server.password),
        ("workers", ", ".join(server.workers)),
        ("in a shell", f"source {shlex.quote(variables_file)}"),
    ]
    changes, table = _changes_output(server.changes)
    text = printing.paragraphs(table, printing.facts(facts), Text("Ctrl-C stops it all."))
    return Output(data | changes, text)
