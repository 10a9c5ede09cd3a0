"""Networks of one shape that learn side by side, each from its own rows, wherever those are."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from keras import ops

from rollyard.agents.mlsh.losses import TERMS, ensemble_loss
from rollyard.agents.mlsh.networks import Network
from rollyard.agents.nn import backend
from rollyard.agents.nn.adam import Moments, adam
from rollyard.agents.nn.backend import Tensor
from rollyard.agents.nn.layers import NUMPY
from rollyard.agents.nn.policy_gradient import standardized
from rollyard.agents.nn.sgd import Batch
from rollyard.core.communicator import Communicator
from rollyard.core.errors import NonFiniteError
from rollyard.core.protocols import Array, Arrays

NOBODY = -1
"""The member of a row that nobody learns from, and the row of a place that is padding."""


class Rules(NamedTuple):
    learning_rate: float
    epochs: int
    minibatches: int
    clip_range: float
    ent_coef: float


class Ensemble:
    """Every rank holds all members, and computes gradients for those that may have rows `here`."""

    def __init__(
        self,
        name: str,
        network: Network,
        size: int,
        rules: Rules,
        communicator: Communicator,
        here: slice,
    ) -> None:
        self._name, self._network, self._rules = name, network, rules
        self._communicator, self._here = communicator, here
        shape = (size, sum(rows * columns for rows, columns in network.shapes.values()))
        self.parameters: Array = np.zeros(shape, np.float32)
        self.moments = Moments(np.zeros((size, 1), np.int32), *np.zeros((2, *shape), np.float32))

    def restart(self, member: int, rng: np.random.Generator) -> None:
        """With new weights, and nothing left in the optimiser."""
        is_new = np.arange(len(self.parameters))[:, None] == member
        self.parameters = np.where(is_new, self._network.initial(rng), self.parameters)
        self.moments = Moments(*(np.where(is_new, 0, moment) for moment in self.moments))

    def learn(self, member: Array, batch: Arrays, rng: np.random.Generator) -> dict[str, float]:
        """One update of PPO. A member with no rows on any rank stays just as it is."""
        rules, size, old = self._rules, len(self.parameters), self.parameters
        batch = batch | {"advantage": self._standardized(member, batch["advantage"], rng)}
        epochs = [_dealt(member, size, rules.minibatches, rng) for _ in range(rules.epochs)]
        steps = np.concatenate(epochs)
        counts = self._communicator.sum((steps != NOBODY).sum(axis=2, keepdims=True))
        measured = []
        for rows, count in zip(steps, counts, strict=True):
            if (has_rows := count > 0).any():
                weight = np.divide(rows != NOBODY, np.maximum(count, 1), dtype=np.float32)
                gradient, terms = self._slope(batch, rows, weight, old)
                self._step(gradient, has_rows)
                measured.append(terms[has_rows[:, 0]])
        if not measured:
            return {}
        # Another kind of CPU may round Adam's arithmetic in another way.
        self.parameters, self.moments = self._communicator.broadcast(
            (self.parameters, self.moments)
        )
        means = np.concatenate(measured).mean(axis=0).tolist()
        return {f"{self._name}_{term}": mean for term, mean in zip(TERMS, means, strict=True)}

    def _standardized(self, member: Array, advantage: Array, rng: np.random.Generator) -> Array:
        [rows] = _dealt(member, len(self.parameters), 1, rng)
        is_real, result = rows != NOBODY, np.zeros_like(advantage)
        result[rows[is_real]] = standardized(advantage[rows], self._communicator, is_real)[is_real]
        return result

    def _slope(self, batch: Arrays, rows: Array, weight: Array, old: Array) -> list[Array]:
        """Every member's gradient and terms, over all ranks."""
        here, width = self._here, self.parameters.shape[1]
        slope = np.zeros((len(rows), width + len(TERMS)), np.float32)
        if weight.any():
            minibatch = {key: x[rows[here]] for key, x in batch.items()} | {"weight": weight[here]}
            compiled = _compiled_slope(self._network, self._rules)
            slope[here] = compiled(minibatch, old[here], self.parameters[here])
        slope = self._communicator.sum(slope)
        if not np.isfinite(slope).all():
            raise NonFiniteError(f"A {self._name}'s loss became non-finite")
        return np.split(slope, [width], axis=1)

    def _step(self, gradient: Array, is_taken: Array) -> None:
        rate = self._rules.learning_rate
        parameters, moments = adam(self.parameters, gradient, self.moments, rate, 1e-8, NUMPY)
        self.parameters = np.where(is_taken, parameters, self.parameters)
        self.moments = Moments(*map(functools.partial(np.where, is_taken), moments, self.moments))


@functools.cache
def _compiled_slope(network: Network, rules: Rules) -> Callable[[Batch, Array, Array], Array]:
    def slope(batch: Batch, old: Tensor, parameters: Tensor) -> Tensor:
        loss = functools.partial(
            ensemble_loss, network, rules.clip_range, rules.ent_coef, batch, old
        )
        return ops.concatenate(backend.gradient(loss, parameters), axis=1)

    return backend.compiled(slope, convolutional=False)


def _dealt(member: Array, size: int, hands: int, rng: np.random.Generator) -> Array:
    """`[hand, member, place]`: each member's rows, shuffled and dealt out like cards."""
    order = rng.permutation(np.flatnonzero(member != NOBODY))
    order = order[np.argsort(member[order], kind="stable")]
    owner = member[order]
    place, hand = np.divmod(np.arange(len(order)) - np.searchsorted(owner, owner), hands)
    # A power of two, since each new shape has to be compiled.
    rows = np.full((hands, size, 1 << int(place.max(initial=0)).bit_length()), NOBODY)
    rows[hand, owner, place] = order
    return rows
