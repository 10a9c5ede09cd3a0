"""Describing how each observation entry, the actions and the reward are read and scaled."""

import itertools
import logging
import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from rollyard.agents.capabilities import Normalization, normalization_of
from rollyard.agents.config import AgentConfig
from rollyard.envs.actions import Choices, Continuous, actions_of
from rollyard.envs.joint_policy import policy_spaces
from rollyard.envs.observations import Leaf
from rollyard.envs.portable.joint_env import LARGEST_STATE
from rollyard.envs.spaces import Spaces

logger = logging.getLogger(__name__)
_BY_THE_AGENT = "left to the agent"


class EntryScaling(TypedDict):
    name: str
    read_as: str
    scaling: str


def entries(agent: AgentConfig, spaces: Spaces) -> list[EntryScaling]:
    """Describe each leaf of the observation, the actions, and the reward."""
    normalization = normalization_of(agent, spaces)
    reward = _BY_THE_AGENT
    if normalization:
        reward = "divided by the spread that is seen" if normalization.rewards else "none"
    listed: list[EntryScaling] = []
    for own in policy_spaces(spaces):
        if own.shared_by:
            read_as = "agents that share a policy" if own.shared_by[1:] else "an agent"
            listed.append(EntryScaling(name=_names(own.shared_by), read_as=read_as, scaling="none"))
        listed += [_observation(leaf, own, normalization) for leaf in own.observed]
        listed += [entry for leaf in own.action_leaves for entry in _actions(leaf, own)]
    if spaces.agents:
        listed.append(_state(spaces.agents.state_size))
    return [*listed, EntryScaling(name="reward", read_as="a number", scaling=reward)]


def entry_lines(listed: list[EntryScaling]) -> list[str]:
    return [f"{entry['name']}: {entry['read_as']}; scaling: {entry['scaling']}" for entry in listed]


def report_removed_wrappers(agent: AgentConfig, spaces: Spaces) -> None:
    """Warn of the normalising wrappers that were taken out of the environment."""
    if not (names := [name for found in spaces.removed_wrappers.values() for name in found]):
        return
    instead = "Training normalises in their place."
    if normalization_of(agent, spaces) is None:
        instead = f"The agent {agent.kind} is given those, and has to normalise them itself."
    raw = " and ".join(f"{value}s" for value in spaces.removed_wrappers)
    logger.warning(
        "Taken out of the environment: %s. Scores, snapshots and exports use its raw %s. %s",
        *(", ".join(names), raw, instead),
    )


def _names(agents: Sequence[str]) -> str:
    return ", ".join(agents if len(agents) <= 4 else [*agents[:2], "...", agents[-1]])


def _state(size: int) -> EntryScaling:
    if size:
        read_as = f"a vector of {size}, for the critic alone"
        return EntryScaling(name="state()", read_as=read_as, scaling="standardised by what is seen")
    read_as = f"not used: it is missing, ignored, or not up to {LARGEST_STATE:,} numbers"
    return EntryScaling(name="state()", read_as=read_as, scaling="none")


def _observation(leaf: Leaf, spaces: Spaces, normalization: Normalization | None) -> EntryScaling:
    standardized = bool(normalization and normalization.observations)
    scaling = "standardised by what is seen" if standardized else "none"
    if image := spaces.images.get(leaf.name):
        read_as = "an image of height {}, width {} and {} channels".format(*image.shape)
        if not (standardized and image.standardized):
            scaling = f"{image.low:g} to {image.high:g} becomes 0 to 1"
    elif leaf.categories:
        read_as = f"a one-hot vector of {leaf.categories[1].sum()}"
    else:
        read_as = f"a vector of {math.prod(leaf.shape)}"
    if spaces.mask and leaf.name in spaces.mask.names:
        read_as += ", and the action mask"
    scaling = scaling if normalization else _BY_THE_AGENT
    return EntryScaling(name=leaf.name, read_as=read_as, scaling=scaling)


def _actions(leaf: Leaf, spaces: Spaces) -> list[EntryScaling]:
    """Describe a leaf of the action. Neighbours in a Box that are scaled alike share a line."""
    actions = actions_of(leaf.space, spaces.version)
    if isinstance(actions, Choices):
        read_as = "a choice of " + " and ".join(f"one of {n}" for n in actions.sizes)
        if spaces.mask and (source := spaces.mask.source_of(leaf.path)):
            read_as += f", masked by {source}"
        return [EntryScaling(name=leaf.name, read_as=read_as, scaling="none")]
    assert isinstance(actions, Continuous)
    read_as = "whole numbers" if actions.whole.all() else "numbers"
    scalings = [_action_scaling(actions, index) for index in range(actions.size)]
    listed, start = [], 0
    for scaling, alike in itertools.groupby(scalings):
        stop = start + len(list(alike))
        index = f"[{start}]" if stop == start + 1 else f"[{start}:{stop}]"
        name = leaf.name if stop - start == actions.size else leaf.name + index
        listed.append(EntryScaling(name=name, read_as=read_as, scaling=scaling))
        start = stop
    return listed


def _action_scaling(actions: Continuous, index: int) -> str:
    low, high, centre = actions.low[index], actions.high[index], actions.centre[index]
    if actions.bounded[index]:
        return f"-1 to 1 becomes {low:.10g} to {high:.10g}"
    bounds = "it lacks a bound" if np.isinf([low, high]).any() else "a bound stands for infinity"
    shift = f"; 0 becomes {centre:.10g}" if centre else ""
    return f"none, as {bounds} ({low:.10g} to {high:.10g}){shift}"
