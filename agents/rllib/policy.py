"""Acting from an ONNX graph, without Ray or torch."""

import numpy as np
import onnxruntime

from rollyard.core.protocols import Array, Arrays
from rollyard.envs.actions import Continuous
from rollyard.envs.spaces import Spaces

GRAPH = "policy.onnx"
NOISE = "noise"


class GraphPolicy:
    def __init__(self, spaces: Spaces, weights: Arrays) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = onnxruntime.InferenceSession(weights[GRAPH].tobytes(), options)
        self._noise = {given.name: given for given in self._session.get_overridable_initializers()}
        self._actions = spaces.actions

    def initial_state(self, batch: int) -> Arrays:
        return {}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        inputs = dict(observation)
        if self._noise and not deterministic:
            draw = rng.normal if isinstance(self._actions, Continuous) else rng.gumbel
            shape = (len(next(iter(observation.values()))), self._noise[NOISE].shape[1])
            inputs[NOISE] = draw(size=shape).astype(np.float32)
        [action] = self._session.run(None, inputs)
        return self._actions.from_env(action), state
