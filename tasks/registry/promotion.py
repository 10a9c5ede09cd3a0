"""Moving production: forward through the gate, and back."""

import logging
from dataclasses import dataclass, replace

from rollyard.core.errors import InputError, StoreError
from rollyard.envs.config import EnvConfig
from rollyard.tasks.config.gate import GateConfig
from rollyard.tasks.dependencies import input_files
from rollyard.tasks.dependencies.shipping import differing
from rollyard.tasks.evaluation.standalone import playable
from rollyard.tasks.records.record import Stored, commit, digest, find
from rollyard.tasks.records.registry import Comparison, Decision, Event, Version
from rollyard.tasks.registry.candidates import Candidate
from rollyard.tasks.registry.gate_episodes import GateEnv, play_match
from rollyard.tasks.runs.models import Model

logger = logging.getLogger(__name__)
_MOST_CONFLICTS = 100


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
