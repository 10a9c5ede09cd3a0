"""The losses' wiring and arithmetic, on tiny networks that are called directly."""

import collections
import functools
import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces as gs
from keras import ops

from rollyard.agents.dreamer.learner import _uses_xla, learner_for
from rollyard.agents.dreamer.losses import (
    actor_loss,
    imagine_trajectories,
    lambda_returns,
    value_loss,
)
from rollyard.agents.dreamer.networks import Encoders, Latent
from rollyard.agents.dreamer.policy import _acting_network
from rollyard.agents.dreamer.preprocessing import DreamerInputs
from rollyard.agents.dreamer.unrolling import SEEDS, Noise
from rollyard.agents.nn import backend
from rollyard.agents.nn.fast_ops import FAST_OPS, sum_of_squares
from rollyard.agents.nn.layers import Layers, WeightRecorder
from rollyard.agents.nn.network import Network
from rollyard.agents.nn.optimizers import GroupedAdam
from rollyard.agents.nn.outliers import Outliers
from rollyard.envs.spaces import Spaces
from tests.support.pipelines import ROOT, WORLD, config_of

BOTH = gs.Dict(image=gs.Box(0, 255, (8, 10, 3), np.uint8), speed=gs.Box(-1, 1, (2,)))
PICTURE = gs.Box(0, 255, (8, 8, 1), np.uint8)
BOX, CHOICES = gs.Box(-1, 1, (2,)), gs.MultiDiscrete([2, 3])
rng = np.random.default_rng(0)


class Rig:
    def __init__(self, kind, *overrides, observation=BOTH, action=BOX, mask=None):
        self.config = config_of(*WORLD, f"agent.kind={kind}", "agent.free_nats=0", *overrides).agent
        self.spaces = spaces = Spaces(observation, action, mask)
        self.inputs = DreamerInputs.blank(self.config, spaces)
        self.learner = learner_for(self.config, self.inputs.shapes)
        # Heads start at zero, and would pass no gradient on.
        drawn = self.learner.initial_weights(0).items()
        self.weights = {k: np.float32(w + rng.normal(0, 0.2, w.shape)) for k, w in drawn}
        size = (self.config.batch_length, self.config.batch_size)
        self.rows = {
            leaf.name: rng.uniform(0, 9, (*size, *leaf.shape)).astype(leaf.dtype)
            for leaf in spaces.leaves
        } | {
            "action": rng.integers(2, size=(*size, 2)),
            "reward": rng.normal(size=size).astype("f4"),
            "first": np.zeros(size, bool),
            "terminated": rng.random(size) < 0.2,
        }

    def batch(self):
        extra = {"starts": np.arange(4, dtype=np.int32), "seeds": np.ones((SEEDS, 2), np.uint32)}
        return backend.to_device(self.inputs.batch(self.rows) | extra)

    def terms(self, weights):
        layers, batch = Layers(weights, FAST_OPS), self.batch()
        noise = Noise(batch["seeds"])
        fixed = {k: ops.stop_gradient(w) for k, w in weights.items() if k.startswith("disen_rew")}
        terms, seen = self.learner.model.losses(
            layers, batch, noise, lambda _: layers.replacing(fixed)
        )
        return terms, seen

    def moved_by(self, loss):
        gradients, _ = backend.gradient(lambda w: (loss(w), None), backend.to_device(self.weights))
        return {".".join(k.split(".")[:2]) for k, g in gradients.items() if np.any(g)}


TASK, OTHER = {"model.encoder", "model.rssm"}, {"disen.encoder", "disen.rssm"}
SHARED = {"div": TASK, "reward_loss": {*TASK, "model.reward"}, "pcont_loss": {*TASK, "model.pcont"}}
MOVES = {
    "dreamer": SHARED | {"image_loss": {*TASK, "model.decoder"}},
    "inverse": SHARED | {"action_loss": {"model.encoder", "model.action"}},
    "tia": {
        **SHARED,
        "image_loss": {*TASK, *OTHER, "decode.task", "decode.distractor", "decode.mask"},
        "disen_div": OTHER,
        "disen_only_loss": {*OTHER, "disen.decoder"},
        "disen_reward_loss": OTHER,
        "opening_loss": {*TASK, *OTHER, "decode.task", "decode.distractor", "decode.mask"},
    },
}


