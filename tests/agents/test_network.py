"""One forward pass, written with the network kit, in learning, in acting and in ONNX."""

import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces as gs

from rollyard.agents.nn.encoders import encode
from rollyard.agents.nn.features import Features
from rollyard.agents.nn.network import Network, trace_policy
from rollyard.envs.spaces import Spaces

VECTOR = gs.Box(-1, 1, (3,))
WITH_IMAGE = gs.Dict(camera=gs.Box(0, 255, (8, 10, 3), np.uint8), speed=VECTOR)


class Regression:
    """A policy that learns to give the action `TARGET`."""

    TARGET = np.float32([0.5, -0.25])

    def __init__(self, observation):
        self.spaces = Spaces(observation, gs.Box(-9, 9, (2,)))
        self.features = Features(self.spaces)
        self.network = Network(self.forward, self.features.shapes)
        weights = self.network.initial_weights(0)
        self.optimizer = self.network.optimizer("net", weights, self.loss, ["error"], max_norm=10)
        observation.seed(0)
        self.seen = self.spaces.read([observation.sample() for _ in range(16)])

    def forward(self, layers, inputs):
        x = encode(layers, "net", inputs, self.features.images)
        return layers.dense("net.out", layers.mlp("net", x, [16, 8], "tanh"), 2)

    def loss(self, layers, batch):
        error = layers.ops.mean(layers.ops.square(self.forward(layers, batch) - self.TARGET))
        return error, [error]

    def learn(self, steps=1):
        return self.optimizer.update(self.features.inputs(self.seen), 3e-3, steps)

    def initial_state(self, batch):
        return {}

    def act(self, observation, state, rng=None, deterministic=True):
        return self.network.bind(self.optimizer.weights())(self.features.inputs(observation)), state


@pytest.mark.parametrize("observation", [VECTOR, WITH_IMAGE], ids=["vector", "image"])
def test_learning_acting_and_onnx_compute_the_same_function(observation):
    policy = Regression(observation)
    first = policy.learn()["error"]
    for _ in range(40):
        policy.learn()
    action, _ = policy.act(policy.seen, {})
    session = onnxruntime.InferenceSession(
        trace_policy(policy, policy.spaces, True).SerializeToString()
    )
    [exported] = session.run(None, policy.seen)
    np.testing.assert_allclose(exported, policy.spaces.actions.to_env(action), atol=1e-4)
    error = np.mean(np.square(action - policy.TARGET))
    assert policy.learn()["error"] == pytest.approx(error, rel=1e-3) and error < first / 4


@pytest.mark.parametrize("shape", [(8, 10, 3), (9, 15, 1), (37, 40, 4)], ids=str)
def test_a_few_images_in_numpy_give_what_many_give_in_keras(shape):
    policy = Regression(gs.Box(0, 255, shape, np.uint8))
    many, _ = policy.act(policy.seen, {})
    for rows in (1, 8):
        few, _ = policy.act({"observation": policy.seen["observation"][:rows]}, {})
        np.testing.assert_allclose(few, many[:rows], atol=1e-5)
    assert many.std(axis=0).min() > 1e-3


def test_acting_on_the_images_of_a_probe_needs_no_keras_and_ignores_the_number_of_threads():
    code = """if True:
        import sys, numpy as np
        from rollyard.agents.nn.network import Network
        from rollyard.tasks.evaluation.action_check import _OBSERVATIONS
        convolve = lambda layers, inputs: layers.conv("conv", inputs["image"], 90, 4, 2, "valid")
        network = Network(convolve, {"image": (31, 31, 45)})
        images = np.random.default_rng(0).random((_OBSERVATIONS, 31, 31, 45), np.float32)
        sys.stdout.buffer.write(network.bind(network.initial_weights(0))({"image": images}).data)
        assert "keras" not in sys.modules"""
    one, two = (
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"OPENBLAS_NUM_THREADS": threads}
        )
        for threads in "12"
    )
    assert one and one == two


def test_an_optimiser_resumes_exactly_from_its_weights_and_state():
    first, second = Regression(VECTOR), Regression(VECTOR)
    assert first.learn(steps=4)["net_gradient_steps"] == 4
    second.optimizer.load(first.optimizer.weights(), first.optimizer.state())
    assert first.learn(steps=4) == second.learn(steps=4)
    np.testing.assert_equal(second.optimizer.weights(), first.optimizer.weights())
