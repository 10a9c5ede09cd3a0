"""Before a resume: comparing a run's environments with what the run has recorded of them."""

import io
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from rollyard.core.errors import DamagedError, EnvError, InputError, NonFiniteError
from rollyard.envs import recorded_episodes
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.fingerprint import library_checksums, main_constants
from rollyard.envs.recorded_episodes import Difference, RecordedEpisode
from rollyard.envs.spaces import Spaces
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies import bundles, env_dependencies, provenance
from rollyard.tasks.dependencies.provenance import differing_in_common, training_code
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.commits import digest, load
from rollyard.tasks.records.manifests import RECORDING, Dependencies, Rollout, Snapshot
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)
_SECONDS = 2.0
_MOST_NAMES = 10


@dataclass
class ChangeReview:
    """The changes that were found, by what the user has to do about them."""

    edits: list[str] = field(default_factory=list)
    """The files and variables whose change the user has to accept."""
    deviations: list[str] = field(default_factory=list)
    """The changes that only a replay has shown, which the user has to accept too."""
    upgrades: list[str] = field(default_factory=list)
    """The changes that need no consent, but after which earlier scores no longer hold."""
    doubts: list[str] = field(default_factory=list)
    """Further reasons why the run is not exact, if it goes on."""
    outputs: set[str] = field(default_factory=set)
    """The files that the environments are known to write."""
    cleared: set[str] = field(default_factory=set)
    """Checksums of the records that a replay has confirmed, also for other seeds of a group."""

    def to_accept(self, sources: list[str]) -> list[str]:
        """Return all that the user has to accept, given the changed code and named inputs."""
        return sorted({*sources, *self.edits}) or self.deviations


def review(
    run: Run, config: RunConfig, spaces: Spaces, accept_changes: bool, sibling: ChangeReview
) -> ChangeReview:
    """Compare each environment with its record, and replay its episodes. This writes nothing."""
    found = ChangeReview(outputs=run.state.outputs | sibling.outputs, cleared=set(sibling.cleared))
    changed = differing_in_common(run.state.agent_code, training_code(config))
    mutable = sorted(provenance.mutable_variables(config).intersection(changed))
    found.edits += [name for name in changed if name not in mutable]
    for key, env in env_dependencies.environments(config).items():
        known = run.state.dependencies.get(key)
        is_scoring = key == env_dependencies.scoring_key(config)
        settings = env_dependencies.settings_of(env)
        if is_scoring and settings != env_dependencies.settings_of(run.config.evaluation_env):
            is_scoring = False  # the scored episodes were played in another environment
        if known.settings == settings if known else is_scoring:
            comparison = _EnvComparison(run, config, env, spaces, known, is_scoring, found)
            comparison.make(accept_changes)
    if mutable:
        logger.warning(
            "Changed since %s last started: %s. Further training is not exact.",
            *(run.name, listed(mutable)),
        )
        found.doubts.append(f"it resumed with a change in: {listed(mutable)}")
    return found


def is_handed_over(run: Run) -> bool:
    """Whether a pool is about to begin the run, so that the pool's libraries count."""
    has_begun = run.state.checkpoints or any(job.attempt for job in run.state.jobs)
    return bundles.is_in_a_copy() and not has_begun and not (run.folder / "prefill").names()


def listed(names: list[str]) -> str:
    """Join names for a message, with a count in place of all but the first ten."""
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def behaviour(env: EnvConfig, difference: Difference | None, suspects: list[str]) -> str:
    """Describe, for a message, a change that only a replay has shown."""
    place = f" (first at {difference})" if difference else ""
    used = env_dependencies.variables_of(env)
    if suspects:
        return f"{', '.join(suspects)}, and so what {env.id} does{place}"
    return f"what {env.id} does{place}" + (f", perhaps through {', '.join(used)}" if used else "")


