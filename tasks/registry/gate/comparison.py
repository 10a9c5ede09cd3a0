"""Compares two policies by playing both in one environment, on the same seeds."""

import functools
import itertools
import logging
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from rollyard.core.errors import InputError, suggest
from rollyard.core.player_names import names_a_model, names_an_external_player
from rollyard.core.protocols import BatchPolicy, Episode, MultiTaskPolicy
from rollyard.core.seeds import Purpose
from rollyard.envs.config import BUILT_IN_METRICS, MetricConfig
from rollyard.envs.player import episode_specs
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store
from rollyard.tasks.config.gate import GateConfig
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies.env_dependencies import variable_checksums
from rollyard.tasks.evaluation.env_changes import Changes
from rollyard.tasks.evaluation.environments import open_evaluation_envs
from rollyard.tasks.evaluation.external_players import ExternalPlayer
from rollyard.tasks.evaluation.rllib_checkpoint import rllibs_folder
from rollyard.tasks.evaluation.standalone import (
    Playable,
    external_playable,
    find_playable,
    playable,
)
from rollyard.tasks.jobs.progress import report
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.players.fixed_players import with_pins
from rollyard.tasks.players.policy_sources import PolicySource, SnapshotSource
from rollyard.tasks.records.commits import Stored, commit, now
from rollyard.tasks.records.heartbeats import Progress
from rollyard.tasks.records.manifests import WEIGHTS, Snapshot
from rollyard.tasks.records.model_registry import (
    COMPARISONS,
    Ask,
    Comparison,
    Decision,
    Model,
    Side,
    Version,
    find_version,
)
from rollyard.tasks.records.score_ranges import UNKNOWN_ENV, Ranges, ScoreRanges
from rollyard.tasks.records.scores import Score
from rollyard.tasks.registry.gate import observed_ranges
from rollyard.tasks.registry.gate.gate_env import GateEnv
from rollyard.tasks.registry.gate.sequential_test import looks
from rollyard.tasks.registry.gate.verdict import decide, is_final, outside_range, require_showable
from rollyard.tasks.runs.lease import new_id

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Competitor:
    """The candidate or the incumbent."""

    name: str
    source: Playable | ExternalPlayer
    extremes: ScoreRanges = field(default_factory=ScoreRanges)
    """The extremes of the episodes of its runs."""
    model: Model | None = None
    """The model, if it was named as a model's version."""

    @classmethod
    def of(cls, name: str, source: Playable, store: Store, model: Model | None = None) -> Self:
        extremes = observed_ranges.of_snapshot(source.snapshot, source.config, store)
        return cls(name, source, extremes, model)

    @classmethod
    def of_version(cls, model: Model, version: Version) -> Self:
        return cls.of(model.ref(version), playable(model.snapshot(version)), model.store, model)

    @classmethod
    def find(cls, ref: str, store: Store, trust: bool, imports: Sequence[str] = ()) -> Self:
        """Looks up any player."""
        if names_an_external_player(ref):
            return cls(ref, ExternalPlayer.find(ref, store))
        if names_a_model(ref):
            return cls.of_version(*find_version(ref, store))
        found = find_playable(ref, store, [], trust, imports)
        return cls.of(found.name, found, store)

    @property
    def trained(self) -> Playable | None:
        return self.source if isinstance(self.source, Playable) else None

    @property
    def sha256(self) -> str | None:
        if isinstance(self.source, ExternalPlayer):
            return self.source.sha256 or None
        return self.source.snapshot.manifest.files[WEIGHTS].sha256

    def spaces(self, gate_env: GateEnv) -> Spaces:
        """A snapshot's own spaces say how it reads observations and scales actions."""
        return self.trained.spaces if self.trained else gate_env.current_spaces

    def policy(self, gate_env: GateEnv) -> BatchPolicy:
        source = self.source
        if isinstance(source, ExternalPlayer):
            return source.policy(self.spaces(gate_env), gate_env.config.env.action_repeat)
        gate_env.spaces.require_same(source.spaces, self.name)
        return source.config.agent.policy(source.spaces, source.snapshot.arrays(WEIGHTS))

    @functools.cached_property
    def as_opponent(self) -> PolicySource:
        if isinstance(self.source, ExternalPlayer):
            return self.source.source
        return SnapshotSource.of(self.name, self.source.snapshot)

    def side(self, score: Score) -> Side:
        side = Side(name=self.name, weights_sha256=None, score=score)
        if isinstance(self.source, ExternalPlayer):
            return side.but(source_sha256=self.sha256, files=self.source.files())
        return side.but(weights_sha256=self.sha256)


