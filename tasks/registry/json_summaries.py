"""Verdicts, models and cards as plain data: for `--json`, a flow's result and an event."""

from typing import Any

from rollyard.tasks.records.commits import Stored, check_file, find
from rollyard.tasks.records.model_registry import (
    ONNX,
    Comparison,
    Decision,
    Exported,
    Model,
    Side,
    Version,
)
from rollyard.tasks.records.scores import Score
from rollyard.tasks.registry.promotion import PromotionResult


def of_comparison(decision: Decision, stored: Stored[Comparison] | None) -> dict[str, Any]:
    played = stored.manifest if stored else None
    return {
        **decision.model_dump(mode="json"),
        "candidate": _side(played.candidate if played else None),
        "incumbent": _side(played.incumbent if played else None),
        "episodes": len(played.candidate.score.returns) if played else 0,
        "seeds": played.candidate.score.seeds if played else [],
        "gate": played.gate if played else None,
        "inputs": played.inputs if played else {},
        "changed": played.changed if played else [],
        "record": stored.folder.uri if stored else None,
    }


def of_promotion(result: PromotionResult, model: Model) -> dict[str, Any]:
    return {
        **of_comparison(result.decision, result.comparison),
        "model": model.name,
        "version": result.version.number if result.version else None,
        "production": model.aliases().get("production"),
        "repeated": result.repeated,
    }


def of_model(model: Model) -> dict[str, Any]:
    assert model.log.head
    return {
        "model": model.name,
        "uri": model.folder.uri,
        "production": model.aliases().get("production"),
        "aliases": model.aliases(),
        "updated": model.log.head.time.isoformat(),
    }


def history(model: Model) -> list[dict[str, Any]]:
    """The model's events, oldest first."""
    return [
        {
            **event.model_dump(mode="json", include={"time", "action", "subject", "reason"}),
            "production": event.line[-1] if event.line else None,
            "record": (model.folder / event.comparison.path).uri if event.comparison else None,
        }
        for event in reversed(list(model.history()))
    ]


def of_version(model: Model, version: Version) -> dict[str, Any]:
    comparison = model.follow(version.comparison, Comparison).manifest
    return {
        "version": version.number,
        "aliases": [alias for alias, number in model.aliases().items() if number == version.number],
        "withdrawn": model.is_withdrawn(version),
        "name": comparison.candidate.name,
        "mean_return": comparison.candidate.score.mean_return,
        "weights_sha256": version.weights_sha256,
        "snapshot": (model.folder / version.snapshot.path).uri,
    }


def card(model: Model, version: Version) -> dict[str, Any]:
    """All that is known of a version. Its files are compared with their checksums on the way."""
    snapshot, card = model.snapshot(version).verify().manifest, model.card(version)
    comparison = model.follow(version.comparison, Comparison)
    for file in card.inputs.values():
        check_file(model.folder, file)
    parent = None
    if card.origin:
        own = model.version_with(card.origin.weights_sha256)
        parent = model.ref(own) if own else card.origin.uri
    exported = find(model.export_folder(version), Exported)
    scores = {
        "gate": comparison.manifest.candidate.score,
        "rollout": card.rollout,
        "evaluation": snapshot.score,
        "random": card.baseline,
    }
    return {
        "model": model.name,
        **of_version(model, version),
        **snapshot.model_dump(mode="json", include={"run", "step", "config", "spaces", "code"}),
        **card.model_dump(mode="json", include={"source", "git", "packages"}),
        "inputs": {path: (model.folder / file.path).uri for path, file in card.inputs.items()},
        "parent": parent,
        "extremes": card.extremes.overall(),
        "scores": {name: _score(s) for name, s in scores.items() if s and s.returns},
        "promotion": of_comparison(comparison.manifest.decision, comparison),
        "onnx": (exported.folder / exported.manifest.files[ONNX].path).uri if exported else None,
    }


def _side(side: Side | None) -> dict[str, Any] | None:
    if side is None:
        return None
    known = side.model_dump(include={"name", "weights_sha256"})
    return {**known, **_score(side.score), "returns": side.score.returns}


def _score(score: Score) -> dict[str, Any]:
    summary = score.model_dump(mode="json", include={"mean_return", "interval", "reported"})
    return {**summary, "episodes": len(score.returns), "metrics": score.means()}
