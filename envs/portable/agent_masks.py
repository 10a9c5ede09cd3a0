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
    from .pettingzoo_apis import AgentStep

USUAL_KEY = "action_mask"


class AgentMasks:
    """Applies `env.action_mask`, which speaks of one agent, to each agent that it fits."""

    def __init__(
        self,
        configured: MaskSetting,
        observation: gs.Dict,
        action: gs.Dict,
        first_steps: Mapping[str, AgentStep],
    ) -> None:
        """`first_steps` are the agents' steps at a reset, as far as they are known."""
        self._observation, self._action, self._first_steps = observation, action, first_steps
        self.setting: dict[str, str] = {}
        """The masks of the joint spaces, whose parts and keys start with an agent's name."""
        if configured is None:
            self._require_declared_masks()
            self.setting = {**self._found("", INFO + USUAL_KEY), **self._found("", USUAL_KEY)}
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
        for agent in sorted(self._unmasked.intersection(infos)):
            if infos[agent].get(USUAL_KEY) is not None:
                raise EnvError(
                    f"{agent} has an {USUAL_KEY} in its info, which is only used if it has one "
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

    def _require_declared_masks(self) -> None:
        for agent, space in self._observation.spaces.items():
            seen = self._first_steps[agent].observation if agent in self._first_steps else None
            is_declared = isinstance(space, gs.Dict) and USUAL_KEY in space.spaces
            if isinstance(seen, Mapping) and USUAL_KEY in seen and not is_declared:
                raise EnvError(
                    f"{agent}'s observation has an {USUAL_KEY}, but its observation_space has "
                    f"none. Declare it, as in Dict(observation=..., {USUAL_KEY}=MultiBinary(n))"
                )

    def _found(self, part: str, key: str) -> dict[str, str]:
        """An agent that is yet to act is taken to have a mask in its info, if any has."""
        has_key = {
            agent: key.startswith(INFO) and look_up(step.info, key.removeprefix(INFO)) is not None
            for agent, step in self._first_steps.items()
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
