"""A whole policy in torch: from the environment's own observations to its own actions."""

from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchSquashedGaussian
from ray.rllib.utils.numpy import MAX_LOG_NN_OUTPUT, MIN_LOG_NN_OUTPUT, SMALL_NUMBER

from rollyard.agents.nn.layers import Tensor
from rollyard.agents.rllib.spaces import RLlibSpaces
from rollyard.envs.actions import Choices, Continuous
from rollyard.envs.observations import Leaf

_CLIP = 10  # MeanStdFilter's


class Graph(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, view: RLlibSpaces, module: Any, statistics: Any) -> None:
        """`statistics`: the observation filter's, if there is one."""
        super().__init__()
        self._view, self._statistics = view, statistics
        self.module = module

    def forward(self, noise: Tensor, *leaves: Tensor) -> Tensor:
        """`noise` is standard normal for a Box, or else Gumbel. Zeros give the likeliest action."""
        out = self.module.forward_inference({Columns.OBS: self._inputs(leaves)})
        actions, space = self._view.spaces.actions, self._view.spaces.action
        if isinstance(actions, Continuous):
            action = self._scaled(actions, self._drawn(out[Columns.ACTION_DIST_INPUTS], noise))
        elif Columns.ACTIONS in out:  # DQN chooses by itself
            action = out[Columns.ACTIONS][:, None] + torch.tensor(actions.start)
        else:
            action = _chosen(actions, out[Columns.ACTION_DIST_INPUTS] + noise)
        dtype = torch.from_numpy(np.zeros(0, space.dtype)).dtype
        return action.to(dtype).reshape(-1, *space.shape or ())

    def _inputs(self, leaves: tuple[Tensor, ...]) -> Tensor:
        if image := self._view.image:
            x = leaves[0].float().permute(*image.axes).reshape(-1, *image.shape)
            x = (x - image.low) / (image.high - image.low)
        else:
            x = torch.cat(list(map(_flat, self._view.spaces.leaves, leaves)), dim=1)
        if (seen := self._statistics) is None:
            return x
        mean, std = (torch.tensor(np.float32(y)) for y in (seen.mean, seen.std + SMALL_NUMBER))
        return ((x - mean) / std).clamp(-_CLIP, _CLIP)

    def _drawn(self, inputs: Tensor, noise: Tensor) -> Tensor:
        mean, log_std = inputs.split(self._view.action.shape[0], dim=1)  # type: ignore[index]
        drawn = mean + log_std.clamp(MIN_LOG_NN_OUTPUT, MAX_LOG_NN_OUTPUT).exp() * noise
        is_squashed = issubclass(self.module.get_inference_action_dist_cls(), TorchSquashedGaussian)
        # SAC squashes what it draws, but only clips its likeliest action.
        return torch.where(noise == 0, mean, drawn.tanh()) if is_squashed else drawn

    def _scaled(self, actions: Continuous, action: Tensor) -> Tensor:
        scaled = torch.tensor(actions.centre) + torch.tensor(actions.radius) * action.double()
        scaled = scaled.round() if actions.whole else scaled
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
