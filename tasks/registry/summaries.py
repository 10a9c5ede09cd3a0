"""Verdicts, models and cards, as Python returns them and `--json` prints them."""

from typing import Any, Self

from pydantic import ConfigDict, Field

from rollyard.core.secret_detection import masked
from rollyard.tasks.records.commits import Part, Stored, check_file, find
from rollyard.tasks.records.model_registry import (
    ONNX,
    Comparison,
    Decision,
    Exported,
    Model,
    Side,
    Version,
)
from rollyard.tasks.records.score_ranges import Ranges
from rollyard.tasks.records.scores import Score
from rollyard.tasks.registry.promotion import PromotionResult


class _Summary(Part):
    model_config = ConfigDict(use_attribute_docstrings=True)


class ScoreSummary(_Summary):
    mean_return: float | None
    interval: tuple[float, float] | None
    """The 95% interval of that mean."""
    episodes: int
    metrics: dict[str, float] = Field(repr=False)
    """The means of return, length and the keys in `env.metrics`."""
    reported: dict[str, int] = Field(repr=False)
    """How many episodes each of those means is of."""

    @classmethod
    def of(cls, score: Score, **more: Any) -> Self:
        known = score.model_dump(include={"mean_return", "interval", "reported"})
        return cls(episodes=len(score.returns), metrics=score.means(), **known, **more)


class SideSummary(ScoreSummary):
    """The candidate or the incumbent."""

    name: str
    weights_sha256: str | None = Field(repr=False)
    """None for a controller or an ONNX file."""
    sha256: str | None = Field(repr=False)
    """The checksum of the weights, the ONNX model or the controller's source code."""
    files: dict[str, str] = Field(repr=False)
    """Checksums of the files that a controller has read."""
    returns: list[float] = Field(repr=False)

    @classmethod
    def of_side(cls, side: Side) -> Self:
        known = side.model_dump(include={"name", "weights_sha256", "files"})
        return cls.of(side.score, sha256=side.sha256, returns=side.score.returns, **known)


class ComparisonSummary(Decision, _Summary):
    """What `rollyard.compare` returns: the gate's verdict, and all that it rests on."""

    candidate: SideSummary | None = None
    """None if it was refused without playing."""
    incumbent: SideSummary | None = None
    episodes: int = 0
    """How many episodes each policy has played."""
    seeds: list[int] = Field(default=[], repr=False)
    gate: dict[str, Any] | None = Field(default=None, repr=False)
    """The gate's keys."""
    env: dict[str, Any] | None = Field(default=None, repr=False)
    """The config of the environment in which both played."""
    inputs: dict[str, str] = Field(default={}, repr=False)
    """Checksums of that environment's input files."""
    changed: list[str] = Field(default=[], repr=False)
    """The code and files that had changed since the policies were scored."""
    record: str | None = Field(default=None, repr=False)
    """The URI of the stored verdict."""

    @classmethod
    def of(cls, stored: Stored[Comparison], **more: Any) -> Self:
        played = stored.manifest
        return cls(
            candidate=SideSummary.of_side(played.candidate),
            incumbent=SideSummary.of_side(played.incumbent) if played.incumbent else None,
            episodes=len(played.candidate.score.returns),
            seeds=played.candidate.score.seeds,
            gate=played.gate,
            env=masked(played.env),
            inputs=played.inputs,
            changed=played.changed,
            record=stored.folder.uri,
            **dict(played.decision),
            **more,
        )


class PromotionSummary(ComparisonSummary):
    """What `rollyard.promote` returns."""

    model: str
    version: int | None
    """The candidate's number, if it is a version."""
    production: int | None
    """The number of the model's production, after this verdict."""
    repeated: bool
    """Whether this verdict was recorded earlier, with the `gate` and `env` that it names."""

    @classmethod
    def of_result(cls, result: PromotionResult, model: Model) -> Self:
        own: dict[str, Any] = {
            "model": model.name,
            "version": result.version.number if result.version else None,
            "production": model.aliases().get("production"),
            "repeated": result.repeated,
        }
        if result.comparison:
            return cls.of(result.comparison, **own)
        return cls(**dict(result.decision), **own)


class ModelSummary(_Summary):
    model: str
    uri: str = Field(repr=False)
    production: int | None
    aliases: dict[str, int] = Field(repr=False)
    version_count: int
    updated: str = Field(repr=False)
    """The time of its newest event, in ISO 8601."""

    @classmethod
    def of(cls, model: Model, **more: Any) -> Self:
        assert model.log.head
        return cls(
            model=model.name,
            uri=model.folder.uri,
            production=model.aliases().get("production"),
            aliases=model.aliases(),
            version_count=len(model.versions),
            updated=model.log.head.time.isoformat(),
            **more,
        )


class ModelList(_Summary):
    """What `rollyard.models()` returns."""

    store: str
    models: list[ModelSummary]


