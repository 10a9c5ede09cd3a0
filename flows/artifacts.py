"""Shows progress, curves and tables as artifacts in Prefect's UI, and writes a flow's report."""

import base64
import contextlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.runtime import flow_run

from rollyard.core.errors import Interrupted
from rollyard.core.periodic import repeating
from rollyard.flows.server import has_own_server, impatient_client, runs_at_once
from rollyard.infra.stores import Store
from rollyard.infra.stores.store import Outage
from rollyard.tasks.groups.search_summary import SearchSummary
from rollyard.tasks.jobs.progress import listening
from rollyard.tasks.records import metrics
from rollyard.tasks.records.heartbeats import Progress
from rollyard.tasks.records.scores import TaskResult, mean_texts
from rollyard.tasks.reports import publishing, tables
from rollyard.tasks.reports.charts import COLOURS, Curve, line_chart
from rollyard.tasks.reports.report_data import Report, build_report
from rollyard.tasks.reports.sections.curves import evaluation_curve
from rollyard.tasks.reports.sections.scores import winner_text
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.run_summary import summarize

logger = logging.getLogger(__name__)
_SEND_SECONDS = 2
_LAST_SEND_SECONDS = 10
_POINTS = 500
_MOST_CHARTS = 6


class Artifacts:
    """The current flow run's artifacts, by type and name. Each is updated when it changes."""

    def __init__(self, client: SyncPrefectClient) -> None:
        self._client = client
        self._flow_run = UUID(flow_run.get_id())
        self._sent: dict[str, tuple[UUID, Any]] = {}

    def show(self, kind: str, data: Any, description: str, name: str = "") -> None:
        key = kind + name
        if key not in self._sent:
            new = ArtifactCreate(
                type=kind, data=data, description=description, flow_run_id=self._flow_run
            )
            self._sent[key] = (self._client.create_artifact(new).id, data)
        elif data != self._sent[key][1]:
            id_ = self._sent[key][0]
            self._client.update_artifact(id_, ArtifactUpdate(data=data, description=description))
            self._sent[key] = (id_, data)

    def show_chart(self, curves: Mapping[str, Curve], description: str, name: str = "") -> None:
        svg = base64.b64encode(line_chart(curves).image().encode()).decode()
        self.show("image", f"data:image/svg+xml;base64,{svg}", description, name)

    def show_rows(self, rows: tables.Rows, description: str, name: str) -> None:
        if rows:
            self.show("table", json.dumps(rows), description, name)

    def show_table(self, fields: Mapping[str, Any]) -> None:
        """Shows fields as a table, since markdown would interpret a user's text."""
        rows = [{"field": k, "value": str(v)} for k, v in fields.items() if v not in ([], None)]
        self.show("table", json.dumps(rows), "Summary")


