"""Shows progress, curves and results as artifacts in Prefect's UI, and writes a flow's report."""

import base64
import contextlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.runtime import flow_run

from rollyard.core.errors import Interrupted
from rollyard.core.periodic import repeating
from rollyard.flows.server import VIEWER, has_own_server, impatient_client, media_type, runs_at_once
from rollyard.infra.stores import Store
from rollyard.infra.stores.store import Outage
from rollyard.tasks.groups.group import Group
from rollyard.tasks.jobs.progress import listening
from rollyard.tasks.records import metrics
from rollyard.tasks.records.commits import now
from rollyard.tasks.records.heartbeats import Progress
from rollyard.tasks.records.manifests import REPORT_FILE
from rollyard.tasks.records.scores import TaskResult
from rollyard.tasks.reports import publishing, summaries, tables
from rollyard.tasks.reports.charts import Chart, Curve, line_chart
from rollyard.tasks.reports.formatting import number, span
from rollyard.tasks.reports.report_data import Report, group_report
from rollyard.tasks.reports.run_results import read_results
from rollyard.tasks.reports.sections import curves
from rollyard.tasks.reports.summaries import BrowserLink, SummaryArtifact, escaped
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)
_SEND_SECONDS = 2
_LAST_SEND_SECONDS = 10
_POINTS = 500
_MOST_CHARTS = 6
_LINK_LIFE = timedelta(days=7)  # the most that S3 allows
_NAME = "rollyard"
"""The entry of an artifact's metadata by which a retried flow run finds it again."""


class Artifacts:
    """The current flow run's artifacts, by type and name. Each is updated when it changes."""

    def __init__(self, client: SyncPrefectClient) -> None:
        self._client = client
        self._flow_run = UUID(flow_run.get_id())
        self._sent: dict[str, tuple[UUID, Any]] | None = None

    def show(self, kind: str, data: Any, description: str, name: str = "") -> None:
        """`description` is Markdown, so a user's text has to be in an escaped block of HTML."""
        if self._sent is None:
            self._sent = self._from_earlier_starts()
        key = kind + name
        if key not in self._sent:
            new = ArtifactCreate(
                type=kind,
                data=data,
                description=description,
                metadata_={_NAME: key},
                flow_run_id=self._flow_run,
            )
            self._sent[key] = (self._client.create_artifact(new).id, data)
        elif data != self._sent[key][1]:
            id_ = self._sent[key][0]
            self._client.update_artifact(id_, ArtifactUpdate(data=data, description=description))
            self._sent[key] = (id_, data)

    def show_chart(self, chart: Chart, description: str, name: str = "") -> None:
        svg = base64.b64encode(chart.image().encode()).decode()
        self.show("image", f"data:image/svg+xml;base64,{svg}", description, name)

    def show_rows(self, rows: tables.Rows, description: str, name: str) -> None:
        if rows:
            self.show("table", json.dumps(rows), description, name)

    def show_summary(self, summary: SummaryArtifact) -> None:
        description = f"<p>Summary: {escaped(summary.headline)}</p>"
        self.show("markdown", summary.html(self._link_to), description)

    def show_tasks(self, tasks: Sequence[TaskResult], description: str) -> None:
        rows = [{"task": task.task, **task.means()} for task in tasks]
        self.show_rows(tables.as_text(rows), description, "tasks")
        adapting = {f"task {task.task}": points for task in tasks if (points := task.whole_curve())}
        if adapting:
            title = "Fresh masters' return as they adapt"
            self.show_chart(line_chart(adapting), title, "adaptation")

    def _link_to(self, file: Store) -> BrowserLink | None:
        """The UI's Markdown links only over HTTP: to this server's viewer, or else to S3."""
        viewer: Any = f"{VIEWER}?{urlencode({'uri': file.uri})}"
        with contextlib.suppress(httpx.HTTPStatusError):
            self._client.request("HEAD", viewer)  # type: ignore[arg-type]
            return BrowserLink(viewer)
        url = file.signed_url(str(media_type(file.uri)), int(_LINK_LIFE.total_seconds()))
        end = f"{now() + _LINK_LIFE:%Y-%m-%d %H:%M} UTC"
        return BrowserLink(url, f"(Links expire by {end}.)") if url else None

    def _from_earlier_starts(self) -> dict[str, tuple[UUID, Any]]:
        if flow_run.get_run_count() < 2:
            return {}
        only = ArtifactFilter.model_validate({"flow_run_id": {"any_": [self._flow_run]}})
        found = self._client.read_artifacts(artifact_filter=only)
        return {(one.metadata_ or {}).get(_NAME, ""): (one.id, one.data) for one in found}