class RollbackSummary(ModelSummary):
    """What `rollyard.rollback` returns."""

    withdrawn: list[int]
    """The numbers of the versions that it has withdrawn."""


class VersionSummary(_Summary):
    version: int
    aliases: list[str]
    withdrawn: bool
    name: str
    """The snapshot that it was copied from, as `RUN@STEP`."""
    mean_return: float | None
    """Its mean return in the verdict that promoted it."""
    weights_sha256: str = Field(repr=False)
    snapshot: str = Field(repr=False)

    @classmethod
    def of(cls, owner: Model, version: Version, **more: Any) -> Self:
        candidate = owner.follow(version.comparison, Comparison).manifest.candidate
        return cls(
            version=version.number,
            aliases=[alias for alias, n in owner.aliases().items() if n == version.number],
            withdrawn=owner.is_withdrawn(version),
            name=candidate.name,
            mean_return=candidate.score.mean_return,
            weights_sha256=version.weights_sha256,
            snapshot=(owner.folder / version.snapshot.path).uri,
            **more,
        )


class EventSummary(_Summary):
    time: str
    """In ISO 8601."""
    action: str
    """A verdict, `rollback`, or `move` for a move of the environment alone."""
    subject: str
    reason: str
    production: int | None
    """The number of the model's production after this event."""
    record: str | None = Field(repr=False)
    """The URI of the stored verdict."""


class ModelHistory(ModelSummary):
    """What `rollyard.models(name)` returns."""

    env: dict[str, Any] | None = Field(repr=False)
    """The config of the environment in which the next candidate is judged."""
    versions: list[VersionSummary] = Field(repr=False)
    history: list[EventSummary] = Field(repr=False)
    """Oldest first."""

    @classmethod
    def of_model(cls, model: Model) -> Self:
        events = [
            EventSummary(
                **event.model_dump(mode="json", include={"time", "action", "subject", "reason"}),
                production=event.line[-1] if event.line else None,
                record=(model.folder / event.comparison.path).uri if event.comparison else None,
            )
            for event in reversed(list(model.history()))
        ]
        env = model.env
        if not env and model.versions:
            env = model.follow(model.versions[0].comparison, Comparison).manifest.env
        versions = [VersionSummary.of(model, version) for version in model.versions]
        return cls.of(model, env=masked(env), versions=versions, history=events)


class ModelCard(VersionSummary):
    """What `rollyard.models(name, version)` returns: all that is known of a version."""

    model: str
    run: str = Field(repr=False)
    step: int = Field(repr=False)
    config: dict[str, Any] = Field(repr=False)
    spaces: dict[str, Any] = Field(repr=False)
    code: dict[str, str] = Field(repr=False)
    """Checksums of its environment's source files."""
    source: str = Field(repr=False)
    """The URI that it was copied from."""
    git: dict[str, str | bool] | None = Field(repr=False)
    packages: dict[str, str] = Field(repr=False)
    inputs: dict[str, str] = Field(repr=False)
    """The URIs of the copies of its run's input files."""
    parent: str | None
    """The version or snapshot that its run started from."""
    extremes: Ranges = Field(repr=False)
    """The lowest and highest values in its run's episodes."""
    scores: dict[str, ScoreSummary] = Field(repr=False)
    """Those that it has of `gate`, `rollout`, `evaluation` and `random`."""
    promotion: ComparisonSummary = Field(repr=False)
    onnx: str | None
    """The URI of the export that `retrain` has made."""

    @classmethod
    def of_version(cls, model: Model, version: Version) -> Self:
        """The version's files are compared with their checksums on the way."""
        snapshot, card = model.snapshot(version).verify().manifest, model.card(version)
        comparison = model.follow(version.comparison, Comparison)
        for file in card.inputs.values():
            check_file(model.folder, file)
        parent = None
        if card.origin:
            own = model.version_with(card.origin.weights_sha256)
            parent = model.ref(own) if own else card.origin.uri
        export = find(model.export_folder(version), Exported)
        scores = {
            "gate": comparison.manifest.candidate.score,
            "rollout": card.rollout,
            "evaluation": snapshot.score,
            "random": card.baseline,
        }
        return cls.of(
            model,
            version,
            model=model.name,
            **snapshot.model_dump(include={"run", "step", "spaces", "code"}),
            config=masked(snapshot.config),
            **card.model_dump(include={"source", "git", "packages"}),
            inputs={path: (model.folder / file.path).uri for path, file in card.inputs.items()},
            parent=parent,
            extremes=card.extremes.overall(),
            scores={name: ScoreSummary.of(s) for name, s in scores.items() if s and s.returns},
            promotion=ComparisonSummary.of(comparison),
            onnx=(export.folder / export.manifest.files[ONNX].path).uri if export else None,
        )
