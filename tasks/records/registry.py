"""What the gate and the registry commit. docs/reference/store.md shows where."""

from typing import Any, ClassVar, Literal, TypeAlias

from rollyard.tasks.records.extremes import UNKNOWN_ENV, Extremes
from rollyard.tasks.records.manifests import Origin
from rollyard.tasks.records.record import File, Link, Manifest, Part, Record
from rollyard.tasks.records.scores import Score

Verdict: TypeAlias = Literal["promote", "reject", "inconclusive"]
ONNX = "model.onnx"
COMPARISONS = "_comparisons"


class LimitResult(Part):
    """How the candidate did on one side of a limit, or on the floor."""

    name: str
    kind: Literal["min", "max", "floor"]
    limit: float
    status: Literal["holds", "broken", "open"]
    mean: float | None
    """Over the episodes that reported the metric."""
    bound: float | None
    """The mean's one-sided 95% bound on the limit's side, if every episode reported the metric."""
    reported: int


class Decision(Part):
    verdict: Verdict
    reason: str
    difference: float | None = None
    """The candidate's mean return less the incumbent's."""
    interval: tuple[float, float] | None = None
    """Its two-sided 95% interval."""
    range: tuple[float, float] | None = None
    """The lowest and highest return that the interval allows for."""
    limits: list[LimitResult] = []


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
    env_key: str = UNKNOWN_ENV
    """Under which its episodes count among `Extremes`."""
    max_frames: int
    code: dict[str, str]
    """Of the environment, as it was played."""
    inputs: dict[str, str] = {}
    """Checksums of the files that it was played on."""
    changed: list[str] = []
    """What was no longer as when the candidate, or the environment's snapshot, was scored."""


class Card(Manifest):
    """Where a version came from. It lies beside the copy of its snapshot, which has the config."""

    filename: ClassVar[str] = "card.json"
    source: str
    git: dict[str, str | bool] | None = None
    packages: dict[str, str] = {}
    origin: Origin | None = None
    baseline: Score | None = None
    rollout: Score | None = None
    extremes: Extremes = Extremes()
    """Of all the episodes of its run, and of the runs that this was trained on from."""
    bundle: File | None = None
    """The code that its run sent to the pools, below the model's folder."""
    inputs: dict[str, File] = {}
    """The copies of its run's input files, by their paths. They lie there too."""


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
