"""Compares two policies by playing both in one environment, on the same seeds."""

import itertools
import json
import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from rollyard.core.errors import InputError, suggest
from rollyard.core.protocols import BatchPolicy, Episode, MultiTaskPolicy
from rollyard.core.seeds import Purpose
from rollyard.envs.config import BUILT_IN_METRICS, MetricConfig
from rollyard.envs.fingerprint import code_fingerprint
from rollyard.envs.player import episode_specs
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store
from rollyard.tasks.config.gate import GateConfig, names_a_callable, names_a_model
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies.provenance import differing
from rollyard.tasks.evaluation.callable_policy import CallablePolicy
from rollyard.tasks.evaluation.env_changes import Changes
from rollyard.tasks.evaluation.environments import open_evaluation_envs
from rollyard.tasks.evaluation.rllib_checkpoint import rllibs_folder
from rollyard.tasks.evaluation.standalone import Playable, find_playable, playable
from rollyard.tasks.jobs.progress import report
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.records.commits import Stored, commit, now
from rollyard.tasks.records.heartbeats import Progress
from rollyard.tasks.records.manifests import WEIGHTS, Snapshot
from rollyard.tasks.records.model_registry import (
    COMPARISONS,
    Comparison,
    Decision,
    Model,
    Side,
    find_version,
)
from rollyard.tasks.records.score_ranges import UNKNOWN_ENV, Ranges, ScoreRanges
from rollyard.tasks.records.scores import Score
from rollyard.tasks.registry.gate import observed_ranges
from rollyard.tasks.registry.gate.sequential_test import looks
from rollyard.tasks.registry.gate.verdict import decide, is_final, outside_range, require_showable
from rollyard.tasks.runs.lease import new_id

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Competitor:
    """The candidate or the incumbent, ready to act as it would in production."""

    name: str
    policy: BatchPolicy
    source: Playable | None = None
    """The snapshot that the policy comes from. A callable has none."""
    extremes: ScoreRanges = field(default_factory=ScoreRanges)
    """The extremes of the episodes of its runs."""

    @property
    def weights_sha256(self) -> str | None:
        return self.source.snapshot.manifest.files[WEIGHTS].sha256 if self.source else None

    @property
    def deterministic(self) -> bool:
        return self.source.config.evaluate.deterministic if self.source else True


@dataclass(frozen=True)
class GateEnv:
    """The environment in which both policies play: the one where `snapshot` was evaluated."""

    owner: str
    """The name of that snapshot or its model, for messages."""
    config: RunConfig
    spaces: Spaces
    snapshot: Stored[Snapshot]

    @classmethod
    def of(cls, source: Playable, owner: str) -> Self:
        return cls(owner, source.config, source.spaces, source.snapshot)

    @classmethod
    def of_model(cls, model: Model) -> Self:
        """A model keeps the environment in which its first version was evaluated."""
        return cls.of(playable(model.snapshot(model.versions[0])), f"the model {model.name}")

    def require_same_serving(self, candidate: RunConfig) -> None:
        """Refuses a candidate whose config would serve it otherwise than it is judged here."""
        ours, theirs = self.config.env, candidate.evaluation_env
        for key in ("wrappers", "action_repeat"):
            if getattr(ours, key) != getattr(theirs, key):
                was, now = (json.dumps(env.model_dump(mode="json")[key]) for env in (ours, theirs))
                raise InputError(
                    f"env.{key} is {now}, but {self.owner} is served with {was}. Restore it (for "
                    f"judging alone, as evaluate.env.{key}), or start a new model."
                )

    def for_candidate(self, candidate: RunConfig, spaces: Spaces) -> Self:
        """This environment with the candidate's further metrics and its way to start the env."""
        spaces.require_same(self.spaces, self.owner)
        ours, theirs = self.config.env, candidate.evaluation_env
        keys = differing(ours.learning_keys(), theirs.learning_keys())
        if others := [f"env.{key}" for key in keys if key != "count"]:
            logger.warning(
                "The candidate was made with another %s. It is judged in the environment of %s.",
                *(", ".join(others), self.owner),
            )
        starting = {"python": theirs.python, "parallel": theirs.parallel, "count": theirs.count}
        metrics = theirs.metrics | ours.metrics
        for name, given in theirs.metrics.items():
            if metrics[name] == MetricConfig(reduce=given.reduce):  # it may add `missing`
                metrics[name] = given
        changes = {"metrics": metrics} | ({} if "id" in keys else starting)
        config = self.config.model_copy(update={"env": ours.model_copy(update=changes)})
        return replace(self, config=config)

    def competitor(self, name: str, source: Playable | None, store: Store) -> Competitor:
        """The policy of a snapshot or, without a `source`, the callable of this name."""
        if source is None:
            return Competitor(name, CallablePolicy(name, self.spaces))
        self.spaces.require_same(source.spaces, name)
        policy = source.config.agent.policy(source.spaces, source.snapshot.arrays(WEIGHTS))
        extremes = observed_ranges.of_snapshot(source.snapshot, source.config, store)
        return Competitor(name, policy, source, extremes)


