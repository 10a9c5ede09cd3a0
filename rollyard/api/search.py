"""Searching for better settings."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rollyard.api.notebook import inline_progress
from rollyard.api.training import Location, execute_group
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.config.callables import by_name
from rollyard.tasks.config.loading import Source
from rollyard.tasks.groups.search_request import requested_search

if TYPE_CHECKING:
    from rollyard.tasks.groups.group_plan import GroupPlan
    from rollyard.tasks.groups.search_summary import SearchSummary

logger = logging.getLogger(__name__)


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
        plan = plan_tuning(config, trials, name, open_store(store), fresh, accept_changes, local)
        execute_group(plan, detach)

        from rollyard.tasks.groups.search_summary import summarize_search

        return summarize_search(plan.group)


def plan_tuning(
    sources: Sequence[Source],
    trials: int | None,
    name: str | None,
    store: Store,
    fresh: bool,
    accept_changes: bool,
    local: bool,
) -> "GroupPlan":
    """Plan a search, and say what a new one will cost."""
    request = requested_search(by_name(sources), name, store, trials)

    from rollyard.tasks.groups.search_plan import plan_search

    plan, search = plan_search(request, store, name, fresh, accept_changes, local), request.search
    if plan.is_new:
        finalists = min(search.retest, search.trials)
        logger.info(
            "The search takes %d short runs (search.trials), and then %d full ones: the best %d "
            "(search.retest) and the untuned config, on %d fresh seeds (search.seeds).",
            *(search.trials, (finalists + 1) * search.seeds, finalists, search.seeds),
        )
    return plan
