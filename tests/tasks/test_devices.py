"""GPUs and threads. No test has a GPU: the driver is a stand-in, and the frameworks are real."""

import os
import tempfile
from importlib import metadata
from types import SimpleNamespace

import pytest

import rollyard
from rollyard.core import gpus
from rollyard.core.gpus import take_free_gpus
from rollyard.core.keras_import import xla_cache
from rollyard.core.libraries import THREAD_VARIABLES, set_threads
from rollyard.infra.mpi.launcher import take_ranks_gpu
from rollyard.tasks.dependencies import devices
from rollyard.tasks.jobs.job import open_job
from rollyard.tasks.runs.run import open_run_handle
from tests.support.gpus import pretend_gpus
from tests.support.hosts import notes
from tests.support.jobs import claimed
from tests.support.pipelines import PPO, TOY, command, stored_run

NOTING = "env.id=tests.support.hosts:Noting"


@pytest.mark.parametrize(
    ("count", "hidden", "cause"),
    [
        (0, None, r"driver shows none on .* \(nvidia-smi: No devices were found\)"),
        (1, "", "CUDA_VISIBLE_DEVICES= hides them all"),
        (1, "-1", "CUDA_VISIBLE_DEVICES=-1 hides them all"),
        (1, None, r"tensorflow sees none, although the driver does.*pip install '.\[gpu\]'"),
    ],
)
def test_training_without_the_gpu_that_it_asks_for_is_refused_with_the_cause(
    store, tmp_path, monkeypatch, count, hidden, cause
):
    pretend_gpus(monkeypatch, tmp_path, count)
    if hidden is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    with pytest.raises(rollyard.InputError, match=f"train.resources.gpus asks for a GPU.*{cause}"):
        rollyard.run(*PPO, "train.resources.gpus=1", store=store)
    assert not list(store.glob("*/log"))


def test_two_cudnns_in_one_environment_are_named(tmp_path, monkeypatch):
    pretend_gpus(monkeypatch, tmp_path, 1)
    both = [SimpleNamespace(name=f"nvidia_cudnn_cu{number}") for number in (12, 13)]
    monkeypatch.setattr(metadata, "distributions", lambda: both)
    with pytest.raises(rollyard.InputError, match="cu12 and nvidia-cudnn-cu13 overwrite each"):
        gpus.require_gpu("train.resources.gpus", "tensorflow")


def test_other_steps_need_only_the_driver_and_local_ignores_a_pools_gpu(
    run, tmp_path, monkeypatch, unbroken
):
    pretend_gpus(monkeypatch, tmp_path, 1)
    keys = ["evaluate.resources.gpus=1", "train={pool: gpu, resources: {gpus: 1}}"]
    with monkeypatch.context() as patch, pytest.raises(rollyard.InputError, match=r"^evaluate"):
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        run(*keys, local=True)
    assert run(*keys, local=True).weights_sha256 == unbroken.weights_sha256


def test_a_job_without_its_gpu_refuses(store, tmp_path, monkeypatch):
    pretend_gpus(monkeypatch, tmp_path, 0)
    run = open_run_handle(claimed(store, "train={pool: gpu, resources: {gpus: 1}}"))
    with (
        pytest.raises(rollyard.InputError, match=r"train\.resources\.gpus asks for a GPU"),
        open_job(run, run.claim_job(run.state.jobs[0].id)) as job,
    ):
        devices.prepare_job(job)


@pytest.mark.parametrize(
    ("variables", "own"),
    [
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "1", "SLURM_LOCALID": "0"}, "1"),
        ({"MPI_LOCALRANKID": "4"}, "1"),
        ({"SLURM_LOCALID": "1", "ROLLYARD_MPI_GPUS": "0,2"}, "2"),
        ({"SLURM_LOCALID": "1", "ROLLYARD_MPI_GPUS": "0,2", "CUDA_VISIBLE_DEVICES": "1"}, "1"),
        ({"MPI_LOCALRANKID": "1", "ROLLYARD_MPI_GPUS": ""}, ""),
    ],
)
def test_a_rank_takes_one_of_the_gpus_that_it_may_use(tmp_path, monkeypatch, variables, own):
    pretend_gpus(monkeypatch, tmp_path, 3)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    take_ranks_gpu()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == own


def test_jobs_on_one_machine_take_gpus_that_are_free(monkeypatch):
    names, taken = [f"test-{os.getpid()}-{index}" for index in range(5)], []
    for _ in range(3):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(names))
        take_free_gpus(2)
        taken.append(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    assert taken[:2] == [names[:2], names[2:4]] and len(taken[2]) == 2


@pytest.mark.integration
def test_real_ranks_each_get_a_gpu_and_refuse_one_that_is_missing(run, tmp_path, monkeypatch):
    pretend_gpus(monkeypatch, tmp_path, 2)
    monkeypatch.setenv("NOTES", str(tmp_path))
    keys = [NOTING, "steps=400", "train.resources={ranks: 2, gpus: 2}"]
    with monkeypatch.context() as patch, pytest.raises(rollyard.InputError) as caught:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        run(*keys)
    caught.match("Rank . on .*train.resources.gpus asks for a GPU")
    run(*keys)
    assert [rank["variables"]["CUDA_VISIBLE_DEVICES"] for rank in notes(tmp_path)] == [
        "0",
        "1",
    ]


@pytest.mark.integration
def test_members_each_get_a_gpu_and_their_threads(store, tmp_path, monkeypatch):
    pretend_gpus(monkeypatch, tmp_path, 2)
    monkeypatch.setenv("NOTES", str(tmp_path))
    keys = [NOTING, "steps=200", "sweep={seeds: [0, 1], concurrency: 2}", "train.resources.cpus=3"]
    monkeypatch.delenv("TF_XLA_FLAGS")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    set_threads(dict.fromkeys(THREAD_VARIABLES, "5"))  # as an earlier run in this process does
    try:
        rollyard.run_group(*PPO, *keys, store=store)
    finally:
        set_threads({})
    given = [note["variables"] for note in notes(tmp_path, "process")]
    members = [one for one in given if "CUDA_VISIBLE_DEVICES" in one]
    assert sorted(one["CUDA_VISIBLE_DEVICES"] for one in members) == ["0", "1"]
    assert [one["TF_NUM_INTRAOP_THREADS"] for one in members] == ["3", "3"]
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "3")
    assert {path.parent for path in tmp_path.glob("rollyard-xla-*/*/*.pb")} == {xla_cache()}


@pytest.mark.integration
@pytest.mark.parametrize(("first", "threads"), [("2.5", "3"), ("null", None)])
def test_cpus_set_the_threads_of_a_new_run_and_a_stored_run_keeps_its_own(store, first, threads):
    def run(cpus, steps):
        keys = [f"train.resources.cpus={cpus}", f"steps={steps}", "--name", "threads"]
        assert command("run", *TOY, *keys, "--store", store, "--json", under=())[0]["exact"]
        return stored_run(store, "threads").newest_checkpoint().machine

    assert run(first, 400).get("TF_NUM_INTRAOP_THREADS") == threads
    assert run(1, 800).get("TF_NUM_INTRAOP_THREADS") == threads
