"""What a store and an MLflow server each hold of a run, and an environment that a test can hold."""

import os
import time
from pathlib import Path

import httpx

from rollyard.infra.stores import open_store
from rollyard.tasks.records.metrics import read_rows
from tests.support.environments import Meter, Walk


class HeldWalk(Walk):
    """After this process's Nth training step, it waits while the file `$HOLD_FOLDER/N` exists."""

    def step(self, action):
        result = super().step(action)
        folder = os.environ.get("HOLD_FOLDER")
        while folder and Path(folder, str(Meter.steps)).exists():
            time.sleep(0.05)
        return result


class Clock:
    """A hook that records other values each time that it is called."""

    def after_evaluation(self, run):
        run.record("clock", time.monotonic())


def stored_points(uri):
    """The rows of a run's curves, as sorted (key, step, timestamp, value)."""
    return sorted(
        (key, row["step"], round(row["time"] * 1000), "NaN" if value is None else value)
        for row in read_rows(open_store(uri))
        for key, value in row.items()
        if "/" in key
    )


class Experiment:
    """Reads an experiment over MLflow's REST API, without the client that Rollyard uses."""

    def __init__(self, server, name):
        self.name, self.url = name, server.url
        self.keys = [f"track.mlflow={server.url}", f"track.experiment={name}"]
        self.http = httpx.Client(base_url=server.url, trust_env=False, timeout=120)

    def get(self, path, **parameters):
        return self.http.get(f"/api/2.0/mlflow/{path}", params=parameters).json()

    def post(self, path, **body):
        return self.http.post(f"/api/2.0/mlflow/{path}", json=body).raise_for_status().json()

    def runs(self):
        """By name, each with its `metrics`, `params` and `tags` as dicts."""
        found = self.get("experiments/get-by-name", experiment_name=self.name).get("experiment")
        listed = self.post("runs/search", experiment_ids=[found["experiment_id"]]) if found else {}
        runs = {}
        for run in listed.get("runs", []):
            own = runs.setdefault(run["info"]["run_name"], run["info"])
            assert own is run["info"], f"Two runs are named {own['run_name']}."
            for kind in ("metrics", "params", "tags"):
                own[kind] = {one["key"]: one["value"] for one in run["data"].get(kind, [])}
        return runs

    def points(self, name):
        """As `stored_points`, so without the final score."""
        run = self.runs().get(name, {"metrics": {}})
        return sorted(
            (key, int(point.get("step", 0)), int(point["timestamp"]), point["value"])
            for key in run["metrics"]
            if not key.startswith("rollout/")
            for point in self.get(
                "metrics/get-history", run_id=run["run_id"], metric_key=key, max_results=25000
            )["metrics"]
        )

    def file(self, name, path):
        parameters = {"run_id": self.runs()[name]["run_id"], "path": path}
        return self.http.get("/get-artifact", params=parameters).raise_for_status().content
