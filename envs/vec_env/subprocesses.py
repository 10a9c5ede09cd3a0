"""The kinds of `VecEnv` whose environments run in subprocesses, which restart after a crash."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from rollyard.core.errors import EnvError, InputError, NonFiniteError
from rollyard.core.libraries import usable_cores
from rollyard.core.protocols import Array, State
from rollyard.envs.factory import Factory
from rollyard.envs.portable.runner import EnvRunner, EnvSpaces, Step
from rollyard.envs.portable.runner_group import RunnerGroup
from rollyard.envs.portable.serialization import rebuild
from rollyard.envs.vec_env.crashes import CrashError, Restarts
from rollyard.envs.vec_env.interface import Indices
from rollyard.envs.vec_env.kinds import RunnerVecEnv
from rollyard.envs.vec_env.process_sharing import can_share_a_process
from rollyard.envs.vec_env.workers import InterpreterWorker, ProcessWorker, Worker

T = TypeVar("T")
Row: TypeAlias = tuple[int, Sequence[Any]]
"""An environment's index, and the arguments of a call to it."""


class SubprocessVecEnv(RunnerVecEnv[Worker]):
    """Any call raises CrashError if a subprocess ends in it, unless that was still building."""

    _is_in_this_process = False

    def __init__(
        self,
        factory: Factory,
        num_envs: int,
        on_open: Callable[[], None] = lambda: None,
        render: bool = False,
    ) -> None:
        self._restarts = Restarts(0 if render else factory.config.max_restarts)
        self._lost: set[int] = set()
        self._untaken: dict[int, Step] = {}  # of a step in which another subprocess crashed
        self._tasks: dict[int, int | None] = {}
        super().__init__(factory, num_envs, on_open, render)

    @abc.abstractmethod
    def _new_worker(self) -> Worker: ...

    @abc.abstractmethod
    def _answers(self, method: Callable[..., Any], rows: Sequence[Row]) -> dict[int, Any]:
        """By index, the result of the call or its error."""

    @property
    def restarts(self) -> int:
        return self._restarts.count

    def set_tasks(self, tasks: Sequence[int | None], indices: Indices = None) -> None:
        self._tasks.update(zip(self._indices(indices), tasks, strict=True))
        super().set_tasks(tasks, indices)

    def state(self, indices: Indices = None) -> list[State]:
        """A lost environment has a state from which no episode can be restored."""
        chosen = self._indices(indices)
        while True:
            live = [index for index in chosen if index not in self._lost]
            with contextlib.suppress(CrashError):
                states = dict(zip(live, super().state(live), strict=True))
                return [states.get(index, {"env": None, "seed": 0}) for index in chosen]

    def _call(self, method: Callable[..., T], indices: Indices, *columns: Iterable[Any]) -> list[T]:
        chosen = self._indices(indices)
        rows = [(index, arguments) for index, *arguments in zip(chosen, *columns, strict=True)]
        if method in (EnvRunner.reset, EnvRunner.restore):
            self._lost -= set(chosen)
            self._untaken = {i: step for i, step in self._untaken.items() if i not in chosen}
        elif method is EnvRunner.outcome:
            self._require_episodes(chosen)
        answers = self._answers(method, rows)
        if crash := self._restart_crashed(answers):
            raise CrashError(str(crash), [index for index in chosen if index in self._lost])
        return _results(answers, chosen)

    def _step(self, actions: Array, indices: Indices) -> list[Step]:
        chosen = self._indices(indices)
        self._require_episodes(chosen)
        rows = [(i, [actions[row]]) for row, i in enumerate(chosen) if i not in self._untaken]
        answers = self._answers(EnvRunner.step, rows)
        self._untaken |= answers
        if crash := self._restart_crashed(answers):
            raise CrashError(str(crash), [index for index in chosen if index in self._lost])
        return _results({index: self._untaken.pop(index) for index in chosen}, chosen)

    def _require_episodes(self, chosen: Sequence[int]) -> None:
        if self._lost and (lost := [index for index in chosen if index in self._lost]):
            raise CrashError(f"The subprocess of {self.config.id} ended in mid-episode.", lost)

    def _restart_crashed(self, answers: dict[int, Any]) -> CrashError | None:
        """Returns the first crash among the answers, if there is one."""
        crashes = {self._runners[i]: a for i, a in answers.items() if isinstance(a, CrashError)}
        for worker, crash in crashes.items():
            if not worker.has_answered:
                raise EnvError(str(crash))
            self._restarts.add(crash)
            worker.close()
            lost, new = (
                [i for i, own in enumerate(self._runners) if own is worker],
                self._new_worker(),
            )
            self._lost.update(lost)
            for index in lost:
                self._runners[index] = new
                self._untaken.pop(index, None)
            self._call(EnvRunner.set_task, lost, map(self._tasks.get, lost))  # which builds them
            self._call(EnvRunner.repeat_calls, lost, [self._calls] * len(lost), [[]] * len(lost))
        return next(iter(crashes.values()), None)

    def _indices(self, indices: Indices) -> Sequence[int]:
        return range(self.num_envs) if indices is None else indices


