"""A result in brief, for Prefect's UI and log: of a run, a group, an evaluation or a rollout."""

import html
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rollyard.infra.stores import Store
from rollyard.tasks.groups.request import label as overrides_text
from rollyard.tasks.records.commits import Stored
from rollyard.tasks.records.manifests import Rollout
from rollyard.tasks.records.scores import Score
from rollyard.tasks.reports import tables
from rollyard.tasks.reports.formatting import counted, number, shortened, span
from rollyard.tasks.reports.report_data import Report
from rollyard.tasks.reports.sections.scores import winner_text
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.run_summary import summarize

_MOST_VIDEOS, _MOST_ROWS = 4, 50


class BrowserLink(NamedTuple):
    """An address at which a browser can open a file."""

    url: str
    note: str = ""


@dataclass(frozen=True)
class SummaryArtifact:
    headline: str
    """The result, as a sentence."""
    files: Mapping[str, Store] = field(default_factory=dict)
    """What a browser can show, by label."""
    rows: tables.Rows = field(default_factory=list)
    facts: Mapping[str, str | None] = field(default_factory=dict)

    def html(self, link_to: Callable[[Store], BrowserLink | None]) -> str:
        """One block of HTML, inside which Markdown leaves a user's text alone."""
        links = {label: link for label, file in self.files.items() if (link := link_to(file))}
        anchors = [f'<a href="{escaped(link.url)}">{label}</a>' for label, link in links.items()]
        notes = " ".join(dict.fromkeys(link.note for link in links.values()))
        if len(links) < len(self.files):
            notes += " This server cannot open the store's files. Their paths are below."
        facts = {**self.facts, **{label: file.uri for label, file in self.files.items()}}
        lines = [
            f"<h2>{escaped(self.headline)}</h2>",
            f"<p><b>{' · '.join(anchors)}</b> {notes}</p>",
            _table(self.rows[:_MOST_ROWS]),
            "<ul>",
            *(f"<li><b>{key}:</b> {escaped(text)}</li>" for key, text in facts.items() if text),
            "</ul>",
        ]
        return "\n".join(filter(None, lines))


def escaped(text: str) -> str:
    """Text as HTML on one line, since a blank line would hand the rest back to Markdown."""
    return html.escape(" ".join(text.split()))


def of_score(score: Score, snapshot: str) -> SummaryArtifact:
    return SummaryArtifact(
        _headline(score, "return"), {}, _metric_rows(score), {"Snapshot": snapshot}
    )


def of_rollout(rollout: Stored[Rollout], snapshot: str) -> SummaryArtifact:
    score, facts = rollout.manifest.score, {"Snapshot": snapshot, "Rollout": rollout.folder.uri}
    return SummaryArtifact(_headline(score, "return"), _videos(rollout), _metric_rows(score), facts)


def of_run(run: Run, report: Store | None) -> SummaryArtifact:
    """The summary of a run that has ended."""
    summary, files = summarize(run), {"Report": report} if report else {}
    steps, baseline = f"{summary.steps:,} of {summary.target_steps:,}", summary.baseline_return
    facts = {
        "Run": f"{run.name}, {summary.agent} on {summary.env}",
        "Training": f"{steps} steps, {counted(summary.episodes, 'episode')}",
        "Stopped by": None if summary.stopped_by == "steps" else summary.stopped_by,
        "Random play in training": None if baseline is None else f"return {number(baseline)}",
        "Exact": "yes" if summary.exact else f"no: {'; '.join(summary.inexact_reasons)}",
        "Best snapshot": summary.snapshot,
    }
    if not (summary.status == "completed" and run.state.rollout):
        error = shortened(summary.error or "", 1000) if summary.status == "failed" else None
        headline = f"{summary.status.capitalize()} at step {steps}."
        return SummaryArtifact(headline, files, [], {"Error": error, **facts})
    rollout = run.follow(run.state.rollout, Rollout)
    score, metric = rollout.manifest.score, run.config.evaluate.metric
    if run.why_chosen_by_return() or not score.reported.get(metric):
        metric = "return"
    return SummaryArtifact(
        _headline(score, metric), files | _videos(rollout), _metric_rows(score), facts
    )


def of_report(report: Report, page: Store) -> SummaryArtifact:
    metric, goal = report.objective
    several = len(report.environments) > 1
    rows = [
        ({"environment": env.label} if several else {})
        | {
            "recipe": f"{arm.recipe.letter}: {arm.recipe.label}",
            f"{metric} of the best snapshots": number(score and score.value),
            "95% interval": _interval(score and score.interval),
            "seeds": str(len(arm.best.values)),
        }
        for env in report.environments
        for arm in env.arms
        for score in [arm.best.estimate]
    ]
    scored = [(arm, score) for arm in report.arms if (score := arm.best.estimate)]
    if not scored:
        headline = "No run has a score."
    elif several:
        recipes = counted(len(report.recipes), "recipe")
        headline = f"{recipes} in {len(report.environments)} environments."
    else:
        arm, score = scored[0]
        extent = _extent(score.interval, counted(len(arm.best.values), "seed"))
        headline = f"{arm.recipe.label}: {metric} {number(score.value)} ({extent})."
    facts = {
        "Runs": f"{len(report.results) + len(report.missing):,}",
        "Without a score": f"{len(unscored):,}" if (unscored := report.unscored()) else None,
        "Better is": f"{'more' if goal == 'max' else 'less'} {metric}",
        "Notes": " ".join(report.notes),
    }
    headline = f"{headline} {winner_text(report) or ''}".strip()
    if report.search:
        headline = report.search.verdict() or headline
        facts["Overrides to use"] = overrides_text(report.search.best or {})
    return SummaryArtifact(headline, {"Report": page}, rows, facts)


def _headline(score: Score, metric: str) -> str:
    if score.crashed:
        return f"No score: {score.crash_text()}."
    extent = _extent(score.interval_of(metric), counted(score.reported.get(metric, 0), "episode"))
    return f"Mean {metric} {number(score.mean(metric))} ({extent})."


def _extent(interval: tuple[float, float] | None, count: str) -> str:
    return f"95% interval {span(interval)}, {count}" if interval else count


def _interval(interval: tuple[float, float] | None) -> str:
    return span(interval) if interval else number(None)


def _metric_rows(score: Score) -> tables.Rows:
    episodes = len(score.returns)
    return [
        {
            "metric": name,
            "mean": number(score.mean(name)),
            "95% interval": _interval(score.interval_of(name)),
            "episodes": f"{count:,}" if count == episodes else f"{count:,} of {episodes:,}",
        }
        for name, count in score.reported.items()
    ]


def _videos(rollout: Stored[Rollout]) -> dict[str, Store]:
    filmed = list(rollout.manifest.filmed.items())[:_MOST_VIDEOS]
    return {f"Video of episode {index}": rollout.folder / file.path for index, file in filmed}


def _table(rows: tables.Rows) -> str:
    if not rows:
        return ""
    head = "".join(f"<th>{escaped(key)}</th>" for key in rows[0])
    cells = ("".join(f"<td>{escaped(text)}</td>" for text in row.values()) for row in rows)
    body = "".join(f"<tr>{row}</tr>" for row in cells)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
