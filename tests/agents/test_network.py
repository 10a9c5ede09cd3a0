"""One forward pass, written with the network kit, in learning, in acting and in ONNX."""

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


def test_an_optimiser_resumes_exactly_from_its_weights_and_state():
    first, second = Regression(VECTOR), Regression(VECTOR)
    assert first.learn(steps=4)["net_gradient_steps"] == 4
    second.optimizer.load(first.optimizer.weights(), first.optimizer.state())
    assert first.learn(steps=4) == second.learn(steps=4)
    np.testing.assert_equal(second.optimizer.weights(), first.optimizer.weights())
