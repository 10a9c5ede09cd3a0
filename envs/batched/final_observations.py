"""Notices a vector wrapper that changes observations, and forgets those in `info["final_obs"]`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from rollyard.core.errors import EnvError
from rollyard.core.protocols import Array


class FinalObservationCheck:
    """Compares what a `SAME_STEP` simulator gives as episodes end with what its wrappers do."""

    def __init__(self, simulator: VectorEnv[Any, Any, Any]) -> None:
        self._step = simulator.step
        self._observation: list[Array] = []
        self._final: list[tuple[Any, Array]] = []  # each leaf, and a copy of it
        vars(simulator)["step"] = self._recorded_step

    def require_wrapped(self, observation: Any, final: Any) -> None:
        """Takes both as the outermost wrapper has given them."""
        finals, leaves = list(_leaves(final)), list(_leaves(observation))
        is_untouched = len(finals) == len(self._final) and all(
            leaf is own and np.array_equal(leaf, copy)
            for leaf, (own, copy) in zip(finals, self._final, strict=True)
        )
        is_same = len(leaves) == len(self._observation) and all(
            np.array_equal(leaf, own.astype(leaf.dtype))
            for leaf, own in zip(leaves, self._observation, strict=True)
        )
        if is_untouched and not is_same:
            raise EnvError(
                "a wrapper changes the observations, but not the last ones in info['final_obs']. "
                "Change those too, or use the autoreset mode NEXT_STEP or DISABLED"
            )

    def _recorded_step(self, actions: Any) -> Any:
        observation, *_, info = result = self._step(actions)
        if isinstance(info, Mapping) and "final_obs" in info:
            self._observation = [np.asarray(leaf).copy() for leaf in _leaves(observation)]
            self._final = [(leaf, np.asarray(leaf).copy()) for leaf in _leaves(info["final_obs"])]
        return result


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        for inner in value:
            yield from _leaves(inner)
    elif value is not None and np.asarray(value).dtype.kind != "U":  # a text is left out
        yield value
