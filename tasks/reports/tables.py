"""A study as plain rows: for the CSV file, `--json` and Prefect's tables."""

from typing import Any, TypeAlias

from rollyard.tasks.evaluation.rollout_csv import csv_line
from rollyard.tasks.reports.formatting import number, span
from rollyard.tasks.reports.report import Study
from rollyard.tasks.reports.sections.scores import overall, pair_comparisons
from rollyard.tasks.reports.statistics import Estimate

Sheet: TypeAlias = list[dict[str, Any]]
_RUN_COLUMNS = (
    *("run", "status", "environment", "recipe", "seed", "steps", "metric", "best_step", "best"),
    *("last_step", "last", "unscored"),
)


def recipe_rows(study: Study) -> Sheet:
    return [
        {
            "environment": place.label,
            "letter": arm.recipe.letter,
            "recipe": arm.recipe.label,
            "runs": [result.name for result in arm.results],
            **_estimate("best", arm.best.estimate),
            "best_seeds": len(arm.best.values),
            **_estimate("last", arm.last.estimate),
            "last_seeds": len(arm.last.values),
            "common_step": place.common_step,
            "random": place.baseline(study.measure.metric),
        }
        for place in study.environments
        for arm in place.arms
    ]


def partial_rows(study: Study) -> Sheet:
    """For each recipe, the metrics that only some of its rollouts' episodes reported."""
    return [
        {
            "environment": place.label,
            "recipe": arm.recipe.label,
            "metric": name,
            "reported": count,
            "episodes": arm.reported["return"],
        }
        for place in study.environments
        for arm in place.arms
        for name, count in arm.reported.items()
        if count < arm.reported["return"]
    ]


def improvement_rows(study: Study) -> Sheet:
    return [
        {
            "recipe": contest.ours.label,
            "over": contest.theirs.label,
            **_estimate("probability", contest.probability),
            "winner": contest.winner and contest.winner.label,
        }
        for contest in pair_comparisons(study)
    ]


def overall_rows(study: Study) -> Sheet:
    return [{"recipe": o.recipe.label, **_estimate("score", o.estimate)} for o in overall(study)]


def worded(rows: Sheet) -> Sheet:
    """For people: short numbers, each with its interval, and a count for a list of runs."""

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


def run_table(study: Study) -> bytes:
    """A row for each member, whatever became of it."""
    metric, unscored = study.measure.metric, study.unscored()
    rows: Sheet = [
        {
            "run": result.name,
            "status": result.summary.status,
            "environment": place.label,
            "recipe": arm.recipe.label,
            "seed": result.run.config.seed,
            "steps": result.summary.steps,
            "metric": metric,
            "best_step": result.best and result.best.step,
            "best": result.score(metric),
            "last_step": arm.last_steps.get(result),
            "last": arm.last.values.get(result),
        }
        for place in study.environments
        for arm in place.arms
        for result in arm.results
    ]
    rows += [{"run": name, "status": "missing"} for name in study.missing]
    rows = [row | {"unscored": unscored.get(row["run"])} for row in rows]
    lines = [_RUN_COLUMNS, *([row.get(column) for column in _RUN_COLUMNS] for row in rows)]
    return b"".join(map(csv_line, lines))


def _estimate(name: str, estimate: Estimate | None) -> dict[str, Any]:
    value, interval = estimate or (None, None)
    return {name: value, f"{name}_interval": interval}
