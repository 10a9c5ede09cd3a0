"""RL Zoo's keys and values point to their equivalents."""

import re

import pytest

from rollyard import InputError
from rollyard.tasks.config import rl_zoo
from rollyard.tasks.config.merging import leaves
from tests.support.pipelines import config_of


@pytest.mark.parametrize(
    ("override", "hint"),
    [
        ("n_envs=8", "n_envs: unknown key. Write env.count."),
        ("agent.n_envs=8", "agent.n_envs: unknown key. Write env.count."),
        ("env.n_envs=8", "env.n_envs: unknown key. Write env.count."),
        ("n_timesteps=!!float 1e5", "Write steps"),
        ("agent.policy_kwargs=dict(net_arch=[64])", "Write agent.net_arch"),
        ("CartPole-v1={n_envs: 8}", "Write env.id: CartPole-v1."),
        ("agent.learning_rate=lin_3e-4", "learning_rate=3e-4 and agent.final_learning_rate=0"),
        ("agent.clip_range=lin_0.2", "agent.clip_range=0.2 and agent.final_clip_range=0"),
        ("agent.gamma=lin_0.9", "no schedule: write agent.gamma=0.9"),
        ("agent.replay_buffer_class=HerReplayBuffer", "write agent.her=true"),
    ],
)
def test_a_key_or_value_of_the_zoo_gets_its_hint(override, hint):
    with pytest.raises(InputError, match=re.escape(hint)):
        config_of("cartpole", override)


def test_a_train_freq_in_episodes_gets_its_hint():
    with pytest.raises(InputError, match="It always counts steps"):
        config_of("dqn-cartpole", "agent.train_freq=[1, episode]")


def test_every_key_that_a_hint_names_exists():
    plain = config_of("cartpole").plain()
    known = {key for key, _ in leaves(plain)} | {f"env.{key}" for key in plain["env"]}
    known |= {key for key, _ in leaves(config_of("sac-pendulum").plain())}
    pattern = r"\b(?:agent|env|evaluate|snapshot|train)(?:\.\w+)+"
    assert set(re.findall(pattern, " ".join(rl_zoo._KEYS.values()))) - known == set()
