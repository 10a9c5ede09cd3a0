"""SAC's and DQN's equations against known answers, and the loop that they share."""

import os
import subprocess
import sys
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from gymnasium import spaces as gs
from keras import ops
from scipy import special, stats

import rollyard
from rollyard.agents.dqn import losses as dqn_losses
from rollyard.agents.nn import backend
from rollyard.agents.nn.batch_norm import batch_norm
from rollyard.agents.nn.layers import Layers, NumPyLayers
from rollyard.agents.nn.sampling import RandomPolicy, action_batch
from rollyard.agents.off_policy.scaling import Inputs, Scaling
from rollyard.agents.off_policy.trainer import OffPolicyTrainer
from rollyard.agents.replay.transitions import Transitions
from rollyard.agents.sac import losses as sac_losses
from rollyard.core.errors import InputError, NonFiniteError
from rollyard.core.seeds import generator
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import open_store
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.metrics import read_rows
from tests.support.pipelines import DQN, ENVS, ROOT, SAC, config_of, curve, trainer_for

PLAIN = "agent={batch_norm: false, weight_norm: false, categorical_critic: false, policy_delay: 1}"
PICTURES = [f"env.id={ENVS}:Spaced", "env.kwargs={observation: nested, action: box}"]
VECTOR = gs.Box(-np.inf, np.inf, (2,))
MASKED = Spaces(
    gs.Dict(seen=VECTOR, legal=gs.MultiBinary(5)), gs.MultiDiscrete([2, 3]), action_mask="legal"
)
NOTHING_SEEN = {"observation": {}}
tensor = ops.convert_to_tensor


def learner_and_weights(sources, spaces):
    agent = config_of(*sources).agent
    learner = agent.learner(Inputs.blank(spaces, normalized=False))
    return agent, learner, learner.initial_weights(0)


def train(trainer, collector, steps):
    """Returns the rows of metrics."""
    rows = []
    while collector.step < steps:
        rows.append(trainer.advance(lambda: collector.step >= steps))
    return list(filter(None, rows))


def test_the_log_probability_is_that_of_a_gaussian_through_tanh():
    mean, log_std, noise = generator(0).normal(0, 0.6, (3, 5, 2)).astype(np.float32)
    action, log_p = map(np.asarray, sac_losses.sample(*map(tensor, (mean, log_std, noise))))
    unsquashed = np.float64(mean) + np.exp(log_std) * noise
    density = stats.norm.pdf(unsquashed, mean, np.exp(log_std)) / (1 - np.tanh(unsquashed) ** 2)
    np.testing.assert_allclose(action, np.tanh(unsquashed), atol=1e-6)
    np.testing.assert_allclose(log_p, np.log(density).sum(axis=1), atol=1e-5)


@pytest.mark.parametrize("mean", [-50.0, 50.0])
def test_the_log_probability_stays_exact_where_tanh_rounds_to_one(mean):
    _, log_p = sac_losses.sample(tensor([[mean]]), tensor([[0.0]]), tensor([[0.0]]))
    assert float(log_p[0]) == pytest.approx(stats.norm.logpdf(0) + 100 - np.log(4))


def test_the_projection_shares_an_atom_between_its_neighbours_and_clips_at_the_ends():
    moved = np.float32([0.025, 1.0, -5.0, 5.0, -7.0, 9.0])[:, None].repeat(101, axis=1)
    found = sac_losses.project(tensor(moved), ops.full((6, 101), 1 / 101))
    expected = np.zeros((6, 101))
    expected[0, 50:52] = 0.75, 0.25
    expected[[1, 2, 3, 4, 5], [60, 0, 100, 0, 100]] = 1
    np.testing.assert_allclose(found, expected, atol=2e-5)


def test_the_projection_is_the_papers_sum():
    rng, support = generator(0), sac_losses.SUPPORT
    probabilities = rng.dirichlet(np.ones(101), 4).astype(np.float32)
    moved = np.float32(rng.normal(size=(4, 1)) + np.array([[0.99], [0.5], [0], [1]]) * support)
    nearness = np.clip(1 - np.abs(moved.clip(-5, 5)[:, :, None] - support) / 0.1, 0, 1)
    found = sac_losses.project(tensor(moved), tensor(probabilities))
    np.testing.assert_allclose(found, np.einsum("ri,rij->rj", probabilities, nearness), atol=2e-5)


