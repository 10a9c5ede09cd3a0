"""Training experience from local lanes. It can be saved between any two steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollyard.core.protocols import Arrays, Outcome, Pause, Policy, Segment, State
from rollyard.core.seeds import Purpose, episode_seed, generator
from rollyard.envs.lanes import Lane, ask_each
from rollyard.envs.observations import stack
from rollyard.envs.simulator import Step
from rollyard.envs.spaces import Spaces


class Collector:
    def __init__(self, lanes: Sequence[Lane], spaces: Spaces, seed: int, step: int) -> None:
        self.step = step
        self.episodes = 0
        self._lanes = lanes
        self._spaces = spaces
        self._seed = seed
        self._outcomes: list[Outcome] = []

        self._started = [0] * len(lanes)  # episodes, by lane
        self._due = list(range(len(lanes)))  # the lanes that need a new episode
        self._observations: list[Arrays] = [{} for _ in lanes]
        self._memory: Arrays | None = None

        self._segments = 0
        self._rng = generator(seed, "act", 0)
        self._rows: list[dict[str, Any]] = []  # the segment so far

    def collect(self, policy: Policy, length: int, pause: Pause) -> Segment | None:
        while len(self._rows) < length:
            if pause():
                return None
            self._rows.append(self._step(policy))
        segment: Segment = _stacked(self._rows)
        self._rows = []
        self._segments += 1
        self._rng = generator(self._seed, "act", self._segments)
        return segment

    def observation(self) -> Arrays:
        """What every lane saw last, `[env, ...]`."""
        return stack(self._observations)

    def take_outcomes(self) -> list[Outcome]:
        """The episodes that have ended since the last call."""
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def state(self) -> State:
        return {
            "step": self.step,
            "episodes": self.episodes,
            "outcomes": self._outcomes,
            "started": self._started,
            "due": self._due,
            "observations": self._observations,
            "memory": self._memory,
            "segments": self._segments,
            "rng": self._rng.bit_generator.state,
            "rows": _stacked(self._rows) if self._rows else None,
            "lanes": ask_each(self._playing(), "save"),
        }

    def load(self, state: State) -> set[str]:
        """Go on from a saved state. Returns why episodes had to start anew, if any had to."""
        self.step, self.episodes = state["step"], state["episodes"]
        self._outcomes, self._started, self._due = state["outcomes"], state["started"], state["due"]
        self._observations, self._memory = state["observations"], state["memory"]
        self._segments = state["segments"]
        self._rng.bit_generator.state = state["rng"]
        rows = state["rows"]
        self._rows = [_row(rows, time) for time in range(len(rows["reward"]))] if rows else []

        playing = self._playing()
        reasons = ask_each(playing, "restore", state["lanes"])
        lost = [self._lanes.index(lane) for lane, why in zip(playing, reasons, strict=True) if why]
        self._due = sorted(self._due + lost)
        return set(filter(None, reasons))

    def _playing(self) -> list[Lane]:
        return [lane for index, lane in enumerate(self._lanes) if index not in self._due]

    def _step(self, policy: Policy) -> dict[str, Any]:
        first = np.zeros(len(self._lanes), bool)
        if self._memory is None:
            self._memory = policy.initial_state(len(self._lanes))
        if self._due:
            first[self._due] = True
            for name, initial in policy.initial_state(len(self._due)).items():
                self._memory[name][self._due] = initial
            self._start_episodes()

        observation = self.observation()
        action, self._memory = policy.act(observation, self._memory, self._rng, False)
        steps: list[Step] = ask_each(self._lanes, "step", self._spaces.actions.to_env(action))
        observations, rewards, terminated, truncated, frames = zip(*steps, strict=True)

        self._observations = list(observations)
        self.step += sum(frames)
        if any(terminated) or any(truncated):
            self._due = [i for i, step in enumerate(steps) if step.terminated or step.truncated]
            self._outcomes += ask_each([self._lanes[i] for i in self._due], "outcome")
            self.episodes += len(self._due)
        return {
            "observation": observation,
            "next_observation": stack(observations),
            "action": action,
            "reward": rewards,
            "first": first,
            "terminated": terminated,
        }

    def _start_episodes(self) -> None:
        due, self._due = self._due, []
        seeds = [episode_seed(self._seed, Purpose.TRAIN, i, self._started[i]) for i in due]
        observations = ask_each([self._lanes[i] for i in due], "reset", seeds)
        for index, observation in zip(due, observations, strict=True):
            self._observations[index] = observation
            self._started[index] += 1


def _stacked(rows: Sequence[Any]) -> Any:
    if isinstance(rows[0], dict):
        return {key: _stacked([row[key] for row in rows]) for key in rows[0]}
    return np.array(rows)


def _row(stacked: Any, time: int) -> Any:
    if isinstance(stacked, dict):
        return {key: _row(value, time) for key, value in stacked.items()}
    return stacked[time]
