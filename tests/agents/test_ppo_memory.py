"""PPO with `agent.memory`: learning sees the very states that acting had."""

import numpy as np
import pytest

import rollyard
from rollyard.agents.ppo import trainer as ppo
from rollyard.agents.ppo.memory import shuffled_sequences
from rollyard.agents.ppo.networks import MEMORY
from tests.support.pipelines import ENVS, PPO, config_of, trainer_for

GRU = "agent={memory: gru, memory_size: 8, sequence_length: 4}"


@pytest.mark.parametrize("observation", ["vector", "image"])
def test_the_ratio_is_one_before_the_first_step_although_episodes_restart(observation):
    """Episodes take six steps, so they end inside sequences, and span segments."""
    env = f"env={{id: '{ENVS}:Spaced', kwargs: {{observation: {observation}}}}}"
    once = "agent={batch_size: 64, n_epochs: 1, clip_range: 1e-5, learning_rate: 0.03}"
    with trainer_for(env, GRU, once) as (trainer, _):
        assert [trainer.advance(bool)["clip_fraction"] for _ in range(4)] == [0] * 4


def test_at_a_time_limit_the_last_observation_is_valued_with_its_own_episodes_memory(monkeypatch):
    seen, advantages = [], ppo.advantages
    monkeypatch.setattr(ppo, "advantages", lambda *given: seen.append(given) or advantages(*given))
    raw = "agent.normalize_observations=false"
    with trainer_for("env={id: CartPole-v1, time_limit: 5}", GRU, raw) as (trainer, collector):
        collect, segments = collector.collect, []
        collector.collect = lambda *given: segments.append(collect(*given)) or segments[-1]
        networks, weights = trainer._networks, trainer.weights()
        trainer.advance(bool)
    [(_, value, next_value, *_)], [segment] = seen, segments
    critic = networks.critic.bind(weights)
    step = ppo.policy_of(networks, weights, is_collecting=True)
    state, expected = step.initial_state(4), []
    for rows in [
        *segment["observation"]["observation"][:5],
        segment["next_observation"]["observation"][4],
    ]:
        expected.append(critic({"vector": rows} | state))
        _, state = step.act({"observation": rows}, state, None, True)
    assert segment["first"][5].all() and state[MEMORY["critic"]].any()
    np.testing.assert_allclose([*value[:5], next_value[4]], expected, atol=1e-6)
    assert not np.allclose(next_value[4], value[5], atol=1e-3)


@pytest.mark.parametrize(("memory", "least", "most"), [("GRU", 0.95, 1), ("", 0.3, 0.7)])
def test_only_memory_carries_a_cue(memory, least, most):
    env = "env={id: 'examples.memory:Cue', count: 16}"
    with trainer_for(env, GRU, f"agent.memory={memory}", "agent.learning_rate=0.01") as both:
        trainer, collector = both
        for _ in range(25):
            collector.take_outcomes()
            trainer.advance(bool)
    assert least <= np.mean([outcome["reward"] for outcome in collector.take_outcomes()]) <= most


def test_a_sequence_follows_one_environment_or_goes_on_at_the_start_of_another():
    rows = shuffled_sequences(np.random.default_rng(3), (10, 3), 4)
    assert len(set(rows)) == len(rows) == 28
    time, env = np.divmod(rows.reshape(-1, 4), 3)
    follows = (np.diff(time) == 1) & (np.diff(env) == 0)
    assert (follows | (time[:, 1:] == 0)).all() and not follows.all()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("agent.batch_size=30", "agent.batch_size: 30 steps are no whole number of sequences"),
        ("agent.imitate=5", "agent.imitate: clones single steps"),
        ("agent.memory=lstm", "agent.memory: .*gru"),
        ("train.resources.ranks=4 agent.batch_size=24", "cannot share the 6 sequences"),
        ("agent.net_arch.qf=[8]", "agent.net_arch.qf: unknown key"),
        ("agent.net_arch.vf=[0]", "agent.net_arch.vf.0: .*greater than 0"),
        ("agent.net_arch=[8,0]", "agent.net_arch.1: .*greater than 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(given, message):
    with pytest.raises(rollyard.InputError, match=message):
        config_of(*PPO, GRU, *given.split())


def test_actor_and_critic_may_have_different_sizes():
    with trainer_for("agent.net_arch={pi: [], vf: [5, 7]}") as (trainer, _):
        trainer.advance(bool)
        widths = {name: len(x) for name, x in trainer.weights().items() if name.endswith(".bias")}
    assert widths == {"action.bias": 3, "critic_0.bias": 5, "critic_1.bias": 7, "value.bias": 1}
