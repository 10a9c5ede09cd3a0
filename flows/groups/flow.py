"""A group's flow: it starts members up to its concurrency, and relays their logs and results."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections import deque
from collections.abc import Callable
from uuid import UUID

import httpx
from prefect import flow, states
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run

from rollyard.core.child_process import describe_exit
from rollyard.core.errors import Interrupted, LostError, RollyardError, StoreError, SupersededError
from rollyard.core.gpus import visible_gpus
from rollyard.core.libraries import usable_cores
from rollyard.core.periodic import repeating
from rollyard.flows.artifacts import show_report
from rollyard.flows.errors_and_cancellation import (
    cancel_was_pressed,
    catching_errors,
    reraising_errors,
)
from rollyard.flows.groups import member
from rollyard.flows.groups.forkserver import Exited, Forkserver
from rollyard.flows.groups.member import GPUShare, Logged, MemberOptions, ParentFlowRun
from rollyard.flows.logs import logging_to_prefect
from rollyard.flows.server import has_own_server, impatient_client
from rollyard.flows.work_pools.supervisor import claim_with_pools, dismiss
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies.bundles import bundle_of, naming_once, working_in
from rollyard.tasks.groups import lifecycle
from rollyard.tasks.groups.group import Group
from rollyard.tasks.groups.group_plan import GroupPlan
from rollyard.tasks.groups.group_summary import MemberProgress
from rollyard.tasks.groups.request import label, sweep_of
from rollyard.tasks.groups.search_plan import plan_next_stage
from rollyard.tasks.groups.search_request import search_of
from rollyard.tasks.jobs import signals
from rollyard.tasks.jobs.progress import report
from rollyard.tasks.planning.run_plan import RunPlan
from rollyard.tasks.records.heartbeats import Progress
from rollyard.tasks.runs.run import Run, RunHandle
from rollyard.tasks.runs.run_summary import summarize

logger = logging.getLogger(__name__)
_POLL_SECONDS = 2
_AT_ONCE_ON_POOLS = 8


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
                    _MemberQueue(group, forkserver, options).run_all(watcher.raise_ending)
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


@dataclasses.dataclass
class _MemberRun:
    run: Run
    label: str
    place: int = 0
    flow_run: UUID | None = None
    error: RollyardError | None = None


class _MemberQueue:
    """Starts waiting members as others exit, and handles the messages that they send."""

    def __init__(self, group: Group, forkserver: Forkserver, options: MemberOptions) -> None:
        self._forkserver = forkserver
        self._options = options
        self._owner = group.state.owner
        self._waiting = deque(
            _MemberRun(run, one.title)
            for one, run in group.members()
            if isinstance(run, Run)
            and (run.state.owner, run.state.status) == (self._owner, "queued")
        )
        self._working: dict[str, _MemberRun] = {}
        self._total = len(group.state.members)
        configs = [member_run.run.config for member_run in self._waiting]
        self._search = group.state.search
        asked = (search_of if self._search else sweep_of)(group.state.config).concurrency
        self._concurrency = asked or _default_concurrency(configs, options.local)
        self._gpus_each = max(map(_gpus, configs), default=1)
        self._parent = ParentFlowRun.current(min(len(configs), self._concurrency))

    def run_all(self, raise_ending: Callable[[], None]) -> None:
        count, at_once = len(self._waiting), self._parent.runs_at_once
        if self._search:
            logger.info("%s", self._search.stage())
        logger.info("%d of %d runs are to do, %d at a time.", count, self._total, at_once)
        try:
            while self._waiting or self._working:
                raise_ending()
                if self._waiting and len(self._working) < self._concurrency:
                    self._start(self._waiting.popleft())
                self._receive()
        except (Interrupted, SupersededError) as error:
            if type(error) is Interrupted:  # any other ending, they read in their own logs
                self._forkserver.signal_all(error.signal)
            while self._working:
                self._receive()
            raise

    def _start(self, member_run: _MemberRun) -> None:
        run = member_run.run
        handle = RunHandle(run=run.name, uri=run.folder.uri, attempt=self._owner)
        taken = {other.place for other in self._working.values()}
        member_run.place = min(set(range(self._concurrency)) - taken)
        self._working[run.name] = member_run
        share = GPUShare(member_run.place, self._gpus_each)
        work = functools.partial(member.work, handle, share, self._options, self._parent)
        self._forkserver.start(run.name, work)
        self._report()

    def _receive(self) -> None:
        for name, message in self._forkserver.messages():
            member_run = self._working[name]
            match message:
                case Logged(level, text):
                    logger.log(level, "[%s] %s", member_run.label, text)
                case Progress():
                    report(MemberProgress(**vars(message), member=member_run.label))
                case UUID():
                    member_run.flow_run = message
                case RollyardError():
                    member_run.error = message
                case Exited(status):
                    del self._working[name]
                    report(MemberProgress("", 0, 0, member=member_run.label, has_left=True))
                    self._record_exit(member_run, status)
                    self._report()

    def _record_exit(self, member_run: _MemberRun, status: int) -> None:
        error = member_run.error or LostError(f"Its process ended: {describe_exit(status)}.")
        if status and member_run.flow_run and has_own_server():  # or it would stay Running
            with contextlib.suppress(httpx.HTTPError, ObjectNotFound), impatient_client() as client:
                client.set_flow_run_state(member_run.flow_run, states.Crashed(message=str(error)))
        try:
            lifecycle.abandon(member_run.run, self._owner, error)
            summary = summarize(member_run.run)
        except StoreError as trouble:  # the others may still come through
            logger.warning("[%s] %s", member_run.label, member_run.error or trouble)
            return
        if summary.status == "completed" and (score := summary.mean_return) is not None:
            logger.info("[%s] Completed, with a return of %.5g.", member_run.label, score)
        else:
            level = logging.INFO if isinstance(error, Interrupted) else logging.WARNING
            logger.log(level, "[%s] %s", member_run.label, summary.error or error)

    def _report(self) -> None:
        left = len(self._waiting) + len(self._working)
        report(Progress("runs", self._total - left, self._total))


def _default_concurrency(configs: list[RunConfig], local: bool) -> int:
    if any(config.env.single_instance for config in configs):
        return 1
    here = [config for config in configs if local or not config.train.pool]
    if not here:
        return _AT_ONCE_ON_POOLS
    fitting = usable_cores() // max(_cores(config, local) for config in here)
    if any(config.gpu_steps(["train"], pooled=False) for config in here):
        fitting = min(fitting, len(visible_gpus()) // max(map(_gpus, here)))
    return max(1, fitting)


def _gpus(config: RunConfig) -> int:
    return config.train.resources.gpus or config.ranks("train", pooled=False) or 1


def _cores(config: RunConfig, local: bool) -> int:
    actors = config.train.actors
    beside = actors.count if local or not actors.pool else 0
    threads = math.ceil(config.train.resources.cpus or 1)
    return config.ranks("train", pooled=False) or max(beside, threads)
