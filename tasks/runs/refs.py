"""From a REF to a snapshot."""

from pathlib import Path

from rollyard.core.errors import InputError
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.models.config import names_a_model
from rollyard.tasks.models.registry import find_version
from rollyard.tasks.records.manifests import Snapshot
from rollyard.tasks.records.record import Stored, find
from rollyard.tasks.runs.names import Names
from rollyard.tasks.runs.run import Run


def find_snapshot(ref: str, store: Store) -> Stored[Snapshot]:
    """`RUN` (its best), `RUN@latest`, `RUN@STEP`, `model:NAME@VERSION`, or a path or URI."""
    if names_a_model(ref):
        model, version = find_version(ref, store)
        return model.snapshot(version)
    if "/" in ref or (Path(ref[:255]) / Snapshot.filename).is_file():
        if found := find(open_store(ref.removesuffix(f"/{Snapshot.filename}")), Snapshot):
            return found
        raise InputError(f"There is no snapshot at {ref}. Name a folder in a run's snapshots/.")

    name, _, which = ref.partition("@")
    run = Names(store).get(name)
    for candidate in _candidates(run, which.lower()):
        if found := find(run.folder / "snapshots" / candidate, Snapshot):
            return found
    raise InputError(f"{name} has no snapshot yet. It gets one at the end of each round.")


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
