"""The action masks of a PettingZoo environment, in its agents' observations or in their infos."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces as gs

from ...core.errors import EnvError, InputError
from .mask_sources import DISCRETE, INFO, MaskReader, MaskSetting, mask_sources
from .nesting import dotted, entries, leaves, look_up

if TYPE_CHECKING:
    from ...core.protocols import Array

_USUAL_KEY = "action_mask"


class AgentMasks:
    """Applies `env.action_mask`, which speaks of one agent, to each agent that it fits."""

    def __init__(
        self,
        configured: MaskSetting,
        observation: gs.Dict,
        action: gs.Dict,
        first_infos: Mapping[str, Mapping[str, Any]],
    ) -> None:
        """`first_infos` are those of the agents that act first in an episode."""
        self._observation, self._action, self._first_infos = observation, action, first_infos
        self.setting: dict[str, str] = {}
        """The masks of the joint spaces, whose parts and keys start with an agent's name."""
        if configured is None:
            self.setting = {**self._found("", INFO + _USUAL_KEY), **self._found("", _USUAL_KEY)}
        parts = {"": configured} if isinstance(configured, str) else configured or {}
        for part, key in parts.items():
            if not (found := self._found(part, key)):
                raise InputError(
                    f"env.action_mask: no agent has both {key} and a discrete action"
                    f"{f' {part}' if part else ''}. Name a key of an agent's observation, or "
                    "info.KEY for one that is in its info from the reset on."
                )
            self.setting.update(found)
        self.setting = dict(sorted(self.setting.items()))
        sources = mask_sources(self.setting, observation, action)
        self._readers = [
            (str(source.path[0]), source.key, MaskReader(source.space))
            for source in sources
            if source.is_outside
        ]
        masked = {source.path[0] for source in sources}
        self._unmasked = set(action.spaces) - masked if configured is None else set()

    def outside(self, infos: Mapping[str, Mapping[str, Any]]) -> list[Array]:
        """The masks that are in infos. As in PettingZoo, an agent without one may do anything."""
        for agent in self._unmasked.intersection(infos):
            if infos[agent].get(_USUAL_KEY) is not None:
                raise EnvError(
                    f"{agent} has an {_USUAL_KEY} in its info, which is only used if it has one "
                    "from the reset on, and discrete actions. Give it one there, or train "
                    "without masks: env.action_mask={}"
                )
        masks = []
        for agent, key, reader in self._readers:
            mask = look_up(infos.get(agent, {}), key.removeprefix(INFO))
            try:
                masks.append(np.ones(reader.size, bool) if mask is None else reader.read(mask))
            except ValueError as error:
                raise EnvError(f"{agent}'s {key} {error}") from None
        return masks

    def _found(self, part: str, key: str) -> dict[str, str]:
        """An agent that is yet to act is taken to have a mask in its info, if any has."""
        has_key = {
            agent: key.startswith(INFO) and look_up(info, key.removeprefix(INFO)) is not None
            for agent, info in self._first_infos.items()
        }
        found = {}
        for agent, action in self._action.spaces.items():
            is_in_info = has_key.get(agent, any(has_key.values()))
            observed = {dotted(path) for path, _ in entries(self._observation[agent])}
            for path, space in entries(action):
                is_discrete = any(isinstance(leaf, DISCRETE) for _, leaf in leaves(space))
                if dotted(path) == part and is_discrete and (key in observed or is_in_info):
                    found[dotted((agent, *path))] = f"{agent}.{key}" if key in observed else key
        return found