@pytest.mark.parametrize("is_categorical", [False, True])
def test_the_critics_target_has_the_lower_value_and_the_entropy_unless_terminated(is_categorical):
    """The target critics say 2 and 1. A stand-in for the model finds outputs in its `layers`."""
    logits = generator(0).normal(size=(2, 2, 101)).astype(np.float32)
    predicted, following = logits[..., :1], np.float32([2, 1]).reshape(2, 1, 1).repeat(2, axis=1)
    if is_categorical:
        predicted, following = logits, np.float32(99 * np.isclose(sac_losses.SUPPORT, following))
    model = SimpleNamespace(
        has_batch_norm=False,
        is_categorical=is_categorical,
        actor=lambda *_: (ops.zeros((2, 1)), ops.zeros((2, 1))),
        critics=lambda layers, *_: tensor(layers),
    )
    batch = {"reward": [0.5, 0.5], "discount": [0.9, 0.0], "next_noise": [[0.0], [0.0]]}
    batch = {name: tensor(x) for name, x in batch.items()} | {"numbers": None}
    features = ops.zeros((2, 3))
    loss, report = sac_losses.critic_loss(
        model, predicted, following, batch, features, features, alpha=0.2
    )
    target = np.array([0.5 + 0.9 * (1 - 0.2 * stats.norm.logpdf(0)), 0.5])
    assert float(report.terms["target_value"]) == pytest.approx(target.mean(), abs=1e-5)
    if is_categorical:
        shares = np.clip(1 - np.abs(target[:, None] - sac_losses.SUPPORT) / 0.1, 0, 1)
        expected = -(shares * special.log_softmax(logits, axis=-1)).sum() / 2
    else:
        expected = 0.5 * np.square(predicted[..., 0] - target).sum() / 2
    assert float(loss) == pytest.approx(expected, rel=1e-4)


def test_with_batch_norm_the_critics_see_both_ends_of_the_transitions_at_once():
    spaces, rng = Spaces(VECTOR, gs.Box(-1, 1, (1,))), generator(0)
    _, learner, weights = learner_and_weights([*SAC, "agent.categorical_critic=false"], spaces)
    model, layers = learner.model, Layers(backend.to_device(weights), ops)
    both = tensor(np.float32(rng.normal(size=(8, 2)) + np.arange(8)[:, None]))
    taken, zeros = tensor(rng.uniform(-1, 1, (4, 1)), "float32"), ops.zeros(4)
    batch = {"numbers": taken, "reward": zeros, "discount": zeros + 1, "next_noise": 0 * taken}
    loss, report = sac_losses.critic_loss(model, layers, layers, batch, both[:4], both[4:], 0.0)

    actions = ops.concatenate([taken, ops.tanh(model.actor(layers, both[4:])[0])])
    q = np.asarray(model.critics(layers, both, actions, {}))[..., 0]
    assert float(loss) == pytest.approx(np.square(q[:, :4] - q[:, 4:].min(axis=0)).mean(), 1e-4)
    seen = np.hstack([both, actions]).mean(axis=0)
    np.testing.assert_allclose(report.statistics["critic.input.mean"][0], seen, 1e-5)


def test_batch_norm_is_that_of_keras_in_both_modes():
    rng = generator(0)
    x = rng.normal(3, 2, (16, 4)).astype(np.float32)
    names = ("n.scale", "n.shift", "n.mean", "n.variance")
    weights = {name: rng.uniform(0.5, 2, 4).astype(np.float32) for name in names}
    layer, seen = keras.layers.BatchNormalization(), {}
    layer.build(x.shape)
    layer.set_weights(list(weights.values()))
    np.testing.assert_allclose(batch_norm(NumPyLayers(weights), "n", x), layer(x), atol=1e-5)
    found = batch_norm(Layers(weights, ops), "n", tensor(x), seen)
    np.testing.assert_allclose(found, layer(x, training=True), atol=1e-5)
    np.testing.assert_allclose(
        [seen["n.mean"][0], seen["n.variance"][0]], [x.mean(0), x.var(0)], 1e-5
    )


