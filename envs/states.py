"""Restoring an environment through its own `get_state` and `set_state`, without a replay."""

from typing import Any

from gymnasium import wrappers

from rollyard.core.protocols import State
from rollyard.envs.factory import Env, layers

_STATELESS = (
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.TransformAction,
    wrappers.TransformObservation,
    wrappers.TransformReward,
)


def can_save_state(env: Env) -> bool:
    """Whether every layer can be saved. An unknown wrapper may remember things, as a stack does."""
    return all(
        _offers_state(layer) or isinstance(layer, (wrappers.TimeLimit, *_STATELESS))
        for layer in layers(env)
    )


def get_state(env: Env) -> State:
    # Few authors would think of the generator that `reset(seed=...)` made, so it is saved here.
    return {
        "layers": [_get(layer) for layer in layers(env)],
        "random": env.unwrapped.np_random.bit_generator.state,
    }


def set_state(env: Env, state: State) -> None:
    saved: Any
    layer: Any
    for layer, saved in reversed(list(zip(layers(env), state["layers"], strict=True))):
        if _offers_state(layer):
            layer.set_state(saved)
        elif isinstance(layer, wrappers.TimeLimit):
            layer._elapsed_steps = saved
    env.unwrapped.np_random.bit_generator.state = state["random"]


def _get(layer: Any) -> Any:
    if _offers_state(layer):
        return layer.get_state()
    return layer._elapsed_steps if isinstance(layer, wrappers.TimeLimit) else None


def _offers_state(layer: Env) -> bool:
    return hasattr(type(layer), "get_state") and hasattr(type(layer), "set_state")
