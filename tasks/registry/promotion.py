"""Promotes a snapshot to a model's production through the gate, and rolls production back."""

import functools
import logging
import secrets
from dataclasses import dataclass, replace

from rollyard.core.errors import InputError, StoreError
from rollyard.core.player_names import names_an_external_player
from rollyard.envs.config import EnvConfig
from rollyard.infra.stores import Store
from rollyard.tasks.config.gate import GateConfig
from rollyard.tasks.dependencies import bundles, input_files
from rollyard.tasks.dependencies.changes_on_resume import listed
from rollyard.tasks.dependencies.provenance import differing, differing_in_common
from rollyard.tasks.dependencies.secret_files import why_content_is_credential
from rollyard.tasks.evaluation.rllib_checkpoint import rllibs_folder
from rollyard.tasks.evaluation.standalone import Playable, find_playable
from rollyard.tasks.records.commits import (
    Link,
    Stored,
    commit,
    digest,
    find,
    in_memory,
    read_file,
    sha256,
    write_files,
)
from rollyard.tasks.records.manifests import WEIGHTS, Prefill, Rollout, RunManifest, Snapshot
from rollyard.tasks.records.model_registry import Ask, Card, Comparison, Decision, Model, Version
from rollyard.tasks.registry.gate import observed_ranges
from rollyard.tasks.registry.gate.comparison import Competitor, play_comparison
from rollyard.tasks.registry.gate.gate_env import GateEnv, differing_settings
from rollyard.tasks.runs.lease import new_id
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)
_MOST_CONFLICTS = 100


@dataclass(frozen=True)
class Candidate:
    """A snapshot and its provenance, in memory, as retention may remove it while it is judged."""

    playable: Playable
    card: Card
    bundle: bytes | None
    inputs: dict[str, bytes]

    @property
    def weights_sha256(self) -> str:
        """The checksum that identifies the policy, whichever REF named it."""
        return self.playable.snapshot.manifest.files[WEIGHTS].sha256

    def is_production_of(self, model: Model) -> bool:
        return bool(model.production and model.production.weights_sha256 == self.weights_sha256)

    def copy_into(self, model: Store) -> Stored[Snapshot]:
        """Copies the snapshot to a folder named for its content, so racing writers agree."""
        snapshot = self.playable.snapshot
        folder = model / "versions" / snapshot.sha256[:16]
        files = write_files(folder, {name: snapshot.read(name) for name in snapshot.manifest.files})
        bundle = bundles.save(self.bundle, model, "code") if self.bundle else None
        commit(folder, self.card.but(bundle=bundle, inputs=input_files.store(self.inputs, model)))
        return commit(folder, snapshot.manifest.but(files=files))


@dataclass(frozen=True)
class PromotionResult:
    decision: Decision
    comparison: Stored[Comparison] | None = None
    """None if the candidate was refused without playing."""
    version: Version | None = None
    """The candidate's version, if it has one."""
    repeated: bool = False
    """Whether the model's history held this verdict already."""


def find_candidate(ref: str, store: Store, trust: bool) -> Candidate:
    if names_an_external_player(ref):
        raise InputError(
            f"{ref} is no snapshot, and the registry takes only those. To have a first version "
            f"beat it, promote a snapshot with gate.incumbent={ref}."
        )
    if rllibs_folder(ref):
        raise InputError(
            f"RLlib wrote {ref} as pickles, which the registry does not take. It can be compared. "
            "To promote such a policy, train it with agent.kind=rllib."
        )
    found = find_playable(ref, store, [], trust)
    snapshot = in_memory(found.snapshot).verify()
    card, bundle, inputs = _provenance(snapshot)
    card = card.but(extremes=observed_ranges.of_snapshot(snapshot, found.config, store))
    return Candidate(replace(found, snapshot=snapshot), card, bundle, inputs)


