"""Steps on a real Ray cluster of two nodes, with S3 as the store."""

import io
import json
import os
import shutil
import signal
from typing import NamedTuple

import numpy as np
import psutil
import pytest

from rollyard.core.ray_cluster import ON_CLUSTER
from rollyard.infra.stores import open_store
from rollyard.tasks.config.placement import STEPS
from tests.support import pipelines
from tests.support.pipelines import MLSH, ROOT, TOY, finish, stored_run
from tests.support.pools import ray_pool
from tests.support.ray_cluster import free_port
from tests.support.sites import is_alive, until

slow = pytest.mark.slow
ON_RAY = ("agent.kind=toy", "evaluate.pool=ray", "rollout.pool=ray")


class Begun(NamedTuple):
    node: str
    seed: str
    pid: str


class Station:
    """The other end of `ray_node_log.Reporting`."""

    def __init__(self, folder):
        self.folder = folder
        wrapper = {"id": "tests.support.ray_node_log:Reporting", "kwargs": {"station": str(folder)}}
        self.setting = f"env.wrappers={json.dumps([wrapper])}"

    def order(self, *names):
        for name in names:
            (self.folder / name).touch()

    def release(self, name):
        (self.folder / name).unlink()

    def begun(self, purpose):
        return [Begun(*path.name.split("_")[1:]) for path in self.folder.glob(f"{purpose}_*")]

    def await_episode(self, purpose, node):
        found = until(lambda: [b for b in self.begun(purpose) if b.node == node], f"{node}'s work")
        return found[0]


@pytest.fixture
def station(tmp_path):
    yield Station(tmp_path)
    for order in tmp_path.glob("hold-*"):
        order.unlink()


@pytest.fixture(scope="module")
def head(installation, tmp_path_factory):
    with ray_pool(installation, tmp_path_factory.mktemp("ray")) as cluster:
        yield cluster


@pytest.fixture
def ray(head, site):
    head.add("second")
    return head


def pool(name, address):
    return f"pools.{name}.type=ray", f"pools.{name}.variables.address={address}"


def scores(uri):
    evaluations = stored_run(*uri.rsplit("/", 1)).evaluations()
    return {evaluation.step: evaluation.score for evaluation in evaluations.values()}


def episodes(uri):
    folder = open_store(uri)
    manifest = json.loads(folder.read("manifest.json"))
    paths = [file["path"] for _, file in sorted(manifest["files"].items())]
    return [dict(np.load(io.BytesIO(folder.read(path)))) for path in paths]


def rolled_out(uri):
    [name] = (open_store(uri) / "rollouts").names()
    return episodes(f"{uri}/rollouts/{name}")


def assert_same_episodes(summary, unbroken):
    assert scores(summary["uri"]) == scores(unbroken["uri"]) != {}
    assert rolled_out(unbroken["uri"])
    np.testing.assert_equal(rolled_out(summary["uri"]), rolled_out(unbroken["uri"]))


def assert_jobs_end(ray):
    ended = ("SUCCEEDED", "FAILED", "STOPPED")
    until(lambda: all(job["status"] in ended for job in ray.jobs()), "the end of Ray's jobs")


