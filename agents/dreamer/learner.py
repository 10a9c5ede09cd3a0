"""One update of the world model, the actor and the value head, as a pure function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from rollyard.agents.dreamer import losses
from rollyard.agents.dreamer.config import DreamerConfig, TIAConfig
from rollyard.agents.dreamer.networks import Latent
from rollyard.agents.dreamer.preprocessing import Shapes
from rollyard.agents.dreamer.unrolling import SEEDS, Noise
from rollyard.agents.nn import backend
from rollyard.agents.nn.fast_ops import FAST_OPS
from rollyard.agents.nn.layers import Layers, Tensor, Tensors, WeightRecorder
from rollyard.agents.nn.optimizers import GroupedAdam, Groups, ParameterGroup
from rollyard.core.protocols import Arrays

_DTYPES = {"32": "float32", "16": "float16", "bfloat16": "bfloat16"}
_MODEL_GROUPS, _ADVERSARY = ("model", "disen", "decode"), "disen_reward"
_RANGE_RATE = 0.01
_MANY_STEPS = 12  # of the RSSM in an update: enough to repay XLA's seconds of compiling
_SMALL_LAYER = 2**19  # products, in one step of imagination


class LearnerState(NamedTuple):
    groups: Groups
    slow_value: Tensor
    """The target network: a moving average of the value head's vector."""
    return_range: Tensor
    """A moving average of the range from the 5th to the 95th percentile of imagined returns."""


