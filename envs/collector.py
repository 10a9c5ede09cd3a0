"""Collects training experience from a `VecEnv`. It can be saved between any two steps."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from rollyard.core.communicator import ALONE, Communicator
from rollyard.core.protocols import Array, Arrays, BatchPolicy, Outcome, Pause, Segment, State
from rollyard.core.seeds import Purpose, episode_seed, generator
from rollyard.envs.episode_restore import blank_trace, extended, restore_episodes
from rollyard.envs.portable import file_accesses
from rollyard.envs.vec_env import BaseVecEnv, CrashError, Steps, VecEnv

Envs = TypeVar("Envs", bound=BaseVecEnv)
PER_ENV_KEYS = ("started", "tasks", "tapes", "lanes")
"""The lists in a collector's state that have an entry for each environment."""


class BaseCollector(abc.ABC, Generic[Envs]):
    """Gathers steps into segments. A subclass steps the environments, and restores them.

    In its state, `lanes` holds each environment's own state, and `tapes` each `EpisodeTrace`.
    """

    goal: tuple[float, float] = (math.inf, math.inf)
    """The step, and the count of episodes, at which training would pause."""

    def __init__(
        self, envs: Envs, seed: int, step: int, communicator: Communicator = ALONE
    ) -> None:
        count = envs.num_envs
        self.communicator = communicator
        self.count = count * communicator.size
        self.step = step
        self.frames_per_step = self.count * envs.config.action_repeat
        self.episodes = 0
        self.dropped = 0
        """The episodes that were lost to a simulator's crash. They have no outcome."""
        self.observation = envs.spaces.zeros(count)
        """What every environment saw last, `[env, ...]`."""
        self._envs = envs
        self._seed = seed

        self._outcomes: list[Outcome] = []
        self._started = [0] * count  # episodes, by environment
        self._due = list(range(count))  # the environments that need a new episode
        self._memory: Arrays | None = None  # the policy's
        self._traces = [blank_trace() for _ in range(count)]  # as of the last whole segment
        self._tasks: list[int | None] = [None] * count

        self._segments = 0
        self._rng = self._segment_rng()
        self._rows: list[dict[str, Any]] = []  # the segment so far

    def collect(self, policy: BatchPolicy, length: int, pause: Pause) -> Segment | None:
        while len(self._rows) < length:
            if pause():
                return None
            self._rows.append(self._step(policy))
        segment: Segment = _stacked(self._rows)
        self._end_segment(segment, policy)
        self._rows = []
        self._segments += 1
        self._rng = self._segment_rng()
        return segment

    @abc.abstractmethod
    def assign(self, tasks: Sequence[int | None]) -> None: ...

    def take_outcomes(self) -> list[Outcome]:
        """The episodes that have ended since the last call."""
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    @property
    def envs(self) -> Envs:
        return self._envs

    def state(self) -> State:
        states = self._env_states()
        states[0]["accesses"] = self._envs.accesses()
        states[0]["restarts"] = self._envs.restarts
        return {
            "step": self.step,
            "episodes": self.episodes,
            "dropped": self.dropped,
            "observation": self.observation,
            "outcomes": self._outcomes,
            "started": self._started,
            "due": self._due,
            "tasks": self._tasks,
            "memory": self._memory,
            "tapes": self._traces,
            "segments": self._segments,
            "rng": self._rng.bit_generator.state,
            "rows": _stacked(self._rows) if self._rows else None,
            "lanes": states,
        }

    def load(self, state: State, on_step: Callable[[], object]) -> set[str]:
        """Goes on from a saved state. Returns why episodes had to start anew, if any had to."""
        self.step, self.episodes = state["step"], state["episodes"]
        self.dropped = state.get("dropped", 0)
        self.observation, self._outcomes = state["observation"], state["outcomes"]
        self._started, self._memory = state["started"], state["memory"]
        self._traces, self._segments = state["tapes"], state["segments"]
        self._rng = self._segment_rng()
        if isinstance(state["rng"], dict):  # a list is that of another number of ranks
            self._rng.bit_generator.state = state["rng"]
        self.assign(state.get("tasks", self._tasks))
        rows = state["rows"]
        self._rows = [cut(rows, time) for time in range(len(rows["reward"]))] if rows else []
        return self._restore(state, on_step)

    @abc.abstractmethod
    def _step(self, policy: BatchPolicy) -> dict[str, Any]:
        """The next row of a `Segment`."""

    @abc.abstractmethod
    def _end_segment(self, segment: Segment, policy: BatchPolicy) -> None: ...

    @abc.abstractmethod
    def _env_states(self) -> list[State]: ...

    @abc.abstractmethod
    def _restore(self, state: State, on_step: Callable[[], object]) -> set[str]: ...

    def _segment_rng(self) -> np.random.Generator:
        return generator(self._seed, "act", self._segments, *self.communicator.stream)


