"""Evidence that a reloaded policy acts as the one in training did."""

import numpy as np

from rollyard.core.errors import RollyardError
from rollyard.core.protocols import Array, Arrays, Policy
from rollyard.core.seeds import generator
from rollyard.tasks.records import trees

_OBSERVATIONS, _SAMPLES = 8, 15


def record(policy: Policy, observation: Arrays) -> bytes:
    """A few real observations, and what the policy does on them."""
    few = {name: batch[:_OBSERVATIONS] for name, batch in observation.items()}
    return trees.pack({"observation": few, "actions": _actions(policy, few)})


def check(policy: Policy, probe: bytes, whose: str) -> None:
    recorded = trees.unpack(probe)
    # Equal to the bit on like hardware. The tolerance is for another kind of CPU, or a GPU.
    if not np.allclose(_actions(policy, recorded["observation"]), recorded["actions"], 1e-3, 1e-3):
        raise RollyardError(f"{whose} does not act as its policy did in training.")


def _actions(policy: Policy, observation: Arrays) -> Array:
    """The most likely actions and sampled ones, which depend on the whole distribution."""
    state = policy.initial_state(len(next(iter(observation.values()))))
    rng, modes = generator(0, "probe"), [True, *[False] * _SAMPLES]
    actions = []
    for deterministic in modes:  # one after another, so that what the policy remembers counts too
        action, state = policy.act(observation, state, rng, deterministic)
        actions.append(action)
    return np.array(actions)
