"""A Ray actor that plays for a job. It stays warm between rounds, and loads no Prefect."""

import contextlib
import copy
import pickle
from collections.abc import Callable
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
    """What a job works with, and every node must too."""

    release: str
    stall_seconds: float
    config: bytes
    """A pickle, since a borrowed checkpoint's agent has no plain form."""
    spaces: Any
    code: dict[str, str]
    files: dict[str, str]


class BuildCall(NamedTuple):
    build: Callable[..., Any]
    arguments: Any
    """An object reference, so that weights travel once to each node."""


class PlayWorker:
    def __init__(self, terms: WorkerSpec, host: str) -> None:
        self._terms, self._host = terms, host
        self._resources = contextlib.ExitStack()
        self._context: StepContext | None = None
        self._recipe: BuildCall | None = None
        self._part: Any = None

    def work(self, recipe: BuildCall, method: Callable[[Any, Any], Any], item: Any) -> Any:
        """The result, or the error that has a message for the user."""
        try:
            with Watchdog(self._terms.stall_seconds, "It") as watchdog:
                context = self._context = self._context or self._sit(watchdog)
                context.watchdog = watchdog
                if recipe != self._recipe:
                    # Arrays in Ray's shared memory cannot be written to.
                    self._part = recipe.build(context, *copy.deepcopy(ray.get(recipe.arguments)))
                    self._recipe = recipe
                return method(self._part, item)
        except RollyardError as error:
            return type(error)(f"On the Ray node {self._host}: {error}")

    def close(self) -> None:
        self._resources.close()

    def _sit(self, watchdog: Watchdog) -> StepContext:
        terms = self._terms
        pool_checks.require_release(terms.release)
        config: RunConfig = pickle.loads(terms.config)
        if names := differing(terms.code, fingerprint(config)):
            raise InputError(f"These are not as where the job runs: {', '.join(names)}.")
        input_paths.require_same_files(terms.files, input_paths.absolute_checksums(terms.files))
        return StepContext(config, Spaces.from_description(terms.spaces), watchdog, self._resources)


def fingerprint(config: RunConfig) -> dict[str, str]:
    return code_fingerprint(Factory.of(config.evaluation_env))
