"""`open_run`: the curves and evaluations of a run or a group, as rows for a DataFrame."""

import dataclasses
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rollyard.api.runs import find, summary_of
from rollyard.core.errors import DamagedError
from rollyard.core.secret_detection import masked
from rollyard.infra.stores import at_once, open_store
from rollyard.tasks.groups.group import Group
from rollyard.tasks.groups.group_summary import GroupSummary
from rollyard.tasks.groups.request import label
from rollyard.tasks.records import metrics
from rollyard.tasks.records.metrics import Row
from rollyard.tasks.reports.run_results import rows_in
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.run_summary import RunSummary

if TYPE_CHECKING:
    from rollyard.api.training import Location

logger = logging.getLogger(__name__)


def open_run(name: str, *, store: "Location | None" = None) -> "RunView":
    """Open a run or a group for reading. It may be live, and its environment is not imported.

    Args:
        name: The run's name, or the group's.
        store: A directory or `s3://bucket/prefix`. By default `ROLLYARD_STORE`, else `./runs`.
    """
    return RunView(find(name, open_store(store)))


class RunView:
    """A run or a group in a store. Every call reads what has been committed by then.

    Each row begins with `run` and `seed`. A group's rows also have `recipe`, and a column for each
    key that its sweep sets.
    """

    def __init__(self, found: Run | Group) -> None:
        self.name = found.name
        self._found = found

    def summary(self) -> RunSummary | GroupSummary:
        return summary_of(self._reopened())

    def config(self) -> dict[str, Any]:
        """A run's config, with every key. A group's is as it was given."""
        config: dict[str, Any] = masked(self._reopened().state.config)
        return config

    def curves(self) -> list[dict[str, Any]]:
        """A row for each `step` at which something was measured, with its `time` in seconds.

        The other columns have the names that TensorBoard shows, such as `episode/return`,
        `train/value_loss` and `evaluation/return`. A row lacks what was not measured at its step.
        """
        return self._rows(_curves)

    def evaluations(self) -> list[dict[str, Any]]:
        """A row for each evaluation, in the order of their steps.

        Its columns are `step`, `episodes`, `crashed`, `mean_return`, the 95% `interval_low` and
        `interval_high`, the other means by their names in `curves`, the `snapshot` if it is kept,
        `is_best`, and `is_current`, which is false if the environment has changed since.
        """
        return self._rows(_evaluations)

    def __repr__(self) -> str:
        return f"<RunView of {self._found.folder.uri}>"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _reopened(self) -> Run | Group:
        found = self._found
        if isinstance(found, Group):
            return dataclasses.replace(found)
        return found.reopened(found.folder.patience)

    def _rows(self, read: Callable[[Run], list[Row]]) -> list[Row]:
        found = self._reopened()
        runs: list[tuple[Run, Row]] = [(found, {})] if isinstance(found, Run) else []
        for member, run in found.members() if isinstance(found, Group) else ():
            if isinstance(run, Run):
                runs.append((run, {"recipe": label(member.overrides), **masked(member.overrides)}))
            else:
                logger.warning("%s is left out. %s", member.folder, run)
        return [
            {"run": run.name, "seed": run.state.config["seed"], **recipe, **row}
            for run, recipe in runs
            for row in read(run)
        ]


def _curves(run: Run) -> list[Row]:
    def read(name: str) -> list[Row]:
        try:
            return rows_in(run, f"metrics/{name}")
        except DamagedError as error:
            logger.warning("%s It is left out.", error)
            return []

    names = [name for name in (run.folder / "metrics").names() if name.endswith(".jsonl")]
    by_step: dict[int, Row] = {}
    for rows in at_once(read, names):
        for row in rows:
            by_step.setdefault(row["step"], {}).update(row)
    return [by_step[step] for step in sorted(by_step)]


def _evaluations(run: Run) -> list[Row]:
    evaluations, kept, conditions = run.evaluations(), run.ranking(), run.conditions()
    rows = []
    for name, evaluation in evaluations.items():
        score = evaluation.score_under(run.config.evaluation_env.metrics)
        low, high = score.interval or (None, None)
        others = {
            f"{group}/{key}": value
            for group, values in metrics.score_groups("evaluation", score).items()
            for key, value in values.items()
            if key != "return" and (group, key) != ("evaluation_reported", "length")
        }
        rows.append(
            {
                "step": evaluation.step,
                "episodes": len(score.returns),
                "crashed": len(score.crashed),
                "mean_return": score.mean_return,
                "interval_low": low,
                "interval_high": high,
                **others,
                "is_best": name in kept[:1],
                "is_current": evaluation.conditions == conditions,
                "snapshot": (run.folder / "snapshots" / name).uri if name in kept else None,
            }
        )
    return rows
