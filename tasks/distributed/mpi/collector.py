"""Collects experience on MPI ranks, each of which steps its share of the environments."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from rollyard.core.protocols import BatchPolicy, Outcome, Pause, Segment, State
from rollyard.envs.batch_collector import BatchCollector
from rollyard.envs.collector import PER_ENV_KEYS, BaseCollector, Collector, Envs, joined, share_of
from rollyard.envs.vec_env import BatchedVecEnv, VecEnv

_STRIDE_SECONDS = 0.25  # after each stride, all ranks wait for the slowest


class _OnRanks(BaseCollector[Envs]):
    """The ranks synchronise only between strides of many steps, where rank 0's `pause` decides.

    Its state is that of one collector with all the environments, so any number of ranks resumes it.
    """

    _steps_per_second = 0.0

    def collect(self, policy: BatchPolicy, length: int, pause: Pause) -> Segment | None:
        while left := length - len(self._rows):
            stride = self.communicator.broadcast(0 if pause() else min(left, self._stride()))
            if not stride:
                return None
            start, before = time.monotonic(), np.array([self.step, self.episodes, self.dropped])
            self._rows += [self._step(policy) for _ in range(stride)]
            gained = self.communicator.sum(
                np.array([self.step, self.episodes, self.dropped]) - before
            )
            self.step, self.episodes, self.dropped = (before + gained).tolist()
            self._steps_per_second = stride / (time.monotonic() - start)
        return super().collect(policy, length, pause)

    def take_outcomes(self) -> list[Outcome]:
        """Rank 0 gets the episodes of all ranks, and the others get none."""
        return [one for part in self.communicator.report(super().take_outcomes()) for one in part]

    def state(self) -> State:
        """Rank 0 gets the state of all the environments, and the others get an empty one."""
        parts = self.communicator.report(super().state())
        if not parts:
            return {}

        def column(key: str) -> list[Any]:
            return [part[key] for part in parts]

        each, lists = self._envs.num_envs, (*PER_ENV_KEYS, "outcomes")
        return {
            **parts[0],
            **{key: [one for part in column(key) for one in part] for key in lists},
            "due": [rank * each + i for rank, due in enumerate(column("due")) for i in due],
            "observation": joined(column("observation"), axis=0),
            "memory": joined(column("memory"), axis=0),
            "rows": joined(column("rows"), axis=1),
            "rng": column("rng"),
        }

    def load(self, state: State, on_step: Callable[[], object]) -> set[str]:
        return super().load(share_of(state, self.communicator), on_step)

    def _stride(self) -> int:
        """The steps until the ranks next synchronise. No stride passes the `goal`."""
        step, episodes = self.goal
        most = min(
            _STRIDE_SECONDS * self._steps_per_second,
            (step - self.step) / self.frames_per_step,
            (episodes - self.episodes) / self.count,
        )
        return max(1, int(most))


class RankCollector(_OnRanks[VecEnv], Collector):
    """One rank's collector."""


class RankBatchCollector(_OnRanks[BatchedVecEnv], BatchCollector):
    """One rank's collector, with a batched simulator of its own."""
