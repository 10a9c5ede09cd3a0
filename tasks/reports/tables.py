"""A report as plain rows, for the CSV file, `--json` and Prefect's tables."""

from typing import Any, TypeAlias

from rollyard.tasks.evaluation.rollout_csv import csv_line
from rollyard.tasks.reports.formatting import number, span
from rollyard.tasks.reports.report_data import Report
from rollyard.tasks.reports.sections.scores import overall, pair_comparisons
from rollyard.tasks.reports.statistics import Estimate

Rows: TypeAlias = list[dict[str, Any]]
_RUN_COLUMNS = (
    *("run", "status", "environment", "recipe", "seed", "steps", "metric", "best_step", "best"),
    *("last_step", "last", "unscored"),
)


def recipe_rows(report: Report) -> Rows:
    return [
        {
            "environment": env.label,
            "letter": arm.recipe.letter,
            "recipe": arm.recipe.label,
            "runs": [result.name for result in arm.results],
            **_estimate("best", arm.best.estimate),
            "best_seeds": len(arm.best.values),
            **_estimate("last", arm.last.estimate),
            "last_seeds": len(arm.last.values),
            "common_step": env.common_step,
            "random": env.baseline(report.objective.metric),
        }
        for env in report.environments
        for arm in env.arms
    ]


def partial_rows(report: Report) -> Rows:
    """For each recipe, the metrics that only some of its rollouts' episodes reported."""
    return [
        {
            "environment": env.label,
            "recipe": arm.recipe.label,
            "metric": name,
            "reported": count,
            "episodes": arm.reported["return"],
        }
        for env in report.environments
        for arm in env.arms
        for name, count in arm.reported.items()
        if count < arm.reported["return"]
    ]


def improvement_rows(report: Report) -> Rows:
    return [
        {
            "recipe": comparison.ours.label,
            "over": comparison.theirs.label,
            **_estimate("probability", comparison.probability),
            "winner": comparison.winner and comparison.winner.label,
        }
        for comparison in pair_comparisons(report)
    ]


def overall_rows(report: Report) -> Rows:
    return [{"recipe": o.recipe.label, **_estimate("score", o.estimate)} for o in overall(report)]


def as_text(rows: Rows) -> Rows:
    """The rows for people: short numbers with their intervals, and a count for a list of runs."""

    def cell(row: dict[str, Any], key: str) -> str:
        value, interval = row[key], row.get(f"{key}_interval")
        if isinstance(value, str):
            return value
        text = number(len(value) if isinstance(value, list) else value)
        return f"{text} ({span(interval)})" if interval else text

    return [
        {key.replace("_", " "): cell(row, key) for key in row if not key.endswith("_interval")}
        for row in rows
    ]


def run_table(report: Report) -> bytes:
    """A CSV file with a row for each run, whatever became of it."""
    metric, unscored = report.objective.metric, report.unscored()
    rows: Rows = [
        {
            "run": result.name,
            "status": result.summary.status,
            "environment": env.label,
            "recipe": arm.recipe.label,
            "seed": result.run.config.seed,
            "steps": result.summary.steps,
            "metric": metric,
            "best_step": result.best and result.best.step,
            "best": result.score(metric),
            "last_step": arm.last_steps.get(result),
            "last": arm.last.values.get(result),
        }
        for env in report.environments
        for arm in env.arms
        for result in arm.results
    ]
    rows += [{"run": name, "status": "missing"} for name in report.missing]
    rows = [row | {"unscored": unscored.get(row["run"])} for row in rows]
    lines = [_RUN_COLUMNS, *([row.get(column) for column in _RUN_COLUMNS] for row in rows)]
    return b"".join(map(csv_line, lines))


def _estimate(name: str, estimate: Estimate | None) -> dict[str, Any]:
    value, interval = estimate or (None, None)
    return {name: value, f"{name}_interval": interval}
