"""Draws the world model's open-loop predictions beside the true frames, and TIA's separation."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from rollyard.agents.dreamer.learner import Learner
from rollyard.agents.dreamer.losses import TIA, Inverse
from rollyard.agents.dreamer.networks import RSSM, Latent, feature
from rollyard.agents.dreamer.unrolling import SEEDS, Noise, as_rows, by_time, observe
from rollyard.agents.nn import backend
from rollyard.agents.nn.layers import Layers, Tensor, Tensors
from rollyard.agents.nn.optimizers import Groups
from rollyard.core.protocols import Array, Arrays

SEQUENCES, LENGTH = 3, 15
_OBSERVED = 5  # steps; the rest is predicted from the actions alone
_KEY = "image_0"


def draw_predictions(learner: Learner, groups: Groups, batch: Arrays) -> Arrays:
    """Return RGB images by name, `[height, width, 3]`, with time running to the right."""
    if isinstance(learner.model, Inverse):  # which has no decoder
        return {}
    seen = _compiled(learner)(groups, batch)
    truth, predicted = seen["truth"], seen["predicted"]
    strips = {"open_loop": _strips(truth, predicted, (predicted - truth) / 2)}
    if "mask" in seen:
        task = seen["mask"] * (seen["task"] + 0.5) - 0.5  # no loss shapes what the mask hides
        strips["separation"] = _strips(truth, task, seen["distractor"], seen["mask"] - 0.5)
    return strips


@functools.cache
def _compiled(learner: Learner) -> Callable[..., Any]:
    return backend.compiled(functools.partial(_predict, learner), convolutional=True)


def _predict(learner: Learner, groups: Groups, batch: Tensors) -> Tensors:
    layers, model = learner.layers(groups), learner.model
    targets = model.task.encoders.targets(layers, batch)
    task = _open_loop(layers, model.task, batch, targets)
    if isinstance(model, TIA):
        distractor = _open_loop(layers, model.distractor, batch, targets)
        mixture = model.mix(layers, task, distractor)[_KEY]
        drawn = {"predicted": mixture.joint, **mixture._asdict()}
    else:
        drawn = {"predicted": model.task.encoders.decode(layers, "model.decoder", task)[_KEY]}
    return {"truth": targets[_KEY], **{name: layers.to_float32(x) for name, x in drawn.items()}}


def _open_loop(layers: Layers, rssm: RSSM, batch: Tensors, targets: Tensors) -> Tensor:
    def step(before: Latent, action: Tensor) -> Latent:
        deter = rssm.advance(layers, before, action)
        return Latent(deter, layers.to_dtype(rssm.prior(layers, deter).mean))

    seen = observe(layers, rssm, batch, targets, Noise(ops.zeros((SEEDS, 2), "uint32")), LENGTH)
    last = Latent(*(by_time(part, LENGTH)[_OBSERVED - 1] for part in seen.latent))
    later = backend.scan(step, last, by_time(layers.to_dtype(batch["action"]), LENGTH)[_OBSERVED:])
    return ops.concatenate([seen.state[: _OBSERVED * SEQUENCES], as_rows(feature(layers, later))])


def _strips(*rows: Array) -> Array:
    """Tile frames `[time * sequence, height, width, channel]`, from -0.5 to 0.5, into one image."""
    coloured = [x if x.shape[-1] == 3 else np.repeat(x[..., -1:], 3, axis=-1) for x in rows]
    framed = np.pad(coloured, [(0, 0), (0, 0), (0, 1), (0, 1), (0, 0)], constant_values=0.5)
    grid = framed.reshape(len(rows), LENGTH, SEQUENCES, *framed.shape[2:])
    flat = grid.transpose(2, 0, 3, 1, 4, 5).reshape(-1, LENGTH * framed.shape[3], 3)
    picture: Array = np.rint(255 * np.clip(flat + 0.5, 0, 1)).astype(np.uint8)
    return picture
