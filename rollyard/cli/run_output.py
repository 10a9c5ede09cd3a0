"""What the commands print about single runs."""

import dataclasses
from typing import TYPE_CHECKING

from rich import filesize
from rich.text import Text

from rollyard.cli import printing
from rollyard.cli.printing import Output
from rollyard.core.errors import Cancelled, RollyardError, may_pass
from rollyard.tasks.records.scores import Score
from rollyard.tasks.runs.garbage_collection import Collected
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.run_summary import RunSummary, facts, summarize
from rollyard.tasks.runs.state import JobSpec

if TYPE_CHECKING:  # planning is slow to import, and `list` and `show` do not need it
    from rollyard.api.runs import Verification
    from rollyard.tasks.planning.env_check import EnvCheck
    from rollyard.tasks.planning.run_plan import RunPlan


def summary(run: RunSummary) -> Output:
    return Output(run.model_dump(mode="json"), printing.facts(facts(run)))


def unfinished(plan: "RunPlan", error: BaseException, fresh: bool) -> tuple[Output, str]:
    """The state of a run that an error ended, and advice on how to go on."""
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
    data = run.model_dump(mode="json") if run else {"run": plan.run.name}
    return Output(data, Text()), advice.strip()


def details(run: Run) -> Output:
    data, text = summary(summarize(run))
    jobs = [_job_row(job) for job in run.state.jobs if run.state.is_live]
    kept, evaluations, rows = run.ranking(), [], []
    marks = dict.fromkeys(kept, "kept") | dict.fromkeys(kept[:1], "best")
    metrics = run.config.evaluation_env.metrics
    for name, evaluation in run.evaluations().items():
        score = evaluation.score_under(metrics)
        means = score.means()
        uri = (run.folder / "snapshots" / name).uri if name in kept else None
        keys = {"mean_return", "interval", "reported", *(["tasks"] if score.tasks else [])}
        keys |= {"crashed"} if score.crashed else set()
        scores = {**score.model_dump(mode="json", include=keys), "metrics": means}
        evaluations.append({"step": evaluation.step, **scores, "snapshot": uri})
        texts = score.mean_texts()
        others = ", ".join(f"{k} {mean}" for k, mean in texts.items() if k != "return")
        mean_return = (
            texts["return"] if score.crashed else printing.mean(means["return"], score.interval)
        )
        rows.append([str(evaluation.step), mean_return, others, marks.get(name, "")])
    note = run.why_chosen_by_return()
    text = printing.paragraphs(
        text,
        printing.table(["job", "pool", "where"], jobs),
        printing.table(["step", "evaluation return", "means", "snapshot"], rows),
        Text(note or ""),
        task_table(run.evaluations()[kept[0]].score) if kept else None,
    )
    data |= {
        "evaluations": evaluations,
        "chosen_by": "return" if note else run.config.evaluate.metric,
        **run.state.model_dump(mode="json", include={"config", "extensions", "jobs"}),
        **run.manifest.model_dump(mode="json", include={"origin", "packages", "git"}),
    }
    return Output(data, text)


def check(plan: "RunPlan", env_check: "EnvCheck") -> Output:
    """In the text, the findings are comments, so that the whole output is a config file."""
    from rollyard.api.checking import RunCheck
    from rollyard.tasks.planning import scaling_summary

    data = RunCheck.of(plan, env_check).model_dump()
    findings = [f"{k}: {v}" for k, v in data.items() if k not in ("entries", "config") and v != []]
    lines = findings + scaling_summary.entry_lines(data["entries"])
    return Output(data, printing.config_file(data["config"], lines))


def verification(found: "Verification") -> Output:
    text = "\n".join(found.problems) or f"All {found.files} files of {found.run} are whole."
    return Output(dataclasses.asdict(found), Text(text))


def gc(collected: Collected, dry_run: bool) -> Output:
    verb = "Would remove" if dry_run else "Removed"
    lines = [
        *collected.removed,
        *(f"Left {run} alone. {reason}" for run, reason in collected.skipped.items()),
        f"{verb} {len(collected.removed):,} files, {filesize.decimal(collected.bytes)}.",
    ]
    return Output({"dry_run": dry_run, **dataclasses.asdict(collected)}, Text("\n".join(lines)))


def task_table(score: Score) -> Text:
    """A meta-learner's returns by task: before and after adapting, and of each sub-policy."""
    if not score.tasks:
        return Text()
    alone = [f"sub-policy {k}" for k in range(len(score.tasks[0].subpolicies))]
    header = ["task", "fresh master", f"after {score.tasks[0].frames:,} steps", *alone]
    rows = []
    for task in score.tasks:
        means = [task.curve[0][1] if task.curve else None, task.mean_return, *task.subpolicies]
        rows.append([str(task.task), *("" if mean is None else f"{mean:.4g}" for mean in means)])
    return printing.table(header, rows)


def _job_row(job: JobSpec) -> list[str]:
    attempt = job.attempt
    where = attempt and (attempt.ending or f"process {attempt.pid} on {attempt.host}")
    return [job.role, job.pool, where or "not started"]
