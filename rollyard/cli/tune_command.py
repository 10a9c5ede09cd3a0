"""The `tune` command."""

from typing import Annotated

import typer

from rollyard.cli.options import AcceptChanges, Json, StoreUri
from rollyard.cli.printing import Printer
from rollyard.cli.run_commands import Config, Local
from rollyard.core.errors import RollyardError
from rollyard.infra.stores import open_store


def tune(
    config: Config = None,
    trials: Annotated[
        int | None, typer.Option(help="How many settings to try. By default search.trials, or 27.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The search's name. By default, made from the config.")
    ] = None,
    store: StoreUri = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Start anew although the search exists. It is kept.")
    ] = False,
    accept_changes: AcceptChanges = False,
    local: Local = False,
    detach: Annotated[
        bool, typer.Option("--detach", help="Hand the whole search over to Prefect, and return.")
    ] = False,
    json: Json = False,
) -> None:
    """Search for better settings, and test the best on fresh seeds. Repeat it to resume."""
    with Printer(json) as printer:
        from rollyard.tasks.groups.search_request import requested_search

        opened = open_store(store)
        request = requested_search(config or [], name, opened, trials)

        from rollyard.api.training import execute_group
        from rollyard.cli import group_output
        from rollyard.tasks.groups.search_plan import plan_search
        from rollyard.tasks.groups.search_summary import summarize_search

        plan = plan_search(request, opened, name, fresh, accept_changes, local)
        try:
            with printer.progress_bars():
                execute_group(plan, detach)
        except (RollyardError, KeyboardInterrupt) as error:
            printer.add_to_error(*group_output.unfinished(plan, error, fresh))
            raise
        printer.result(group_output.search_summary(summarize_search(plan.group)))
