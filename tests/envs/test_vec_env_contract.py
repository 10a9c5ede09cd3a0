"""What every kind of `VecEnv` does."""

import contextlib
import re
import sys

import numpy as np
import psutil
import pytest

from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.core.errors import EnvError, InputError, NonFiniteError, StallError
from rollyard.envs.collector import Collector, joined
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.player import EpisodeSpec, Player
from rollyard.envs.vec_env import open_vec_env
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.records import array_trees
from tests.support.pipelines import ENVS, ROOT, collecting

SERIAL = {}
SUBPROCESSES = {
    "process": {"parallel": "process"},
    "interpreter": {"python": sys.executable},
    "parallel-interpreters": {"python": sys.executable, "parallel": "process"},
}
KINDS = {
    "serial": SERIAL,
    "thread": {"parallel": "thread"},
    **SUBPROCESSES,
    "shared-process": {"parallel": "process", "processes": 1},
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
every_subprocess_kind = pytest.mark.parametrize("kind", SUBPROCESSES.values(), ids=SUBPROCESSES)
STAY = np.array([1, 1])

BATCHED = "tests.support.batched"
MODES = ("NEXT_STEP", "SAME_STEP", "DISABLED")
LADDERS = {
    **{name: {"id": f"{BATCHED}:Ladder", "time_limit": 4, **kind} for name, kind in KINDS.items()},
    **{
        f"{name}-{mode}": {"id": f"{BATCHED}:{maker}", "kwargs": {"mode": mode, **more}}
        for name, maker, more in [
            ("sync", "ladders", {}),
            ("async", "ladders", {"is_async": True}),
            ("native", "Ladders", {}),
            ("saving", "SavingLadders", {}),
        ]
        for mode in MODES
    },
    **{
        f"our-limit-{maker}-{mode}": {
            "id": f"{BATCHED}:{maker}",
            "kwargs": {"mode": mode, "limit": 50},
            "time_limit": 4,
        }
        for maker, mode in [*(("ladders", mode) for mode in MODES), ("Ladders", "DISABLED")]
    },
    "in-a-subprocess": {"id": f"{BATCHED}:Ladders", "parallel": "process"},
    "wrapped": {
        "id": f"{BATCHED}:ladders",
        "kwargs": {"mode": "NEXT_STEP"},
        "wrappers": "gymnasium.wrappers.vector:RecordEpisodeStatistics",
    },
}
"""One task with a time limit of 4, through every kind and in every autoreset mode."""
every_ladder = pytest.mark.parametrize("ladder", LADDERS.values(), ids=LADDERS)
BATCHES = {name: keys for name, keys in LADDERS.items() if name not in KINDS}
every_batch = pytest.mark.parametrize("ladder", BATCHES.values(), ids=BATCHES)


@pytest.fixture(autouse=True)
def in_the_repository(monkeypatch):
    monkeypatch.chdir(ROOT)


def two(name, kind, **keys):
    env_id = name if ":" in name else f"{ENVS}:{name}"
    return open_vec_env(Factory.of(EnvConfig(id=env_id, **kind, **keys)), 2)


@every_ladder
def test_every_row_is_a_transition_and_a_time_limit_keeps_the_last_observation(ladder):
    metrics = {"age": "sum", "kpi.high": {"missing": 0}}
    with collecting(3, metrics=metrics, **ladder) as (collector, collect):
        whole = joined([collect(7) for _ in range(6)], axis=0)
        outcomes = collector.take_outcomes()
    seen, following = whole["observation"], whole["next_observation"]
    age, top = seen["observation.age"], seen["observation.rest.0"]
    np.testing.assert_equal(following, seen | {"observation.age": age + 1})
    np.testing.assert_equal(whole["reward"], age + 1 + whole["action"][..., 0])
    np.testing.assert_equal(whole["first"], age == 0)
    np.testing.assert_equal(whole["terminated"], age + 1 == top)
    ended = age + 1 == np.minimum(top, 4)
    np.testing.assert_equal(age[1:], np.where(ended, 0, age + 1)[:-1])
    assert (ended & ~whole["terminated"]).any() and whole["terminated"].any()
    assert len(np.unique(seen["observation.rest.1"])) == whole["first"].sum()

    assert collector.step == age.size and collector.episodes == len(outcomes) >= ended.sum()
    for outcome in outcomes:
        ages = sum(range(outcome["frames"] + 1))
        assert 2 <= outcome["frames"] <= 4 and 0 <= outcome["reward"] - ages <= outcome["frames"]
        assert outcome["metrics"] == {"age": ages, "kpi.high": outcome["frames"] == 4}


@every_batch
def test_a_batch_goes_on_exactly_from_the_middle_of_a_segment(ladder):
    pauses = iter([False] * 5 + [True])
    with collecting(2, **ladder) as (saved, collect), collecting(2, **ladder) as (restored, again):
        collect(30)
        assert collect(9, lambda: next(pauses)) is None
        state = array_trees.unpack(array_trees.pack(saved.state()))
        assert restored.load(state, lambda: None) == set()
        assert not any(env.get("draws_unseeded") for env in state["lanes"])
        np.testing.assert_equal([again(9), again(20)], [collect(9), collect(20)])
        assert restored.take_outcomes() == saved.take_outcomes() != []


@every_batch
def test_a_played_episode_of_a_batched_simulator_depends_on_its_seed_alone(ladder):
    specs = [EpisodeSpec(1), EpisodeSpec(4), EpisodeSpec(3)]
    with open_vec_env(Factory.of(EnvConfig(**ladder, metrics="age")), 2) as envs:
        player = Player(RandomPolicy(envs.spaces), envs.spaces, False, 9, True)
        episodes = list(player.play(envs, specs))
        np.testing.assert_equal(list(player.play(envs, specs[::-1]))[::-1], episodes)
    for episode in episodes:
        steps, top = episode["steps"], episode["steps"]["observation.rest.0"][0]
        assert steps["observation.age"].tolist() == list(range(min(top, 4) + 1))
        assert (steps["terminated"][-1], steps["truncated"][-1]) == (top <= 4, top >= 4)
        assert episode["outcome"]["metrics"] == {"age": min(top, 4)}


@every_kind
def test_an_action_is_repeated_up_to_the_time_limit_and_nothing_resets_by_itself(kind):
    with two("Constant", kind, kwargs={"ending": ""}, action_repeat=2, time_limit=3) as envs:
        assert envs.time_limit() == 3 and envs.spaces.action.n == 2
        assert envs.reset([7, 8])["observation"].tolist() == [[1], [1]]
        first = envs.step(STAY)
        assert (first.reward.tolist(), first.frames.tolist(), first.ended) == ([2, 2], [2, 2], [])
        last = envs.step(STAY[:1], [1])
        assert (last.reward.tolist(), last.frames.tolist(), last.ended) == ([1], [1], [0])
        assert (last.terminated.tolist(), last.truncated.tolist()) == ([False], [True])
        assert envs.outcomes([1]) == [{"seed": 8, "reward": 3, "frames": 3, "metrics": {}}]


@every_kind
def test_each_environment_has_its_own_task(kind):
    with two("Targets", kind) as envs:
        assert envs.spaces.tasks == 2
        envs.set_tasks([1, 0])
        envs.reset([1, 1])
        assert envs.step(np.float32([[0.5], [0.25]])).reward.tolist() == [0.5, -0.25]


@pytest.mark.parametrize("name", ["serial", "thread", "interpreter", "shared-process"])
def test_calls_reach_each_environment_and_are_repeated_at_their_steps(name):
    factory = Factory.of(EnvConfig(id="tests.support.hooks:WindyWalk", **KINDS[name]))
    with open_vec_env(factory, 2) as envs:
        assert envs.call("gust", [0.25]) == [0.25, 0.25]
        envs.reset([1, 2])
        envs.step(STAY)
        assert envs.call("gust", [0.5]) == [0.75, 0.75]
        reward, states = envs.step(STAY).reward, envs.state()

        envs.call("gust", [-0.75])  # as they were built
        envs.repeat_calls([("gust", [0.25]), ("gust", [0.5])], states)
        envs.reset([1, 2])
        envs.step(STAY)
        assert envs.step(STAY).reward.tolist() == reward.tolist()


@every_kind
def test_a_played_episode_does_not_depend_on_the_kind_or_on_its_batch(kind):
    def played(envs, specs):
        return list(
            Player(RandomPolicy(envs.spaces), envs.spaces, False, 9, True).play(envs, specs)
        )

    specs = [EpisodeSpec(1), EpisodeSpec(2, max_frames=4), EpisodeSpec(3)]
    keys = {"metrics": {"left": "sum"}}
    with two("Walk", kind, **keys) as envs, two("Walk", SERIAL, **keys) as alone:
        np.testing.assert_equal(played(envs, specs), [played(alone, [s])[0] for s in specs])


@every_kind
@pytest.mark.parametrize("name", ["Walk", "SavingWalk"], ids=["by-replay", "by-set-state"])
def test_a_collector_that_is_restored_goes_on_as_the_one_that_was_saved(kind, name):
    def collect(collector, length):
        return collector.collect(policy, length, lambda: False)

    with two(name, SERIAL) as original, two(name, kind) as envs:
        policy, saved, restored = (
            RandomPolicy(envs.spaces),
            Collector(original, 0, 0),
            Collector(envs, 0, 0),
        )
        collect(saved, 3)
        saved.assign([None, 0])  # this starts a new episode, so the two are of unequal length
        collect(saved, 4)
        state = array_trees.unpack(array_trees.pack(saved.state()))
        assert [trace["length"] for trace in state["tapes"]] == [7, 4]
        assert restored.load(state, lambda: None) == set()
        np.testing.assert_equal(collect(restored, 40), collect(saved, 40))
        assert restored.take_outcomes() == saved.take_outcomes() != []


def resumed_beside_an_error(kind, brittle, times):
    """The next segments of a saved collector and a restored one, where one replay raises."""

    def collect(collector):
        return collector.collect(RandomPolicy(original.spaces), 5, lambda: False)

    with two("BrittleWalk", SERIAL, kwargs={"seed": 0, "times": 0}) as original:
        collect(saved := Collector(original, 0, 0))
        state = array_trees.unpack(array_trees.pack(saved.state()))
        kwargs = {"seed": state["lanes"][brittle]["seed"], "times": times}
        with two("BrittleWalk", kind, kwargs=kwargs) as envs:
            [reason] = (restored := Collector(envs, 0, 0)).load(state, lambda: None)
            assert "did not repeat an episode" in reason
            return collect(saved), collect(restored)


@every_kind
@pytest.mark.parametrize(("brittle", "other"), [(0, 1), (1, 0)])
def test_only_the_episode_whose_replay_raises_starts_anew(kind, brittle, other):
    saved, restored = resumed_beside_an_error(kind, brittle, times=100)
    assert np.flatnonzero(restored["first"][0]).tolist() == [brittle]
    assert restored["reward"][:, other].tolist() == saved["reward"][:, other].tolist()


def test_all_episodes_start_anew_if_an_error_in_a_replay_does_not_come_again():
    _, restored = resumed_beside_an_error(SERIAL, 0, times=1)
    assert restored["first"][0].all()


@every_kind
def test_the_files_that_an_environment_reads_are_reported(kind, tmp_path):
    (table := tmp_path / "table.txt").write_text("1")
    with two("tests.support.hosts:Priced", kind, kwargs={"path": str(table)}) as envs:
        envs.reset([1, 2])
        assert str(table) in envs.accesses()["read"]


@every_kind
def test_an_error_names_its_episode_and_hides_variables_and_the_others_go_on(kind, monkeypatch):
    monkeypatch.setenv("DATABASE", "postgres://me:hunter2@inside/sim")
    with two("Faulty", kind, kwargs={"fault": "raise", "secret": "${env:DATABASE}"}) as envs:
        envs.reset([4, 5])
        message = r"(?s)at frame 20 of the episode with seed 4:.*cannot reach \$\{env:DATABASE\}$"
        with pytest.raises(EnvError, match=message):
            for _ in range(20):
                envs.step(STAY)
        assert envs.reset([6], [1])["observation"][0, 1] == 0
        assert [outcome["seed"] for outcome in envs.outcomes()] == [4, 6]


@every_kind
def test_an_observation_that_is_not_finite_names_its_episode(kind):
    with two("Walk", kind, wrappers=f"{ENVS}:BlindOnOddSeeds") as envs:
        envs.reset([2], [0])
        with pytest.raises(NonFiniteError, match=r"with seed 3: observation\[0\] is nan"):
            envs.reset([2, 3])


@every_kind
def test_other_spaces_are_refused(kind):
    with two("Walk", kind) as envs, two("Targets", SERIAL) as other:
        envs.require_spaces(envs.spaces, "the run")
        with pytest.raises(InputError, match="does not fit the run: its observation"):
            envs.require_spaces(other.spaces, "the run")


@every_subprocess_kind
def test_a_crash_says_how_the_process_ended(kind):
    with two("Faulty", kind, kwargs={"fault": "die"}, max_restarts=0) as envs:
        envs.reset([4, 5])
        with pytest.raises(EnvError, match=r"The subprocess of .*Faulty ended: exit code 7\.$"):
            for _ in range(20):
                envs.step(STAY)


@every_subprocess_kind
def test_a_hang_shows_its_stack_and_is_ended(kind, capfd):
    before = set(psutil.Process().children())
    with pytest.raises(StallError), contextlib.ExitStack() as stack:
        envs = stack.enter_context(two("Faulty", kind, kwargs={"fault": "hang"}))
        envs.reset([4, 5])
        for _ in range(19):
            envs.step(STAY)
        children = set(psutil.Process().children()) - before
        with Watchdog(1, "It"):
            envs.step(STAY)
    assert re.search(r'environments.py", line \d+ in step', capfd.readouterr().err)
    assert len(children) == 2 and not any(child.is_running() for child in children)
