"""A Ray actor that plays episodes for a job. It is kept between rounds, and loads no Prefect."""

import contextlib
import copy
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ray

from rollyard.core.errors import InputError, RollyardError
from rollyard.envs import input_paths
from rollyard.envs.factory import Factory
from rollyard.envs.fingerprint import code_fingerprint
from rollyard.envs.spaces import Spaces
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies import pool_checks
from rollyard.tasks.dependencies.provenance import differing
from rollyard.tasks.jobs.context import StepContext
from rollyard.tasks.jobs.watchdog import Watchdog


class WorkerSpec(NamedTuple):
    """The job's release, config, code and files, which every node must have too."""

    release: str
    stall_seconds: float
    config: bytes
    """A pickle, since the agent of an RLlib checkpoint has no plain form."""
    spaces: Any
    code: dict[str, str]
    files: dict[str, str]


class BuildCall(NamedTuple):
    """How a worker builds its replica of a `RayReplicated` object."""

    build: Callable[..., Any]
    arguments: Any
    """An object reference, so that weights travel once to each node."""


class PlayWorker:
    def __init__(self, spec: WorkerSpec, host: str) -> None:
        self._spec, self._host = spec, host
        self._folder = Path.cwd()
        self._resources = contextlib.ExitStack()
        self._context: StepContext | None = None
        self._call: BuildCall | None = None
        self._replica: Any = None

    def work(self, call: BuildCall, method: Callable[[Any, Any], Any], item: Any) -> Any:
        """Returns the result for one item, or the error if it has a message for the user."""
        # A node that shares Ray's temporary folder with this one unpacks the working copy anew.
        os.chdir(self._folder)
        try:
            with Watchdog(self._spec.stall_seconds, "It") as watchdog:
                context = self._context = self._context or self._open_context(watchdog)
                context.watchdog = watchdog
                if call != self._call:
                    # Arrays in Ray's shared memory cannot be written to.
                    self._replica = call.build(context, *copy.deepcopy(ray.get(call.arguments)))
                    self._call = call
                return method(self._replica, item)
        except RollyardError as error:
            return type(error)(f"On the Ray node {self._host}: {error}")

    def close(self) -> None:
        self._resources.close()

    def _open_context(self, watchdog: Watchdog) -> StepContext:
        spec = self._spec
        pool_checks.require_release(spec.release)
        config: RunConfig = pickle.loads(spec.config)
        if names := differing(spec.code, fingerprint(config)):
            raise InputError(f"These are not as where the job runs: {', '.join(names)}.")
        input_paths.require_same_files(spec.files, input_paths.absolute_checksums(spec.files))
        return StepContext(config, Spaces.from_description(spec.spaces), watchdog, self._resources)


def fingerprint(config: RunConfig) -> dict[str, str]:
    return code_fingerprint(Factory.of(config.evaluation_env))