def compare(
    refs: tuple[str, str], store: Store, gate: GateConfig, trust: bool, imports: Sequence[str] = ()
) -> Stored[Comparison]:
    """Compares a candidate with an incumbent, and changes no model. Each may be any player."""
    if gate.incumbent:
        raise InputError("gate.incumbent is for promote. Give compare that player as its second.")
    foreign = [ref for ref in refs if rllibs_folder(ref)]
    if imports and not foreign:
        raise InputError("--import is for a checkpoint that RLlib wrote, which neither of them is.")
    if all(map(names_an_external_player, refs)) and not gate.env.get("id"):
        raise InputError(f"Neither {refs[0]} nor {refs[1]} has an environment. Add gate.env.id=ID.")
    candidate, incumbent = (
        Competitor.find(ref, store, trust, imports if ref in foreign else ()) for ref in refs
    )
    gate_env = _env_for(candidate, incumbent, gate, store)
    store.probe()
    comparison = play_comparison(gate_env, candidate, incumbent, gate, secrets.randbits(64), store)
    return _save(comparison, store)


def _env_for(
    candidate: Competitor, incumbent: Competitor, gate: GateConfig, store: Store
) -> GateEnv:
    """A model's environment comes before a run's, and the incumbent's before the candidate's."""
    first, last = candidate.trained or incumbent.trained, incumbent.trained or candidate.trained
    if not (first and last):
        assert isinstance(incumbent.source, ExternalPlayer)
        found = external_playable(incumbent.source, [{"env": gate.env}], store)
        return GateEnv("gate.env", found.config, found.spaces, is_other_env=True)
    model = incumbent.model or candidate.model
    gate_env = GateEnv.of_model(model) if model else GateEnv.of(last, last.name)
    gate_env = gate_env.with_changes(gate.env, store)
    return gate_env.for_candidate(first.config, first.spaces, gate.env)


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
    on_look: Callable[[Ask], None] = lambda ask: None,
) -> Comparison:
    """Plays until the gate can decide, on seeds that no training or evaluation uses.

    `on_look` is called once the first episodes have been tested, before anything shows how.
    """
    config = _with_missing(gate_env.config, gate)
    env = observed_ranges.evaluation_key(config)
    competitors = {"candidate": candidate} | ({"incumbent": incumbent} if incumbent else {})
    policies = {role: competitor.policy(gate_env) for role, competitor in competitors.items()}
    named = [(competitor.name, competitor.sha256) for competitor in competitors.values()]
    earlier = observed_ranges.of_comparisons(store, config.env.id, named)
    earlier = earlier.including(*(competitor.extremes for competitor in competitors.values()))
    require_decidable(gate, config, earlier)

    planned = episode_specs(seed, Purpose.GATE, None, _tasks(policies.values()))
    played: dict[str, list[Episode]] = {role: [] for role in competitors}
    seatings = {
        "candidate": _seated(config, incumbent, store),
        "incumbent": _seated(config, candidate, store),
    }
    if incumbent and config.env.opponents:
        logger.info("They play each other, and not %s.", ", ".join(config.env.opponents))
    played_env = seatings["candidate"][0].env
    changes = Changes(_earlier_snapshots(gate_env, candidate), played_env, gate_env.is_other_env)
    recorded_env, decision = config.env.model_dump(mode="json"), None
    variables = variable_checksums(config.env, with_paths=True)
    with Watchdog(config.stall_seconds, "Playing") as watchdog:
        for count in looks(gate):
            batch = list(itertools.islice(planned, count - len(played["candidate"])))
            for role, competitor in competitors.items():
                own, spaces = competitor.trained, competitor.spaces(gate_env)
                seated, opponents = seatings[role]
                with open_evaluation_envs(seated, spaces, watchdog.beat, opponents) as eval_envs:
                    if not played["candidate"]:
                        changes.before_playing(eval_envs)
                    deterministic = own.config.evaluate.deterministic if own else True
                    player = replace(eval_envs, deterministic=deterministic).player(policies[role])
                    for episode in player.play(eval_envs.envs, batch):
                        played[role].append(episode)
                        report(Progress(role, len(played[role]), count))
                    if meanwhile := ", ".join(changes.after_playing(eval_envs)):
                        raise InputError(f"{meanwhile} changed while the gate played. Ask again.")
            scores = {role: Score.of(episodes) for role, episodes in played.items()}
            extremes = [ScoreRanges.of(env, score.columns()) for score in scores.values()]
            refusal = outside_range(gate, ScoreRanges().including(*extremes).overall())
            seen = _seen(gate, config, earlier.including(*extremes))
            if refusal:
                decision = Decision(verdict="inconclusive", reason=refusal)
            elif is_final(scores["candidate"], scores.get("incumbent"), gate, seen):
                decision = decide(scores["candidate"], scores.get("incumbent"), gate, seen)
            if count <= gate.episodes:
                kept = variables.items() & variable_checksums(config.env, with_paths=True).items()
                ask = Ask(env=recorded_env, inputs=changes.data_files, code=changes.code)
                on_look(ask.but(variables=dict(sorted(kept))))
            if decision:
                break
            if count == gate.episodes:
                logger.info(
                    "%s episodes do not decide. Playing on, up to %s (gate.max_episodes).",
                    *(f"{count:,}", f"{gate.most_episodes:,}"),
                )
    assert decision  # the last look is final
    sides = {role: c.side(eval_envs.scored(played[role])) for role, c in competitors.items()}
    comparison = Comparison(
        decision=decision,
        candidate=sides["candidate"],
        incumbent=sides.get("incumbent"),
        gate=gate.model_dump(mode="json"),
        env=recorded_env,
        env_key=env,
        max_frames=eval_envs.max_frames,
        code=changes.code,
        inputs=changes.files,
        changed=changes.names,
        moved_env=gate_env.moved_env.model_dump(mode="json") if gate_env.moved_env else None,
    )
    if refusal:
        _save(comparison, store)  # so that the next comparison knows of the episode
        raise InputError(refusal)
    return comparison


