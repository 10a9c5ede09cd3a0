"""One update of the model, the actor and the value head, as a pure function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from rollyard.agents.dreamer.behaviour import Behaviour, Dream
from rollyard.agents.dreamer.config import DreamerConfig, TIAConfig
from rollyard.agents.dreamer.losses import model_for
from rollyard.agents.dreamer.preprocessing import Shapes
from rollyard.agents.dreamer.rssm import Latent
from rollyard.agents.dreamer.unrolling import SEEDS, Batch, Noise
from rollyard.agents.nn import backend
from rollyard.agents.nn.backend import Tensor
from rollyard.agents.nn.layers import Layers, NewLayers
from rollyard.agents.nn.optimizers import Groups, Optimizers, ParameterGroup, grouped_shapes
from rollyard.core.protocols import Arrays

_DTYPES = {"32": "float32", "16": "float16", "bfloat16": "bfloat16"}
_WORLD, _ADVERSARY = ("model", "disen", "decode"), "disen_reward"
_SPREAD_RATE = 0.01


class Learned(NamedTuple):
    groups: Groups
    slow_value: Tensor
    spread: Tensor
    """Between the 5th and the 95th percentile of imagined returns, as a moving average."""


class Learner:
    """It holds no weights, so one serves every trainer of its shape, compiled once."""

    def __init__(self, config: DreamerConfig, shapes: Shapes) -> None:
        self.config = c = config
        self.model, self.behaviour = model_for(config, shapes), Behaviour(config, shapes)
        rates = {**dict.fromkeys(_WORLD, c.model_lr), "actor": c.actor_lr, "value": c.value_lr}
        rates |= {_ADVERSARY: c.disen_reward_lr} if isinstance(c, TIAConfig) else {}
        self._new = NewLayers(ops)
        backend.dry_run(functools.partial(self._use_every_weight, self._new, shapes))
        self.optimizers = Optimizers(
            grouped_shapes(self._new.shapes),
            rates,
            c.grad_clip,
            c.weight_decay,
            _DTYPES[c.precision],
        )
        self.update = backend.jit(self._update, xla=backend.has_gpu() if c.xla is None else c.xla)

    def initial_weights(self, seed: int) -> Arrays:
        return self._new.drawn_from(seed)

    def start(self, weights: Arrays) -> Learned:
        groups = self.optimizers.start(weights)
        return Learned(groups, groups["value"].vector, np.zeros((), np.float32))

    def layers(self, groups: Groups) -> Layers:
        vectors = {name: group.vector for name, group in groups.items()}
        return Layers(self.optimizers.tensors(vectors), ops, self.optimizers.dtype)

    def _update(self, old: Learned, batch: Batch) -> tuple[Learned, dict[str, Tensor]]:
        """All three see the weights as they were before any of them changed."""
        layers, noise = self.layers(old.groups), Noise(batch["seeds"])
        world, metrics, latent = self._learn_world(old.groups, layers, batch, noise)

        pick = functools.partial(backend.take_rows, rows=batch["starts"])
        start = Latent(*map(pick, latent))
        slow = layers.replacing(self.optimizers.tensors({"value": old.slow_value}))
        dream = functools.partial(
            self.behaviour.dream, start=start, goes_on=pick(batch["goes_on"]), noise=noise
        )
        acting, more, dreamed = self._learn_behaviour(old, layers, slow, dream)

        ordered = ops.sort(dreamed.returns[0, :, 0])
        margin = round(0.05 * (ordered.shape[0] - 1))
        spread = old.spread + _SPREAD_RATE * (ordered[-1 - margin] - ordered[margin] - old.spread)
        behind = acting["value"].vector - old.slow_value
        new = Learned(world | acting, old.slow_value + self.config.slow_value_rate * behind, spread)
        return new, metrics | more | {"imagined_return": ops.mean(ordered)}

    def _learn_world(
        self, groups: Groups, layers: Layers, batch: Batch, noise: Noise
    ) -> tuple[Groups, dict[str, Tensor], Latent]:
        def loss(weights: dict[str, Tensor]) -> tuple[Tensor, Any]:
            current, sparred = layers.replacing(weights), {}

            def spar(error: Callable[[Layers], Tensor]) -> Layers:
                sparred[_ADVERSARY] = group = self._spar(groups[_ADVERSARY], error)
                return current.replacing(self.optimizers.tensors({_ADVERSARY: group.vector}))

            terms, seen = self.model.losses(current, batch, noise, spar)
            total = sum(term.weight * term.value for term in terms.values())
            metrics = {name: term.value for name, term in terms.items()} | {"model_loss": total}
            return total, (metrics, seen.latent, sparred)

        trained = {name: group for name, group in groups.items() if name in _WORLD}
        # TIA's joint reconstruction is part of both streams' losses, so its decoders get it twice.
        stepped, norms, extra = self.optimizers.descend(trained, loss, gains={"decode": 2})
        metrics, latent, sparred = extra
        return stepped | sparred, metrics | norms, Latent(*map(ops.stop_gradient, latent))

    def _spar(self, adversary: ParameterGroup, error: Callable[[Layers], Tensor]) -> ParameterGroup:
        def step(_index: Tensor, group: ParameterGroup) -> ParameterGroup:
            def loss(weights: dict[str, Tensor]) -> tuple[Tensor, None]:
                return error(Layers(weights, ops)), None

            stepped, _, _ = self.optimizers.descend({_ADVERSARY: group}, loss, dtype="float32")
            return stepped[_ADVERSARY]

        assert isinstance(self.config, TIAConfig)
        last = ops.fori_loop(0, self.config.num_reward_opt_iters, step, adversary)
        sparred: ParameterGroup = keras.tree.map_structure(ops.stop_gradient, last)
        return sparred

    def _learn_behaviour(
        self, old: Learned, layers: Layers, slow: Layers, dream: Callable[[Layers], Dream]
    ) -> tuple[Groups, dict[str, Tensor], Dream]:
        behaviour, descend = self.behaviour, self.optimizers.descend
        # REINFORCE needs no gradient through the dream.
        fixed = dream(slow) if behaviour.shapes.options else None

        def actor_loss(weights: dict[str, Tensor]) -> tuple[Tensor, Any]:
            dreamed = fixed or dream(slow.replacing(weights))
            loss, entropy = behaviour.actor_loss(layers.replacing(weights), dreamed, old.spread)
            return loss, ({"actor_loss": loss, "action_ent": entropy}, dreamed)

        def value_loss(weights: dict[str, Tensor]) -> tuple[Tensor, Any]:
            loss = behaviour.value_loss(layers.replacing(weights), dreamed)
            return loss, {"value_loss": loss}

        actor, actor_norm, (metrics, dreamed) = descend({"actor": old.groups["actor"]}, actor_loss)
        value, value_norm, more = descend({"value": old.groups["value"]}, value_loss)
        return actor | value, metrics | more | actor_norm | value_norm, dreamed

    def _use_every_weight(self, layers: Layers, shapes: Shapes) -> None:
        sizes = {f"image_{index}": image.shape for index, image in enumerate(shapes.images)}
        flat = {
            "vector": shapes.vector,
            "action": shapes.action,
            "reward": 1,
            "goes_on": 1,
            "follows": 1,
        }
        batch = {key: ops.zeros((2, *shape)) for key, shape in sizes.items()}
        batch |= {key: ops.zeros((2, size)) for key, size in flat.items()}
        noise = Noise(ops.zeros((SEEDS, 2), "uint32"))
        brief = self.config.model_copy(update={"batch_length": 2, "horizon": 1})
        _, seen = model_for(brief, shapes).losses(layers, batch, noise, lambda _: layers)
        Behaviour(brief, shapes).dream(layers, seen.latent, batch["goes_on"], noise)


learner_for = functools.cache(Learner)
