"""PPO updates for both levels: the masters learn from choices, and the sub-policies from steps."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from keras import ops

from rollyard.agents.mlsh.losses import TERMS, ensemble_loss
from rollyard.agents.mlsh.networks import Ensemble, MLSHActorCritic, MLSHInputs, MLSHNetworks
from rollyard.agents.nn import backend
from rollyard.agents.nn.layers import NUMPY, Tensor, Tensors
from rollyard.agents.nn.optimizers import Moments, adam
from rollyard.agents.nn.policy_gradient import advantages, standardized
from rollyard.agents.nn.sampling import action_batch
from rollyard.core.communicator import Communicator
from rollyard.core.errors import NonFiniteError
from rollyard.core.protocols import Array, Arrays, Segment

_NONE = -1  # as a row's member: no member learns from it; in a minibatch's rows: padding


class PPOSettings(NamedTuple):
    learning_rate: float
    epochs: int
    minibatches: int
    clip_range: float
    ent_coef: float


class EnsembleLearner:
    """Trains networks of one shape side by side, each on its own rows from all ranks.

    Every rank holds all members, and computes gradients for the `local` ones, which may have rows
    on it.
    """

    def __init__(
        self,
        name: str,
        network: MLSHActorCritic,
        size: int,
        settings: PPOSettings,
        communicator: Communicator,
        local: slice,
    ) -> None:
        self._name, self._network, self._settings = name, network, settings
        self._communicator, self._local = communicator, local
        shape = (size, network.layout.size)
        self.parameters: Array = np.zeros(shape, np.float32)
        self.moments = Moments(np.zeros((size, 1), np.int32), *np.zeros((2, *shape), np.float32))

    def ensemble(self) -> Ensemble:
        return Ensemble(self._network, self.parameters)

    def reset(self, member: int, rng: np.random.Generator) -> None:
        """Give a member new weights, and clear its part of Adam's state."""
        is_new = np.arange(len(self.parameters))[:, None] == member
        self.parameters = np.where(is_new, self._network.initial_parameters(rng), self.parameters)
        self.moments = Moments(*(np.where(is_new, 0, moment) for moment in self.moments))

    def update(self, member: Array, batch: Arrays, rng: np.random.Generator) -> dict[str, float]:
        """Make one PPO update. A member that has no rows on any rank does not change."""
        settings, size, old = self._settings, len(self.parameters), self.parameters
        batch = batch | {"advantage": self._standardized(member, batch["advantage"], rng)}
        steps = np.concatenate(
            [_minibatches(member, size, settings.minibatches, rng) for _ in range(settings.epochs)]
        )
        counts = self._communicator.sum((steps != _NONE).sum(axis=2, keepdims=True))
        measured = []
        for rows, count in zip(steps, counts, strict=True):
            if (has_rows := count > 0).any():
                weight = np.divide(rows != _NONE, np.maximum(count, 1), dtype=np.float32)
                gradient, terms = self._gradient(batch, rows, weight, old)
                self._step(gradient, has_rows)
                measured.append(terms[has_rows[:, 0]])
        if not measured:
            return {}
        # Another kind of CPU may round Adam's arithmetic in another way.
        own = self.parameters, self.moments
        self.parameters, self.moments = self._communicator.broadcast(own)
        means = np.concatenate(measured).mean(axis=0).tolist()
        return {f"{self._name}_{term}": mean for term, mean in zip(TERMS, means, strict=True)}

    def _standardized(self, member: Array, advantage: Array, rng: np.random.Generator) -> Array:
        [rows] = _minibatches(member, len(self.parameters), 1, rng)
        is_real, result = rows != _NONE, np.zeros_like(advantage)
        result[rows[is_real]] = standardized(advantage[rows], self._communicator, is_real)[is_real]
        return result

    def _gradient(self, batch: Arrays, rows: Array, weight: Array, old: Array) -> list[Array]:
        """Return every member's gradient and terms, summed over all ranks."""
        local, width = self._local, self.parameters.shape[1]
        both = np.zeros((len(rows), width + len(TERMS)), np.float32)
        if weight.any():
            minibatch = {key: x[rows[local]] for key, x in batch.items()}
            compiled = _compiled_gradient(self._network, self._settings)
            both[local] = compiled(
                minibatch | {"weight": weight[local]}, old[local], self.parameters[local]
            )
        both = self._communicator.sum(both)
        if not np.isfinite(both).all():
            raise NonFiniteError(f"A {self._name}'s loss became non-finite")
        return np.split(both, [width], axis=1)

    def _step(self, gradient: Array, is_taken: Array) -> None:
        rate = self._settings.learning_rate
        parameters, moments = adam(self.parameters, gradient, self.moments, rate, 1e-8, NUMPY)
        self.parameters = np.where(is_taken, parameters, self.parameters)
        self.moments = Moments(*map(functools.partial(np.where, is_taken), moments, self.moments))


