"""Compares two policies by playing both in one environment, on the same seeds."""

import itertools
import json
import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from rollyard.core.errors import InputError, suggest
from rollyard.core.protocols import BatchPolicy, Episode, MetaPolicy
from rollyard.core.seeds import Purpose
from rollyard.envs.fingerprint import code_fingerprint
from rollyard.envs.metric_config import BUILT_IN_METRICS, MetricConfig
from rollyard.envs.player import Player
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store
from rollyard.tasks.config.gate import GateConfig, names_a_callable, names_a_model
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies.provenance import differing
from rollyard.tasks.evaluation.env_changes import Changes
from rollyard.tasks.evaluation.environments import EvaluationEnvs, open_evaluation_envs
from rollyard.tasks.evaluation.episodes import episode_specs
from rollyard.tasks.evaluation.policies import policy_from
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
from rollyard.tasks.registry.gate.callable_policy import Controller
from rollyard.tasks.registry.gate.sequential_test import looks
from rollyard.tasks.registry.gate.verdict import decide, is_final, outside_range, require_showable
from rollyard.tasks.runs.lease import new_id

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Contender:
    """A policy as it would serve: sampling or not as it was evaluated, with its own masters."""

    name: str
    policy: BatchPolicy
    deterministic: bool = True
    weights_sha256: str | None = None
    extremes: ScoreRanges = field(default_factory=ScoreRanges)
    """Of the episodes of its runs."""
    snapshot: Stored[Snapshot] | None = None
    spaces: Spaces | None = None
    """A snapshot's own, which say how its observations are read and its actions scaled."""


@dataclass(frozen=True)
class GateEnv:
    """The environment in which a match is played."""

    owner: str
    config: RunConfig
    spaces: Spaces
    snapshot: Stored[Snapshot]
    """The one that was evaluated in it."""

    @classmethod
    def of(cls, host: Playable, owner: str) -> "GateEnv":
        return cls(owner, host.config, host.spaces, host.snapshot)

    @classmethod
    def of_model(cls, model: Model) -> "GateEnv":
        """A model keeps the environment in which its first version was evaluated."""
        return cls.of(playable(model.snapshot(model.versions[0])), f"the model {model.name}")

    def require_same_manner(self, guest: RunConfig) -> None:
        """A version is served as its own config says, which has to be how it was judged."""
        ours, theirs = self.config.env, guest.evaluation_env
        for key in ("wrappers", "action_repeat"):
            if getattr(ours, key) != getattr(theirs, key):
                was, now = (json.dumps(env.model_dump(mode="json")[key]) for env in (ours, theirs))
                raise InputError(
                    f"env.{key} is {now}, but {self.owner} is served with {was}. Restore it (for "
                    f"judging alone, as evaluate.env.{key}), or start a new model."
                )

    def hosting(self, guest: RunConfig, spaces: Spaces) -> "GateEnv":
        """With the guest's further metrics, and its newer word on how to start the simulator."""
        spaces.require_same(self.spaces, self.owner)
        ours, theirs = self.config.env, guest.evaluation_env
        keys = differing(ours.learning_keys(), theirs.learning_keys())
        if others := [f"env.{key}" for key in keys if key != "count"]:
            logger.warning(
                "The candidate was made with another %s. It is judged in the environment of %s.",
                *(", ".join(others), self.owner),
            )
        starting = {"python": theirs.python, "parallel": theirs.parallel, "count": theirs.count}
        metrics = theirs.metrics | ours.metrics
        for name, given in theirs.metrics.items():
            if metrics[name] == MetricConfig(reduce=given.reduce):  # the guest may add `missing`
                metrics[name] = given
        changes = {"metrics": metrics} | ({} if "id" in keys else starting)
        config = self.config.model_copy(update={"env": ours.model_copy(update=changes)})
        return GateEnv(self.owner, config, self.spaces, self.snapshot)

    def trained(self, name: str, source: Playable, store: Store) -> Contender:
        snapshot, config = source.snapshot, source.config
        self.spaces.require_same(source.spaces, name)
        policy = policy_from(config, source.spaces, snapshot.arrays(WEIGHTS))
        checksum = snapshot.manifest.files[WEIGHTS].sha256
        extremes = observed_ranges.of_snapshot(snapshot, config, store)
        return Contender(
            name, policy, config.evaluate.deterministic, checksum, extremes, snapshot, source.spaces
        )

    def controller(self, name: str) -> Contender:
        return Contender(name, Controller(name, self.spaces))


def require_decidable(gate: GateConfig, config: RunConfig, earlier: ScoreRanges) -> None:
    """Refuse, before any episode is played, what no episodes could pass."""
    known = [*BUILT_IN_METRICS, *config.evaluation_env.metrics]
    for name in gate.limits:
        if name not in known:
            raise InputError(f"gate.limits.{name}: is not in env.metrics. {suggest(name, known)}")
    # Other environments, such as one with shaped rewards, say nothing against a declared range.
    if problem := outside_range(
        gate, earlier.by_env.get(observed_ranges.evaluation_key(config), {})
    ):
        raise InputError(problem)
    require_showable(gate, _seen(gate, config, earlier))