def test_sac_keeps_unit_kernels_tracks_statistics_and_delays_its_actor():
    with trainer_for("agent.policy_delay=2", base=SAC) as (trainer, collector):
        first = trainer.weights()
        [row] = train(trainer, collector, 130)
        weights, moments = trainer.weights(), trainer.state()["moments"]
    steps = {group: int(saved["steps"]) for group, saved in moments.items()}
    assert steps == {"critic": 6, "actor": 3, "temperature": 3} and row["updates"] == 3
    assert all(np.any(weights[name] != first[name]) for name in first)
    assert not np.array_equal(*weights["critic.0.kernel"])
    for name in ("actor.0", "actor.out", "critic.0", "critic.out"):
        np.testing.assert_allclose(np.linalg.norm(weights[f"{name}.kernel"], axis=-2), 1, 1e-5)
    # The entropy is above its target.
    assert row["entropy"] > -0.5 and weights["temperature.log"] < first["temperature.log"]


def test_a_fixed_temperature_is_in_the_units_of_the_environments_reward():
    with trainer_for(PLAIN, "agent.ent_coef=0.2", base=SAC) as (trainer, collector):
        [row] = train(trainer, collector, 70)
    assert row["reward_scale"] > 2 and row["ent_coef"] == pytest.approx(0.2)


def test_the_double_target_values_the_best_allowed_option_of_each_part():
    _, learner, _ = learner_and_weights(DQN, MASKED)
    legal = np.int8([[1, 1, 1, 1, 1], [1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]])
    reward, discount = np.ones(4, np.float32), np.float32([0.5, 0.5, 0.5, 0])
    transitions = Transitions(
        observation={},
        action=np.zeros((4, 2), np.int32),
        reward=reward,
        discount=discount,
        next_observation={"observation.legal": legal},
    )
    batch = learner.agent_batch(MASKED, transitions, None)
    # The first part has no third option.
    choosing = np.tile(np.float32([[1, 2, 9], [1, 2, 3]]), (4, 1, 1))
    valuing = np.tile(np.float32([[20, 10, 90], [300, 200, 100]]), (4, 1, 1))
    target = dqn_losses.td_target(
        batch | {"reward": reward, "discount": discount}, tensor(choosing), tensor(valuing)
    )
    np.testing.assert_array_equal(target, [1 + 110 / 2, 1 + 220 / 2, 1 + 110 / 2, 1])


def test_the_dueling_value_is_the_mean_over_the_actions_that_exist():
    _, learner, weights = learner_and_weights(DQN, MASKED)
    weights |= {"q.value.kernel": np.zeros((8, 1), np.float32), "q.value.bias": np.float32([7])}
    inputs = {"vector": generator(0).normal(size=(3, 7)).astype(np.float32)}
    q = learner.model.q_values(NumPyLayers(weights), inputs)
    of_actions = q[:, 0, :2, None] + q[:, 1, None, :]
    np.testing.assert_allclose(of_actions.mean(axis=(1, 2)), 7, 1e-6)
    assert np.ptp(of_actions) > 0.1


@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
def test_dqn_explores_at_its_rate_and_evenly_over_the_allowed_actions(rate):
    agent, _, weights = learner_and_weights([*DQN, "agent.normalize_observations=false"], MASKED)
    weights |= {"q.advantage.bias": np.float32([0, 50, 99, 50, 99, 0])}
    policy = agent.policy(MASKED, weights | {"exploration_rate": np.array(rate)})
    seen = MASKED.zeros(4000) | {"observation.legal": np.tile(np.int8([1, 1, 1, 0, 1]), (4000, 1))}
    assert (policy.act(seen, {}, None, True)[0] == [1, 0]).all()
    action, _ = policy.act(seen, {}, generator(0), False)
    shares = np.bincount(3 * action[:, 0] + action[:, 1], minlength=9) / 4000
    expected = rate / 4 * np.array([1, 0, 1, 1, 0, 1, 0, 0, 0]) + (1 - rate) * (np.arange(9) == 3)
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert not shares[expected == 0].any()


