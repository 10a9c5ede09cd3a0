"""Training experience from a team: each rank steps its share of the environments, in lockstep."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollyard.core.communicator import Communicator
from rollyard.core.protocols import BatchPolicy, Outcome, Pause, Segment, State
from rollyard.envs.collector import Collector

_STRIDE_SECONDS = 0.25  # at each meeting, all wait for the slowest
_BY_ENV = ("started", "tasks", "tapes", "lanes")


class RankCollector(Collector):
    """The ranks meet only between strides of many steps, where the leader's `pause` decides.

    Its state is that of one collector with all the environments, so any team can resume it.
    """

    goal: tuple[float, float] = (math.inf, math.inf)
    """The step, and the count of episodes, at which the leader would pause. No stride passes it."""
    _steps_per_second = 0.0

    def collect(self, policy: BatchPolicy, length: int, pause: Pause) -> Segment | None:
        while self.communicator.size > 1 and (left := length - len(self._rows)):
            stride = self.communicator.broadcast(0 if pause() else min(left, self._stride()))
            if not stride:
                return None
            start, before = time.monotonic(), np.array([self.step, self.episodes])
            self._rows += [self._step(policy) for _ in range(stride)]
            gained = self.communicator.sum(np.array([self.step, self.episodes]) - before)
            self.step, self.episodes = (before + gained).tolist()
            self._steps_per_second = stride / (time.monotonic() - start)
        return super().collect(policy, length, pause)

    def take_outcomes(self) -> list[Outcome]:
        """All ranks' episodes, for the leader."""
        return [one for part in self.communicator.report(super().take_outcomes()) for one in part]

    def state(self) -> State:
        """The whole team's, for the leader."""
        parts = self.communicator.report(super().state())
        if len(parts) <= 1:
            return parts[0] if parts else {}

        def column(key: str) -> list[Any]:
            return [part[key] for part in parts]

        each = self._envs.num_envs
        return {
            **parts[0],
            **{
                key: [one for part in column(key) for one in part] for key in (*_BY_ENV, "outcomes")
            },
            "due": [rank * each + i for rank, due in enumerate(column("due")) for i in due],
            "observation": joined(column("observation"), axis=0),
            "memory": joined(column("memory"), axis=0),
            "rows": joined(column("rows"), axis=1),
            "rng": column("rng"),
        }

    def load(self, state: State, on_step: Callable[[], object]) -> set[str]:
        return super().load(share_of(state, self.communicator), on_step)

    def _stride(self) -> int:
        step, episodes = self.goal
        most = min(
            _STRIDE_SECONDS * self._steps_per_second,
            (step - self.step) / self.frames_per_step,
            (episodes - self.episodes) / self.count,
        )
        return max(1, int(most))


def share_of(state: State, communicator: Communicator) -> State:
    """One rank's part of the state of a collector with all the environments."""
    own = communicator.share(len(state["started"]))
    rows = slice(own.start, own.stop)
    rngs = state["rng"] if isinstance(state["rng"], list) else [state["rng"]]
    return {
        **state,
        **{key: state[key][rows] for key in _BY_ENV if key in state},
        "outcomes": [] if communicator.rank else state["outcomes"],
        "due": [own.index(i) for i in state["due"] if i in own],
        "observation": _cut(state["observation"], rows),
        "memory": _cut(state["memory"], rows),
        "rows": _cut(state["rows"], (slice(None), rows)),
        "rng": rngs[communicator.rank] if len(rngs) == communicator.size else None,
    }


def joined(parts: Sequence[Any], axis: int) -> Any:
    if isinstance(parts[0], dict):
        return {key: joined([part[key] for part in parts], axis) for key in parts[0]}
    return None if parts[0] is None else np.concatenate(parts, axis)


def _cut(whole: Any, index: Any) -> Any:
    if isinstance(whole, dict):
        return {key: _cut(value, index) for key, value in whole.items()}
    return None if whole is None else whole[index]
