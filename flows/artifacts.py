"""What Prefect's UI shows of a run: its log, and progress, curve and summary artifacts."""

import base64
import contextlib
import contextvars
import json
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run

from rollyard.flows.charts import line_chart
from rollyard.flows.server import has_own_server
from rollyard.tasks.job import Job
from rollyard.tasks.progress import Progress, listening
from rollyard.tasks.runs.summary import summarize

logger = logging.getLogger(__name__)
_SEND_SECONDS = 2
_FAREWELL_SECONDS = 10


class Artifacts:
    """Sends from a thread of its own, so that a slow or absent server never holds training up."""

    def __init__(self, job: Job, watched: bool) -> None:
        self._job = job
        self._watched = watched
        self._flow_run = UUID(flow_run.get_id()) if watched else None
        self._unsent: dict[str, tuple[Any, str]] = {}  # by type: data and description
        self._ids: dict[str, UUID] = {}
        self._returns: dict[int, float] = {}
        self._closing = threading.Event()

    def show_progress(self, progress: Progress) -> None:
        if progress.activity == "train":
            text = f"{progress.done:,} of {progress.total:,} steps"
            self._unsent["progress"] = (min(100.0, 100 * progress.done / progress.total), text)
            if progress.mean_return is not None:
                self._returns[progress.done * 500 // progress.total] = progress.mean_return

    def show_curve(self) -> None:
        if not self._watched:
            return
        steps, evaluations = self._job.config.steps, self._job.run.evaluations().values()
        curves: dict[str, list[tuple[float, float]]] = {
            "training": [(part * steps / 500, value) for part, value in self._returns.items()],
            "evaluation": [(e.step, e.score.means()["return"]) for e in evaluations],
        }
        svg = base64.b64encode(line_chart(curves).encode()).decode()
        self._unsent["image"] = (f"data:image/svg+xml;base64,{svg}", "Mean return by step")

    def show_summary(self) -> None:
        if not self._watched:
            return
        fields = summarize(self._job.run).model_dump(mode="json", exclude_none=True)
        rows = [{"field": k, "value": str(value)} for k, value in fields.items() if value != []]
        self._unsent["table"] = (json.dumps(rows), "Summary")  # markdown would interpret the text

    @contextlib.contextmanager
    def sending(self) -> Iterator[None]:
        # The copy of the context carries Prefect's settings into the thread.
        send: Callable[..., None] = contextvars.copy_context().run
        thread = threading.Thread(target=send, args=[self._keep_sending], daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._closing.set()
            thread.join(_FAREWELL_SECONDS)

    def _keep_sending(self) -> None:
        last = False
        while not last:
            last = self._closing.wait(_SEND_SECONDS)
            for kind in list(self._unsent):
                content = self._unsent.pop(kind)
                try:
                    self._send(kind, *content)
                except Exception:
                    self._unsent.setdefault(kind, content)
                    logger.debug("An artifact was not sent.", exc_info=True)

    def _send(self, kind: str, data: Any, description: str) -> None:
        with get_client(sync_client=True) as client:
            if kind in self._ids:
                client.update_artifact(
                    self._ids[kind], ArtifactUpdate(data=data, description=description)
                )
            else:
                new = ArtifactCreate(
                    type=kind, data=data, description=description, flow_run_id=self._flow_run
                )
                self._ids[kind] = client.create_artifact(new).id


@contextlib.contextmanager
def showing(job: Job) -> Iterator[Artifacts]:
    """A temporary server has no UI, so it is sent nothing."""
    watched = has_own_server()
    artifacts = Artifacts(job, watched)
    with contextlib.ExitStack() as stack:
        if watched:
            stack.enter_context(artifacts.sending())
            stack.enter_context(listening(artifacts.show_progress))
            ours, handler = logging.getLogger("rollyard"), APILogHandler(logging.INFO)
            ours.addHandler(handler)
            stack.callback(ours.removeHandler, handler)
        yield artifacts
