"""What becomes of a clone once training starts."""

import numpy as np
import pytest

from rollyard.agents.off_policy.scaling import stored_reward_scale
from rollyard.core.seeds import generator
from rollyard.tasks.records import array_trees
from tests.agents.test_off_policy import train
from tests.support.pipelines import DQN, PPO, SAC, config_of, trainer_for

POLE = "env.id=CartPole-v1"


def narrow_episode(size, controller):
    """Its states lie much closer together than those that the agent will come to."""
    seen = generator(0).normal(0, 0.1, (501, size)).astype(np.float32)
    steps = {"reward": np.ones(500), "terminated": np.zeros(500, bool)}
    return steps | {"observation": seen, "action": controller(seen[:-1])}


LEANING = narrow_episode(4, lambda x: np.int64(x[:, 2] + x[:, 3] > 0.1))
SWINGING = narrow_episode(3, lambda x: 2 * np.tanh(5 * x[:, 1:2]))


def deviation(trainer, collector, episode):
    """The mean distance of the policy's actions from the episode's."""
    action, _ = trainer.policy().act({"observation": episode["observation"][:-1]}, {}, None, True)
    return np.abs(collector.envs.spaces.actions.to_env(action) - episode["action"]).mean()


@pytest.mark.parametrize(
    ("sources", "episode", "most"),
    [
        ([*SAC, "agent={gradient_steps: 64, batch_size: 32}"], SWINGING, 0.5),
        ([*DQN, POLE, "agent={gradient_steps: 64, batch_size: 32}"], LEANING, 0.1),
        ([*PPO, POLE], LEANING, 0.1),
    ],
    ids=["sac", "dqn", "ppo"],
)
def test_the_first_updates_do_not_undo_a_clone(sources, episode, most):
    with trainer_for("agent={imitate: 600, net_arch: [32]}", base=sources) as (trainer, collector):
        trainer.add_demonstration(episode)
        trainer.imitate(lambda: None)
        cloned, deviations = array_trees.pack(trainer.weights()), []
        for steps in range(64, 900, 64):
            train(trainer, collector, steps)
            deviations.append(deviation(trainer, collector, episode))
        assert array_trees.pack(trainer.weights()) != cloned
    assert max(deviations) < most


def test_the_clone_acts_fades_and_is_dropped_alike_in_a_trainer_that_is_resumed_anywhere():
    """It acts for 4 updates and is dropped after 40. A burst has 3."""
    sources = [*DQN, POLE, "agent={imitate: 4, train_freq: 2}"]
    config, histories = config_of(*sources), []
    for resumes in (False, True):
        with trainer_for(base=sources) as (trainer, collector):
            trainer.add_demonstration(LEANING)
            trainer.imitate(lambda: None)
            histories.append([trainer.weights()["q.0.kernel"]])
            for steps in range(9, 140, 8):
                train(trainer, collector, steps)
                histories[-1].append(trainer.weights()["q.0.kernel"])
                if resumes:
                    old, saved = trainer, array_trees.pack([trainer.weights(), trainer.state()])
                    trainer = config.agent.trainer(old._spaces, collector, 0, config.steps)
                    trainer.load(*array_trees.unpack(saved))
                    trainer.replay.restore(*next(old.replay.pieces(old.replay.span, 2**20)))
                    trainer.add_demonstration(LEANING)
            assert trainer.state()["clone"] is None
    np.testing.assert_array_equal(*histories)
    clone, after_3_updates, after_6_updates, *_ = histories[0]
    assert np.array_equal(clone, after_3_updates) and not np.array_equal(clone, after_6_updates)


def test_the_clone_acts_in_place_of_random_play_until_learning_starts():
    sources = [*DQN, POLE, "agent={imitate: 20, learning_starts: 500, exploration_final_eps: 0}"]
    with trainer_for(base=sources) as (trainer, collector):
        trainer.add_demonstration(LEANING)
        trainer.imitate(lambda: None)
        train(trainer, collector, 130)
        [(_, rows)] = trainer.replay.pieces(trainer.replay.span, 2**20)
        seen = trainer.replay.take("observation", np.arange(len(rows["first"])))
        following = trainer.replay.following(taken := np.arange(len(seen)))
        wanted, _ = trainer.policy().act({"observation": seen}, {}, None, True)
    has_step = following > taken
    assert has_step.sum() > 100 and np.array_equal(
        rows["action"][following[has_step]], wanted[has_step]
    )


def test_after_a_warm_start_the_demonstrations_returns_fit_the_atoms_and_count_once():
    """The source has seen no return near the 1,000 of these. Its observations' scale is kept."""
    rich = SWINGING | {"reward": np.full(500, 10.0)}
    with trainer_for(base=SAC) as (trainer, _):
        trainer.prefill(SWINGING)
        source = trainer.weights()
    with trainer_for(base=SAC) as (trainer, _):
        trainer.load(source, None)
        trainer.add_demonstration(rich | {"observation": rich["observation"] + 1})
        warm, state = trainer.weights(), trainer.state()
    assert stored_reward_scale(warm) >= 1000 / 5 > 5 * stored_reward_scale(source)
    np.testing.assert_array_equal(warm["observation.mean"], source["observation.mean"])
    with trainer_for(base=SAC) as (trainer, _):
        trainer.load(warm, state)
        trainer.add_demonstration(rich)
        np.testing.assert_equal(trainer.weights(), warm)
