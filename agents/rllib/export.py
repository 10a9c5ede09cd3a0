"""Exports an RLlib module as an ONNX graph, and checks it against RLlib's own actions."""

import copy
import io
import warnings
from typing import Any

import numpy as np
import onnx
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchSquashedGaussian
from ray.rllib.utils.numpy import MAX_LOG_NN_OUTPUT, MIN_LOG_NN_OUTPUT, SMALL_NUMBER

from rollyard.agents.nn.layers import Tensor
from rollyard.agents.nn.onnx.contract import ACTION
from rollyard.agents.nn.onnx.tracing import OPSET
from rollyard.agents.rllib import observation_filter
from rollyard.agents.rllib.algorithm_config import algorithm_config, refusing
from rollyard.agents.rllib.config import RLlibConfig
from rollyard.agents.rllib.policy import GRAPH, NOISE, GraphPolicy
from rollyard.agents.rllib.spaces import RLlibSpaces
from rollyard.core.errors import InputError, RollyardError
from rollyard.core.protocols import Array, Arrays
from rollyard.core.seeds import generator
from rollyard.envs.actions import Choices, Continuous
from rollyard.envs.observations import Leaf
from rollyard.envs.spaces import Spaces


def _mean(graph: Any, x: Any, *_: Any) -> Any:
    return graph.op("ReduceMean", x, axes_i=[-1])


# DQN's duelling head takes a nanmean to skip masked actions. Rollyard's runs have no masks.
torch.onnx.register_custom_op_symbolic("aten::nanmean", _mean, OPSET)


class TorchPolicy(torch.nn.Module):  # type: ignore[misc]
    """A whole policy in torch, from the environment's own observations to its own actions."""

    def __init__(self, rllib: RLlibSpaces, module: Any, statistics: Any) -> None:
        """`statistics` are the observation filter's, or None without a filter."""
        super().__init__()
        self._rllib, self._statistics = rllib, statistics
        self.module = module

    def forward(self, noise: Tensor, *leaves: Tensor) -> Tensor:
        """`noise` is standard normal for a Box, or else Gumbel. Zeros give the likeliest action."""
        out = self.module.forward_inference({Columns.OBS: self._inputs(leaves)})
        actions, space = self._rllib.actions, self._rllib.spaces.action
        if isinstance(actions, Continuous):
            action = self._scaled(actions, self._sampled(out[Columns.ACTION_DIST_INPUTS], noise))
        elif Columns.ACTIONS in out:  # DQN chooses by itself
            action = out[Columns.ACTIONS][:, None] + torch.tensor(actions.start)
        else:
            action = _chosen(actions, out[Columns.ACTION_DIST_INPUTS] + noise)
        dtype = torch.from_numpy(np.zeros(0, space.dtype)).dtype
        return action.to(dtype).reshape(-1, *space.shape or ())

    def _inputs(self, leaves: tuple[Tensor, ...]) -> Tensor:
        if image := self._rllib.image:
            x = leaves[0].float().permute(*image.axes).reshape(-1, *image.shape)
            x = (x - image.low) / (image.high - image.low)
        else:
            x = torch.cat(list(map(_flat, self._rllib.spaces.leaves, leaves)), dim=1)
        if (seen := self._statistics) is None:
            return x
        mean, std = (torch.tensor(np.float32(y)) for y in (seen.mean, seen.std + SMALL_NUMBER))
        return ((x - mean) / std).clamp(-observation_filter.CLIP, observation_filter.CLIP)

    def _sampled(self, inputs: Tensor, noise: Tensor) -> Tensor:
        mean, log_std = inputs.split(self._rllib.action.shape[0], dim=1)  # type: ignore[index]
        sample = mean + log_std.clamp(MIN_LOG_NN_OUTPUT, MAX_LOG_NN_OUTPUT).exp() * noise
        is_squashed = issubclass(self.module.get_inference_action_dist_cls(), TorchSquashedGaussian)
        # SAC squashes what it draws, but only clips its likeliest action.
        return torch.where(noise == 0, mean, sample.tanh()) if is_squashed else sample

    def _scaled(self, actions: Continuous, action: Tensor) -> Tensor:
        scaled = torch.tensor(actions.centre) + torch.tensor(actions.radius) * action.double()
        scaled = scaled.round() if actions.whole.any() else scaled
        return scaled.maximum(torch.tensor(actions.low)).minimum(torch.tensor(actions.high))


def _flat(leaf: Leaf, batch: Tensor) -> Tensor:
    rows = batch.reshape(-1, int(np.prod(leaf.shape)))
    if leaf.categories is None:
        return rows.float()
    entry, value = leaf.columns
    return (rows.long().index_select(1, torch.tensor(entry)) == torch.tensor(value)).float()


def _chosen(actions: Choices, scores: Tensor) -> Tensor:
    parts = scores.split(actions.options.sum(axis=1).tolist(), dim=1)
    return torch.stack([part.argmax(dim=1) for part in parts], dim=1) + torch.tensor(actions.start)


class Exporter:
    """Exports modules. Its constructor raises InputError if the settings or a trial export fail."""

    def __init__(self, agent: RLlibConfig, spaces: Spaces) -> None:
        self._rllib = rllib = RLlibSpaces(spaces)
        config = algorithm_config(agent)
        with refusing("agent.settings"):
            config.environment(observation_space=rllib.observation, action_space=rllib.action)
            config.validate()
        what = f"{agent.algorithm} cannot act in {spaces.observation} and {spaces.action}"
        with refusing(what + (" (if that is no image, set env.images=[])" if rllib.image else "")):
            both = {DEFAULT_MODULE_ID: (rllib.observation, rllib.action)}
            self._module = config.get_rl_module_spec(spaces=both, inference_only=True).build()
        if self._module.is_stateful():
            raise InputError(
                "agent.settings.model_config: a recurrent module cannot be exported. Remove "
                "use_lstm, and add gymnasium.wrappers:FrameStackObservation to env.wrappers."
            )
        with refusing("agent.settings: this module cannot be exported"):
            self._graph(None, _samples(spaces))

    def export(self, state: Arrays, statistics: Any, observation: Arrays) -> Array:
        """Return the bytes of a graph, which has been checked on the batch of observations."""
        self._module.set_state(state)
        return self._graph(statistics, observation)

    def _graph(self, statistics: Any, observation: Arrays) -> Array:
        actions, inputs = self._rllib.actions, map(torch.tensor, observation.values())
        width = actions.size if isinstance(actions, Continuous) else actions.options.sum()
        noise, file = np.zeros((1, width), np.float32), io.BytesIO()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                TorchPolicy(self._rllib, self._module, statistics),
                (torch.tensor(noise), *inputs),
                file,
                input_names=[NOISE, *observation],
                output_names=[ACTION],
                dynamic_axes={NOISE: {0: "draws"}}
                | {name: {0: "batch"} for name in (*observation, ACTION)},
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
        spaces = self._rllib.spaces
        inputs = observation_filter.applied(statistics, self._rllib(observation))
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
    """Return random observations, clipped since a bound may be the largest float."""
    space = copy.deepcopy(spaces.observation)
    space.seed(0)
    batch = spaces.read([space.sample() for _ in range(8)])
    return {name: x.clip(-1e3, 1e3) if x.dtype.kind == "f" else x for name, x in batch.items()}
