"""Finds the saved rollout that a REF names, and the run that knows its spaces."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rollyard.core.errors import InputError
from rollyard.core.protocols import Arrays
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.records.commits import Stored, find
from rollyard.tasks.records.manifests import WEIGHTS, Evaluation, Rollout
from rollyard.tasks.runs.lookup import RunIndex, find_snapshot
from rollyard.tasks.runs.run import Run


@dataclass(frozen=True)
class SavedRollout:
    rollout: Stored[Rollout]
    run: Run

    @property
    def spaces(self) -> Spaces:
        return Spaces.from_description(self.run.manifest.spaces)

    def episodes(self) -> Iterator[tuple[int | None, Arrays]]:
        """Each episode's seed and arrays. One in a block, or cut by `--steps`, has no seed."""
        seeds = iter(self.rollout.manifest.own_seeds)
        for name in [name for name in self.rollout.manifest.files if name.endswith(".npz")]:
            with np.load(io.BytesIO(self.rollout.read(name)), allow_pickle=False) as steps:
                yield next(seeds, None), dict(steps)


def rollout_at(ref: str) -> Stored[Rollout] | None:
    """The rollout at a path or URI, or None if `ref` names something else."""
    if "/" not in ref and not (Path(ref[:255]) / Rollout.filename).is_file():
        return None
    folder = open_store(ref.removesuffix(f"/{Rollout.filename}"))
    return None if WEIGHTS in folder.names() else find(folder, Rollout)


def find_saved_rollout(ref: str, store: Store) -> SavedRollout:
    """Takes a rollout's folder, or a snapshot that its run has rolled out."""
    names = RunIndex(store)
    if rollout := rollout_at(ref):
        if run := _run_of(rollout, names.all()):
            return SavedRollout(rollout, run)
        raise InputError(
            f"No run in {store.uri} made the snapshot that {rollout.folder.uri} played, so its "
            "spaces are unknown. Name that run's store with --store."
        )

    snapshot = find_snapshot(ref, store).manifest
    weights = snapshot.files[WEIGHTS].sha256
    for run in reversed(names.generations(snapshot.run.partition("~")[0])):
        folder = run.folder / "rollouts"
        rollouts = filter(None, (find(folder / name, Rollout) for name in folder.names()))
        if own := [rollout for rollout in rollouts if rollout.manifest.weights_sha256 == weights]:
            return SavedRollout(max(own, key=lambda rollout: rollout.manifest.time), run)
    raise InputError(
        f"{store.uri} holds no rollout of {ref}. Make one with rollyard rollout, and export the "
        "folder that it is saved in."
    )


def _run_of(rollout: Stored[Rollout], runs: list[Run]) -> Run | None:
    """The run whose evaluations hold the rollout's weights. The likeliest runs are read first."""
    same_name = f"evaluations/{rollout.manifest.snapshot}/{Evaluation.filename}"

    def unlikelihood(run: Run) -> tuple[bool, bool]:
        return not run.folder.key_of(rollout.folder.uri), not run.folder.read(same_name)

    for run in sorted(runs, key=unlikelihood):
        for evaluation in run.evaluations().values():
            adapted = evaluation.files.get(WEIGHTS)
            weights = adapted.sha256 if adapted else evaluation.weights_sha256
            if weights == rollout.manifest.weights_sha256:
                return run
    return None