@pytest.mark.parametrize("kind", MOVES)
def test_each_term_moves_only_its_own_weights(kind):
    rig = Rig(kind)
    terms, _ = rig.terms(rig.weights)
    moved = {name: rig.moved_by(lambda w, name=name: rig.terms(w)[0][name].value) for name in terms}
    assert moved == MOVES[kind]
    assert [name for name, term in terms.items() if term.weight < 0] == ["disen_reward_loss"] * (
        kind == "tia"
    )


@pytest.mark.parametrize(
    ("rate", "groups"),
    [
        ("model_lr", {"model", "disen", "decode"}),
        ("disen_reward_lr", {"disen_reward"}),
        ("actor_lr", {"actor"}),
        ("value_lr", {"value"}),
    ],
)
def test_each_optimiser_moves_only_its_own_group(rate, groups):
    others = {"model_lr", "disen_reward_lr", "actor_lr", "value_lr"} - {rate}
    still = [f"agent.{name}=1e-30" for name in others]
    rig = Rig("tia", *still, "agent.num_reward_opt_iters=7", observation=BOX)
    old = backend.to_device(rig.learner.initial_state(rig.weights))
    new, _ = rig.learner._update(old, rig.batch())
    assert {k for k, g in new.groups.items() if np.any(g.vector != old.groups[k].vector)} == groups
    steps = {name: int(group.moments.steps) for name, group in new.groups.items()}
    assert steps == dict.fromkeys(old.groups, 1) | {"disen_reward": 7}


@pytest.mark.parametrize("action", [BOX, CHOICES], ids=["dynamics", "reinforce"])
def test_actor_and_value_losses_do_not_reach_each_other(action):
    rig = Rig("dreamer", observation=BOX, action=action)
    heads, batch = rig.learner.model.heads, rig.batch()
    start = Latent(*map(ops.stop_gradient, rig.terms(rig.weights)[1].latent))

    def imagine(weights):
        actor = {name: w for name, w in weights.items() if name.startswith("actor")}
        layers = Layers(backend.to_device(rig.weights) | actor, ops)
        return imagine_trajectories(layers, heads, start, batch["continues"], Noise(batch["seeds"]))

    assert rig.moved_by(lambda w: value_loss(Layers(w, ops), heads, imagine(w))) == {"value.head"}
    moved = rig.moved_by(lambda w: actor_loss(Layers(w, ops), heads, imagine(w), 1.0)[0])
    assert moved == {"actor.head"}
    imagined = imagine(rig.weights)
    np.testing.assert_array_equal(imagined.weights[0], batch["continues"])
    if action is CHOICES:  # the third option of the first part only pads it
        assert not np.any(imagined.steps.action[..., 2]) and np.all(
            ops.sum(imagined.steps.action, -1) == 2
        )


MASKED = gs.Dict(legal=gs.MultiBinary(5), speed=BOX)


def masked_rig():
    rig = Rig("dreamer", "agent.horizon=50", observation=MASKED, action=CHOICES, mask="legal")
    rig.rows["observation.legal"][:] = [1, 0, 0, 1, 1]
    return rig


def test_the_mask_head_learns_the_options_that_each_row_allows():
    rig = masked_rig()
    rig.weights["model.mask.out.kernel"] *= 0
    rig.weights["model.mask.out.bias"] = np.float32([20, -20, -20, -20, 20, 0])
    loss = rig.terms(rig.weights)[0]["mask_loss"].value
    assert float(loss) == pytest.approx(np.log(2), abs=1e-5)  # of the last option alone
    assert rig.moved_by(lambda w: rig.terms(w)[0]["mask_loss"].value) == {"model.mask"}


@pytest.mark.parametrize(
    ("logits", "shares"),
    [
        ([20, -20, 20, -20, 20, 20], [1, 0, 0, 0, 0.005, 0.995]),
        ([-40, -20, 20, 20, -20, 0], [0, 1, 0, 0.5, 0, 0.5]),
    ],
    ids=["certain", "none allowed, and one by chance"],
)
def test_imagination_takes_only_the_options_that_the_model_allows(logits, shares):
    rig = masked_rig()
    for head, bias in {"model.mask": logits, "actor.head": [0, 20, 40, 0, 0, 20]}.items():
        rig.weights[f"{head}.out.kernel"] *= 0
        rig.weights[f"{head}.out.bias"] = np.float32(bias)
    layers, heads, batch = Layers(rig.weights, ops), rig.learner.model.heads, rig.batch()
    start, noise = rig.terms(rig.weights)[1].latent, Noise(batch["seeds"])
    imagined = imagine_trajectories(layers, heads, start, batch["continues"], noise)
    taken = np.mean(imagined.steps.action, axis=(0, 1))
    np.testing.assert_allclose(taken, shares, rtol=0.1, atol=0.005)
    assert not np.any(imagined.steps.action * (1 - imagined.steps.allowed))
    assert 0 < actor_loss(layers, heads, imagined, 1.0)[1] < 0.04  # nor has the entropy others