def compare(
    refs: tuple[str, str], store: Store, gate: GateConfig, trust: bool, imports: Sequence[str] = ()
) -> Stored[Comparison]:
    """Compares a candidate with an incumbent, and changes no model. Either may be a callable."""
    if gate.incumbent:
        raise InputError("gate.incumbent is for promote. Give compare the callable as its second.")
    foreign = [ref for ref in refs if rllibs_folder(ref)]
    if imports and not foreign:
        raise InputError("--import is for a checkpoint that RLlib wrote, which neither of them is.")
    names = {ref: ref for ref in refs}
    sources: dict[str, Playable] = {}
    models: list[Model] = []
    for ref in refs:
        if names_a_model(ref):
            model, version = find_version(ref, store)
            names[ref], sources[ref] = model.ref(version), playable(model.snapshot(version))
            models.append(model)
        elif not names_a_callable(ref):
            found = find_playable(ref, store, [], trust, imports if ref in foreign else ())
            names[ref], sources[ref] = found.name, found
    if not sources:
        raise InputError("Callables name no environment, so one of the two must be a snapshot.")

    first, last = (list(sources.values())[end] for end in (0, -1))
    gate_env = GateEnv.of_model(models[-1]) if models else GateEnv.of(last, last.name)
    gate_env = gate_env.for_candidate(first.config, first.spaces)
    candidate, incumbent = (
        gate_env.competitor(names[ref], sources.get(ref), store) for ref in refs
    )
    store.probe()
    comparison = play_comparison(gate_env, candidate, incumbent, gate, secrets.randbits(64), store)
    return _save(comparison, store)


def require_decidable(gate: GateConfig, config: RunConfig, earlier: ScoreRanges) -> None:
    """Refuses, before any episode is played, a gate that no episodes could pass."""
    known = [*BUILT_IN_METRICS, *config.evaluation_env.metrics]
    for name in gate.limits:
        if name not in known:
            raise InputError(f"gate.limits.{name}: is not in env.metrics. {suggest(name, known)}")
    # Other environments, such as one with shaped rewards, say nothing against a declared range.
    seen_here = earlier.by_env.get(observed_ranges.evaluation_key(config), {})
    if problem := outside_range(gate, seen_here):
        raise InputError(problem)
    require_showable(gate, _seen(gate, config, earlier))


