"""A whole installation: Prefect's server, workers, a bucket, and a user's folder."""

import contextlib
import http.server
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import boto3
import httpx
import psutil
import pytest

from rollyard.core.errors import InputError
from rollyard.flows.server_setup.deploy import deploy
from rollyard.flows.server_setup.desired_state import desired_state
from rollyard.tasks.config.loading import validate_as
from rollyard.tasks.config.site import SiteConfig
from rollyard.tasks.dependencies.provenance import KERNEL_VARIABLES
from rollyard.tasks.records.metrics import read_rows
from tests.support import command_server, pipelines, servers
from tests.support.pipelines import ROOT, curve, stored_run

PREFECT = str(Path(sys.executable).with_name("prefect"))
PASSWORD = "tester:prefect-password"
KERNELS = {name: os.environ[name] for name in KERNEL_VARIABLES if name in os.environ}
"""For jobs that inherit no variables, and have to round as this process does."""


def until(condition, what, seconds=240):
    """The limit only ends a test that has failed already."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"Gave up waiting for {what}.")
        time.sleep(0.25)
    return found


def deploy_here(store, *settings):
    """Deploys from this process, to the server that Prefect's settings name."""
    site = validate_as(SiteConfig, pipelines.combine(["code=false", *settings]))
    return deploy(desired_state(site, pipelines.open_store(store)))


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def ranks_of(pid=None, program="rollyard.tasks.steps.mpi_rank"):
    """With their launcher."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] if program in child.cmdline() else []
    return found


class Gate(http.server.ThreadingHTTPServer):
    """Tells the corridor, wherever it runs, whether to `hold`, `raise` or `go`."""

    order = "go"

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.server.order.encode())

        def log_message(self, *_):
            pass

    def __init__(self, host):
        super().__init__((host, 0), self.Handler)
        self.url = f"http://{host}:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Site:
    def __init__(self, folder, host, database=None):
        self.folder, self.workers, self.commands, self.settings = folder, {}, [], []
        self.project = shutil.copytree(ROOT / "tests/support/project", folder / "project")
        for name in ("minio", "server"):
            (folder / name).mkdir()
        self.minio = servers.minio(folder / "minio", host)
        self.server = servers.prefect(folder / "server", host, PASSWORD, database, ui=True)
        self.gate = Gate(host)
        self.store = "s3://site/runs"
        self.credentials = {
            "AWS_ENDPOINT_URL": self.minio.url,
            "AWS_ACCESS_KEY_ID": self.minio.variables["MINIO_ROOT_USER"],
            "AWS_SECRET_ACCESS_KEY": self.minio.variables["MINIO_ROOT_PASSWORD"],
            "PREFECT_API_AUTH_STRING": PASSWORD,
        }
        self.variables = self.credentials | {
            "PREFECT_API_URL": f"{self.server.url}/api",
            "ROLLYARD_STORE": self.store,
        }
        self.http = httpx.Client(
            base_url=f"{self.server.url}/api", auth=tuple(PASSWORD.split(":")), timeout=60
        )

    @contextlib.contextmanager
    def running(self):
        with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
            stack.callback(self.gate.shutdown)
            for server in (self.minio, self.server):
                stack.callback(server.start().stop)
            stack.callback(lambda: [self.stop_worker(pool) for pool in list(self.workers)])
            variables = pipelines.command_variables(**self.variables)
            stack.enter_context(command_server.serving(variables))
            self.enter(patch)
            boto3.Session().client("s3").create_bucket(Bucket="site")
            patch.undo()
            yield self

    def enter(self, monkeypatch):
        """Let this process read the bucket."""
        for name, value in self.credentials.items():
            if name.startswith("AWS_"):
                monkeypatch.setenv(name, value)

    def deploy(self, *settings):
        return self.command("deploy", *self.settings, *settings, "--json")[0]["changes"]

    def start_worker(self, pool, **variables):
        quick = {"PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_WORKER_HEARTBEAT_SECONDS": "10"}
        toy = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests/support/site"]))}
        with (self.folder / f"worker-{pool}.log").open("ab") as log:
            self.workers[pool] = subprocess.Popen(
                [PREFECT, "worker", "start", "--pool", pool],
                env=os.environ | self.variables | quick | toy | variables,
                cwd=self.folder / "server",
                stdout=log,
                stderr=log,
            )

    def await_workers(self, *pools):
        for pool in pools:
            online = {"workers": {"status": {"any_": ["ONLINE"]}}}
            until(lambda p=pool, o=online: self.post(f"work_pools/{p}/workers/filter", o), pool)

    def stop_worker(self, pool):
        worker = self.workers.pop(pool)
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [psutil.Process(worker.pid), *psutil.Process(worker.pid).children(True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
        worker.wait()

    def start(self, *arguments, **options):
        options = {"cwd": self.project, **self.variables, **options}
        self.commands.append(pipelines.start(*arguments, **options))
        return self.commands[-1]

    def command(self, *arguments, status=0, **options):
        return pipelines.finish(self.start(*arguments, **options), status)

    def corridor(self, name, *overrides):
        """The arguments of `run` or `check`."""
        return ["corridor.yaml", f"env.kwargs.gate={self.gate.url}", *overrides, "--name", name]

    def prefect(self, *arguments, cwd=None):
        done = subprocess.run(
            [PREFECT, "--no-prompt", *arguments],
            env=os.environ | self.variables,
            cwd=cwd or self.folder,
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def post(self, path, body=None):
        response = self.http.post(path, json=body or {}).raise_for_status()
        return response.json() if response.content else None

    def flow_runs(self, prefix):
        only = {"name": {"like_": prefix}}  # an answer holds at most 200
        found = self.post(
            "flow_runs/filter", {"flow_runs": only, "sort": "EXPECTED_START_TIME_ASC"}
        )
        return [
            run for run in found if run["name"] == prefix or run["name"].startswith(f"{prefix}-")
        ]

    def submit(self, deployment, **parameters):
        found = self.http.get(f"deployments/name/{deployment}").raise_for_status().json()
        return self.post(f"deployments/{found['id']}/create_flow_run", {"parameters": parameters})

    @contextlib.contextmanager
    def moving(self, deployment, pool):
        """Inside, one of the deployments for parents is on another pool."""
        found = self.http.get(f"deployments/name/rollyard/{deployment}").raise_for_status().json()

        def move(name):
            there = {"work_pool_name": name, "work_queue_name": "default"}
            self.http.patch(f"deployments/{found['id']}", json=there).raise_for_status()

        move(pool)
        try:
            yield
        finally:
            move("rollyard")

    def ending_of(self, flow_run):
        def final_state():
            state = self.http.get(f"flow_runs/{flow_run['id']}").json()["state"]
            return state["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and state

        return until(final_state, f"the end of {flow_run['name']}")

    def exit_of(self, flow_run):
        """The ending, once the flow run's process on this machine has sent its log and ended."""
        ending = self.ending_of(flow_run)
        pid = self.http.get(f"flow_runs/{flow_run['id']}").json()["infrastructure_pid"]
        until(lambda: not is_alive(int(pid)), f"the process of {flow_run['name']} to end")
        return ending

    def shown(self):
        """The newest flow runs, a line each."""
        found = self.post("flow_runs/filter", {"sort": "EXPECTED_START_TIME_DESC", "limit": 20})
        return "\n".join(
            f"{run['name']}: {run['state_name']}, {(run['state'] or {}).get('message')}"
            for run in found
        )

    def press_cancel(self, flow_run):
        self.post(f"flow_runs/{flow_run['id']}/set_state", {"state": {"type": "CANCELLING"}})

    def await_state(self, name, condition, what, store=None):
        def met():
            with contextlib.suppress(InputError):
                state = stored_run(store or self.store, name).state
                if condition(state):
                    return state
                assert state.status not in ("failed", "completed"), state.error
            ended = [process for process in self.commands if process.poll() not in (None, 0)]
            for process in (process for process in ended if not process.stderr.closed):
                assert process.returncode < 0, process.stderr.read()
            return None

        return until(met, what)

    def start_held(self, name, *overrides):
        """Start a run, and return once it is training slowly with a checkpoint behind it."""
        self.gate.order = "hold"
        parent = self.start("run", *self.corridor(name, *overrides), "--json")
        return parent, self.await_state(name, lambda state: state.checkpoints, "a checkpoint")

    def assert_same(self, summary, unbroken):
        assert summary["status"] == "completed" and summary["exact"], summary
        assert summary["weights_sha256"] == unbroken["weights_sha256"]
        assert summary["mean_return"] == unbroken["mean_return"]
        assert curve(summary["uri"]) == curve(unbroken["uri"])
        rows = read_rows(pipelines.open_store(summary["uri"]))
        evaluated = [row["step"] for row in rows if "evaluation/return" in row]
        assert evaluated == [600, 1200, 1800, 2400, 3000]

    def assert_nothing_runs(self, name):
        for flow_run in self.flow_runs(name):
            if flow_run["deployment_id"]:
                self.ending_of(flow_run)
        for pool, worker in self.workers.items():
            until(lambda w=worker: not psutil.Process(w.pid).children(), f"{pool} to be idle")

    def result_of(self, state):
        """What a deployment's flow returned."""
        key = state["data"]["storage_key"]
        stored = pipelines.open_store(f"{self.store}/_results").read(key)
        return json.loads(stored)
