"""Rerun means resume, exactly."""

import itertools
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rollyard
from rollyard.core.errors import DamagedError, StoreError, SupersededError
from rollyard.tasks.records.append_log import AppendLog
from rollyard.tasks.runs.verification import verify
from tests.support.faults import before_writes
from tests.support.jobs import claimed, work
from tests.support.pipelines import ENVS, TOY, curve, flip_a_bit, stored_run

CHECK_STEPS = 8  # steps that a new run plays in its environment check


def interrupt():
    signal.raise_signal(signal.SIGTERM)


def interrupted(run, meter, *overrides, at=700, **options):
    meter.hooks[meter.steps + at] = interrupt
    with pytest.raises(rollyard.Interrupted):
        run(*overrides, **options)


@pytest.mark.parametrize(
    "override",
    [
        "evaluate.every=173",
        "train.checkpoint_seconds=1e-9",
        "env.parallel=thread",
        "env.parallel=process",
        "env.metrics=[success]",
    ],
)
def test_housekeeping_does_not_change_what_is_learned(run, unbroken, override):
    summary = run(override)
    assert (summary.run, summary.weights_sha256) == (unbroken.run, unbroken.weights_sha256)


def test_another_seed_is_another_run(run, unbroken):
    summary = run("seed=1")
    assert summary.run != unbroken.run and summary.weights_sha256 != unbroken.weights_sha256


@pytest.mark.integration
def test_a_crash_before_any_write_loses_nothing(store, unbroken, monkeypatch):
    """Each attempt dies at the first write that no earlier attempt has died at."""

    class Crash(BaseException):
        pass

    died_at, attempt = set(), []

    def crash(key):
        shape = "".join(key.split(attempt[-1])) if attempt else "probe"
        if attempt and shape not in died_at and "/log/" not in key:
            died_at.add(shape)
            raise Crash

    def append(log, entry, append=AppendLog.append):
        steps = [link.path[:24] for link in entry.checkpoints]
        awaited = [round_.awaits for round_ in entry.rounds]
        crash(f"{entry.status} {entry.stopped_by} {str(entry.latest)[:7]} {steps} {awaited}")
        return append(log, entry)

    before_writes(crash, monkeypatch.setattr)
    monkeypatch.setattr(AppendLog, "append", append)
    for _ in range(500):
        attempt.clear()
        handle = claimed(store)
        attempt.append(handle["attempt"])
        try:
            work(handle)
            break
        except Crash:
            assert verify(stored_run(store, unbroken.run)).problems == []
    attempt.clear()
    summary = rollyard.run(*TOY, store=store)
    assert len(died_at) > 60
    assert (summary.weights_sha256, summary.mean_return) == (
        unbroken.weights_sha256,
        unbroken.mean_return,
    )
    assert curve(summary.uri) == curve(unbroken.uri)


@pytest.mark.parametrize("at", [50, 109, 333, 700, 1305])
def test_a_signal_saves_so_that_only_episodes_in_progress_are_played_again(
    run, meter, unbroken, at
):
    interrupted(run, meter, at=at)
    summary = run()
    assert summary.exact and summary.weights_sha256 == unbroken.weights_sha256
    assert 0 <= meter.steps - CHECK_STEPS - 1300 <= 4 * 30


def test_the_curves_are_continuous_across_a_resume(run, meter, unbroken):
    interrupted(run, meter)
    summary = run()
    assert curve(summary.uri) == curve(unbroken.uri)
    board = EventAccumulator(f"{summary.uri}/tensorboard").Reload()
    points = [(point.step, point.value) for point in board.Scalars("train/updates")]
    assert points == [(100 + 64 * n, n) for n in range(1, 19)]
    assert [point.step for point in board.Scalars("evaluation/return")] == [400, 800, 1200, 1300]


def test_get_state_and_set_state_spare_the_replay(run, meter, unbroken):
    saving = f"env.id={ENVS}:SavingWalk"
    interrupted(run, meter, saving)
    summary = run(saving)
    assert summary.exact and summary.weights_sha256 == unbroken.weights_sha256
    assert meter.steps == 2 * CHECK_STEPS + 1300  # set_state is tried too


