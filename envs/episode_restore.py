"""Restores the episodes that were in progress at a checkpoint, and checks the result."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict

import numpy as np

from rollyard.core.errors import EnvError, NonFiniteError
from rollyard.core.protocols import Array, Arrays, Segment, State
from rollyard.envs.vec_env import Steps, VecEnv

_MISMATCH = "the environment did not repeat an episode from its seed and actions"


class EpisodeTrace(TypedDict):
    """What a replay needs of an episode. It grows a segment at a time, so steps pay nothing."""

    length: int
    actions: list[Array]
    """Pieces `[time, part]`; none once the episode has outgrown `env.replay_limit`."""
    checksums: dict[str, int]
    """Checksums of the rewards, and of each leaf of the observations that were acted on."""


def blank_trace() -> EpisodeTrace:
    return EpisodeTrace(length=0, actions=[], checksums={})


def extended(traces: Sequence[EpisodeTrace], segment: Segment, limit: int) -> list[EpisodeTrace]:
    """The traces of the episodes that the environments are in at the segment's end."""
    seen, longer = {**segment["observation"], "reward": segment["reward"]}, []
    for index, old in enumerate(traces):
        starts = np.flatnonzero(segment["first"][:, index])
        start, trace = (starts[-1], blank_trace()) if len(starts) else (0, old)
        action = segment["action"][start:, index].copy()
        length = trace["length"] + len(action)
        actions = [*trace["actions"], action] if length <= limit else []
        checksums = _including(trace["checksums"], {k: v[start:, index] for k, v in seen.items()})
        longer.append(EpisodeTrace(length=length, actions=actions, checksums=checksums))
    return longer


def restore_episodes(
    envs: VecEnv,
    states: Sequence[State],
    traces: Sequence[EpisodeTrace],
    observation: Arrays,
    between_episodes: Sequence[int],
    on_step: Callable[[], object],
) -> dict[int, str]:
    """Brings each environment back to where it saw `observation`, by `set_state` or by a replay.

    Returns, by index, why an environment could not be brought back. For one that is between
    episodes, the last episode is replayed only if it may have left state behind.
    """
    playing = set(range(envs.num_envs)) - set(between_episodes)
    if envs.config.restore == "reset":
        envs.make_due_calls()
        return dict.fromkeys(playing, "env.restore is reset")
    reasons, replays = {}, {}
    for index, is_restored in enumerate(envs.restore(states)):
        state, trace = states[index], traces[index]
        may_have_left_state = state.get("attributes") and state.get("ended") and trace["actions"]
        if is_restored or not (index in playing or may_have_left_state):
            continue
        if sum(map(len, trace["actions"])) < trace["length"]:
            reasons[index] = "an episode was longer than env.replay_limit"
        else:
            actions = envs.spaces.actions.to_env(np.concatenate(trace["actions"]))
            replays[index] = _Replay(state, trace, actions, _row(observation, index))
    finished = _replay_those_that_run(envs, replays, on_step)
    envs.make_due_calls()
    repeated = [index for index, replay in finished.items() if replay.has_repeated()]
    reasons |= {index: _MISMATCH for index in replays if index not in repeated}
    for index, now in zip(repeated, envs.changed_attributes(repeated), strict=True):
        if lost := sorted(dict(states[index].get("attributes", {}).items() - now.items())):
            reasons[index] = f"{', '.join(lost)} outlived an episode, and no get_state saved it"
    return reasons


class _Replay:
    """The replay of one episode, which compares what it sees with the episode's trace."""

    def __init__(self, state: State, trace: EpisodeTrace, actions: Array, last: Arrays) -> None:
        self.seed: int = state["seed"]
        self.actions = actions
        self._state, self._trace, self._last = state, trace, last

    def start(self, observation: Arrays) -> None:
        self.observation, self.has_ended = observation, False
        self._length = 0
        self._checksums: dict[str, int] = {}

    def add(self, steps: Steps, row: int) -> None:
        seen = {**self.observation, "reward": steps.reward[row]}
        self._checksums = _including(self._checksums, seen)
        self._length += 1
        self.observation, self.has_ended = _row(steps.observation, row), row in steps.ended

    def has_repeated(self) -> bool:
        return (
            self._length == len(self.actions)
            and self.has_ended == self._state.get("ended", False)
            and self._checksums == self._trace["checksums"]
            and all(np.array_equal(self.observation[k], leaf) for k, leaf in self._last.items())
        )


def _replay_those_that_run(
    envs: VecEnv, replays: Mapping[int, _Replay], on_step: Callable[[], object]
) -> Mapping[int, _Replay]:
    """Runs the replays, and returns those that finished without an error.

    An error loses the whole batch's step, and does not say which environment raised. So each
    episode is then tried alone. Those that pass are replayed together once more, because an
    environment that is left out of a step loses its episode.
    """

    def runs(chosen: Mapping[int, _Replay]) -> bool:
        try:
            _replay_all(envs, chosen, on_step)
        except (EnvError, NonFiniteError):  # in an episode that went astray, actions may be illegal
            return False
        return True

    if runs(replays):
        return replays
    passed = {index: replay for index, replay in replays.items() if runs({index: replay})}
    is_explained = len(passed) < len(replays)  # if not, any environment may be the unreliable one
    return passed if is_explained and runs(passed) else {}


def _replay_all(
    envs: VecEnv, replays: Mapping[int, _Replay], on_step: Callable[[], object]
) -> None:
    """The longest episode starts first, so that all of them finish in the same step."""
    for left in range(max((len(one.actions) for one in replays.values()), default=0), 0, -1):
        on_step()
        if starting := [i for i, one in replays.items() if len(one.actions) == left]:
            first = envs.reset([replays[i].seed for i in starting], starting)
            for row, index in enumerate(starting):
                replays[index].start(_row(first, row))
        if live := [
            i for i, one in replays.items() if len(one.actions) >= left and not one.has_ended
        ]:
            steps = envs.step(np.array([replays[i].actions[-left] for i in live]), live)
            for row, index in enumerate(live):
                replays[index].add(steps, row)


def _row(batch: Arrays, index: int) -> Arrays:
    return {name: rows[index] for name, rows in batch.items()}


def _including(checksums: dict[str, int], arrays: Arrays) -> dict[str, int]:
    """A CRC runs on from piece to piece, so it does not matter where the pieces are cut."""
    return {k: zlib.crc32(array.tobytes(), checksums.get(k, 0)) for k, array in arrays.items()}
