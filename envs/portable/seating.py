"""Who plays each agent of a PettingZoo environment: the policy, or a fixed player."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import InputError, suggest

NO_SIDES = "the agents' names do not show two sides. Name them, as in env.sides=[[red_*], [blue_*]]"

Act = Callable[[Any], Mapping[str, Any]]
"""From a joint observation to an action for each agent."""
StartEpisode = Callable[[np.random.Generator], Act]
FixedPlayer = Callable[[Any, Sequence[str]], StartEpisode]
"""Takes the `JointEnv` and the agents to play. Raises InputError if it cannot play those."""


class SeatSettings(NamedTuple):
    """The keys of `env` that are for several agents."""

    players: dict[str, str]
    opponents: Sequence[str]
    sides: Sequence[Sequence[str]]
    gives_state: bool
    loaded: Mapping[str, FixedPlayer]
    """Each player and opponent, by its name."""


NO_PLAYERS = SeatSettings({}, (), (), True, {})


class Seating:
    """Raises InputError if the settings do not fit the agents."""

    def __init__(self, agents: Sequence[str], settings: SeatSettings) -> None:
        self._settings = settings
        self.fixed = {
            agent: player
            for pattern, player in sorted(settings.players.items(), key=_widest_first)
            for agent in _matching(pattern, agents, "env.players")
        }
        """The name of the player of each agent that the policy never plays."""
        self._free = [agent for agent in agents if agent not in self.fixed]
        if not self._free:
            raise InputError(
                "env.players: every agent has a fixed player. Leave one to the policy."
            )
        self.sides = self._named_sides(agents) if settings.sides else _sides_by_name(self._free)
        if settings.opponents and not self.sides:
            raise InputError(f"env.opponents: {NO_SIDES}.")
        self._players: list[tuple[list[str], StartEpisode]] = []
        self._opponents: list[list[StartEpisode]] = []  # by side

    def seat_players(self, env: Any) -> None:
        """Call this once the `JointEnv` has its spaces."""
        settings = self._settings
        for name in sorted(set(self.fixed.values())):
            agents = [agent for agent, player in self.fixed.items() if player == name]
            self._players.append((agents, settings.loaded[name](env, agents)))
        for side in self.sides if settings.opponents else ():
            self._opponents.append(
                [settings.loaded[name](env, side) for name in settings.opponents]
            )

    def draw(self, rng: np.random.Generator) -> Lineup:
        """The seats of a new episode. The side is drawn first, so no opponent changes it."""
        own, opposing, players = self._free, [], self._players
        if self._opponents:
            side = int(rng.integers(2))
            own, opposing = self.sides[1 - side], self.sides[side]
            opponents = self._opponents[side]
            players = [*players, (opposing, opponents[rng.integers(len(opponents))])]
        return Lineup(own, opposing, [(agents, start(rng)) for agents, start in players])

    def _named_sides(self, agents: Sequence[str]) -> list[list[str]]:
        named = [
            {agent for pattern in side for agent in _matching(pattern, agents, "env.sides")}
            for side in self._settings.sides
        ]
        for agent in self._free:
            if (count := sum(agent in side for side in named)) != 1:
                raise InputError(
                    f"env.sides: {agent} is on {'both sides' if count else 'no side'}."
                )
        sides = [[agent for agent in self._free if agent in side] for side in named]
        if not all(sides):
            raise InputError("env.sides: env.players leaves no agent on one of the sides.")
        return sides


class Lineup(NamedTuple):
    """The seats of one episode."""

    own: list[str]
    """The agents that the policy plays."""
    opposing: list[str]
    players: list[tuple[list[str], Act]]
    """Each fixed player, with its agents."""


def _matching(pattern: str, agents: Sequence[str], key: str) -> list[str]:
    found = [agent for agent in agents if agent == pattern or fnmatch.fnmatchcase(agent, pattern)]
    if not found:
        hint = suggest(pattern, agents) or f"The agents are {', '.join(agents[:20])}."
        raise InputError(f"{key}: there is no agent {pattern}. {hint}")
    return found


def _widest_first(entry: tuple[str, str]) -> tuple[bool, int, str]:
    """A name wins over a pattern, and the longer of two patterns, whatever their order."""
    pattern = entry[0]
    return not re.search(r"[*?[]", pattern), len(pattern.replace("*", "")), pattern


def _sides_by_name(agents: Sequence[str]) -> list[list[str]]:
    """Two agents, or two names with numbers, as in `red_0`, `red_1` and `blue_0`. Else none."""
    if len(agents) == 2:
        return [[agent] for agent in agents]
    by_stem: dict[str, list[str]] = {}
    for agent in agents:
        by_stem.setdefault(re.sub(r"[\W_]*\d+$", "", agent), []).append(agent)
    return list(by_stem.values()) if len(by_stem) == 2 else []