class _EnvComparison:
    """Compares one environment with its record, and adds the changes to `review`.

    A run from before format 5 has no record, so only a replay of its rollout can show a change.
    """

    def __init__(
        self,
        run: Run,
        config: RunConfig,
        env: EnvConfig,
        spaces: Spaces,
        known: Dependencies | None,
        is_scoring: bool,
        review: ChangeReview,
    ) -> None:
        self._run, self._config, self._env, self._spaces = run, config, env, spaces
        self._is_recorded, self._is_scoring, self._review = known is not None, is_scoring, review
        self._known = self._now = known or Dependencies(settings="")
        has_episodes = self._known.recording if known else run.state.rollout
        self._replays = bool(has_episodes) and env.restore != "reset"

    def make(self, accept_changes: bool) -> None:
        review, env, known = self._review, self._env, self._known
        record = digest(known.model_dump(exclude={"files", "unopened", "outputs"}))
        if record in review.cleared or is_handed_over(self._run):
            review.edits += self._changed_files()
            return
        installed = library_checksums(Factory.of(env), known.libraries)
        libraries = differing_in_common(known.libraries, installed)
        variables = differing_in_common(known.variables, env_dependencies.variable_checksums(env))
        constants = sorted(main_constants(Factory.of(env)).intersection(variables))
        difference, has_failed = None, False
        try:
            difference = self._replay(math.inf if libraries or variables else _SECONDS)
        except (EnvError, InputError, NonFiniteError) as error:
            if not (
                accept_changes or constants or self._run.state.rollout or self._changed_files()
            ):
                raise
            self._replays, has_failed = False, accept_changes
            logger.warning("%s could not be compared with how it played. %s", env.id, error)
        review.outputs.update(self._now.outputs)
        review.edits += (files := self._changed_files())
        if difference and difference.is_random:
            review.doubts.append(env_dependencies.UNREPEATABLE)
            difference, self._replays = None, False
        if difference and difference.is_rounding and (libraries or not self._was_played_here()):
            difference = None

        if files or constants:
            review.edits += variables
        elif difference or has_failed or self._known.deviation is not None:
            is_upgrade = not variables and (libraries or not self._is_recorded)
            named = behaviour(env, difference, variables + libraries)
            (review.upgrades if is_upgrade else review.deviations).append(named)
        elif variables and not self._replays:
            review.edits += variables
        elif names := variables + libraries:
            logger.warning(
                "Changed since %s began: %s. %s",
                *(self._run.name, ", ".join(names)),
                "Its recorded episodes play as they did."
                if self._replays
                else "No episode can be replayed to tell whether that matters.",
            )
        elif not review.doubts:
            review.cleared.add(record)

    def _was_played_here(self) -> bool:
        checkpoint = self._run.newest_checkpoint()
        cpus = {self._known.cpu, checkpoint.machine.get("CPU") if checkpoint else self._known.cpu}
        return cpus == {provenance.cpu()} and not self._run.config.placements()

    def _replay(self, seconds: float) -> Difference | None:
        """Replay the episodes, and note the files that the environment uses today."""
        if not self._replays:
            return None
        env = self._env
        opening = env_dependencies.open_env(self._config, env, self._spaces, "Replaying episodes")
        with opening as (envs, beat):
            difference = recorded_episodes.first_difference(envs, self._episodes(), beat, seconds)
            accesses = env_dependencies.current_accesses(envs)
            self._now = env_dependencies.with_accesses(self._known, env, accesses)
        return difference

    def _changed_files(self) -> list[str]:
        known, now = self._known, self._now
        moved = {checksum for path, checksum in now.files.items() if path not in known.files}
        changed = {
            path
            for path, checksum in env_dependencies.changed_files(now).items()
            if path in known.files and (checksum or known.files[path] not in moved)
        }
        return sorted((changed | now.changed_while_live) - self._review.outputs)

    def _episodes(self) -> Iterator[RecordedEpisode]:
        """Yield the random episodes, and then a trained policy's, which reach other states."""
        run = self._run
        try:
            yield from env_dependencies.recording_of(self._known, run.folder)
            if self._is_scoring and run.state.rollout:
                yield from _rolled_out(run, self._spaces)
            elif self._is_scoring:
                yield from _last_evaluated(run)
        except DamagedError as error:
            logger.warning("%s Its episodes are not replayed.", error)


def _rolled_out(run: Run, spaces: Spaces) -> Iterator[RecordedEpisode]:
    assert run.state.rollout
    stored = run.follow(run.state.rollout, Rollout)
    names = sorted(name for name in stored.manifest.files if name.endswith(".npz"))
    for seed, name in zip(stored.manifest.own_seeds, names, strict=False):
        steps = dict(np.load(io.BytesIO(stored.read(name))))
        steps["action"] = spaces.join_actions(steps)
        yield recorded_episodes.recorded(seed, steps, spaces)


def _last_evaluated(run: Run) -> Iterator[RecordedEpisode]:
    evaluations = run.evaluations((run.folder / "snapshots").names()[-1:])
    for name, evaluation in evaluations.items():
        if evaluation.conditions == run.conditions() and RECORDING in evaluation.files:
            snapshot = load(run.folder / "snapshots" / name, Snapshot)
            yield from array_trees.unpack(snapshot.read(RECORDING))
