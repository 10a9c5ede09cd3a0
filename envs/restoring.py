"""Bringing back an episode that was in progress, and making sure that it is the same one."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from rollyard.core.errors import EnvError, NonFiniteError
from rollyard.core.protocols import Array, Arrays, Segment, State
from rollyard.envs.config import EnvConfig
from rollyard.envs.requests import Routine, call, observe
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import Lane

_MISMATCH = "the environment did not repeat an episode from its seed and actions"


class EpisodeTrace(TypedDict):
    """An episode so far. It is written a segment at a time, so that steps pay nothing for it."""

    length: int
    actions: list[Array]
    """Pieces `[time, part]`; none once the episode has outgrown `env.replay_limit`."""
    checksums: dict[str, int]
    """Of the rewards, and of each leaf of the observations that were acted on."""


def blank_trace() -> EpisodeTrace:
    return EpisodeTrace(length=0, actions=[], checksums={})


def extended(tape: EpisodeTrace, segment: Segment, lane: int, limit: int) -> EpisodeTrace:
    """The tape of the episode that the lane is in at the segment's end."""
    starts = np.flatnonzero(segment["first"][:, lane])
    start, tape = (starts[-1], blank_trace()) if len(starts) else (0, tape)
    action = segment["action"][start:, lane].copy()
    seen = {**segment["observation"], "reward": segment["reward"]}
    length = tape["length"] + len(action)
    return EpisodeTrace(
        length=length,
        actions=[*tape["actions"], action] if length <= limit else [],
        checksums=_including(tape["checksums"], {k: v[start:, lane] for k, v in seen.items()}),
    )


@dataclass(frozen=True)
class Restorer:
    config: EnvConfig
    spaces: Spaces
    on_step: Callable[[], object]

    def restore(
        self, lane: Lane, saved: State, tape: EpisodeTrace, last: Arrays
    ) -> Routine[str | None]:
        """Gives None if the lane is back where it saw `last`, or else the reason why not."""
        if self.config.restore == "reset":
            return "env.restore is reset"
        if (yield from call(lane, "restore", saved)):
            return None
        if sum(map(len, tape["actions"])) < tape["length"]:
            return "an episode was longer than env.replay_limit"
        return (yield from self._compare(lane, saved, tape, last))

    def restore_ended(
        self, lane: Lane, saved: State, tape: EpisodeTrace, last: Arrays
    ) -> Routine[str | None]:
        """For a lane between two episodes, where state that outlives an episode may be lost."""
        if (yield from call(lane, "restore", saved)) or self.config.restore == "reset":
            return None
        if not saved.get("attributes") or not saved.get("ended") or not tape["actions"]:
            return None
        return (yield from self._compare(lane, saved, tape, last))

    def _compare(
        self, lane: Lane, saved: State, tape: EpisodeTrace, last: Arrays
    ) -> Routine[str | None]:
        try:
            if not (yield from self._replay(lane, saved, tape, last)):
                return _MISMATCH
        except (EnvError, NonFiniteError):  # where it went another way, old actions may be illegal
            return _MISMATCH
        now = yield from call(lane, "changed_attributes")
        if lost := sorted(dict(saved.get("attributes", {}).items() - now.items())):
            return f"{', '.join(lost)} outlived an episode, and no get_state saved it"
        return None

    def _replay(self, lane: Lane, saved: State, tape: EpisodeTrace, last: Arrays) -> Routine[bool]:
        checksums: dict[str, int] = {}
        observation = observe(
            [lane], self.spaces, [(yield from call(lane, "reset", saved["seed"]))]
        )
        ended = False
        for action in self.spaces.actions.to_env(np.concatenate(tape["actions"])):
            self.on_step()
            if ended:
                return False
            seen, reward, terminated, truncated, _ = yield from call(lane, "step", action)
            ended = terminated or truncated
            checksums = _including(checksums, {**observation, "reward": np.array(reward)})
            observation = observe([lane], self.spaces, [seen], [0] if ended else [])
        arrived = ended == saved.get("ended", False) and all(
            np.array_equal(observation[name][0], last[name]) for name in last
        )
        return arrived and checksums == tape["checksums"]


def _including(checksums: dict[str, int], arrays: Arrays) -> dict[str, int]:
    """A CRC runs on from piece to piece, so it does not matter where the pieces are cut."""
    return {k: zlib.crc32(array.tobytes(), checksums.get(k, 0)) for k, array in arrays.items()}