def promote(
    candidate: Candidate,
    model: Model,
    gate: GateConfig,
    unattended: bool = False,
    trust: bool = False,
) -> PromotionResult:
    """Judges the candidate against production, and again if production moves meanwhile.

    `unattended` is for a scheduled run's candidate, and `trust` for `gate.incumbent`.
    """
    model.store.probe()
    for _ in range(_MOST_CONFLICTS):
        result = _unattended_result(candidate, model) if unattended else None
        if result := result or _as_known_version(candidate, model):
            return result
        comparison = _judge(candidate, model, gate, unattended, trust)
        decision, link = comparison.manifest.decision, model.link(comparison)
        if any(event.comparison == link for event in model.history()):
            return PromotionResult(decision, comparison, repeated=True)

        event = model.next_event(
            action=decision.verdict,
            subject=candidate.playable.name,
            reason=decision.reason,
            comparison=link,
        )
        version = None
        if decision.verdict == "promote":
            judged = comparison.manifest
            _keep_inputs(judged, model)
            if judged.moved_env:
                moved = _move_text(model, judged) if model.production else ""
                event = event.but(env=judged.moved_env, reason=f"{event.reason} {moved}".strip())
            version = Version(
                number=len(model.versions) + 1,
                weights_sha256=candidate.weights_sha256,
                snapshot=model.link(candidate.copy_into(model.folder)),
                comparison=link,
            )
            event = event.but(
                versions=[*event.versions, version], line=[*event.line, version.number]
            )
        if model.append(event):
            return PromotionResult(decision, comparison, version)
    raise _too_many_conflicts(model)


def first_incumbent(
    gate: GateConfig, gate_env: GateEnv, store: Store, trust: bool
) -> Competitor | None:
    """The player that `gate.incumbent` names, if it can play in the gate's environment."""
    if not gate.incumbent:
        return None
    try:
        incumbent = Competitor.find(gate.incumbent, store, trust)
        incumbent.policy(gate_env)
        if incumbent.trained:
            gate_env.require_same_serving(incumbent.trained.config.env)
    except InputError as error:
        raise InputError(f"gate.incumbent: {error}") from None
    return incumbent


def move_env(model: Model, gate: GateConfig) -> PromotionResult:
    """Moves the model's environment by `gate.env`, once production has played there."""
    version, present = model.production, GateEnv.of_model(model)
    assert version
    gate = GateConfig(env=gate.env, episodes=gate.episodes)  # production has nothing to pass
    gate_env = GateEnv.for_promotion(model, present, gate, is_scheduled=False)
    if not gate_env.moved_env:
        reason = "The model has this environment already."
        return PromotionResult(Decision(verdict="promote", reason=reason), None, version, True)
    model.store.probe()
    production, before = Competitor.of_version(model, version), model.env
    played = play_comparison(gate_env, production, None, gate, secrets.randbits(64), model.store)
    decision = played.decision.but(
        reason=_move_text(model, played) or "Its episodes stay the same."
    )
    comparison = commit(model.folder / "moves" / new_id(), played.but(decision=decision))
    _keep_inputs(played, model)
    for _ in range(_MOST_CONFLICTS):
        if (model.production, model.env) != (version, before):
            raise StoreError(
                f"The model {model.name} has just changed, so its environment was not moved. "
                f"See `rollyard models {model.name}`."
            )
        event = model.next_event(
            action="move",
            subject=production.name,
            reason=decision.reason,
            comparison=model.link(comparison),
            env=played.moved_env,
        )
        if model.append(event):
            return PromotionResult(decision, comparison, version)
    raise _too_many_conflicts(model)


