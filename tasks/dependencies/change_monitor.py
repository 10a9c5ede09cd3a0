"""Noticing that an environment changes, or does not repeat, while its run is live."""

import logging
from collections.abc import Callable
from pathlib import Path

from rollyard.core.errors import DamagedError
from rollyard.core.protocols import Episode
from rollyard.envs.factory import Factory
from rollyard.envs.fingerprint import library_checksums, source_paths
from rollyard.envs.portable.checksums import checksum
from rollyard.envs.portable.file_accesses import Accesses
from rollyard.envs.portable.main_code import PREFIX
from rollyard.envs.recorded_episodes import Difference, RecordedEpisode, first_difference, recorded
from rollyard.envs.vec_env import VecEnv
from rollyard.tasks.dependencies import env_dependencies, input_files, provenance
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.records.manifests import CHANGED, TRAINING
from rollyard.tasks.runs.state import RunState

logger = logging.getLogger(__name__)
_REPLAY_SECONDS = 1.0


class Monitor:
    """Checks a job's environments at each checkpoint, and whenever it has scored a policy."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._envs = env_dependencies.environments(job.config)
        self._scoring = env_dependencies.scoring_key(job.config)
        self._sources = {
            name: Path(path)
            for env in self._envs.values()
            for name, path in source_paths(Factory.of(env)).items()
        }
        self._libraries: dict[str, dict[str, str]] = {key: {} for key in self._envs}
        self._variables = env_dependencies.variable_checksums(self._envs[TRAINING])
        self._recording: list[RecordedEpisode] | None = None

    def versions(self, accesses: Accesses | None = None) -> dict[str, str]:
        """Return checksums of the libraries and variables that this process trains with."""
        known = self._job.run.state.dependencies.get(TRAINING)
        names = [*(known.libraries if known else ()), *(accesses["libraries"] if accesses else ())]
        libraries = self._library_checksums(TRAINING, names)
        return libraries | {
            name: checksum
            for name, checksum in self._variables.items()
            if not name.startswith(PREFIX) or (known and name in known.variables)  # or an output
        }

    def check(self, envs: VecEnv) -> None:
        """Compare the scoring environment with its record, and commit what has changed."""
        difference = self._replay(envs, self._random_episodes())
        self._check_files(envs)
        if difference and difference.is_random:
            self._note_randomness()
        elif difference and not (difference.is_rounding and self._may_round_differently()):
            self._note_deviation(difference)

    def after_scoring(self, envs: VecEnv, played: Episode | None) -> list[RecordedEpisode]:
        """Return the episodes that are known to repeat, including the one just `played`."""
        job = self._job
        changes = job.run.state.changes
        own = [recorded(played["outcome"]["seed"], played["steps"], job.spaces)] if played else []
        difference = self._replay(envs, own)
        self._check_files(envs)
        known = job.run.state.dependencies.get(self._scoring)
        if not known or not known.recording or job.run.state.changes != changes:
            return []
        if difference:
            self._note_randomness()
            return []
        is_unchanged = known.deviation is None and not known.changed_while_live
        return [*(self._random_episodes() if is_unchanged else []), *own]

    def _may_round_differently(self) -> bool:
        known = self._job.run.state.dependencies[self._scoring]
        libraries = self._library_checksums(self._scoring, list(known.libraries))
        return known.cpu != provenance.cpu() or bool(known.libraries.items() - libraries.items())

    def _check_files(self, envs: VecEnv) -> None:
        self._job.record(self.compare_files(self._scoring, envs.accesses()))

    def compare_files(self, key: str, accesses: Accesses) -> Callable[[RunState], RunState]:
        """Take the checksums once, and return a transition that also fits a newer state."""
        job, env = self._job, self._envs[key]
        state = job.run.state
        if not (known := state.dependencies.get(key)):
            return lambda state: state
        now = env_dependencies.with_accesses(known, env, accesses)
        found = env_dependencies.changed_files(now)
        changed = {p: c for p, c in found.items() if p not in state.outputs}
        # Native code writes unseen. A named file that nothing was seen to read is such an output.
        outputs = [] if state.checkpoints else [path for path in now.unopened if path in changed]
        for path in outputs:
            logger.info("%s changes while the run goes on, so it is not tracked as an input.", path)
            del changed[path]
        for path in env_dependencies.read_in_another_version(now, env, accesses):
            changed.setdefault(path, now.files[path])
        # A loaded module stays as it is, so scores remain comparable unless a replay differs.
        modules = [path for path in changed if path.endswith(".py")]
        data = {path: CHANGED + changed[path] for path in changed if path not in modules}
        modules += [n for n, path in self._sources.items() if checksum(path) != state.code.get(n)]
        reasons = [f"{path} changed while the run was live" for path in [*data, *modules]]
        for reason in reasons:
            if reason not in state.inexact:
                logger.warning("%s. The run is no longer exact.", reason)
        libraries = self._library_checksums(key, accesses["libraries"])
        if new := now.files.keys() - known.files.keys():
            storable = input_files.storable(state.files | now.files, [env])
            input_files.keep(storable, job.run.folder, new)

        def transition(state: RunState) -> RunState:
            own = env_dependencies.with_accesses(state.dependencies[key], env, accesses)
            own = env_dependencies.without_outputs(own, outputs)
            fresh = {p: c for p, c in data.items() if own.files.get(p, c) != c}
            own = own.but(files=own.files | fresh, libraries=libraries | own.libraries)
            state = state.update_dependencies(key, own).mark_inexact(*reasons)
            if fresh:
                state = state.outdate_scores()
            return state if state.checkpoints else state.drop_inputs(own.outputs)

        return transition

    def _replay(self, envs: VecEnv, episodes: list[RecordedEpisode]) -> Difference | None:
        job = self._job
        known = job.run.state.dependencies.get(self._scoring)
        if not known or not known.recording or self._envs[self._scoring].restore == "reset":
            return None
        return first_difference(envs, episodes, job.tick, _REPLAY_SECONDS)

    def _random_episodes(self) -> list[RecordedEpisode]:
        run = self._job.run
        if self._recording is None:
            self._recording = []
            try:
                if known := run.state.dependencies.get(self._scoring):
                    self._recording = env_dependencies.recording_of(known, run.folder)
            except DamagedError as error:
                logger.warning("%s Its episodes are not replayed.", error)
        return self._recording

    def _note_randomness(self) -> None:
        key = self._scoring
        env_dependencies.warn_of_randomness(self._envs[key])

        def noted(state: RunState) -> RunState:
            own = state.dependencies[key].but(recording=None)
            return state.update_dependencies(key, own).mark_inexact(env_dependencies.UNREPEATABLE)

        self._job.record(noted)

    def _note_deviation(self, difference: Difference) -> None:
        key, state = self._scoring, self._job.run.state
        known = state.dependencies[key]
        if known.deviation == difference.found:
            return
        reasons = []
        if not known.changed_while_live:  # or else the file has been named
            reasons = [f"what {self._envs[key].id} does changed while the run was live"]
            logger.warning("%s (first at %s). The run is no longer exact.", reasons[0], difference)

        def noted(state: RunState) -> RunState:
            own = state.dependencies[key].but(deviation=difference.found)
            return state.update_dependencies(key, own).mark_inexact(*reasons).outdate_scores()

        self._job.record(noted)

    def _library_checksums(self, key: str, names: list[str]) -> dict[str, str]:
        """Take each checksum only once, as a library stays the same once it is loaded."""
        taken = self._libraries[key]
        taken |= library_checksums(Factory.of(self._envs[key]), set(names) - taken.keys())
        return dict(taken)