def play_match(
    venue: GateEnv,
    candidate: Contender,
    incumbent: Contender | None,
    gate: GateConfig,
    seed: int,
    store: Store,
) -> Comparison:
    """Play until the gate can decide, on seeds that no training or evaluation uses."""
    config = _with_missing(venue.config, gate)
    env = observed_ranges.evaluation_key(config)
    contenders = {"candidate": candidate} | ({"incumbent": incumbent} if incumbent else {})
    policies = [(contender.name, contender.weights_sha256) for contender in contenders.values()]
    earlier = observed_ranges.of_comparisons(store, config.env.id, policies)
    earlier = earlier.including(*(contender.extremes for contender in contenders.values()))
    require_decidable(gate, config, earlier)

    planned = episode_specs(seed, Purpose.GATE, None, _tasks([*contenders.values()]))
    played: dict[str, list[Episode]] = {role: [] for role in contenders}
    scored = {f"the environment of {venue.owner} was recorded": venue.snapshot}
    if candidate.snapshot and candidate.snapshot.sha256 != venue.snapshot.sha256:
        scored = {f"{candidate.name} was made": candidate.snapshot} | scored
    changes = Changes(scored, config.env)
    with Watchdog(config.stall_seconds, "Playing") as watchdog:
        for count in looks(gate):
            batch = list(itertools.islice(planned, count - len(played["candidate"])))
            for role, contender in contenders.items():
                with open_evaluation_envs(
                    config, contender.spaces or venue.spaces, watchdog.beat
                ) as eval_envs:
                    if not played["candidate"]:
                        changes.before_playing(eval_envs)
                    for episode in _player(eval_envs, contender).play(eval_envs.lanes, batch):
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
        for role, c in contenders.items()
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
        save_comparison(comparison, store)  # so that the next ask knows of the episode
        raise InputError(refusal)
    return comparison


def save_comparison(comparison: Comparison, store: Store) -> Stored[Comparison]:
    """Outside any model, where it is no verdict that stands."""
    return commit(store / COMPARISONS / f"{now():%Y%m%d-%H%M%S}-{new_id()}", comparison)


def _with_missing(config: RunConfig, gate: GateConfig) -> RunConfig:
    """With the limits' `missing` values in `env.metrics`."""
    metrics = dict(config.env.metrics)
    for name, limit in gate.limits.items():
        if name in metrics and limit.missing is not None:
            metrics[name] = MetricConfig(reduce=metrics[name].reduce, missing=limit.missing)
    return config.model_copy(update={"env": config.env.model_copy(update={"metrics": metrics})})


def _seen(gate: GateConfig, config: RunConfig, extremes: ScoreRanges) -> Ranges:
    """A metric's `missing` value is a possible one, whether an episode has had it or not."""
    metrics = _with_missing(config, gate).evaluation_env.metrics
    possible = ScoreRanges.of(UNKNOWN_ENV, {name: [m.missing] for name, m in metrics.items()})
    return extremes.including(possible).overall()


def _tasks(contenders: Sequence[Contender]) -> list[int]:
    """Those of the incumbent's masters, if it has any: a candidate cannot leave one out."""
    held = [c.policy.tasks for c in contenders if isinstance(c.policy, MetaPolicy)]
    return held[-1] if held else []


def _player(eval_envs: EvaluationEnvs, contender: Contender) -> Player:
    return Player(
        contender.policy,
        eval_envs.spaces,
        contender.deterministic,
        eval_envs.max_frames,
        False,
        eval_envs.tick,
    )


def compare(
    refs: tuple[str, str], store: Store, gate: GateConfig, trust: bool, imports: Sequence[str] = ()
) -> Stored[Comparison]:
    """`refs` are the candidate and the incumbent. Either may be a `module:callable`."""
    if gate.incumbent:
        raise InputError("gate.incumbent is for promote. Give compare the callable as its second.")
    foreign = [ref for ref in refs if rllibs_folder(ref)]
    if imports and not foreign:
        raise InputError("--import is for a checkpoint that RLlib wrote, which neither of them is.")
    snapshots: dict[str, tuple[str, Playable]] = {}
    models: list[Model] = []
    for ref in refs:
        if names_a_model(ref):
            model, version = find_version(ref, store)
            snapshots[ref] = model.ref(version), playable(model.snapshot(version))
            models.append(model)
        elif not names_a_callable(ref):
            found = find_playable(ref, store, [], trust, imports if ref in foreign else ())
            snapshots[ref] = found.name, found
    if not snapshots:
        raise InputError("Callables name no environment, so one of the two must be a snapshot.")

    (_, first), (owner, last) = (list(snapshots.values())[end] for end in (0, -1))
    venue = GateEnv.of_model(models[-1]) if models else GateEnv.of(last, owner)
    venue = venue.hosting(first.config, first.spaces)
    candidate, incumbent = (
        venue.trained(*snapshots[ref], store) if ref in snapshots else venue.controller(ref)
        for ref in refs
    )
    store.probe()
    comparison = play_match(venue, candidate, incumbent, gate, secrets.randbits(64), store)
    return save_comparison(comparison, store)
