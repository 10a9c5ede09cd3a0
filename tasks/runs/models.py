"""A model's folder in a store, and reading and extending its history.

The history is an append-only log. A damaged newest event is an error, since the event before it
might name a version that has been withdrawn.
"""

import logging
import re
from collections.abc import Iterator
from typing import Self

from rollyard.core.errors import DamagedError, InputError, suggest
from rollyard.infra.stores import Store
from rollyard.tasks.config.gate import MODEL_NAME, REF_PREFIX, check_model_name
from rollyard.tasks.records.log import AppendLog
from rollyard.tasks.records.manifests import Snapshot
from rollyard.tasks.records.record import Link, M, Stored, load, read_file
from rollyard.tasks.records.registry import Card, Comparison, Event, Version

logger = logging.getLogger(__name__)
MODELS = "_models"


class Model:
    """As it was when it was opened or last refreshed. It exists once it has an event."""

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

    def append(self, event: Event) -> bool:
        """False if another writer was first. Either way, the model is refreshed."""
        is_ours = self.log.append(event)
        self.log.refresh()
        return is_ours

    def history(self) -> Iterator[Event]:
        """Newest first."""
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
        """By its number or an alias."""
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
        return load(self.folder / version.snapshot.path, Card).manifest

    def bundle(self, version: Version) -> bytes | None:
        file = self.card(version).bundle
        return read_file(self.folder, file) if file else None

    def export_folder(self, version: Version) -> Store:
        return self.folder / "exports" / str(version.number)

    def link(self, stored: Stored[Snapshot] | Stored[Comparison]) -> Link:
        return Link(path=str(self.folder.key_of(stored.folder.uri)), sha256=stored.sha256)

    def follow(self, link: Link, kind: type[M]) -> Stored[M]:
        return load(self.folder / link.path, kind, link.sha256)


def model_names(store: Store) -> list[str]:
    names = (name for name in (store / MODELS).names() if re.fullmatch(MODEL_NAME, name))
    return [name for name in names if (store / MODELS / name / "history").names()]


def all_models(store: Store) -> Iterator[Model]:
    """A model that cannot be read does not hide the others."""
    for name in model_names(store):
        try:
            yield Model(store, name)
        except (DamagedError, InputError) as error:
            logger.warning("%s", error)


def find_version(ref: str, store: Store) -> tuple[Model, Version]:
    """`model:NAME@VERSION` or `model:NAME@ALIAS`; without either, production."""
    name, _, which = ref[len(REF_PREFIX) :].partition("@")
    model = Model.existing(store, name)
    return model, model.version(which or "production")
