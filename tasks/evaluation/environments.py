"""Opens the environments in which frozen policies are evaluated."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from rollyard.agents.capabilities import ChecksMachine, StoresFramesOnce, check_agent
from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.core.libraries import usable_cores
from rollyard.core.protocols import BatchPolicy, Episode
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.envs.block_player import BlockPlayer
from rollyard.envs.config import VERSION
from rollyard.envs.factory import Factory
from rollyard.envs.frame_stacks import FrameStack, possible_stacks, stack_in
from rollyard.envs.observations import holds_codes, may_be_a_grid
from rollyard.envs.player import EpisodeSpec, OnCrash, Player
from rollyard.envs.portable import file_accesses
from rollyard.envs.portable.normalizers import OBSERVATION
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import VecEnv, open_vec_env
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.jobs.context import StepContext
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.players.fixed_players import factory_of
from rollyard.tasks.players.policy_sources import PolicySource
from rollyard.tasks.records.scores import Score, mean_of

logger = logging.getLogger(__name__)
_CAP_WITHOUT_A_TIME_LIMIT = 10_000


@dataclass(frozen=True)
class EvaluationEnvs:
    factory: Factory
    envs: VecEnv
    spaces: Spaces
    deterministic: bool
    max_frames: int
    tick: Callable[[], None]
    blocks: BlockPlayer | None

    def player(
        self, policy: BatchPolicy, record: bool = False, on_crash: OnCrash = "fail"
    ) -> Player:
        rules = self.deterministic, self.max_frames, record
        return Player(policy, self.spaces, *rules, self.tick, on_crash)

    def accesses(self) -> file_accesses.Accesses:
        return file_accesses.merged(one.accesses() for one in (self.envs, self.blocks) if one)

    def scored(self, episodes: list[Episode]) -> Score:
        score = Score.of(episodes, self.factory.config.metrics)
        if score.crashed:
            logger.warning(
                "%s, so there is no score. The others return %.5g on average, which says nothing "
                "about those.",
                *(score.crash_text(), mean_of(score.returns)),
            )
        if score.capped:
            logger.warning(
                "%d of %d episodes had not ended after %s frames, and were capped there "
                "(evaluate.max_frames).",
                *(score.capped, len(episodes), f"{self.max_frames:,}"),
            )
        for name in self.factory.config.metrics:
            if episodes and not score.reported[name]:
                logger.warning("env.metrics names %s, but no episode's info held it.", name)
        return score


@contextlib.contextmanager
def open_evaluation_envs(
    config: RunConfig,
    spaces: Spaces,
    tick: Callable[[], None],
    players: Mapping[str, PolicySource] | None = None,
) -> Iterator[EvaluationEnvs]:
    """`players` are those of the fixed players that are already loaded."""
    env, rules = config.evaluation_env, config.evaluate
    factory = factory_of(env, spaces.version, players)
    count = 1 if env.parallel == "none" else env.count
    if factory.is_batched:  # these are then for the gate, and for episodes outside any block
        count = min(count, usable_cores())
    with open_vec_env(factory, count, tick) as envs, open_blocks(factory, spaces, tick) as blocks:
        found = envs.spaces
        found.require_same(spaces, "the policy")
        if OBSERVATION in found.kept_normalizers:
            warn_of_a_kept_normalizer()
        if config.evaluator:
            found.require_task((spaces.tasks or 1) - 1, "evaluate.env")
        cap = rules.max_frames or envs.time_limit() or _CAP_WITHOUT_A_TIME_LIMIT
        yield EvaluationEnvs(factory, envs, spaces, rules.deterministic, cap, tick, blocks)


def open_blocks(
    factory: Factory, spaces: Spaces, tick: Callable[[], None]
) -> contextlib.AbstractContextManager[BlockPlayer | None]:
    if not factory.is_batched:
        return contextlib.nullcontext()
    return contextlib.closing(BlockPlayer(factory, spaces, RandomPolicy(spaces), tick))


def warm_evaluation_envs(context: StepContext) -> EvaluationEnvs:
    opening = open_evaluation_envs(context.config, context.spaces, context.tick)
    return context.resources.enter_context(opening)


@functools.cache
def warn_of_a_kept_normalizer() -> None:
    logger.warning(
        "NormalizeObservation stays in, as this policy was trained through it. Its statistics are "
        "in no snapshot and start anew in each scored episode, so the policy may not act as it did "
        "in training. A policy that is trained from scratch now has no such fault."
    )


def fitting_spaces(config: RunConfig, version: int = VERSION) -> Spaces:
    """The environment's spaces, if the agent and the evaluation environment agree with them."""
    with Watchdog(config.stall_seconds, "Building the environment"):
        with open_vec_env(factory_of(config.env, version), 1) as envs:
            spaces = _with_grids_flattened(envs)
            if isinstance(config.agent, StoresFramesOnce):
                spaces = replace(spaces, frame_stacks=_frame_stacks(envs))
        if config.evaluate.env:
            with open_vec_env(factory_of(config.evaluation_env, version), 1) as envs:
                spaces.require_same_for_learning(envs.spaces, "evaluate.env")
    check_agent(config.agent, spaces, config.env.count)
    spaces.require_task(config.rollout.task, "rollout.task")
    if isinstance(config.agent, ChecksMachine) and not config.train.pool:
        config.agent.check_machine(spaces)
    return spaces


def _frame_stacks(envs: VecEnv) -> dict[str, FrameStack]:
    """Plays a few steps, since any wrapper or the simulator itself may stack frames."""
    spaces = envs.spaces
    if not any(map(possible_stacks, spaces.observed)):
        return {}
    player = Player(RandomPolicy(spaces), spaces, False, 32, True, on_crash="replace")
    [episode] = player.play(envs, [EpisodeSpec(episode_seed(0, Purpose.TRAIN, "stacks"))])
    found = {leaf.name: stack_in(leaf, episode["steps"][leaf.name]) for leaf in spaces.observed}
    return {name: stack for name, stack in found.items() if stack}


def _with_grids_flattened(envs: VecEnv) -> Spaces:
    """Only its values tell a grid of codes from a small image. A run stores what they showed."""
    spaces = envs.spaces
    images = {
        leaf: spaces.images[leaf.name] for leaf in spaces.leaves if leaf.name in spaces.images
    }
    small = [leaf for leaf, image in images.items() if may_be_a_grid(leaf, image)]
    if not small or spaces.version == 1 or spaces.named_images is not None:
        return spaces
    first = envs.reset([episode_seed(0, Purpose.TRAIN, "grid")])  # the same for a group's seeds
    grids = [leaf for leaf in small if holds_codes(images[leaf], first[leaf.name])]
    kept = [leaf.name for leaf in images if leaf not in grids]
    return replace(spaces, named_images=kept) if grids else spaces
