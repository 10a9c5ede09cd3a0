"""Shares episodes among ranks or Ray nodes. The results are those of one process, in order."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rollyard.agents.config import AgentConfig
from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.core.protocols import Arrays, Episode
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.envs.block_player import Block, BlockPlayer
from rollyard.envs.player import EpisodeSpec, OnCrash, Player
from rollyard.envs.vec_env import CrashError, VecEnv, open_vec_env
from rollyard.tasks.distributed.ray.replicated import RayReplicated
from rollyard.tasks.evaluation.environments import open_blocks, warm_evaluation_envs
from rollyard.tasks.jobs.context import Replicated, StepContext, batched
from rollyard.tasks.players.fixed_players import factory_of
from rollyard.tasks.players.policy_sources import PolicySource


@dataclass(frozen=True)
class RankPlayer:
    """One rank's player, with its environments."""

    player: Player
    envs: VecEnv
    blocks: BlockPlayer | None
    """For a batched simulator."""
    resources: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def block_of(self, spec: EpisodeSpec) -> Block | None:
        if not self.blocks or getattr(self.player.policy, "is_unbatched", False):
            return None
        return self.blocks.block_of(spec)

    def batches(self, specs: Iterable[EpisodeSpec], most: int) -> Iterator[list[EpisodeSpec]]:
        """The episodes that are played together: those of a block, or else up to `most`."""
        for block, group in itertools.groupby(specs, self.block_of):
            yield from batched(group, block.size if block else most)

    def play(self, specs: list[EpisodeSpec]) -> list[Episode]:
        batches = self.batches(specs, self.envs.num_envs)
        return [episode for batch in batches for episode in self._play_batch(batch)]

    def close(self) -> None:
        self.resources.close()

    def _play_batch(self, specs: list[EpisodeSpec]) -> list[Episode]:
        if not (self.blocks and (block := self.block_of(specs[0]))):
            return list(self.player.play(self.envs, specs))
        try:
            return self.blocks.play(self.player, block, specs)
        except CrashError as error:
            crash = str(error)
        lost = (spec._replace(seed=block.seed + spec.number - block.first) for spec in specs)
        return [self.player.after_crashes(self.envs, spec, crash) for spec in lost]


def trained_player(
    context: StepContext,
    agent: AgentConfig,
    weights: Arrays,
    record: bool = False,
    on_crash: OnCrash = "fail",
) -> RankPlayer:
    """Plays the agent's policy in the evaluation environments."""
    eval_envs = context.warm(warm_evaluation_envs)
    player = eval_envs.player(agent.policy(context.spaces, weights), record, on_crash)
    return RankPlayer(player, eval_envs.envs, eval_envs.blocks)


def prefill_player(context: StepContext, source: PolicySource | None = None) -> RankPlayer:
    """Plays a policy or random actions in a training environment, which is open until `close`."""
    config, resources = context.config, context.resources.enter_context(contextlib.ExitStack())
    factory = factory_of(config.env, context.spaces.version).for_learning()
    envs = resources.enter_context(open_vec_env(factory, 1))
    blocks = resources.enter_context(open_blocks(factory, context.spaces, context.tick))
    spaces, repeat = context.spaces, config.env.action_repeat
    policy = source.policy(spaces, repeat) if source else RandomPolicy(spaces)
    deterministic, most = bool(source and source.deterministic), config.prefill.steps
    player = Player(policy, spaces, deterministic, most, True, context.tick, "replace")
    return RankPlayer(player, envs, blocks, resources)


class Players:
    """A `RankPlayer` on every rank, made by `trained_player` or `prefill_player`."""

    def __init__(
        self, context: StepContext, build: Callable[..., RankPlayer], *arguments: Any
    ) -> None:
        kind = Replicated if build is prefill_player else RayReplicated  # a prefill is short
        self._players: Replicated[RankPlayer] = kind(context, build, *arguments)
        self.own = self._players.own

    def play(self, specs: Iterable[EpisodeSpec]) -> Iterator[Episode]:
        batches = self.own.batches(specs, self.own.envs.num_envs)
        for episodes in self._players.spread(RankPlayer.play, batches):
            yield from episodes

    def play_for(self, specs: Iterable[EpisodeSpec], frames: int) -> Iterator[Episode]:
        """Episodes until they add up to `frames`; the last may be capped."""
        begun: collections.deque[EpisodeSpec] = collections.deque()

        def capped() -> Iterator[list[EpisodeSpec]]:
            for batch in self.own.batches(specs, 1):
                begun.extend(batch := [spec._replace(max_frames=frames) for spec in batch])
                yield batch

        batches = self._players.spread(RankPlayer.play, capped()) if frames > 0 else ()
        for episode in itertools.chain.from_iterable(batches):
            spec = begun.popleft()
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
        yield EpisodeSpec(
            episode_seed(seed, Purpose.TRAIN, "prefill", index), series=seed, number=index
        )