def test_dqn_follows_its_schedules_and_copies_its_target_by_the_count_of_transitions():
    schedules = "agent={exploration_fraction: 0.5, final_learning_rate: 0, learning_rate: 0.01}"
    with trainer_for(schedules, "steps=1280", base=DQN) as (trainer, collector):
        trained, targets = [], []
        for burst in range(1, 6):  # each follows 64 transitions, and the target waits for 100
            train(trainer, collector, 64 * burst + 1)
            weights = trainer.weights()
            trained.append(trainer._learner.layouts["critic"].flatten(weights))
            targets.append(trainer.state()["target"])
        [row] = train(trainer, collector, 64 * 9 + 1)
    for target, source in zip(targets[1:], [0, 0, 2, 3], strict=True):
        np.testing.assert_array_equal(target, trained[source])
    assert weights["exploration_rate"] == pytest.approx(1 - 0.95 * 320 / 640)
    assert row["exploration_rate"] == pytest.approx(1 - 0.95 * 576 / 640)
    assert row["learning_rate"] == pytest.approx(0.01 * (1 - 576 / 1280))


@pytest.mark.parametrize(
    ("keys", "env_count", "burst"),
    [
        ("{}", 1, (32, 32)),
        ("{}", 8, (4, 32)),
        ("{}", 100, (1, 100)),
        ("{gradient_steps: 2}", 8, (16, 32)),
        ("{train_freq: 1}", 1, (1, 1)),
        ("{train_freq: 4}", 2, (4, 8)),
        ("{train_freq: 256, gradient_steps: 128}", 1, (256, 128)),
    ],
)
def test_a_burst_keeps_the_ratio_that_stable_baselines3_would_have(keys, env_count, burst):
    config = config_of("env.id=x", "steps=9999", "agent.kind=sac", f"agent={keys}")
    assert config.agent.burst(env_count) == burst


def test_nothing_is_learned_and_actions_are_random_until_learning_starts():
    greedy = "agent={learning_starts: 128, exploration_final_eps: 0}"
    with trainer_for(greedy, base=DQN) as (trainer, collector):
        weights = trainer.weights() | {"q.advantage.bias": np.float32([0, 0, 99])}
        trainer.load(weights, None)
        assert train(trainer, collector, 191) == []
        [row] = train(trainer, collector, 196)
        [(_, rows)] = trainer.replay.pieces(trainer.replay.span, 2**20)
    actions = rows["action"][~rows["first"], 0]
    assert np.bincount(actions[:128]).min() > 25 and (actions[128:] == 2).all()
    assert row["updates"] == 3


@pytest.mark.parametrize(
    "sources",
    [
        pytest.param([*DQN, "agent={gradient_steps: 67, exploration_fraction: 0.2}"], id="dqn"),
        pytest.param([*SAC, "agent.learning_starts=70"], id="sac"),
        pytest.param([*SAC, *PICTURES], id="sac on pictures"),
    ],
)
def test_a_new_trainer_goes_on_exactly_from_a_pause_anywhere(sources):
    """67 updates take three calls of 22, so pauses fall within bursts too. The replay wraps."""
    sources = [*sources, "agent.buffer_size=150"]
    with trainer_for(base=sources) as (trainer, collector):
        expected_rows, expected = train(trainer, collector, 330), trainer.weights()
    config, rng, rows = config_of(*sources), generator(0), []
    with trainer_for(base=sources) as (trainer, collector):
        while collector.step < 330:
            rows.append(trainer.advance(lambda: collector.step >= 330 or rng.random() < 0.4))
            old, saved = trainer, array_trees.pack([trainer.weights(), trainer.state()])
            trainer = config.agent.trainer(old._spaces, collector, config.seed, config.steps)
            trainer.load(*array_trees.unpack(saved))
            for piece in old.replay.pieces(old.replay.span, 2**20):
                trainer.replay.restore(*piece)
    np.testing.assert_equal(trainer.weights(), expected)
    assert list(filter(None, rows)) == expected_rows and len(expected_rows) >= 1


