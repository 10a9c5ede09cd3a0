"""A user's `module:callable`, such as a hand-written controller, as a policy."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from rollyard.core.errors import InputError, RollyardError
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.portable.builder import find_callable
from rollyard.envs.spaces import Spaces


def find_controller(name: str) -> Callable[..., Any]:
    return find_callable(name, "controller")


class CallablePolicy:
    """Calls `action = function(observation)` in the environment's spaces, one episode at a time.

    A class is instantiated for each episode, and the instance is called, so it may keep a state.
    """

    is_unbatched = True

    def __init__(self, name: str, spaces: Spaces) -> None:
        self._name, self._found, self._spaces = name, find_controller(name), spaces

    def initial_state(self, batch: int) -> Arrays:
        actor = np.empty(1, object)
        actor[0] = self._call(self._found) if inspect.isclass(self._found) else self._found
        return {"actor": actor}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        seen = self._spaces.first_of(observation)
        return self._in_agent_units(self._call(state["actor"][0], seen)), state

    def _in_agent_units(self, action: Any) -> Array:
        try:
            leaves = {leaf.name: leaf.read([action]) for leaf in self._spaces.action_leaves}
        except RollyardError:
            raise InputError(
                f"{self._name} returned {action!r:.200}, which is not an action of "
                f"{self._spaces.action}."
            ) from None
        # In double precision, so that the environment is given the very numbers again.
        return self._spaces.actions.from_env(self._spaces.join_actions(leaves), np.float64)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except RollyardError:
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)[1:]
            place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
            raise InputError(
                f"{self._name} raised {type(error).__name__}: {error}{place}. It is called with "
                "one observation, and has to return the action."
            ) from None
