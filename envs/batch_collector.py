"""Collects training experience from a batched simulator, with no loop over its environments."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollyard.core.communicator import ALONE, Communicator
from rollyard.core.errors import InputError
from rollyard.core.protocols import Array, Arrays, BatchPolicy, Segment, State
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.envs.collector import BaseCollector
from rollyard.envs.vec_env import BatchedVecEnv, CrashError

_LONGEST_QUEUE = 64


class BatchCollector(BaseCollector[BatchedVecEnv]):
    """A segment has equally many transitions of each environment, and no reset step.

    A simulator that spends steps on resets has some environments ahead of others. Their
    transitions wait for a later row, also in the next segment unless the policy `is_on_policy`.
    The run's `step` counts the transitions that reach a segment.
    """

    def __init__(
        self, envs: BatchedVecEnv, seed: int, step: int, communicator: Communicator = ALONE
    ) -> None:
        super().__init__(envs, seed, step, communicator)
        self._first = np.ones(envs.num_envs, bool)  # where the next transition begins an episode
        self._queues = _TransitionQueues(envs.num_envs)

    def assign(self, tasks: Sequence[int | None]) -> None:
        if any(task is not None for task in tasks):
            raise InputError("env.id: a batched simulator has no tasks. Name a single environment.")

    def _step(self, policy: BatchPolicy) -> dict[str, Any]:
        while not self._queues.has_row():
            try:
                row, is_transition = self._step_simulator(policy)
            except CrashError as crash:
                self.dropped += 0 if self._due else len(crash.lost)
                self._due = crash.lost
                continue
            if self._queues.is_empty() and is_transition.all():
                break
            self._queues.push(row, is_transition)
        else:
            row = self._queues.pop()
        self.step += self._envs.num_envs
        return row

    def _end_segment(self, segment: Segment, policy: BatchPolicy) -> None:
        if getattr(policy, "is_on_policy", False):
            self._queues.clear()

    def _step_simulator(self, policy: BatchPolicy) -> tuple[dict[str, Any], Array]:
        """Returns a row of a segment, and which of its entries are transitions."""
        envs = self._envs
        if self._due:
            self._start_batch()
        first, observation = self._first, self.observation
        if self._memory is None or (self._memory and first.any()):
            blank = policy.initial_state(envs.num_envs)
            self._memory = _where(first, blank, self._memory or blank)
        action, self._memory = policy.act(observation, self._memory, self._rng, False)
        notes = {key: self._memory[key] for key in getattr(policy, "noted", ())}
        steps = envs.step(envs.spaces.actions.to_env(action))

        ended = steps.terminated | steps.truncated
        self._first = ended | steps.is_reset
        self.observation = steps.following or steps.observation
        if envs.spaces.mask and not steps.following:  # a last observation may allow no action
            self.observation = _where(ended, observation, self.observation)
        self._outcomes += steps.outcomes
        self.episodes += len(steps.outcomes)
        row = {
            "observation": observation,
            "next_observation": steps.observation,
            "action": action,
            "reward": steps.reward,
            "first": first,
            "terminated": steps.terminated,
            **({"notes": notes} if notes else {}),
        }
        return row, ~steps.is_reset

    def _start_batch(self) -> None:
        index = self.communicator.share(self.count)[0]
        seed = episode_seed(self._seed, Purpose.TRAIN, index, self._started[0])
        self._started = [count + 1 for count in self._started]
        self.observation = self._envs.reset(seed)
        self._first, self._due = np.ones_like(self._first), []

    def _env_states(self) -> list[State]:
        """The first environment's entry holds the whole batch."""
        try:
            batch = self._envs.state()
        except CrashError as crash:  # its subprocess has died since the last step
            self.dropped += 0 if self._due else len(crash.lost)
            self._due, batch = crash.lost, self._envs.state()
        own = {"batch": batch, "first": self._first, "queues": self._queues.state()}
        states: list[State] = [{"env": None} for _ in range(self._envs.num_envs)]
        states[0] |= own | {"draws_unseeded": batch["draws_unseeded"]}
        return states

    def _restore(self, state: State, on_step: Callable[[], object]) -> set[str]:
        reasons = self._restore_batch(state, on_step)
        self._envs.make_due_calls()
        return reasons

    def _restore_batch(self, state: State, on_step: Callable[[], object]) -> set[str]:
        saved, count = state["lanes"][0], self._envs.num_envs
        self._due = list(range(count))
        if len(state["due"]) == count:  # no episode had begun
            return set()
        if "batch" not in saved:
            return {"the batched simulator was saved with another number of environments"}
        if reason := self._envs.restore(saved["batch"], on_step):
            return {reason}
        self._first, self._due = saved["first"], []
        self._queues.load(saved["queues"])
        return set()


class _TransitionQueues:
    """A queue of transitions for each environment, in ring buffers `[slot, env, ...]`.

    One that is full is emptied, and its next transition counts as the first of an episode.
    """

    def __init__(self, count: int) -> None:
        self._envs = np.arange(count)
        self._lengths = np.zeros(count, np.int64)
        self._head = 0
        self._slots: dict[str, Any] = {}

    def has_row(self) -> bool:
        return bool(self._lengths.all())

    def is_empty(self) -> bool:
        return not self._lengths.any()

    def push(self, row: dict[str, Any], is_transition: Array) -> None:
        self._slots = self._slots or _mapped(_blank_slots, row)
        if (is_full := is_transition & (self._lengths == _LONGEST_QUEUE - 1)).any():
            self._lengths[is_full] = 0
            row = row | {"first": row["first"] | is_full}
        # An entry that is no transition lands in a free slot, and the next one overwrites it.
        place = (self._head + self._lengths) % _LONGEST_QUEUE, self._envs
        _mapped(lambda slots, values: slots.__setitem__(place, values), self._slots, row)
        self._lengths += is_transition

    def pop(self) -> dict[str, Any]:
        head, self._head = self._head, (self._head + 1) % _LONGEST_QUEUE
        self._lengths -= 1
        return _mapped(lambda slots: slots[head].copy(), self._slots)

    def clear(self) -> None:
        self._lengths[:] = self._head = 0

    def state(self) -> State:
        used = (self._head + np.arange(self._lengths.max())) % _LONGEST_QUEUE
        return {"lengths": self._lengths.copy(), "rows": _mapped(lambda s: s[used], self._slots)}

    def load(self, state: State) -> None:
        def padded(rows: Array) -> Array:
            return np.concatenate(
                [rows, np.zeros((_LONGEST_QUEUE - len(rows), *rows.shape[1:]), rows.dtype)]
            )

        self._head, self._lengths = 0, state["lengths"].copy()
        self._slots = _mapped(padded, state["rows"])


def _blank_slots(values: Array) -> Array:
    return np.zeros((_LONGEST_QUEUE, *values.shape), values.dtype)


def _mapped(function: Callable[..., Any], *trees: dict[str, Any]) -> dict[str, Any]:
    """Applies a function to the arrays of nested dicts that have the same keys."""
    return {
        key: _mapped(function, *(tree[key] for tree in trees))
        if isinstance(value, dict)
        else function(*(tree[key] for tree in trees))
        for key, value in trees[0].items()
    }


def _where(rows: Array, chosen: Arrays, others: Arrays) -> Arrays:
    return {
        name: np.where(rows.reshape(-1, *[1] * (array.ndim - 1)), chosen[name], array)
        for name, array in others.items()
    }
