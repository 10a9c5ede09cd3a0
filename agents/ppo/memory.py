"""Learning with memory: a minibatch is made of sequences, along which the GRUs are unrolled.

The rows of a minibatch are `[sequence, time]`, flattened. Where a sequence, a segment or an episode
starts, a GRU takes the state that it had while acting, and no gradient flows further back.
"""

import numpy as np
from keras import ops

from rollyard.agents.nn import backend
from rollyard.agents.nn.features import VECTOR
from rollyard.agents.nn.layers import Layers, Tensor, Tensors
from rollyard.agents.ppo.networks import BEFORE, MEMORY, ActorCritic
from rollyard.core.protocols import Array, Arrays, Segment

_RESTARTS = "restarts"


def recorded_inputs(segment: Segment) -> Arrays:
    """Return the further inputs `[row, ...]` that `unrolled` needs."""
    restarts = segment["first"].copy()
    restarts[0] = True
    states = {name: np.concatenate(segment["notes"][BEFORE + name]) for name in MEMORY.values()}
    return states | {_RESTARTS: restarts.ravel()}


def shuffled_sequences(rng: np.random.Generator, shape: tuple[int, ...], length: int) -> Array:
    """Return the rows of `[time, env]` in shuffled sequences, cut at new places each time."""
    by_env = np.arange(shape[0] * shape[1]).reshape(shape).T.ravel()
    rows = np.roll(by_env, rng.integers(length))[: len(by_env) - len(by_env) % length]
    return rng.permutation(rows.reshape(-1, length)).ravel()


def unrolled(
    model: ActorCritic, layers: Layers, network: str, inputs: Tensors
) -> tuple[ActorCritic, Tensors]:
    """Apply the actor's or the critic's memory. Returns the rest of the model, and its inputs."""
    if not model.memory_size:
        return model, inputs
    name, length = MEMORY[network], model.sequence_length

    def by_time(x: Tensor) -> Tensor:
        return ops.swapaxes(ops.reshape(x, (-1, length, x.shape[-1])), 0, 1)

    def step(state: Tensor, row: tuple[Tensor, ...]) -> Tensor:
        given, recorded, restarts = row
        return layers.gru_gates(name, given, ops.where(restarts, recorded, state))

    features = model.features(layers, network, inputs)
    given = by_time(layers.dense(f"{name}.input", features, 3 * model.memory_size))
    recorded, restarts = by_time(inputs[name]), by_time(inputs[_RESTARTS][:, None])
    states = backend.scan(step, recorded[0], (given, recorded, restarts))
    remembered = ops.reshape(ops.swapaxes(states, 0, 1), (-1, model.memory_size))
    return model.heads, inputs | {VECTOR: remembered}
