"""Steps on ranks, under a real mpiexec."""

import os
import signal
import subprocess

import boto3
import numpy as np
import pytest

import rollyard
from rollyard.core.libraries import usable_cores
from rollyard.core.seeds import Purpose
from rollyard.infra.mpi.launcher import launch_command, rank_variables
from rollyard.infra.stores import open_store
from rollyard.tasks.distributed.mpi.launcher import lost_rank
from rollyard.tasks.evaluation.scoring import score_weights
from rollyard.tasks.evaluation.standalone import open_evaluator
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.manifests import WEIGHTS
from rollyard.tasks.runs.verification import verify
from tests.support import servers
from tests.support.hosts import notes
from tests.support.mpi_hosts import open_mpi, two_hosts
from tests.support.pipelines import ENVS, MLSH, PPO, TOY, curve, start, stored_run
from tests.support.sites import is_alive, ranks_of, until

pytestmark = pytest.mark.integration

TWO = [f"env.id={ENVS}:RankedWalk", "train.resources.ranks=2"]
NOTING = [*TWO, "env.id=tests.support.hosts:Noting", "steps=400"]
AWAY = ("prefill", "evaluate", "rollout")


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    return rollyard.run(*TOY, *TWO, store=tmp_path_factory.mktemp("two"))


def assert_same(summary, unbroken):
    assert summary.exact and summary.weights_sha256 == unbroken.weights_sha256
    assert summary.mean_return == unbroken.mean_return
    assert curve(summary.uri) == curve(unbroken.uri)


def scores(summary):
    run = stored_run(summary.uri.rpartition("/")[0], summary.run)
    return [evaluation.score for evaluation in run.evaluations().values()]


def test_shared_episodes_are_those_of_one_process(run, unbroken, store):
    summary = run(*(f"{step}.resources.ranks=3" for step in AWAY), "train.resources.ranks=1")
    assert_same(summary, unbroken)
    assert (summary.baseline_return, scores(summary)) == (
        unbroken.baseline_return,
        scores(unbroken),
    )
    pairs = [
        sorted(type(store)(result.uri).glob("rollouts/*/*/episode-*"))
        for result in (summary, unbroken)
    ]
    assert len(pairs[0]) == 4
    for ours, theirs in zip(*pairs, strict=True):
        np.testing.assert_equal(dict(np.load(ours)), dict(np.load(theirs)))
    assert not ranks_of()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1@raise@330", r"(?s)Rank 1 on .*seed \d+.*the axle broke"),
        ("0@raise@330", r"(?s)Rank 0 on .*the axle broke"),
        ("1@kill@330", r"(Rank 1 \(process \d+|One of ranks 0, 1) on .* was lost"),
        ("1@hang@330", r"Rank 1 on .*no progress"),
    ],
)
def test_a_ranks_fault_ends_them_all_and_the_rerun_is_exact(
    run, monkeypatch, capfd, on_two, fault, message
):
    patience = ["stall_seconds=10"] if "hang" in fault else []
    with monkeypatch.context() as patch, pytest.raises(rollyard.RollyardError, match=message):
        patch.setenv("RANK_FAULT", fault)
        patch.delenv("PYTHONUNBUFFERED", raising=False)
        run(*TWO, *patience)
    assert "a crack shows" in capfd.readouterr().out or "kill" in fault
    until(lambda: not ranks_of(), "the ranks' end")
    assert_same(run(*TWO), on_two)


