"""A run in a store: its log, its checkpoints, its evaluations and the ranking of its snapshots."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from typing_extensions import TypedDict

from rollyard.core.errors import DamagedError, SupersededError
from rollyard.infra.stores import Store, at_once, open_store
from rollyard.tasks.config.loading import validate
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.records.append_log import AppendLog
from rollyard.tasks.records.caches import REPORT_CACHE, SUMMARY_CACHE, CachedEvaluations, read_cache
from rollyard.tasks.records.commits import Link, M, Stored, digest, find, load
from rollyard.tasks.records.manifests import Checkpoint, Evaluation, RunManifest
from rollyard.tasks.records.scores import Score, count_text, total_reported
from rollyard.tasks.runs.lease import Attempt, Leased
from rollyard.tasks.runs.state import RunState

logger = logging.getLogger(__name__)
_PATIENCE_AT_START = 30  # seconds, until the run's own `outage_seconds` has been read
_MANY_EVALUATIONS = 30


@dataclass
class Run(Leased[RunState]):
    """A run's folder in a store. It keeps what it has read, until `refresh` or `reopened`."""

    name: str
    folder: Store
    _evaluations: dict[str, Evaluation] = field(default_factory=dict)
    _config: tuple[dict[str, Any], RunConfig] | None = None

    @functools.cached_property
    def stored_manifest(self) -> Stored[RunManifest]:
        return load(self.folder, RunManifest)

    @property
    def manifest(self) -> RunManifest:
        return self.stored_manifest.manifest

    @functools.cached_property
    def log(self) -> AppendLog[RunState]:
        return AppendLog(self.folder / "log", RunState)

    @property
    def state(self) -> RunState:
        """The newest log entry that has been read."""
        return self.log.head or RunState.before_first_claim(self.manifest)

    @property
    def config(self) -> RunConfig:
        plain = self.state.config
        if self._config is None or self._config[0] is not plain:
            self._config = (plain, validate(plain))
        return self._config[1]

    def reopened(self, patience: float) -> "Run":
        """Open the run again, for another thread or to wait `patience` seconds in an outage."""
        return Run(self.name, replace(self.folder, patience=patience))

    def update(self, transition: Callable[[RunState], RunState]) -> None:
        """Commit a transition. A completed run that changes loses its cached summary."""
        was_completed = False

        def uncaching(state: RunState) -> RunState:
            nonlocal was_completed
            changed = transition(state)
            if was_completed := state.status == "completed" and changed != state:
                self.folder.delete(SUMMARY_CACHE)
            return changed

        super().update(uncaching)
        if was_completed:  # the run's last parent may have written it meanwhile
            self.folder.delete(SUMMARY_CACHE)

    def claim_job(self, job_id: str) -> str:
        """Become the one process that does a job, and return this attempt's id."""
        attempt = Attempt.new()
        self.update(lambda state: state.claim_job(job_id, attempt))
        if not self.state.job_of(attempt.id):
            self.state.raise_if_ended()
            raise SupersededError(f"{self.name} no longer needs this job.")
        return attempt.id

    def link(self, stored: Stored[Any]) -> Link:
        return Link(path=str(self.folder.key_of(stored.folder.uri)), sha256=stored.sha256)

    def follow(self, link: Link, kind: type[M]) -> Stored[M]:
        return load(self.folder / link.path, kind, link.sha256)

    def newest_checkpoint(self) -> Checkpoint | None:
        """Return the newest checkpoint whose manifest can be read. Its files are not checked."""
        for link in reversed(self.state.checkpoints):
            try:
                return self.follow(link, Checkpoint).manifest
            except DamagedError as error:
                current = self.reopened(self.folder.patience)
                if link not in current.state.checkpoints:  # retention has removed it meanwhile
                    return current.newest_checkpoint()
                logger.warning("%s", error)
        return None

    def conditions(self) -> str:
        """Return a checksum of all that must be equal for two evaluations to compare."""
        config, state = self.config, self.state
        rules: list[object] = [config.evaluate.deterministic, config.evaluate.max_frames]
        if config.evaluator:
            rules.append(config.evaluate.adaptation.model_dump())
        env = config.evaluation_env.learning_keys(defaults=False)
        return digest([env, rules, state.code, state.inputs, *filter(None, [state.changes])])

    def recall(self, cache: CachedEvaluations) -> None:
        """Take from a cache the evaluations that cannot have changed, instead of reading each."""
        self._evaluations |= cache.settled_evaluations

    def evaluations(self, names: list[str] | None = None) -> dict[str, Evaluation]:
        """Return the evaluations by their snapshots' names, in step order: all, or `names`."""
        folder = self.folder / "evaluations"

        def read(name: str) -> None:
            try:
                if found := find(folder / name, Evaluation):
                    self._evaluations[name] = found.manifest
            except DamagedError as error:
                logger.warning("%s It is left out.", error)

        wanted = folder.names() if names is None else names
        is_long = names is None and len({*wanted} - self._evaluations.keys()) > _MANY_EVALUATIONS
        if is_long and (cache := read_cache(self.folder, REPORT_CACHE, CachedEvaluations)):
            self.recall(cache)
        unread = [name for name in wanted if name not in self._evaluations]
        if names is None:
            at_once(read, unread)
        else:  # a job asks for a few: in its own thread, a signal can end a wait for the store
            for name in unread:
                read(name)
        known = [(name, self._evaluations[name]) for name in wanted if name in self._evaluations]
        return dict(sorted(known, key=lambda item: (item[1].step, item[1].time)))

    def scores(self, names: list[str] | None = None) -> dict[str, Score]:
        """Return the evaluations' scores, under today's `env.metrics`."""
        metrics = self.config.evaluation_env.metrics
        return {name: e.score_under(metrics) for name, e in self.evaluations(names).items()}

    def why_chosen_by_return(self) -> str | None:
        """Explain why the return chooses the best snapshot, if episodes lack `evaluate.metric`.

        One such evaluation is enough. Ranking only that one last would favour the snapshots that
        always report the metric, which for the speed of a crash are the worst.
        """
        name = self.config.evaluate.metric
        metric = self.config.evaluation_env.metrics.get(name)
        if metric is None or metric.missing is not None:
            return None
        if self.state.status == "completed" and self.state.format < 5:
            return None  # the metric did choose, and the run's score is of that snapshot
        conditions = self.conditions()
        comparable = [n for n, e in self.evaluations().items() if e.conditions == conditions]
        scores = [score for score in self.scores(comparable).values() if name in score.metrics]
        if not (count := count_text(total_reported(scores), name)):
            return None
        return (
            f"Evaluations reported {name} {count}, so return chooses the best snapshot. "
            f"Say what its absence means, as in env.metrics.{name}.missing=0."
        )

    def ranking(self) -> list[str]:
        """Return the kept snapshots' names, best first. Of equals, the one trained longer wins."""
        rules, conditions = self.config.evaluate, self.conditions()
        evaluations = self.evaluations((self.folder / "snapshots").names())
        scores, metric, goal = self.scores(list(evaluations)), rules.metric, rules.goal
        if self.why_chosen_by_return():
            metric, goal = "return", "max"

        def signed_mean(name: str, metric: str, sign: int) -> float | None:
            """An episode that crashed counts as the worst one of any comparable evaluation."""
            worst = 0.0
            if scores[name].crashed:
                own = evaluations[name].conditions
                rivals = [scores[n] for n, e in evaluations.items() if e.conditions == own]
                values = [x for score in rivals for x in score.columns().get(metric, ())]
                worst = sign * min((sign * x for x in values if x is not None), default=0)
            mean = scores[name].cautious_mean(metric, worst)
            return None if mean is None else sign * mean

        def merit(name: str) -> tuple[bool, bool, float, float, int]:
            evaluation = evaluations[name]
            mean = signed_mean(name, metric, 1 if goal == "max" else -1)
            by_return = signed_mean(name, "return", 1)
            comparable = evaluation.conditions == conditions
            return comparable, mean is not None, mean or 0, by_return or 0, evaluation.step

        return sorted(evaluations, key=merit, reverse=True)


class RunHandle(TypedDict):
    """All that a flow needs to work on a run. The rest is in the store."""

    run: str
    uri: str
    attempt: str
    """The id of the parent's attempt, or of a job's `JobSpec`."""


def open_run_handle(handle: RunHandle) -> Run:
    return Run(handle["run"], open_store(handle["uri"])).reopened(_PATIENCE_AT_START)