class _Dashboard:
    """A run's live artifacts. A thread calls `send`, so a slow server never holds training up."""

    def __init__(self, run: Run, artifacts: Artifacts) -> None:
        self._run = run
        self._artifacts = artifacts
        self._progress: Progress | None = None
        self._returns: dict[int, float] = {}
        self._stored_returns: Curve | None = None
        self._drawn: tuple[str | None, str] | None = None

    def note(self, progress: Progress) -> None:
        if progress.activity == "train":
            self._progress = progress
            if progress.mean_return is not None:
                self._returns[progress.done * _POINTS // progress.total] = progress.mean_return

    def send(self) -> None:
        run = self._run
        if progress := self._progress:
            text = f"{progress.done:,} of {progress.total:,} steps"
            self._artifacts.show("progress", min(100.0, 100 * progress.done / progress.total), text)
        state = run.refresh()
        if (state.latest, state.status) != self._drawn and (found := run.evaluations().values()):
            scores = [(e.step, x) for e in found if (x := e.score.mean_return) is not None]
            chart = line_chart({"training": self._training_curve(), "evaluation": scores})
            self._artifacts.show_chart(chart, "Mean return by step")
            if ranking := run.ranking():
                tasks = run.evaluations()[ranking[0]].score.tasks
                self._artifacts.show_tasks(tasks, "The best snapshot on each task")
            for name, key in metrics.newest_pictures(run.folder).items():
                png = base64.b64encode(run.folder.read(key) or b"").decode()
                title = name.replace("_", " ").capitalize()
                self._artifacts.show("image", f"data:image/png;base64,{png}", title, name)
        self._drawn = state.latest, state.status

    def _training_curve(self) -> Curve:
        """The store's curve, which is read at first and at the end, and the progress since."""
        run = self._run
        if self._stored_returns is None or not run.state.is_live:
            results, _ = read_results([run])
            self._stored_returns = results[0].training.get("return", []) if results else []
        end = self._stored_returns[-1][0] if self._stored_returns else 0
        live = [(part * run.config.steps / _POINTS, x) for part, x in list(self._returns.items())]
        return [*self._stored_returns, *sorted(point for point in live if point[0] > end)]


@contextlib.contextmanager
def showing(run: Run) -> Iterator[None]:
    """Keeps the run's artifacts up to date, and writes its report at the end.

    A temporary server has no UI, so it is sent nothing.
    """
    if not has_own_server():
        with _reporting(run):
            yield
        return
    with impatient_client() as client:
        dashboard = _Dashboard(run.reopened(patience=0), Artifacts(client))
        with (
            repeating(dashboard.send, _SEND_SECONDS * runs_at_once(), _LAST_SEND_SECONDS),
            listening(dashboard.note),
            _reporting(run),
        ):
            yield


def show_table(fields: Mapping[str, Any]) -> None:
    """Shows fields as a table, with short numbers."""

    def text(value: object) -> str:
        match value:
            case float():
                return number(value)
            case [float(low), float(high)]:
                return span((low, high))
        return str(value)

    rows = [{"field": k, "value": text(v)} for k, v in fields.items() if v not in ([], None)]
    with impatient_client() as client:
        Artifacts(client).show_rows(rows, "Result", "result")


def show_summary(summary: SummaryArtifact, tasks: Sequence[TaskResult] = ()) -> None:
    """States a result in the flow run's log and as an artifact. No fault in that fails the flow."""
    logger.info("%s", summary.headline)
    with _warning_on_failure("Prefect was not sent the summary"), impatient_client() as client:
        artifacts = Artifacts(client)
        artifacts.show_summary(summary)
        artifacts.show_tasks(tasks, "The snapshot on each task")


def show_report(group: Group) -> None:
    """Writes the group's report, and shows its scores as artifacts. No fault fails the flow."""
    uri = None
    with _warning_on_failure("No report was written"):
        report = group_report(group)
        uri = publishing.write(report, group.folder)
    if uri and has_own_server():
        with _warning_on_failure("Prefect was not sent the report"), impatient_client() as client:
            show_summary(summaries.of_report(report, group.folder / REPORT_FILE))
            _show_comparison(Artifacts(client), report)


def _show_comparison(artifacts: Artifacts, report: Report) -> None:
    artifacts.show_rows(tables.as_text(tables.recipe_rows(report)), "Scores", "scores")
    artifacts.show_rows(tables.partial_rows(report), "Metrics that some episodes lack", "partial")
    overall = tables.as_text(tables.overall_rows(report))
    artifacts.show_rows(overall, "Normalised scores over all environments", "overall")
    chances = tables.as_text(tables.improvement_rows(report))
    artifacts.show_rows(chances, "Probability of improvement", "improvement")
    unscored = [{"run": name, "reason": reason} for name, reason in report.unscored().items()]
    artifacts.show_rows(unscored, "Runs without a score", "unscored")
    for index, env in enumerate(report.environments[:_MOST_CHARTS], 1):
        if chart := curves.chart(env, report.objective.metric, training=False):
            letters = {arm.recipe.rank: arm.recipe.letter for arm in env.arms}
            lines = [
                line._replace(label=f"{letters[line.colour]}: {line.label}") for line in chart.lines
            ]
            title = escaped(f"Evaluation {report.objective.metric} in {env.label}")
            artifacts.show_chart(replace(chart, lines=lines), f"<p>{title}</p>", str(index))


@contextlib.contextmanager
def _reporting(run: Run) -> Iterator[None]:
    """Reports on the run once it has ended. An interrupted run will go on, and gets no report."""
    is_reachable = True
    try:
        yield
    except Outage:
        is_reachable = False
        raise
    finally:
        with _warning_on_failure("No report was written"):
            run = run.reopened(patience=0)
            if is_reachable and run.state.status in ("completed", "failed", "cancelled"):
                _report(run)


def _report(run: Run) -> None:
    page = None
    try:
        logger.info("The report is at %s", publishing.publish_run(run))
        page = run.folder / REPORT_FILE
    finally:
        if has_own_server():
            show_summary(summaries.of_run(run, page))


@contextlib.contextmanager
def _warning_on_failure(consequence: str) -> Iterator[None]:
    try:
        yield
    except Interrupted:
        raise
    except Exception as error:
        logger.warning("%s: %s", consequence, str(error).partition("\n")[0] or repr(error))