def play_comparison(
    gate_env: GateEnv,
    candidate: Competitor,
    incumbent: Competitor | None,
    gate: GateConfig,
    seed: int,
    store: Store,
) -> Comparison:
    """Plays until the gate can decide, on seeds that no training or evaluation uses."""
    config = _with_missing(gate_env.config, gate)
    env = observed_ranges.evaluation_key(config)
    competitors = {"candidate": candidate} | ({"incumbent": incumbent} if incumbent else {})
    policies = [(competitor.name, competitor.weights_sha256) for competitor in competitors.values()]
    earlier = observed_ranges.of_comparisons(store, config.env.id, policies)
    earlier = earlier.including(*(competitor.extremes for competitor in competitors.values()))
    require_decidable(gate, config, earlier)

    planned = episode_specs(seed, Purpose.GATE, None, _tasks([*competitors.values()]))
    played: dict[str, list[Episode]] = {role: [] for role in competitors}
    scored = {f"the environment of {gate_env.owner} was recorded": gate_env.snapshot}
    if candidate.source and candidate.source.snapshot.sha256 != gate_env.snapshot.sha256:
        scored = {f"{candidate.name} was made": candidate.source.snapshot} | scored
    changes = Changes(scored, config.env)
    with Watchdog(config.stall_seconds, "Playing") as watchdog:
        for count in looks(gate):
            batch = list(itertools.islice(planned, count - len(played["candidate"])))
            for role, competitor in competitors.items():
                # A snapshot's own spaces say how it reads observations and scales actions.
                spaces = (competitor.source or gate_env).spaces
                with open_evaluation_envs(config, spaces, watchdog.beat) as eval_envs:
                    if not played["candidate"]:
                        changes.before_playing(eval_envs)
                    own_envs = replace(eval_envs, deterministic=competitor.deterministic)
                    for episode in own_envs.player(competitor.policy).play(eval_envs.envs, batch):
                        played[role].append(episode)
                        report(Progress(role, len(played[role]), count))
                    if meanwhile := ", ".join(changes.after_playing(eval_envs)):
                        raise InputError(f"{meanwhile} changed while the gate played. Ask again.")
            scores = {role: Score.of(episodes) for role, episodes in played.items()}
            extremes = [ScoreRanges.of(env, score.columns()) for score in scores.values()]
            refusal = outside_range(gate, ScoreRanges().including(*extremes).overall())
            seen = _seen(gate, config, earlier.including(*extremes))
            if refusal or is_final(scores["candidate"], scores.get("incumbent"), gate, seen):
                break
            if count == gate.episodes:
                logger.info(
                    "%s episodes do not decide. Playing on, up to %s (gate.max_episodes).",
                    *(f"{count:,}", f"{gate.most_episodes:,}"),
                )
        code = code_fingerprint(eval_envs.factory)
    sides = {
        role: Side(
            name=c.name, weights_sha256=c.weights_sha256, score=eval_envs.scored(played[role])
        )
        for role, c in competitors.items()
    }
    comparison = Comparison(
        decision=Decision(verdict="inconclusive", reason=refusal)
        if refusal
        else decide(scores["candidate"], scores.get("incumbent"), gate, seen),
        candidate=sides["candidate"],
        incumbent=sides.get("incumbent"),
        gate=gate.model_dump(mode="json"),
        env=config.env.model_dump(mode="json"),
        env_key=env,
        max_frames=eval_envs.max_frames,
        code=code,
        inputs=changes.files,
        changed=changes.names,
    )
    if refusal:
        _save(comparison, store)  # so that the next comparison knows of the episode
        raise InputError(refusal)
    return comparison


def _save(comparison: Comparison, store: Store) -> Stored[Comparison]:
    """Stores a comparison outside any model, so that it binds no later promotion."""
    return commit(store / COMPARISONS / f"{now():%Y%m%d-%H%M%S}-{new_id()}", comparison)


def _with_missing(config: RunConfig, gate: GateConfig) -> RunConfig:
    """The config with the limits' `missing` values in `env.metrics`."""
    metrics = dict(config.env.metrics)
    for name, limit in gate.limits.items():
        if name in metrics and limit.missing is not None:
            metrics[name] = MetricConfig(reduce=metrics[name].reduce, missing=limit.missing)
    return config.model_copy(update={"env": config.env.model_copy(update={"metrics": metrics})})


def _seen(gate: GateConfig, config: RunConfig, extremes: ScoreRanges) -> Ranges:
    """The ranges seen so far, widened to each metric's `missing` value, which is a possible one."""
    metrics = _with_missing(config, gate).evaluation_env.metrics
    possible = ScoreRanges.of(UNKNOWN_ENV, {name: [m.missing] for name, m in metrics.items()})
    return extremes.including(possible).overall()


def _tasks(competitors: Sequence[Competitor]) -> list[int]:
    """The tasks that a meta-learner plays. The incumbent's come first, so none is left out."""
    held = [c.policy.tasks for c in competitors if isinstance(c.policy, MultiTaskPolicy)]
    return held[-1] if held else []