class Killed(BaseException):
    pass


def test_a_kill_in_a_long_burst_loses_one_call_of_updates(store, tmp_path, monkeypatch):
    """A round ends at step 164. Then come updates 0 to 127, in four calls."""
    sources = [*DQN, "agent.gradient_steps=128", "evaluate.every=164", "steps=172"]
    whole = rollyard.run(*sources, store=tmp_path / "whole")
    learn, begun = OffPolicyTrainer._learn, []

    def killed_once(trainer):
        begun.append(trainer._updates)
        if begun == [0, 32, 64]:
            raise Killed
        learn(trainer)

    monkeypatch.setattr(OffPolicyTrainer, "_learn", killed_once)
    with pytest.raises(Killed):
        rollyard.run(*sources, "train.checkpoint_seconds=1e-9", store=store)
    resumed = rollyard.run(*sources, "train.checkpoint_seconds=1e-9", store=store)
    assert begun == [0, 32, 64, 64, 96]
    assert resumed.exact and resumed.weights_sha256 == whole.weights_sha256
    assert curve(resumed.uri) == curve(whole.uri) != []


def test_a_time_limit_that_falls_in_a_burst_ends_training_after_it(store, monkeypatch):
    calls = []

    def limit_reached(config, step, *_):
        calls.append(step)
        assert len(calls) < 500, "Training neither goes on nor ends."
        return "stop.seconds" if calls.count(164) > 1 else None

    monkeypatch.setattr("rollyard.tasks.steps.train.limit_reached", limit_reached)
    sources = [*DQN, "agent.gradient_steps=128", "evaluate.every=164", "steps=168"]
    assert rollyard.run(*sources, "train.checkpoint_seconds=1e-9", store=store).steps == 168


def test_a_loss_that_is_not_finite_is_named_and_leaves_the_weights_as_they_were():
    huge = ["env.kwargs.scale=1e38", "agent.normalize_rewards=false"]
    with trainer_for(*huge, base=DQN) as (trainer, collector), np.errstate(all="ignore"):
        before = trainer.weights()["q.0.kernel"]
        with pytest.raises(NonFiniteError, match=r"DQN's loss.* at step 64"):
            train(trainer, collector, 200)
        np.testing.assert_array_equal(trainer.weights()["q.0.kernel"], before)


def blank_scaling(gamma, env_count=1):
    return Scaling(Inputs.blank(Spaces(VECTOR, gs.Discrete(2)), False), gamma, env_count)


def scaling_after(*rewards, env_count=1, **more):
    scaling = blank_scaling(0.5, env_count)
    for index, reward in enumerate(rewards):
        column = np.array(reward, float)[:, None]
        flags = dict.fromkeys(("first", "terminated"), np.zeros(column.shape, bool))
        segment = {"reward": column, **flags, **NOTHING_SEEN}
        scaling.observe(segment | {key: values[index] for key, values in more.items()})
    return scaling


def test_rewards_are_divided_by_the_spread_of_each_environments_discounted_return():
    assert scaling_after([0, 0]).reward_scale == 1
    assert scaling_after([4, -4], [3]).reward_scale == pytest.approx(np.std([4, -2, 2]))
    apart = scaling_after([4, -4], [3], [1], env_count=2, env_indices=[[0], [1], [0]])
    assert apart.reward_scale == pytest.approx(np.std([4, -2, 3, 0]))


def test_a_rare_reward_is_scaled_to_fit_the_atoms():
    assert scaling_after([0] * 999 + [10]).rewards(np.float32([10]), 1) == pytest.approx(5)


@pytest.mark.parametrize("length", [1, 3, 10])
@pytest.mark.parametrize(("terminates", "scale"), [(False, 100 / 5), (True, 1.379)])
def test_a_value_that_goes_on_past_a_short_time_limit_fits_the_atoms(length, terminates, scale):
    """Episodes have five rewards of 1. Unless they terminate, each state is worth 100."""
    age = np.arange(30)[:, None] % 5
    steps = {"reward": np.ones((30, 1)), "first": age == 0, "terminated": (age == 4) & terminates}
    collected, prefilled = blank_scaling(0.99), blank_scaling(0.99)
    for start in range(0, 30, length):
        collected.observe({k: x[start : start + length] for k, x in steps.items()} | NOTHING_SEEN)
    prefilled.prefill({k: x[:5, 0] for k, x in steps.items()} | {"observation": np.zeros((6, 2))})
    assert [collected.reward_scale, prefilled.reward_scale] == pytest.approx([scale] * 2, abs=1e-3)