def test_a_masked_run_of_an_earlier_format_keeps_its_weights():
    config = config_of(*WORLD).agent
    old, new = (Spaces(MASKED, CHOICES, "legal", version=version) for version in (1, 2))
    assert [DreamerInputs.blank(config, x).shapes.has_masks for x in (old, new)] == [False, True]


@pytest.mark.parametrize(
    ("override", "observation", "rewards", "scales"),
    [
        ("seed=0", PICTURE, [0, 2], [1, -5]),
        ("seed=0", gs.Box(0, 255, (16, 16, 2), np.uint8), [0, 200], [8, -40]),
        ("seed=0", PICTURE, [1, 3], [2.5, -12.5]),
        ("seed=0", PICTURE, [1, 1], [10, -50]),
        ("seed=0", BOX, [1, 3], [1, -1]),
        ("agent.normalize=false", PICTURE, [1, 3], [1, -1]),
        ("agent={reward_scale: 0, disen_neg_rew_scale: 7}", PICTURE, [1, 3], [0, -7]),
    ],
)
def test_tias_scales_follow_the_picture_and_the_rewards(override, observation, rewards, scales):
    rig = Rig("tia", override, observation=observation)
    rows = {"observation": rig.rows["observation"][0, :2], "reward": np.float32(rewards)}
    stored = rig.inputs.fitted([rows], Outliers()).weights()
    rig.inputs = DreamerInputs.trained(rig.config, rig.spaces, stored)
    terms, _ = rig.terms(rig.weights)
    found = [float(terms[name].weight) for name in ("reward_loss", "disen_reward_loss")]
    assert found == pytest.approx(scales)


def test_the_papers_preset_keeps_the_papers_scales():
    papers = config_of("tia-dmc").agent.model_dump()
    rig = Rig(
        "tia",
        {"agent": {k: v for k, v in papers.items() if k.endswith(("_scale", "mask", "normalize"))}},
        observation=PICTURE,
    )
    assert {name: term.weight for name, term in rig.terms(rig.weights)[0].items()} == {
        **dict.fromkeys(("div", "reward_loss", "image_loss", "disen_div"), 1),
        **{"pcont_loss": 10, "disen_only_loss": 1.5, "disen_reward_loss": -20_000},
    }


def test_the_entropy_bonus_pulls_back_an_actor_that_tanh_has_saturated():
    rig = Rig("dreamer", observation=BOX)
    for head in ("actor.head", "model.reward", "value.head"):
        rig.weights[f"{head}.out.kernel"] *= 0
    rig.weights["model.pcont.out.kernel"] *= 0  # so that no action changes a return
    rig.weights["actor.head.out.bias"] = np.float32([5, -5, 0, 0])
    heads, batch = rig.learner.model.heads, rig.batch()
    start = rig.terms(rig.weights)[1].latent

    def loss(weights):
        layers, noise = Layers(weights, ops), Noise(batch["seeds"])
        imagined = imagine_trajectories(layers, heads, start, batch["continues"], noise)
        return actor_loss(layers, heads, imagined, 1.0)[0], None

    gradients, _ = backend.gradient(loss, backend.to_device(rig.weights))
    assert np.all(gradients["actor.head.out.bias"][:2] * np.float32([1, -1]) > 1e-4)


def test_no_head_learns_the_filler_reward_of_a_first_row():
    rig = Rig("tia", observation=BOX)
    rig.rows["first"][2] = True

    def losses():
        terms, _ = rig.terms(rig.weights)
        return np.array([terms[name].value for name in ("reward_loss", "disen_reward_loss")])

    before = losses()
    rig.rows["reward"][2] += 5
    assert np.all(losses() == before)
    rig.rows["reward"][3] += 5
    assert np.all(losses() != before)


