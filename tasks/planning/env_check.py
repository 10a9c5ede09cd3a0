"""The environment check: playing a config's environments briefly, before a run is created."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from rollyard.agents.capabilities import encoder_of, relabels_goals
from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.agents.nn.user_encoder import UserEncoder
from rollyard.core.errors import EnvError, InputError
from rollyard.core.protocols import Episode
from rollyard.core.seeds import Purpose, episode_seed, generator
from rollyard.envs import recorded_episodes
from rollyard.envs.config import VERSION
from rollyard.envs.goals import require_goal_rewards
from rollyard.envs.joint_policy import policy_spaces
from rollyard.envs.player import EpisodeSpec, Player
from rollyard.envs.rendering import warn_of_two_pygames
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import VecEnv, open_vec_env
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies import devices, env_dependencies, input_files
from rollyard.tasks.dependencies.env_dependencies import Discovery, discover, environments
from rollyard.tasks.evaluation.environments import fitting_spaces
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.planning import single_instance
from rollyard.tasks.planning.multi_agent_check import require_meaningful_scores
from rollyard.tasks.planning.scaling_summary import report_removed_wrappers
from rollyard.tasks.players.fixed_players import factory_of
from rollyard.tasks.records import array_trees

logger = logging.getLogger(__name__)
_FRAMES, _FRAMES_FOR_GOALS = 4, 100
_SECONDS_TO_AN_END, _STEPS_TO_AN_END = 10, 100_000


@dataclass(frozen=True)
class EnvCheck:
    """What the environment check has found."""

    spaces: Spaces
    repeatable: bool
    inputs: dict[str, str]
    """Checksums of the files that the arguments name, less those that the environment writes."""
    discoveries: dict[str, Discovery]
    is_single_instance: bool


def check_environments(config: RunConfig, version: int = VERSION) -> EnvCheck:
    """Play the same few steps in two new environments and compare them, and then whole episodes."""
    single_instance.require_fit(config)
    warn_of_two_pygames()
    before = input_files.named_inputs(config)
    named = {key: env_dependencies.from_config(env) for key, env in environments(config).items()}
    spaces = fitting_spaces(config, version)
    report_removed_wrappers(config.agent, spaces)
    try:
        repeatable = _repeats(config, spaces, version)
    except (EnvError, InputError) as error:
        config = single_instance.diagnosed(config, version, error)
        repeatable = _repeats(config, spaces, version)
    if relabels_goals(config.agent):
        _try_goals(config, spaces)
    if spaces.agents:
        require_meaningful_scores(config, spaces)
    if encoder := encoder_of(config.agent):
        devices.choose_threads(config, None)  # which the first call of Keras fixes
        for own in policy_spaces(spaces):
            UserEncoder.built(encoder, own)
    _warn_if_too_short(config)
    discoveries = {key: discover(config, key, spaces, known) for key, known in named.items()}
    repeatable &= all(found.repeatable for found in discoveries.values())
    outputs = {path for found in discoveries.values() for path in found.dependencies.outputs}
    unchanged = sorted(before.items() & input_files.named_inputs(config).items())
    inputs = {path: checksum for path, checksum in unchanged if path not in outputs}
    return EnvCheck(spaces, repeatable, inputs, discoveries, bool(config.env.single_instance))


def _repeats(config: RunConfig, spaces: Spaces, version: int) -> bool:
    """The two take turns, as in training, so that a generator which they share shows too."""
    task = 0 if config.evaluator else None
    game = EpisodeSpec(episode_seed(config.seed, Purpose.TRAIN, "trial"), task)
    with (
        Watchdog(config.stall_seconds, "Trying the environment") as watchdog,
        open_vec_env(factory_of(config.env, version), 2, watchdog.beat) as envs,
    ):
        player = Player(
            RandomPolicy(spaces), spaces, False, _FRAMES, True, watchdog.beat, "replace"
        )
        first, second = player.play(envs, [game, game])
        repeatable = array_trees.pack(first["steps"]) == array_trees.pack(second["steps"])
        _try_set_state(envs, spaces, first, compare=repeatable and first["capped"])
    return repeatable


def _try_goals(config: RunConfig, spaces: Spaces) -> None:
    if config.env.action_repeat > 1:
        raise InputError(
            "agent.her: compute_reward gives one frame's reward, so leave env.action_repeat at 1."
        )
    spec = EpisodeSpec(episode_seed(config.seed, Purpose.TRAIN, "trial"))
    with env_dependencies.open_env(config, config.env, spaces, "Trying goals") as (envs, beat):
        player = Player(
            RandomPolicy(spaces), spaces, False, _FRAMES_FOR_GOALS, True, beat, "replace"
        )
        require_goal_rewards(envs, next(player.play(envs, [spec]))["steps"])


def play_to_an_end(config: RunConfig, spaces: Spaces) -> None:
    """Play a random episode to its end, and reset. Only `check` spends the seconds on this."""
    task = 0 if config.evaluator else None
    for env in environments(config).values():
        if env.restore != "reset":  # it may be hardware
            with env_dependencies.open_env(config, env, spaces, "Playing an episode") as opened:
                _play_one_episode(*opened, episode_seed(config.seed, Purpose.TRAIN, "trial"), task)


def _play_one_episode(envs: VecEnv, beat: Callable[[], None], seed: int, task: int | None) -> None:
    budget = recorded_episodes.StepBudget(_STEPS_TO_AN_END, _SECONDS_TO_AN_END, beat)
    episode = recorded_episodes.record(envs, RandomPolicy(envs.spaces), seed, task, budget.goes_on)
    if episode["has_ended"]:
        envs.reset([seed], [0])
    else:
        logger.warning(
            "An episode of %s had not ended after %s random steps, so its end was not checked.",
            *(envs.config.id, f"{budget.steps:,}"),
        )


def _try_set_state(envs: VecEnv, spaces: Spaces, played: Episode, compare: bool) -> None:
    """Carry the first environment's state to a new one, as a resume would, and step both."""
    advice = "Correct get_state and set_state, or set env.restore=replay."
    saved = array_trees.unpack(array_trees.pack(envs.state([0])))
    if saved[0]["env"] is None:
        return
    expected = _next_steps(envs, 0, spaces, played) if compare else None
    last = envs.num_envs - 1
    if not last:  # there may be no second one
        envs.renew([last])
    try:
        is_restored = envs.restore(saved, [last])[0]
    except EnvError as error:
        raise InputError(f"set_state failed: {str(error).splitlines()[-1]}. {advice}") from None
    if is_restored and compare and _next_steps(envs, last, spaces, played) != expected:
        raise InputError(f"After set_state, the environment goes on differently. {advice}")


def _next_steps(envs: VecEnv, index: int, spaces: Spaces, played: Episode) -> list[bytes]:
    policy, rng = RandomPolicy(spaces), generator(0, "trial")
    observation = {leaf.name: played["steps"][leaf.name][-1:] for leaf in spaces.leaves}
    results = []
    for _ in range(_FRAMES):
        action = spaces.actions.to_env(policy.act(observation, {}, rng, False)[0])
        steps = envs.step(action, [index])
        observation, outcome = steps.observation, (steps.reward, steps.terminated, steps.truncated)
        results.append(array_trees.pack([observation, *outcome, steps.frames]))
        if steps.ended:
            break
    return results


def _warn_if_too_short(config: RunConfig) -> None:
    per_update = config.agent.steps_per_update() * config.env.count * config.env.action_repeat
    if config.steps < config.prefill.steps + per_update:
        logger.warning(
            "The first update is at step %s, so steps=%s will learn nothing%s.",
            f"{config.prefill.steps + per_update:,}",
            f"{config.steps:,}",
            " from its own play" if config.prefill.episodes or config.prefill.policy else "",
            extra={"once": True},
        )
