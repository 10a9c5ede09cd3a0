"""Sharing episodes among ranks or nodes. The results are those of one process, in order."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.core.protocols import Arrays, Episode
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.envs.factory import Factory
from rollyard.envs.player import Game, Player
from rollyard.envs.vec_env import Lane, open_lanes
from rollyard.tasks.distributed.ray.pool import Scattered
from rollyard.tasks.evaluation.environments import seat_arena
from rollyard.tasks.evaluation.policies import policy_from
from rollyard.tasks.jobs.context import Everywhere, Seat, batched


@dataclass(frozen=True)
class Table:
    """One rank's player, with its environments."""

    player: Player
    lanes: list[Lane]
    resources: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def play(self, games: list[Game]) -> list[Episode]:
        return list(self.player.play(self.lanes, games))

    def close(self) -> None:
        self.resources.close()


def trained(seat: Seat, weights: Arrays, record: bool, subpolicy: int | None = None) -> Table:
    arena = seat.warm(seat_arena)
    policy = policy_from(seat.config, seat.spaces, weights, subpolicy)
    return Table(arena.player(policy, record), arena.lanes)


def at_random(seat: Seat) -> Table:
    """In a training environment, which `close` gives up."""
    config, resources = seat.config, seat.resources.enter_context(contextlib.ExitStack())
    factory = Factory.of(config.env, seat.spaces.version).for_learning()
    lanes = resources.enter_context(open_lanes(factory, 1))
    policy, most = RandomPolicy(seat.spaces), config.prefill.steps
    return Table(Player(policy, seat.spaces, False, most, True, seat.tick), lanes, resources)


class Players:
    """A table on every rank, made by `trained` or `at_random`."""

    def __init__(self, seat: Seat, build: Callable[..., Table], *arguments: Any) -> None:
        kind = Everywhere if build is at_random else Scattered  # a prefill is short
        self._tables: Everywhere[Table] = kind(seat, build, *arguments)
        self.own = self._tables.own

    def play(self, games: Iterable[Game]) -> Iterator[Episode]:
        for episodes in self._tables.spread(Table.play, batched(games, len(self.own.lanes))):
            yield from episodes

    def play_for(self, games: Iterable[Game], frames: int) -> Iterator[Episode]:
        """Episodes until they add up to `frames`; the last may be capped."""
        begun: list[Game] = []

        def capped() -> Iterator[list[Game]]:
            for game in games:
                begun.append(game._replace(max_frames=frames))
                yield begun[-1:]

        for [episode] in self._tables.spread(Table.play, capped()) if frames > 0 else ():
            game = begun.pop(0)
            if game.max_frames != frames <= episode["outcome"]["frames"]:
                # It began beside others, before it was known how few frames they would leave.
                [episode] = self.own.play([game._replace(max_frames=frames)])
            frames -= episode["outcome"]["frames"]
            yield episode
            if frames <= 0:
                return

    def close(self) -> None:
        self._tables.call(Table.close)


def prefill_games(seed: int, first: int = 0) -> Iterator[Game]:
    for index in itertools.count(first):
        yield Game(episode_seed(seed, Purpose.TRAIN, "prefill", index))


def games(
    seed: int, purpose: Purpose, count: int | None, tasks: Sequence[int] = ()
) -> Iterator[Game]:
    """The same for every snapshot of a run, so that luck in the draw does not rank them."""
    indices = itertools.count() if count is None else range(count)
    for index, task in zip(indices, itertools.cycle(tasks or [None]), strict=False):
        yield Game(episode_seed(seed, purpose, index), task)
