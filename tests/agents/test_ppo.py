"""PPO's arithmetic, against answers worked out by hand, and what it learns."""

import functools
import math

import gymnasium as gym
import numpy as np
import pytest
from keras import ops

import rollyard
from rollyard.agents.nn import backend
from rollyard.agents.nn.layers import Layers
from rollyard.agents.nn.normalization import Normalizer, running_returns
from rollyard.agents.nn.policy_gradient import advantages
from rollyard.agents.nn.sampling import action_batch
from rollyard.agents.ppo import losses
from rollyard.agents.ppo.config import PPOConfig
from rollyard.agents.ppo.networks import PPONetworks
from rollyard.agents.ppo.policy import policy_of
from rollyard.core.errors import NonFiniteError
from rollyard.envs.observations import as_rows
from rollyard.envs.spaces import Spaces
from tests.support.pipelines import ENVS, PPO, curve, trainer_for

SHORT = [
    "prefill.steps=20",
    "steps=250",
    "evaluate={every: 250, episodes: 1}",
    "rollout.episodes=1",
]


@pytest.fixture
def run(store):
    return lambda *more, **options: rollyard.run(
        *PPO, "agent.final_learning_rate=", *more, **{"store": store, **options}
    )


def learn(trainer, updates):
    return [trainer.advance(lambda: False) for _ in range(updates)]


def column(*values):
    return np.array(values)[:, None]


@pytest.mark.parametrize(
    ("first", "terminated", "expected"),
    [
        # The one-step errors are 1 + 10 - 10, 2 + 50 - 20 (or 2 - 20) and 3 + 20 - 30.
        ([1, 0, 0], [0, 0, 0], [1 + 0.25 * (32 - 0.25 * 7), 32 - 0.25 * 7, -7]),
        ([1, 0, 1], [0, 0, 0], [1 + 0.25 * 32, 32, -7]),
        ([1, 0, 1], [0, 1, 0], [1 - 0.25 * 18, -18, -7]),
        ([1, 0, 0], [0, 1, 0], [1 - 0.25 * 18, -18, -7]),
    ],
    ids=["going on", "time limit", "termination", "lost life"],
)
def test_advantages(first, terminated, expected):
    reward, value, following = column(1.0, 2, 3), column(10.0, 20, 30), column(20.0, 100, 40)
    found = advantages(reward, value, following, column(*first), column(*terminated), 0.5, 0.5)
    assert found.ravel().tolist() == expected


def test_running_returns_carry_over_and_restart():
    returns = running_returns(column(1.0, 1, 1), column(0, 0, 1), np.array([4.0]), 0.5)
    assert returns.ravel().tolist() == [3, 2.5, 1]


# With one state, V = 1 + 0.8 V if episodes are only cut off, and 1 + 0.8 (4/5) V if one step in
# five is the end of the world.
@pytest.mark.parametrize(("ending", "value"), [("truncated", 5), ("terminated", 1 / 0.36)])
def test_the_critic_learns_that_a_time_limit_is_not_the_end(ending, value):
    agent = "agent={gamma: 0.8, gae_lambda: 0, learning_rate: 0.01, n_steps: 20, batch_size: 80}"
    raw = "agent={normalize_rewards: false, normalize_observations: false, n_epochs: 10}"
    with trainer_for(f"env.id={ENVS}:Constant", f"env.kwargs.ending={ending}", agent, raw) as (
        trainer,
        _,
    ):
        learn(trainer, 80)
        weights = trainer.weights()
    hidden = np.tanh(weights["critic_0.kernel"][0] + weights["critic_0.bias"])
    assert hidden @ weights["value.kernel"] + weights["value.bias"] == pytest.approx(
        value, abs=0.05
    )


@pytest.mark.parametrize(
    ("version", "shares", "cnns"), [(2, True, 1), (2, False, 2), (1, True, 2)], ids=str
)
def test_actor_and_critic_share_a_cnn_unless_the_run_began_with_two(version, shares, cnns):
    image = gym.spaces.Box(0, 255, (8, 8, 1), np.uint8)
    spaces = Spaces(image, gym.spaces.Discrete(2), version=version)
    networks = PPONetworks(PPOConfig(kind="ppo", share_features_extractor=shares), spaces)
    assert sum(name.endswith("image_0_out.bias") for name in networks.layout.shapes) == cnns


