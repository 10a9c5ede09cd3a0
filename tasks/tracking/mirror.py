"""A run's or a group's own run in MLflow: settling which one that is, and keeping it current."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

import yaml

from rollyard.core.secret_detection import masked
from rollyard.infra.stores import Store
from rollyard.tasks.records.append_log import AppendLog
from rollyard.tasks.records.commits import Record, digest, now
from rollyard.tasks.records.manifests import REPORT_FILE
from rollyard.tasks.reports.html_page import render
from rollyard.tasks.reports.report_data import Report
from rollyard.tasks.tracking.entries import milliseconds
from rollyard.tasks.tracking.mlflow_server import MlflowRun, MlflowServer

PARENT = "mlflow.parentRunId"
_ID, _REPLACED, _FILE = "rollyard.id", "rollyard.replaced", "rollyard.file."
_STATUSES = {
    "queued": "SCHEDULED",
    "running": "RUNNING",
    "completed": "FINISHED",
    "failed": "FAILED",
}
_STOPPED = "KILLED"
"""MLflow's one status for a run that was stopped in any other way."""


class MlflowRuns(Record):
    """The ids of the MLflow runs that have stood for a run or a group, on any server."""

    ids: list[str]


class Mirror:
    """The MLflow run of the run or group in `folder`. It is created if the server has none."""

    def __init__(self, server: MlflowServer, folder: Store, created: datetime) -> None:
        self._server, self._folder, self._created = server, folder, created
        self._id = digest([folder.uri, created.isoformat()])[:16]
        self.run = self._settle()
        self.uploaded: list[str] = []

    def refresh(self) -> bool:
        """Reads the MLflow run again. Returns False if it is gone, or has been replaced."""
        found = self._usable(self.run.id)
        self.run = found or self.run
        return found is not None

    def replace(self) -> None:
        """Moves on to an empty MLflow run, as no point can be taken back. The old one stays."""
        self._server.set_status(self.run, _STOPPED, milliseconds(now()))
        self._server.rename(self.run, f"{self._folder.name} (replaced)")
        self._server.set_tags(self.run, {_REPLACED: "true"})
        self.run = self._settle()

    def show_status(self, status: str, since: datetime, tags: Mapping[str, str]) -> None:
        """Sends the status and the tags. Rollyard's other tags are removed."""
        own = {_ID: self._id, "rollyard.uri": self._folder.uri, "rollyard.status": status, **tags}
        self._server.set_tags(self.run, own)
        for key in self.run.tags.keys() - own.keys():
            if key.startswith("rollyard.") and not key.startswith(_FILE):
                self._server.delete_tag(self.run, key)
        self._server.set_status(self.run, _STATUSES.get(status, _STOPPED), milliseconds(since))

    def upload_config(self, config: Mapping[str, Any]) -> None:
        text = yaml.safe_dump(masked(config), sort_keys=False)
        self.upload("config.yaml", text, text.encode)

    def upload_report(self, status: str, since: datetime, build: Callable[[], Report]) -> None:
        """The page is made anew, as an earlier release's may be missing, or show a password."""
        if status in ("completed", "failed", "cancelled"):
            self.upload(REPORT_FILE, since.isoformat(), lambda: render(build()))

    def has(self, name: str, version: object) -> bool:
        return self.run.tags.get(_FILE + name) == digest(version)[:12]

    def upload(self, name: str, version: object, make: Callable[[], bytes]) -> None:
        """Sends a file, unless MLflow has this version of it."""
        if not self.has(name, version):
            self._server.upload(self.run, name, make())
            self._server.set_tags(self.run, tag := {_FILE + name: digest(version)[:12]})
            self.run.tags.update(tag)
            self.uploaded.append(name)

    def _settle(self) -> MlflowRun:
        """The server chooses a run's id, so the store decides between two that are made at once."""
        log, made = AppendLog(self._folder / "mlflow", MlflowRuns), None
        while True:
            ids = log.head.ids if log.head else []
            if recorded := next(filter(None, map(self._usable, reversed(ids))), None):
                if made and made.id != recorded.id:
                    self._server.delete(made)
                return recorded
            # A process may have been killed before it could record the run that it had made.
            tagged = (
                run for run in self._server.search(_ID, self._id) if _REPLACED not in run.tags
            )
            if not (candidate := made or next(tagged, None)):
                started = milliseconds(self._created)
                candidate = made = self._server.create(self._folder.name, started, {_ID: self._id})
            if log.append(MlflowRuns(ids=[*ids, candidate.id])):
                return candidate
            log.refresh()

    def _usable(self, run_id: str) -> MlflowRun | None:
        run = self._server.find(run_id)
        return run if run and _REPLACED not in run.tags else None
