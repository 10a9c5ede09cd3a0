import gymnasium as gym
import numpy as np
import pytest

from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.envs.collector import Collector
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.player import EpisodeSpec, Player
from rollyard.envs.portable.runner import EpisodeMetrics
from rollyard.envs.vec_env import open_vec_env
from tests.support.environments import Walk
from tests.support.pipelines import ENVS


def play(count=1, seeds=range(1, 8), **keys):
    with open_vec_env(Factory.of(EnvConfig(**{"id": f"{ENVS}:Walk", **keys})), count) as envs:
        spaces = envs.spaces
        return list(
            Player(RandomPolicy(spaces), spaces, False, 1000, True).play(
                envs, map(EpisodeSpec, seeds)
            )
        )


def test_an_id_registered_in_this_process_reaches_a_subprocess(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Mine-v0", lambda: Walk(length=4))
    monkeypatch.setitem(gym.registry, "Mine-v0", spec)
    assert play(id="Mine-v0", parallel="process")[0]["outcome"]["frames"] == 4


CLASSIC = [name for name, x in gym.registry.items() if "classic_control" in str(x.entry_point)]


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("name", CLASSIC)
def test_a_classic_control_task_is_built_once_and_plays_as_if_new(name, monkeypatch):
    made, make = [], gym.make
    monkeypatch.setattr(gym, "make", lambda *a, **k: made.append(a) or make(*a, **k))
    reused = play(seeds=range(3), id=name, time_limit=20)
    assert len(made) == 1
    np.testing.assert_equal(reused, [play(seeds=[n], id=name, time_limit=20)[0] for n in range(3)])


def test_wrappers_apply_in_order_with_their_arguments():
    wrappers = [f"{ENVS}:Bonus", {"id": f"{ENVS}:Bonus", "kwargs": {"amount": 10}}]
    wrapped, plain = play(wrappers=wrappers)[0]["steps"], play()[0]["steps"]
    np.testing.assert_allclose(wrapped["reward"], plain["reward"] + 11)


def test_a_repeated_action_adds_up_rewards_and_stops_at_the_end():
    [episode] = play(
        seeds=[1], id=f"{ENVS}:Constant", kwargs={"ending": "truncated"}, action_repeat=2
    )
    assert episode["steps"]["reward"].tolist() == [2, 2, 1] and episode["outcome"]["frames"] == 5


def test_a_time_limit_replaces_a_registered_one():
    [episode] = play(seeds=[1], id="Pendulum-v1", time_limit=250)
    assert episode["outcome"]["frames"] == 250 and not episode["capped"]


def test_a_segment_has_no_reset_rows_and_keeps_true_last_observations(monkeypatch):
    def into_one_buffer(env):
        buffer = env.__dict__.setdefault("buffer", np.zeros(2, np.float32))
        buffer[:] = env.x, env.age
        return buffer

    monkeypatch.setattr(Walk, "observe", into_one_buffer)
    config = EnvConfig(id=f"{ENVS}:Walk", kwargs={"length": 3})
    with open_vec_env(Factory.of(config), 2) as envs:
        spaces = envs.spaces
        segment = Collector(envs, 0, 0).collect(RandomPolicy(spaces), 5, lambda: False)
    assert segment["observation"]["observation"][:, 0, 1].tolist() == [0, 1, 2, 0, 1]
    assert segment["next_observation"]["observation"][:, 0, 1].tolist() == [1, 2, 3, 1, 2]
    assert segment["first"][:, 0].tolist() == [True, False, False, True, False]
    assert not segment["terminated"].any()


def tally_of(metrics):
    return EpisodeMetrics(
        Factory.of(EnvConfig(id="CartPole-v1", metrics=metrics)).runner_settings().metrics
    )


def test_infinity_is_a_value_and_missing_stands_only_for_a_key_that_never_came():
    tally = tally_of(
        {
            "cost": "mean",
            "seen": {"reduce": "min", "missing": 0},
            "success": {"missing": False},
            "arrival": {"missing": np.inf},
            "undefined": {"reduce": "sum", "missing": 0},
        }
    )
    tally.add({"cost": np.inf, "seen": 3, "undefined": np.inf})
    tally.add({"cost": 1, "undefined": -np.inf})
    assert tally.reduced() == {"cost": np.inf, "seen": 3, "success": 0, "arrival": np.inf}


def test_info_values_are_reduced_over_the_frames_that_have_them():
    tally = tally_of({how: how for how in ("last", "sum", "mean", "max", "min")} | {"never": "sum"})
    for value in (np.float32(4), None, True, float("nan"), np.array([7]), 2):
        tally.add(dict.fromkeys(("last", "sum", "mean", "max", "min"), value))
    assert tally.reduced() == {"last": 2, "sum": 14, "mean": 3.5, "max": 7, "min": 1}