@pytest.mark.parametrize("shares", [True, False])
def test_the_value_after_a_step_is_that_of_its_own_next_image(shares):
    """Episodes of six steps end inside the segment, and 24 last images need two passes."""
    spaced = f"env={{id: '{ENVS}:Spaced', count: 8, kwargs: {{observation: image}}}}"
    with trainer_for(spaced, f"agent={{n_steps: 16, share_features_extractor: {shares}}}") as both:
        trainer, collector = both
        policy = policy_of(trainer._networks, trainer.weights(), is_collecting=True)
        segment = collector.collect(policy, 16, bool)
    networks, statistics = trainer._networks, trainer._normalization.statistics()
    before, after = (as_rows(segment[key]) for key in ("observation", "next_observation"))
    batch = action_batch(networks.spaces, before, np.concatenate(segment["action"]))
    batch["inputs"] = networks.inputs(before, statistics)
    parameters = [optimizer.parameters for optimizer in trainer._optimizers.values()]
    inputs_of = functools.partial(trainer._networks.inputs, statistics=statistics)
    _, *values = trainer._learner.estimates(parameters, batch, segment, inputs_of)
    critic = networks.critic.bind(trainer.weights())
    for found, observation in zip(values, (before, after), strict=True):
        assert found.std() > 0.01
        np.testing.assert_allclose(found, critic(networks.inputs(observation, statistics)), 0, 1e-5)


def test_features_noted_while_acting_give_the_first_step_a_ratio_of_one():
    spaced = f"env={{id: '{ENVS}:Spaced', count: 8, kwargs: {{observation: image}}}}"
    once = (
        "agent={n_steps: 16, batch_size: 128, n_epochs: 1, clip_range: 1e-5, learning_rate: 0.01}"
    )
    with trainer_for(spaced, once) as (trainer, _):
        assert [trainer.advance(bool)["clip_fraction"] for _ in range(3)] == [0, 0, 0]
        assert trainer.policy().initial_state(1) == {}  # a snapshot has no state for them


@pytest.mark.parametrize(("vf_coef", "moves"), [(0.5, True), (0, False)])
def test_the_critics_loss_trains_the_shared_cnn(vf_coef, moves, monkeypatch):
    monkeypatch.setattr(losses, "clipped_objective", lambda ratio, *_: 0 * ratio)
    with trainer_for(f"env.id={ENVS}:Lamp", f"agent={{vf_coef: {vf_coef}, ent_coef: 0}}") as both:
        before = both[0].weights()["actor_image_0_0.kernel"]
        learn(both[0], 1)
    assert (both[0].weights()["actor_image_0_0.kernel"] != before).any() == moves


def test_the_policy_loss_clips_only_what_would_flatter_it(monkeypatch):
    log_p, entropy = np.log(np.float32([1.5, 0.5, 1.5, 0.5])), np.float32([2, 2, 2, 2])
    monkeypatch.setattr(losses, "log_prob_and_entropy", lambda *_: (log_p, entropy))
    batch = {"advantage": np.float32([1, 1, -1, -1]), "old_log_p": np.zeros(4, "f")}
    loss, terms = losses.actor_loss(None, None, batch | {"clip_range": 0.2, "ent_coef": 0.1})
    policy_loss = -(1.2 + 0.5 - 1.5 - 0.8) / 4
    assert float(loss) == pytest.approx(policy_loss - 0.2)
    assert list(map(float, terms)) == pytest.approx([policy_loss, 2, -math.log(0.75) / 2, 1])


def test_adam_steps_as_keras_does():
    import keras

    from rollyard.agents.nn.optimizers import adam, initial_moments

    rng = np.random.default_rng(0)
    ours, moments = np.ones(5, "f"), initial_moments(5)
    theirs, optimizer = keras.Variable(ours), keras.optimizers.Adam(0.1)
    for gradient in rng.normal(size=(20, 5)).astype("f"):
        ours, moments = adam(ours, gradient, moments, 0.1, 1e-5)
        optimizer.apply([keras.ops.array(gradient)], [theirs])
    np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-3)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_acting_in_numpy_equals_the_keras_network(activation):
    with trainer_for(
        "env.id=Pendulum-v1", f"agent={{activation: {activation}, net_arch: [9, 7]}}"
    ) as (trainer, _):
        learn(trainer, 2)
    inputs = {"vector": np.random.default_rng(0).normal(size=(50, 3)).astype("f")}
    actor, weights = trainer._networks.actor, trainer.weights()
    in_keras = actor.forward(Layers(backend.to_device(weights), ops), backend.to_device(inputs))
    np.testing.assert_allclose(actor.bind(weights)(inputs), in_keras, atol=1e-6)
    assert np.abs(in_keras).max() > 1e-3