def test_state_that_outlives_an_episode_is_kept_between_two_episodes(run, tmp_path):
    curriculum = f"env.id={ENVS}:CurriculumWalk"
    run(curriculum, "steps=700")
    assert (
        run(curriculum).weights_sha256 == run(curriculum, store=tmp_path / "whole").weights_sha256
    )


@pytest.mark.parametrize(
    "overrides",
    [
        ["env.time_limit=11"],
        ["env.wrappers={id: gymnasium.wrappers:FrameStackObservation, kwargs: {stack_size: 3}}"],
        ["env.action_repeat=3", "env.metrics={left: sum}"],
        pytest.param(["env.parallel=process", "env.restore=replay"], marks=pytest.mark.slow),
    ],
)
def test_what_surrounds_an_environment_is_restored_too(run, meter, tmp_path, overrides):
    overrides = [f"env.id={ENVS}:SavingWalk", *overrides]
    whole = run(*overrides, store=tmp_path / "whole")
    run(*overrides, "steps=700")
    summary = run(*overrides)
    assert summary.exact and summary.weights_sha256 == whole.weights_sha256
    assert curve(summary.uri) == curve(whole.uri)


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        (f"env.id={ENVS}:SeedlessWalk", "did not repeat an episode"),
        ("env.restore=reset", "env.restore is reset"),
        ("env.replay_limit=1", "longer than env.replay_limit"),
    ],
)
def test_episodes_that_cannot_come_back_start_anew_and_are_reported(run, meter, override, reason):
    interrupted(run, meter, override)
    summary = run(override)
    assert (summary.status, summary.steps, summary.exact) == ("completed", 1300, False)
    assert reason in summary.inexact_reasons[-1]
    assert [row["train/updates"] for row in curve(summary.uri)] == list(range(1, 19))


@pytest.mark.parametrize("name", ["SeedlessWalk", "GlobalWalk"])
def test_an_environment_that_does_not_follow_its_seed_is_never_called_exact(run, name):
    [reason] = run(f"env.id={ENVS}:{name}", "steps=200").inexact_reasons
    assert "ignores its seed" in reason


@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "OPENBLAS_CORETYPE"])
def test_resuming_with_other_threads_or_kernels_is_reported(run, meter, monkeypatch, name):
    interrupted(run, meter)
    monkeypatch.setenv(name, "31")
    assert run().inexact_reasons == [f"it resumed with a change in: {name}"]


def test_repeating_a_finished_run_trains_nothing(run, meter):
    first, steps = run(), meter.steps
    assert run() == first
    assert run("steps=900") == first
    assert run("train.keep=1").weights_sha256 == first.weights_sha256
    assert meter.steps == steps


def test_more_steps_extend_a_run_and_repeat_the_rollout(run, store, meter, unbroken):
    short = run("steps=700")
    longer = run()
    assert (longer.run, longer.weights_sha256) == (short.run, unbroken.weights_sha256)
    assert longer.rollout != short.rollout and meter.steps < CHECK_STEPS + 1300 + 4 * 30
    [extension] = stored_run(store, longer.run).state.extensions
    assert (extension.at_step, extension.old_steps, extension.new_steps) == (700, 700, 1300)


@pytest.mark.parametrize("victim", ["weights.safetensors", "state.safetensors", "manifest.json"])
@pytest.mark.parametrize("harm", [flip_a_bit, Path.unlink])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(
    run, store, meter, unbroken, caplog, victim, harm
):
    first = run()
    harm(max(Path(first.uri, "checkpoints").iterdir()) / victim)
    [problem] = verify(stored_run(store, first.run)).problems
    assert victim in problem
    meter.steps = 0
    summary = run()
    assert "Falling back to the checkpoint before" in caplog.text
    assert summary.weights_sha256 == unbroken.weights_sha256
    assert 100 <= meter.steps <= 100 + 4 * 30
    assert curve(summary.uri) == curve(unbroken.uri)
    assert verify(stored_run(store, first.run)).problems == []


