"""Actors as jobs: on process pools, and in pods beside a Redis of their own."""

import base64
import contextlib
import json
import os
import signal

import pytest

from tests.pools.conftest import in_process
from tests.support.pipelines import finish, stored_run
from tests.support.sites import is_alive, until

slow = pytest.mark.slow
TWO = "train.actors.count=2"
IN_PODS = ("train.pool=kubernetes", "train.actors={count: 2, pool: kubernetes}")
KINDS = "deployments,replicasets,services,endpointslices,secrets,jobs,pods"


@pytest.fixture(scope="package")
def local(installation):
    return in_process(installation, "local-actors", TWO)


def objects_of(cluster, name):
    selector = f"app.kubernetes.io/instance={name}"
    found = cluster.kubectl("get", KINDS, "--selector", selector, "--output", "json")
    return json.loads(found)["items"]


@contextlib.contextmanager
def leaving_nothing(cluster):
    def names():
        return set(cluster.kubectl("get", KINDS, "--output", "name").split())

    before = names()
    yield
    until(lambda: names() <= before, "Kubernetes to remove everything")


def await_checkpoint(site, name):
    before = stored_run(site.store, name).state.checkpoints[-1]
    return site.await_state(name, lambda now: before not in now.checkpoints, "more checkpoints")


@slow
@pytest.mark.parametrize("volume", [False, True], ids=["s3", "volume"])
def test_pods_learn_cartpole_and_leave_nothing_behind(site, cluster, volume, request):
    name, store = (
        f"pole-{request.node.callspec.id}",
        site.folder / "actors" if volume else site.store,
    )
    if volume:
        store.mkdir()
    with cluster.mounting(store) if volume else contextlib.nullcontext(), leaving_nothing(cluster):
        brief = ("steps=60_000", "evaluate.every=15_000", "rollout={episodes: 20, videos: 0}")
        arguments = ("cartpole", *IN_PODS, *brief, "--name", name, "--store", store, "--json")
        parent = site.start("run", *arguments, umask=0)
        site.await_state(name, lambda state: len(state.attempts) == 4, "three jobs", store)
        objects = objects_of(cluster, name)
        summary, errors = finish(parent)
    assert summary["mean_return"] >= 475 and summary["exact"]
    assert summary["batches"]["sent"] == summary["batches"]["committed"] == 2 * 231
    assert "Sent batch" not in errors and "is replaced" not in errors
    kinds = [one["kind"] for one in objects]
    counts = {"Job": 3, "Pod": 4, "Deployment": 1, "Service": 1, "Secret": 1}
    assert {kind: kinds.count(kind) for kind in counts} == counts
    secret = objects.pop(kinds.index("Secret"))["data"]["ROLLYARD_REDIS_PASSWORD"]
    assert base64.b64decode(secret).decode() not in json.dumps(objects) + errors
    assert stored_run(store, name).state.status == "completed"


@slow
def test_pods_end_as_processes_do_through_the_loss_of_each(site, cluster, local):
    with leaving_nothing(cluster):
        parent, state = site.start_held("pods", *IN_PODS)
        [redis] = [o for o in objects_of(cluster, "pods") if o["kind"] == "Deployment"]
        for lose in (
            lambda: cluster.delete_pod(state.jobs[1].attempt.host),
            lambda: cluster.kubectl(
                "delete", "pods", "-l", f"rollyard-redis={redis['metadata']['name']}"
            ),
            lambda: cluster.delete_pod(state.jobs[0].attempt.host),
        ):
            lose()
            await_checkpoint(site, "pods")
        site.gate.order = "go"
        summary, _ = finish(parent)
    assert summary["exact"] and summary["weights_sha256"] == local["weights_sha256"]
    assert stored_run(site.store, "pods").state.jobs[2].id == state.jobs[2].id


@slow
@pytest.mark.parametrize("ending", ["cancel", "failure", "half-made", "launcher-killed"])
def test_every_ending_leaves_nothing_behind(site, cluster, ending):
    with leaving_nothing(cluster):
        if ending == "half-made":  # Redis and the trainer start, and no actor can
            more = ("train.actors.resources.gpus=64", "jobs.start_seconds=60")
            _, errors = site.command("run", *site.corridor(ending, *IN_PODS, *more), status=1)
            assert "The actor 0 job on kubernetes did not start" in errors
            return
        parent, _ = site.start_held(ending, *IN_PODS, "stall_seconds=30")
        assert objects_of(cluster, ending)
        if ending == "cancel":
            site.command("cancel", ending)
            finish(parent, 128 + signal.SIGTERM)
        elif ending == "failure":
            site.gate.order = "raise"
            assert "the floor gave way" in finish(parent, 1)[1]
        else:
            parent.kill()
            site.gate.order = "go"
    assert stored_run(site.store, ending).state.checkpoints


def test_pods_are_refused_a_redis_that_they_might_not_reach(site, cluster):
    arguments = site.corridor("far", TWO, "train.actors.pool=kubernetes")
    assert "train.actors.redis is required" in site.command("run", *arguments, status=2)[1]


@slow
def test_a_redis_that_kubernetes_refuses_is_named(site, cluster):
    cluster.kubectl("create", "quota", "tight", "--hard", "count/deployments.apps=1")
    try:
        with leaving_nothing(cluster):
            arguments = site.corridor("quota", *IN_PODS, "jobs.start_seconds=30")
            assert "exceeded quota" in site.command("run", *arguments, status=1)[1]
    finally:
        cluster.kubectl("delete", "quota", "tight")


@slow
def test_actors_on_a_pool_outlast_their_trainer_and_are_replaced(site, local):
    placed = (TWO, "train.actors={pool: process, logs: true}", "jobs.silence_seconds=15")
    parent, state = site.start_held("pooled", *placed)
    killed, stopped = (job.attempt.pid for job in state.jobs)
    os.kill(killed, signal.SIGKILL)
    await_checkpoint(site, "pooled")
    os.kill(stopped, signal.SIGSTOP)
    site.await_state("pooled", lambda now: now.jobs[1].id != state.jobs[1].id, "a replacement")
    state = await_checkpoint(site, "pooled")
    if is_alive(stopped):
        os.kill(stopped, signal.SIGCONT)
    parent.kill()
    site.gate.order = "go"
    summary, errors = site.command("run", *site.corridor("pooled", *placed), "--json")
    assert summary["exact"] and summary["weights_sha256"] == local["weights_sha256"]
    assert "[actor 1] Sent batch" in errors
    after = stored_run(site.store, "pooled").state
    assert [job.id for job in after.jobs] == [job.id for job in state.jobs]
    site.assert_nothing_runs("pooled")
