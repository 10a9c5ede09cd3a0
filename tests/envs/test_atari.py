"""Atari's preset, the ids that a package registers, and arguments that have to be tuples."""

import gymnasium as gym
import numpy as np
import pytest

from rollyard import InputError
from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.core.errors import EnvError
from rollyard.envs.collector import Collector
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.player import EpisodeSpec, Player
from rollyard.envs.vec_env import open_vec_env
from tests.support.pipelines import built_env, config_of


def test_an_episode_is_a_whole_game_with_its_raw_score():
    env = config_of("atari", "env.id=ale_py:SpaceInvadersNoFrameskip-v4").env
    with open_vec_env(Factory.of(env), 1) as envs:
        assert envs.spaces.images["observation"].shape == (84, 84, 4)
        player = Player(RandomPolicy(envs.spaces), envs.spaces, False, 27_000, record=True)
        [episode] = player.play(envs, [EpisodeSpec(0)])
    game = built_env(env)
    game.reset(seed=0)
    rewards = [game.step(action)[1] for action in episode["steps"]["action"]]
    assert game.unwrapped.ale.game_over() and max(rewards) > 1
    assert episode["outcome"]["reward"] == sum(rewards)


@pytest.mark.parametrize("parallel", ["none", "process"])
def test_learning_takes_each_lost_life_for_a_termination_also_after_a_resume(parallel):
    factory = Factory.of(config_of("atari", f"env.parallel={parallel}").env)
    with open_vec_env(factory, 1) as envs:
        policy, collector = RandomPolicy(envs.spaces), Collector(envs, 0, 0)
        before = collector.collect(policy, 70, lambda: False)
        state, collector = collector.state(), Collector(envs, 0, 0)
        assert collector.load(state, lambda: None) == set()
        after = collector.collect(policy, 330, lambda: False)
    first, terminated = (np.append(before[key], after[key]) for key in ("first", "terminated"))
    length = np.flatnonzero(first)[1]
    assert before["terminated"].any()
    assert terminated[:length].sum() == 5 and terminated[length - 1]
    assert collector.take_outcomes()[0]["frames"] == length


def test_a_key_for_lives_that_the_environment_lacks_is_refused():
    with open_vec_env(Factory.of(EnvConfig(id="CartPole-v1", lives="hearts")), 1) as envs:
        envs.reset([0])
        with pytest.raises(EnvError, match=r"env\.lives names hearts"):
            envs.step(np.zeros(1, int))


def test_a_game_with_sticky_actions_resumes_exactly():
    factory = Factory.of(config_of("atari", "env.id=ale_py:ALE/Pong-v5").env)
    with open_vec_env(factory, 1) as envs, open_vec_env(factory, 1) as new_envs:
        policy, collectors = RandomPolicy(envs.spaces), [Collector(envs, 0, 0)]
        collectors[0].collect(policy, 40, lambda: False)
        collectors.append(Collector(new_envs, 0, 0))
        assert collectors[1].load(collectors[0].state(), lambda: None) == set()
        unbroken, resumed = (one.collect(policy, 40, lambda: False) for one in collectors)
    np.testing.assert_equal(resumed, unbroken)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("ALE/Pong-v5", "ale_py"),
        ("BreakoutNoFrameskip-v4", "ale_py"),
        ("MiniGrid-Empty-8x8-v0", "minigrid"),
    ],
)
def test_an_id_without_its_module_gets_the_hint(name, module, monkeypatch):
    monkeypatch.setattr(gym.envs.registration, "registry", {})  # another test may have imported it
    with pytest.raises(InputError, match=f"Write env.id={module}:{name}"):
        Factory.of(EnvConfig(id=name))


def test_an_argument_that_has_to_be_a_tuple_becomes_one():
    wrappers = [
        {"id": "gymnasium.wrappers:ResizeObservation", "kwargs": {"shape": [20, 10]}},
        {"id": "gymnasium.wrappers:ReshapeObservation", "kwargs": {"shape": [20, 30]}},
    ]
    config = EnvConfig(id="ale_py:ALE/Pong-v5", kwargs={"frameskip": [2, 5]}, wrappers=wrappers)
    assert built_env(config).reset(seed=0)[0].shape == (20, 30)