def test_a_damaged_log_entry_falls_back_too(run, meter, store, unbroken):
    interrupted(run, meter)
    for entry in sorted(store.glob("*/log/*"))[-2:]:
        flip_a_bit(entry)
    summary = run()
    assert summary.weights_sha256 == unbroken.weights_sha256
    assert curve(summary.uri) == curve(unbroken.uri)


def test_without_a_whole_checkpoint_nothing_starts_over_silently(run, store):
    run()
    for weights in store.glob("*/checkpoints/*/weights.safetensors"):
        flip_a_bit(weights)
    with pytest.raises(DamagedError, match="No other checkpoint is whole"):
        run()


def test_a_store_can_be_moved(run, store, meter, unbroken):
    interrupted(run, meter)
    moved = store.rename(store.with_name("moved"))
    assert run(store=moved).weights_sha256 == unbroken.weights_sha256 and not store.exists()


def test_the_older_of_two_writers_stops_at_its_next_commit(run, any_store, meter, unbroken):
    def take_over():
        claimed(any_store)

    meter.hooks[600] = take_over
    with pytest.raises(SupersededError):
        run(store=any_store)
    taken = stored_run(any_store, unbroken.run)
    assert taken.state.status == "running" and taken.newest_checkpoint().step == 400
    summary = run(store=any_store)
    assert summary.weights_sha256 == unbroken.weights_sha256
    assert curve(summary.uri) == curve(unbroken.uri)


def test_a_replaced_writer_removes_no_snapshot(run, store, monkeypatch):
    def take_over(key):
        if "snapshots/000000001300" in key and key.endswith("manifest.json"):
            kept.extend(store.glob("*/snapshots/*"))
            claimed(store)

    kept = []
    before_writes(take_over, monkeypatch.setattr)
    with pytest.raises(SupersededError):
        run("snapshot.keep=2", "evaluate.every=100")
    assert len(kept) >= 3 and all(folder.exists() for folder in kept)


def test_a_run_waits_out_a_short_s3_outage(
    run, bucket, minio, meter, unbroken, caplog, monkeypatch
):
    meter.hooks[600] = minio.stop
    waits = itertools.count()
    restart = threading.Thread(target=minio.start)

    def restart_at_the_first_wait(record):
        if next(waits) == 0:
            restart.start()
        return True

    monkeypatch.setattr("rollyard.infra.stores.store.logger.filters", [restart_at_the_first_wait])
    summary = run(store=bucket)
    restart.join()
    assert "Trying again" in caplog.text
    assert summary.weights_sha256 == unbroken.weights_sha256 and meter.steps == CHECK_STEPS + 1300


def test_a_long_s3_outage_loses_nothing_committed(run, bucket, minio, meter, unbroken):
    meter.hooks[600] = minio.stop
    try:
        with pytest.raises(StoreError, match="no answer from"):
            run("outage_seconds=0", store=bucket)
    finally:
        minio.start()
    meter.steps = 0
    assert run(store=bucket).weights_sha256 == unbroken.weights_sha256
    assert meter.steps <= 900 + 4 * 30


def test_a_full_disk_loses_nothing_committed(run, small_disk, meter, unbroken):
    def fill():
        with pytest.raises(OSError, match="No space left"):
            (small_disk / "ballast").write_bytes(bytes(2**23))

    meter.hooks[600] = fill
    with pytest.raises(StoreError, match="No space left on device"):
        run(store=small_disk)
    assert verify(stored_run(small_disk, unbroken.run)).problems == []
    (small_disk / "ballast").unlink()
    meter.steps = 0
    assert run(store=small_disk).weights_sha256 == unbroken.weights_sha256
    assert meter.steps <= 900 + 4 * 30


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path]).returncode:
        pytest.skip("A small disk needs the right to mount a tmpfs. Run as root on Linux.")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)
