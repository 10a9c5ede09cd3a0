"""Finds what has changed in an environment since a snapshot was scored in it."""

import logging

from rollyard.envs.config import EnvConfig
from rollyard.envs.fingerprint import code_fingerprint, library_checksums
from rollyard.envs.module_reload import reload_edited
from rollyard.envs.recorded_episodes import first_difference
from rollyard.tasks.dependencies import env_dependencies
from rollyard.tasks.dependencies.changes_on_resume import behaviour, listed
from rollyard.tasks.dependencies.provenance import differing_in_common
from rollyard.tasks.evaluation.environments import EvaluationEnvs
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.commits import Stored
from rollyard.tasks.records.manifests import RECORDING, Dependencies, Snapshot

logger = logging.getLogger(__name__)
_REPLAY_SECONDS = 2.0


class Changes:
    """Warns of each change once. Call `before_playing` first, and `after_playing` at the end."""

    def __init__(
        self, snapshots: dict[str, Stored[Snapshot]], env: EnvConfig, is_other_env: bool = False
    ) -> None:
        """Each key ends the phrase "Changed since ...". `is_other_env` is for other data."""
        reload_edited(env)
        self._snapshots, self._is_other_env = snapshots, is_other_env
        self._recorded = list(filter(None, (s.manifest.dependencies for s in snapshots.values())))
        outputs = [path for known in self._recorded for path in known.outputs]
        self._in_use = env_dependencies.without_outputs(env_dependencies.from_config(env), outputs)
        self.names: list[str] = []
        self.code: dict[str, str] = {}

    @property
    def files(self) -> dict[str, str]:
        """Checksums of the files that the config names, and that the environments have read."""
        return self._in_use.files

    @property
    def data_files(self) -> dict[str, str]:
        """The `files`, but for those that kept changing in the snapshots' runs."""
        live = {path for known in self._recorded for path in known.changed_while_live}
        return {path: checksum for path, checksum in self.files.items() if path not in live}

    @property
    def steady_files(self) -> dict[str, str]:
        """The `files` that are expected to stay as they are.

        Those are the files that did so in the snapshots' runs, and any of other data.
        """
        steady: set[str] = set()
        is_recorded = any(known.settings == self._in_use.settings for known in self._recorded)
        if self._is_other_env and not is_recorded:
            steady = set(self.data_files)
        for known in self._recorded:
            steady |= known.files.keys() - known.changed_while_live
        return {path: checksum for path, checksum in self.files.items() if path in steady}

    def before_playing(self, eval_envs: EvaluationEnvs) -> None:
        env_dependencies.current_accesses(eval_envs.envs)
        self.code, settings = code_fingerprint(eval_envs.factory), self._in_use.settings
        for since, snapshot in self._snapshots.items():
            names = differing_in_common(snapshot.manifest.code, self.code)
            known = snapshot.manifest.dependencies
            if known and known.settings == settings:
                names += _in_the_same_environment(snapshot, known, eval_envs, bool(names))
            self._warn(since, names)

    def after_playing(self, eval_envs: EvaluationEnvs) -> list[str]:
        """Returns the inputs that have changed meanwhile, but for those that always do."""
        env, accesses = eval_envs.factory.config, eval_envs.accesses()
        self._in_use = env_dependencies.with_accesses(self._in_use, env, accesses)
        for since, snapshot in self._snapshots.items():
            if known := snapshot.manifest.dependencies:  # perhaps of another config
                self._warn(since, differing_in_common(known.checksums, self.files))
        changed = {*env_dependencies.changed_files(self._in_use)}
        changed.update(env_dependencies.read_in_another_version(self._in_use, env, accesses))
        unexpected = sorted(changed & self.steady_files.keys())
        self._warn("playing began", unexpected)
        return unexpected

    def _warn(self, since: str, names: list[str]) -> None:
        if new := [name for name in names if name not in self.names]:
            logger.warning("Changed since %s: %s.", since, listed(new))
            self.names += new


def _in_the_same_environment(
    snapshot: Stored[Snapshot], known: Dependencies, eval_envs: EvaluationEnvs, is_explained: bool
) -> list[str]:
    env, envs, difference = eval_envs.factory.config, eval_envs.envs, None
    if RECORDING in snapshot.manifest.files and env.restore != "reset":
        episodes = array_trees.unpack(snapshot.read(RECORDING))
        difference = first_difference(envs, episodes, eval_envs.tick, _REPLAY_SECONDS)
    now = env_dependencies.with_accesses(known, env, env_dependencies.current_accesses(envs))
    files = [path for path in env_dependencies.changed_files(now) if path in known.files]
    libraries = library_checksums(eval_envs.factory, known.libraries)
    variables = env_dependencies.variable_checksums(env)
    others = differing_in_common(known.variables | known.libraries, variables | libraries)
    differs = difference and not (difference.is_random or difference.is_rounding)
    if differs and not (files or is_explained):
        return [behaviour(env, difference, others)]
    return files + others
