"""A run's curves and config as MLflow's metrics, params and tags, within MLflow's limits."""

import math
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple, TypeAlias

from rollyard.core.errors import DamagedError
from rollyard.core.secret_detection import masked
from rollyard.infra.stores import Listed
from rollyard.tasks.config.merging import leaves
from rollyard.tasks.records import metrics
from rollyard.tasks.records.commits import digest
from rollyard.tasks.records.manifests import Rollout
from rollyard.tasks.reports.run_grouping import flattened
from rollyard.tasks.reports.run_results import rows_in
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.run_summary import RunSummary

_LONGEST_KEY, _LONGEST_VALUE = 250, 6000
_CURVE_FILE = re.compile(r"(\d{12})(_\w+)?\.jsonl")


class Point(NamedTuple):
    """Identifies a value of a curve. A row that is stored with other values has another time."""

    key: str
    step: int
    timestamp: int


Values: TypeAlias = dict[Point, float]


def milliseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1000)


def valid_key(name: str) -> str:
    """Returns a key that MLflow accepts. One that has to change gets a checksum of the name."""
    parts = re.sub(r"[^/\w.\- :]", "_", name).split("/")
    key = "/".join(part if part.strip(".") else "_" for part in parts)
    if key == name and len(key.encode()) <= _LONGEST_KEY:
        return key
    start = key.encode()[: _LONGEST_KEY - 7].decode(errors="ignore")
    return f"{start}-{digest(name)[:6]}"


def curve_files(run: Run) -> list[Listed]:
    listed = (run.folder / "metrics").files(recursive=False)
    return [file for file in listed if _CURVE_FILE.fullmatch(file.key)]


def provisional(run: Run, files: list[Listed]) -> set[Listed]:
    """Returns the hooks' rows that no checkpoint follows yet. A resume calls those hooks again."""
    if run.state.status == "completed" or not files:
        return set()
    newest = max(file.key for file in files)[:12]
    return {f for f in files if f.key in (f"{newest}_hooks.jsonl", f"{newest}_update.jsonl")}


def values_in(run: Run, file: Listed) -> Values:
    key = f"metrics/{file.key}"
    try:
        return _values(rows_in(run, key))
    except (ValueError, LookupError, TypeError):
        raise DamagedError(f"{run.folder.uri}/{key} is damaged: a row is not numbers.") from None


def rollout_values(run: Run, step: int) -> Values:
    """Returns the final score, as a point at the run's last step."""
    if not run.state.rollout:
        return {}
    rollout = run.follow(run.state.rollout, Rollout).manifest
    row = metrics.row(step, **metrics.score_groups("rollout", rollout.score))
    return _values([row | {"time": rollout.time.timestamp()}])


def params(run: Run) -> dict[str, str]:
    """Returns the learning keys. They never change, as MLflow requires of params."""
    return _texts(masked(run.config.learning_keys()))


def tags(run: Run, summary: RunSummary) -> dict[str, str]:
    """Returns what a resume may change: the status, and the other keys that are not defaults."""
    config, learning = run.config, flattened(run.config.learning_keys())
    given = leaves(masked(config.model_dump(mode="json", exclude_defaults=True)))
    facts = {"status", "stopped_by", "exact", "snapshot", "interval", "error"}
    own = summary.model_dump(mode="json", include=facts, exclude_none=True)
    own["config"] = {key: value for key, value in given if key not in learning}
    git = {"mlflow.source.git.commit": run.manifest.git["commit"]} if run.manifest.git else {}
    return _texts({"rollyard": own, **git})


def _values(rows: Iterable[metrics.Row]) -> Values:
    """The store has NaN as null."""
    rows = list(rows)
    keys = {name: valid_key(name) for name in set().union(*rows) if "/" in name}
    return {
        Point(keys[name], row["step"], round(row["time"] * 1000)): (
            math.nan if value is None else float(value)
        )
        for row in rows
        for name, value in row.items()
        if name in keys
    }


def _texts(values: Mapping[str, Any]) -> dict[str, str]:
    return {valid_key(key): text[:_LONGEST_VALUE] for key, text in flattened(values).items()}