@slow
def test_both_nodes_play_and_losing_one_loses_no_episode(ray, site, station, toy):
    station.order("hold-evaluate", "hold-rollout")
    overrides = pipelines.combine([site.project / "corridor.yaml", *ON_RAY, station.setting])
    flow_run = site.submit("rollyard/pipeline", overrides=overrides, name="rayed")

    lost = {"evaluate": station.await_episode("evaluate", "second")}
    station.await_episode("evaluate", "head")
    ray.kill("second")
    ray.add("third")
    station.release("hold-evaluate")
    lost["rollout"] = station.await_episode("rollout", "third")
    station.await_episode("rollout", "head")
    ray.kill("third")
    station.release("hold-rollout")

    summary = site.result_of(site.ending_of(flow_run))
    site.assert_same(summary, toy)
    assert_same_episodes(summary, toy)
    for purpose, episode in lost.items():
        assert ("head", episode.seed) in [begun[:2] for begun in station.begun(purpose)]
    _, child = site.flow_runs("rayed")  # the job itself was never replaced
    logs = str(site.post("logs/filter", {"logs": {"flow_run_id": {"any_": [child["id"]]}}}))
    assert logs.count("A player on the Ray node 127.0.0.3 was lost") == 2

    assert_jobs_end(ray)
    [job] = [job for job in ray.jobs() if job["submission_id"] == child["infrastructure_pid"]]
    output = (site.folder / "worker-ray.log").read_text()
    assert job["status"] == "SUCCEEDED" and "Finished in state Completed" in output
    shown = [logs, output, child, job, site.post("work_pools/filter")]
    assert "PREFECT__FLOW_RUN_ID" in job["runtime_env"]["env_vars"]
    assert "PREFECT_API_AUTH_STRING" not in job["runtime_env"]["env_vars"]
    for secret in (ray.token, "prefect-password", site.credentials["AWS_SECRET_ACCESS_KEY"]):
        assert secret not in str(shown)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param("astray", "cannot reach the Ray cluster at http://127.0.0.1:", marks=slow),
        pytest.param("locked", "lacks the token of the Ray cluster at http://", marks=slow),
    ],
)
def test_a_cluster_that_cannot_be_used_is_named_and_not_retried(head, site, fault, message):
    site.deploy(*pool(fault, head.url if fault == "locked" else f"http://127.0.0.1:{free_port()}"))
    site.start_worker(fault, RAY_AUTH_TOKEN="not-the-token")
    try:
        site.await_workers(fault)
        arguments = site.corridor(fault, "agent.kind=toy", f"train.pool={fault}")
        for command in [site.start(name, *arguments) for name in ("check", "run")]:
            _, errors = finish(command, 2)
            assert message in " ".join(errors.split())
            assert "Traceback" not in errors and "not-the-token" not in errors
        assert len(site.flow_runs(fault)) == 2
    finally:
        site.stop_worker(fault)


@slow
def test_an_environments_error_names_its_seed_and_is_not_retried(ray, site, station):
    station.order("raise-second")
    _, errors = site.command("run", *site.corridor("fire", *ON_RAY, station.setting), status=1)
    [begun] = [begun for begun in station.begun("evaluate") if begun.node == "second"]
    errors = " ".join(errors.split())
    assert "On the Ray node 127.0.0.3" in errors and "the signal box is on fire" in errors
    assert f"seed {begun.seed}" in errors and "The corridor is" in errors
    assert [other.seed for other in station.begun("evaluate")].count(begun.seed) == 1
    assert len(site.flow_runs("fire")) == 2
    assert_jobs_end(ray)


@slow
def test_with_every_player_lost_the_job_plays_itself(ray, site, station, toy):
    station.order("hold-evaluate")
    joined = {ON_CLUSTER: 1, "RAY_ADDRESS": ray.address, "RAY_AUTH_TOKEN": ray.token}
    arguments = site.corridor("lonely", "agent.kind=toy", station.setting)
    job = site.start("run", *arguments, "--json", **joined)
    for player in [station.await_episode("evaluate", node) for node in ("head", "second")]:
        os.kill(int(player.pid), signal.SIGKILL)
    station.release("hold-evaluate")
    summary, errors = finish(job)
    assert errors.count("A player on the Ray node") == 2
    assert_same_episodes(summary, toy)


@slow
def test_an_episode_that_hangs_is_a_stall(ray, site, station):
    """Its environment is installed, so the folder that reaches the nodes is empty."""
    station.order("hold-evaluate")
    placed = [f"{step}.pool=ray" for step in STEPS]
    arguments = (*TOY, *placed, station.setting, "stall_seconds=25", "jobs.retries=0")
    _, errors = site.command("run", *arguments, "--name", "stuck", status=1)
    assert stored_run(site.store, "stuck").state.bundle is None
    errors = " ".join(errors.split())
    assert "On the Ray node" in errors and "made no progress for 25 s" in errors
    assert_jobs_end(ray)


@slow
def test_a_cancel_ends_the_job_and_its_players(ray, site, station):
    station.order("hold-evaluate")
    parent = site.start("run", *site.corridor("halted", *ON_RAY, station.setting))
    players = [int(station.await_episode("evaluate", node).pid) for node in ("head", "second")]
    site.press_cancel(site.flow_runs("halted")[1])
    finish(parent, 143)
    assert_jobs_end(ray)
    until(lambda: not any(map(is_alive, players)), "the end of the players")
    assert [site.ending_of(run)["type"] for run in site.flow_runs("halted")] == ["CANCELLED"] * 2


