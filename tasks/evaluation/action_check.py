"""Checks that a reloaded policy acts as it did in training, on a few stored observations."""

import numpy as np

from rollyard.core.errors import NonFiniteError, RollyardError
from rollyard.core.protocols import Arrays, BatchPolicy
from rollyard.core.seeds import generator
from rollyard.envs.agents import shown
from rollyard.envs.portable.joint_env import ACTING
from rollyard.tasks.records import array_trees

_OBSERVATIONS = 8
_MODES = [True, *[False] * 15]
"""The most likely action, and then sampled ones, which depend on the whole distribution."""


def record(policy: BatchPolicy, observation: Arrays) -> bytes:
    """Returns a probe: a few real observations, with the policy's actions and states on them."""
    few = {name: batch[:_OBSERVATIONS] for name, batch in observation.items()}
    if ACTING in few:  # or no agent would act, where all episodes have just ended
        few[ACTING] = shown(few)
    rng, states, actions = generator(0, "probe"), [_blank(policy, few)], []
    for deterministic in _MODES:
        action, state = policy.act(few, states[-1], rng, deterministic)
        actions.append(action)
        states.append(state)
    if not np.isfinite(actions).all():
        raise NonFiniteError("The policy's actions became non-finite. Try a lower learning rate.")
    return array_trees.pack(
        {"observation": few, "actions": np.array(actions), "states": states[:-1]}
    )


def observations(probe: bytes) -> Arrays:
    few: Arrays = array_trees.unpack(probe)["observation"]
    return few


def check(policy: BatchPolicy, probe: bytes, whose: str) -> None:
    """Compares the actions with the probe's, each from its recorded state to limit rounding."""
    recorded, rng = array_trees.unpack(probe), generator(0, "probe")
    few = recorded["observation"]
    states = recorded.get("states") or [_blank(policy, few)] * len(_MODES)  # format 1 has none
    steps = zip(states, _MODES, strict=True)
    actions = [policy.act(few, state, rng, deterministic)[0] for state, deterministic in steps]
    # Equal to the bit on like hardware. The tolerance is for another kind of CPU, or a GPU.
    if not np.allclose(actions, recorded["actions"], 1e-3, 1e-3):
        raise RollyardError(f"{whose} does not act as its policy did in training.")


def _blank(policy: BatchPolicy, observation: Arrays) -> Arrays:
    return policy.initial_state(len(next(iter(observation.values()))))
