"""Checks `prefill.episodes` and `prefill.policy`, before a run is created or resumed."""

import functools
import logging
from dataclasses import dataclass, field

from rollyard.agents.capabilities import LearnsFromActors, LearnsFromDemonstrations
from rollyard.core.errors import InputError
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.envs.player import EpisodeSpec, Player
from rollyard.envs.portable import file_accesses
from rollyard.envs.portable.checksums import entry_checksum
from rollyard.envs.portable.normalizers import OBSERVATION
from rollyard.envs.portable.unseeded_state import watching_global_draws
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies.changes_on_resume import listed
from rollyard.tasks.dependencies.env_dependencies import open_env
from rollyard.tasks.planning.env_check import EnvCheck
from rollyard.tasks.planning.single_instance import with_finding
from rollyard.tasks.players.policy_sources import PolicySource, find_policy_source
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.commits import find
from rollyard.tasks.records.imported_episodes import checked_episodes, find_episodes
from rollyard.tasks.records.manifests import Prefill
from rollyard.tasks.runs.run import Run
from rollyard.tasks.training.demonstrations import (
    EPISODES_KEY,
    POLICY_KEY,
    about,
    changed_sources,
    controller_variables,
    require_room,
)

logger = logging.getLogger(__name__)
_FRAMES = 100
_UNREPEATABLE = "prefill.policy draws random numbers without a seed"


@dataclass(frozen=True)
class DemonstrationCheck:
    checksums: dict[str, str] = field(default_factory=dict)
    """Of each source by its key, and of a controller's files and variables by their names."""
    inexact: list[str] = field(default_factory=list)


def require_use(config: RunConfig) -> None:
    """Refuse demonstrations that the agent would not learn from, or their lack if it needs some."""
    given = {EPISODES_KEY: config.prefill.episodes, POLICY_KEY: config.prefill.policy}
    keys, agent = [key for key, value in given.items() if value], config.agent
    is_off_policy = isinstance(agent, LearnsFromActors) and agent.actor_mode() == "asynchronous"
    if keys and config.env.lives and is_off_policy:
        raise InputError(
            f"env.lives: the episodes of {keys[0]} do not mark lost lives, so {agent.kind} would "
            "learn other values from them than from its own play. Set env.lives=null."
        )
    if isinstance(agent, LearnsFromDemonstrations):
        agent.check_demonstrations(bool(keys))
    elif keys:
        raise InputError(
            f"{keys[0]}: {agent.kind} would learn nothing from these episodes. Remove the key, or "
            "choose another agent.kind."
        )


def check_demonstrations(config: RunConfig, env: EnvCheck, store: Store) -> DemonstrationCheck:
    """Read an episode of `prefill.episodes`, and play a few steps with `prefill.policy`."""
    config, spaces = with_finding(config, env.is_single_instance), env.spaces
    key = POLICY_KEY if config.prefill.policy else config.prefill.episodes and EPISODES_KEY
    if key and OBSERVATION in spaces.kept_normalizers:
        raise InputError(
            f"{key}: init_from was trained behind a NormalizeObservation, which this run has to "
            "keep, so demonstrations would not see the environment's own observations. Remove "
            "one of the two keys."
        )
    checksums, inexact = {}, []
    frames = config.prefill.steps if config.prefill.policy else 0
    if config.prefill.episodes:
        with about(EPISODES_KEY):
            episodes = find_episodes(config.prefill.episodes)
            next(checked_episodes(episodes, 0, spaces))  # the prefill checks the others
            checksums[EPISODES_KEY] = episodes.checksum()
        frames += episodes.known_steps * config.env.action_repeat
    if not config.train.pool:  # training checks again, on its own machine and with the exact count
        require_room(config, spaces, frames)
    if name := config.prefill.policy:
        with about(POLICY_KEY):
            source = find_policy_source(name, store)
            log = file_accesses.log_of(name.partition(":")[0], POLICY_KEY)
            variables = controller_variables(name)
            if not _plays_alike_twice(config, spaces, source, log) and env.repeatable:
                logger.warning("%s, so this run cannot be repeated exactly.", _UNREPEATABLE)
                inexact.append(_UNREPEATABLE)
            checksums |= {POLICY_KEY: source.checksum} | _files_read(log)
            # A variable that playing has changed is the controller's state, and no setting.
            checksums |= dict(sorted(variables.items() & controller_variables(name).items()))
    return DemonstrationCheck(checksums, inexact)


def require_unchanged(run: Run, accept_changes: bool) -> None:
    """Refuse to resume once a source has changed, unless the user accepts the run's own copy."""
    has_a_copy = bool(run.manifest.demonstrations and find(run.folder / "prefill", Prefill))
    if not (has_a_copy and accept_changes) and (changed := changed_sources(run)):
        going_on = ", or --accept-changes to go on with the episodes that it has stored"
        raise InputError(
            f"The demonstrations of {run.name} have changed since it began: {listed(changed)}. "
            f"Add --fresh to start anew (the old run is kept){going_on * has_a_copy}."
        )


def _plays_alike_twice(
    config: RunConfig, spaces: Spaces, source: PolicySource, log: file_accesses.AccessLog
) -> bool:
    policy = log.call(functools.partial(source.policy, spaces), config.env.action_repeat)
    with open_env(config, config.env, spaces, f"Trying {POLICY_KEY}") as (envs, beat):
        player = Player(policy, spaces, source.deterministic, _FRAMES, True, beat)

        def repeats() -> bool:
            frames = 0
            while frames < _FRAMES:
                spec = EpisodeSpec(episode_seed(config.seed, Purpose.TRAIN, "trial", frames))
                first, second = log.call(list, player.play(envs, [spec, spec]))
                if array_trees.pack(first["steps"]) != array_trees.pack(second["steps"]):
                    return False
                frames += first["outcome"]["frames"]
            return True

        is_alike, has_drawn = watching_global_draws(repeats)
    return is_alike and not has_drawn


def _files_read(log: file_accesses.AccessLog) -> dict[str, str]:
    read = {path: versions[-1] for path, versions in log.report(())["read"].items()}
    if outdated := [path for path, then in read.items() if entry_checksum(path) != then]:
        raise InputError(f"{listed(outdated)} changed after it was loaded. Restart Python.")
    return read
