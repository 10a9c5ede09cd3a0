"""What each step leaves, and how a run ends."""

import itertools
import math
import re
from pathlib import Path
from types import SimpleNamespace

import imageio_ffmpeg
import numpy as np
import pytest

import rollyard
from rollyard.core.errors import EnvError, NonFiniteError, StallError
from rollyard.core.seeds import Purpose, purpose_of
from rollyard.infra.stores import open_store
from rollyard.tasks.jobs.progress import listening
from rollyard.tasks.records.commits import load
from rollyard.tasks.records.manifests import Prefill, Rollout
from rollyard.tasks.records.metrics import read_rows
from rollyard.tasks.runs.run_summary import summarize
from tests.support import toy_agent
from tests.support.environments import Walk
from tests.support.pipelines import ENVS, curve, flip_a_bit, stored_run


def steps_in(summary, folder):
    return [int(path.name[:12]) for path in sorted(Path(summary.uri, folder).iterdir())]


def test_steps_counts_frames_with_prefill_included(run, meter, store):
    summary = run("env.action_repeat=3")
    assert 1300 <= summary.steps < 1300 + 4 * 3
    assert meter.steps - summary.steps == 2 * 6  # the two trials
    baseline = load(stored_run(store, summary.run).folder / "prefill", Prefill).manifest.baseline
    assert summary.baseline_return == pytest.approx(np.mean(baseline.returns))


def test_a_run_ends_even_if_prefill_overshoots_its_steps(run):
    assert run("env.action_repeat=7", "steps=101").status == "completed"


def test_the_speed_that_is_shown_leaves_out_the_first_update(run, meter, monkeypatch):
    """On this clock a step takes a second, and the first update an hour more."""
    hours, shown = itertools.chain([0], itertools.repeat(1)), []
    clock = SimpleNamespace(monotonic=lambda: meter.steps + 3600 * next(hours))
    monkeypatch.setattr("rollyard.tasks.training.training.time", clock)
    with listening(lambda progress: shown.append(progress.steps_per_second)):
        run()
    assert [*filter(None, shown)][-1] == 1


def test_a_run_needs_no_prefill(run):
    summary = run("prefill.steps=0")
    assert (summary.steps, summary.baseline_return) == (1300, None)


def test_training_evaluation_and_rollout_share_no_seed(run, store, monkeypatch):
    seeds, reset = [], Walk.reset
    monkeypatch.setattr(
        Walk, "reset", lambda env, seed: seeds.append(seed) or reset(env, seed=seed)
    )
    stored = stored_run(store, run().run)
    evaluated = {seed for e in stored.evaluations().values() for seed in e.score.seeds}
    rolled = set(stored.follow(stored.state.rollout, Rollout).manifest.score.seeds)
    assert (len(evaluated), len(rolled), len(evaluated & rolled)) == (3, 4, 0)
    assert sorted(map(seeds.count, evaluated)) == [4, 4, 8]  # each round replays its first episode
    assert [seeds.count(seed) for seed in rolled] == [1] * 4
    trained = [seed for seed in seeds if purpose_of(seed) is Purpose.TRAIN]
    assert not {*trained} & (evaluated | rolled)
    assert len(set(trained)) == len(trained) - 1  # only the environment check repeats its seed


@pytest.mark.parametrize(
    ("metric", "goal", "pick"), [("return", "max", max), ("left", "max", max), ("left", "min", min)]
)
def test_the_chosen_metric_picks_the_best_snapshot_and_retention_spares_it(
    run, store, metric, goal, pick
):
    rules = f"evaluate={{every: 100, metric: {metric}, goal: {goal}}}"
    summary = run(
        "env.metrics={left: mean, success: last}", rules, "snapshot.keep=1", "train.keep=2"
    )
    means = {
        n: e.score.means()[metric] for n, e in stored_run(store, summary.run).evaluations().items()
    }
    best = Path(summary.snapshot).name
    assert len(set(means.values())) > 3 and means[best] == pick(means.values())
    assert steps_in(summary, "snapshots") == sorted({int(best[:12]), 1300})
    assert steps_in(summary, "checkpoints") == [1200, 1300]
    assert 0 <= summary.metrics["success"] <= 1 and "episode/left" in curve(summary.uri)[-1]


def test_milestone_snapshots_are_kept_for_good(run):
    summary = run("evaluate.every=200", "snapshot={keep: 1, every: 500}")
    best = int(Path(summary.snapshot).name[:12])
    assert steps_in(summary, "snapshots") == sorted({600, 1000, 1300, best})


