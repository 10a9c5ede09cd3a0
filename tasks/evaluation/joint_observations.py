"""Reads what a user gives a loaded policy of several agents: dicts by agent."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollyard.core.errors import InputError, suggest
from rollyard.envs.portable.joint_env import ACTING, JointObservation, blank
from rollyard.envs.spaces import Spaces


class JointObservations:
    def __init__(self, spaces: Spaces) -> None:
        assert spaces.agents
        self._agents, self._outside_masks = spaces.agents, spaces.outside_masks
        self._spaces = {agent: spaces.of_agents([agent]) for agent in spaces.agents.names}
        self._blank = blank(spaces.observation)
        self._entries = {x.name: np.zeros(x.shape, x.dtype) for x in spaces.agents.leaves}

    def __call__(self, observations: Any, masks: Any) -> JointObservation:
        """The joint observation in which the agents that are given have to act."""
        if not (isinstance(observations, Mapping) and isinstance(masks, Mapping | None)):
            example = f"{{{self._agents.names[0]!r}: ...}}"
            raise InputError(f"Cannot act: give observations and masks by agent, as in {example}.")
        seen, given = ({str(k): v for k, v in (x or {}).items()} for x in (observations, masks))
        outside = {leaf.path: np.ones(leaf.shape, bool) for leaf in self._outside_masks}
        for agent in seen:
            if not (own := self._spaces.get(agent)):
                hint = suggest(agent, self._spaces)
                raise InputError(f"Cannot act: there is no agent {agent}. {hint}")
            if agent in given and given[agent] is None:  # its info has no mask
                continue
            if own.mask and own.outside_masks:
                read = zip(own.outside_masks, own.mask.read_outside(given.get(agent)), strict=True)
                outside |= {(agent, *leaf.path): mask for leaf, mask in read}
            elif agent in given:
                raise InputError(f"Cannot act: {agent} has no mask outside its observation.")
        entries = self._entries | {ACTING: self._agents.flags(list(seen))}
        return self._blank | seen, list(outside.values()), entries
