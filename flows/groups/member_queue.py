"""Starts a group's members up to its concurrency, and relays their logs and results."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections import deque
from collections.abc import Callable
from uuid import UUID

import httpx
from prefect import states
from prefect.exceptions import ObjectNotFound

from rollyard.core.child_process import describe_exit
from rollyard.core.errors import Interrupted, LostError, RollyardError, StoreError, SupersededError
from rollyard.core.gpus import visible_gpus
from rollyard.core.libraries import usable_cores
from rollyard.flows.groups import member
from rollyard.flows.groups.forkserver import Exited, Forkserver
from rollyard.flows.groups.member import GPUShare, Logged, MemberOptions, ParentFlowRun
from rollyard.flows.server import has_own_server, impatient_client
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.groups import lifecycle
from rollyard.tasks.groups.group import Group
from rollyard.tasks.groups.group_summary import MemberProgress
from rollyard.tasks.groups.request import sweep_of
from rollyard.tasks.groups.search_request import search_of
from rollyard.tasks.jobs.progress import report
from rollyard.tasks.records.heartbeats import Progress
from rollyard.tasks.runs.run import Run, RunHandle
from rollyard.tasks.runs.run_summary import summarize

logger = logging.getLogger(__name__)
_AT_ONCE_ON_POOLS = 8


@dataclasses.dataclass
class _MemberRun:
    run: Run
    label: str
    place: int = 0
    flow_run: UUID | None = None
    error: RollyardError | None = None


class MemberQueue:
    """Starts waiting members as others exit, and handles the messages that they send."""

    def __init__(self, group: Group, forkserver: Forkserver, options: MemberOptions) -> None:
        self._forkserver = forkserver
        self._options = options
        self._owner = group.state.owner
        untuned = "untuned " if group.state.search else ""
        self._waiting = deque(
            _MemberRun(run, untuned * (one.trial is None) + one.title)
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
                # A search has dozens of runs, so only their warnings are relayed.
                case Logged(level, text) if level > logging.INFO or not self._search:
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