@pytest.mark.parametrize(
    ("printed", "named"),
    [
        ("= PID 11 RUNNING AT a\n= EXIT CODE: 9", "Rank 1 (process 11 on a)"),
        ("= PID 10 RUNNING AT a\n= EXIT CODE: 9", "One of ranks 0, 1 on a"),
        ("= PID 10 RUNNING AT a\n= EXIT CODE: 11", "Rank 0 (process 10 on a)"),
        ("task 0\n= PID 12 RUNNING AT b\n= EXIT CODE: 9", "One of ranks 2, 3 on b or c"),
        (
            "srun: error: b: task 2: Killed\nsrun: error: a: task 0: Killed",
            "Rank 2 (process 12 on b)",
        ),
        ("mpiexec noticed that process rank 1 with PID 0 on node a", "Rank 1 (process 11 on a)"),
        ("Playing task 1", "One of 4 ranks"),
    ],
)
def test_no_rank_is_blamed_that_the_launcher_may_have_killed_itself(printed, named):
    processes = {0: (10, "a"), 1: (11, "a"), 2: (12, "b"), 3: (12, "c")}
    assert lost_rank(processes, printed, 4) == named


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_the_ranks_end_with_their_parent(store, tmp_path, run, name):
    meter, endless = tmp_path / "meter", ["steps=1e9", "evaluate.every=1e9", "--name", "long"]
    arguments = ("run", *TOY, *TWO, *endless, "--store", store)
    with start(*arguments, METER_FILE=meter) as parent:
        until(lambda: meter.exists() and meter.stat().st_size > 1000, "training")
        ranks = ranks_of(parent.pid)
        regions = {region.path for rank in ranks for region in rank.memory_maps()}
        parent.send_signal(signal.Signals[name])
        parent.communicate(timeout=200)
    assert len(ranks) == 1 + 2  # with mpiexec
    until(lambda: not any(is_alive(rank.pid) for rank in ranks), "the ranks' end")
    shared = [path for path in regions if path.startswith("/dev/shm/mpich")]
    assert shared and not any(map(os.path.exists, shared))
    if name == "SIGTERM":
        assert parent.returncode == 143
        saved = stored_run(store, "long").newest_checkpoint().step
        steps = f"steps={saved + 500}"
        resumed = run(*TWO, steps, "evaluate.every=1e9", name="long")
        whole = run(*TWO, steps, "evaluate.every=1e9", store=tmp_path / "whole")
        assert saved > 800 and resumed.exact and resumed.weights_sha256 == whole.weights_sha256


def test_a_snapshot_plays_whatever_ranks_it_trained_on(run, store):
    summary = run(*TWO, "steps=500", "evaluate.env.count=1")
    with open_evaluator(summary.run, open_store(store), ["env.count=3"], None, False) as playback:
        assert playback.evaluate(None).mean_return == summary.mean_return


def test_another_number_of_ranks_resumes_whole_and_says_so(run, store):
    run(*TWO, "steps=500")
    summary = run(*TWO, "train.resources.ranks=4")
    assert summary.steps >= 1300 and not summary.exact
    assert stored_run(store, summary.run).state.inexact == ["it resumed with a change in: ranks"]


@pytest.mark.parametrize(
    "agent",
    [
        [*PPO, "agent.final_learning_rate="],
        pytest.param([*PPO, "agent={final_learning_rate: , memory: gru}"], marks=pytest.mark.slow),
        pytest.param(MLSH, marks=pytest.mark.slow),
    ],
    ids=["ppo", "recurrent", "mlsh"],
)
def test_an_agent_on_two_ranks_resumes_exactly(store, tmp_path, agent):
    config = [*agent, "train.resources.ranks=2", "steps=500"]
    whole = rollyard.run(*config, store=tmp_path / "whole")
    rollyard.run(*config, "steps=311", store=store)
    parts = rollyard.run(*config, store=store)
    assert parts.exact and parts.weights_sha256 == whole.weights_sha256
    assert curve(parts.uri) == curve(whole.uri)


@pytest.mark.slow
def test_twelve_ranks_share_three_groups(store, capfd):
    """Each checkpoint is refused unless all ranks have the same weights."""
    config = [*MLSH, "env.count=12", "agent.num_groups=3", "steps=900", "evaluate.every=900"]
    ranks = (f"{step}.resources.ranks=12" for step in ("train", "evaluate"))
    summary = rollyard.run(*config, *ranks, store=store)
    assert summary.status == "completed" and not ranks_of()
    assert [row["train/joint_groups"] for row in curve(summary.uri)] == [0, 3, 0, 3]
    assert verify(stored_run(store, summary.run)).problems == []
    with open_evaluator(summary.run, open_store(store), [], None, False) as alone:
        weights = array_trees.unpack_arrays(alone.snapshot.read(WEIGHTS))
        assert [score_weights(alone.context, weights, 0, Purpose.EVALUATE, 3).score] == scores(
            summary
        )
    assert "BAD TERMINATION" not in capfd.readouterr().out


def test_ranks_whose_weights_differ_commit_nothing(run, store, monkeypatch):
    monkeypatch.setenv("TOY_IS_SELFISH", "1")
    with pytest.raises(rollyard.RollyardError, match="weights differ at step 400"):
        run(*TWO, name="split")
    assert stored_run(store, "split").state.checkpoints == []


@pytest.fixture
def hosts(tmp_path, monkeypatch, request):
    with two_hosts(tmp_path / "hosts", request.param) as hosts:
        for name, value in hosts.variables.items():
            monkeypatch.setenv(name, value)
        yield hosts


