"""The kind of `VecEnv` for a batched simulator, whose environments can only step together."""

import functools
import math
import operator
import os
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rollyard.core.errors import EnvError, NonFiniteError
from rollyard.core.protocols import Array, Arrays, Outcome, State
from rollyard.envs.batched.builder import BatchedBuilder
from rollyard.envs.batched.runner import BatchRunner
from rollyard.envs.factory import Factory
from rollyard.envs.portable import env_subprocesses
from rollyard.envs.portable.file_accesses import Accesses
from rollyard.envs.portable.runner import Call, DueCalls
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env.crashes import CrashError, Restarts, advise_if_exited
from rollyard.envs.vec_env.interface import BaseVecEnv
from rollyard.envs.vec_env.workers import ProcessWorker

T = TypeVar("T")
_MOST_REPLAY_BYTES = 64 * 2**20  # every checkpoint holds the actions
_NO_STATE = "the batched simulator has no get_state and set_state"


class BatchSteps(NamedTuple):
    """One step of a whole batch. Every array is `[env, ...]`."""

    observation: Arrays
    """Where an episode has ended, this is its true last observation."""
    reward: Array
    terminated: Array
    truncated: Array
    is_reset: Array
    """Where the step was spent on a reset. It is no transition, and `observation` is a first."""
    following: Arrays | None
    """`observation` with the next episodes' first, if episodes have ended and those have begun."""
    outcomes: list[Outcome]
    """Of the episodes that have ended. Their seed is the batch's."""


