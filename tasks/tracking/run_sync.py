"""Sends MLflow what it lacks of a run.

Nothing records what has been sent. A `RunSync` begins by reading MLflow's points and comparing them
with the store's, so a kill, an outage or a restored database can leave no gap and no doubled point.
"""

from rollyard.core.errors import DamagedError
from rollyard.infra.stores import Listed, at_once, open_store
from rollyard.tasks.records.model_registry import ONNX
from rollyard.tasks.reports.report_data import run_report
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.run_summary import summarize
from rollyard.tasks.runs.state import RunState
from rollyard.tasks.tracking import entries
from rollyard.tasks.tracking.entries import Point, Values
from rollyard.tasks.tracking.group_sync import GroupSync, group_of
from rollyard.tasks.tracking.messages import Reply, Request, TrackedRun
from rollyard.tasks.tracking.mirror import PARENT, Mirror
from rollyard.tasks.tracking.mlflow_server import MlflowServer


class RunSync:
    """After an error, make a new one: it is unknown how much of a request has arrived."""

    def __init__(self, server: MlflowServer, request: Request) -> None:
        self._server = server
        self._run = run = Run(request.run, open_store(request.uri))
        run.config  # noqa: B018 (a run that cannot be read gets no MLflow run)
        group = group_of(run, request.group)
        self._group = group and GroupSync(server, group)
        self._mirror = Mirror(server, run.folder, run.manifest.time)
        self._state: RunState | None = None
        """The state that MLflow shows."""
        self._files: set[Listed] | None = None
        """The files of the curves whose points MLflow has. None until the two are compared."""
        self._rollout: set[Point] = set()
        self._warnings: list[str] = []

    def has_news(self) -> bool:
        """Whether the store has changed since the last `send`. This asks nothing of the server."""
        if self._run.refresh() is not self._state:
            return True
        files = entries.curve_files(self._run)
        return set(files) - entries.provisional(self._run, files) != self._files

    def refresh(self) -> bool:
        """Reads the MLflow runs again. Returns False if one is gone."""
        return self._mirror.refresh() and (not self._group or self._group.mirror.refresh())

    def send(self, request: Request) -> Reply:
        run, mirror = self._run, self._mirror
        self._warnings, mirror.uploaded = [], []
        state, summary = run.refresh(), summarize(run)
        values = self._missing_curves()
        rollout = entries.rollout_values(run, summary.steps)
        values |= {point: value for point, value in rollout.items() if point not in self._rollout}
        self._rollout.update(rollout)

        parent = {PARENT: self._group.mirror.run.id} if self._group else {}
        self._server.set_tags(mirror.run, parent)
        self._server.add_params(mirror.run, entries.params(run))
        self._server.add_values(mirror.run, values)
        mirror.show_status(summary.status, state.time, entries.tags(run, summary))
        self._state = state
        if self._group:
            self._group.send(run, with_files=request.is_final)
        if request.is_final:
            mirror.upload_config(state.config)
            mirror.upload_report(state.status, state.time, lambda: run_report(run))
        if onnx := request.onnx:
            mirror.upload(ONNX, _name_of(onnx.snapshot), lambda: onnx.model)

        best = summary.snapshot if state.status == "completed" else None
        tracked = TrackedRun(
            run=run.name,
            mlflow_run=mirror.run.id,
            url=self._server.page_of(mirror.run.id),
            points=len(values),
            files=mirror.uploaded,
        )
        return Reply(tracked, self._warnings, None if mirror.has(ONNX, _name_of(best)) else best)

    def _missing_curves(self) -> Values:
        held: set[Point] = set()
        files = entries.curve_files(self._run)
        if self._files is None or not self._files.issubset(files):
            # MLflow is read first, as another sender may meanwhile give it the store's next rows.
            held, self._files = self._server.points(self._mirror.run), set()
            files = entries.curve_files(self._run)
            self._rollout = {point for point in held if point.key.startswith("rollout/")}
        read = self._read([file for file in files if file not in self._files])
        if held and not self._warnings and _has_withdrawn(held, list(read.values())):
            self._mirror.replace()
            held, self._rollout = set(), set()
            self._warnings.append(
                f"{self._run.name} has redone rows that MLflow cannot take back, so it goes on in "
                "a new MLflow run. The old one is marked as replaced."
            )
        ready = read.keys() - entries.provisional(self._run, files)
        self._files |= ready
        return {p: value for f in sorted(ready) for p, value in read[f].items() if p not in held}

    def _read(self, files: list[Listed]) -> dict[Listed, Values]:
        def read(file: Listed) -> Values:
            try:
                return entries.values_in(self._run, file)
            except DamagedError as error:
                self._warnings.append(f"{error} MLflow is not sent its rows.")
                return {}

        return dict(zip(files, at_once(read, files), strict=True))


def _has_withdrawn(held: set[Point], stored: list[Values]) -> bool:
    """Whether MLflow has a point that the store no longer has. Others' own keys do not count."""
    points = {point for values in stored for point in values}
    keys = {point.key for point in points}
    return any(point.key in keys for point in held - points)


def _name_of(snapshot: str | None) -> str | None:
    """A snapshot's name is the same in a copy of the store."""
    return snapshot and snapshot.rpartition("/")[2]