def test_the_inverse_head_predicts_the_action_between_two_observations_without_seeing_it():
    rig = Rig("inverse", observation=BOX)

    def loss(action):
        rig.rows["action"] = action
        return float(rig.terms(rig.weights)[0]["action_loss"].value)

    # If its guess does not depend on the actions, its loss is this very parabola in them.
    action = rng.normal(size=rig.rows["action"].shape)
    curvature = loss(action) + loss(-action) - 2 * loss(0 * action)
    assert curvature == pytest.approx(np.square(action[1:]).sum(axis=-1).mean(), rel=1e-4)


def test_a_first_row_forgets_all_before_it():
    rig = Rig("dreamer", observation=BOX)
    rig.rows["first"][2] = True
    states = [np.array(rig.terms(rig.weights)[1].state)]
    rig.rows["observation"][:2] += 1
    rig.rows["action"][:3] += 1
    states.append(np.array(rig.terms(rig.weights)[1].state))
    changed = np.any(states[0] != states[1], axis=1).reshape(rig.config.batch_length, -1)
    assert changed[:2].all() and not changed[2:].any()


def test_lambda_returns_stop_at_a_termination():
    reward, discount, value = np.float32([[1, 2, 4], [0.5, 0, 0.5], [8, 16, 32]])
    returns = lambda_returns(*map(ops.convert_to_tensor, (reward, discount, value)), 0.75)
    np.testing.assert_allclose(returns, [1 + 0.5 * (0.25 * 8 + 0.75 * 2), 2, 4 + 0.5 * 32])


def test_acting_in_numpy_follows_the_states_that_learning_computes():
    rig = Rig("dreamer", observation=BOX)
    policy = rig.config.policy(rig.spaces, rig.weights | rig.inputs.weights())
    state = theirs = policy.initial_state(rig.config.batch_size)
    for seen in rig.rows["observation"]:
        inputs = rig.inputs.observation({"observation": seen}) | {"noise": 0 * state["stoch"]}
        latent, actor = _acting_network(rig.config, rig.inputs.shapes).forward(
            Layers(backend.to_device(rig.weights), ops), backend.to_device(inputs | theirs)
        )
        action, state = policy.act({"observation": seen}, state, rng, True)
        theirs = latent._asdict() | {"action": action}
        np.testing.assert_allclose(action, np.tanh(5 * np.tanh(actor[:, :2] / 5)), atol=1e-5)
    assert np.ptp(action) > 0.01


@pytest.mark.parametrize("shape", [(32, 32, 3), (64, 64, 1), (84, 84, 4), (13, 50, 2)])
def test_a_decoder_gives_the_images_shape(shape):
    config = config_of(*WORLD).agent
    shapes = DreamerInputs.blank(config, Spaces(gs.Box(0, 255, shape, np.uint8), BOX)).shapes
    encoders, layers = Encoders(config, shapes, 2), WeightRecorder(FAST_OPS)
    embedding = encoders.encode(layers, "in", {"image_0": ops.zeros((3, *shape))})
    assert encoders.decode(layers, "out", embedding)["image_0"].shape == (3, *shape)


def with_gradients(function, at):
    def loss(at):
        result = function(*at)
        return ops.sum(ops.sin(result)), result

    gradients, result = backend.gradient(loss, at)
    return result, *gradients


def assert_all_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


def assert_same_with_gradients(ours, theirs, *shapes):
    at = backend.to_device([rng.standard_normal(shape, np.float32) for shape in shapes])
    assert_all_close(with_gradients(ours, at), with_gradients(theirs, at))


@pytest.mark.parametrize(
    ("sides", "size", "padding"),
    [((1, 1), 5, "valid"), ((3, 4), 6, "valid"), ((4, 3), 5, "valid"), ((3, 5), 4, "same")],
)
def test_the_faster_transposed_convolutions_equal_the_real_one(sides, size, padding):
    assert_same_with_gradients(
        lambda x, kernel, bias: FAST_OPS.upsample(x, kernel, bias, padding),
        lambda x, kernel, bias: ops.conv_transpose(x, kernel, 2, padding) + bias,
        *[(2, *sides, 4), (size, size, 3, 4), (3,)],
    )


