"""Each command's result in two forms: as data for `--json`, and for people."""

import dataclasses
import shlex
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import yaml
from rich import filesize
from rich.text import Text

from rollyard.cli import layout
from rollyard.cli.layout import View
from rollyard.core.credentials import masked
from rollyard.core.errors import Cancelled, RollyardError, may_pass
from rollyard.tasks.config.presets import preset_description
from rollyard.tasks.config.presets import presets as preset_files
from rollyard.tasks.planning import observation_scaling
from rollyard.tasks.planning.env_check import EnvCheck
from rollyard.tasks.planning.run_plan import RunPlan
from rollyard.tasks.records.manifests import Rollout, Snapshot
from rollyard.tasks.records.record import Stored
from rollyard.tasks.records.scores import Score, mean_texts
from rollyard.tasks.runs.garbage_collection import Collected
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.state import JobSpec
from rollyard.tasks.runs.summary import RunSummary, summarize
from rollyard.tasks.runs.verification import Findings

if TYPE_CHECKING:
    from rollyard.flows.site.deploy import Change
    from rollyard.flows.site.up import LocalServer


def summary(run: RunSummary) -> View:
    exact = "yes" if run.exact else "no: " + "; ".join(run.inexact_reasons)
    rule = f", stopped by stop.{run.stopped_by}" if run.stopped_by not in (None, "steps") else ""
    baseline = "" if run.baseline_return is None else f"; random play {run.baseline_return:.5g}"
    score = (
        None if run.mean_return is None else layout.mean(run.mean_return, run.interval) + baseline
    )
    facts = [
        ("run", run.run),
        ("status", f"{run.status} at step {run.steps:,} of {run.target_steps:,}{rule}"),
        ("error", run.error),
        ("exact", exact),
        ("batches", _batches(**run.batches) if run.batches else None),
        ("weights", run.weights_sha256),
        ("snapshot", run.snapshot),
        ("return", score),
        *(item for item in mean_texts(run.metrics, run.reported).items() if item[0] != "return"),
        *(("video", video) for video in run.videos),
    ]
    return run.model_dump(mode="json"), layout.facts(facts)


def unfinished(plan: RunPlan, error: BaseException, fresh: bool) -> tuple[dict[str, Any], str]:
    """What is known of a run that an error ended, and how to go on."""
    try:
        run = summarize(Run(plan.run.name, plan.run.folder))
    except RollyardError:  # the store is the trouble, or the run had not been created yet
        run = None
    advice = ""
    if run and run.steps:
        advice = f"{run.run} is saved at step {run.steps:,}. "
    if may_pass(error) or isinstance(error, Cancelled):
        without = " without --fresh" if fresh and run else ""
        advice += f"Run the same command again{without} to resume."
    return run.model_dump(mode="json") if run else {"run": plan.run.name}, advice.strip()


def details(run: Run) -> View:
    data, text = summary(summarize(run))
    if jobs := [_job_row(order) for order in run.state.jobs if run.state.is_live]:
        text += Text("\n\n") + layout.table(["job", "pool", "where"], jobs)
    kept, evaluations, rows = run.ranking(), [], []
    marks = dict.fromkeys(kept, "kept") | dict.fromkeys(kept[:1], "best")
    metrics = run.config.evaluation_env.metrics
    for name, evaluation in run.evaluations().items():
        score = evaluation.score_under(metrics)
        means = score.means()
        uri = (run.folder / "snapshots" / name).uri if name in kept else None
        keys = {"mean_return", "interval", "reported", *(["tasks"] if score.tasks else [])}
        scores = {**score.model_dump(mode="json", include=keys), "metrics": means}
        evaluations.append({"step": evaluation.step, **scores, "snapshot": uri})
        others = ", ".join(f"{k} {mean}" for k, mean in score.mean_texts().items() if k != "return")
        mean_return = layout.mean(means["return"], score.interval)
        rows.append([str(evaluation.step), mean_return, others, marks.get(name, "")])
    if rows:
        text += Text("\n\n") + layout.table(
            ["step", "evaluation return", "means", "snapshot"], rows
        )
    if note := run.why_chosen_by_return():
        text += Text(f"\n\n{note}")
    if kept:
        text += _tasks(run.evaluations()[kept[0]].score)
    return {
        **data,
        "evaluations": evaluations,
        "chosen_by": "return" if note else run.config.evaluate.metric,
        **run.state.model_dump(mode="json", include={"config", "extensions", "jobs"}),
        **run.manifest.model_dump(mode="json", include={"origin", "packages", "git"}),
    }, text


def runs(summaries: Sequence[RunSummary], store: str) -> View:
    rows = [
        [
            run.run,
            run.status,
            f"{run.steps:,}",
            layout.number(run.mean_return),
            layout.time(run.updated),
        ]
        for run in summaries
    ]
    table = layout.table(["run", "status", "steps", "return", "updated"], rows)
    data = {"runs": [run.model_dump(mode="json") for run in summaries]}
    return data, table if rows else Text(f"There are no runs in {store}.")


