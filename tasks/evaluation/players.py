"""Shares episodes among ranks or Ray nodes. The results are those of one process, in order."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rollyard.agents.config import AgentConfig
from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.core.protocols import Arrays, Episode
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.envs.factory import Factory
from rollyard.envs.player import EpisodeSpec, Player
from rollyard.envs.vec_env import VecEnv, open_vec_env
from rollyard.tasks.distributed.ray.replicated import RayReplicated
from rollyard.tasks.evaluation.environments import warm_evaluation_envs
from rollyard.tasks.jobs.context import Replicated, StepContext, batched


@dataclass(frozen=True)
class RankPlayer:
    """One rank's player, with its environments."""

    player: Player
    envs: VecEnv
    resources: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def play(self, specs: list[EpisodeSpec]) -> list[Episode]:
        return list(self.player.play(self.envs, specs))

    def close(self) -> None:
        self.resources.close()


def trained_player(
    context: StepContext, agent: AgentConfig, weights: Arrays, record: bool = False
) -> RankPlayer:
    """Plays the agent's policy in the evaluation environments."""
    eval_envs = context.warm(warm_evaluation_envs)
    policy = agent.policy(context.spaces, weights)
    return RankPlayer(eval_envs.player(policy, record), eval_envs.envs)


def random_player(context: StepContext) -> RankPlayer:
    """Plays random actions in a training environment, which stays open until `close`."""
    config, resources = context.config, context.resources.enter_context(contextlib.ExitStack())
    factory = Factory.of(config.env, context.spaces.version).for_learning()
    envs = resources.enter_context(open_vec_env(factory, 1))
    policy, most = RandomPolicy(context.spaces), config.prefill.steps
    player = Player(policy, context.spaces, False, most, True, context.tick)
    return RankPlayer(player, envs, resources)


class Players:
    """A `RankPlayer` on every rank, made by `trained_player` or `random_player`."""

    def __init__(
        self, context: StepContext, build: Callable[..., RankPlayer], *arguments: Any
    ) -> None:
        kind = Replicated if build is random_player else RayReplicated  # a prefill is short
        self._players: Replicated[RankPlayer] = kind(context, build, *arguments)
        self.own = self._players.own

    def play(self, specs: Iterable[EpisodeSpec]) -> Iterator[Episode]:
        batches = batched(specs, self.own.envs.num_envs)
        for episodes in self._players.spread(RankPlayer.play, batches):
            yield from episodes

    def play_for(self, specs: Iterable[EpisodeSpec], frames: int) -> Iterator[Episode]:
        """Episodes until they add up to `frames`; the last may be capped."""
        begun: list[EpisodeSpec] = []

        def capped() -> Iterator[list[EpisodeSpec]]:
            for spec in specs:
                begun.append(spec._replace(max_frames=frames))
                yield begun[-1:]

        for [episode] in self._players.spread(RankPlayer.play, capped()) if frames > 0 else ():
            spec = begun.pop(0)
            if spec.max_frames != frames <= episode["outcome"]["frames"]:
                # It began beside others, before it was known how few frames they would leave.
                [episode] = self.own.play([spec._replace(max_frames=frames)])
            frames -= episode["outcome"]["frames"]
            yield episode
            if frames <= 0:
                return

    def close(self) -> None:
        self._players.call(RankPlayer.close)


def prefill_episode_specs(seed: int, first: int = 0) -> Iterator[EpisodeSpec]:
    for index in itertools.count(first):
        yield EpisodeSpec(episode_seed(seed, Purpose.TRAIN, "prefill", index))
