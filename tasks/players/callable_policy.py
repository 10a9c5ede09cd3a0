"""A user's `module:callable`, such as a hand-written controller, as a policy."""

import functools
import inspect
import traceback
from collections.abc import Callable, Collection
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
    For one of several agents, it also gets `agent` and `action_mask`, if it has such parameters.
    """

    is_unbatched = True

    def __init__(self, name: str, spaces: Spaces, found: Callable[..., Any] | None = None) -> None:
        self._name, self._found, self._spaces = name, found or find_controller(name), spaces
        self._parameters: Collection[str] = ()
        if spaces.shared_by:
            called = self._found.__call__ if inspect.isclass(self._found) else self._found
            self._parameters = inspect.signature(called).parameters

    def initial_state(self, batch: int) -> Arrays:
        actor = np.empty(1, object)
        actor[0] = self._call(self._found) if inspect.isclass(self._found) else self._found
        return {"actor": actor}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        seen = self._spaces.first_of(observation)
        actor = functools.partial(state["actor"][0], **self._keywords(observation))
        return self._in_agent_units(self._call(actor, seen)), state

    def _keywords(self, observation: Arrays) -> dict[str, Any]:
        if not self._parameters:
            return {}
        masks = self._spaces.mask.names if self._spaces.mask else []
        mask = np.concatenate([observation[name].ravel() for name in masks]) if masks else None
        offered = {"agent": self._spaces.shared_by[0], "action_mask": mask}
        return {key: value for key, value in offered.items() if key in self._parameters}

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
