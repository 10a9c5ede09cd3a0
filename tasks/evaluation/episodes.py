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
from rollyard.envs.player import EpisodeSpec, Player
from rollyard.envs.vec_env import Lane, open_lanes
from rollyard.tasks.distributed.ray.pool import RayReplicated
from rollyard.tasks.evaluation.environments import warm_evaluation_envs
from rollyard.tasks.evaluation.policies import policy_from
from rollyard.tasks.jobs.context import Replicated, StepContext, batched


@dataclass(frozen=True)
class RankPlayer:
    """One rank's player, with its environments."""

    player: Player
    lanes: list[Lane]
    resources: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def play(self, games: list[EpisodeSpec]) -> list[Episode]:
        return list(self.player.play(self.lanes, games))

    def close(self) -> None:
        self.resources.close()


def trained(
    context: StepContext, weights: Arrays, record: bool, subpolicy: int | None = None
) -> RankPlayer:
    eval_envs = context.warm(warm_evaluation_envs)
    policy = policy_from(context.config, context.spaces, weights, subpolicy)
    return RankPlayer(eval_envs.player(policy, record), eval_envs.lanes)


def at_random(context: StepContext) -> RankPlayer:
    """In a training environment, which `close` gives up."""
    config, resources = context.config, context.resources.enter_context(contextlib.ExitStack())
    factory = Factory.of(config.env, context.spaces.version).for_learning()
    lanes = resources.enter_context(open_lanes(factory, 1))
    policy, most = RandomPolicy(context.spaces), config.prefill.steps
    return RankPlayer(
        Player(policy, context.spaces, False, most, True, context.tick), lanes, resources
    )


class Players:
    """A table on every rank, made by `trained` or `at_random`."""

    def __init__(
        self, context: StepContext, build: Callable[..., RankPlayer], *arguments: Any
    ) -> None:
        kind = Replicated if build is at_random else RayReplicated  # a prefill is short
        self._tables: Replicated[RankPlayer] = kind(context, build, *arguments)
        self.own = self._tables.own

    def play(self, games: Iterable[EpisodeSpec]) -> Iterator[Episode]:
        for episodes in self._tables.spread(RankPlayer.play, batched(games, len(self.own.lanes))):
            yield from episodes

    def play_for(self, games: Iterable[EpisodeSpec], frames: int) -> Iterator[Episode]:
        """Episodes until they add up to `frames`; the last may be capped."""
        begun: list[EpisodeSpec] = []

        def capped() -> Iterator[list[EpisodeSpec]]:
            for game in games:
                begun.append(game._replace(max_frames=frames))
                yield begun[-1:]

        for [episode] in self._tables.spread(RankPlayer.play, capped()) if frames > 0 else ():
            game = begun.pop(0)
            if game.max_frames != frames <= episode["outcome"]["frames"]:
                # It began beside others, before it was known how few frames they would leave.
                [episode] = self.own.play([game._replace(max_frames=frames)])
            frames -= episode["outcome"]["frames"]
            yield episode
            if frames <= 0:
                return

    def close(self) -> None:
        self._tables.call(RankPlayer.close)


def prefill_episode_specs(seed: int, first: int = 0) -> Iterator[EpisodeSpec]:
    for index in itertools.count(first):
        yield EpisodeSpec(episode_seed(seed, Purpose.TRAIN, "prefill", index))


def episode_specs(
    seed: int, purpose: Purpose, count: int | None, tasks: Sequence[int] = ()
) -> Iterator[EpisodeSpec]:
    """The same for every snapshot of a run, so that luck in the draw does not rank them."""
    indices = itertools.count() if count is None else range(count)
    for index, task in zip(indices, itertools.cycle(tasks or [None]), strict=False):
        yield EpisodeSpec(episode_seed(seed, purpose, index), task)
