"""Training experience from local lanes. It can be saved between any two steps."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollyard.core.communicator import ALONE, Communicator
from rollyard.core.protocols import Arrays, BatchPolicy, Outcome, Pause, Segment, State
from rollyard.core.seeds import Purpose, episode_seed, generator
from rollyard.envs.config import EnvConfig
from rollyard.envs.portable import file_accesses
from rollyard.envs.requests import ask_each, observe, side_by_side
from rollyard.envs.restoring import EpisodeTrace, Restorer, blank_trace, extended
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import Lane


class Collector:
    def __init__(
        self,
        lanes: Sequence[Lane],
        config: EnvConfig,
        spaces: Spaces,
        seed: int,
        step: int,
        communicator: Communicator = ALONE,
    ) -> None:
        self.communicator = communicator
        self.count = len(lanes) * communicator.size
        self.step = step
        self.frames_per_step = self.count * config.action_repeat
        self.episodes = 0
        self.observation: Arrays = {
            leaf.name: np.zeros((len(lanes), *leaf.shape), leaf.dtype) for leaf in spaces.leaves
        }
        """What every lane saw last, `[env, ...]`."""
        self._lanes = lanes
        self._config = config
        self._spaces = spaces
        self._seed = seed

        self._outcomes: list[Outcome] = []
        self._started = [0] * len(lanes)  # episodes, by lane
        self._due = list(range(len(lanes)))  # the lanes that need a new episode
        self._memory: Arrays | None = None  # the policy's
        self._tapes = [blank_trace() for _ in lanes]  # as of the last whole segment
        self._tasks: list[int | None] = [None] * len(lanes)

        self._segments = 0
        self._rng = self._segment_rng()
        self._rows: list[dict[str, Any]] = []  # the segment so far

    def collect(self, policy: BatchPolicy, length: int, pause: Pause) -> Segment | None:
        while len(self._rows) < length:
            if pause():
                return None
            self._rows.append(self._step(policy))
        segment: Segment = _stacked(self._rows)
        self._tapes = self._tapes_after(segment)
        self._rows = []
        self._segments += 1
        self._rng = self._segment_rng()
        return segment

    def assign(self, tasks: Sequence[int | None]) -> None:
        changed = [i for i, task in enumerate(tasks) if task != self._tasks[i]]
        ask_each([self._lanes[i] for i in changed], "set_task", [tasks[i] for i in changed])
        self._tasks, self._due = list(tasks), sorted({*self._due, *changed})

    def take_outcomes(self) -> list[Outcome]:
        """The episodes that have ended since the last call."""
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def state(self) -> State:
        lanes = ask_each(self._lanes, "save")
        # Environments in one process share a log of what they open.
        apart = self._config.python or self._config.parallel == "process"
        reports = ask_each(self._lanes if apart else self._lanes[:1], "accesses")
        lanes[0]["accesses"] = file_accesses.merged(reports)
        return {
            "step": self.step,
            "episodes": self.episodes,
            "observation": self.observation,
            "outcomes": self._outcomes,
            "started": self._started,
            "due": self._due,
            "tasks": self._tasks,
            "memory": self._memory,
            "tapes": self._tapes,
            "segments": self._segments,
            "rng": self._rng.bit_generator.state,
            "rows": _stacked(self._rows) if self._rows else None,
            "lanes": lanes,
        }

    def load(self, state: State, on_step: Callable[[], object]) -> set[str]:
        """Go on from a saved state. Returns why episodes had to start anew, if any had to."""
        self.step, self.episodes = state["step"], state["episodes"]
        self.observation, self._outcomes = state["observation"], state["outcomes"]
        self._started, self._memory, self._tapes = state["started"], state["memory"], state["tapes"]
        self._segments = state["segments"]
        self._rng = self._segment_rng()
        if isinstance(state["rng"], dict):  # a team has a list, of no use to a team of another size
            self._rng.bit_generator.state = state["rng"]
        self.assign(state.get("tasks", self._tasks))
        rows = state["rows"]
        self._rows = [_row(rows, time) for time in range(len(rows["reward"]))] if rows else []

        tapes = self._tapes_after(rows) if rows else self._tapes
        restorer = Restorer(self._config, self._spaces, on_step)
        reasons = side_by_side(
            (restorer.restore_ended if i in state["due"] else restorer.restore)(
                lane, state["lanes"][i], tapes[i], _row(self.observation, i)
            )
            for i, lane in enumerate(self._lanes)
        )
        self._due = sorted({*state["due"], *(i for i, reason in enumerate(reasons) if reason)})
        return set(filter(None, reasons))

    def _step(self, policy: BatchPolicy) -> dict[str, Any]:
        lanes, spaces = self._lanes, self._spaces
        first = np.zeros(len(lanes), bool)
        if self._memory is None:
            self._memory = policy.initial_state(len(lanes))
        if due := self._due:
            first.put(due, True)
            self.observation = _with_rows(self.observation, due, self._start_episodes(due))
            self._memory = _with_rows(self._memory, due, policy.initial_state(len(due)))
            self._due = []

        observation = self.observation
        action, self._memory = policy.act(observation, self._memory, self._rng, False)
        notes = {key: self._memory[key] for key in getattr(policy, "noted", ())}
        steps = ask_each(lanes, "step", spaces.actions.to_env(action))
        seen, reward, terminated, truncated, frames = zip(*steps, strict=True)
        self.step += sum(frames)
        if True in terminated or True in truncated:
            self._due = [i for i in range(len(lanes)) if terminated[i] or truncated[i]]
            self._outcomes += ask_each([lanes[i] for i in self._due], "outcome")
            self.episodes += len(self._due)
        self.observation = observe(lanes, spaces, seen, over=self._due)
        return {
            "observation": observation,
            "next_observation": self.observation,
            "action": action,
            "reward": reward,
            "first": first,
            "terminated": terminated,
            **({"notes": notes} if notes else {}),
        }

    def _segment_rng(self) -> np.random.Generator:
        return generator(self._seed, "act", self._segments, *self.communicator.stream)

    def _start_episodes(self, due: list[int]) -> Arrays:
        own = self.communicator.share(self.count)
        seeds = [episode_seed(self._seed, Purpose.TRAIN, own[i], self._started[i]) for i in due]
        for i in due:
            self._started[i] += 1
        lanes = [self._lanes[i] for i in due]
        return observe(lanes, self._spaces, ask_each(lanes, "reset", seeds))

    def _tapes_after(self, segment: Segment) -> list[EpisodeTrace]:
        limit = self._config.replay_limit
        return [extended(tape, segment, i, limit) for i, tape in enumerate(self._tapes)]


def _with_rows(arrays: Arrays, indices: list[int], rows: Arrays) -> Arrays:
    changed = {name: array.copy() for name, array in arrays.items()}
    for name, array in changed.items():
        array[indices] = rows[name]
    return changed


def take_accesses(state: State) -> file_accesses.Accesses:
    """Remove them from a state before that is stored, since a path may hold a variable's value."""
    return file_accesses.merged(
        lane.pop("accesses") for lane in state.get("lanes", ()) if "accesses" in lane
    )


def _stacked(rows: Sequence[Any]) -> Any:
    if isinstance(rows[0], dict):
        return {key: _stacked([row[key] for row in rows]) for key in rows[0]}
    return np.array(rows)


def _row(stacked: Any, index: int) -> Any:
    if isinstance(stacked, dict):
        return {key: _row(value, index) for key, value in stacked.items()}
    return stacked[index]