@pytest.mark.parametrize("width", [8, 9])
def test_the_faster_convolution_equals_the_real_one(width):
    assert_same_with_gradients(
        lambda x, kernel: FAST_OPS.conv(x, kernel, 2, "valid"),
        lambda x, kernel: ops.conv(x, kernel, 2, "valid"),
        *[(2, 7, width, 3), (4, 4, 3, 5)],
    )


def test_the_faster_elu_and_sum_of_squares_equal_the_real_ones():
    assert_same_with_gradients(FAST_OPS.elu, ops.elu, (4, 5))
    assert_same_with_gradients(sum_of_squares, lambda x: ops.sum(x * x), (4, 5))


@pytest.mark.parametrize(("side", "width"), [(32, 31), (64, 62), (84, 78), (20, 20)])
def test_cropping_an_image_does_not_change_its_embedding(side, width):
    config, shape = config_of(*WORLD, "agent.cnn_act=elu").agent, (side, side, 3)
    shapes = DreamerInputs.blank(config, Spaces(gs.Box(0, 255, shape, np.uint8), BOX)).shapes
    encoders = Encoders(config, shapes, 2)
    network = Network(lambda layers, x: encoders.encode(layers, "in", x), {"image_0": shape})
    embed = network.bind(network.initial_weights(0))
    whole = {"image_0": rng.standard_normal((1, *shape), np.float32)}
    assert encoders.cropped(whole)["image_0"].shape == (1, side, width, 3)
    np.testing.assert_allclose(embed(encoders.cropped(whole)), embed(whole), atol=1e-5)


def test_the_papers_sizes_have_the_papers_weights():
    """Counted from the papers' architecture, for six actions."""
    spaces = Spaces(gs.Box(0, 255, (64, 64, 3), np.uint8), gs.Box(-1, 1, (6,)))
    config = config_of("dreamer-dmc").agent
    layouts = learner_for(config, DreamerInputs.blank(config, spaces).shapes).optimizer.layouts
    counts = collections.Counter()
    for layout in layouts.values():
        for name, shape in layout.shapes.items():
            counts[tuple(name.split(".")[:2])] += np.prod(shape)
    assert list(counts.values()) == [616_412, 7_505_418, 1_363_635, 291_201, 1_112_075, 451_601]


def test_float16_skips_a_step_that_overflows_and_halves_its_scale():
    optimizer = GroupedAdam({"a.w": (1,)}, {"a": 0.1}, 100, 0, "float16")
    groups = backend.to_device(optimizer.initial_groups({"a.w": np.float32([1])}))
    for expected in [(1, 2**14), (1, 2**13), (0.9, 2**13)]:
        loss = lambda w: (ops.sum(ops.cast(w["a.w"], "float32")) * 4, None)  # noqa: E731
        groups, norms, _ = optimizer.step(groups, loss)
        assert (float(groups["a"].vector[0]), float(groups["a"].loss_scale)) == pytest.approx(
            expected
        )
    assert float(norms["a_grad_norm"]) == 4


@pytest.mark.parametrize("xla", [False, True])
def test_a_long_scan_equals_its_steps_one_by_one(xla):
    def step(elu, weight, state, given):
        return elu(weight * state + given)

    def in_a_loop(weight, first, inputs):
        return backend.scan(functools.partial(step, FAST_OPS.elu, weight), first, inputs)

    def one_by_one(weight, first, inputs):
        one = functools.partial(step, ops.elu, weight)
        return ops.stack([*itertools.accumulate(ops.unstack(inputs), one, initial=first)][1:])

    at = [np.float32(0.7), *(rng.standard_normal(shape, np.float32) for shape in [3, (21, 3)])]
    found = backend.jit(functools.partial(with_gradients, in_a_loop), xla=xla)(at)
    assert_all_close(found, with_gradients(one_by_one, backend.to_device(at)))


def test_noise_under_xla_is_normal_and_follows_its_seed():
    draw = backend.jit(lambda seed: backend.normal((50_000,), seed), xla=True)
    first, again, other = (np.asarray(draw(np.uint32([1, last]))) for last in (2, 2, 3))
    assert np.array_equal(first, again) and abs(np.corrcoef(first, other)[0, 1]) < 0.02
    quantiles = np.quantile(first, [0.0228, 0.1587, 0.5, 0.8413, 0.9772])
    np.testing.assert_allclose(quantiles, [-2, -1, 0, 1, 2], atol=0.04)