def presets() -> View:
    described = {name: preset_description(path) for name, path in preset_files().items()}
    data = [{"name": name, "description": text} for name, text in described.items()]
    return {"presets": data}, layout.facts(described.items())


def checked(plan: RunPlan, trial: EnvCheck) -> View:
    """For people, the findings are comments, so that the whole output is a config file."""
    findings = {
        "run": plan.run.name,
        "uri": plan.run.folder.uri,
        "would": plan.action,
        "observation_space": str(plan.spaces.observation),
        "action_space": str(plan.spaces.action),
        "repeatable": trial.repeatable,
        "jobs": [
            {"pool": placement.pool, "steps": placement.steps or [f"actor {placement.actor}"]}
            for placement in plan.placements
        ],
    }
    config = masked(plan.config.plain())
    listed = observation_scaling.entries(plan.config.agent, plan.spaces)
    lines = [*(f"{k}: {v}" for k, v in findings.items()), *observation_scaling.entry_lines(listed)]
    comments = textwrap.indent("\n".join(lines) + "\n", "# ")
    text = comments + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    return {**findings, "entries": listed, "config": config}, Text(text.rstrip())


def played(
    snapshot: Stored[Snapshot], score: Score, rollout: Stored[Rollout] | None = None
) -> View:
    data = {"snapshot": snapshot.folder.uri, **score.model_dump(mode="json")}
    facts = [("snapshot", snapshot.folder.uri), ("episodes", str(len(score.returns)))]
    texts = score.mean_texts()
    if score.mean_return is not None:
        texts["return"] = layout.mean(score.mean_return, score.interval)
    facts += texts.items()
    if rollout:
        videos = [(rollout.folder / path).uri for path in rollout.manifest.videos]
        data |= {"rollout": rollout.folder.uri, "steps": rollout.manifest.frames, "videos": videos}
        facts += [("steps", f"{rollout.manifest.frames:,}"), ("saved in", rollout.folder.uri)]
        facts += [("video", video) for video in videos]
    return data, layout.facts(facts) + _tasks(score)


def verified(name: str, findings: Findings) -> View:
    data = {
        "run": name,
        "ok": not findings.problems,
        "files": findings.files,
        "problems": findings.problems,
    }
    return data, Text(
        "\n".join(findings.problems) or f"All {findings.files} files of {name} are whole."
    )


def swept(sweep: Collected, dry_run: bool) -> View:
    verb = "Would remove" if dry_run else "Removed"
    lines = [
        *sweep.removed,
        *(f"Left {run} alone. {reason}" for run, reason in sweep.skipped.items()),
        f"{verb} {len(sweep.removed):,} files, {filesize.decimal(sweep.bytes)}.",
    ]
    return {"dry_run": dry_run, **dataclasses.asdict(sweep)}, Text("\n".join(lines))


def deployed(changes: Sequence["Change"]) -> View:
    table = layout.table(["what", "name", "outcome"], [list(change) for change in changes])
    return {"changes": [change._asdict() for change in changes]}, table


def is_up(yard: "LocalServer") -> View:
    data = {"url": yard.url, "variables_file": str(yard.variables_file), "workers": yard.workers}
    facts = [
        ("UI", yard.url),
        ("password", yard.password),
        ("workers", ", ".join(yard.workers)),
        ("in a shell", f"source {shlex.quote(str(yard.variables_file))}"),
    ]
    changes, table = deployed(yard.changes)
    return data | changes, Text("\n\n").join(
        [table, layout.facts(facts), Text("Ctrl-C stops it all.")]
    )


def _batches(sent: int, committed: int, discarded: int, causes: dict[str, int], strays: int) -> str:
    why = ", ".join(f"{count:,} {cause}" for cause, count in causes.items())
    text = f"{sent:,} sent = {committed:,} committed + {discarded:,} discarded"
    return text + (f" ({why})" if why else "") + (f"; {strays:,} stray messages" if strays else "")


def _tasks(score: Score) -> Text:
    """Of a meta-learner: fresh masters before and after they adapt, and each sub-policy alone."""
    if not score.tasks:
        return Text()
    alone = [f"sub-policy {k}" for k in range(len(score.tasks[0].subpolicies))]
    header = ["task", "fresh master", f"after {score.tasks[0].frames:,} steps", *alone]
    rows = []
    for task in score.tasks:
        means = [task.curve[0][1] if task.curve else None, task.mean_return, *task.subpolicies]
        rows.append([str(task.task), *("" if mean is None else f"{mean:.4g}" for mean in means)])
    return Text("\n\n") + layout.table(header, rows)


def _job_row(order: JobSpec) -> list[str]:
    attempt = order.attempt
    where = attempt and (attempt.ending or f"process {attempt.pid} on {attempt.host}")
    return [order.role, order.pool, where or "not started"]