def roll_back(model: Model, to: str | None) -> list[Version]:
    """Restores the previous version, or the one named. Returns the versions it withdraws."""
    before = model.production
    if before is None or (to is None and len(model.line) < 2):
        lack = f"nothing before version {before.number}" if before else "no version"
        raise InputError(f"The model {model.name} has {lack}, so production stays as it is.")
    target = model.version(to or "previous")
    model.snapshot(target).verify()
    if model.is_withdrawn(target):
        line = [*model.line, target.number]
    else:
        line = model.line[: model.line.index(target.number) + 1]
    withdrawn = [model.versions[number - 1] for number in model.line if number not in line]
    reason = " ".join(f"Version {version.number} is withdrawn." for version in withdrawn)
    for _ in range(_MOST_CONFLICTS):
        if model.production == target:  # two people who see one fault mean one step back
            return withdrawn
        if model.production != before:
            raise StoreError(
                f"The production of {model.name} has just moved, so nothing was rolled back. "
                f"See `rollyard models {model.name}`."
            )
        event = model.next_event(
            action="rollback",
            subject=model.ref(target),
            reason=reason or f"Version {target.number} is reinstated.",
            line=line,
        )
        if model.append(event):
            return withdrawn
    raise _too_many_conflicts(model)


def _keep_inputs(played: Comparison, model: Model) -> None:
    env = EnvConfig.model_validate(played.env)
    input_files.keep(input_files.storable(played.inputs, [env]), model.folder)


def _move_text(model: Model, played: Comparison) -> str:
    """Empty if the move changes no episode."""
    old, new = GateEnv.of_model(model).config.env, EnvConfig.model_validate(played.moved_env)
    keys = ", ".join(f"env.{key}" for key in differing_settings(old, new))
    return keys and f"The model's environment has moved to another {keys}."


def _recorded_result(model: Model, link: Link, version: Version | None) -> PromotionResult:
    comparison = model.follow(link, Comparison)
    return PromotionResult(comparison.manifest.decision, comparison, version, repeated=True)


def _as_known_version(candidate: Candidate, model: Model) -> PromotionResult | None:
    """The result for a candidate that is a version already: a policy passes the gate once."""
    if not (version := model.version_with(candidate.weights_sha256)):
        return None
    if version == model.production:
        return _recorded_result(model, version.comparison, version)
    fate = "withdrawn" if model.is_withdrawn(version) else "replaced"
    reason = (
        f"It is version {version.number}, which was {fate}. To restore it without the gate: "
        f"rollyard rollback {model.name} --to {version.number}"
    )
    return PromotionResult(Decision(verdict="reject", reason=reason), version=version)


def _unattended_result(candidate: Candidate, model: Model) -> PromotionResult | None:
    """The result, if any, that a scheduled run's candidate gets without playing.

    Such a candidate gets one verdict, and cannot bring a withdrawn version back.
    """
    version = model.version_with(candidate.weights_sha256)
    for event in model.history():
        if event.comparison and event.subject == candidate.playable.name:
            return _recorded_result(model, event.comparison, version)
    origin = candidate.card.origin
    parent = model.version_with(origin.weights_sha256) if origin else None
    if parent and model.is_withdrawn(parent):
        reason = f"It was trained on from version {parent.number}, which has been withdrawn."
        return PromotionResult(Decision(verdict="reject", reason=reason))
    if version and version == parent:
        reason = "Training has changed no weight."
        return PromotionResult(Decision(verdict="inconclusive", reason=reason))
    return None


def _judge(
    candidate: Candidate, model: Model, gate: GateConfig, unattended: bool, trust: bool
) -> Stored[Comparison]:
    """Plays each pair of policies once. Its first verdict stands, whatever the later settings.

    That includes `gate.env`: a policy that is no better overall is better on some data, so a second
    ask on other data would have no known error rate.

    The seeds derive from both policies' weights. So they are new, nobody knew them in training,
    and a promotion that is killed, or runs beside another, draws no others.
    """
    production, store = model.production, model.store
    theirs = production.weights_sha256[:16] if production else "first"
    pair = [candidate.weights_sha256[:16], theirs]
    folder = model.folder / "verdicts" / "-".join(pair)
    if production and (gate.floor is not None or gate.incumbent):
        logger.info("gate.floor and gate.incumbent are for a first version, and do not apply.")
        gate = gate.for_a_later_version()
    if not (comparison := find(folder, Comparison)):
        own = candidate.playable
        gate_env = GateEnv.for_promotion(model, GateEnv.of(own, own.name), gate, unattended)
        if production:
            incumbent: Competitor | None = Competitor.of_version(model, production)
        else:
            incumbent = first_incumbent(gate, gate_env, store, trust)
        logger.info("Judging %s%s.", own.name, f" against {incumbent.name}" if incumbent else "")
        seed = int(digest([model.name, *pair])[:16], 16)
        ours = Competitor.of(own.name, own, store)
        ours = replace(ours, extremes=ours.extremes.including(candidate.card.extremes))
        on_look = functools.partial(_require_first_env, folder)
        played = play_comparison(gate_env, ours, incumbent, gate, seed, store, on_look)
        comparison = commit(folder, played)
    asked = GateConfig.model_validate(comparison.manifest.gate)
    if keys := differing(dict(asked), dict(gate)):
        logger.warning(
            "This candidate has been judged with another %s, and that verdict stands.",
            ", ".join(f"gate.{key}" for key in keys),
        )
    return comparison