@pytest.mark.parametrize(
    ("overrides", "observation", "xla"),
    [
        ([], BOX, True),
        (["agent.xla=false"], BOX, False),
        (["agent.num_units=400"], BOX, None),
        ([], PICTURE, None),
    ],
)
def test_a_cpu_compiles_whole_updates_only_of_small_models(overrides, observation, xla):
    config = config_of("dreamer-pendulum", *overrides).agent
    assert _uses_xla(config, DreamerInputs.blank(config, Spaces(observation, BOX)).shapes) is xla


def test_a_large_group_takes_the_same_step_with_xla():
    optimizer = GroupedAdam({"a.w": (300_000,)}, {"a": 0.1}, 100, 0.01, "float32")
    groups = optimizer.initial_groups({"a.w": rng.standard_normal(300_000, np.float32)})
    step = lambda groups: optimizer.step(groups, lambda w: (sum_of_squares(w["a.w"]), ()))[0]  # noqa: E731
    plain, fused = (backend.jit(step, xla=xla)(groups)["a"] for xla in (False, None))
    np.testing.assert_allclose(fused.vector, plain.vector, atol=1e-5)
    np.testing.assert_allclose(fused.moments.first, plain.moments.first, rtol=1e-4)


@pytest.mark.parametrize("precision", ["16", "bfloat16"])
def test_low_precision_gives_about_the_same_losses(precision):
    rig = Rig("tia")
    narrow = Rig("tia", f"agent.precision={precision}").learner
    start, batch = backend.to_device(rig.learner.initial_state(rig.weights)), rig.batch()
    (_, exact), (new, rough) = (one._update(start, batch) for one in (rig.learner, narrow))
    for name in ("image_loss", "reward_loss", "div", "value_loss"):
        assert float(rough[name]) == pytest.approx(float(exact[name]), rel=0.1)
    assert {group.vector.dtype.name for group in new.groups.values()} == {"float32"}


@pytest.mark.slow
def test_jax_learns_with_the_same_code_and_acts_on_the_same_weights(tmp_path):
    """Both ways: each back end acts on what the other has learned."""
    code = (
        "from tests.agents.test_world_models import exchange; exchange(*__import__('sys').argv[1:])"
    )
    exchange(tmp_path / "tensorflow.npz")
    arguments = [sys.executable, "-c", code, tmp_path / "jax.npz", tmp_path / "tensorflow.npz"]
    subprocess.run(arguments, env=os.environ | {"KERAS_BACKEND": "jax"}, cwd=ROOT, check=True)
    exchange(tmp_path / "again.npz", tmp_path / "jax.npz")


def exchange(ours, theirs=None):
    rig = Rig("tia", "agent.horizon=1", "agent.batch_length=2", observation=PICTURE)
    seen = {leaf.name: np.full((1, *leaf.shape), 3, leaf.dtype) for leaf in rig.spaces.leaves}

    def actions(weights):
        policy, acted = rig.config.policy(rig.spaces, weights), []
        state = policy.initial_state(1)
        for _ in range(3):
            action, state = policy.act(seen, state, rng, True)
            acted.append(action)
        return np.array(acted)

    if theirs:
        saved = dict(np.load(theirs))
        np.testing.assert_allclose(actions(saved), saved["acted"], atol=1e-5)
        assert np.ptp(saved["acted"], axis=0).min() > 1e-4
    update = rig.learner.update if theirs and "jax" in str(ours) else rig.learner._update
    learned, _ = update(backend.to_device(rig.learner.initial_state(rig.weights)), rig.batch())
    weights = rig.learner.optimizer.weights(learned.groups) | rig.inputs.weights()
    assert all(np.any(weights[name] != rig.weights[name]) for name in rig.weights)
    np.savez(ours, acted=actions(weights), **weights)


def test_what_lies_far_beyond_random_play_can_still_be_told_apart():
    inputs = Rig("dreamer", observation=BOX).inputs
    inputs = inputs.fitted(
        [{"observation": rng.normal(0, 0.01, (99, 2)), "reward": np.full(99, 1e-4)}], Outliers()
    )
    far = inputs.observation({"observation": np.float32([[0.5, 0], [1, 0]])})["vector"][:, 0]
    assert 5 < far[0] < far[1] - 0.5 < 10 and inputs.reward_size == 0.1