def test_a_damaged_best_snapshot_gives_way_to_the_next(run, caplog):
    first = run("steps=1200", "evaluate.metric=return")
    for weights in Path(first.uri).glob("snapshots/*/weights.safetensors"):
        flip_a_bit(weights)
    assert int(Path(run().snapshot).name[:12]) >= 1200
    assert "is damaged" in caplog.text


def test_a_snapshot_that_acts_differently_is_not_committed(run, store, monkeypatch):
    def forgetful(config, spaces, weights):
        return toy_agent.ToyPolicy(spaces, {"digest": weights["digest"] + 2})

    monkeypatch.setattr(toy_agent.ToyConfig, "policy", forgetful)
    with pytest.raises(rollyard.RollyardError, match="does not act as its policy did"):
        run()
    assert not list(store.glob("*/snapshots/*/manifest.json"))


def test_evaluation_can_use_another_environment(run, unbroken):
    summary = run("evaluate.env.kwargs.scale=10")
    assert summary.weights_sha256 == unbroken.weights_sha256
    assert summary.mean_return == pytest.approx(10 * unbroken.mean_return)


def test_a_rollout_keeps_every_step_and_the_loaded_policy_repeats_them(store, unbroken):
    policy = rollyard.load_policy(unbroken.snapshot)
    rollout = load(open_store(unbroken.rollout), Rollout)
    assert unbroken.mean_return == pytest.approx(np.mean(rollout.manifest.score.returns))
    for index, seed in enumerate(rollout.manifest.score.seeds):
        saved = np.load(
            Path(unbroken.rollout, rollout.manifest.files[f"episode-{index:05d}.npz"].path)
        )
        env, state = Walk(), None
        observation, _ = env.reset(seed=seed)
        for time, expected in enumerate(saved["action"]):
            assert (observation == saved["observation"][time]).all()
            action, state = policy.act(observation, state)
            observation, *outcome, _ = env.step(action)
            assert action == expected
            assert outcome == [saved[key][time] for key in ("reward", "terminated", "truncated")]
        assert (observation == saved["observation"][-1]).all() and any(outcome[1:])


@pytest.mark.parametrize(("metric", "goal"), [("return", "max"), ("length", "min")])
def test_the_best_worst_and_median_episodes_are_filmed_whole(run, metric, goal):
    summary = run(
        "rollout={episodes: 9, videos: 4}", f"evaluate={{metric: {metric}, goal: {goal}}}"
    )
    rollout = load(open_store(summary.rollout), Rollout).manifest
    score, filmed = rollout.score, rollout.video_episodes
    assert [Path(video).name for video in summary.videos] == [
        f"video-0000{n}.mp4" for n in range(4)
    ]
    values = score.columns()[metric]
    ranked = sorted(values, reverse=goal == "max")
    assert [values[index] for index in filmed[:3]] == [ranked[0], ranked[8], ranked[4]]
    assert len(set(filmed)) == 4 and ranked[0] != ranked[8]
    frames = [imageio_ffmpeg.count_frames_and_secs(video)[0] for video in summary.videos]
    assert frames == [score.lengths[index] + 1 for index in filmed]


@pytest.mark.parametrize("name", ["BlindWalk", "AbortingWalk"])
def test_an_environment_that_cannot_render_runs_without_a_video(run, unbroken, name):
    summary = run(f"env.id={ENVS}:{name}", "rollout.videos=1")
    assert (summary.mean_return, summary.videos) == (unbroken.mean_return, [])


def test_an_environment_that_never_ends_is_capped(run, caplog):
    few = ("evaluate={every: 1300, episodes: 1}", "rollout.episodes=1")
    assert run("env.kwargs.length=null", *few).metrics["length"] == 10_000
    assert "were capped" in caplog.text
    assert run("env.kwargs.length=null", *few, "evaluate.max_frames=7").metrics["length"] == 7


def test_training_stops_after_enough_episodes(run):
    summary = run("stop.episodes=10")
    assert summary.stopped_by == "episodes" and 10 <= summary.episodes < 14
    assert summary.steps < 1300 and summary.exact


def test_training_stops_at_a_target_return(run, store):
    summary = run("stop.target_return=-1000")
    assert (summary.stopped_by, summary.steps) == ("target_return", 400)
    assert run("stop.target_return=1000").stopped_by == "steps"