class MasterLearner(EnsembleLearner):
    """A master's step is one choice, and its reward is the sum of the rewards until the next."""

    def __init__(
        self, networks: MLSHNetworks, count: int, groups: Array, communicator: Communicator
    ) -> None:
        """`groups` holds the group of each of this rank's environments, in ascending order."""
        self._config = c = networks.config
        self._groups = groups
        settings = PPOSettings(
            c.master_learning_rate,
            c.master_n_epochs,
            c.master_n_minibatches,
            c.clip_range,
            c.master_ent_coef,
        )
        local = slice(groups[0], groups[-1] + 1)
        super().__init__("master", networks.master, count, settings, communicator, local)

    def learn(
        self, segment: Segment, read: MLSHInputs, rng: np.random.Generator
    ) -> dict[str, float]:
        notes, time, masters = segment["notes"], len(segment["reward"]), self.ensemble()
        starts = np.flatnonzero(_rows(notes["age"]) == 1)
        ends = np.append(starts[1:], segment["reward"].size) - 1
        group = self._groups[starts // time]
        inputs, _ = read(_picked(segment["observation"], starts))
        next_inputs, _ = read(_picked(segment["next_observation"], ends))
        value, next_value = (masters.run("critic", group, x) for x in (inputs, next_inputs))
        advantage = advantages(  # all environments' choices, as one column
            np.add.reduceat(_rows(segment["reward"]), starts).astype(np.float32)[:, None],
            value,
            next_value,
            (_rows(segment["first"])[starts] | (starts % time == 0))[:, None],
            _rows(segment["terminated"])[ends, None],
            self._config.gamma,
            self._config.master_gae_lambda,
        )
        batch = {
            "inputs": inputs,
            "indices": _rows(notes["subpolicy"])[starts, None],
            "advantage": advantage[:, 0],
            "target": (value + advantage)[:, 0],
        }
        # A choice that the master did not sample says nothing about its distribution.
        return self.update(np.where(_rows(notes["sampled"])[starts], group, _NONE), batch, rng)


class SubpolicyLearner(EnsembleLearner):
    """A sub-policy learns from the steps at which it acted. Values bootstrap across a switch."""

    def __init__(self, networks: MLSHNetworks, communicator: Communicator) -> None:
        self._config = c = networks.config
        self._spaces = networks.spaces
        settings = PPOSettings(
            c.learning_rate, c.n_epochs, c.n_minibatches, c.clip_range, c.ent_coef
        )
        local = slice(None)
        super().__init__("subpolicy", networks.subpolicy, c.num_subs, settings, communicator, local)

    def learn(
        self, segment: Segment, read: MLSHInputs, is_joint: Array, rng: np.random.Generator
    ) -> dict[str, float]:
        """Learn from the environments for which `is_joint [env]` is true."""
        acting, first = segment["notes"]["subpolicy"], segment["first"]
        subpolicies = self.ensemble()
        successor = acting.copy()
        successor[:-1] = np.where(first[1:], acting[:-1], acting[1:])
        observation = _picked(segment["observation"], slice(None))
        _, inputs = read(observation)
        _, next_inputs = read(_picked(segment["next_observation"], slice(None)))
        value, next_value = (
            subpolicies.run("critic", _rows(member), x).reshape(acting.T.shape).T
            for member, x in ((acting, inputs), (successor, next_inputs))
        )
        advantage = advantages(
            segment["reward"].astype(np.float32),
            value,
            next_value,
            first,
            segment["terminated"],
            self._config.gamma,
            self._config.gae_lambda,
        )
        batch = {
            "inputs": inputs,
            **action_batch(self._spaces, observation, _rows(segment["action"])),
            "advantage": _rows(advantage),
            "target": _rows(value + advantage),
        }
        return self.update(_rows(np.where(is_joint, acting, _NONE)), batch, rng)


@functools.cache
def _compiled_gradient(
    network: MLSHActorCritic, settings: PPOSettings
) -> Callable[[Arrays, Array, Array], Array]:
    def gradient_and_terms(batch: Tensors, old: Tensor, parameters: Tensor) -> Tensor:
        loss = functools.partial(
            ensemble_loss, network, settings.clip_range, settings.ent_coef, batch, old
        )
        return ops.concatenate(backend.gradient(loss, parameters), axis=1)

    return backend.compiled(gradient_and_terms, convolutional=False)


def _minibatches(member: Array, size: int, count: int, rng: np.random.Generator) -> Array:
    """Return `[minibatch, member, place]`: each member's rows, shuffled, split and padded."""
    order = rng.permutation(np.flatnonzero(member != _NONE))
    order = order[np.argsort(member[order], kind="stable")]
    owner = member[order]
    place, minibatch = np.divmod(np.arange(len(order)) - np.searchsorted(owner, owner), count)
    # The length is a power of two, since each new shape has to be compiled.
    rows = np.full((count, size, 1 << int(place.max(initial=0)).bit_length()), _NONE)
    rows[minibatch, owner, place] = order
    return rows


def _rows(array: Array) -> Array:
    """Reshape `[time, env, ...]` to `[row, ...]`, one environment after another."""
    return array.swapaxes(0, 1).reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def _picked(observation: Arrays, rows: Array | slice) -> Arrays:
    return {name: _rows(leaf)[rows] for name, leaf in observation.items()}
