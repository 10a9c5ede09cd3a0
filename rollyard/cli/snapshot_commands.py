"""The commands that take one snapshot: evaluate, rollout and export."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from rollyard.cli import printing
from rollyard.cli.options import Imports, Json, Ref, StoreUri, Trust
from rollyard.cli.printing import Output, Printer
from rollyard.core.errors import InputError
from rollyard.infra.stores import open_store

if TYPE_CHECKING:
    from rollyard.tasks.exports.minari_dataset import Dataset
    from rollyard.tasks.exports.onnx import Export, Port
    from rollyard.tasks.records.commits import Stored
    from rollyard.tasks.records.manifests import Rollout, Snapshot
    from rollyard.tasks.records.scores import Score

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[env.KEY=VALUE]...", help="Changes to the environment."),
]
Episodes = Annotated[
    int | None, typer.Option(min=1, max=100_000, help="By default, the run's rollout.episodes.")
]
Seed = Annotated[int | None, typer.Option(min=0, help="Draws the episodes. By default, the run's.")]


def evaluate(
    ref: Ref,
    overrides: Overrides = None,
    episodes: Episodes = None,
    seed: Seed = None,
    store: StoreUri = None,
    trust: Trust = False,
    imports: Imports = None,
    json: Json = False,
) -> None:
    """Score a snapshot."""
    with Printer(json) as printer:
        from rollyard.tasks.evaluation.standalone import open_evaluator

        opened = open_evaluator(ref, open_store(store), overrides or [], seed, trust, imports or [])
        with opened as evaluator, printer.progress_bars():
            score = evaluator.evaluate(episodes)
        printer.result(_score_output(evaluator.snapshot, score))


def rollout(
    ref: Ref,
    overrides: Overrides = None,
    episodes: Episodes = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Stop after this many frames.")] = None,
    videos: Annotated[int | None, typer.Option(min=0, help="How many episodes to film.")] = None,
    out: Annotated[
        str | None,
        typer.Option(help="An empty folder or S3 prefix. By default, one in ./rollouts."),
    ] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Also write the episodes as CSV.")] = False,
    task: Annotated[
        int | None, typer.Option(min=0, help="For MLSH: adapt a fresh master to this task.")
    ] = None,
    subpolicy: Annotated[
        int | None, typer.Option(min=0, help="For MLSH: have this sub-policy act throughout.")
    ] = None,
    seed: Seed = None,
    store: StoreUri = None,
    trust: Trust = False,
    imports: Imports = None,
    json: Json = False,
) -> None:
    """Play a snapshot, saving every step and some videos."""
    with Printer(json) as printer:
        from rollyard.tasks.evaluation.standalone import open_evaluator

        changes = _with_flags(overrides, task=task, subpolicy=subpolicy, csv=csv or None)
        opened = open_evaluator(ref, open_store(store), changes, seed, trust, imports or [])
        with opened as evaluator, printer.progress_bars():
            stored = evaluator.rollout(episodes, steps, videos, out)
        printer.result(_score_output(evaluator.snapshot, stored.manifest.score, stored))


def export(
    ref: Annotated[
        str,
        typer.Argument(help="A snapshot, as for evaluate. For --minari, a rollout's folder too."),
    ],
    overrides: Overrides = None,
    onnx: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write the policy to this path or S3 URI, once checked."),
    ] = None,
    minari: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Make the rollout a dataset, such as cartpole/ppo-v0."),
    ] = None,
    task: Annotated[
        int | None, typer.Option(min=0, help="For MLSH: export only this task's master.")
    ] = None,
    subpolicy: Annotated[
        int | None, typer.Option(min=0, help="For MLSH: export only this sub-policy.")
    ] = None,
    store: StoreUri = None,
    trust: Trust = False,
    json: Json = False,
) -> None:
    """Export a snapshot as an ONNX model, or its rollout as a Minari dataset."""
    with Printer(json) as printer:
        changes = _with_flags(overrides, task=task, subpolicy=subpolicy)
        if onnx is None and minari is None:
            raise InputError("Say what to export: --onnx FILE, --minari ID, or both.")
        if onnx is None and changes:
            raise InputError(
                f"--minari exports episodes as they were played, so {changes[0]} cannot apply. "
                "Give it to rollyard rollout, and export the folder that this saves."
            )

        from rollyard.tasks.evaluation.standalone import open_evaluator
        from rollyard.tasks.exports import minari_dataset, saved_rollouts
        from rollyard.tasks.exports.onnx import destination, export_onnx, require_onnx

        opened, outputs = open_store(store), []
        if minari is not None:
            minari_dataset.vacant_folder(minari)
            saved = saved_rollouts.find_saved_rollout(ref, opened)
        if onnx is not None:
            require_onnx()
            target = destination(onnx)
            if saved_rollouts.rollout_at(ref):
                raise InputError(f"--onnx needs a snapshot, and {ref} is a rollout. Name its run.")
            with open_evaluator(ref, opened, changes, None, trust) as evaluator:
                if evaluator.snapshot.folder.key_of(target.uri):
                    raise InputError(f"--onnx: {onnx} is inside the snapshot, which never changes.")
                exported = export_onnx(evaluator)
            target.parent.write(target.name, exported.model)
            outputs.append(_onnx_output(exported, target.uri, evaluator.snapshot.folder.uri))
        if minari is not None:
            dataset = minari_dataset.export_minari(saved, minari)
            outputs.append(_minari_output(dataset, saved.rollout.folder.uri))
        data = {key: value for output in outputs for key, value in output.data.items()}
        printer.result(Output(data, printing.paragraphs(*(output.text for output in outputs))))


def _with_flags(overrides: list[str] | None, **flags: int | None) -> list[str]:
    given = (f"rollout.{key}={value}" for key, value in flags.items() if value is not None)
    return [*(overrides or []), *given]


def _score_output(
    snapshot: "Stored[Snapshot]", score: "Score", rollout: "Stored[Rollout] | None" = None
) -> Output:
    from rollyard.cli.run_output import task_table

    data = {"snapshot": snapshot.folder.uri, **score.model_dump(mode="json")}
    facts = [("snapshot", snapshot.folder.uri), ("episodes", str(len(score.returns)))]
    texts = score.mean_texts()
    if score.mean_return is not None:
        texts["return"] = printing.mean(score.mean_return, score.interval)
    facts += texts.items()
    if rollout:
        videos = [(rollout.folder / path).uri for path in rollout.manifest.videos]
        data |= {"rollout": rollout.folder.uri, "steps": rollout.manifest.frames, "videos": videos}
        facts += [("steps", f"{rollout.manifest.frames:,}"), ("saved in", rollout.folder.uri)]
        facts += [("video", video) for video in videos]
    return Output(data, printing.paragraphs(printing.facts(facts), task_table(score)))


def _onnx_output(exported: "Export", uri: str, snapshot: str) -> Output:
    metadata = exported.metadata
    seen = [*metadata.observations, *metadata.action_masks]
    inputs: list[Port] = [*seen, *metadata.state, *filter(None, [metadata.task])]
    outputs = [*metadata.actions, *(port.but(name=port.next) for port in metadata.state)]
    facts = [
        ("snapshot", snapshot),
        ("model", uri),
        *(("input", _port_text(port)) for port in inputs),
        *(("output", _port_text(port)) for port in outputs),
        ("actions", "the likeliest" if metadata.deterministic else "sampled"),
        ("checked", f"acts as the snapshot does on {exported.steps:,} steps, in onnxruntime"),
    ]
    data: dict[str, Any] = {"snapshot": snapshot, "onnx": uri, "checked_steps": exported.steps}
    return Output(data | {"metadata": metadata.model_dump(mode="json")}, printing.facts(facts))


def _port_text(port: "Port") -> str:
    return f"{port.name}: {port.dtype} [{', '.join(['batch', *map(str, port.shape)])}]"


def _minari_output(dataset: "Dataset", rollout: str) -> Output:
    data = {"rollout": rollout, "dataset": dataset.id, "path": str(dataset.path)}
    counts = {"episodes": dataset.episodes, "steps": dataset.steps}
    facts = [*data.items(), *((key, f"{count:,}") for key, count in counts.items())]
    return Output(data | counts, printing.facts(facts))
