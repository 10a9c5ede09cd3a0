"""The commands that take one policy: evaluate, rollout and export."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from rollyard.cli import printing
from rollyard.cli.options import Imports, Json, StoreUri, Trust
from rollyard.cli.printing import Output, Printer

if TYPE_CHECKING:
    from rollyard.tasks.evaluation.summaries import EvaluationSummary
    from rollyard.tasks.exports.onnx import Port
    from rollyard.tasks.exports.summaries import ExportSummary

Player = Annotated[
    str,
    typer.Argument(
        help="A snapshot: RUN (its best), RUN@latest, RUN@STEP, model:NAME@production, a path or "
        "a URI. Or a controller, as module:callable. Or an ONNX file."
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="env.KEY=VALUE", help="Changes to the environment."),
]
Environment = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="CONFIG|env.KEY=VALUE",
        help="Changes to the environment. A controller or an ONNX file needs env.id, a preset or "
        "a config file.",
    ),
]
Episodes = Annotated[
    int | None, typer.Option(min=1, max=100_000, help="By default, the run's rollout.episodes.")
]
Seed = Annotated[int | None, typer.Option(min=0, help="Draws the episodes. By default, the run's.")]


def evaluate(
    ref: Player,
    overrides: Environment = None,
    episodes: Episodes = None,
    seed: Seed = None,
    store: StoreUri = None,
    trust: Trust = False,
    imports: Imports = None,
    json: Json = False,
) -> None:
    """Score a snapshot, a controller or an ONNX file."""
    with Printer(json) as printer:
        from rollyard.api.snapshots import evaluate

        with printer.progress_bars():
            summary = evaluate(
                ref,
                *overrides or [],
                episodes=episodes,
                seed=seed,
                store=store,
                trust=trust,
                imports=imports or [],
            )
        printer.result(_score_output(summary))


def rollout(
    ref: Player,
    overrides: Environment = None,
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
    """Play a policy, saving every step and some videos."""
    with Printer(json) as printer:
        from rollyard.api.snapshots import rollout

        with printer.progress_bars():
            summary = rollout(
                ref,
                *overrides or [],
                episodes=episodes,
                steps=steps,
                videos=videos,
                out=out,
                csv=csv,
                task=task,
                subpolicy=subpolicy,
                seed=seed,
                store=store,
                trust=trust,
                imports=imports or [],
            )
        facts = [("steps", f"{summary.steps:,}"), ("saved in", summary.rollout)]
        printer.result(_score_output(summary, *facts, *(("video", uri) for uri in summary.videos)))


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
    agent: Annotated[
        str | None, typer.Option(help="With agents of several types: export this one's model.")
    ] = None,
    store: StoreUri = None,
    trust: Trust = False,
    json: Json = False,
) -> None:
    """Export a snapshot as ONNX, or its rollout as a Minari dataset."""
    with Printer(json) as printer:
        from rollyard.api.snapshots import export

        summary = export(
            ref,
            *overrides or [],
            onnx=onnx,
            minari=minari,
            agent=agent,
            task=task,
            subpolicy=subpolicy,
            store=store,
            trust=trust,
        )
        text = printing.paragraphs(_onnx_text(summary), _minari_text(summary))
        printer.result(Output(summary.model_dump(mode="json"), text))


def _score_output(summary: "EvaluationSummary", *more: tuple[str, str]) -> Output:
    from rollyard.cli.run_output import task_table

    texts = summary.mean_texts()
    if summary.mean_return is not None:
        texts["return"] = printing.mean(summary.mean_return, summary.interval)
    who = ("snapshot" if summary.snapshot else "player", summary.player)
    facts = printing.facts([who, ("episodes", str(len(summary.returns))), *texts.items(), *more])
    return Output(summary.model_dump(mode="json"), printing.paragraphs(facts, task_table(summary)))


def _onnx_text(summary: "ExportSummary") -> Text | None:
    if not (metadata := summary.metadata):
        return None
    steps = summary.checked_steps
    seen = [*metadata.observations, *metadata.action_masks]
    inputs: list[Port] = [*seen, *metadata.state, *filter(None, [metadata.task, metadata.agent_id])]
    outputs = [*metadata.actions, *(port.but(name=port.next) for port in metadata.state)]
    facts = [
        ("snapshot", summary.snapshot),
        ("model", summary.onnx),
        *([("agents", ", ".join(metadata.agents))] if metadata.agents else []),
        *(("input", _port_text(port)) for port in inputs),
        *(("output", _port_text(port)) for port in outputs),
        ("actions", "the likeliest" if metadata.deterministic else "sampled"),
        ("checked", f"acts as the snapshot does on {steps:,} steps, in onnxruntime"),
    ]
    return printing.facts(facts)


def _port_text(port: "Port") -> str:
    return f"{port.name}: {port.dtype} [{', '.join(['batch', *map(str, port.shape)])}]"


def _minari_text(summary: "ExportSummary") -> Text | None:
    if not summary.dataset:
        return None
    places = [("rollout", summary.rollout), ("dataset", summary.dataset), ("path", summary.path)]
    counts = [("episodes", f"{summary.episodes:,}"), ("steps", f"{summary.steps:,}")]
    return printing.facts([*places, *counts])
