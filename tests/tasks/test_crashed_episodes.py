"""A score that lacks an episode, because it kept crashing the simulator, never looks whole."""

import pytest

from rollyard.cli import run_output
from rollyard.core.errors import EnvError
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.envs.player import Player
from rollyard.envs.vec_env import CrashError
from rollyard.tasks.records.manifests import Rollout
from tests.support.pipelines import stored_run

KEYS = ("steps=900", "rollout.csv=true")


@pytest.fixture
def crash_if(monkeypatch):
    """Episodes crash as they do in a subprocess, without the seconds that its restarts take."""

    def install(crashes):
        play = Player._play_batch

        def crashing(player, envs, specs):
            if any(crashes(spec.seed) for spec in specs):
                raise CrashError("It ended.")
            return play(player, envs, specs)

        monkeypatch.setattr(Player, "_play_batch", crashing)

    return install


def test_a_run_completes_without_a_score_and_says_why(run, store, crash_if, caplog):
    whole = stored_run(store, run(*KEYS, name="whole").run)
    fatal = [episode_seed(0, Purpose.EVALUATE, 0), episode_seed(0, Purpose.ROLLOUT, 1)]
    crash_if(fatal.__contains__)
    summary = run(*KEYS, "stop.target_return=-1e9", name="mine")
    assert (summary.status, summary.stopped_by, summary.crashed) == ("completed", "steps", 1)
    assert (summary.mean_return, summary.interval, summary.metrics) == (None, None, {})
    mine = stored_run(store, "mine")
    for score, other in zip(mine.scores().values(), whole.scores().values(), strict=True):
        assert (score.crashed, score.returns) == (fatal[:1], other.returns[1:])
    rollout = mine.follow(mine.state.rollout, Rollout).verify().manifest
    assert rollout.score.seeds == [episode_seed(0, Purpose.ROLLOUT, n) for n in (0, 2, 3)]
    shown = " ".join(str(run_output.details(mine).text).split())
    assert "unknown (1 of 4 episodes kept crashing" in shown and "unknown (1 of 3" in shown
    assert "so there is no score" in caplog.text
    assert run(*KEYS, "stop.target_return=-1e9", name="mine") == summary


def test_a_snapshot_gains_nothing_by_crashing(run, store):
    mine = stored_run(store, run(*KEYS).run)
    (first, early), (second, late), (third, last) = mine.evaluations().items()
    for name, evaluation, returns, crashed in [
        (first, early, [1.0, 1.0, 1.0], []),
        (second, late, [6.0, 6.0], [5]),
        (third, last, [9.0], [5, 9]),
    ]:
        score = evaluation.score.but(returns=returns, crashed=crashed)
        mine._evaluations[name] = evaluation.but(score=score)
    assert mine.ranking() == [second, third, first]


def test_a_replaced_prefill_episode_gives_no_baseline(run, crash_if):
    crash_if(episode_seed(0, Purpose.TRAIN, "prefill", 0).__eq__)
    summary = run(*KEYS)
    assert summary.baseline_return is None and not summary.exact and summary.mean_return


def test_a_step_fails_if_every_episode_crashes_and_tries_them_all_again(run, crash_if):
    fatal = [episode_seed(0, Purpose.ROLLOUT, number) for number in range(4)]
    crash_if(fatal.__contains__)
    with pytest.raises(EnvError, match="Every episode kept crashing"):
        run(*KEYS)
    fatal.clear()
    assert run(*KEYS).reported["return"] == 4
