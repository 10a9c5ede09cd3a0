"""Promotes a snapshot to a model's production through the gate, and rolls production back."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from rollyard.core.errors import InputError, StoreError
from rollyard.envs.config import EnvConfig
from rollyard.infra.stores import Store
from rollyard.tasks.config.gate import GateConfig, names_a_callable
from rollyard.tasks.dependencies import bundles, input_files
from rollyard.tasks.dependencies.provenance import differing
from rollyard.tasks.dependencies.secret_files import why_content_is_credential
from rollyard.tasks.evaluation.rllib_checkpoint import rllibs_folder
from rollyard.tasks.evaluation.standalone import Playable, find_playable, playable
from rollyard.tasks.records.commits import (
    Stored,
    commit,
    digest,
    find,
    read_file,
    sha256,
    write_files,
)
from rollyard.tasks.records.manifests import WEIGHTS, Prefill, Rollout, RunManifest, Snapshot
from rollyard.tasks.records.model_registry import Card, Comparison, Decision, Event, Model, Version
from rollyard.tasks.registry.gate import observed_ranges
from rollyard.tasks.registry.gate.comparison import GateEnv, play_match
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)
_MOST_CONFLICTS = 100


@dataclass(frozen=True)
class _Held(Stored[Snapshot]):
    contents: dict[str, bytes]

    def read(self, name: str) -> bytes:
        return self.contents[name]


@dataclass(frozen=True)
class Candidate:
    """All in memory, since retention may take the snapshot away while it is judged."""

    playable: Playable
    card: Card
    bundle: bytes | None
    inputs: dict[str, bytes]

    @property
    def weights_sha256(self) -> str:
        """What it is known by, however it was named."""
        return self.playable.snapshot.manifest.files[WEIGHTS].sha256

    def copy_into(self, model: Store) -> Stored[Snapshot]:
        """The folder is named for its content, so whoever else writes there writes the same."""
        snapshot = self.playable.snapshot
        folder = model / "versions" / snapshot.sha256[:16]
        files = write_files(folder, {name: snapshot.read(name) for name in snapshot.manifest.files})
        bundle = bundles.save(self.bundle, model, "code") if self.bundle else None
        commit(folder, self.card.but(bundle=bundle, inputs=input_files.store(self.inputs, model)))
        return commit(folder, snapshot.manifest.but(files=files))


def find_candidate(ref: str, store: Store, trust: bool) -> Candidate:
    if names_a_callable(ref):
        raise InputError(
            f"{ref} is code, which the registry does not take. To have a first version beat it, "
            f"promote a snapshot with gate.incumbent={ref}."
        )
    if rllibs_folder(ref):
        raise InputError(
            f"RLlib wrote {ref} as pickles, which the registry does not take. It can be compared. "
            "To promote such a policy, train it with agent.kind=rllib."
        )
    found = find_playable(ref, store, [], trust)
    snapshot = found.snapshot
    contents = {name: snapshot.read(name) for name in snapshot.manifest.files}
    held = _Held(snapshot.folder, snapshot.manifest, snapshot.sha256, contents)
    card, bundle = _provenance(snapshot)
    card = card.but(extremes=observed_ranges.of_snapshot(snapshot, found.config, store))
    return Candidate(replace(found, snapshot=held), card, bundle, _inputs_of(snapshot))


def _provenance(snapshot: Stored[Snapshot]) -> tuple[Card, bytes | None]:
    """From the run or the other model that it lies in. One that was copied out has neither."""
    uri, home = snapshot.folder.uri, _home(snapshot)
    if home and (stored := find(snapshot.folder, Card)):
        card = stored.manifest
        return card, read_file(home, card.bundle) if card.bundle else None
    if not home or home.read(RunManifest.filename) is None:
        return Card(source=uri), None
    run = Run(snapshot.manifest.run, home)
    birth = run.manifest
    facts: dict[str, Any] = {"git": birth.git, "packages": birth.packages, "origin": birth.origin}
    if prefill := find(home / "prefill", Prefill):
        facts["baseline"] = prefill.manifest.baseline
    rollout = run.follow(run.state.rollout, Rollout).manifest if run.state.rollout else None
    if rollout and rollout.snapshot == snapshot.folder.name:
        facts["rollout"] = rollout.score
    return Card(source=uri, **facts), bundles.bundle_of(run)


def _inputs_of(snapshot: Stored[Snapshot]) -> dict[str, bytes]:
    """The copies that its run or model holds, in the versions that the snapshot was scored on."""
    if not (home := _home(snapshot)):
        return {}
    wanted, known = {}, snapshot.manifest.dependencies
    if card := find(snapshot.folder, Card):
        wanted = {path: file.sha256 for path, file in card.manifest.inputs.items()}
    elif home.read(RunManifest.filename) is not None:
        wanted = Run(snapshot.manifest.run, home).state.files | (known.checksums if known else {})
    copies = {
        path: home.read(input_files.key_of(path, checksum)) for path, checksum in wanted.items()
    }
    return {
        path: data
        for path, data in copies.items()
        # Before format 5, a password inside a file was stored with it.
        if data
        and sha256(data) == wanted[path]
        and (known or not why_content_is_credential(path, data))
    }


def _home(snapshot: Stored[Snapshot]) -> Store | None:
    shelf = snapshot.folder.parent
    return shelf.parent if shelf.name in ("snapshots", "versions") else None


@dataclass(frozen=True)
class PromotionResult:
    decision: Decision
    comparison: Stored[Comparison] | None = None
    """None if the candidate was turned away unplayed."""
    version: Version | None = None
    """What the candidate is in the registry."""
    repeated: bool = False
    """Whether the model's history held this verdict already."""


