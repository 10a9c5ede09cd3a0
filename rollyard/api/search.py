"""Searching for better settings."""

from typing import TYPE_CHECKING

from rollyard.api.notebook import inline_progress
from rollyard.api.training import Location, execute_group
from rollyard.infra.stores import open_store
from rollyard.tasks.config.callables import by_name
from rollyard.tasks.config.loading import Source
from rollyard.tasks.groups.search_request import requested_search

if TYPE_CHECKING:
    from rollyard.tasks.groups.search_summary import SearchSummary


def tune(
    *config: Source,
    trials: int | None = None,
    name: str | None = None,
    store: Location | None = None,
    fresh: bool = False,
    accept_changes: bool = False,
    local: bool = False,
    detach: bool = False,
) -> "SearchSummary":
    """Search for better settings, or go on with a search, as `rollyard tune` does.

    The other arguments and the errors are those of `run_group`.

    Args:
        config: As for `run`, with a `search` section or without.
        trials: In place of `search.trials`.
    """
    with inline_progress():
        opened = open_store(store)
        request = requested_search(by_name(config), name, opened, trials)

        from rollyard.tasks.groups.search_plan import plan_search
        from rollyard.tasks.groups.search_summary import summarize_search

        plan = plan_search(request, opened, name, fresh, accept_changes, local)
        execute_group(plan, detach)
        return summarize_search(plan.group)