class Collector(BaseCollector[VecEnv]):
    """Steps the environments with a policy, and starts a new episode wherever one has ended."""

    def assign(self, tasks: Sequence[int | None]) -> None:
        changed = [i for i, task in enumerate(tasks) if task != self._tasks[i]]
        self._envs.set_tasks([tasks[i] for i in changed], changed)
        self._tasks, self._due = list(tasks), sorted({*self._due, *changed})

    def _end_segment(self, segment: Segment, policy: BatchPolicy) -> None:
        self._traces = extended(self._traces, segment, self._envs.config.replay_limit)

    def _env_states(self) -> list[State]:
        return self._envs.state()

    def _restore(self, state: State, on_step: Callable[[], object]) -> set[str]:
        rows, limit = state["rows"], self._envs.config.replay_limit
        traces = extended(self._traces, rows, limit) if rows else self._traces
        reasons = restore_episodes(
            self._envs, state["lanes"], traces, self.observation, state["due"], on_step
        )
        self._due = sorted({*state["due"], *reasons})
        if self._envs.config.lives:
            self._take_lost_lives()  # those of the replay
        return set(reasons.values())

    def _step(self, policy: BatchPolicy) -> dict[str, Any]:
        envs = self._envs
        first = np.zeros(envs.num_envs, bool)
        if self._memory is None:
            self._memory = policy.initial_state(envs.num_envs)
        if due := self._due:
            first.put(due, True)
            self.observation = _with_rows(self.observation, due, self._start_episodes(due))
            self._memory = _with_rows(self._memory, due, policy.initial_state(len(due)))
            self._due = []

        memory = self._memory
        action, self._memory = policy.act(self.observation, memory, self._rng, False)
        try:
            steps = envs.step(envs.spaces.actions.to_env(action))
        except CrashError as crash:
            steps, action = self._step_after_a_crash(crash.lost, policy, memory, action, first)
        observation = self.observation
        self.step += sum(steps.frames.tolist())
        self.observation, self._due = steps.observation, steps.ended
        if steps.ended:
            try:
                self._outcomes += envs.outcomes(steps.ended)
                self.episodes += len(steps.ended)
            except CrashError:
                self.dropped += len(steps.ended)
        row = {
            "observation": observation,
            "next_observation": self.observation,
            "action": action,
            "reward": steps.reward,
            "first": first,
            "terminated": steps.terminated,
        }
        if envs.config.lives:
            row["terminated"] = steps.terminated | self._take_lost_lives()
        if noted := getattr(policy, "noted", ()):
            row["notes"] = {key: self._memory[key] for key in noted}
        return row

    def _take_lost_lives(self) -> Array:
        try:
            return np.array(self._envs.take_lost_lives())
        except CrashError:  # the next step drops the episodes, and the run is no longer exact
            return np.zeros(self._envs.num_envs, bool)

    def _step_after_a_crash(
        self, lost: list[int], policy: BatchPolicy, memory: Arrays, action: Array, first: Array
    ) -> tuple[Steps, Array]:
        """The lost environments take the first step of new episodes instead, as `first` then says.

        The rows before stay as they are, so a dropped episode looks cut off, and never terminated.
        """
        envs, action = self._envs, action.copy()
        while True:
            self.dropped += len(lost)
            first.put(lost, True)
            self.observation = _with_rows(self.observation, lost, self._start_episodes(lost))
            memory = _with_rows(memory, lost, policy.initial_state(len(lost)))
            chosen, remembered = policy.act(self.observation, memory, self._rng, False)
            action[lost] = chosen[lost]
            self._memory = _with_rows(self._memory or {}, lost, cut(remembered, lost))
            try:
                return envs.step(envs.spaces.actions.to_env(action)), action
            except CrashError as crash:
                lost = crash.lost

    def _start_episodes(self, due: list[int]) -> Arrays:
        own = self.communicator.share(self.count)
        while True:
            seeds = [episode_seed(self._seed, Purpose.TRAIN, own[i], self._started[i]) for i in due]
            for i in due:
                self._started[i] += 1
            try:
                return self._envs.reset(seeds, due)
            except CrashError:  # which the seed may have caused, so the next one is tried
                continue


def _with_rows(arrays: Arrays, indices: list[int], rows: Arrays) -> Arrays:
    changed = {name: array.copy() for name, array in arrays.items()}
    for name, array in changed.items():
        array[indices] = rows[name]
    return changed


def take_accesses(state: State) -> file_accesses.Accesses:
    """Removes the file accesses from a state. A path may hold a secret, so none is stored."""
    return file_accesses.merged(
        env.pop("accesses") for env in state.get("lanes", ()) if "accesses" in env
    )


def share_of(state: State, communicator: Communicator) -> State:
    """One rank's or actor's part of the state of a collector with all the environments."""
    own = communicator.share(len(state["started"]))
    rows = slice(own.start, own.stop)
    rngs = state["rng"] if isinstance(state["rng"], list) else [state["rng"]]
    return {
        **state,
        **{key: state[key][rows] for key in PER_ENV_KEYS if key in state},
        "outcomes": [] if communicator.rank else state["outcomes"],
        "due": [own.index(i) for i in state["due"] if i in own],
        "observation": cut(state["observation"], rows),
        "memory": cut(state["memory"], rows),
        "rows": cut(state["rows"], (slice(None), rows)),
        "rng": rngs[communicator.rank] if len(rngs) == communicator.size else None,
    }


def joined(parts: Sequence[Any], axis: int) -> Any:
    """Concatenates arrays, or nested dicts of arrays."""
    if isinstance(parts[0], dict):
        return {key: joined([part[key] for part in parts], axis) for key in parts[0]}
    return None if parts[0] is None else np.concatenate(parts, axis)


def cut(whole: Any, index: Any) -> Any:
    """Indexes an array, or each of a nested dict of arrays."""
    if isinstance(whole, dict):
        return {key: cut(value, index) for key, value in whole.items()}
    return None if whole is None else whole[index]


def _stacked(rows: Sequence[Any]) -> Any:
    if isinstance(rows[0], dict):
        return {key: _stacked([row[key] for row in rows]) for key in rows[0]}
    return np.array(rows)