class BatchedVecEnv(BaseVecEnv):
    """Is seeded once as a whole, and from then on starts its episodes by itself.

    A simulator that cannot save its state is restored by a replay of all its steps. With
    `env.parallel: process` the whole batch is in one subprocess, and needs a reset after a crash.
    """

    def __init__(self, factory: Factory, num_envs: int, render: bool = False) -> None:
        self.config, self.num_envs = factory.config, num_envs
        self._factory, self._pid, self._renders = factory, os.getpid(), render
        self._restarts = Restarts(factory.config.max_restarts)
        self._runner = self._new_runner()
        self._seed: int | None = None
        self._actions: list[Array] | None = None  # since the reset, while a replay can use them
        self._checksum = 0
        self._calls: list[Call] = []
        self._call_steps: list[int] = []  # where, among `_actions`, the last calls were made
        self._due_calls = DueCalls()

    @functools.cached_property
    def spaces(self) -> Spaces:
        return Spaces.of(self._call(BatchRunner.spaces), self.config, self._factory.version)

    @property
    def restarts(self) -> int:
        return self._restarts.count

    def require_spaces(self, expected: Spaces, whose: str) -> None:
        self.spaces.require_same(expected, whose)

    def reset(self, seed: int) -> Arrays:
        """Starts an episode in every environment, and returns the first observations."""
        is_replayed = self.config.restore != "reset" and not self._call(BatchRunner.can_save_state)
        self._seed, self._actions, self._checksum = seed, [] if is_replayed else None, 0
        self._call_steps = []
        observation = self._read(self._call(BatchRunner.reset, seed), None)
        self._add_to_checksum(*observation.values())
        return observation

    def step(self, actions: Array) -> BatchSteps:
        """Takes actions `[env, ...]` of the environment's own space."""
        step = self._call(BatchRunner.step, actions)
        observation = self._read(step.observation, step.terminated | step.truncated)
        following = None if step.following is None else self._read(step.following, None)
        if self._actions is not None:
            self._record(actions)
            seen = (*observation.values(), *(following or {}).values())
            self._add_to_checksum(*seen, step.reward, step.terminated, step.truncated)
        return BatchSteps(*step._replace(observation=observation, following=following))

    def call(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        results = self._call(BatchRunner.call, method, arguments)
        self._calls.append((method, arguments))
        self._call_steps += [] if self._actions is None else [len(self._actions)]
        return results

    def repeat_calls(self, calls: Sequence[Call], states: Sequence[State]) -> None:
        """Makes earlier calls in a new simulator. Those since its reset wait for `restore`."""
        steps = states[0].get("batch", {}).get("call_steps", [])
        self._calls, self._due_calls = [], DueCalls(calls, steps)
        self.make_due_calls(-1)

    def make_due_calls(self, step: float = math.inf) -> None:
        for call in self._due_calls.take(step):
            self.call(*call)

    def renew(self, num_envs: int) -> None:
        """Builds the simulator again, with this many environments. It then needs a reset."""
        self.num_envs, self._seed, self._actions = num_envs, None, None
        self._call(BatchRunner.renew, num_envs)

    def take_outcomes(self, rows: Array) -> list[Outcome]:
        """The outcomes so far of episodes that have not ended, and will not be played on."""
        return self._call(BatchRunner.take_outcomes, rows)

    def render(self, row: int) -> tuple[Array | None, float]:
        """One environment's picture, if it draws one, and the pictures in a second."""
        return self._call(BatchRunner.render, row)

    def state(self) -> State:
        """Holds the simulator's own state, or else the actions to replay, or neither."""
        actions = np.array(self._actions) if self._actions is not None else None
        return {
            "seed": self._seed,
            "count": self.num_envs,
            "runner": None if self._seed is None else self._call(BatchRunner.state),
            "actions": actions,
            "call_steps": list(self._call_steps),
            "checksum": self._checksum,
            "draws_unseeded": self._call(BatchRunner.draws_unseeded),
        }

    def restore(self, state: State, on_step: Callable[[], object]) -> str | None:
        """Brings every episode back. Returns why that failed, if it did."""
        if self.config.restore == "reset":
            return "env.restore is reset"
        if state["count"] != self.num_envs:
            return "the batched simulator was saved with another number of environments"
        if state["runner"] and self._call(BatchRunner.can_save_state):
            self._call(BatchRunner.restore, state["seed"], state["runner"])
            self._seed, self._actions = state["seed"], None
            return None
        if state["runner"]:
            return "the batched simulator was saved by get_state, which is no longer used"
        if state["actions"] is None:
            return f"{_NO_STATE}, and has taken too many steps to replay (env.replay_limit)"
        if not self._replay(state, on_step):
            return "the batched simulator did not repeat its steps from its seed and actions"
        return None

    def accesses(self) -> Accesses:
        return self._call(BatchRunner.accesses)

    def close(self) -> None:
        self._runner.close()

    def _new_runner(self) -> BatchRunner | ProcessWorker:
        builder, settings = self._factory.builder, self._factory.runner_settings(self._renders)
        assert isinstance(builder, BatchedBuilder)
        if self.config.parallel == "process" or self._renders:
            return ProcessWorker(BatchRunner, builder, settings, self.num_envs)
        return BatchRunner(builder, settings, self.num_envs)

    def _call(self, method: Callable[..., T], *arguments: Any) -> T:
        if isinstance(worker := self._runner, ProcessWorker):
            try:
                return worker.call(method, *arguments)
            except CrashError as crash:
                if not worker.has_answered:
                    raise EnvError(str(crash)) from None
                self._restarts.add(crash)
                worker.close()
                self._runner, self._seed, self._actions = self._new_runner(), None, None
                for call in self._calls:
                    self._call(BatchRunner.call, *call)
                raise CrashError(str(crash), list(range(self.num_envs))) from None
        try:
            return method(self._runner, *arguments)
        except BaseException as error:
            env_subprocesses.exit_if_forked(self._pid, error)
            advise_if_exited(error)
            raise

    def _replay(self, state: State, on_step: Callable[[], object]) -> bool:
        dtype = np.float64 if self.spaces.action_rows else self.spaces.action.dtype
        try:
            self.reset(state["seed"])
            for step, actions in enumerate(state["actions"]):
                on_step()
                self.make_due_calls(step)
                self.step(actions.astype(dtype))
        except (EnvError, NonFiniteError):  # in a batch that went astray, actions may be illegal
            return False
        return self._actions is not None and self._checksum == state["checksum"]

    def _record(self, actions: Array) -> None:
        assert self._actions is not None
        is_small = actions.dtype.kind in "iu" and 0 <= actions.min() <= actions.max() < 256
        self._actions.append(actions.astype(np.uint8 if is_small else actions.dtype))
        steps, size = len(self._actions), self._actions[-1].nbytes
        if steps > self.config.replay_limit or steps * size > _MOST_REPLAY_BYTES:
            self._actions = None

    def _add_to_checksum(self, *arrays: Array) -> None:
        for array in arrays:
            self._checksum = zlib.crc32(np.ascontiguousarray(array).data, self._checksum)

    def _read(self, observation: Any, ended: Array | None) -> Arrays:
        spaces = self.spaces
        try:
            batch = {
                leaf.name: leaf.checked(functools.reduce(operator.getitem, leaf.path, observation))
                for leaf in spaces.leaves
            }
            if spaces.mask:
                spaces.mask.require_an_action(
                    batch, [] if ended is None else np.flatnonzero(ended).tolist()
                )
        except (EnvError, NonFiniteError) as error:
            raise type(error)(f"In {self._call(BatchRunner.position)}: {error}.") from None
        return batch