@pytest.mark.parametrize("hosts", ["mpich", "openmpi"], indirect=True)
def test_two_hosts_give_the_result_of_one(run, hosts, monkeypatch, on_two):
    store = hosts.private / "store"
    with monkeypatch.context() as patch, pytest.raises(rollyard.RollyardError) as caught:
        patch.setenv("RANK_FAULT", "1@kill@330")
        run(*TWO, store=store)
    caught.match(r"Rank 1 \(process \d+ on far\) was lost")
    assert_same(run(*TWO, store=store), on_two)


@pytest.mark.parametrize("hosts", ["openmpi"], indirect=True)
def test_ranks_on_other_hosts_get_the_jobs_keys_and_settings(run, hosts, tmp_path, monkeypatch):
    server = servers.minio(tmp_path, hosts.address).start()
    keys = {
        "AWS_ENDPOINT_URL": server.url,
        "AWS_ACCESS_KEY_ID": server.variables["MINIO_ROOT_USER"],
        "AWS_SECRET_ACCESS_KEY": server.variables["MINIO_ROOT_PASSWORD"],
    }
    keys |= {"NOTES": str(tmp_path), "TZ": "JST", "LONG": "é\n" * 9000}
    for name, value in {**keys, "PREFECT_KEY": "ours"}.items():
        monkeypatch.setenv(name, value)
    try:
        boto3.Session().client("s3").create_bucket(Bucket="ranks")
        assert run(*NOTING, store="s3://ranks").status == "completed"
    finally:
        server.stop()
    near, far = notes(tmp_path)
    assert (near["host"], far["host"]) == ("near", "far")
    for rank in (near, far):
        variables = rank["variables"]
        assert keys.items() <= variables.items() and "PREFECT_KEY" not in variables
        assert variables["TF_NUM_INTRAOP_THREADS"] == "1"
        assert rank["blas_threads"] == 1 and rank["cores"] == usable_cores()
    assert keys["AWS_SECRET_ACCESS_KEY"] not in " ".join(launch_command(2))


def test_open_mpi_binds_no_rank_to_a_core_and_starts_more_ranks_than_cores(monkeypatch):
    for name, value in open_mpi().items():
        monkeypatch.setenv(name, value)
    for ranks in (1, os.cpu_count() + 1):
        command = [*launch_command(ranks), "grep", "Cpus_allowed:", "/proc/self/status"]
        lines = subprocess.check_output(command, env=rank_variables(), text=True).splitlines()
        assert lines == [subprocess.check_output(command[-3:], text=True).strip()] * ranks


@pytest.mark.parametrize("hosts", ["mpich"], indirect=True)
def test_a_host_with_another_input_file_refuses(run, hosts):
    table = hosts.private / "table.txt"
    table.write_text("1")
    hosts.run_on("far", f"echo 2 >{table}")
    with pytest.raises(rollyard.InputError, match=f"Rank 1 on far.*where the job runs: {table}"):
        run(*TWO, "env.id=tests.support.hosts:Priced", f"env.kwargs.path={table}")


@pytest.mark.parametrize(
    ("overrides", "variables", "message"),
    [
        (["train.resources.ranks=3"], {}, r"3 ranks cannot share env.count \(4\)"),
        ([*PPO, "agent.batch_size=31", *TWO], {}, r"2 ranks cannot share agent.batch_size \(31\)"),
        (["agent.kind=dreamer", *TWO], {}, "train.resources.ranks: dreamer trains in one process"),
        ([*MLSH, "agent.num_groups=3"], {}, r"3 groups cannot share env.count \(4\)"),
        (TWO, {"ROLLYARD_MPI_LAUNCHER": "lost --now"}, "ranks: Ranks are started by lost, which"),
        (TWO, {"ROLLYARD_MPI_HOSTFILE": "lost.txt"}, r"ranks: The host file .*lost.txt"),
    ],
)
def test_what_cannot_work_is_refused_before_launch(
    run, store, monkeypatch, overrides, variables, message
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(rollyard.InputError, match=message):
        run(*overrides)
    assert not list(store.glob("*/log"))


def test_a_launcher_that_fails_is_quoted(run, monkeypatch):
    monkeypatch.setenv("ROLLYARD_MPI_LAUNCHER", "sh -c 'echo no such partition >&2; exit 9'")
    with pytest.raises(rollyard.RollyardError, match=r"(?s)did not start.*status 9.*no such part"):
        run(*TWO)


@pytest.mark.slow
def test_each_rank_has_a_batched_simulator_and_resumes_it_exactly(run, tmp_path):
    keys = ["env.id=tests.support.batched:Ladders", "train.resources.ranks=2"]
    whole = run(*keys, "steps=600", store=tmp_path / "whole")
    run(*keys, "steps=400")
    parts = run(*keys, "steps=600")
    assert parts.exact and parts.weights_sha256 == whole.weights_sha256