class Learner:
    """The compiled `update`. It holds no weights, so one serves every trainer of its shape."""

    def __init__(self, config: DreamerConfig, shapes: Shapes) -> None:
        self.config = c = config
        self.model = losses.model_for(config, shapes)
        rates = dict.fromkeys(_MODEL_GROUPS, c.model_lr)
        rates |= {"actor": c.actor_lr, "value": c.value_lr}
        rates |= {_ADVERSARY: c.disen_reward_lr} if isinstance(c, TIAConfig) else {}
        self._recorder = WeightRecorder(FAST_OPS)
        backend.dry_run(functools.partial(self._use_every_weight, self._recorder, shapes))
        self.optimizer = GroupedAdam(
            self._recorder.shapes, rates, c.grad_clip, c.weight_decay, _DTYPES[c.precision]
        )
        self.update = backend.jit(self._update, xla=_uses_xla(config, shapes))

    def initial_weights(self, seed: int) -> Arrays:
        return self._recorder.initial_weights(seed)

    def initial_state(self, weights: Arrays) -> LearnerState:
        groups = self.optimizer.initial_groups(weights)
        return LearnerState(groups, groups["value"].vector, np.zeros((), np.float32))

    def layers(self, groups: Groups) -> Layers:
        vectors = {name: group.vector for name, group in groups.items()}
        return Layers(self.optimizer.tensors(vectors), FAST_OPS, self.optimizer.dtype)

    def _update(self, old: LearnerState, batch: Tensors) -> tuple[LearnerState, Tensors]:
        """All three losses see the weights as they were before the update."""
        layers, noise = self.layers(old.groups), Noise(batch["seeds"])
        model, metrics, latent = self._update_model(old.groups, layers, batch, noise)

        pick = functools.partial(backend.take_rows, rows=batch["starts"])
        start = Latent(*map(pick, latent))
        slow = layers.replacing(self.optimizer.tensors({"value": old.slow_value}))
        continues, heads = pick(batch["continues"]), self.model.heads

        def imagine(actor: Tensors) -> losses.Trajectories:
            acting = slow.replacing(actor)
            return losses.imagine_trajectories(acting, heads, start, continues, noise)

        actor_critic, more, imagined = self._update_actor_critic(old, layers, imagine)

        returns = ops.sort(imagined.returns[0, :, 0])
        margin = round(0.05 * (returns.shape[0] - 1))
        change = returns[-1 - margin] - returns[margin] - old.return_range
        return_range = old.return_range + _RANGE_RATE * change
        behind = actor_critic["value"].vector - old.slow_value
        slow_value = old.slow_value + self.config.slow_value_rate * behind
        new = LearnerState(model | actor_critic, slow_value, return_range)
        return new, metrics | more | {"imagined_return": ops.mean(returns)}

    def _update_model(
        self, groups: Groups, layers: Layers, batch: Tensors, noise: Noise
    ) -> tuple[Groups, Tensors, Latent]:
        def loss(weights: Tensors) -> tuple[Tensor, Any]:
            current, adversary = layers.replacing(weights), {}

            def fit(adversary_loss: Callable[[Layers], Tensor]) -> Layers:
                group = self._fit_adversary(groups[_ADVERSARY], adversary_loss)
                adversary[_ADVERSARY] = group
                return current.replacing(self.optimizer.tensors({_ADVERSARY: group.vector}))

            terms, seen = self.model.losses(current, batch, noise, fit)
            total = sum(term.weight * term.value for term in terms.values())
            metrics = {name: term.value for name, term in terms.items()} | {"model_loss": total}
            return total, (metrics, seen.latent, adversary)

        trained = {name: group for name, group in groups.items() if name in _MODEL_GROUPS}
        # TIA's joint reconstruction is part of both models' losses, so its decoders get it twice.
        stepped, norms, extra = self.optimizer.step(trained, loss, gains={"decode": 2})
        metrics, latent, adversary = extra
        return stepped | adversary, metrics | norms, Latent(*map(ops.stop_gradient, latent))

    def _fit_adversary(
        self, adversary: ParameterGroup, adversary_loss: Callable[[Layers], Tensor]
    ) -> ParameterGroup:
        def loss(weights: Tensors) -> tuple[Tensor, None]:
            return adversary_loss(Layers(weights, FAST_OPS)), None

        def step(_index: Tensor, group: ParameterGroup) -> ParameterGroup:
            stepped, _, _ = self.optimizer.step({_ADVERSARY: group}, loss, dtype="float32")
            return stepped[_ADVERSARY]

        assert isinstance(self.config, TIAConfig)
        last = ops.fori_loop(0, self.config.num_reward_opt_iters, step, adversary)
        fitted: ParameterGroup = keras.tree.map_structure(ops.stop_gradient, last)
        return fitted

    def _update_actor_critic(
        self, old: LearnerState, layers: Layers, imagine: Callable[[Tensors], losses.Trajectories]
    ) -> tuple[Groups, Tensors, losses.Trajectories]:
        heads, step = self.model.heads, self.optimizer.step
        # REINFORCE needs no gradient through the trajectories.
        fixed = None if heads.shapes.numbers else imagine({})

        def actor_loss(weights: Tensors) -> tuple[Tensor, Any]:
            imagined, current = fixed or imagine(weights), layers.replacing(weights)
            loss, entropy = losses.actor_loss(current, heads, imagined, old.return_range)
            return loss, ({"actor_loss": loss, "action_ent": entropy}, imagined)

        def value_loss(weights: Tensors) -> tuple[Tensor, Any]:
            loss = losses.value_loss(layers.replacing(weights), heads, imagined)
            return loss, {"value_loss": loss}

        actor, actor_norm, (metrics, imagined) = step({"actor": old.groups["actor"]}, actor_loss)
        value, value_norm, more = step({"value": old.groups["value"]}, value_loss)
        return actor | value, metrics | more | actor_norm | value_norm, imagined

    def _use_every_weight(self, layers: Layers, shapes: Shapes) -> None:
        """Run the losses on one sequence of two rows, so that `layers` records their weights."""
        scalars = dict.fromkeys(("reward", "continues", "not_first"), (1,))
        row = {**shapes.observation, "action": (shapes.action,), **scalars}
        row |= {"allowed": (shapes.one_hot,)} if shapes.has_masks else {}
        batch = {key: ops.zeros((2, *shape)) for key, shape in row.items()}
        batch["reward_variance"] = ops.ones(())
        noise = Noise(ops.zeros((SEEDS, 2), "uint32"))
        brief = self.config.model_copy(update={"batch_length": 2, "horizon": 1})
        model = losses.model_for(brief, shapes)
        _, seen = model.losses(layers, batch, noise, lambda _: layers)
        losses.imagine_trajectories(layers, model.heads, seen.latent, batch["continues"], noise)


def _uses_xla(c: DreamerConfig, shapes: Shapes) -> bool | None:
    """On a CPU, XLA speeds up many small steps, but slows down convolutions and large layers."""
    if c.xla is not None:
        return c.xla
    starts = min(c.imagine_starts, c.batch_size * c.batch_length)
    is_small = not shapes.images and starts * max(c.deter_size, c.num_units) ** 2 <= _SMALL_LAYER
    gains = backend.has_gpu() or (is_small and c.batch_length + c.horizon >= _MANY_STEPS)
    return True if gains else None


learner_for = functools.cache(Learner)
