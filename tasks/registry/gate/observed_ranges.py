"""Collects the lowest and highest values of a policy's earlier episodes, from the store.

Where no range is declared, the gate's test allows for these values to recur.
"""

import logging
from collections.abc import Iterator, Sequence

from rollyard.core.errors import DamagedError, InputError
from rollyard.infra.stores import Store, at_once
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.records import metrics
from rollyard.tasks.records.commits import M, Stored, find
from rollyard.tasks.records.manifests import Prefill, Rollout, RunManifest, Snapshot
from rollyard.tasks.records.model_registry import COMPARISONS, MODELS, Card, Comparison, Side
from rollyard.tasks.records.score_ranges import UNKNOWN_ENV, ScoreRanges, env_key
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)


def evaluation_key(config: RunConfig) -> str:
    """The key under which `ScoreRanges` holds the episodes of the evaluation environment."""
    return env_key(config.evaluation_env, config.evaluate.max_frames)


def of_snapshot(snapshot: Stored[Snapshot], config: RunConfig, store: Store) -> ScoreRanges:
    """The extremes of the snapshot, its card, its run, and the runs that warm-started that run."""
    manifest = snapshot.manifest
    own = ScoreRanges.of(evaluation_key(config), manifest.score.columns())
    trained = manifest.training.extremes if manifest.training else ScoreRanges()
    return own.including(trained, *_of_lineage(snapshot.folder, store))


def of_comparisons(
    store: Store, env_id: str, policies: Sequence[tuple[str, str | None]]
) -> ScoreRanges:
    """The extremes of earlier comparisons. Each of `policies` is a name and a checksum."""
    runs = {_run_of(name) for name, _ in policies}
    weights = {checksum for _, checksum in policies if checksum}
    marks = {"first", *(checksum[:16] for checksum in weights)}
    folders = [store / COMPARISONS / name for name in (store / COMPARISONS).names()]
    for model in (store / MODELS).names():
        verdicts = store / MODELS / model / "verdicts"
        folders += [verdicts / name for name in verdicts.names() if marks & {*name.split("-")}]
        moves = store / MODELS / model / "moves"
        folders += [moves / name for name in moves.names()]

    def is_ours(side: Side) -> bool:
        return side.sha256 in weights or _run_of(side.name) in runs

    def read(folder: Store) -> ScoreRanges:
        played = _read_or_warn(folder, Comparison)
        if not played or played.env["id"] != env_id:
            return ScoreRanges()
        sides = [side for side in (played.candidate, played.incumbent) if side and is_ours(side)]
        return ScoreRanges().including(
            *(ScoreRanges.of(played.env_key, s.score.columns()) for s in sides)
        )

    return ScoreRanges().including(*at_once(read, folders))


def _run_of(name: str) -> str:
    """A snapshot's name without its step. A model's versions and callables keep theirs whole."""
    return name if ":" in name else name.partition("@")[0]


def _of_lineage(folder: Store, store: Store) -> Iterator[ScoreRanges]:
    """Follows a version to its run, and a warm start to its source, while they are in the store."""
    visited: set[str] = set()
    while folder.uri not in visited:
        visited.add(folder.uri)
        source = None
        if card := _read_or_warn(folder, Card):
            yield card.extremes
            for score in filter(None, [card.baseline, card.rollout]):
                yield ScoreRanges.of(UNKNOWN_ENV, score.columns())
            source = card.source
        elif run := _run_with(folder):
            yield from _of_run(run)
            source = origin.uri if (origin := run.manifest.origin) else None
        if not (key := source and store.key_of(source)):
            return
        folder = store / key


def _run_with(snapshot: Store) -> Run | None:
    """The run that made a snapshot, found by the evaluation, which outlasts the snapshot."""
    if snapshot.parent.name != "snapshots":
        return None
    home = snapshot.parent.parent
    is_there = home.read(RunManifest.filename) and (home / "evaluations" / snapshot.name).names()
    return Run(home.name, home) if is_there else None


def _of_run(run: Run) -> Iterator[ScoreRanges]:
    config, conditions = run.config, run.conditions()
    evaluated = evaluation_key(config)
    prefill = _read_or_warn(run.folder / "prefill", Prefill)
    if prefill:
        yield ScoreRanges.of(env_key(config.env), prefill.baseline.columns())
    for evaluation in run.evaluations().values():
        env = evaluated if evaluation.conditions == conditions else UNKNOWN_ENV
        yield ScoreRanges.of(env, evaluation.score.columns())
    for name in (run.folder / "rollouts").names():
        if rollout := _read_or_warn(run.folder / "rollouts" / name, Rollout):
            is_current = run.state.rollout and run.state.rollout.path == f"rollouts/{name}"
            yield ScoreRanges.of(evaluated if is_current else UNKNOWN_ENV, rollout.score.columns())

    checkpoint = run.newest_checkpoint()
    training = checkpoint.training if checkpoint else None
    if training:
        yield training.extremes
    if not training or training.since_step:
        rows = metrics.read_rows(run.folder)
        older = [row for row in rows if not training or row["step"] <= training.since_step]
        returns = _estimated_returns(older, prefill.baseline.mean_return if prefill else None)
        yield ScoreRanges.of(UNKNOWN_ENV, {"return": returns})


def _estimated_returns(rows: Sequence[metrics.Row], before: float | None) -> Iterator[float]:
    """Estimates single returns from the curves, which hold only each update's mean return.

    A mean of n episodes shows one disaster at an n-th of its size. So each fall from the mean
    before is put down to a single episode, which errs on the safe side.
    """
    counted = 0
    for row in rows:
        if "episode/return" in row:
            mean, episodes = row["episode/return"], row.get("run/episodes", counted + 1)
            yield mean
            if before is not None and mean < before:
                yield before - (before - mean) * max(1, episodes - counted)
            before, counted = mean, episodes


def _read_or_warn(folder: Store, kind: type[M]) -> M | None:
    try:
        return stored.manifest if (stored := find(folder, kind)) else None
    except (DamagedError, InputError) as error:
        logger.warning("%s The gate goes without its episodes.", error)
        return None
