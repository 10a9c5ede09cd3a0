"""Hindsight goals and demonstrations, in the replay and in SAC and DQN."""

import sys

import gymnasium as gym
import numpy as np
import pytest

import rollyard
from rollyard.agents.replay.buffer import Replay
from rollyard.agents.replay.hindsight import sample_hindsight
from rollyard.core.errors import InputError
from rollyard.core.protocols import GoalOutcomes
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.goals import ACHIEVED, DESIRED
from rollyard.envs.vec_env import open_vec_env
from rollyard.tasks.training import rank_trainer
from tests.support.pipelines import DQN, SAC, trainer_for

LAYOUT = dict.fromkeys([ACHIEVED, DESIRED, "action"], ((), np.dtype(int)))
BITS = ("env={id: BitFlipping-v0, kwargs: {n_bits: 4}}", "agent.her=true")
LINE = "tests.support.goals:Line"


def walked(goal, ends_early=False):
    """Two environments go from 0 to 3 and from 10 to 13, and then begin other episodes."""
    replay, places = Replay(LAYOUT, 100), np.array([[0, 10], [1, 11], [2, 12], [50, 60]])
    goals = np.broadcast_to([goal, goal + 10], places.shape)
    replay.add_segment(
        {
            "observation": {ACHIEVED: places, DESIRED: goals},
            "next_observation": {ACHIEVED: places + 1, DESIRED: goals},
            "action": places,
            "reward": (places + 1 == goals) - 1.0,
            "first": places % 10 == 0,
            "terminated": (places % 10 == 2) & ends_early,
        }
    )
    return replay


def drawn(replay, n_steps=1, knows_ends=False):
    """The first environment's first episode, as (place, goal): (reward, discount, share)."""

    def compute(achieved, desired):
        is_there = achieved == desired
        return GoalOutcomes(is_there - np.float32(1), is_there if knows_ends else None)

    batch = sample_hindsight(replay, np.random.default_rng(0), 40_000, n_steps, 0.5, compute)
    place, goal = batch.observation[ACHIEVED], batch.observation[DESIRED]
    assert (batch.next_observation[DESIRED] == goal).all() and (batch.action == place).all()
    rows = np.stack([place, goal, batch.reward, batch.discount], axis=1)[place < 10]
    found, counts = np.unique(rows, axis=0, return_counts=True)
    assert len(found) == len(np.unique(rows[:, :2], axis=0))
    outcomes = {tuple(row[:2]): tuple(row[2:]) for row in found}
    return outcomes, (3 * counts / counts.sum()).tolist()


def test_four_in_five_goals_come_evenly_from_the_episodes_future():
    outcomes, shares = drawn(walked(goal=9))
    goals = {0: (1, 2, 3, 9), 1: (2, 3, 9), 2: (3, 9)}
    assert outcomes == {(x, g): (0 if g == x + 1 else -1, 0.5) for x in goals for g in goals[x]}
    assert shares == pytest.approx([*[0.8 / 3] * 3, 0.2, 0.4, 0.4, 0.2, 0.8, 0.2], abs=0.02)


def test_every_reward_of_n_steps_is_relabelled_and_a_reached_goal_ends_the_sum():
    going_on, ending = (drawn(walked(goal=9), 3, knows_ends)[0] for knows_ends in (False, True))
    assert [going_on[0, goal] for goal in (1, 2, 3, 9)] == [
        (reward, 1 / 8) for reward in (-0.75, -1.25, -1.5, -1.75)
    ]
    assert [ending[0, goal] for goal in (1, 2, 3, 9)] == [
        (0, 0),
        (-1, 0),
        (-1.5, 0),
        (-1.75, 1 / 8),
    ]


def test_an_end_is_undone_only_if_the_old_goal_caused_it():
    def compute(achieved, desired):
        return GoalOutcomes(np.zeros(len(achieved), np.float32), desired == 3)

    for goal, discounts in {3: {0, 1 / 8}, 9: {0}}.items():
        replay = walked(goal, ends_early=True)
        batch = sample_hindsight(replay, np.random.default_rng(0), 999, 3, 0.5, compute)
        assert set(batch.discount[batch.observation[ACHIEVED] == 0]) == discounts


@pytest.mark.parametrize(
    "keys",
    [{}, {"parallel": "process"}, {"python": sys.executable}],
    ids=["here", "process", "python"],
)
def test_an_environment_that_takes_one_goal_at_a_time_is_asked_wherever_it_runs(keys):
    with open_vec_env(Factory.of(EnvConfig(id=LINE, **keys)), 1) as envs:
        for count in (2, 3):  # two is also the size of a goal
            achieved = np.float32([[0, 0], [1, 0], [0.1, 1]])[:count]
            reward, terminated = envs.goal_outcomes(achieved, np.zeros_like(achieved))
            assert reward.tolist() == [0, -1, 0][:count] and terminated is None


