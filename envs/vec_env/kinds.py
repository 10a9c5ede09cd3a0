"""A `VecEnv` of separate `EnvRunner`s, and its kinds that run in this process."""

import abc
import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from rollyard.core.errors import EnvError, NonFiniteError
from rollyard.core.protocols import Array, Arrays, GoalOutcomes, Outcome, State
from rollyard.envs.factory import Factory
from rollyard.envs.observations import concatenate
from rollyard.envs.portable import env_subprocesses, file_accesses
from rollyard.envs.portable.runner import Call, EnvRunner, EnvSpaces, EpisodePosition, Step
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env.crashes import advise_if_exited
from rollyard.envs.vec_env.interface import Indices, Steps, VecEnv
from rollyard.envs.vec_env.workers import ThreadWorker, Worker

logger = logging.getLogger(__name__)
T = TypeVar("T")
Runner = TypeVar("Runner", EnvRunner, Worker)


class RunnerVecEnv(VecEnv, abc.ABC, Generic[Runner]):
    """Implements `VecEnv` by calling each runner. A subclass says where the runners are."""

    _is_in_this_process = True

    def __init__(
        self,
        factory: Factory,
        num_envs: int,
        on_open: Callable[[], None] = lambda: None,
        render: bool = False,
    ) -> None:
        self.config, self.num_envs = factory.config, num_envs
        self._factory, self._settings = factory, factory.runner_settings(render)
        self._pid = os.getpid()
        self._runners: list[Runner] = []
        self._calls: list[Call] = []
        try:
            for _ in range(num_envs):
                self._add_runner()
                on_open()
        except BaseException as error:
            env_subprocesses.exit_if_forked(self._pid, error)
            self.close()
            raise

    @abc.abstractmethod
    def _add_runner(self) -> None: ...

    @abc.abstractmethod
    def _call(self, method: Callable[..., T], indices: Indices, *columns: Iterable[Any]) -> list[T]:
        """Calls a method of `EnvRunner` in those environments, each with its row of arguments."""

    @functools.cached_property
    def spaces(self) -> Spaces:
        return self._checked(self._env_spaces([0])[0])

    @property
    def restarts(self) -> int:
        return 0

    def require_spaces(self, expected: Spaces, whose: str) -> None:
        for found in self._env_spaces(None):
            self._checked(found).require_same(expected, whose)

    def time_limit(self) -> int | None:
        return self._call(EnvRunner.time_limit, [0])[0]

    def reset(self, seeds: Sequence[int], indices: Indices = None) -> Arrays:
        return self._read(self._call(EnvRunner.reset, indices, seeds), indices, [])

    def step(self, actions: Array, indices: Indices = None) -> Steps:
        steps = self._step(actions, indices)
        observations, reward, terminated, truncated, frames = zip(*steps, strict=True)
        if True in terminated or True in truncated:
            ended = [row for row in range(len(steps)) if terminated[row] or truncated[row]]
            columns = np.array(terminated), np.array(truncated), np.array(frames)
        else:
            ended, columns = [], _columns_without_an_end(len(steps), frames[0])
        return Steps(self._read(observations, indices, ended), np.array(reward), *columns, ended)

    def step_one(self, action: Array, index: int) -> tuple[Arrays, float, bool, bool, int]:
        [(seen, reward, terminated, truncated, frames)] = self._step(action, indices := (index,))
        observation = self._read((seen,), indices, [0] if terminated or truncated else [])
        return observation, reward, terminated, truncated, frames

    def outcomes(self, indices: Indices = None) -> list[Outcome]:
        return self._call(EnvRunner.outcome, indices)

    def take_lost_lives(self) -> list[bool]:
        return self._call(EnvRunner.take_lost_life, None)

    def goal_outcomes(self, achieved: Array, desired: Array) -> GoalOutcomes:
        return GoalOutcomes(*self._call(EnvRunner.goal_outcomes, [0], [achieved], [desired])[0])

    def call(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        count = self.num_envs
        results = self._call(EnvRunner.call, None, [method] * count, [arguments] * count)
        self._calls.append((method, arguments))
        return results

    def repeat_calls(self, calls: Sequence[Call], states: Sequence[State]) -> None:
        self._calls, frames = list(calls), [state.get("call_frames", []) for state in states]
        self._call(EnvRunner.repeat_calls, None, [calls] * self.num_envs, frames)

    def make_due_calls(self) -> None:
        self._call(EnvRunner.make_due_calls, None)

    def set_tasks(self, tasks: Sequence[int | None], indices: Indices = None) -> None:
        self._call(EnvRunner.set_task, indices, tasks)

    def renew(self, indices: Indices = None) -> None:
        for attribute in filter(None, self._call(EnvRunner.renew, indices)):
            _warn_once_of_rebuilding(self.config.id, attribute)

    def state(self, indices: Indices = None) -> list[State]:
        return self._call(EnvRunner.state, indices)

    def restore(self, states: Sequence[State], indices: Indices = None) -> list[bool]:
        return self._call(EnvRunner.restore, indices, states)

    def changed_attributes(self, indices: Indices = None) -> list[dict[str, int]]:
        return self._call(EnvRunner.changed_attributes, indices)

    def accesses(self) -> file_accesses.Accesses:
        indices = [0] if self._is_in_this_process else None  # one process has one log
        return file_accesses.merged(self._call(EnvRunner.accesses, indices))

    def outdated_files(self) -> list[str]:
        return self._call(EnvRunner.outdated_files, [0])[0]

    def can_render(self) -> bool:
        return self._call(EnvRunner.can_render, [0])[0]

    def render(self) -> tuple[Array | None, float]:
        return self._call(EnvRunner.render, [0])[0]

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for runner in dict.fromkeys(self._runners):  # a worker may hold several environments
                stack.callback(runner.close)
            self._runners = []

    def _step(self, actions: Array, indices: Indices) -> list[Step]:
        return self._call(EnvRunner.step, indices, actions)

    def _chosen(self, indices: Indices) -> list[Runner]:
        return self._runners if indices is None else [self._runners[i] for i in indices]

    def _env_spaces(self, indices: Indices) -> list[EnvSpaces]:
        return self._call(EnvRunner.spaces, indices)

    def _checked(self, found: EnvSpaces) -> Spaces:
        return Spaces.of(found, self.config, self._factory.version)

    def _read(self, observations: Sequence[Any], indices: Indices, ended: list[int]) -> Arrays:
        spaces = self.spaces
        try:
            return spaces.read(observations, ended)
        except (EnvError, NonFiniteError):
            pass  # read them one by one, to name the episode
        batches = []
        for row, index in enumerate(indices or range(self.num_envs)):
            try:
                batches.append(spaces.read([observations[row]], [0] if row in ended else []))
            except (EnvError, NonFiniteError) as error:
                position = EpisodePosition(*self._call(EnvRunner.position, [index])[0])
                raise type(error)(f"In {position}: {error}.") from None
        return concatenate(batches)


class SerialVecEnv(RunnerVecEnv[EnvRunner]):
    """Steps the environments one after another, in the calling thread."""

    def _add_runner(self) -> None:
        assert self._factory.builder
        self._runners.append(EnvRunner(self._factory.builder, self._settings))

    def _call(self, method: Callable[..., T], indices: Indices, *columns: Iterable[Any]) -> list[T]:
        try:
            return [method(*row) for row in zip(self._chosen(indices), *columns, strict=True)]
        except BaseException as error:
            env_subprocesses.exit_if_forked(self._pid, error)
            advise_if_exited(error)
            raise

    def _step(self, actions: Array, indices: Indices) -> list[Step]:
        """Does what `_call` would. Its generality costs a tenth of a step of CartPole."""
        runners = self._chosen(indices)
        try:
            return [runner.step(actions[row]) for row, runner in enumerate(runners)]
        except BaseException as error:
            env_subprocesses.exit_if_forked(self._pid, error)
            advise_if_exited(error)
            raise


class ThreadVecEnv(RunnerVecEnv[Worker]):
    """Steps each environment in a thread of its own, all at the same time."""

    def _add_runner(self) -> None:
        assert self._factory.builder
        self._runners.append(ThreadWorker(self._factory.builder, self._settings))

    def _call(self, method: Callable[..., T], indices: Indices, *columns: Iterable[Any]) -> list[T]:
        workers = self._chosen(indices)
        for worker, *arguments in zip(workers, *columns, strict=True):
            worker.submit(method, *arguments)
        try:
            return [worker.result() for worker in workers]
        except EnvError as error:
            advise_if_exited(error)
            raise


@functools.cache
def _columns_without_an_end(rows: int, frames: int) -> tuple[Array, Array, Array]:
    """Returns `terminated`, `truncated` and `frames`, read-only because most steps share them."""
    flags, counts = np.zeros(rows, bool), np.full(rows, frames)
    flags.flags.writeable = counts.flags.writeable = False
    return flags, flags, counts


@functools.cache
def _warn_once_of_rebuilding(env_id: str, attribute: str) -> None:
    logger.warning(
        "%s is slow to build, and is built again for each scored episode because %s outlives an "
        "episode. Set it in reset to spare that.",
        *(env_id, attribute),
    )
