"""A study as HTML that needs no other file and runs no script."""

import base64
import functools
from pathlib import Path

import jinja2

from rollyard.tasks.records.commits import now
from rollyard.tasks.records.scores import count_text
from rollyard.tasks.reports import (
    charts,
    formatting,
    tables,
)
from rollyard.tasks.reports.report import Study
from rollyard.tasks.reports.run_grouping import shortened
from rollyard.tasks.reports.sections import config, scores, time_spent, videos
from rollyard.tasks.reports.statistics import FEWEST_SEEDS

SIGNATURE = '<meta name="generator" content="Rollyard">'


def render(study: Study) -> bytes:
    contests = scores.pair_comparisons(study)
    pairs = [*contests, *(contest.reversed() for contest in contests)]
    text = (
        _templates()
        .get_template("page.html")
        .render(
            study=study,
            metric=study.measure.metric,
            alone=study.results[0] if len(study.results) == 1 and not study.missing else None,
            unscored=study.unscored(),
            contests={(contest.ours, contest.theirs): contest for contest in pairs},
            winner=scores.winner_text(study),
            overall=scores.overall(study),
            reels=videos.reels(study),
            timings=time_spent.timings(study),
            settings=config.settings(study),
            table=tables.run_table(study),
            written=now(),
        )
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
        "plots": charts,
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
        "shortened": shortened,
        "span": formatting.span,
    }
    return templates