def test_the_cut_at_the_prefills_end_is_no_time_limit():
    episode = {
        "reward": np.ones(3),
        "terminated": np.zeros(3, bool),
        "observation": np.zeros((4, 2)),
    }
    scaling = blank_scaling(0.99)
    scaling.prefill(episode | {"capped": np.array(True)})
    assert scaling.reward_scale == pytest.approx(np.std([1, 1.99, 2.9701]))


@pytest.mark.parametrize(("ends_episode", "scale"), [(False, 100 / 5), (True, 1 / 5)])
def test_the_value_of_a_goal_that_was_never_reached_fits_the_atoms(ends_episode, scale):
    scaling = blank_scaling(0.99)
    scaling.expect_goal(1, ends_episode)
    assert scaling.reward_scale == pytest.approx(scale)


def test_a_clone_or_a_warm_start_acts_in_place_of_random_play():
    assert (
        config_of(
            "env.id=CartPole-v1", "steps=2e3", "agent={kind: dqn, imitate: 5}"
        ).agent.schedules(0)["exploration_rate"]
        == 0.05
    )
    with trainer_for(base=DQN) as (trainer, _):
        untrained = trainer.weights()
        trainer.advance(bool)
        trained = trainer.weights()
    with trainer_for("agent.learning_starts=1000", base=DQN) as (trainer, _):
        for weights, is_random in [(untrained, True), (trained, False)]:
            trainer.load(weights, None)
            explorers = trainer._explorer(), trainer._config.explorer(trainer._spaces, weights, 0)
            assert [isinstance(x, RandomPolicy) for x in explorers] == [is_random] * 2


def test_an_outlying_reward_is_clipped_but_a_sum_of_usual_ones_is_not():
    scaling = scaling_after([1, -1] * 20, [1e9, 1])
    found = scaling.rewards(np.float32([1e9, 3, -2]), n_steps=3)
    np.testing.assert_allclose(found * scaling.reward_scale, [3, 3, -2], 1e-6)
    assert scaling.reward_scale < 1


@pytest.mark.parametrize(
    ("sources", "space", "controller"),
    [
        (SAC, gs.Box(-1, 1, (1,)), lambda x: np.float32(np.tanh(x[:, :1] - 3) / 2)),
        (DQN, gs.Discrete(2), lambda x: np.int32(x[:, :1] > 3)),
    ],
    ids=["sac", "dqn"],
)
def test_cloning_makes_the_policy_act_as_the_data(sources, space, controller):
    spaces, x = Spaces(VECTOR, space), generator(0).normal(3, 1, (64, 2)).astype(np.float32)
    raw = [*sources, "agent.normalize_observations=false"]
    agent, learner, weights = learner_and_weights(raw, spaces)
    batch = {"inputs": {"vector": x}, "learning_rate": np.float32(0.02)}
    batch = backend.to_device(batch | action_batch(spaces, {}, controller(x)))
    state = backend.to_device(learner.initial_state(weights))
    clone = backend.jit(learner.cloning_update, xla=False)
    for _ in range(600):
        state, _ = clone(state, batch)
    policy = agent.policy(spaces, learner.weights(state, learner.acting) | agent.exploration(1))
    action, _ = policy.act({"observation": x}, {}, None, True)
    assert np.abs(action - controller(x)).mean() < 0.05


@pytest.mark.parametrize(
    ("kind", "action", "complaint"),
    [
        ("sac", gs.Discrete(2), "sac needs continuous actions.*Choose dqn or ppo"),
        ("sac", gs.Box(0, np.inf, (1,)), "two bounds.*choose ppo"),
        ("dqn", gs.Box(0, 1, (1,)), "dqn needs discrete actions.*Choose sac or ppo"),
    ],
)
def test_a_space_that_does_not_suit_is_refused_with_an_agent_that_takes_it(kind, action, complaint):
    agent = config_of("env.id=x", "steps=9999", f"agent.kind={kind}").agent
    with pytest.raises(InputError, match=complaint):
        agent.check(Spaces(VECTOR, action), 1)


