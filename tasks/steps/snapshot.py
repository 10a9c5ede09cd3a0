"""Snapshot: the evaluated policy, on its own, and shown to act as it did in training."""

from rollyard.core.protocols import Arrays
from rollyard.tasks.dependencies.env_dependencies import scoring_key
from rollyard.tasks.evaluation import action_check
from rollyard.tasks.evaluation.policies import policy_of
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.records.commits import Ref, Stored, commit, write_files
from rollyard.tasks.records.manifests import (
    PROBE,
    RECORDING,
    WEIGHTS,
    Checkpoint,
    Evaluation,
    Snapshot,
)


def snapshot(job: Job, evaluation: Ref) -> Ref:
    """Saves the evaluated policy, and deletes the snapshots that are no longer kept."""
    evaluated = job.open(evaluation, Evaluation)
    stored = job.done(job.run.folder / "snapshots" / evaluated.folder.name, Snapshot)
    stored = stored or _write(job, evaluated)
    _apply_retention(job, newest=stored.folder.name)
    return stored.ref


def _write(job: Job, evaluated: Stored[Evaluation]) -> Stored[Snapshot]:
    run = job.run
    pending = (run.follow(round_.checkpoint, Checkpoint) for round_ in run.state.rounds)
    scored = (evaluated.manifest.step, evaluated.manifest.weights_sha256)
    trained = next(c for c in pending if (c.manifest.step, c.manifest.weights_sha256) == scored)
    folder = run.folder / "snapshots" / evaluated.folder.name
    source = evaluated if WEIGHTS in evaluated.manifest.files else trained  # adapted, or as trained
    weights = source.arrays(WEIGHTS)
    graphs = {name: graph.tobytes() for name, graph in weights.items() if name.endswith(".onnx")}
    contents: dict[str, bytes | Arrays] = {WEIGHTS: weights, PROBE: source.read(PROBE), **graphs}
    if RECORDING in evaluated.manifest.files:
        contents[RECORDING] = evaluated.read(RECORDING)
    known = run.state.dependencies.get(scoring_key(job.config))
    # The folder is named for its weights, so whoever writes these files writes the same policy.
    manifest = Snapshot(
        files=write_files(folder, contents),
        run=run.name,
        step=trained.manifest.step,
        config=run.state.config,
        spaces=run.manifest.spaces,
        code=run.state.code,
        dependencies=known and known.but(recording=None, deviation=None),
        score=evaluated.manifest.score,
        training=trained.manifest.training,
    )
    written = Stored(folder, manifest, sha256="")
    action_check.check(policy_of(written), written.read(PROBE), f"The snapshot at {folder.uri}")
    return commit(folder, manifest)


def _apply_retention(job: Job, newest: str) -> None:
    """Keeps the newest few, the milestones, and the best under each set of conditions."""
    run, rules = job.run, job.config.snapshot
    ranking = run.ranking()
    evaluations = run.evaluations(ranking)
    recent = list(evaluations)[-rules.keep :]
    best = {evaluations[name].conditions: name for name in reversed(ranking)}
    milestones: dict[int, str] = {}
    if rules.every:
        for name, evaluation in evaluations.items():
            if evaluation.step >= rules.every:
                milestones.setdefault(evaluation.step // rules.every, name)
    job.refresh()  # a successor may have other rules
    for name in set(ranking) - {newest, *recent, *best.values(), *milestones.values()}:
        # The manifest goes first, so that a kill here cannot leave a snapshot that looks damaged.
        run.folder.delete(f"snapshots/{name}/{Snapshot.filename}")
        run.folder.delete(f"snapshots/{name}")
