"""The model registry in a store: the gate's comparisons, and each model's versions and history.

`tasks/registry/` decides what is written here. docs/reference/store.md shows the paths.
"""

import logging
import re
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self, TypeAlias

from rollyard.core.errors import DamagedError, InputError, suggest
from rollyard.core.player_names import REF_PREFIX
from rollyard.infra.stores import Store
from rollyard.tasks.config.gate import MODEL_NAME, check_model_name
from rollyard.tasks.records import commits
from rollyard.tasks.records.append_log import AppendLog
from rollyard.tasks.records.commits import File, Link, M, Manifest, Part, Record, Stored
from rollyard.tasks.records.manifests import Origin, Snapshot
from rollyard.tasks.records.score_ranges import UNKNOWN_ENV, ScoreRanges
from rollyard.tasks.records.scores import Score

logger = logging.getLogger(__name__)
Verdict: TypeAlias = Literal["promote", "reject", "inconclusive"]
ONNX = "model.onnx"
MODELS = "_models"
COMPARISONS = "_comparisons"


class LimitResult(Part):
    """How the candidate did on one side of a limit, or on the floor."""

    name: str
    kind: Literal["min", "max", "floor"]
    limit: float
    status: Literal["holds", "broken", "open"]
    mean: float | None
    """The mean over the episodes that reported the metric."""
    bound: float | None
    """The mean's one-sided 95% bound on the limit's side, if every episode reported the metric."""
    reported: int


class Decision(Part):
    """The gate's verdict, with its reason and its statistics."""

    verdict: Verdict
    reason: str
    difference: float | None = None
    """The candidate's mean return less the incumbent's."""
    interval: tuple[float, float] | None = None
    """The two-sided 95% interval of that difference."""
    range: tuple[float, float] | None = None
    """The lowest and highest return that the interval allows for."""
    limits: list[LimitResult] = []


class Side(Part):
    """One policy's score in a comparison."""

    name: str
    weights_sha256: str | None
    """None for a controller or an ONNX file."""
    source_sha256: str | None = None
    """The checksum of an ONNX model, or of a controller's source code."""
    files: dict[str, str] = {}
    """Checksums of the files that a controller has read."""
    score: Score

    @property
    def sha256(self) -> str | None:
        return self.weights_sha256 or self.source_sha256


class Comparison(Manifest):
    """The episodes that a candidate and an incumbent played, and the gate's decision."""

    decision: Decision
    candidate: Side
    incumbent: Side | None
    gate: dict[str, Any]
    env: dict[str, Any]
    env_key: str = UNKNOWN_ENV
    """The key under which these episodes count in `ScoreRanges`."""
    max_frames: int
    code: dict[str, str]
    """Checksums of the environment's source files, as they were played."""
    inputs: dict[str, str] = {}
    """Checksums of the environment's input files, as they were played."""
    changed: list[str] = []
    """What had changed since the candidate, or the environment's snapshot, was scored."""
    moved_env: dict[str, Any] | None = None
    """The environment that the model has if this verdict promotes, unless it keeps its own."""


class Ask(Manifest):
    """The environment in which the gate first looked at a pair. It is stored before the verdict."""

    filename: ClassVar[str] = "ask.json"
    env: dict[str, Any]
    inputs: dict[str, str]
    """Checksums of its input files, but for those that always change."""
    code: dict[str, str] = {}
    variables: dict[str, str] = {}
    """Short checksums of the variables that it uses, but for those that playing changes."""


class Card(Manifest):
    """A version's origin. It is stored beside the copy of the snapshot, which has the config."""

    filename: ClassVar[str] = "card.json"
    source: str
    git: dict[str, str | bool] | None = None
    packages: dict[str, str] = {}
    origin: Origin | None = None
    baseline: Score | None = None
    rollout: Score | None = None
    extremes: ScoreRanges = ScoreRanges()
    """The ranges over all episodes of its run, and of the runs that it was warm-started from."""
    bundle: File | None = None
    """The code that its run sent to the pools, below the model's folder."""
    inputs: dict[str, File] = {}
    """The copies of its run's input files, by their paths, also below the model's folder."""


class Exported(Manifest):
    """A version's export, in the file `ONNX`."""


class Version(Part):
    """A promoted policy, numbered from 1."""

    number: int
    weights_sha256: str
    snapshot: Link
    comparison: Link
    """The comparison that promoted it."""


class Event(Record):
    """An entry of a model's history, with the model's whole state after it."""

    action: Verdict | Literal["rollback", "move"]
    subject: str
    """The candidate, or the version that a rollback restored."""
    reason: str
    comparison: Link | None = None
    versions: list[Version]
    line: list[int]
    """The numbers of the versions that are not withdrawn. The last is production."""
    env: dict[str, Any] | None = None
    """The environment that the model has moved to. None while it has its first version's."""


