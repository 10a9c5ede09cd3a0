"""Tracking a run whose parent and steps are on pools."""

import contextlib

import onnx
import pytest

from tests.support import servers
from tests.support.tracking import Experiment, stored_points


@pytest.mark.slow
def test_a_detached_parent_sends_what_its_jobs_commit_and_the_onnx_file(site, tmp_path):
    with contextlib.ExitStack() as stack:
        server = servers.mlflow(tmp_path).start()
        stack.callback(server.stop)
        mlflow = Experiment(server, "pools")
        arguments = site.corridor("tracked", "train.pool=process", *mlflow.keys)
        result, _ = site.command("run", *arguments, "--detach", "--json")
        parent = next(run for run in site.flow_runs("tracked") if run["name"] == "tracked")
        assert site.ending_of(parent)["type"] == "COMPLETED"
        assert mlflow.points("tracked") == stored_points(result["uri"])
        assert onnx.load_from_string(mlflow.file("tracked", "model.onnx")).graph.output
        only = {"logs": {"flow_run_id": {"any_": [parent["id"]]}}}
        assert mlflow.runs()["tracked"]["run_id"] in str(site.post("logs/filter", only))
