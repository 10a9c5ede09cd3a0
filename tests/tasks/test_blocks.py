"""A batched simulator plays the episodes of prefill, evaluation and rollout in fixed blocks."""

import contextlib
import itertools
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest

from rollyard.core.seeds import Purpose
from rollyard.envs.player import episode_specs
from rollyard.infra.stores import open_store
from rollyard.tasks.evaluation.environments import fitting_spaces
from rollyard.tasks.evaluation.players import Players, prefill_episode_specs, prefill_player
from rollyard.tasks.exports.saved_rollouts import find_saved_rollout
from rollyard.tasks.jobs.context import StepContext
from rollyard.tasks.jobs.watchdog import Watchdog
from tests.support.batched import Ladder, Ladders
from tests.support.pipelines import ROOT, config_of

BATCHED = "tests.support.batched"
SPECS = list(episode_specs(0, Purpose.ROLLOUT, 30))
MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED"]


@pytest.fixture(autouse=True)
def in_the_repository(monkeypatch):
    monkeypatch.chdir(ROOT)


@contextlib.contextmanager
def players(name="Ladders", count=16, *overrides, **kwargs):
    env = {"id": f"{BATCHED}:{name}", "count": count, "kwargs": kwargs}
    config = config_of({"env": env}, "agent.kind=toy", "steps=2000", *overrides)
    with contextlib.ExitStack() as resources:
        context = StepContext(config, fitting_spaces(config), Watchdog(60, "It"), resources)
        yield Players(context, prefill_player)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["Ladders", "ladders"])
def test_each_environment_gives_its_first_episode_whole(name, mode):
    metrics = ["env.metrics=[age]"] if name == "ladders" or mode != "SAME_STEP" else []
    with players(name, 16, *metrics, mode=mode, limit=5) as playing:
        episodes = list(playing.play(SPECS))
    assert len({episode["outcome"]["seed"] for episode in episodes}) == len(SPECS)
    for episode in episodes:
        steps, outcome = episode["steps"], episode["outcome"]
        top = steps["observation.rest.0"][0]
        ages = np.arange(min(top, 5) + 1)
        np.testing.assert_equal(steps["observation.age"], ages)
        np.testing.assert_equal(steps["reward"], ages[1:] + steps["action"])
        np.testing.assert_equal(steps["terminated"], ages[1:] == top)
        np.testing.assert_equal(steps["truncated"], ages[1:] == 5)
        assert (outcome["reward"], outcome["frames"]) == (steps["reward"].sum(), ages[-1])
        assert outcome["metrics"] == ({"age": ages[-1]} if metrics else {})
        if name == "ladders":  # whose environments have a generator each
            luck = Ladder().reset(seed=outcome["seed"])[0]["rest"][1]
            assert steps["observation.rest.1"][0] == luck


def test_a_thousand_episodes_take_few_steps_and_long_ones_have_their_share(monkeypatch):
    widths, step = [], Ladders.step
    monkeypatch.setattr(Ladders, "step", lambda env, a: widths.append(len(a)) or step(env, a))
    with players(count=256, limit=9) as playing:
        episodes = list(playing.play(episode_specs(0, Purpose.ROLLOUT, 1000)))
    assert len(widths) < 110 and max(widths) == 100
    lengths = [episode["outcome"]["frames"] for episode in episodes]
    np.testing.assert_allclose(np.bincount(lengths)[2:], [200] * 5, atol=40)


def test_an_episode_depends_neither_on_those_that_are_asked_for_nor_on_the_process():
    with players(count=4) as playing:
        expected = list(playing.play(SPECS))
        np.testing.assert_equal([next(playing.play([spec])) for spec in SPECS], expected)
    with players("Ladders", 4, "env.parallel=process") as playing:
        np.testing.assert_equal(list(playing.play(SPECS[7:])), expected[7:])


def test_a_prefill_ends_at_its_frames_and_resumes_inside_a_block():
    with players() as playing:
        episodes = list(playing.play_for(prefill_episode_specs(0), 40))
        frames = [episode["outcome"]["frames"] for episode in episodes]
        rest = playing.play_for(prefill_episode_specs(0, 5), 40 - sum(frames[:5]))
        np.testing.assert_equal(list(rest), episodes[5:])
        *_, cut = playing.play_for(prefill_episode_specs(0), sum(frames[:5]) + 1)
    assert sum(frames) == 40 and cut["capped"] and cut["steps"]["truncated"].tolist() == [True]
    assert cut["outcome"]["reward"] == episodes[5]["steps"]["reward"][0]


def test_environments_whose_episodes_have_ended_get_allowed_actions():
    with players("MaskedLadders", 16, "env.action_mask=can", limit=9) as playing:
        assert len({episode["outcome"]["frames"] for episode in playing.play(SPECS)}) == 5


def test_a_simulator_that_draws_once_for_a_batch_plays_independent_episodes():
    with players(fault="shared") as playing:
        firsts = [episode["steps"]["reward"][0] % 1 for episode in playing.play(SPECS)]
    assert np.diff(sorted(firsts)).min() > 1e-9


def test_a_run_films_and_exports_its_own_episodes_and_sees_no_change(run, store):
    keys = f"env.id={BATCHED}:DrawnLadders", "steps=300", "rollout={episodes: 12, videos: 2}"
    summary = run(*keys)
    assert summary.exact and run(*keys) == summary
    seeds, steps = zip(*find_saved_rollout(summary.run, open_store(store)).episodes(), strict=True)
    assert seeds == (SPECS[0].seed, *itertools.repeat(None, 11)) and len(summary.videos) == 2
    for video, episode in zip(summary.videos, steps, strict=False):
        _, *pictures = imageio_ffmpeg.read_frames(Path(video))
        assert len(pictures) == len(episode["observation.age"])
        assert pictures[0][0] == pytest.approx(255 * episode["observation.rest.1"][0, 0], abs=4)
