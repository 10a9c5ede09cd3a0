"""Renders a report as one HTML page that needs no other file and runs no script."""

import base64
import functools
from pathlib import Path

import jinja2

from rollyard.tasks.groups.request import label
from rollyard.tasks.records.commits import now
from rollyard.tasks.records.scores import count_text
from rollyard.tasks.reports import charts, formatting, tables
from rollyard.tasks.reports.report_data import Report
from rollyard.tasks.reports.sections import config, curves, scores, search, time_spent, videos
from rollyard.tasks.reports.statistics import FEWEST_SEEDS

SIGNATURE = '<meta name="generator" content="Rollyard">'


def render(report: Report) -> bytes:
    comparisons = scores.pair_comparisons(report)
    pairs = [*comparisons, *(comparison.reversed() for comparison in comparisons)]
    is_single = len(report.results) == 1 and not report.missing
    page = _templates().get_template("page.html")
    text = page.render(
        report=report,
        metric=report.objective.metric,
        single_run=report.results[0] if is_single else None,
        unscored=report.unscored(),
        comparisons={(comparison.ours, comparison.theirs): comparison for comparison in pairs},
        winner=scores.winner_text(report),
        overall=scores.overall(report),
        videos=videos.choose(report),
        timings=time_spent.timings(report),
        settings=config.settings(report),
        table=tables.run_table(report),
        written=now(),
    )
    return text.encode(errors="replace")


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.globals |= {
        "Axis": charts.Axis,
        "COLOURS": charts.COLOURS,
        "GREY": charts.GREY,
        "chart": curves.chart,
        "score_axis": scores.score_axis,
        "setting_charts": search.setting_charts,
        "label": label,
        "count_text": count_text,
        "FEWEST_SEEDS": FEWEST_SEEDS,
        "PARTS": time_spent.PARTS,
        "SIGNATURE": SIGNATURE,
    }
    templates.filters |= {
        "base64": lambda data: base64.b64encode(data).decode(),
        "commas": "{:,.0f}".format,
        "counted": formatting.counted,
        "duration": formatting.duration,
        "number": formatting.number,
        "percent": "{:.0%}".format,
        "share": lambda seconds, name: seconds.get(name, 0),
        "total": lambda seconds: sum(seconds.values()),
        "shortened": formatting.shortened,
        "span": formatting.span,
    }
    return templates