class ProcessVecEnv(SubprocessVecEnv):
    """Deals the environments out to subprocesses of this Python, one for each core if it can."""

    def _add_runner(self) -> None:
        index = len(self._runners)
        worker = self._new_worker() if index < self._processes else self._runners[-self._processes]
        self._runners.append(worker)
        if self._settings.render:
            worker.submit(RunnerGroup.call, EnvRunner.can_render.__name__, [(index, [])])

    @functools.cached_property
    def _processes(self) -> int:
        if self.config.processes:
            return self.config.processes
        cores = usable_cores()
        may_be_hardware = self.config.restore == "reset"
        if self.num_envs <= cores or may_be_hardware:
            return self.num_envs
        return cores if can_share_a_process(self._factory) else self.num_envs

    def _new_worker(self) -> Worker:
        assert self._factory.builder
        return ProcessWorker(RunnerGroup, self._factory.builder, self._settings)

    def _answers(self, method: Callable[..., Any], rows: Sequence[Row]) -> dict[int, Any]:
        shares: dict[Worker, list[Row]] = {}
        for row in rows:
            shares.setdefault(self._runners[row[0]], []).append(row)
        for worker, share in shares.items():
            worker.submit(RunnerGroup.call, method.__name__, share)
        answers = {}
        for worker, share in shares.items():
            found = _answer(worker.result)
            for place, (index, _) in enumerate(share):
                answers[index] = found if isinstance(found, Exception) else found[place]
        return answers


class InterpreterVecEnv(SubprocessVecEnv):
    """Steps each environment in a subprocess of `env.python`.

    With `env.parallel: none`, only one of them is built or stepped at a time.
    """

    def outdated_files(self) -> list[str]:
        return []  # the processes are new

    def _add_runner(self) -> None:
        self._runners.append(worker := self._new_worker())
        if self._settings.render:
            worker.submit(EnvRunner.can_render)
        elif self.config.parallel == "none":
            self._call(EnvRunner.position, [len(self._runners) - 1])  # which builds it

    def _new_worker(self) -> Worker:
        return InterpreterWorker(self.config, self._settings)

    def _answers(self, method: Callable[..., Any], rows: Sequence[Row]) -> dict[int, Any]:
        answers = {}
        for index, arguments in rows:
            self._runners[index].submit(method, *arguments)
            if self.config.parallel == "none":
                answers[index] = _answer(self._runners[index].result)
        return answers or {index: _answer(self._runners[index].result) for index, _ in rows}

    def _env_spaces(self, indices: Indices) -> list[EnvSpaces]:
        described = self._call(EnvRunner.described_spaces, indices)
        return [
            found._replace(observation=rebuild(found.observation), action=rebuild(found.action))
            for found in map(EnvSpaces._make, described)
        ]


def _answer(call: Callable[[], Any]) -> Any:
    """The result, or the environment's error. A stall or a signal is raised at once."""
    try:
        return call()
    except (EnvError, InputError, NonFiniteError) as error:
        return error


def _results(answers: dict[int, Any], indices: Sequence[int]) -> list[Any]:
    results = [answers[index] for index in indices]
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results