def test_the_weights_of_two_cnns_keep_the_order_in_which_checkpoints_hold_their_moments():
    sides = {"a": 8, "b": 36}
    images = {key: gym.spaces.Box(0, 255, (n, n, 1), np.uint8) for key, n in sides.items()}
    spaces = Spaces(gym.spaces.Dict(images), gym.spaces.Box(-1, 1, (2,)))
    layout = PPONetworks(PPOConfig(kind="ppo", net_arch=(4,)), spaces).actor.layout
    cnns = [f"actor_image_{x}" for x in ("1_0", "0_0", "1_1", "0_1", "1_2", "0_out", "1_out")]
    names = [f"{x}.{kind}" for x in (*cnns, "actor_0", "action") for kind in ("kernel", "bias")]
    assert list(layout.shapes) == [*names, "spread.log_std"]


def test_the_kl_limit_ends_the_actor_s_update_early():
    with trainer_for("agent={target_kl: 1e-7, learning_rate: 0.01, n_epochs: 5}") as (trainer, _):
        [metrics] = learn(trainer, 1)
    assert (metrics["actor_gradient_steps"], metrics["critic_gradient_steps"]) == (1, 10)


def test_schedules_read_the_global_step():
    schedules = "agent={learning_rate: 1e-3, final_learning_rate: 0, final_clip_range: 0.1}"
    with trainer_for("steps=640", schedules) as (trainer, collector):
        collector.step = 256
        [metrics] = learn(trainer, 1)
    assert (metrics["learning_rate"], metrics["clip_range"]) == pytest.approx((5e-4, 0.15))


def test_a_loss_that_overflows_is_named():
    with (
        trainer_for("env.kwargs.scale=1e25", "agent.normalize_rewards=false") as (trainer, _),
        pytest.raises(NonFiniteError, match=r"value_loss became non-finite .*at step 64"),
    ):
        learn(trainer, 1)


def test_running_statistics_equal_those_of_all_the_data():
    data = np.random.default_rng(0).normal(3, [1, 50], (100, 2)).astype("f")
    normalizer = Normalizer.blank(2).including(data[:7]).including(data[7:])
    normalizer = Normalizer.from_weights(normalizer.weights("x"), "x")
    np.testing.assert_allclose(
        normalizer.scores(data), (data - data.mean(0)) / data.std(0), atol=1e-4
    )


def test_it_learns_to_balance_a_pole(store):
    summary = rollyard.run(
        "cartpole", "stop.target_return=400", "rollout={episodes: 5, videos: 0}", store=store
    )
    assert summary.mean_return > 300 > 10 * summary.baseline_return
    policy, env = rollyard.load_policy(summary.run, store=store), gym.make("CartPole-v1")
    observation, state = env.reset(seed=0)[0], None
    for _ in range(150):
        action, state = policy.act(observation, state)
        observation, _, fell, *_ = env.step(action)
        assert not fell


def test_it_learns_continuous_actions(run):
    box = (f"env.id={ENVS}:Spaced", "env.kwargs.action=scalar")  # pays the action, at most 2
    assert run(*box, "steps=3000", "agent.learning_rate=0.01").mean_return > 0.9 * 6 * 2


def test_an_extension_warns_if_a_schedule_jumps(run, caplog):
    run(*SHORT, "agent.final_learning_rate=0")
    run(*SHORT, "agent.final_learning_rate=0", "steps=504")
    assert "agent.learning_rate jumps from 0 to 0.00015" in caplog.text


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(run, meter, tmp_path):
    raw = "agent.normalize_rewards=false"
    meter.hooks[600] = lambda: {1: 1e30}
    with pytest.raises(rollyard.RollyardError, match="value_loss became non-finite"):
        run(raw)
    meter.steps = 0
    resumed = run(raw)
    assert meter.steps <= 900 + 4 * 30
    assert resumed.weights_sha256 == run(raw, store=tmp_path / "whole").weights_sha256


def test_a_run_in_two_parts_equals_one_in_one_in_mujoco(run, tmp_path):
    hopper = [*SHORT, "env.id=Hopper-v4"]
    whole = run(*hopper, store=tmp_path / "whole")
    run(*hopper, "steps=131")
    parts = run(*hopper)
    assert parts.exact and parts.weights_sha256 == whole.weights_sha256
    assert curve(parts.uri) == curve(whole.uri)


def test_clipped_rewards_are_for_learning_and_not_for_returns():
    weights, returns = [], []
    for scale in (1000, 4000):
        keys = f"env.kwargs.scale={scale}", "agent={clip_rewards: 1e-3, normalize_rewards: false}"
        with trainer_for(*keys) as (trainer, collector):
            for _ in range(2):
                trainer.advance(lambda: False)
            weights.append(trainer.weights())
            returns.append(sum(outcome["reward"] for outcome in collector.take_outcomes()))
    np.testing.assert_equal(*weights)
    assert returns[1] == pytest.approx(4 * returns[0]) and returns[0] != 0