@slow
def test_a_job_that_is_stopped_or_dies_is_replaced(ray, site, station, toy):
    station.order("hold-evaluate")
    parent = site.start("run", *site.corridor("frail", *ON_RAY, station.setting), "--json")
    for round_, how in enumerate(["stop", "kill"], start=1):
        until(lambda r=round_: len(station.begun("evaluate")) == 2 * r, "the players")
        if how == "stop":
            ray.http.post(f"jobs/{ray.jobs()[-1]['submission_id']}/stop").raise_for_status()
            continue
        engine = psutil.Process(stored_run(site.store, "frail").state.jobs[0].attempt.pid)
        for process in (engine.parent(), engine):  # Prefect's runner would report the engine's end
            process.send_signal(signal.SIGKILL)
    station.release("hold-evaluate")
    summary, errors = finish(parent)
    site.assert_same(summary, toy)
    causes = [part[:300] for part in " ".join(errors.split()).split("is replaced. ")[1:]]
    lost = ray.jobs()[-3:-1]
    assert [job["status"] for job in lost] == ["STOPPED", "FAILED"]
    for job, cause in zip(lost, causes, strict=True):
        assert job["submission_id"] in cause


@slow
def test_a_job_that_no_node_fits_says_so_and_is_withdrawn(ray, site):
    asked = ("train.pool=ray", "train.resources={gpus: 1, memory: 1Gi}", "jobs.start_seconds=30")
    _, errors = site.command("run", *site.corridor("greedy", "agent.kind=toy", *asked), status=1)
    assert "is pending" in errors and "waiting for resources" in " ".join(errors.split())
    assert site.ending_of(site.flow_runs("greedy")[1])["type"] == "CANCELLED"
    assert ray.jobs().pop()["status"] == "PENDING"
    ray.add("gpu", gpus=1)
    assert_jobs_end(ray)
    assert ray.jobs().pop()["status"] == "STOPPED"
    ray.kill("gpu")


@slow
def test_adaptation_trials_and_code_in_src_reach_the_nodes(ray, site, station, tmp_path_factory):
    folder = tmp_path_factory.mktemp("laid-out")
    (folder / "src").mkdir()
    shutil.copy(ROOT / "tests/support/ray_node_log.py", folder / "src")
    paths = os.pathsep.join(map(str, [folder / "src", ROOT, ROOT / "tests/support/site"]))
    own = station.setting.replace("tests.support.", "")
    arguments = ("run", *MLSH, own, "--name", "meta", "--json")
    alone, _ = site.command(
        *arguments, "--store", site.folder / "unbroken", cwd=folder, PYTHONPATH=paths
    )
    summary, _ = site.command(*arguments, *ON_RAY[1:], cwd=folder, PYTHONPATH=paths)
    assert_same_episodes(summary, alone)
    for purpose in ("evaluate", "rollout"):
        assert {begun.node for begun in station.begun(purpose)} == {"head", "second"}


@slow
def test_the_deployments_that_play_a_snapshot_use_the_cluster(ray, site, station, tmp_path_factory):
    site.command("run", *site.corridor("played", "agent.kind=toy", station.setting))
    out = tmp_path_factory.mktemp("played") / "out"
    alone, _ = site.command("rollout", "played", "--steps", 45, "--out", out, "--json")
    scored, _ = site.command("evaluate", "played", "--json")
    assert not station.begun("rollout")

    results = {}
    for name, given in {"evaluate": {}, "rollout": {"steps": 45}}.items():
        with site.moving(name, "ray"):
            flow_run = site.submit(f"rollyard/{name}", ref="played", **given)
            results[name] = site.result_of(site.ending_of(flow_run))
    assert results["evaluate"]["returns"] == scored["returns"]
    assert results["rollout"]["returns"] == alone["returns"]
    np.testing.assert_equal(episodes(results["rollout"]["rollout"]), episodes(str(out)))
    players = {(begun.node, begun.pid) for begun in station.begun("rollout") if begun.node != "job"}
    assert sorted(node for node, _ in players) == ["head", "head", "second", "second"]


@slow
def test_rllibs_env_runners_get_the_users_code_on_the_cluster(ray, site):
    """Each node has one CPU, so the two runners need both."""
    config = [
        "env={id: 'corridor:Corridor', kwargs: {layout: maps/short.txt}, count: 2}",
        "agent={kind: rllib, normalize_observations: true}",
        "agent.settings={train_batch_size_per_learner: 200, num_epochs: 1}",
        "train={pool: ray, resources: {env_runners: 2}}",
        *("steps=1500", "rollout.videos=0"),
    ]
    summary, _ = site.command("run", *config, "--name", "spread", "--json")
    assert summary["status"] == "completed" and summary["episodes"] > 40
