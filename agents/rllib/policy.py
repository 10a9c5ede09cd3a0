"""RLlib's policy, which acts from an exported ONNX graph, without Ray or torch."""

from typing import TYPE_CHECKING

import numpy as np

from rollyard.agents.nn.onnx.sessions import open_session
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.actions import Continuous
from rollyard.envs.spaces import Spaces

if TYPE_CHECKING:
    from onnx import ModelProto

GRAPH = "policy.onnx"
NOISE = "noise"


class GraphPolicy:
    """Its graph gives the likeliest action, or a sample if it is fed the optional `NOISE`."""

    def __init__(self, spaces: Spaces, weights: Arrays) -> None:
        self._spaces, self._graph = spaces, weights[GRAPH]
        self._session = open_session(self._graph.tobytes())
        self._noise = {given.name: given for given in self._session.get_overridable_initializers()}

    def initial_state(self, batch: int) -> Arrays:
        return {}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        [action] = self._session.run(None, self._inputs(observation, rng, deterministic))
        return self._spaces.actions.from_env(action), state

    def graph(self, deterministic: bool) -> "ModelProto":
        import onnx

        from rollyard.agents.nn.onnx.tracing import Trace

        trace, own = Trace(self._spaces, {}), onnx.load_from_string(self._graph.tobytes())
        return trace.around(own, self._inputs(trace.observation, trace.rng, deterministic))

    def _inputs(self, observation: Arrays, rng: np.random.Generator, deterministic: bool) -> Arrays:
        inputs = dict(observation)
        if self._noise and not deterministic:
            is_normal = isinstance(self._spaces.actions, Continuous)
            shape = (len(next(iter(observation.values()))), self._noise[NOISE].shape[1])
            noise = rng.standard_normal(shape) if is_normal else rng.gumbel(size=shape)
            inputs[NOISE] = noise.astype(np.float32)
        return inputs
