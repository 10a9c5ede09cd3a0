"""A group's flow: it queues the members, runs them stage by stage, and watches for a cancel."""

import contextlib
import dataclasses
from collections.abc import Callable
from uuid import UUID

from prefect import flow
from prefect.runtime import flow_run

from rollyard.core.errors import Interrupted, RollyardError, SupersededError
from rollyard.core.periodic import repeating
from rollyard.flows.artifacts import show_report
from rollyard.flows.errors_and_cancellation import (
    cancel_was_pressed,
    catching_errors,
    reraising_errors,
)
from rollyard.flows.groups.forkserver import Forkserver
from rollyard.flows.groups.member import MemberOptions
from rollyard.flows.groups.member_queue import MemberQueue
from rollyard.flows.logs import logging_to_prefect
from rollyard.flows.server import has_own_server, impatient_client
from rollyard.flows.work_pools.supervisor import claim_with_pools, dismiss
from rollyard.tasks.dependencies.bundles import bundle_of, naming_once, working_in
from rollyard.tasks.groups import lifecycle
from rollyard.tasks.groups.group import Group
from rollyard.tasks.groups.group_plan import GroupPlan
from rollyard.tasks.groups.request import label
from rollyard.tasks.groups.search_plan import plan_next_stage
from rollyard.tasks.jobs import signals
from rollyard.tasks.planning.run_plan import RunPlan
from rollyard.tasks.runs.run import RunHandle

_POLL_SECONDS = 2


def pack_bundles(
    plan: GroupPlan, bundle_for: Callable[[RunPlan], bytes | None]
) -> dict[str, bytes | None]:
    """Returns each recipe's bundle. They are usually equal, and then kept in memory once."""
    distinct: dict[bytes | None, bytes | None] = {}
    packed = ((recipe, bundle_for(sample)) for recipe, sample in plan.samples.items())
    with naming_once():
        return {recipe: distinct.setdefault(bundle, bundle) for recipe, bundle in packed}


def enqueue(
    plan: GroupPlan, bundles: dict[str, bytes | None], owner: str, queued: bool = False
) -> str:
    """Claim the group, and queue each member that has work left. Returns the attempt's id.

    From here on every member is a run, whose config, code and files are on record.
    """
    before = None if plan.is_new else plan.group.state
    attempt = lifecycle.claim(plan, owner, queued)
    with lifecycle.holding(plan.group, attempt):
        if before and before.queued_as and before.owner != owner:
            dismiss([before.queued_as])
        _queue_members(plan, bundles, owner)
    return attempt


def _queue_members(plan: GroupPlan, bundles: dict[str, bytes | None], owner: str) -> None:
    for one, its_plan in plan.pending:
        claim_with_pools(its_plan, bundles[label(one.overrides)], owner, queued=True)
        signals.raise_if_pending()


def _queue_next_stage(group: Group, attempt: str, options: MemberOptions) -> bool:
    """Queues the next members of a search, and returns whether there are any."""
    if not group.state.search:
        return False
    bundle = bundle_of(max(group.runs(), key=lambda run: run.state.time))
    with working_in(bundle) if options.on_pool else contextlib.nullcontext():
        if not (plan := plan_next_stage(group, options.local)):
            return False
        group.update_as(attempt, lambda state: state.next_stage(plan.listed, plan.search))
        _queue_members(plan, dict.fromkeys(plan.samples, bundle), group.state.owner)
    return bool(plan.pending)


def run_group_flow(
    group: Group, attempt: str, forkserver: Forkserver, options: MemberOptions
) -> None:
    """Calls `run_members` in a flow of its own. A deployment's flow calls it directly."""

    @flow(name="rollyard", flow_run_name=group.name, persist_result=False)
    def pipeline(handle: RunHandle) -> object:
        """Run the pipeline for each member of a group, and compare the results."""
        with catching_errors() as outcome:
            run_members(group, handle["attempt"], forkserver, options)
        return outcome.error_state

    handle = RunHandle(run=group.name, uri=group.folder.uri, attempt=attempt)
    with reraising_errors(group.name) as outcome:
        outcome.final_state = pipeline(handle, return_state=True)


def run_members(group: Group, attempt: str, forkserver: Forkserver, options: MemberOptions) -> None:
    """Runs the queued members. Raises GroupFailed if one has not completed at the end."""
    with signals.deferred(), logging_to_prefect(), lifecycle.holding(group, attempt):
        watcher = _GroupWatcher(group, attempt)
        watcher.poll()
        try:
            with repeating(watcher.poll, _POLL_SECONDS, exit_seconds=1):
                has_more = True
                while has_more:
                    MemberQueue(group, forkserver, options).run_all(watcher.raise_ending)
                    watcher.raise_ending()
                    has_more = _queue_next_stage(group, attempt, options)
        except Interrupted:
            watcher.poll()  # a process worker passes the Cancel button on as a plain SIGTERM
            watcher.raise_ending()
            raise
        watcher.poll()  # the members may have seen a cancel, and left, since the last poll
        watcher.raise_ending()
        lifecycle.close(group, attempt, show_report)


class _GroupWatcher:
    """Notices a cancel or a takeover. `poll` runs in a thread, with a `Group` of its own."""

    def __init__(self, group: Group, attempt: str) -> None:
        self._group = dataclasses.replace(group)
        self._attempt = attempt
        self._flow_run = UUID(flow_run.get_id())
        self._ending: RollyardError | None = None

    def poll(self) -> None:
        self._group.refresh()
        try:
            self._group.require_going_on(self._attempt)
            if self._button_was_pressed():
                lifecycle.cancel(self._group, self._attempt)
                self._group.require_going_on(self._attempt)
        except (Interrupted, SupersededError) as error:
            self._ending = error

    def raise_ending(self) -> None:
        if self._ending:
            raise self._ending
        signals.raise_if_pending()

    def _button_was_pressed(self) -> bool:
        if not has_own_server():
            return False
        with impatient_client() as client:
            return cancel_was_pressed(client, self._flow_run)