class Model:
    """A named model, as of the last refresh of its log. It exists once the log has an event.

    A damaged newest event is an error, since the event before it might name a withdrawn version.
    """

    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, check_model_name(name)
        self.folder = store / MODELS / name
        self.log = AppendLog(self.folder / "history", Event, strict=True)

    @classmethod
    def existing(cls, store: Store, name: str) -> Self:
        if not (model := cls(store, name)).log.head:
            hint = suggest(name, model_names(store)) or "`rollyard promote` makes one."
            raise InputError(f"There is no model {name} in {store.uri}. {hint}")
        return model

    @property
    def versions(self) -> list[Version]:
        return self.log.head.versions if self.log.head else []

    @property
    def line(self) -> list[int]:
        """The numbers of the versions that are not withdrawn, in the order of their promotion."""
        return self.log.head.line if self.log.head else []

    @property
    def env(self) -> dict[str, Any] | None:
        return self.log.head.env if self.log.head else None

    def next_event(self, **fields: Any) -> Event:
        """Return an event that keeps the model's state, except as the fields say."""
        state: dict[str, Any] = {"versions": self.versions, "line": self.line, "env": self.env}
        return Event(**state | fields)

    def append(self, event: Event) -> bool:
        """Append an event and refresh the model. Returns False if another writer was first."""
        is_ours = self.log.append(event)
        self.log.refresh()
        return is_ours

    def history(self) -> Iterator[Event]:
        """Yield the events that can be read, newest first."""
        for slot in reversed(range(self.log.length)):
            try:
                yield self.log.read(slot)
            except DamagedError as error:
                logger.warning("%s It is left out.", error)

    @property
    def production(self) -> Version | None:
        return self.versions[self.line[-1] - 1] if self.line else None

    def aliases(self) -> dict[str, int]:
        aliases = dict(zip(["production", "previous"], reversed(self.line), strict=False))
        return aliases | ({"latest": max(self.line)} if self.line else {})

    def version(self, which: str) -> Version:
        """Return the version that a number or an alias names."""
        numbers = {str(version.number): version.number for version in self.versions}
        if number := (self.aliases() | numbers).get(re.sub(r"^v?0*(?=\d)", "", which.lower())):
            return self.versions[number - 1]
        choices = ", ".join([*self.aliases(), *numbers])
        hint = f"Choose from: {choices}." if choices else "No candidate has passed its gate yet."
        raise InputError(f"The model {self.name} has no version @{which}. {hint}")

    def version_with(self, weights_sha256: str) -> Version | None:
        return next((v for v in self.versions if v.weights_sha256 == weights_sha256), None)

    def is_withdrawn(self, version: Version) -> bool:
        return version.number not in self.line

    def ref(self, version: Version) -> str:
        return f"{REF_PREFIX}{self.name}@{version.number}"

    def snapshot(self, version: Version) -> Stored[Snapshot]:
        return self.follow(version.snapshot, Snapshot)

    def card(self, version: Version) -> Card:
        return commits.load(self.folder / version.snapshot.path, Card).manifest

    def bundle(self, version: Version) -> bytes | None:
        file = self.card(version).bundle
        return commits.read_file(self.folder, file) if file else None

    def export_folder(self, version: Version) -> Store:
        return self.folder / "exports" / str(version.number)

    def link(self, stored: Stored[Snapshot] | Stored[Comparison]) -> Link:
        return Link(path=str(self.folder.key_of(stored.folder.uri)), sha256=stored.sha256)

    def follow(self, link: Link, kind: type[M]) -> Stored[M]:
        return commits.load(self.folder / link.path, kind, link.sha256)


def model_names(store: Store) -> list[str]:
    names = (name for name in (store / MODELS).names() if re.fullmatch(MODEL_NAME, name))
    return [name for name in names if (store / MODELS / name / "history").names()]


def all_models(store: Store) -> Iterator[Model]:
    """Yield the store's models. One that cannot be read is left out, with a warning."""
    for name in model_names(store):
        try:
            yield Model(store, name)
        except (DamagedError, InputError) as error:
            logger.warning("%s", error)


def find_version(ref: str, store: Store) -> tuple[Model, Version]:
    """Look up `model:NAME@VERSION` or `model:NAME@ALIAS`. A bare `model:NAME` is production."""
    name, _, which = ref[len(REF_PREFIX) :].partition("@")
    model = Model.existing(store, name)
    return model, model.version(which or "production")