@pytest.mark.parametrize(
    ("target", "ending"),
    [
        ("{left: {min: 0}, length: {max: 30}}", ("metrics", 400)),
        ("{left: {min: 0}, length: {max: 1}}", ("steps", 1300)),
    ],
)
def test_training_stops_once_all_named_metrics_are_met(run, target, ending):
    summary = run("env.metrics=left", f"stop.metrics={target}")
    assert (summary.stopped_by, summary.steps) == ending


@pytest.mark.parametrize("goal", ["max", "min"])
def test_training_stops_when_evaluations_bring_no_new_best(run, goal):
    summary = run("steps=1e6", f"evaluate={{every: 100, goal: {goal}}}", "stop.patience=3")
    rows = read_rows(open_store(summary.uri))
    scores = [row["evaluation/return"] for row in rows if "evaluation/return" in row]
    pick = np.argmax if goal == "max" else np.argmin
    waits = [count - 1 - pick(scores[:count]) for count in range(1, len(scores) + 1)]
    assert summary.stopped_by == "patience" and waits[-1] == 3 > max(waits[:-1])


def test_patience_does_not_count_the_evaluation_at_an_extended_runs_old_end(run, tmp_path):
    rules = ("evaluate.every=100", "stop.patience=3")
    whole = run("steps=1e6", *rules, store=tmp_path / "whole")
    run(f"steps={whole.steps - 150}", *rules)
    assert run("steps=1e6", *rules).weights_sha256 == whole.weights_sha256


def test_training_stops_on_wall_time_and_says_that_this_is_inexact(run):
    summary = run("steps=1e9", "evaluate.every=1e9", "stop.seconds=0.01")
    assert (summary.status, summary.stopped_by, summary.exact) == ("completed", "seconds", False)


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({0: np.float32([0, math.nan])}, NonFiniteError, r"observation\[1\] is nan"),
        ({1: -math.inf}, NonFiniteError, "the reward is -inf"),
        ({0: np.zeros(3)}, EnvError, r"observation does not fit Box.*shape is \(3,\)"),
    ],
)
def test_a_bad_value_stops_the_run_and_keeps_the_last_checkpoint(
    run, store, meter, unbroken, changed, error, message
):
    meter.hooks[600] = lambda: changed
    with pytest.raises(error, match=rf"at frame \d+ of the episode with seed \d+: {message}"):
        run()
    failed = summarize(stored_run(store, unbroken.run))
    assert (failed.status, failed.steps) == ("failed", 400) and re.search(message, failed.error)
    assert run().weights_sha256 == unbroken.weights_sha256


@pytest.mark.parametrize("parallel", ["none", "thread", "process"])
def test_an_exception_is_reported_with_its_seed_and_traceback(run, parallel):
    with pytest.raises(EnvError, match=r"(?s)with seed \d+:.*environments.py.*cannot reach"):
        run(f"env.id={ENVS}:Faulty", "env.kwargs.fault=raise", f"env.parallel={parallel}")


def test_an_environment_that_exits_is_not_a_success(run):
    with pytest.raises(EnvError, match="SystemExit"):
        run(f"env.id={ENVS}:Faulty", "env.kwargs.fault=exit")


def test_a_metric_added_later_is_said_to_be_missing(run, caplog):
    run("steps=800")
    assert Path(run("env.metrics=[left]", "evaluate.metric=left").snapshot).name > "000000001"
    assert "2 of 4 snapshots were evaluated without left" in caplog.text


def test_a_subprocess_that_dies_is_reported(run):
    with pytest.raises(EnvError, match="ended: exit code 7"):
        run(
            f"env.id={ENVS}:Faulty",
            "env.kwargs.fault=die",
            "env={parallel: process, max_restarts: 0}",
        )


@pytest.mark.parametrize(("parallel", "seconds"), [("none", 3), ("thread", 3), ("process", 8)])
def test_a_hung_environment_is_caught_with_its_stack(run, capfd, parallel, seconds):
    hanging = (f"env.id={ENVS}:Faulty", "env.kwargs.fault=hang", f"env.parallel={parallel}")
    with pytest.raises(StallError, match=f"The prefill step made no progress for {seconds} s"):
        run(*hanging, f"stall_seconds={seconds}")
    assert re.search(r'environments.py", line \d+ in step', capfd.readouterr().err)
