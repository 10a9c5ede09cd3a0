"""Keeps the episodes of an unfinished `evaluate` or `rollout` command, for the same command again.

No run watches the environment here, so each chunk records what its episodes depended on.
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from rollyard.core.errors import RollyardError, StoreError
from rollyard.core.protocols import Arrays, MultiTaskPolicy
from rollyard.envs.fingerprint import code_fingerprint, library_checksums
from rollyard.envs.recorded_episodes import RecordedEpisode, first_difference
from rollyard.infra.stores import Store
from rollyard.tasks.dependencies import env_dependencies, provenance
from rollyard.tasks.evaluation.environments import warm_evaluation_envs
from rollyard.tasks.evaluation.external_players import PlayerAgent
from rollyard.tasks.evaluation.played_episodes import StoredEpisodes
from rollyard.tasks.jobs.context import StepContext
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.commits import Stored
from rollyard.tasks.records.manifests import RECORDING, Chunk, Dependencies
from rollyard.tasks.runs.lease import new_id

logger = logging.getLogger(__name__)
_ENVIRONMENT = "environment.safetensors"
_SAVE_SECONDS, _SAVE_SECONDS_ON_S3 = 1, 5


class CommandEpisodes(StoredEpisodes):
    """Starts with the stored episodes only if the environment is still the one that played them."""

    def __init__(self, context: StepContext, weights: Arrays, folder: Store) -> None:
        self._eval_envs, config = context.warm(warm_evaluation_envs), context.config
        # A controller may depend on anything, so its episodes are never kept.
        is_controller = isinstance(config.agent, PlayerAgent) and config.agent.player.is_controller
        self._env, self._can_save = config.env, not is_controller
        self._known = env_dependencies.from_config(config.env)
        self._versions = (
            code_fingerprint(self._eval_envs.factory)
            | provenance.agent_code(config.agent)
            | provenance.machine()
            | self._known.variables
        )
        self._compared: dict[str, bool] = {}
        self._recording = array_trees.pack(self._record(context, weights))
        super().__init__(
            folder, new_id(), _SAVE_SECONDS if folder.is_directory else _SAVE_SECONDS_ON_S3
        )

    def save(self) -> None:
        if not (self._can_save and self.unsaved):
            return
        env, accesses = self._env, self._eval_envs.accesses()
        self._known = known = env_dependencies.with_accesses(self._known, env, accesses)
        if env_dependencies.read_in_another_version(known, env, accesses) or (
            env_dependencies.changed_files(known)
        ):
            self._can_save = False  # the new episodes may be of either version
            return
        new = set(accesses["libraries"]) - known.libraries.keys()
        libraries = known.libraries | library_checksums(self._eval_envs.factory, new)
        self._known = known.but(libraries=libraries)
        environment = array_trees.pack([self._versions, self._known.model_dump_json()])
        try:
            self.commit({_ENVIRONMENT: environment, RECORDING: self._recording})
        except StoreError as error:  # a snapshot may be evaluated from a store that is read-only
            logger.info("The episodes are not kept for a rerun. %s", error)
            self._can_save = False

    def _is_usable(self, chunk: Stored[Chunk]) -> bool:
        for name, is_same in ((_ENVIRONMENT, self._is_unchanged), (RECORDING, self._repeats)):
            if (checksum := chunk.manifest.files[name].sha256) not in self._compared:
                self._compared[checksum] = is_same(array_trees.unpack(chunk.read(name)))
            if not self._compared[checksum]:
                logger.warning(
                    "An earlier attempt's episodes are played again: the environment or the "
                    "machine has changed since, or the environment does not repeat."
                )
                return False
        return True

    def _is_unchanged(self, environment: Any) -> bool:
        versions, then = environment[0], Dependencies.model_validate_json(environment[1])
        return (
            versions == self._versions
            and self._known.files.keys() <= {*then.files, *then.outputs}
            and not env_dependencies.changed_files(then)
            and library_checksums(self._eval_envs.factory, then.libraries) == then.libraries
        )

    def _repeats(self, recording: list[RecordedEpisode]) -> bool:
        return not first_difference(self._eval_envs.envs, recording, self._eval_envs.tick)

    def _record(self, context: StepContext, weights: Arrays) -> list[RecordedEpisode]:
        if self._env.restore == "reset" or not self._can_save:  # the first may be hardware
            return []
        policy, task = context.config.agent.policy(context.spaces, weights), None
        if isinstance(policy, MultiTaskPolicy) and policy.tasks:
            policy = policy.for_task(task := policy.tasks[0])
        return env_dependencies.sample_episodes(self._eval_envs.envs, policy, task, context.tick)


@contextlib.contextmanager
def saving_on_failure(played: CommandEpisodes, context: StepContext) -> Iterator[None]:
    """Environments in other threads or processes may not answer, and lose their last second."""
    try:
        yield
    except (RollyardError, KeyboardInterrupt):
        if context.config.env.parallel == "none" and not context.config.env.python:
            with contextlib.suppress(RollyardError):  # the first error is the one to report
                played.save()
        raise
