"""Batches of environments: the `VecEnv` interface, and opening the kind that a config asks for."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from rollyard.envs.factory import Factory
from rollyard.envs.portable import env_subprocesses
from rollyard.envs.vec_env.batched import BatchedVecEnv
from rollyard.envs.vec_env.crashes import RESTARTED, CrashError, explaining_a_crash
from rollyard.envs.vec_env.interface import BaseVecEnv, Steps, VecEnv
from rollyard.envs.vec_env.kinds import RunnerVecEnv, SerialVecEnv, ThreadVecEnv
from rollyard.envs.vec_env.single_instance import OpenedOnDemand
from rollyard.envs.vec_env.subprocesses import InterpreterVecEnv, ProcessVecEnv

__all__ = [
    "RESTARTED",
    "BaseVecEnv",
    "BatchedVecEnv",
    "CrashError",
    "Steps",
    "VecEnv",
    "open_training_envs",
    "open_vec_env",
    "rendering_env",
    "single_env",
]

Envs = TypeVar("Envs", bound=BaseVecEnv)
_BY_PARALLEL: dict[str, type[RunnerVecEnv[Any]]] = {
    "none": SerialVecEnv,
    "thread": ThreadVecEnv,
    "process": ProcessVecEnv,
}


@contextlib.contextmanager
def open_vec_env(
    factory: Factory, num_envs: int, on_open: Callable[[], None] = lambda: None
) -> Iterator[VecEnv]:
    """`on_open` is called after each environment, for a watchdog.

    A batched simulator is built once for each environment, so that each episode has its own seed.
    With `env.single_instance` there is one environment, whatever `num_envs` says.
    """
    kind = _kind(factory, factory.config.parallel)
    count = 1 if factory.config.single_instance else num_envs
    with (
        env_subprocesses.supervising(),
        explaining_a_crash(factory.config),
        contextlib.closing(_opened(factory, count, lambda: kind(factory, count, on_open))) as envs,
    ):
        yield envs


@contextlib.contextmanager
def open_training_envs(
    factory: Factory, num_envs: int, on_open: Callable[[], None] = lambda: None
) -> Iterator[VecEnv | BatchedVecEnv]:
    """Like `open_vec_env`, except that a batched simulator is built as one batch."""
    if not factory.is_batched:
        with open_vec_env(factory, num_envs, on_open) as envs:
            yield envs
        return
    with (
        env_subprocesses.supervising(),
        explaining_a_crash(factory.config),
        contextlib.closing(
            _opened(factory, num_envs, lambda: BatchedVecEnv(factory, num_envs))
        ) as batch,
    ):
        yield batch


def single_env(factory: Factory) -> VecEnv:
    """One environment, whatever `env.parallel` says, for a library that runs several itself."""
    env_subprocesses.reset_handlers_in_children()
    return _kind(factory, "none")(factory, 1)


def rendering_env(factory: Factory) -> VecEnv:
    """One environment that renders. It gets ready in the background.

    It runs in a subprocess, because graphics libraries that find no display may abort.
    """
    return _opened(factory, 1, lambda: _kind(factory, "process")(factory, 1, render=True))


def _opened(factory: Factory, num_envs: int, open_envs: Callable[[], Envs]) -> Envs:
    if factory.config.single_instance:
        return cast(Envs, OpenedOnDemand(factory.config, num_envs, open_envs))
    return open_envs()


def _kind(factory: Factory, parallel: str) -> type[RunnerVecEnv[Any]]:
    return InterpreterVecEnv if factory.config.python else _BY_PARALLEL[parallel]
