"""The runs and groups of a store: listing, showing, verifying, cancelling and tidying them."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, get_args

from rollyard.core.display import html_table
from rollyard.core.errors import InputError, suggest
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.groups.group import Group, find_group, groups_of, verify_group
from rollyard.tasks.groups.group_summary import GroupSummary, summarize_group, summarize_groups
from rollyard.tasks.groups.search_summary import SearchSummary, summarize_group_or_search
from rollyard.tasks.runs import garbage_collection, verification
from rollyard.tasks.runs.garbage_collection import Collected
from rollyard.tasks.runs.lookup import RunIndex
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.run_summary import (
    LIST_COLUMNS,
    RunSummary,
    list_row,
    summarize,
    summarize_store,
)
from rollyard.tasks.runs.state import RunState

if TYPE_CHECKING:
    from rollyard.api.training import Location
    from rollyard.tasks.runs.lease import Attempt

logger = logging.getLogger(__name__)
_STATUSES = get_args(RunState.model_fields["status"].annotation)


@dataclass(frozen=True)
class Verification:
    """What `rollyard.verify` returns, and what `verify --json` prints."""

    run: str
    """The run's name, or the group's."""
    ok: bool
    files: int
    """How many files were checked."""
    problems: list[str]


class RunList(list[RunSummary]):
    """A list that a notebook shows as a table."""

    def _repr_html_(self) -> str | None:
        return html_table(LIST_COLUMNS, [list_row(run) for run in self]) or None


class RunFilter(NamedTuple):
    """Which runs and groups to list. Case is ignored, and an empty text matches all."""

    env: str
    agent: str
    status: str

    @classmethod
    def of(cls, env: str | None, agent: str | None, status: str | None) -> "RunFilter":
        wanted = cls(*((text or "").lower() for text in (env, agent, status)))
        if status and wanted.status not in _STATUSES:
            raise InputError(f"No run has the status {status}. {suggest(status, _STATUSES)}")
        return wanted

    def runs(self, runs: list[RunSummary]) -> list[RunSummary]:
        return [run for run in runs if self.status in ("", run.status) and self._is_like(run)]

    def groups(self, store: Store, known: list[RunSummary]) -> list[GroupSummary]:
        """A group has its own status, and the environments and agents of its members."""
        return [
            group
            for group in summarize_groups(groups_of(store).all(), known)
            if self.status in ("", group.status)
            if not (self.env or self.agent) or any(map(self._is_like, group.runs))
        ]

    def _is_like(self, run: RunSummary) -> bool:
        return self.env in run.env.lower() and self.agent in ("", run.agent.lower())


def list_runs(
    *,
    env: str | None = None,
    agent: str | None = None,
    status: str | None = None,
    store: "Location | None" = None,
) -> list[RunSummary]:
    """List a store's runs, newest last, as `rollyard list` does. Groups' members are among them.

    Args:
        env: Only runs whose `env.id` contains this, in any case.
        agent: Only runs with this `agent.kind`.
        status: Only runs with this status, such as `completed`.
        store: A directory or `s3://bucket/prefix`. By default `ROLLYARD_STORE`, else `./runs`.
    """
    return RunList(RunFilter.of(env, agent, status).runs(summarize_store(open_store(store))))


def list_groups(
    *,
    env: str | None = None,
    agent: str | None = None,
    status: str | None = None,
    store: "Location | None" = None,
) -> list[GroupSummary]:
    """List a store's groups, newest last. `env` and `agent` have to match one of the members."""
    wanted, opened = RunFilter.of(env, agent, status), open_store(store)
    return wanted.groups(opened, summarize_store(opened))


def show(
    name: str, *, store: "Location | None" = None
) -> RunSummary | GroupSummary | SearchSummary:
    """Return the status and the result of a run, a group or a search. `open_run` gives more."""
    found = find(name, open_store(store))
    return summarize_group_or_search(found) if isinstance(found, Group) else summarize(found)


def verify(name: str, *, store: "Location | None" = None) -> Verification:
    """Compare all that a run, or a group's runs, have committed with its checksums."""
    found = find(name, open_store(store))
    findings = verify_group(found) if isinstance(found, Group) else verification.verify(found)
    return Verification(name, not findings.problems, findings.files, findings.problems)


def cancel(name: str, *, store: "Location | None" = None) -> RunSummary | GroupSummary:
    """Stop a run or a group, and all its jobs, after a checkpoint. Starting it again resumes it.

    It waits up to 30 s for the jobs to confirm.
    """
    from rollyard.tasks.groups import lifecycle

    found = find(name, open_store(store))
    if isinstance(found, Group):
        runs = lifecycle.cancel(found)
        unstarted = [flow_run for run in runs for flow_run in run.state.unstarted]
        unstarted += filter(None, [found.state.queued_as])
        _dismiss(name, found.state.status == "cancelled" or bool(runs), unstarted)
        _warn_of_unconfirmed(lifecycle.await_stop(found, runs))
    else:
        found.cancel()
        _dismiss(name, found.state.status == "cancelled", found.state.unstarted)
        _warn_of_unconfirmed(found.await_stop())
    return summary_of(found)


def gc(
    *names: str, dry_run: bool = False, older_than: float = 24, store: "Location | None" = None
) -> Collected:
    """Remove what killed jobs have left behind, and nothing refers to.

    Args:
        names: Runs and groups. By default, every run.
        dry_run: Only list the files.
        older_than: Files that are younger than so many hours stay.
    """
    if not older_than >= 0:
        raise InputError(f"older_than: must be 0 hours or more; got {older_than}.")
    opened = open_store(store)
    runs = [] if names else RunIndex(opened).all()
    for found in (find(name, opened) for name in names):
        runs += found.runs() if isinstance(found, Group) else [found]
    runs = list({run.name: run for run in runs}.values())
    return garbage_collection.collect(opened, runs, older_than, dry_run)


def find(name: str, store: Store) -> Run | Group:
    return find_group(store, name) or RunIndex(store).get(name)


def summary_of(found: Run | Group) -> RunSummary | GroupSummary:
    return summarize_group(found) if isinstance(found, Group) else summarize(found)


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
