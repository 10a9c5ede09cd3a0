"""What the gate and the registry commit. docs/promotion.md shows where."""

from typing import Any, ClassVar, Literal, TypeAlias

from rollyard.tasks.records.log import Link
from rollyard.tasks.records.manifests import Origin
from rollyard.tasks.records.record import File, Manifest, Part, Record
from rollyard.tasks.records.scores import Score

Verdict: TypeAlias = Literal["promote", "reject", "inconclusive"]
ONNX = "model.onnx"


class Decision(Part):
    verdict: Verdict
    reason: str
    difference: float | None = None
    """The candidate's mean return less the incumbent's."""
    interval: tuple[float, float] | None = None
    """Its two-sided 95% interval."""


class Side(Part):
    """One policy's part in a comparison."""

    name: str
    weights_sha256: str | None
    """A callable has none."""
    score: Score


class Comparison(Manifest):
    decision: Decision
    candidate: Side
    incumbent: Side | None
    gate: dict[str, Any]
    env: dict[str, Any]
    max_frames: int
    code: dict[str, str]
    """Of the environment, as it was played."""


class Card(Manifest):
    """Where a version came from. It lies beside the copy of its snapshot, which has the config."""

    filename: ClassVar[str] = "card.json"
    source: str
    git: dict[str, str | bool] | None = None
    packages: dict[str, str] = {}
    origin: Origin | None = None
    baseline: Score | None = None
    rollout: Score | None = None
    bundle: File | None = None
    """The code that its run sent to the pools, below the model's folder."""


class Exported(Manifest):
    """A version as `ONNX`."""


class Version(Part):
    number: int
    weights_sha256: str
    snapshot: Link
    comparison: Link
    """The one that promoted it."""


class Event(Record):
    """An entry of a model's history, with the model's whole state after it."""

    action: Verdict | Literal["rollback"]
    subject: str
    """The candidate, or the version that a rollback restored."""
    reason: str
    comparison: Link | None = None
    versions: list[Version]
    line: list[int]
    """The versions that are not withdrawn, in the order in which they served."""
