"""From a REF to a snapshot."""

from pathlib import Path

from rollyard.core.errors import InputError
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.config.gate import names_a_model
from rollyard.tasks.records.manifests import Snapshot
from rollyard.tasks.records.record import Stored, find, in_memory
from rollyard.tasks.runs.models import find_version
from rollyard.tasks.runs.names import Names
from rollyard.tasks.runs.run import Run


def find_snapshot(ref: str, store: Store) -> Stored[Snapshot]:
    """`RUN` (its best), `RUN@latest`, `RUN@STEP`, `model:NAME@VERSION`, or a path or URI.

    A run's snapshot is read into memory, since a live run's retention may remove it at any time.
    """
    if names_a_model(ref):
        model, version = find_version(ref, store)
        return model.snapshot(version)
    if "/" in ref or (Path(ref[:255]) / Snapshot.filename).is_file():
        if found := _read(open_store(ref.removesuffix(f"/{Snapshot.filename}"))):
            return found
        raise InputError(f"There is no snapshot at {ref}. Name a folder in a run's snapshots/.")

    name, _, which = ref.partition("@")
    run = Names(store).get(name)
    # If the first choice has just been removed, a better one has come: list them again.
    tried: list[list[str]] = []
    while tried.count(candidates := _candidates(run, which.lower())) < 2:
        for candidate in candidates if candidates in tried else candidates[:1]:
            if found := _read(run.folder / "snapshots" / candidate):
                return found
        tried.append(candidates)
    raise InputError(f"{name} has no snapshot yet. It gets one at the end of each round.")


def _read(folder: Store) -> Stored[Snapshot] | None:
    """Retention removes the manifest first: while that is there, a missing file is damage."""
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
