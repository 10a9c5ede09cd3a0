"""A module's weights as an ONNX graph, which is checked against RLlib's own way of acting."""

import copy
import io
import warnings
from typing import Any

import numpy as np
import onnx
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns

from rollyard.agents.nn.onnx.tracing import OPSET
from rollyard.agents.rllib import observation_filter
from rollyard.agents.rllib.algorithm_config import algorithm_config, refusing
from rollyard.agents.rllib.config import RLlibConfig
from rollyard.agents.rllib.graph import Graph
from rollyard.agents.rllib.policy import GRAPH, NOISE, GraphPolicy
from rollyard.agents.rllib.spaces import RLlibSpaces
from rollyard.core.errors import InputError, RollyardError
from rollyard.core.protocols import Array, Arrays
from rollyard.core.seeds import generator
from rollyard.envs.actions import Continuous
from rollyard.envs.spaces import Spaces


def _mean(graph: Any, x: Any, *_: Any) -> Any:
    return graph.op("ReduceMean", x, axes_i=[-1])


# DQN's duelling head takes one over the last axis, to pass over masked actions. There are none.
torch.onnx.register_custom_op_symbolic("aten::nanmean", _mean, OPSET)


class Exporter:
    """Making one tries the settings and an export, and raises InputError if either fails."""

    def __init__(self, agent: RLlibConfig, spaces: Spaces) -> None:
        self._view = view = RLlibSpaces(spaces)
        config = algorithm_config(agent)
        with refusing("agent.settings"):
            config.environment(observation_space=view.observation, action_space=view.action)
            config.validate()
        what = f"{agent.algorithm} cannot act in {spaces.observation} and {spaces.action}"
        with refusing(what + (" (if that is no image, set env.images=[])" if view.image else "")):
            both = {DEFAULT_MODULE_ID: (view.observation, view.action)}
            self._module = config.get_rl_module_spec(spaces=both, inference_only=True).build()
        if self._module.is_stateful():
            raise InputError(
                "agent.settings.model_config: a recurrent module cannot be exported. Remove "
                "use_lstm, and add gymnasium.wrappers:FrameStackObservation to env.wrappers."
            )
        with refusing("agent.settings: this module cannot be exported"):
            self._graph(None, _samples(spaces))

    def export(self, state: Arrays, statistics: Any, observation: Arrays) -> Array:
        """The graph's bytes. It is tried on a batch of observations."""
        self._module.set_state(state)
        return self._graph(statistics, observation)

    def _graph(self, statistics: Any, observation: Arrays) -> Array:
        actions, inputs = self._view.spaces.actions, map(torch.tensor, observation.values())
        width = actions.size if isinstance(actions, Continuous) else actions.options.sum()
        noise, file = np.zeros((1, width), np.float32), io.BytesIO()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                Graph(self._view, self._module, statistics),
                (torch.tensor(noise), *inputs),
                file,
                input_names=[NOISE, *observation],
                output_names=["action"],
                dynamic_axes={NOISE: {0: "draws"}}
                | {name: {0: "batch"} for name in (*observation, "action")},
                opset_version=OPSET,
                dynamo=False,  # which takes seconds, and writes the weights to a second file
            )
        model = onnx.load_from_string(file.getvalue())
        if any(given.name == NOISE for given in model.graph.input):  # this makes it optional
            model.graph.initializer.append(onnx.numpy_helper.from_array(noise, NOISE))
        graph = np.frombuffer(model.SerializeToString(), np.uint8)
        self._check(graph, statistics, observation)
        return graph

    def _check(self, graph: Array, statistics: Any, observation: Arrays) -> None:
        spaces, inputs = (
            self._view.spaces,
            observation_filter.applied(statistics, self._view(observation)),
        )
        with torch.no_grad():
            out = self._module.forward_inference({Columns.OBS: torch.tensor(inputs)})
        if (own := out.get(Columns.ACTIONS)) is None:
            kind = self._module.get_inference_action_dist_cls()
            own = kind.from_logits(out[Columns.ACTION_DIST_INPUTS]).to_deterministic().sample()
        wanted = spaces.actions.from_env(spaces.actions.to_env(own.numpy().reshape(len(own), -1)))
        found, _ = GraphPolicy(spaces, {GRAPH: graph}).act(observation, {}, generator(0), True)
        # Rounding may tip one choice between two options that are all but equal.
        if np.count_nonzero(~np.isclose(found, wanted, 1e-3, 1e-3).all(axis=1)) > 1:
            raise RollyardError("The ONNX graph does not act as RLlib's module does.")


def _samples(spaces: Spaces) -> Arrays:
    """Within reason, since a bound may be the largest number that there is."""
    space = copy.deepcopy(spaces.observation)
    space.seed(0)
    batch = spaces.read([space.sample() for _ in range(8)])
    return {name: x.clip(-1e3, 1e3) if x.dtype.kind == "f" else x for name, x in batch.items()}
