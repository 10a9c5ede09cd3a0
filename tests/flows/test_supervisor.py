"""A parent with a real server and simulated jobs: what it asks for, and what it notices."""

import asyncio
import contextlib
import http.server
import inspect
import itertools
import logging
import signal
import threading
import time
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock
from uuid import UUID

import httpx
import pytest
from prefect import settings
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.workers.base import BaseWorker

from rollyard.core.errors import Cancelled, Interrupted, SupersededError
from rollyard.core.periodic import repeating
from rollyard.flows import server
from rollyard.flows.errors_and_cancellation import watching_cancel_button
from rollyard.flows.work_pools import supervisor
from rollyard.flows.work_pools.pool_client import PoolClient
from rollyard.flows.work_pools.supervisor import Supervisor, supervising
from rollyard.infra.flow_run_states import FlowRunWatcher
from rollyard.infra.stores import open_store
from rollyard.tasks.jobs.job import open_job
from rollyard.tasks.planning.claim import claim
from rollyard.tasks.planning.run_plan import plan
from rollyard.tasks.records import heartbeats
from rollyard.tasks.records.commits import now
from rollyard.tasks.runs.lease import Attempt, new_id
from rollyard.tasks.runs.run import open_run_handle
from rollyard.tasks.runs.state import JobSpec
from tests.support.pipelines import PPO, config_of
from tests.support.sites import deploy_here, until

NO_ANSWER = httpx.ConnectError("refused")


@pytest.fixture
def new_run(http, store):
    """Makes a run whose actors are due."""

    def make(actors, *overrides):
        config = config_of(*PPO, "train.actors={count: 2, pool: process}", *overrides)
        run = open_run_handle(claim(plan(config, open_store(store), new_id(), False, False)))
        jobs = [JobSpec(id=new_id(), pool="process", steps=[], actor=i) for i in range(actors)]
        run.update(lambda state: state.but(jobs=jobs, trainer=state.attempt.id))
        return run

    deploy_here(store, "deployments=[]", "pools.process={}")
    return make


@contextlib.contextmanager
def parent_of(run, http):
    """A supervisor inside a new flow run, with the requests that it makes."""
    flow = http.post("flows/", json={"name": "parent"}).json()
    flow_run = FlowRun(**http.post("flow_runs/", json={"flow_id": flow["id"]}).json())
    with server.impatient_client() as client, FlowRunContext.model_construct(flow_run=flow_run):
        client._client.timeout, requests = 300, []
        client._client.event_hooks = {"request": [requests.append]}
        ours = Supervisor(run, run.state.attempt.id, PoolClient(client))

        def poll():
            requests.clear()
            ours.poll_server()
            run.refresh()
            return sum("csrf" not in request.url.path for request in requests)

        yield SimpleNamespace(poll=poll, supervisor=ours, requests=requests, id=flow_run.id)


def start_jobs(run):
    def claimed(state):
        for job in state.jobs:
            state = state.claim_job(job.id, Attempt.new())
        return state

    run.update(claimed)


def set_state(http, flow_run, kind):
    body = {"state": {"type": kind}, "force": True}
    http.post(f"flow_runs/{flow_run}/set_state", json=body).raise_for_status()


