"""What `load_policy` gives, beyond acting on one observation."""

import gymnasium as gym
import numpy as np
import pytest

import rollyard
from tests.support.environments import Spaced
from tests.support.pipelines import DQN, ENVS, PPO, SAC

KWARGS = {"observation": "nested", "action": "discrete", "mask": [1, 1, 0]}
SHORT = ["prefill.steps=20", "evaluate={every: 1e6, episodes: 1}", "rollout.episodes=1"]


class Paying(gym.Env):
    observation_space = gym.spaces.Discrete(1)

    def __init__(self, discrete=False):
        self.action_space = gym.spaces.Discrete(2) if discrete else gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 50 + 20 * self.np_random.normal(), True, False, {}


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    env = [f"env.id={ENVS}:Spaced", f"env.kwargs={KWARGS}", "env.action_mask=legal.now"]
    agent = "agent={memory: gru, memory_size: 4}"
    return rollyard.run(
        *PPO, *SHORT, *env, agent, "steps=300", store=tmp_path_factory.mktemp("gru")
    )


def test_a_batch_acts_as_its_rows_do_alone_and_forgets_where_episodes_start(recurrent):
    policy = rollyard.load_policy(recurrent.snapshot)
    assert (policy.run, policy.step, policy.version) == (recurrent.run, 300, None)
    assert policy.weights_sha256 == recurrent.weights_sha256
    envs = gym.vector.SyncVectorEnv([lambda: Spaced(**KWARGS)] * 3)
    observations, _ = envs.reset(seed=0)
    state, alone = None, [None] * 3
    for starts in ([0, 0, 0], [0, 0, 0], [0, 1, 0], [0, 0, 0]):
        rows = list(gym.vector.utils.iterate(envs.observation_space, observations))
        listed, _ = policy.act_batch(rows, state, episode_starts=starts)
        actions, state = policy.act_batch(observations, state, episode_starts=starts)
        for index, row in enumerate(rows):
            action, alone[index] = policy.act(row, None if starts[index] else alone[index])
            assert action == actions[index] == listed[index]
            own = alone[index].arrays["memory"][0]
            np.testing.assert_allclose(state.arrays["memory"][index], own, atol=1e-5)
        assert actions in envs.action_space
        observations, *_ = envs.step(actions)
    with pytest.raises(rollyard.InputError, match="state is not that of 2 observations"):
        policy.act_batch(rows[:2], state)
    with pytest.raises(rollyard.InputError, match="this is no batch of Dict"):
        policy.act_batch(np.zeros(3))


def test_probabilities_are_those_of_sampling_and_follow_the_memory(recurrent):
    policy = rollyard.load_policy(recurrent.snapshot, deterministic=False, seed=0)
    observation, _ = Spaced(**KWARGS).reset(seed=0)
    chances = policy.probabilities(observation)
    actions = np.concatenate([policy.act_batch([observation] * 8)[0] for _ in range(250)])
    shares = np.bincount(actions - policy.action_space.start, minlength=3) / len(actions)
    assert chances[2] == 0 and shares == pytest.approx(chances, abs=0.04)
    _, state = policy.act(observation)
    assert policy.probabilities(observation, state)[0] != chances[0]
    assert policy.value(observation, state) != policy.value(observation)


def test_the_value_is_in_the_units_of_the_reward(store):
    agent = "agent={learning_rate: 0.03, vf_coef: 1}"
    summary = rollyard.run(
        *PPO, *SHORT, f"env.id={__name__}:Paying", agent, "steps=3e3", store=store
    )
    policy = rollyard.load_policy(summary.snapshot)
    assert policy.value(0) == pytest.approx(50, abs=4)
    with pytest.raises(rollyard.InputError, match="continuous, so no action has a probability"):
        policy.probabilities(0)


@pytest.mark.parametrize("agent", [SAC, DQN], ids=["sac", "dqn"])
def test_an_off_policy_value_is_in_those_units_too(store, agent):
    env = f"env={{id: '{__name__}:Paying', kwargs: {{discrete: {agent is DQN}}}}}"
    fast = "agent={learning_rate: 0.02, final_learning_rate: 0, gradient_steps: 32, batch_size: 32}"
    summary = rollyard.run(*agent, *SHORT, env, fast, "steps=1000", store=store)
    policy = rollyard.load_policy(summary.snapshot)
    assert policy.value(0) == pytest.approx(50, abs=5)
    if agent is DQN:
        assert policy.probabilities(0)[policy.act(0)[0]] == pytest.approx(1 - 0.05 / 2)
        assert policy.probabilities(0).sum() == pytest.approx(1)


def test_an_agent_without_a_critic_says_so(unbroken):
    with pytest.raises(rollyard.InputError, match="toy gives no probabilities or values"):
        rollyard.load_policy(unbroken.snapshot).value([0, 0])
