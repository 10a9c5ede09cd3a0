"""Jobs that share a run through its log. Each is a thread here; tests/pools has real ones."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import rollyard
from rollyard.core.errors import Cancelled, StallError, SupersededError
from rollyard.tasks.records.metrics import read_rows
from rollyard.tasks.runs.run import open_run_handle
from rollyard.tasks.runs.run_summary import summarize
from rollyard.tasks.runs.state import JobSpec
from rollyard.tasks.runs.verification import verify
from tests.support.jobs import claimed, work
from tests.support.pipelines import ENVS, TOY, curve, flip_a_bit
from tests.support.sites import until

STEPS = ("prefill", "train", "evaluate", "snapshot", "rollout")
APART = ("prefill.pool=a", "train.pool=a", "evaluate.pool=b")


@pytest.fixture(autouse=True)
def plain(monkeypatch):
    monkeypatch.setattr("rollyard.tasks.steps.scheduler._POLL_SECONDS", 0.02)
    monkeypatch.setattr("rollyard.tasks.jobs.job.HEARTBEAT_SECONDS", 0.05)


@contextlib.contextmanager
def working(handle, *specs):
    """The futures of the given jobs; None stands for the parent."""
    with ThreadPoolExecutor(len(specs)) as threads:
        try:
            yield [threads.submit(work, handle, spec) for spec in specs]
        except BaseException:
            open_run_handle(handle).cancel()
            raise


def job_specs(handle):
    return open_run_handle(handle).state.jobs


def complete(handle):
    with working(handle, None, *job_specs(handle)) as futures:
        for future in futures:
            future.result(240)
    return summarize(open_run_handle(handle))


def assert_same(summary, unbroken):
    assert (summary.status, summary.exact) == ("completed", True)
    assert summary.weights_sha256 == unbroken.weights_sha256
    assert summary.mean_return == unbroken.mean_return and curve(summary.uri) == curve(unbroken.uri)


@pytest.mark.parametrize("pools", ["abcde", "aaaaa", "-a---", "--a--", "---a-", "ab-ba", "----a"])
def test_where_steps_run_changes_no_result(store, unbroken, pools):
    placed = [f"{step}.pool={pool}" for step, pool in zip(STEPS, pools, strict=True) if pool != "-"]
    handle = claimed(store, *placed, "train.keep=1")
    assert len(job_specs(handle)) == len(set(pools) - {"-"})
    summary = complete(handle)
    assert_same(summary, unbroken)
    assert summary.run == unbroken.run
    rows = read_rows(open_run_handle(handle).folder)
    assert [row["step"] for row in rows if "evaluation/return" in row] == [400, 800, 1200, 1300]


def test_a_target_return_stops_at_the_same_round_wherever_it_is_evaluated(store, run, tmp_path):
    rules = ("stop.target_return=-1e9", "evaluate.every=200")
    here = run(*rules, store=tmp_path / "here")
    apart = complete(claimed(store, *rules, *APART))
    assert (
        (apart.steps, apart.stopped_by) == (here.steps, here.stopped_by) == (200, "target_return")
    )


def test_the_trainer_runs_three_rounds_ahead_and_their_checkpoints_are_spared(store, unbroken):
    handle = claimed(store, *APART, "evaluate.every=200", "train.keep=1")
    trainer, evaluator = job_specs(handle)
    with working(handle, None, trainer) as futures:
        until(
            lambda: [r.awaits for r in open_run_handle(handle).state.rounds] == ["evaluate"] * 3,
            "rounds",
        )
        run = open_run_handle(handle)
        assert run.newest_checkpoint().step == 600 and len(run.state.checkpoints) == 1
        assert len((run.folder / "checkpoints").names()) == 3 and verify(run).problems == []
        work(handle, evaluator)
    assert [future.exception() for future in futures] == [None, None]
    assert summarize(open_run_handle(handle)).weights_sha256 == unbroken.weights_sha256


def test_pending_rounds_are_finished_in_process_except_a_damaged_one(store, run, unbroken, caplog):
    handle = claimed(store, *APART, "evaluate.every=200", "train.keep=1")
    with working(handle, job_specs(handle)[0]):
        until(lambda: len(open_run_handle(handle).state.rounds) == 3, "three rounds")
        open_run_handle(handle).cancel()
    flip_a_bit(next(store.glob("*/checkpoints/000000000400-*/weights.safetensors")))
    assert run("evaluate.every=200").weights_sha256 == unbroken.weights_sha256
    steps = [evaluation.step for evaluation in open_run_handle(handle).evaluations().values()]
    assert steps == [200, 600, 800, 1000, 1200, 1300] and "gets no snapshot" in caplog.text


def test_a_job_that_only_rolls_out_is_not_started_during_training(store):
    state = open_run_handle(claimed(store, "rollout.pool=a")).state
    alone, shared = (JobSpec(id="", pool="", steps=[*s, "rollout"]) for s in ([], ["evaluate"]))
    assert not state.is_due(alone) and state.is_due(shared)
    assert state.but(stopped_by="steps").is_due(alone)


def test_only_the_first_process_claims_a_job(store):
    handle = claimed(store, *APART)
    open_run_handle(handle).claim_job(job_specs(handle)[0].id)
    with pytest.raises(SupersededError):
        open_run_handle(handle).claim_job(job_specs(handle)[0].id)


def test_a_new_parent_keeps_the_jobs_only_if_nothing_has_changed(store):
    first = job_specs(claimed(store, *APART))
    assert job_specs(claimed(store, *APART)) == first
    handle = claimed(store, *APART, "train.resources.gpus=1")
    assert not {spec.id for spec in first} & {spec.id for spec in job_specs(handle)}
    with pytest.raises(SupersededError):
        work(handle, first[0])


def test_a_cancel_saves_confirms_and_bars_late_jobs_and_their_owner(store, meter, unbroken):
    handle = claimed(store, *APART, "train.checkpoint_seconds=999", owner="a flow run")
    trainer, evaluator = job_specs(handle)
    seen = threading.Event()

    def cancel_in_mid_round():
        open_run_handle(handle).cancel()
        heartbeat = next(store.glob(f"*/pulses/{job_specs(handle)[0].attempt.id}.json"))
        for _ in range(2):  # the second heartbeat from now was written after a look at the log
            before = heartbeat.read_bytes()
            until(lambda before=before: heartbeat.read_bytes() != before, "a heartbeat")
        seen.set()

    meter.hooks[260] = cancel_in_mid_round
    with working(handle, None, trainer) as futures:
        assert seen.wait(240) and open_run_handle(handle).await_stop(240) == []
    assert [type(future.exception()) for future in futures] == [Cancelled, Cancelled]
    saved = summarize(open_run_handle(handle))
    assert saved.status == "cancelled" and 250 <= saved.steps < 270

    with pytest.raises(Cancelled):
        work(handle, evaluator)
    with pytest.raises(Cancelled):
        claimed(store, *APART, owner="a flow run")
    assert summarize(open_run_handle(handle)) == saved
    assert_same(complete(claimed(store, *APART)), unbroken)


def test_an_owner_that_was_replaced_cannot_come_back(store):
    claimed(store, owner="first", queued=True)
    open_run_handle(handle := claimed(store, owner="second", queued=True)).cancel()
    for owner in ("first", "second"):
        with pytest.raises(Cancelled):
            claimed(store, owner=owner)
    assert open_run_handle(handle).state.status == "cancelled"


def test_a_cancel_ends_a_job_that_is_stuck_in_a_step(store, meter, monkeypatch):
    monkeypatch.setattr("rollyard.tasks.jobs.job._SECONDS_TO_LEAVE", 1)
    handle = claimed(store, *APART)
    meter.hooks[260] = lambda: open_run_handle(handle).cancel() or threading.Event().wait()
    with pytest.raises(StallError, match="no progress for 1 s"):
        work(handle, job_specs(handle)[0])
    assert open_run_handle(handle).state.status == "cancelled"


def test_a_run_in_one_process_can_be_cancelled_too(store, run, meter, unbroken, monkeypatch):
    monkeypatch.undo()
    meter.hooks[600] = lambda: open_run_handle(
        {"run": "", "uri": str(store / unbroken.run)}
    ).cancel()
    with pytest.raises(rollyard.Interrupted, match="cancelled"):
        run()
    assert_same(run(), unbroken)


def test_one_jobs_error_ends_the_others_with_its_message(store):
    faulty = (f"env.id={ENVS}:Faulty", "env.kwargs.fault=raise")
    handle = claimed(store, *faulty, *APART)
    with working(handle, None, *job_specs(handle)) as futures:
        parent, _, evaluator = (str(future.exception(240)) for future in futures)
    assert parent == evaluator == open_run_handle(handle).state.error
    assert parent.startswith("The prefill+train job on a failed:") and "cannot reach" in parent


def test_a_job_does_not_wait_for_ever_for_a_dead_parent_and_trainer(store):
    handle = claimed(store, *APART, "stall_seconds=2")
    with pytest.raises(StallError, match="silent"):
        work(handle, job_specs(handle)[1])


def test_placement_does_not_make_a_finished_run_unfinished(store, run):
    first = run()
    assert rollyard.run(*TOY, "rollout.pool=nowhere", "jobs.retries=1", store=store) == first


def test_a_pool_needs_a_server_unless_the_run_is_local(run, unbroken, monkeypatch):
    monkeypatch.undo()
    with pytest.raises(rollyard.InputError, match=r"train\.pool: .* needs a Prefect server"):
        run("train.pool=gpu")
    with pytest.raises(rollyard.InputError, match="--detach needs a Prefect server"):
        run(detach=True)
    assert_same(run("train.pool=gpu", local=True), unbroken)
