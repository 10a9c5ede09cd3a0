"""Starts a job's MPI ranks at their first step, sends them steps, and reports how they ended."""

import contextlib
import fcntl
import functools
import logging
import re
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollyard.core.child_process import StdioChild, error_from, python_command
from rollyard.core.errors import LostError, RollyardError
from rollyard.infra.mpi.launcher import launch_command, rank_variables
from rollyard.tasks.dependencies import bundles, provenance
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.jobs.progress import report
from rollyard.tasks.records.commits import Ref
from rollyard.tasks.records.heartbeats import Progress

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_EXIT_SECONDS = 30
_MOST_INPUT_BYTES = 4096  # if Open MPI 5 reads more at once, that never reaches another host


def on_ranks(step: Callable[..., Ref]) -> Callable[..., Ref]:
    """Wraps a step so that it runs on the ranks that its config asks for."""

    @functools.wraps(step)
    def run_on_ranks(job: Job, *inputs: Ref) -> Ref:
        result = job.warm(_RanksKey(job.ranks(step.__name__))).run_step(step.__name__, inputs)
        job.run.refresh()
        if step.__name__ == "train":
            job.follow_checkpoints()
        return result

    return run_on_ranks


@dataclass(frozen=True)
class _RanksKey:
    """The key under which steps with the same number of ranks share them."""

    ranks: int

    def __call__(self, job: Job) -> "Ranks":
        return job.resources.enter_context(contextlib.closing(Ranks(job, self.ranks)))


class Ranks:
    """The MPI launcher's process. Only rank 0 reads its input, and every rank writes messages."""

    def __init__(self, job: Job, ranks: int) -> None:
        self._job = job
        self._size = ranks
        self._processes: dict[int, tuple[int, str]] = {}  # by rank: process id and host
        self._is_busy = False
        self._command = launch_command(ranks)
        self._launcher = StdioChild(
            [*self._command, *python_command("rollyard.tasks.steps.mpi_rank", "-u")],
            cwd="/" if bundles.is_in_a_copy() else None,  # other hosts lack a temporary folder
            env=rank_variables(),
        )
        if sys.platform == "linux":
            fcntl.fcntl(self._launcher.input_descriptor(), fcntl.F_SETPIPE_SZ, _MOST_INPUT_BYTES)
        self._unsent: list[dict[str, Any]] = []
        run = job.run
        self._send(
            handle={"run": run.name, "uri": run.folder.uri, "attempt": job.attempt},
            folder=str(Path.cwd()),
            paths=sys.path,
            variables=rank_variables(),
            release=provenance.release(),
            ranks=ranks,
        )

    def run_step(self, step: str, inputs: tuple[Ref, ...]) -> Ref:
        self._is_busy = True
        self._send(step=step, inputs=inputs)
        try:
            result = next(filter(None, map(self._handle, self._messages())))
        except RollyardError:
            self._job.tick()  # if the ranks were told to stop, this raises the reason
            raise
        self._is_busy = False
        return result

    def close(self) -> None:
        launcher = self._launcher
        if not self._is_busy:
            launcher.send(leave=True)
        launcher.close_input()
        # Open MPI takes seconds to end its ranks, which are not in its process group.
        for number, seconds in ((signal.SIGTERM, 1), (signal.SIGKILL, 5)):
            if launcher.exit_status(seconds if self._is_busy else _EXIT_SECONDS) is None:
                launcher.signal_group(number)
        launcher.exit_status(None)
        if not self._is_busy:  # otherwise the launcher only complains of ranks that were ended
            for message in launcher.last_messages():
                if "printed" in message:
                    self._handle(message)

    def _send(self, **message: Any) -> None:
        """Holds messages until rank 0 has started, since a full pipe would block the job."""
        if 0 in self._processes:
            self._launcher.send(**message)
        else:
            self._unsent.append(message)

    def _messages(self) -> Iterator[dict[str, Any]]:
        job, is_stopping = self._job, False
        while (status := self._launcher.exit_status()) is None:
            if job.must_stop() and not is_stopping:
                is_stopping = True
                if not self._processes:  # they may be queued for hours, and have nothing to save
                    job.tick()
                self._send(stop=job.watchdog.allowance)
            yield from self._launcher.messages(_POLL_SECONDS)
        yield from self._launcher.last_messages()
        raise self._lost_error(status)

    def _handle(self, message: dict[str, Any]) -> Ref | None:
        """Returns the step's result, if the message holds it."""
        if "printed" in message:
            print(message["printed"], flush=True)
            return None
        self._job.watchdog.beat()  # each rank has a watchdog of its own
        match message:
            case {"result": result}:
                return Ref(uri=result["uri"], sha256=result["sha256"])
            case {"error": kind, "text": text}:
                raise error_from(kind, text)
            case {"level": level, "text": text}:
                logger.log(level, "%s", text)
            case {"progress": progress}:
                report(Progress(**progress))
            case {"rank": rank, "process": process, "host": host}:
                self._processes[rank] = (process, host)
                while rank == 0 and self._unsent:
                    self._send(**self._unsent.pop(0))
        return None

    def _lost_error(self, status: int) -> LostError:
        name, printed = Path(self._command[0]).name, "\n".join(self._launcher.last_printed)
        ending = f"{name} ended with status {status}, after saying:\n{printed}"
        if not self._processes:
            return LostError(f"The ranks did not start. {ending}")
        return LostError(f"{lost_rank(self._processes, printed, self._size)} was lost. {ending}")


def lost_rank(processes: dict[int, tuple[int, str]], printed: str, size: int) -> str:
    """Names the rank that ended first, as closely as the launcher's last lines allow."""
    ranks = []
    if mpich := re.search(r"PID (\d+) RUNNING AT", printed):
        # MPICH kills a host's other ranks, and may then name the lowest of all that were killed.
        is_sure = re.search(r"EXIT CODE: (?!9\b)", printed)
        named = {host: rank for rank, (pid, host) in processes.items() if pid == int(mpich[1])}
        for rank, (_, host) in sorted(processes.items()):
            if host in named and (rank == named[host] or (rank > named[host] and not is_sure)):
                ranks.append(rank)
    elif slurm_or_open_mpi := re.search(r"(?:: task|process rank) (\d+)\b", printed):
        ranks = [rank for rank in processes if rank == int(slurm_or_open_mpi[1])]
    if not ranks:
        return f"One of {size} ranks"
    hosts = " or ".join(dict.fromkeys(processes[rank][1] for rank in ranks))
    if len(ranks) > 1:
        return f"One of ranks {', '.join(map(str, ranks))} on {hosts}"
    return f"Rank {ranks[0]} (process {processes[ranks[0]][0]} on {hosts})"