def _require_first_env(folder: Store, ask: Ask) -> None:
    """Holds a pair to the environment of its first look.

    Otherwise an ask that is going badly could be stopped, and begun again with other episodes.
    """
    first = commit(folder, ask).manifest
    envs = (EnvConfig.model_validate(one.env) for one in (first, ask))
    changed = [f"env.{key}" for key in differing_settings(*envs)]
    changed += differing(first.code, ask.code) + differing_in_common(first.variables, ask.variables)
    # More episodes may only have read more files. Otherwise some have taken the place of others.
    then, now = first.inputs, ask.inputs
    is_nested = then.keys() <= now.keys() or now.keys() <= then.keys()
    files = differing_in_common(then, now) if is_nested else differing(then, now)
    if changed := changed or files:
        raise InputError(
            f"The gate has begun to judge this candidate with another {listed(changed)}, and "
            f"can only go on as it began: see {folder.uri}/{Ask.filename}. Restore that, or train "
            "another candidate."
        )


def _provenance(snapshot: Stored[Snapshot]) -> tuple[Card, bytes | None, dict[str, bytes]]:
    """A snapshot's card, code bundle and input files, from the run or the model that holds it."""
    uri, home = snapshot.folder.uri, snapshot.folder.parent.parent
    is_at_home = snapshot.folder.parent.name in ("snapshots", "versions")
    if is_at_home and (stored := find(snapshot.folder, Card)):
        card = stored.manifest
        bundle = read_file(home, card.bundle) if card.bundle else None
        checksums = {path: file.sha256 for path, file in card.inputs.items()}
        return card, bundle, _input_files(snapshot, home, checksums)
    if not is_at_home or home.read(RunManifest.filename) is None:  # it was copied out
        return Card(source=uri), None, {}
    run = Run(snapshot.manifest.run, home)
    card = Card(
        source=uri, git=run.manifest.git, packages=run.manifest.packages, origin=run.manifest.origin
    )
    if prefill := find(home / "prefill", Prefill):
        card = card.but(baseline=prefill.manifest.baseline)
    rollout = run.follow(run.state.rollout, Rollout).manifest if run.state.rollout else None
    if rollout and rollout.snapshot == snapshot.folder.name:
        card = card.but(rollout=rollout.score)
    recorded = snapshot.manifest.dependencies
    checksums = run.state.files | (recorded.checksums if recorded else {})
    return card, bundles.bundle_of(run), _input_files(snapshot, home, checksums)


def _input_files(
    snapshot: Stored[Snapshot], home: Store, checksums: dict[str, str]
) -> dict[str, bytes]:
    """The stored copies of input files, in the versions that the snapshot was scored on."""
    return {
        path: data
        for path, checksum in checksums.items()
        if (data := home.read(input_files.key_of(path, checksum))) and sha256(data) == checksum
        # Before format 5, a password inside a file was stored with it.
        if snapshot.manifest.dependencies or not why_content_is_credential(path, data)
    }


def _too_many_conflicts(model: Model) -> StoreError:
    return StoreError(f"Cannot commit to the model {model.name}: others keep coming first.")
