"""MLSH's schedule, what each level learns from, and what a user gets from a run."""

import itertools

import gymnasium as gym
import numpy as np
import pytest

import rollyard
from rollyard.agents.mlsh.learners import EnsembleLearner
from rollyard.agents.mlsh.losses import ensemble_loss
from rollyard.agents.mlsh.networks import MLSHActorCritic
from rollyard.core.errors import NonFiniteError
from tests.support.pipelines import ENVS, MLSH, command, config_of, curve, stored_run, trainer_for

TARGETS = [
    *MLSH,
    f"env={{id: '{ENVS}:Targets', count: 8, time_limit: null}}",
    "agent={num_groups: 4, num_rollouts: 40, macro_duration: 2, warmup_time: 3}",
    "agent={learning_rate: 0.01, master_n_epochs: 4, gamma: 0.5}",
    "steps=20_000",
    "evaluate={every: 20_000, episodes: 8, deterministic: true, adaptation: {iterations: 4}}",
]


def mlsh(*overrides):
    return trainer_for(*overrides, base=MLSH)


def step(trainer):
    return trainer.advance(lambda: False)


@pytest.fixture
def batches(monkeypatch):
    """What each ensemble was last given to learn from."""
    given, update = {}, EnsembleLearner.update

    def spy(learner, member, batch, rng):
        given[learner._name] = {"member": member, **batch}
        return update(learner, member, batch, rng)

    monkeypatch.setattr(EnsembleLearner, "update", spy)
    return given


def test_masters_warm_up_alone_and_are_then_replaced():
    changed, firsts = [], []
    with mlsh("agent={warmup_time: 2, train_time: 2}") as (trainer, _):
        for iteration in range(8):
            state, before = trainer.state(), trainer.weights()["subpolicies.actor.0.kernel"]
            step(trainer)
            changed.append((trainer.weights()["subpolicies.actor.0.kernel"] != before).any())
            if iteration % 4 == 0:
                assert not any(moment.any() for moment in state["master_moments"].values())
                firsts += list(state["masters"])
            else:  # a master that takes its favourite learns nothing from it
                assert (state["master_moments"]["steps"] == 2 * min(iteration % 4, 2)).all()
    assert changed == [False, False, True, True] * 2
    assert not any(np.array_equal(*pair) for pair in itertools.combinations(firsts, 2))


def test_staggered_groups_take_turns_and_each_keeps_its_task_for_a_cycle():
    settings = "agent={num_groups: 4, warmup_time: 3, stagger: true}"
    with mlsh("env.count=8", settings) as (trainer, collector):
        history = [(step(trainer)["joint_groups"], collector._tasks) for _ in range(40)]
    joint, tasks = map(np.array, zip(*history, strict=True))
    assert joint.tolist() == [0, 0, 0] + [1] * 37
    assert (tasks[:, ::2] == tasks[:, 1::2]).all()
    for group in range(4):
        switches = np.flatnonzero(np.diff(tasks[:, 2 * group])) + 1
        assert len(switches) and set(switches % 4) == {group}


def test_a_choice_ends_with_its_episode_and_earns_the_sum_of_its_rewards(batches):
    """Episodes of 7 steps and an iteration of 16 make choices of 4, 3, 4, 3 and 2 steps."""
    wrapper = f"env.wrappers=[{{id: '{ENVS}:Bonus', kwargs: {{amount: 100}}}}]"
    with mlsh(wrapper, "agent={gamma: 0, num_groups: 4}") as (trainer, _):
        step(trainer)
    assert (batches["master"]["target"] / 100).round().tolist() == [4, 3, 4, 3, 2] * 4
    assert batches["master"]["member"].tolist() == np.repeat(range(4), 5).tolist()


def test_an_overridden_choice_does_not_train_the_master(batches):
    with mlsh("agent={random_override: 0.5, num_rollouts: 400}") as (trainer, _):
        step(trainer)
    assert np.mean(batches["master"]["member"] < 0) == pytest.approx(0.5, abs=0.1)


def test_a_sampling_master_goes_on_learning_in_the_joint_phase():
    with mlsh("agent={warmup_time: 0, train_time: 2, sample_master: true}") as (trainer, _):
        assert {"master_entropy", "subpolicy_entropy"} <= step(trainer).keys()


def test_a_forced_subpolicy_is_all_that_learns():
    with mlsh("agent={force_subpolicy: 1, train_time: 5}") as (trainer, _):
        masters, before = trainer.state()["masters"], trainer.weights()
        assert step(trainer)["favourite_share"] == 1
        step(trainer)
    name = "subpolicies.actor.0.kernel"
    assert (trainer.weights()[name] != before[name]).any(axis=(1, 2)).tolist() == [False, True]
    assert trainer.state()["subpolicy_moments"]["steps"].tolist() == [[0], [4]]
    assert np.array_equal(trainer.state()["masters"], masters)


def test_padding_adds_nothing_however_unlikely_its_action():
    network = MLSHActorCritic(1, (), (1,))
    old = np.zeros((1, 5), np.float32)
    new = np.float32([[0, 0, 0, 0, 1]])  # the last is the log standard deviation
    batch = {"inputs": np.zeros((1, 2, 1), "f"), "numbers": np.float32([[[0], [99]]])}
    batch |= {"advantage": -np.ones((1, 2), "f"), "target": np.zeros((1, 2), "f")}
    loss, _ = ensemble_loss(network, 0.2, 0, batch | {"weight": np.float32([[1, 0]])}, old, new)
    assert float(loss) == pytest.approx(0.8)


