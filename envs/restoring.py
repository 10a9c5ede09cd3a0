"""Bringing back an episode that was in progress, and making sure that it is the same one."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from rollyard.core.errors import EnvError, NonFiniteError
from rollyard.core.protocols import Array, Arrays, Segment, State
from rollyard.envs.config import EnvConfig
from rollyard.envs.lanes import Lane
from rollyard.envs.requests import Routine, call, observe
from rollyard.envs.spaces import Spaces

_MISMATCH = "the environment did not repeat an episode from its seed and actions"


class Tape(TypedDict):
    """An episode so far. It is written a segment at a time, so that steps pay nothing for it."""

    length: int
    actions: list[Array]
    """Pieces `[time, part]`; none once the episode has outgrown `env.replay_limit`."""
    checksums: dict[str, int]
    """Of the rewards, and of each leaf of the observations that were acted on."""


def blank_tape() -> Tape:
    return Tape(length=0, actions=[], checksums={})


def extended(tape: Tape, segment: Segment, lane: int, limit: int) -> Tape:
    """The tape of the episode that the lane is in at the segment's end."""
    starts = np.flatnonzero(segment["first"][:, lane])
    start, tape = (starts[-1], blank_tape()) if len(starts) else (0, tape)
    action = segment["action"][start:, lane].copy()
    seen = {**segment["observation"], "reward": segment["reward"]}
    length = tape["length"] + len(action)
    return Tape(
        length=length,
        actions=[*tape["actions"], action] if length <= limit else [],
        checksums=_including(tape["checksums"], {k: v[start:, lane] for k, v in seen.items()}),
    )


@dataclass(frozen=True)
class Restorer:
    config: EnvConfig
    spaces: Spaces
    on_step: Callable[[], object]

    def restore(self, lane: Lane, saved: State, tape: Tape, last: Arrays) -> Routine[str | None]:
        """Gives None if the lane is back where it saw `last`, or else the reason why not."""
        if self.config.restore == "reset":
            return "env.restore is reset"
        if (yield from call(lane, "restore", saved)):
            return None
        if sum(map(len, tape["actions"])) < tape["length"]:
            return "an episode was longer than env.replay_limit"
        try:
            return None if (yield from self._replay(lane, saved["seed"], tape, last)) else _MISMATCH
        except (EnvError, NonFiniteError):  # where it went another way, old actions may be illegal
            return _MISMATCH

    def _replay(self, lane: Lane, seed: int, tape: Tape, last: Arrays) -> Routine[bool]:
        checksums: dict[str, int] = {}
        observation = observe([lane], self.spaces, [(yield from call(lane, "reset", seed))])
        for action in self.spaces.actions.to_env(np.concatenate(tape["actions"])):
            self.on_step()
            seen, reward, terminated, truncated, _ = yield from call(lane, "step", action)
            if terminated or truncated:
                return False
            checksums = _including(checksums, {**observation, "reward": np.array(reward)})
            observation = observe([lane], self.spaces, [seen])
        arrived = all(np.array_equal(observation[name][0], last[name]) for name in last)
        return arrived and checksums == tape["checksums"]


def _including(checksums: dict[str, int], arrays: Arrays) -> dict[str, int]:
    """A CRC runs on from piece to piece, so it does not matter where the pieces are cut."""
    return {k: zlib.crc32(array.tobytes(), checksums.get(k, 0)) for k, array in arrays.items()}
