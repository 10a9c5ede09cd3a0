"""Naming runs, finding a run by its name, and finding a snapshot by its REF.

`--fresh` deletes nothing: it starts the name's next generation, in the folder `NAME~2` and so on. A
bare name means the newest generation, and `NAME~1` means the first.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Generic, TypeVar

from rollyard.core.errors import InputError, suggest
from rollyard.core.player_names import names_a_model
from rollyard.infra.stores import Store, at_once, open_store
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.records.commits import Stored, digest, find, in_memory
from rollyard.tasks.records.manifests import RunManifest, Snapshot
from rollyard.tasks.records.model_registry import find_version
from rollyard.tasks.runs.run import Run

T = TypeVar("T")
GROUPS = "_groups"
"""The folder of a store that holds its groups."""
_NAME = r"[^\W_][\w.-]{0,119}"
_FOLDER = re.compile(rf"({_NAME})(?:~([1-9][0-9]{{0,8}}))?")


def check_name(name: str) -> str:
    if not re.fullmatch(_NAME, name) or len(name.encode()) > 240:
        raise InputError(
            f"{name!r} cannot be a run's name. Use up to 120 letters, digits, '.', '_' and '-', "
            "starting with a letter or a digit."
        )
    return name


def check_run_name(name: str, store: Store) -> str:
    """Refuse a group's name too, as commands take either a run's name or a group's."""
    if check_name(name) in (store / GROUPS).names():
        raise InputError(
            f"{name} is the name of a group. Give its seeds or its sweep to resume it (in Python, "
            "to rollyard.run_group), or choose another --name. A search resumes with `tune`."
        )
    return name


def default_name(config: RunConfig, inputs: dict[str, str]) -> str:
    """Derive a name from the config. Defaults are not hashed, so new keys rename no run."""
    env = re.sub(r"[^a-z0-9]+", "-", config.env.id.rpartition(":")[2].lower()).strip("-")[:50]
    keys = digest(config.learning_keys(defaults=False))[:8]
    files = digest(inputs)[:6] if inputs else ""
    return f"{env or 'env'}-{config.agent.kind}-s{config.seed}-{keys}{files}"


class Generations(Generic[T]):
    """The runs or groups of a store, from one listing. A folder counts if it holds `marker`."""

    def __init__(self, store: Store, kind: Callable[[str, Store], T], marker: str) -> None:
        self._store, self._kind, self._marker = store, kind, marker
        self._generations: dict[str, list[int]] = defaultdict(list)
        for folder in store.names():
            if found := _FOLDER.fullmatch(folder):
                self._generations[found[1]].append(int(found[2] or 1))

    def generations(self, name: str) -> list[T]:
        """Return all that have had this name, oldest first."""
        return list(self._numbered(name).values())

    def newest(self, name: str) -> T | None:
        return next(reversed(self.generations(name)), None)

    def next_generation(self, name: str) -> T:
        number = max(self._generations.get(name, [0])) + 1
        return self._kind(name, self._folder(name, number))

    def first_generation(self, name: str) -> T:
        return self._kind(name, self._folder(name, 1))

    def starting_with(self, prefix: str) -> list[str]:
        return [name for name in self._generations if name.startswith(prefix)]

    def folders(self) -> list[Store]:
        """Return the folders that are named like one, whether or not they hold the marker."""
        return [self._folder(name, n) for name, own in self._generations.items() for n in own]

    def all(self, known: Collection[str] = ()) -> list[T]:
        """The folders whose names are `known` count without a look for their marker."""
        found = at_once(lambda name: self._numbered(name, known), self._generations)
        return [one for numbered in found for one in numbered.values()]

    def find(self, name: str) -> T | None:
        """Look up `NAME` or `NAME~N`."""
        if not (found := _FOLDER.fullmatch(name)):
            return None
        return self._numbered(found[1]).get(int(found[2])) if found[2] else self.newest(name)

    def in_folder(self, folder: str) -> T | None:
        """Look up a folder, which unlike a name means the same after `--fresh`."""
        return self.find(folder if "~" in folder else f"{folder}~1")

    def _numbered(self, name: str, known: Collection[str] = ()) -> dict[int, T]:
        def counts(folder: Store) -> bool:
            return folder.name in known or folder.read(self._marker) is not None

        numbers = [
            n for n in sorted(self._generations.get(name, [])) if counts(self._folder(name, n))
        ]
        return {
            n: self._kind(name if n == numbers[-1] else f"{name}~{n}", self._folder(name, n))
            for n in numbers
        }

    def _folder(self, name: str, generation: int) -> Store:
        return self._store / (name if generation == 1 else f"{name}~{generation}")


class RunIndex(Generations[Run]):
    """The runs of a store."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, Run, RunManifest.filename)

    def get(self, name: str) -> Run:
        if run := self.find(name if _FOLDER.fullmatch(name) else check_name(name)):
            return run
        groups = (self._store / GROUPS).names()
        if name in groups:
            raise InputError(f"{name} is a group. Name one of its runs: rollyard show {name}")
        hint = suggest(name, [*self._generations, *groups]) or "Name its store with --store."
        raise InputError(f"There is no run {name} in {self._store.uri}. {hint}")


def find_snapshot(ref: str, store: Store) -> Stored[Snapshot]:
    """Look up `RUN` (its best), `RUN@latest`, `RUN@STEP`, `model:NAME@VERSION`, a path or a URI.

    A run's snapshot is read into memory, since a live run's retention may remove it at any time.
    """
    if names_a_model(ref):
        model, version = find_version(ref, store)
        return model.snapshot(version)
    if "/" in ref or (Path(ref[:255]) / Snapshot.filename).is_file():
        if found := _read_snapshot(open_store(ref.removesuffix(f"/{Snapshot.filename}"))):
            return found
        raise InputError(f"There is no snapshot at {ref}. Name a folder in a run's snapshots/.")

    name, _, which = ref.partition("@")
    run = RunIndex(store).get(name)
    # If the first choice has just been removed, a better one has come: list them again.
    tried: list[list[str]] = []
    while tried.count(candidates := _candidates(run, which.lower())) < 2:
        for candidate in candidates if candidates in tried else candidates[:1]:
            if found := _read_snapshot(run.folder / "snapshots" / candidate):
                return found
        tried.append(candidates)
    raise InputError(f"{name} has no snapshot yet. It gets one at the end of each round.")


def _read_snapshot(folder: Store) -> Stored[Snapshot] | None:
    """Return None if retention has removed the snapshot, which it does manifest first."""
    if not (stored := find(folder, Snapshot)):
        return None
    loaded = in_memory(stored)
    return loaded if loaded.is_whole or find(folder, Snapshot) else None


def _candidates(run: Run, which: str) -> list[str]:
    ranking = run.ranking()
    if which in ("", "best") or not ranking:
        return ranking
    steps = {name: e.step for name, e in reversed(run.evaluations(ranking).items())}
    if which == "latest":
        return list(steps)
    if matches := [name for name, step in steps.items() if step == _number(which)]:
        return matches
    kept = ", ".join(map(str, sorted(set(steps.values()))))
    raise InputError(f"{run.name} has no snapshot @{which}. Choose latest, or a step from: {kept}.")


def _number(text: str) -> float | None:
    try:
        return float(text.replace(",", ""))
    except ValueError:
        return None
