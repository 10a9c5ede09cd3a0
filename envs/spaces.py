"""The spaces that Rollyard supports, and their stored form."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np
from gymnasium import spaces as gs

from rollyard.core.errors import InputError, suggest
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.actions import Actions, Choices, Continuous, Mixed, actions_of
from rollyard.envs.agents import AGENT, Agents, keys_of_each_agent, require_usable_keys
from rollyard.envs.config import VERSION, EnvConfig
from rollyard.envs.frame_stacks import FrameStack
from rollyard.envs.masks import ActionMask
from rollyard.envs.observations import Image, Leaf, images_of
from rollyard.envs.portable import nesting
from rollyard.envs.portable.action_rows import ActionRows
from rollyard.envs.portable.joint_env import ACTING, IGNORED_STATE
from rollyard.envs.portable.mask_sources import MaskSetting, MaskSource, mask_sources
from rollyard.envs.portable.normalizers import OBSERVATION, REWARD
from rollyard.envs.portable.runner import EnvSpaces
from rollyard.envs.portable.serialization import LEAVES, describe, rebuild

Space: TypeAlias = gs.Space[Any]
_LEAF_NAMES = "Box, Discrete, MultiDiscrete or MultiBinary"


@dataclass(frozen=True, eq=False)
class Spaces:
    """An environment's observation and action spaces. Raises InputError if they are unusable."""

    observation: Space
    """Without the entries that `env.ignore` names."""
    action: Space
    action_mask: MaskSetting = None
    tasks: int | None = None
    """The number of tasks, if the environment is a family of tasks."""
    named_images: Sequence[str] | None = None
    """The value of `env.images`."""
    removed_wrappers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The normalising wrappers that were taken out, for the `observation` and the `reward`."""
    version: int = VERSION
    kept_normalizers: Sequence[str] = ()
    """The values that wrappers still normalise, under version 1. This is not stored."""
    frame_stacks: Mapping[str, FrameStack] = field(default_factory=dict)
    """The leaves that were seen to stack frames, if the agent has asked."""
    agents: Agents | None = None
    """For a PettingZoo environment, whose two spaces are Dicts by agent."""
    shared_by: Sequence[str] = ()
    """For the spaces of one of its agents: all the agents that their policy plays."""

    def __post_init__(self) -> None:
        for root, leaves in {"action": self.action_leaves, "observation": self.observed}.items():
            names = [leaf.name for leaf in leaves]
            if not names or len(set(names)) < len(names):
                raise InputError(
                    f"The {root} space {getattr(self, root)} is not supported: "
                    "it needs at least one entry, and no two with the same dotted path."
                )
        _ = self.mask, self.images  # which check env.action_mask and env.images

    @classmethod
    def of(cls, found: EnvSpaces, config: EnvConfig, version: int) -> Self:
        """The spaces of a built environment, read as its config says."""
        require_usable_keys(config, has_agents=bool(found.agents))
        masks, ignored, images = found.action_mask, config.ignore, config.images
        if found.agents:
            ignored = keys_of_each_agent(
                found.observation, [k for k in ignored if k != IGNORED_STATE]
            )
            images = images and keys_of_each_agent(found.observation, images)
        for key in masks.values() if isinstance(masks, dict) else filter(None, [masks]):
            if key in ignored:
                raise InputError(f"env.ignore: {key} is needed for env.action_mask. Leave it in.")
        fields: dict[str, Any] = found._asdict() | {
            "observation": _without(found.observation, ignored),
            "agents": found.agents and Agents(**found.agents),
        }
        return cls(**fields, named_images=images, version=version)

    def of_agents(self, agents: Sequence[str]) -> "Spaces":
        """The spaces of one of these agents, which all have equal ones."""
        assert isinstance(self.observation, gs.Dict) and isinstance(self.action, gs.Dict)
        agent = agents[0]
        masks = {
            nesting.dotted(path[1:]): key if is_outside else key.removeprefix(f"{agent}.")
            for key, is_outside, path, _ in self._mask_sources
            if path[0] == agent
        }
        own = [x for x in self.observed if x.path[0] == agent and x.name in self.images]
        return Spaces(
            self.observation[agent],
            self.action[agent],
            masks.get("", masks) or None,
            named_images=[Leaf(leaf.path[1:], leaf.space).name for leaf in own],
            shared_by=agents,
        )

    @functools.cached_property
    def observed(self) -> tuple[Leaf, ...]:
        """The leaves of the observation space, which are what networks read."""
        found = nesting.leaves(self.observation)
        if unreadable := [(path, space) for path, space in found if not isinstance(space, LEAVES)]:
            keys = [nesting.dotted(path) for path, _ in unreadable]
            where = f" at {keys[0]}" if keys[0] else ""
            remedy = f"Leave it out with env.ignore=[{', '.join(keys)}], or add" if where else "Add"
            raise InputError(
                f"The observation space {type(unreadable[0][1]).__name__}{where} is not supported. "
                f"{remedy} a wrapper (env.wrappers) that turns it into a {_LEAF_NAMES}."
            )
        return tuple(Leaf(path, space) for path, space in found)

    @functools.cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        """The arrays of a batch of observations: the `observed`, and what is given beside those."""
        leaves = (*self.observed, *self.outside_masks, *(self.agents.leaves if self.agents else ()))
        if len(self.shared_by) > 1:
            return (*leaves, Leaf((), gs.Discrete(len(self.shared_by)), AGENT))
        return leaves

    @functools.cached_property
    def outside_masks(self) -> tuple[Leaf, ...]:
        """The masks that come from `action_masks()` or `info`."""
        return tuple(self.mask.outside) if self.mask else ()

    @functools.cached_property
    def action_leaves(self) -> tuple[Leaf, ...]:
        """`action`, or `action.KEY` for each leaf of a Dict or Tuple."""
        found = nesting.leaves(self.action)
        for path, space in found:
            if not isinstance(space, LEAVES) or 0 in (space.shape or ()):
                where = f" at {nesting.dotted(path)}" if path else ""
                raise InputError(
                    f"The action space {space}{where} is not supported. "
                    f"Add a wrapper (env.wrappers) that presents it as a {_LEAF_NAMES}."
                )
        return tuple(Leaf(path, space, "action") for path, space in found)

    @functools.cached_property
    def actions(self) -> Actions:
        return actions_of(self.action, self.version)

    @functools.cached_property
    def choices(self) -> Choices | None:
        """The discrete parts of the actions, if they have any."""
        found = self.actions.choices if isinstance(self.actions, Mixed) else self.actions
        return found if isinstance(found, Choices) else None

    @functools.cached_property
    def continuous(self) -> Continuous | None:
        """The Boxes of the actions, if they have any."""
        found = self.actions.continuous if isinstance(self.actions, Mixed) else self.actions
        return found if isinstance(found, Continuous) else None

    @functools.cached_property
    def action_rows(self) -> ActionRows | None:
        """For a Dict or Tuple of actions, the layout of the rows that `actions.to_env` gives."""
        return ActionRows.of(self.action)

    @functools.cached_property
    def action_owners(self) -> Array:
        """With several agents: for each column of a policy's action, the index of its agent."""
        assert self.agents
        leaves = sorted(self.action_leaves, key=lambda leaf: isinstance(leaf.space, gs.Box))
        owners = [self.agents.names.index(leaf.path[0]) for leaf in leaves]
        return np.repeat(owners, [math.prod(leaf.shape) for leaf in leaves])

    @functools.cached_property
    def images(self) -> dict[str, Image]:
        """The leaves that are images, by name."""
        return images_of(self.observed, self.named_images, standardized=self.version > 1)

    @property
    def wants_normalized_observations(self) -> bool:
        """Whether the agent has to stand in for a `NormalizeObservation`."""
        return OBSERVATION in self.removed_wrappers

    @property
    def wants_normalized_rewards(self) -> bool:
        """Whether the agent has to stand in for a `NormalizeReward`."""
        return REWARD in self.removed_wrappers

    @functools.cached_property
    def mask(self) -> ActionMask | None:
        if not self._mask_sources:
            return None
        assert self.choices
        return ActionMask(self._mask_sources, self.observed, self.action, self.choices)

    @functools.cached_property
    def _mask_sources(self) -> list[MaskSource]:
        return mask_sources(self.action_mask, self.observation, self.action)

    def describe(self) -> dict[str, Any]:
        stacks = {name: list(stack) for name, stack in self.frame_stacks.items()}
        return {
            "observation": describe(self.observation),
            "action": describe(self.action),
            "action_mask": self.action_mask,
            **({"tasks": self.tasks} if self.tasks else {}),
            **({} if self.named_images is None else {"images": list(self.named_images)}),
            **({"removed_wrappers": dict(self.removed_wrappers)} if self.removed_wrappers else {}),
            **({"version": self.version} if self.version > 1 else {}),
            **({"frame_stacks": stacks} if stacks else {}),
            **({"agents": asdict(self.agents)} if self.agents else {}),
        }

    @classmethod
    def from_description(cls, stored: dict[str, Any]) -> Self:
        observation, action = rebuild(stored["observation"]), rebuild(stored["action"])
        return cls(
            observation,
            action,
            stored["action_mask"],
            stored.get("tasks"),
            stored.get("images"),
            stored.get("removed_wrappers", {}),
            stored.get("version", 1),
            frame_stacks={k: FrameStack(*x) for k, x in stored.get("frame_stacks", {}).items()},
            agents=Agents(**stored["agents"]) if "agents" in stored else None,
        )

    def require_same(self, other: Self, whose: str) -> None:
        """Raises InputError if `other`, which a policy was made for, differs from these spaces."""
        ours, theirs = self.describe(), other.describe()
        older, newer = sorted((self, other), key=lambda spaces: spaces.version)
        if older.version < newer.version and newer.wants_normalized_observations:
            ours["observation"] = theirs["observation"]  # only the older one is seen through it
        for part in ("observation", "action", "action_mask"):
            if ours[part] != theirs[part]:
                raise InputError(
                    f"The environment does not fit {whose}: its {part} is "
                    f"{getattr(self, part)}, but was {getattr(other, part)}."
                )
        if bool(self.agents) != bool(other.agents):
            raise InputError(f"The environment does not fit {whose}: only one has several agents.")

    def require_same_for_learning(self, other: Self, whose: str) -> None:
        """Like `require_same`, and with what only a critic reads."""
        self.require_same(other, whose)
        if self.agents and other.agents and self.agents.state_size != other.agents.state_size:
            raise InputError(
                f"The environment does not fit {whose}: {self.agents.state_size} numbers of its "
                f"state() are used, where {other.agents.state_size} were."
            )

    def require_task(self, task: int | None, key: str) -> None:
        if task is not None and task >= (self.tasks or 0):
            known = f"tasks 0 to {self.tasks - 1}" if self.tasks else "no `task_count`"
            raise InputError(f"{key}: there is no task {task}. The environment has {known}.")

    def read(self, observations: Sequence[Any], ended: Sequence[int] = ()) -> Arrays:
        """A checked batch. The rows in `ended` end their episodes, so their masks may be empty.

        With `agents`, each is a `JointObservation`. Otherwise, with `outside_masks`, each is a
        pair, as `OutsideMasks` gives it.
        """
        if self.agents:
            return self._read_joint(self.agents, *zip(*observations, strict=True))
        if not self.mask:
            return {leaf.name: leaf.read(observations) for leaf in self.observed}
        outside = {}
        if self.outside_masks:
            observations, masks = zip(*observations, strict=True)
            outside = self._read_outside(masks)
        batch = {leaf.name: leaf.read(observations) for leaf in self.observed} | outside
        self.mask.require_an_action(batch, ended)
        return batch

    def idle_parts(self, observation: Arrays) -> Array | bool:
        """`[batch, part]`: the discrete parts of the action that belong to agents not acting."""
        if not (self.agents and self.choices):
            return False
        return np.logical_not(observation[ACTING][:, self.action_owners[: self.choices.width]])

    def _read_joint(self, agents: Agents, *columns: Sequence[Any]) -> Arrays:
        observations, masks, entries = columns
        batch = {leaf.name: leaf.read(observations) for leaf in self.observed}
        batch |= self._read_outside(masks)
        batch |= {leaf.name: leaf.read([x[leaf.name] for x in entries]) for leaf in agents.leaves}
        if self.mask:
            self.mask.require_an_action(batch, (), self.idle_parts(batch))
        return batch

    def _read_outside(self, masks: Sequence[Sequence[Array]]) -> Arrays:
        columns = zip(self.outside_masks, zip(*masks, strict=True), strict=True)
        return {leaf.name: np.array(rows) for leaf, rows in columns}

    def zeros(self, count: int) -> Arrays:
        """A batch of observations that are all zero."""
        return {leaf.name: np.zeros((count, *leaf.shape), leaf.dtype) for leaf in self.leaves}

    def nested(self, leaves: Mapping[str, Any]) -> Any:
        """Puts leaves back into the Dicts and Tuples in which the environment gave them."""
        return nesting.nested(self.observation, (leaves[leaf.name] for leaf in self.observed))

    def first_of(self, batch: Arrays) -> Any:
        """A copy of a batch's first observation, as the environment gave it."""
        return self.nested({name: rows[0].copy() for name, rows in batch.items()})

    def split_actions(self, actions: Array) -> Arrays:
        """What `actions.to_env` gives, as `[batch, *shape]` for each of `action_leaves`."""
        batches = self.action_rows.split(actions) if self.action_rows else [actions]
        return {leaf.name: x for leaf, x in zip(self.action_leaves, batches, strict=True)}

    def join_actions(self, leaves: Arrays) -> Array:
        """The actions that `split_actions` turns into these leaves."""
        batches = [leaves[leaf.name] for leaf in self.action_leaves]
        return self.action_rows.join(batches) if self.action_rows else batches[0]

    def nested_action(self, leaves: Mapping[str, Any]) -> Any:
        """Puts `action_leaves` into the Dicts and Tuples in which the environment takes them."""
        return nesting.nested(self.action, (leaves[leaf.name] for leaf in self.action_leaves))

    def env_action(self, action: Array) -> Any:
        """One row of what `actions.to_env` gives, as a member of the action space."""
        return self.action_rows.action(action) if self.action_rows else action


def _without(observation: Space, ignored: Collection[str]) -> Space:
    """The space less those entries. In a Tuple, an empty Tuple takes an entry's place."""
    keys = [nesting.dotted(path) for path, _ in nesting.entries(observation) if path]
    if unknown := [key for key in ignored if key not in keys]:
        known = f"Its entries are {', '.join(keys)}." if keys else "It is no Dict or Tuple."
        hint = suggest(unknown[0], keys) or known
        raise InputError(f"env.ignore: the observation has no entry {unknown[0]}. {hint}")

    def pruned(space: Space, path: nesting.Path) -> Space:
        kept = {
            key: pruned(child, (*path, key))
            for key, child in nesting.children(space)
            if nesting.dotted((*path, key)) not in ignored
        }
        if isinstance(space, gs.Tuple):
            return gs.Tuple(kept.get(index, gs.Tuple(())) for index in range(len(space)))
        return gs.Dict(list(kept.items())) if isinstance(space, gs.Dict) else space  # type: ignore[arg-type]

    return pruned(observation, ()) if ignored else observation
