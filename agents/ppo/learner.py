"""PPO's compiled parts: its optimisers, and the forward passes that precede an update."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from rollyard.agents.nn import backend
from rollyard.agents.nn.features import VECTOR
from rollyard.agents.nn.layers import Layers, Tensor, Tensors
from rollyard.agents.nn.sgd import SGD, Batch
from rollyard.agents.ppo import losses
from rollyard.agents.ppo.config import PPOConfig
from rollyard.agents.ppo.networks import FEATURES, MEMORY, ActorCritic, joint_layout, networks_of
from rollyard.core.protocols import Array, Arrays, Segment
from rollyard.envs.observations import as_rows
from rollyard.envs.portable.joint_env import STATE

_IMAGES_AT_ONCE = 256  # bounds the memory that a forward pass takes
_ROWS_AT_ONCE = 2048
_USUAL_EPISODE = 16  # calls have a fixed size, and take one last observation for so many steps


class PPOLearner:
    """Holds no run's weights, so one serves every trainer of its shape, compiled once."""

    def __init__(self, config: PPOConfig, model: ActorCritic) -> None:
        self._model, self._blank = model, _blank_optimizers(config, model)
        convolutional = networks_of(model)[0].convolutional
        self._of_actions = backend.compiled(self._before, convolutional=convolutional)
        self._of_observations = backend.compiled(self._after, convolutional=convolutional)

    def optimizers(self, weights: Arrays) -> dict[str, SGD]:
        """Return the actor's and the critic's, or one for both if they share an extractor."""
        return {name: blank.starting_from(weights) for name, blank in self._blank.items()}

    def estimates(
        self,
        parameters: list[Array],
        batch: Batch,
        segment: Segment,
        inputs_of: Callable[[Arrays], Arrays],
        most_rows: int | None = None,
    ) -> list[Array]:
        """Return each action's log-probability, and the values before and after it, as `[row]`.

        `parameters` are each optimiser's, and `batch` holds the segment's inputs and actions. With
        `most_rows`, their number varies between updates, and is padded so as to compile only once.
        """
        first, following = segment["first"], as_rows(segment["next_observation"])
        on_device = backend.to_device(parameters)
        size = min(most_rows, _ROWS_AT_ONCE) if most_rows else first.size
        size = _IMAGES_AT_ONCE if self._model.images else size
        if notes := as_rows(segment.get("notes", {})):
            state = {STATE: batch["inputs"][STATE]} if self._model.state_size else {}
            batch = batch | {"inputs": notes | state}
        if most_rows:
            batch = _part(batch, _padded(np.arange(first.size), size))
        estimated = _in_parts(self._of_actions, on_device, batch, size)
        log_p, value = (column[: first.size] for column in estimated)
        # A next observation is the next step's own, except at an episode's or the segment's end.
        last = np.flatnonzero(np.concatenate([first[1:], np.ones_like(first[:1])]))
        size = max(_USUAL_EPISODE, size // _USUAL_EPISODE)
        padded = _padded(last, size)
        inputs = inputs_of({name: x[padded] for name, x in following.items()})
        if self._model.memory_size:  # the state of that episode, although the next has begun
            inputs[MEMORY["critic"]] = notes[MEMORY["critic"]][padded]
        [of_last] = _in_parts(self._of_observations, on_device, inputs, size)
        next_value = np.roll(value, -first.shape[1])
        next_value[last] = of_last[: len(last)]
        return [log_p, value, next_value]

    def _before(self, parameters: list[Tensor], batch: Batch) -> list[Tensor]:
        layers = self._layers(parameters)
        model = self._model
        inputs: dict[str, Any] = dict.fromkeys(MEMORY, batch["inputs"])
        if model.memory_size or model.shares_extractor:  # their outputs were noted while acting
            notes = MEMORY if model.memory_size else dict.fromkeys(MEMORY, FEATURES)
            given = batch["inputs"]
            inputs = {network: given | {VECTOR: given[key]} for network, key in notes.items()}
            model = model.heads
        log_p, _ = losses.log_prob_and_entropy(
            model, layers[0], batch | {"inputs": inputs["actor"]}
        )
        return [log_p, model.critic(layers[-1], inputs["critic"])]

    def _after(self, parameters: list[Tensor], inputs: Tensors) -> list[Tensor]:
        return [self._model.critic(self._layers(parameters)[-1], inputs)]

    def _layers(self, parameters: list[Tensor]) -> list[Layers]:
        """The first are the actor's, and the last the critic's."""
        return list(map(SGD.layers, self._blank.values(), parameters))


learner_for = functools.lru_cache(16)(PPOLearner)


def _blank_optimizers(config: PPOConfig, model: ActorCritic) -> dict[str, SGD]:
    (actor, critic), norm = networks_of(model), config.max_grad_norm
    layout = joint_layout(model)
    zeros = layout.unflatten(np.zeros(layout.size, np.float32))
    limit = ("approx_kl", 1.5 * config.target_kl) if config.target_kl else None
    if model.shares_extractor:
        loss = functools.partial(losses.shared_loss, config, model)
        terms = (*losses.ACTOR_TERMS, *losses.CRITIC_TERMS)
        return {
            "shared": SGD("shared", layout, zeros, loss, terms, norm, actor.convolutional, limit)
        }
    actor_loss = functools.partial(losses.actor_loss, model)
    critic_loss = functools.partial(losses.critic_loss, config, model)
    return {
        "actor": actor.optimizer(
            "actor", zeros, actor_loss, losses.ACTOR_TERMS, max_norm=norm, limit=limit
        ),
        "critic": critic.optimizer(
            "critic", zeros, critic_loss, losses.CRITIC_TERMS, max_norm=norm
        ),
    }


def _in_parts(
    function: Callable[..., Any], parameters: list[Tensor], batch: Batch, size: int
) -> list[Array]:
    starts = range(0, len(keras.tree.flatten(batch)[0]), size)
    results = [function(parameters, _part(batch, slice(at, at + size))) for at in starts]
    return [np.concatenate(column) for column in zip(*results, strict=True)]


def _padded(rows: Array, size: int) -> Array:
    """Repeat rows, up to a multiple of `size`."""
    return np.resize(rows, len(rows) + -len(rows) % size)


def _part(batch: Batch, rows: slice | Array) -> Batch:
    return dict(keras.tree.map_structure(lambda array: array[rows], batch))
