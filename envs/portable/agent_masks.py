"""The action masks of a PettingZoo environment, in its agents' observations or in their infos."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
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
        first_infos: Iterable[Mapping[str, Any]],
    ) -> None:
        self._observation, self._action, self._first_infos = observation, action, list(first_infos)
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
        self._readers = [
            (str(source.path[0]), source.key, MaskReader(source.space))
            for source in mask_sources(self.setting, observation, action)
            if source.is_outside
        ]

    def outside(self, infos: Mapping[str, Mapping[str, Any]]) -> list[Array]:
        """The masks that are in infos. As in PettingZoo, an agent without one may do anything."""
        masks = []
        for agent, key, reader in self._readers:
            mask = look_up(infos.get(agent, {}), key.removeprefix(INFO))
            try:
                masks.append(np.ones(reader.size, bool) if mask is None else reader.read(mask))
            except ValueError as error:
                raise EnvError(f"{agent}'s {key} {error}") from None
        return masks

    def _found(self, part: str, key: str) -> dict[str, str]:
        is_in_info = key.startswith(INFO) and any(
            look_up(info, key.removeprefix(INFO)) is not None for info in self._first_infos
        )
        found = {}
        for agent, action in self._action.spaces.items():
            observed = {dotted(path) for path, _ in entries(self._observation[agent])}
            for path, space in entries(action):
                is_discrete = any(isinstance(leaf, DISCRETE) for _, leaf in leaves(space))
                if dotted(path) == part and is_discrete and (key in observed or is_in_info):
                    found[dotted((agent, *path))] = f"{agent}.{key}" if key in observed else key
        return found
