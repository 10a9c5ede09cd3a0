"""A search's section: its result, and the trials' scores against each setting."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollyard.tasks.config.search import Range
from rollyard.tasks.groups.request import value_text
from rollyard.tasks.groups.search_summary import SearchSummary
from rollyard.tasks.reports.charts import COLOURS, Axis, Chart, Line, Marker
from rollyard.tasks.reports.formatting import number, shortened

_MOST_TICKS, _FEWEST_FOR_QUARTILES = 6, 8
_STOPPED, _WENT_ON, _FAILED = len(COLOURS), 0, 4  # colours


@dataclass(frozen=True)
class _NamedAxis(Axis):
    """An axis of positions, whose ticks show the values that those stand for."""

    names: Sequence[tuple[float, str]] = ()

    def ticks(self) -> list[tuple[float, str]]:
        return [(self.at(position), name) for position, name in self.names]


def setting_charts(search: SearchSummary) -> dict[str, Chart]:
    """For each setting, the trials' scores at the first rung, which is the one that all reach."""
    y = _score_axis([trial.scores[0] for trial in search.trials if trial.scores])
    worst = y.low if search.goal == "max" else y.high
    charts = {}
    for key, values in search.space.items():
        position = values.position if isinstance(values, Range) else values.index
        markers: dict[int, list[Marker]] = {_STOPPED: [], _WENT_ON: [], _FAILED: []}
        for trial in (one for one in search.trials if one.scores or one.failure):
            value, outcome = trial.overrides[key], trial.failure or number(trial.scores[0])
            tooltip = f"Trial {trial.number}, {key}={value_text(value)}: {shortened(outcome, 200)}"
            kind = _FAILED if trial.failure else _WENT_ON if trial.scores[1:] else _STOPPED
            score = trial.scores[0] if trial.scores else worst
            has_won = trial.overrides == search.best
            markers[kind].append(Marker(position(value), score, tooltip, has_won))
        lines = [Line("", kind, (), dots=markers[kind]) for kind in (_STOPPED, _WENT_ON)]
        lines.append(Line("", _FAILED, (), crosses=markers[_FAILED]))
        charts[key] = Chart(_setting_axis(values), y, lines)
    return charts


def _score_axis(scores: list[float]) -> Axis:
    """A few scores far below or above the rest would flatten those, and so stand at the edge."""
    whole = Axis.over(scores, parts=4)
    within = [min(max(score, whole.low), whole.high) for score in scores]
    if len(within) < _FEWEST_FOR_QUARTILES:
        return whole.padded()
    low, _, high = statistics.quantiles(within)
    near = [
        score for score in within if low - 10 * (high - low) <= score <= high + 10 * (high - low)
    ]
    return (Axis.over(near, parts=4) if high > low else whole).padded()


def _setting_axis(values: Range | list[Any]) -> Axis:
    if isinstance(values, Range):
        low, high = map(values.position, values.bounds)
        ticks = [values.value_at(position) for position in (low, (low + high) / 2, high)]
        names, margin = [(values.position(x), f"{x:g}") for x in ticks], (high - low) / 20
        return _NamedAxis(low - margin, high + margin, 1, names)
    names = [(index, shortened(value_text(value), 12)) for index, value in enumerate(values)]
    return _NamedAxis(-0.5, len(values) - 0.5, 1, names[:: -(-len(names) // _MOST_TICKS)])