def test_a_replay_that_is_too_small_or_cannot_fit_in_memory_is_refused():
    spaces = Spaces(VECTOR, gs.Discrete(2))
    with pytest.raises(InputError, match=r"buffer_size: 500 rows.*at least 800"):
        config_of(*DQN).agent.check(spaces, 100)
    with pytest.raises(InputError, match=r"buffer_size: .* GB"):
        config_of(*DQN, "agent.buffer_size=1e13").agent.check_machine(spaces)


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        *((f"ent_coef={x}", "must be auto") for x in ("automatic", "auto_0", "auto_x", -1, [1])),
        ("gradient_steps=0", "at least 1, or -1"),
        ("normalize_rewards=false", "categorical_critic=false"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(override, complaint):
    with pytest.raises(InputError, match=complaint):
        config_of(*SAC, f"agent.{override}")


def test_a_run_that_ends_before_learning_starts_is_warned(caplog):
    with trainer_for("agent.learning_starts=1300", base=DQN):
        assert "steps=1,300 will learn nothing" in caplog.text


def test_the_temperature_is_written_as_in_stable_baselines3():
    def start(*overrides):
        return config_of(*SAC, PLAIN, *overrides).agent.first_temperature(MASKED)

    assert start("agent={ent_coef: auto_0.1, target_entropy: auto}") == 0.1
    assert (start(), start("agent.normalize_rewards=false")) == (0.01, 1)


def test_a_batched_simulator_is_learned_from_and_resumes(store, tmp_path):
    sources = [*DQN, "env={id: CartPole-v1, batched: true}", "evaluate={every: 999, episodes: 1}"]
    first = rollyard.run(*sources, "steps=300", store=store)
    parts = rollyard.run(*sources, "steps=500", store=store)
    whole = rollyard.run(*sources, "steps=500", store=tmp_path / "whole")
    assert parts.exact and first.weights_sha256 != parts.weights_sha256 == whole.weights_sha256


@pytest.mark.integration
def test_asynchronous_actors_keep_the_ratio_of_updates(store):
    summary = rollyard.run(*DQN, "train.actors={count: 2, max_lag: 5}", store=store)
    rows = [row for row in read_rows(open_store(summary.uri)) if "actors/policy_lag" in row]
    start = rows[0]["step"] - 64
    assert [row["train/updates"] for row in rows] == [(r["step"] - start) // 64 * 3 for r in rows]
    assert len(rows) > 3 and not summary.exact


def save_trained_weights(path):
    weights = {}
    for name, sources in {"sac": SAC, "pictures": [*SAC, PLAIN, *PICTURES], "dqn": DQN}.items():
        with trainer_for(base=sources) as (trainer, collector):
            train(trainer, collector, 130)
            weights |= {f"{name}/{key}": x for key, x in trainer.weights().items()}
    np.savez(path, **weights)


@pytest.mark.slow
def test_jax_learns_what_tensorflow_learns(tmp_path):
    save_trained_weights(ours := tmp_path / "tensorflow.npz")
    code = "import sys, tests.agents.test_off_policy as t; t.save_trained_weights(sys.argv[1])"
    arguments = [sys.executable, "-c", code, theirs := tmp_path / "jax.npz"]
    subprocess.run(arguments, env=os.environ | {"KERAS_BACKEND": "jax"}, cwd=ROOT, check=True)
    for name, found in np.load(theirs).items():
        if not name.endswith("input.shift"):  # its gradient is only rounding error
            assert np.abs(found - np.load(ours)[name]).mean() < 1e-4, name


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "floor"), [("sac-pendulum", -200), ("dqn-cartpole", 475)])
def test_a_preset_learns(preset, floor, store):
    assert rollyard.run(preset, "rollout.videos=0", store=store).mean_return >= floor
