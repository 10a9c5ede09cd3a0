"""The program that every rank runs. Rank 0 performs the steps, and the others follow it."""

import contextlib
import dataclasses
import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from rollyard.core import errors
from rollyard.core.child_process import forward_logs, read_messages, write_message
from rollyard.core.errors import InputError, Interrupted, RollyardError
from rollyard.core.periodic import repeating
from rollyard.envs import input_paths
from rollyard.envs.spaces import Spaces
from rollyard.infra.mpi.launcher import adopt_variables, take_ranks_gpu
from rollyard.tasks.config.loading import validate
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies import bundles, devices, pool_checks, provenance
from rollyard.tasks.jobs import signals
from rollyard.tasks.jobs.context import Replicated, StepContext, follow
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.jobs.progress import listening
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.records.commits import Ref
from rollyard.tasks.runs.run import open_run_handle
from rollyard.tasks.steps.evaluate import evaluate
from rollyard.tasks.steps.prefill import prefill
from rollyard.tasks.steps.rollout import rollout
from rollyard.tasks.steps.train import train

_STEPS: dict[str, Callable[..., Ref]] = {
    step.__name__: step for step in (prefill, train, evaluate, rollout)
}
_ERRORS_OF_THE_RUN = (errors.StoreError, errors.SupersededError, Interrupted)  # and not of one rank
_RANK_0_GRACE_SECONDS = 2  # in which a follower that is stuck says so itself


class Rank:
    def __init__(self, resources: contextlib.ExitStack) -> None:
        take_ranks_gpu()  # first, since starting MPI may start CUDA
        from rollyard.infra.mpi.communicator import MPICommunicator

        self._resources = resources
        self._communicator = MPICommunicator()
        self._requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._job: Job | None = None
        # Only rank 0's messages use standard input and output, so that nothing cuts into them.
        self._output = os.dup(2 if self._communicator.rank else 1)
        requests = os.fdopen(os.dup(0), "rb")
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if self._communicator.rank:
            requests.close()
        else:
            threading.Thread(target=self._listen, args=[requests], daemon=True).start()
        forward_logs(self._output, logging.INFO)

    def work(self) -> None:
        communicator = self._communicator
        self._send(rank=communicator.rank, process=os.getpid(), host=socket.gethostname())
        try:
            self._follow() if communicator.rank else self._lead()
        except BaseException as error:
            self._fail(error)
        self._resources.close()
        communicator.finish()

    def _lead(self) -> None:
        communicator, request = self._communicator, self._requests.get()
        if communicator.size != request["ranks"]:
            raise InputError(
                f"{request['ranks']} ranks were started, but MPI sees {communicator.size}. "
                "The launcher does not belong to the MPI library that mpi4py has loaded, or srun "
                "needs --mpi."
            )
        alive = repeating(lambda: self._send(alive=True), 0.25, exit_seconds=0)
        self._resources.enter_context(alive)
        _match_job(request)
        run = open_run_handle(request["handle"])
        pool_checks.require_in_sight(run.folder)
        config = run.config
        watchdog = self._watchdog(config.stall_seconds + _RANK_0_GRACE_SECONDS)
        attempt = request["handle"]["attempt"]
        self._job = job = Job(run, attempt, watchdog, self._resources, communicator)
        communicator.broadcast((run.state.config, run.manifest.spaces, run.state.code, request))
        self._enter_folder(request, lambda: bundles.bundle_of(run), config, run.state.code)

        with listening(lambda progress: self._send(progress=dataclasses.asdict(progress))):
            for request in self._step_requests(job):
                watchdog.activity = f"The {request['step']} step"
                job.refresh()
                if config.gpu_steps([request["step"]], pooled=not job.is_parent):
                    Replicated(job, devices.require_gpu_on_rank, request["step"])
                if request["step"] == "train":
                    job.follow_checkpoints()
                self._send(result=_STEPS[request["step"]](job, *request["inputs"]))
        communicator.broadcast(None)

    def _follow(self) -> None:
        given: Any = self._communicator.broadcast(None)
        plain, description, code, request = given
        _match_job(request)
        config = validate(plain)
        watchdog = self._watchdog(config.stall_seconds)
        self._enter_folder(request, lambda: None, config, code)
        spaces = Spaces.from_description(description)
        follow(StepContext(config, spaces, watchdog, self._resources, self._communicator))

    def _enter_folder(
        self,
        request: dict[str, Any],
        bundle: Callable[[], bytes | None],
        config: RunConfig,
        code: dict[str, str],
    ) -> None:
        """Work in the job's folder or, on a host that lacks it, in a copy of the run's code."""
        is_there = Path(request["folder"]).is_dir()
        is_everywhere = all(self._communicator.gather(is_there))
        sent = None if is_everywhere else self._communicator.broadcast(bundle())
        if is_there:
            os.chdir(request["folder"])
        else:
            self._resources.enter_context(bundles.working_in(sent))
        if names := provenance.differing(code, provenance.env_code(config)):
            raise InputError(f"These are not as where the run was started: {', '.join(names)}.")
        paths = self._job.input_files() if self._job else ()
        files: Any = self._communicator.broadcast(input_paths.absolute_checksums(paths))
        input_paths.require_same_files(files, input_paths.absolute_checksums(files))

    def _watchdog(self, seconds: float) -> Watchdog:
        watchdog = self._resources.enter_context(Watchdog(seconds, "It"))
        self._communicator.on_life = watchdog.beat
        return watchdog

    def _step_requests(self, job: Job) -> Iterator[dict[str, Any]]:
        while True:
            job.beat()
            with contextlib.suppress(queue.Empty):
                request = self._requests.get(timeout=0.25)
                if "leave" in request:
                    return
                yield request

    def _listen(self, requests: Iterator[bytes]) -> None:
        for request in read_messages(requests):
            if "stop" in request:
                os.kill(os.getpid(), signal.SIGTERM)
                if self._job:
                    self._job.watchdog.hurry(request["stop"])
                continue
            self._requests.put(request)
            if "leave" in request:
                return
        self._communicator.abort()  # the job has died, or has given the step up

    def _fail(self, error: BaseException) -> NoReturn:
        text = str(error)
        if not isinstance(error, RollyardError):
            text = "".join(traceback.format_exception(error))
        if not isinstance(error, _ERRORS_OF_THE_RUN):
            text = f"Rank {self._communicator.rank} on {socket.gethostname()}: {text}"
        # The job ends all ranks once it has read this. Other ranks' output may garble one copy.
        for _ in range(3):
            with contextlib.suppress(OSError):  # behind what the environment last printed
                write_message(2, error=type(error).__name__, text=text)
            time.sleep(1)
        self._communicator.abort()

    def _send(self, **message: Any) -> None:
        with contextlib.suppress(OSError):
            write_message(self._output, **message)


def _match_job(request: dict[str, Any]) -> None:
    """Requires the job's release of Rollyard, and takes over its variables and import paths."""
    pool_checks.require_release(request["release"])
    adopt_variables(request["variables"])
    sys.path[:] = request["paths"]


if __name__ == "__main__":
    # A signal has the leader save and stop. The followers need only go on following.
    with signals.deferred(), contextlib.ExitStack() as stack:
        Rank(stack).work()