def _seated(
    config: RunConfig, rival: Competitor | None, store: Store
) -> tuple[RunConfig, dict[str, PolicySource]]:
    """In a game of two sides, the rival takes the place of the fixed opponents.

    A seed decides the policy's side, so the two competitors meet on each seed from both seats.
    """
    opponents = {rival.name: rival.as_opponent} if rival and config.env.opponents else {}
    env = with_pins(config.env, store)
    env = env.model_copy(update={"opponents": (*opponents,)}) if opponents else env
    return config.model_copy(update={"env": env}), opponents


def _save(comparison: Comparison, store: Store) -> Stored[Comparison]:
    """Stores a comparison outside any model, so that it binds no later promotion."""
    return commit(store / COMPARISONS / f"{now():%Y%m%d-%H%M%S}-{new_id()}", comparison)


def _earlier_snapshots(gate_env: GateEnv, candidate: Competitor) -> dict[str, Stored[Snapshot]]:
    """The snapshots that have recorded the environment's code and files, for `Changes`."""
    first, own = gate_env.snapshot, candidate.trained
    if first is None:
        return {}
    found = {f"the environment of {gate_env.owner} was recorded": first}
    if own and own.snapshot.sha256 != first.sha256:
        return {f"{candidate.name} was made": own.snapshot} | found
    return found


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


def _tasks(policies: Iterable[BatchPolicy]) -> list[int]:
    """The tasks that a meta-learner plays. The incumbent's come first, so none is left out."""
    held = [policy.tasks for policy in policies if isinstance(policy, MultiTaskPolicy)]
    return held[-1] if held else []