def doubled(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


def without_a_method(env):
    env.unwrapped.compute_reward = None
    return env


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.id=Pendulum-v1", "agent.her: the observation must be a Dict whose achieved_goal"),
        (f"env.wrappers={__name__}:doubled", "a step paid -2, but compute_reward gives -1"),
        (f"env.wrappers={__name__}:without_a_method", "the environment has no compute_reward"),
        ("env.action_repeat=2", "leave env.action_repeat at 1"),
    ],
)
def test_an_environment_without_goals_or_with_other_rewards_is_refused(store, override, message):
    with pytest.raises(InputError, match=message):
        rollyard.run(*SAC, f"env.id={LINE}", "agent.her=true", override, store=store)
    assert not store.exists()


def test_a_fixed_goal_does_not_flatten_the_scale_of_relabelled_ones():
    with trainer_for(f"env.id={LINE}", "agent.her=true", base=SAC) as (trainer, _):
        achieved = np.random.default_rng(0).normal(size=(301, 2)).astype(np.float32)
        steps = {"action": np.zeros((300, 1)), "reward": np.zeros(300)}
        steps |= {"terminated": np.zeros(300, bool), DESIRED: np.zeros_like(achieved)}
        trainer.prefill(steps | {ACHIEVED: achieved})
        inputs = trainer._scaling.inputs.of({ACHIEVED: achieved, DESIRED: achieved})
    assert inputs["vector"].std(axis=0) == pytest.approx([1, 1, 2**0.5, 2**0.5], rel=0.1)


def test_half_of_every_batch_is_demonstrations_however_long_ago_they_were_given():
    with trainer_for("env.id=CartPole-v1", "agent.buffer_size=40", base=DQN) as (trainer, _):
        steps = {"observation": np.zeros((51, 4), np.float32), "reward": np.zeros(50)}
        steps |= {"terminated": np.zeros(50, bool)}
        trainer.add_demonstration(steps | {"action": np.ones(50, int)})
        for _ in range(3):
            trainer.prefill(steps | {"action": np.zeros(50, int)})
        actions = trainer._sample(np.random.default_rng(0), 64).action
    assert actions.reshape(8, 8).sum(axis=1).tolist() == [4] * 8


def flip_the_first(observation):
    return np.argmax(observation["achieved_goal"] != observation["desired_goal"])


def approach(observation):
    return np.clip(observation["desired_goal"] - observation["achieved_goal"], -1, 1)[:1]


@pytest.mark.parametrize(
    ("sources", "least_return"),
    [
        ([*DQN, *BITS, f"prefill.policy={__name__}:flip_the_first"], -1.6),
        pytest.param(
            [*SAC, f"env.id={LINE}", "agent.her=true", f"prefill.policy={__name__}:approach"],
            -3,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["dqn", "sac"],
)
def test_a_clone_with_goals_and_demonstrations_resumes_exactly(store, sources, least_return):
    def run(steps, name):
        more = ["agent={imitate: 500, net_arch: [32]}", "prefill.steps=300", "rollout.episodes=20"]
        more += ["agent={train_freq: 4, gradient_steps: 96}"]  # so the clone's warm-up ends
        return rollyard.run(*sources, *more, f"steps={steps}", store=store, name=name)

    clone = run(301, "resumed")
    assert clone.mean_return >= least_return > clone.baseline_return
    run(350, "resumed")
    resumed, whole = run(400, "resumed"), run(400, "whole")
    assert resumed.exact and resumed.weights_sha256 == whole.weights_sha256 != clone.weights_sha256


class Widening:
    def after_update(self, run):
        run.call_envs("widen", 100)


def test_a_hook_reaches_the_environment_that_computes_rewards(store, monkeypatch):
    paid, ask = [], rank_trainer.ask_for_outcomes
    monkeypatch.setattr(
        rank_trainer, "ask_for_outcomes", lambda *given: paid.append(ask(*given)) or paid[-1]
    )
    sources = [*SAC, f"env.id={LINE}", "agent.her=true", f"train.hooks={__name__}:Widening"]
    rollyard.run(*sources, "steps=170", store=store)
    assert paid[0].reward.min() == -1
    paid.clear()
    rollyard.run(*sources, "steps=240", store=store)
    assert paid and not any(outcomes.reward.any() for outcomes in paid)
