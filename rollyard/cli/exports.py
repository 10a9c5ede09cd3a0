"""The command that exports policies and episodes. Like the others, it imports late."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from rollyard.cli.options import Json, Overrides, StoreUri, Trust
from rollyard.cli.terminal import Terminal
from rollyard.core.errors import InputError

if TYPE_CHECKING:
    from rollyard.cli.layout import View
    from rollyard.tasks.exports.minari_dataset import Dataset
    from rollyard.tasks.exports.onnx import Export, Port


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
    with Terminal(json) as terminal:
        choices = {"task": task, "subpolicy": subpolicy}
        changes = [*(overrides or [])]
        changes += [f"rollout.{key}={value}" for key, value in choices.items() if value is not None]
        if onnx is None and minari is None:
            raise InputError("Say what to export: --onnx FILE, --minari ID, or both.")
        if onnx is None and changes:
            raise InputError(
                f"--minari exports episodes as they were played, so {changes[0]} cannot apply. "
                "Give it to rollyard rollout, and export the folder that this saves."
            )

        from rich.text import Text

        from rollyard.infra.stores import open_store
        from rollyard.tasks.evaluation.standalone import open_evaluator
        from rollyard.tasks.exports import minari_dataset, saved_rollouts
        from rollyard.tasks.exports.onnx import destination, export_onnx, require_onnx

        opened, views = open_store(store), []
        if minari is not None:
            minari_dataset.vacant_folder(minari)
            recording = saved_rollouts.find_recording(ref, opened)
        if onnx is not None:
            require_onnx()
            folder, name = destination(onnx)
            if saved_rollouts.rollout_at(ref):
                raise InputError(f"--onnx needs a snapshot, and {ref} is a rollout. Name its run.")
            with open_evaluator(ref, opened, changes, None, trust) as playback:
                if playback.snapshot.folder.key_of((folder / name).uri):
                    raise InputError(f"--onnx: {onnx} is inside the snapshot, which never changes.")
                exported = export_onnx(playback)
            folder.write(name, exported.model)
            views.append(_model(exported, (folder / name).uri, playback.snapshot.folder.uri))
        if minari is not None:
            dataset = minari_dataset.export_minari(recording, minari)
            views.append(_dataset(dataset, recording.rollout.folder.uri))
        data = {key: value for part, _ in views for key, value in part.items()}
        terminal.result(data, Text("\n\n").join(text for _, text in views))


def _model(exported: "Export", uri: str, snapshot: str) -> "View":
    from rollyard.cli import layout

    guide = exported.guide
    inputs: list[Port] = [*guide.observations, *guide.state, *filter(None, [guide.task])]
    outputs = [guide.action, *(port.but(name=port.next) for port in guide.state)]
    facts = [
        ("snapshot", snapshot),
        ("model", uri),
        *(("input", _described(port)) for port in inputs),
        *(("output", _described(port)) for port in outputs),
        ("actions", "the likeliest" if guide.deterministic else "sampled"),
        ("checked", f"acts as the snapshot does on {exported.steps:,} steps, in onnxruntime"),
    ]
    data: dict[str, Any] = {"snapshot": snapshot, "onnx": uri, "checked_steps": exported.steps}
    return data | {"metadata": guide.model_dump(mode="json")}, layout.facts(facts)


def _described(port: "Port") -> str:
    return f"{port.name}: {port.dtype} [{', '.join(['batch', *map(str, port.shape)])}]"


def _dataset(dataset: "Dataset", rollout: str) -> "View":
    from rollyard.cli import layout

    data = {"rollout": rollout, "dataset": dataset.id, "path": str(dataset.path)}
    counts = {"episodes": dataset.episodes, "steps": dataset.steps}
    return data | counts, layout.facts([*data.items(), *((k, f"{n:,}") for k, n in counts.items())])


COMMANDS = (export,)