def test_256_jobs_take_a_few_requests_a_poll_and_a_lost_one_none(
    new_run, http, caplog, monkeypatch
):
    run = new_run(256)
    with parent_of(run, http) as parent:
        assert max(parent.poll() for _ in range(8)) == 6
        assert len({job.flow_run for job in run.state.jobs} - {None}) == 256
        start_jobs(run)
        jobs = run.state.jobs
        line = {"name": "rollyard", "level": logging.WARNING, "timestamp": now().isoformat()}
        lines = [line | {"flow_run_id": job.flow_run, "message": "Hello."} for job in jobs]
        http.post("logs/", json=lines).raise_for_status()
        set_state(http, jobs[255].flow_run, "CRASHED")
        set_state(http, jobs[0].flow_run, "RUNNING")
        assert [parent.poll() for _ in range(4)] == [2] * 4
        relayed = [message for message in caplog.messages if message.endswith("Hello.")]
        assert sorted(relayed) == sorted(f"[actor {index}] Hello." for index in range(256))

        parent.requests.clear()
        clock, lost_at = SimpleNamespace(seconds=time.monotonic()), {}
        monkeypatch.setattr(heartbeats, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
        for seconds in range(0, 96, 3):
            clock.seconds += 3
            for job in jobs if seconds == 0 else jobs[1:255]:
                heartbeats.write_heartbeat(run.folder, job.attempt.id, [])
            parent.supervisor.poll_heartbeats()
            lost_at = {job.actor: seconds for job in run.refresh().jobs if job.failures} | lost_at
        assert lost_at == {255: 6, 0: 87} and not parent.requests
        for state in ("CANCELLING", "CANCELLED"):  # no process is there to confirm it
            parent.poll()
            assert http.get(f"flow_runs/{jobs[0].flow_run}").json()["state_type"] == state
            monkeypatch.setattr(supervisor, "STOP_SECONDS", 0)
        assert all(job.flow_run for job in run.state.jobs)

    async def watch():
        watcher, requests, ids = FlowRunWatcher(), [], [UUID(job.flow_run) for job in jobs]
        async with get_client() as client:
            client._client.event_hooks = {"request": [AsyncMock(side_effect=requests.append)]}
            for seconds in (600, 0):
                found = await watcher.read(client, ids[0], seconds)
                found = [await watcher.read(client, id_, 600) for id_ in ids]
        return [run.id for run in found] == ids, sum("filter" in r.url.path for r in requests)

    assert asyncio.run(watch()) == (True, 3)  # as a worker reads them


def worker_cannot_set_state(http, flow_run):
    """What a worker logs when the server answers it with a 500."""
    message = f"Failed to update state of flow run '{flow_run}'"
    assert "Failed to update state of flow run '" in inspect.getsource(BaseWorker)
    line = {"name": "prefect.flow_runs.worker", "level": logging.ERROR, "message": message}
    line |= {"flow_run_id": flow_run, "timestamp": now().isoformat()}
    http.post("logs/", json=[line]).raise_for_status()


def test_a_job_that_its_worker_has_given_up_is_replaced_unless_it_is_taken_again(
    new_run, http, monkeypatch
):
    monkeypatch.setattr(supervisor, "STOP_SECONDS", 0)
    run = new_run(2)
    with parent_of(run, http) as parent:
        parent.poll()
        dropped, retried = (job.flow_run for job in run.state.jobs)
        set_state(http, dropped, "PENDING")
        worker_cannot_set_state(http, dropped)
        worker_cannot_set_state(http, retried)
        parent.poll()
        set_state(http, retried, "PENDING")
        parent.poll()
        parent.poll()
    assert [job.failures for job in run.state.jobs] == [1, 0] and run.state.is_live
    assert run.state.jobs[0].flow_run not in (None, dropped)
    assert http.get(f"flow_runs/{dropped}").json()["state_type"] == "CANCELLED"


@pytest.mark.parametrize("has_outage", [True, False])
def test_a_job_that_stays_pending_fails_the_run_unless_an_outage_may_have_hidden_its_crash(
    new_run, http, monkeypatch, has_outage
):
    run = new_run(1)
    with parent_of(run, http) as parent:
        parent.poll()
        set_state(http, run.state.jobs[0].flow_run, "PENDING")
        parent.poll()
        with monkeypatch.context() as outage:
            if has_outage:
                outage.setattr(httpx.HTTPTransport, "handle_request", Mock(side_effect=NO_ANSWER))
            parent.poll()
        parent.poll()
        assert run.state.is_live and not run.state.jobs[0].failures
        later = SimpleNamespace(monotonic=lambda: time.monotonic() + 901)
        monkeypatch.setattr(supervisor, "time", later)
        parent.poll()
    assert (run.state.is_live, run.state.jobs[0].failures) == (has_outage, int(has_outage))


def test_the_members_of_a_group_share_one_parents_rate_of_polls(new_run, http):
    run = new_run(1)
    with parent_of(run, http) as parent, server.sharing(is_temporary=False, runs_at_once=4):
        assert parent.poll() and run.state.jobs[0].flow_run
        assert [parent.poll() for _ in range(8)] == [0, 0, 0, 2] * 2


def test_the_parent_sees_a_cancel_of_an_actor(new_run, http):
    run = new_run(2)
    with parent_of(run, http) as parent:
        parent.poll()
        start_jobs(run)
        set_state(http, run.state.jobs[1].flow_run, "CANCELLING")
        parent.poll()
    assert run.state.status == "cancelled"


@pytest.mark.parametrize(
    ("is_taken_over", "pressed_on", "status"),
    [(True, "parent", "running"), (True, "job", "cancelled"), (False, "parent", "cancelled")],
)
def test_a_cancel_of_a_stale_parent_spares_the_run(
    new_run, http, monkeypatch, is_taken_over, pressed_on, status
):
    run = new_run(2, "jobs.retries=0")
    with parent_of(run, http) as first:
        first.poll()
    started, waiting = run.state.jobs
    attempt = run.claim_job(started.id)
    if is_taken_over:
        run.update(lambda state: state.claim(Attempt.new(), None))
        with pytest.raises(SupersededError):
            first.supervisor.poll_heartbeats()

    set_state(http, started.flow_run, "CANCELLING")
    if pressed_on == "parent":  # the server's services pass it on like this
        set_state(http, first.id, "CANCELLED")
        set_state(http, waiting.flow_run, "CANCELLED")
    monkeypatch.setenv("PREFECT__FLOW_RUN_ID", started.flow_run)
    with (
        pytest.raises(Interrupted) as ending,
        open_job(run, attempt) as job,
        watching_cancel_button(job),
    ):
        raise Interrupted(signal.SIGTERM)  # from the job's worker
    assert (ending.type is Cancelled) == (status == "cancelled")

    with parent_of(run.reopened(0), http) as second:
        second.supervisor.poll_heartbeats()
        second.poll()
        second.poll()
    assert run.refresh().status == status
    if status == "running":
        assert not {None, started.flow_run, waiting.flow_run} & {j.flow_run for j in run.state.jobs}


class RateLimit(http.server.ThreadingHTTPServer):
    """Stands in for Prefect Cloud's limit: 400 requests a minute pass on to the server."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = httpx.Response(429, headers={"Retry-After": "30"})
            if self.server.admits():
                headers = {"Content-Type": "application/json"}
                path = self.path.lstrip("/")
                answer = self.server.to.request(self.command, path, content=body, headers=headers)
            self.send_response(answer.status_code)
            self.send_header("Retry-After", answer.headers.get("Retry-After", "0"))
            self.end_headers()
            self.wfile.write(answer.content)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    def __init__(self, to):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.to, self.times, self.refused = to, [], 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def admits(self):
        if sum(time.monotonic() - then < 60 for then in self.times) >= 400:
            self.refused += 1
            return False
        self.times.append(time.monotonic())
        return True


@pytest.mark.slow
def test_a_lost_job_of_256_is_noticed_in_time_behind_a_rate_limit(new_run, http):
    run, limit = new_run(256, "jobs.silence_seconds=20"), RateLimit(http)
    behind = {settings.PREFECT_API_URL: f"http://127.0.0.1:{limit.server_port}"}
    with settings.temporary_settings(behind), supervising(run, run.state.attempt.id):
        until(lambda: all(job.flow_run for job in run.refresh().jobs), "the submissions")
        start_jobs(run)
        alive = [job.attempt.id for job in run.state.jobs]

        def beat():
            for attempt in list(alive):
                heartbeats.write_heartbeat(run.folder, attempt, [])

        with repeating(beat, heartbeats.HEARTBEAT_SECONDS):
            time.sleep(40)
            assert not limit.refused
            limit.times += itertools.repeat(time.monotonic(), 400)  # others use the limit up
            alive.pop()
            lost = time.monotonic()
            until(lambda: run.refresh().jobs[-1].failures, "the replacement")
            print(f"{len(limit.times) - 400} requests; lost for {time.monotonic() - lost:.1f} s")
            assert limit.refused and time.monotonic() - lost < 20
            assert sum(job.failures for job in run.state.jobs) == 1
    limit.shutdown()