def promote(
    candidate: Candidate, model: Model, gate: GateConfig, unattended: bool = False
) -> PromotionResult:
    """Judge the candidate against production. If that moves meanwhile, against its successor."""
    model.store.probe()
    for _ in range(_MOST_CONFLICTS):
        ruling = _unattended(candidate, model) if unattended else None
        if ruling := ruling or _as_a_version(candidate, model):
            return ruling
        comparison = _judged(candidate, model, gate)
        decision, link = comparison.manifest.decision, model.link(comparison)
        if any(event.comparison == link for event in model.history()):
            return PromotionResult(decision, comparison, repeated=True)

        event = Event(
            action=decision.verdict,
            subject=candidate.playable.name,
            reason=decision.reason,
            comparison=link,
            versions=model.versions,
            line=model.line,
        )
        version = None
        if decision.verdict == "promote":
            judged = comparison.manifest
            input_files.keep(
                input_files.storable(judged.inputs, [EnvConfig.model_validate(judged.env)]),
                model.folder,
            )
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
    raise StoreError(f"Cannot commit to the model {model.name}: others keep coming first.")


def roll_back(model: Model, to: str | None) -> list[Version]:
    """Restore the version before, or another. Returns those that this withdraws."""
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
        event = Event(
            action="rollback",
            subject=model.ref(target),
            reason=reason or f"Version {target.number} is reinstated.",
            versions=model.versions,
            line=line,
        )
        if model.append(event):
            return withdrawn
    raise StoreError(f"Cannot commit to the model {model.name}: others keep coming first.")


def _as_a_version(candidate: Candidate, model: Model) -> PromotionResult | None:
    """A policy passes the gate once."""
    if not (version := model.version_with(candidate.weights_sha256)):
        return None
    if version == model.production:
        comparison = model.follow(version.comparison, Comparison)
        return PromotionResult(comparison.manifest.decision, comparison, version, repeated=True)
    fate = "withdrawn" if model.is_withdrawn(version) else "replaced"
    reason = (
        f"It is version {version.number}, which was {fate}. To restore it without the gate: "
        f"rollyard rollback {model.name} --to {version.number}"
    )
    return PromotionResult(Decision(verdict="reject", reason=reason), version=version)


def _unattended(candidate: Candidate, model: Model) -> PromotionResult | None:
    """A schedule's candidate gets one verdict, and cannot carry a withdrawn version back in."""
    version = model.version_with(candidate.weights_sha256)
    for event in model.history():
        if event.comparison and event.subject == candidate.playable.name:
            comparison = model.follow(event.comparison, Comparison)
            return PromotionResult(comparison.manifest.decision, comparison, version, repeated=True)
    origin = candidate.card.origin
    parent = model.version_with(origin.weights_sha256) if origin else None
    if parent and model.is_withdrawn(parent):
        reason = f"It was trained on from version {parent.number}, which has been withdrawn."
        return PromotionResult(Decision(verdict="reject", reason=reason))
    if version and version == parent:
        return PromotionResult(
            Decision(verdict="inconclusive", reason="Training has changed no weight.")
        )
    return None


def _judged(candidate: Candidate, model: Model, gate: GateConfig) -> Stored[Comparison]:
    """Once for each pair of policies, whatever the settings: the first verdict stands.

    The seeds derive from both policies' weights. So they are new, nobody knew them in training,
    and an ask that is killed, or runs beside another, draws no others.
    """
    production = model.production
    pair = [
        candidate.weights_sha256[:16],
        production.weights_sha256[:16] if production else "first",
    ]
    folder = model.folder / "verdicts" / "-".join(pair)
    if production and (gate.floor is not None or gate.incumbent):
        logger.info("gate.floor and gate.incumbent are for a first version, and do not apply.")
        gate = gate.for_a_later_version()
    if not (comparison := find(folder, Comparison)):
        own = candidate.playable
        venue = GateEnv.of_model(model) if production else GateEnv.of(own, own.name)
        venue = venue.hosting(own.config, own.spaces)
        venue.require_same_manner(own.config)
        incumbent = venue.controller(gate.incumbent) if gate.incumbent else None
        if production:
            serving = playable(model.snapshot(production))
            incumbent = venue.trained(model.ref(production), serving, model.store)
        logger.info("Judging %s%s.", own.name, f" against {incumbent.name}" if incumbent else "")
        seed = int(digest([model.name, *pair])[:16], 16)
        ours = venue.trained(own.name, own, model.store)
        ours = replace(ours, extremes=ours.extremes.including(candidate.card.extremes))
        comparison = commit(folder, play_match(venue, ours, incumbent, gate, seed, model.store))
    asked = GateConfig.model_validate(comparison.manifest.gate)
    if keys := differing(dict(asked), dict(gate)):
        logger.warning(
            "This candidate has been judged with another %s, and that verdict stands.",
            ", ".join(f"gate.{key}" for key in keys),
        )
    return comparison
