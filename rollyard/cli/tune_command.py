"""The `tune` command."""

from typing import Annotated

import typer

from rollyard.cli.options import AcceptChanges, Config, Detach, Fresh, Json, Local, StoreUri
from rollyard.cli.printing import Printer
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
    fresh: Fresh = False,
    accept_changes: AcceptChanges = False,
    local: Local = False,
    detach: Detach = False,
    json: Json = False,
) -> None:
    """Search for better settings, and print the best config.

    After the trials, the best three and the untuned config are each trained in full on five fresh
    seeds. For fewer than those 20 runs, add search.retest=1 search.seeds=3.

    Repeat the command to resume it. Add `> best.yaml` to save the result for `rollyard run`.
    """
    with Printer(json) as printer:
        from rollyard.api.search import plan_tuning
        from rollyard.api.training import execute_group

        plan = plan_tuning(
            config or [], trials, name, open_store(store), fresh, accept_changes, local
        )

        from rollyard.cli import group_output

        try:
            with printer.progress_bars():
                execute_group(plan, detach)
        except (RollyardError, KeyboardInterrupt) as error:
            printer.add_to_error(*group_output.unfinished(plan, error, fresh))
            raise
        printer.result(group_output.search_summary(plan.group))