def test_a_loss_that_overflows_is_named():
    with (
        mlsh(f"env.wrappers=[{{id: '{ENVS}:Bonus', kwargs: {{amount: 1.0e+30}}}}]") as (trainer, _),
        pytest.raises(NonFiniteError, match=r"master's loss became non-finite .*at step 64"),
    ):
        step(trainer)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    store = tmp_path_factory.mktemp("mlsh")
    return rollyard.run(*TARGETS, store=store, name="signs"), store


def test_each_subpolicy_takes_a_task_and_fresh_masters_find_it(trained):
    summary, store = trained
    [evaluation] = stored_run(store, "signs").evaluations().values()
    table = np.array([task.subpolicies for task in evaluation.score.tasks])
    assert (table.max(axis=1) > 8).all() and set(table.argmax(axis=1)) == {0, 1}
    for task in evaluation.score.tasks:
        assert [frames for frames, _ in task.curve] == [0, 80, 160, 240]
        assert task.curve[0][1] < 3 and task.mean_return > 8
    assert summary.mean_return > 8


def test_a_snapshot_acts_for_each_task_like_any_policy(trained):
    def action(**choice):
        policy = rollyard.load_policy("signs", store=trained[1], **choice)
        return policy.act(np.ones(1, np.float32), None)[0][0]

    assert action() == action(task=0) < -0.8 < 0.8 < action(task=1)
    assert {action(subpolicy=0), action(subpolicy=1)} == {action(task=0), action(task=1)}
    with pytest.raises(rollyard.InputError, match="for the tasks 0, 1, and none for 2"):
        action(task=2)
    with pytest.raises(rollyard.InputError, match=r"^subpolicy: the sub-.* 0 to 1; got 2"):
        action(subpolicy=2)


def test_a_rollout_adapts_a_master_or_forces_a_subpolicy(trained, tmp_path):
    def roll_out(name, *choice):
        options = ("--episodes", 2, "--videos", 0, "--out", tmp_path / name, "--json")
        result, errors = command("rollout", "signs", "--store", trained[1], *choice, *options)
        assert "oneDNN" not in errors
        return result["mean_return"], np.load(next((tmp_path / name).rglob("episode-*")))

    mean, steps = roll_out("adapted", "--task", 1)
    assert mean > 8 and steps["task"] == 1
    other = 1 - steps["subpolicy"][0]
    mean, steps = roll_out("forced", "--task", 1, "--subpolicy", other)
    assert mean < -8 and set(steps["subpolicy"]) == {other}
    _, errors = command("evaluate", "signs", "env.count=3", "--store", trained[1], status=2)
    assert "4 groups cannot share env.count (3)" in errors
    shown, _ = command("show", "signs", "--store", trained[1])
    assert "after 320 steps" in shown and "sub-policy 1" in shown


def test_it_goes_on_from_a_chosen_step(trained, store):
    [snapshot] = trained[1].glob("signs/snapshots/*")
    warm = rollyard.run(*TARGETS, f"init_from={snapshot}", "steps=120", store=store)
    assert warm.weights_sha256 == trained[0].weights_sha256 and warm.mean_return > 8
    with pytest.raises(rollyard.InputError, match=r"Set agent\.num_subs=2"):
        rollyard.run(*TARGETS, f"init_from={snapshot}", "agent.num_subs=3", store=store)


def test_a_run_in_parts_equals_one_in_one(store, tmp_path):
    config = [*MLSH, "env.id=Fourrooms-v0", "agent.stagger=true", "steps=600", "rollout.videos=1"]
    whole = rollyard.run(*config, store=tmp_path / "whole")
    rollyard.run(*config, "steps=311", "rollout.videos=0", store=store)
    parts = rollyard.run(*config, store=store)
    assert parts.exact and parts.weights_sha256 == whole.weights_sha256
    assert curve(parts.uri) == curve(whole.uri)
    assert len(list(store.glob("*/rollouts/*/*/video-*.mp4"))) == 1


def test_every_task_counts_although_there_are_fewer_episodes(store):
    summary = rollyard.run(*MLSH, "steps=200", "evaluate.episodes=1", store=store)
    [evaluation] = stored_run(store, summary.run).evaluations().values()
    assert [task.mean_return is not None for task in evaluation.score.tasks] == [True, True]


def test_subpolicies_keep_to_a_mask(store):
    """The environment raises on any action outside it."""
    kwargs = {"observation": "multi", "action": "multi", "mask": [1, 0, 0, 1, 1, 0]}
    env = [f"env.id={ENVS}:SpacedFamily", f"env.kwargs={kwargs}", "env.action_mask=legal.now"]
    summary = rollyard.run(*MLSH, *env, "steps=300", store=store)
    assert "train/subpolicy_entropy" in curve(summary.uri)[1]
    policy = rollyard.load_policy(summary.run, store=store)
    assert isinstance(policy.action_space, gym.spaces.MultiDiscrete)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.id=CartPole-v1"], "MLSH needs a family of tasks"),
        ([f"env.id={ENVS}:SpacedFamily", "env.kwargs.observation=image"], "holds an image"),
        (["agent.num_rollouts=15"], r"agent.num_rollouts: must be a multiple of macro_duration"),
        (["agent.force_subpolicy=2"], "agent.force_subpolicy: the sub-policies are 0 to 1"),
        (["rollout.subpolicy=2"], "rollout.subpolicy: the sub-policies are 0 to 1"),
        (["rollout.task=2"], "rollout.task"),
    ],
)
def test_bad_settings_are_refused(store, overrides, message):
    with pytest.raises(rollyard.InputError, match=message):
        rollyard.run(*MLSH, *overrides, store=store)
    assert not list(store.glob("*/log"))


def test_a_flat_agent_has_no_master_to_choose():
    with pytest.raises(rollyard.InputError, match=r"rollout\.task: ppo has no master"):
        config_of("cartpole", "rollout.task=0")