class _Dashboard:
    """A run's live artifacts. A thread calls `send`, so a slow server never holds training up."""

    def __init__(self, run: Run, artifacts: Artifacts) -> None:
        self._run = run
        self._artifacts = artifacts
        self._progress: Progress | None = None
        self._returns: dict[int, float] = {}
        self._drawn: str | None = None
        self._report: str | None = None

    def note(self, progress: Progress) -> None:
        if progress.activity == "train":
            self._progress = progress
            if progress.mean_return is not None:
                self._returns[progress.done * _POINTS // progress.total] = progress.mean_return

    def note_report(self, uri: str) -> None:
        self._report = uri

    def send(self) -> None:
        run = self._run
        if progress := self._progress:
            text = f"{progress.done:,} of {progress.total:,} steps"
            self._artifacts.show("progress", min(100.0, 100 * progress.done / progress.total), text)
        run.refresh()
        if run.state.latest != self._drawn and (evaluations := run.evaluations().values()):
            steps, returns = run.config.steps, list(self._returns.items())
            curves: dict[str, list[tuple[float, float]]] = {
                "training": [(part * steps / _POINTS, value) for part, value in returns],
                "evaluation": [
                    (e.step, x) for e in evaluations if (x := e.score.mean_return) is not None
                ],
            }
            self._artifacts.show_chart(curves, "Mean return by step")
            if (ranking := run.ranking()) and (tasks := run.evaluations()[ranking[0]].score.tasks):
                self._show_adaptation(tasks)
            for name, key in metrics.newest_pictures(run.folder).items():
                png = base64.b64encode(run.folder.read(key) or b"").decode()
                title = name.replace("_", " ").capitalize()
                self._artifacts.show("image", f"data:image/png;base64,{png}", title, name)
        self._drawn = run.state.latest
        if run.state.status == "completed":
            summary = summarize(run)
            fields = summary.model_dump(mode="json", exclude={"reported"})
            means = mean_texts(summary.metrics, summary.reported)
            fields["metrics"] = ", ".join(f"{name} {text}" for name, text in means.items())
            self._artifacts.show_table(fields | {"report": self._report})

    def _show_adaptation(self, tasks: list[TaskResult]) -> None:
        rows = [{"task": task.task, **task.means()} for task in tasks]
        self._artifacts.show_rows(rows, "The best snapshot on each task", "tasks")
        curves = {f"task {task.task}": points for task in tasks if (points := task.whole_curve())}
        if curves:
            self._artifacts.show_chart(curves, "Fresh masters' return as they adapt", "adaptation")


@contextlib.contextmanager
def showing(run: Run) -> Iterator[None]:
    """Keeps the run's artifacts up to date, and writes its report at the end.

    A temporary server has no UI, so it is sent nothing.
    """
    if not has_own_server():
        with _reporting(run, lambda uri: None):
            yield
        return
    with impatient_client() as client:
        dashboard = _Dashboard(run.reopened(patience=0), Artifacts(client))
        with (
            repeating(dashboard.send, _SEND_SECONDS * runs_at_once(), _LAST_SEND_SECONDS),
            listening(dashboard.note),
            _reporting(run, dashboard.note_report),
        ):
            yield


def show_table(fields: Mapping[str, Any]) -> None:
    with impatient_client() as client:
        Artifacts(client).show_table(fields)


def show_report(
    folder: Store,
    title: str,
    runs: Sequence[Run],
    missing: Mapping[str, str] = {},
    search: SearchSummary | None = None,
) -> str | None:
    """Writes the runs' report, and shows its summary as the current flow run's artifacts.

    No fault in that fails the flow. Returns the page's URI, or None after a warning.
    """
    uri = None
    with _warning_on_failure("No report was written"):
        report = build_report(title, runs, missing, search=search)
        uri = publishing.write(report, folder)
    if uri and has_own_server():
        with _warning_on_failure("Prefect was not sent the report"), impatient_client() as client:
            _show_summary(Artifacts(client), report, uri)
    return uri


def _show_summary(artifacts: Artifacts, report: Report, uri: str) -> None:
    """Descriptions are markdown, so none holds a user's text."""
    facts = {"report": uri, **report.objective._asdict(), "runs": len(report.results)}
    notes = " ".join(report.notes) or None
    artifacts.show_table(facts | {"winner": winner_text(report), "notes": notes})
    artifacts.show_rows(tables.as_text(tables.recipe_rows(report)), "Scores", "scores")
    artifacts.show_rows(tables.partial_rows(report), "Metrics that some episodes lack", "partial")
    overall = tables.as_text(tables.overall_rows(report))
    artifacts.show_rows(overall, "Normalised scores over all environments", "overall")
    chances = tables.as_text(tables.improvement_rows(report))
    artifacts.show_rows(chances, "Probability of improvement", "improvement")
    unscored = [{"run": name, "reason": reason} for name, reason in report.unscored().items()]
    artifacts.show_rows(unscored, "Runs without a score", "unscored")
    for number, env in enumerate(report.environments[:_MOST_CHARTS], 1):
        curves = {
            f"recipe {arm.recipe.letter}": [(point.step, point.value) for point in points]
            for arm in env.arms[: len(COLOURS)]
            if (points := evaluation_curve(arm, report.objective.metric))
        }
        if curves:
            artifacts.show_chart(curves, f"Evaluations in environment {number}", str(number))


@contextlib.contextmanager
def _reporting(run: Run, tell: Callable[[str], None]) -> Iterator[None]:
    """Writes the report once the run has ended. An interrupted run will go on, and gets none."""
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
                uri = publishing.publish_run(run)
                logger.info("The report is at %s", uri)
                tell(uri)


@contextlib.contextmanager
def _warning_on_failure(consequence: str) -> Iterator[None]:
    try:
        yield
    except Interrupted:
        raise
    except Exception as error:
        logger.warning("%s: %s", consequence, str(error).partition("\n")[0] or repr(error))
