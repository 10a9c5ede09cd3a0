"""The spaces that Rollyard supports, and their stored form."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np
from gymnasium import spaces as gs

from rollyard.core.errors import EnvError, InputError, suggest
from rollyard.core.protocols import Arrays
from rollyard.envs.actions import Choices, Continuous
from rollyard.envs.config import VERSION
from rollyard.envs.observations import Image, Leaf, images_of
from rollyard.envs.portable.normalizers import OBSERVATION, REWARD
from rollyard.envs.portable.serialization import LEAVES, describe, rebuild

Space: TypeAlias = gs.Space[Any]
_LEAF_NAMES = "Box, Discrete, MultiDiscrete or MultiBinary"


@dataclass(frozen=True, eq=False)
class Spaces:
    """An environment's observation and action spaces. Raises InputError if they are unusable."""

    observation: Space
    action: Space
    action_mask: str | None = None
    tasks: int | None = None
    """The number of tasks, if the environment is a family of tasks."""
    named_images: Sequence[str] | None = None
    """The value of `env.images`."""
    removed_wrappers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The normalising wrappers that were taken out, for the `observation` and the `reward`."""
    version: int = VERSION
    kept_normalizers: Sequence[str] = ()
    """The values that wrappers still normalise, under version 1. This is not stored."""

    def __post_init__(self) -> None:
        if not isinstance(self.action, LEAVES) or 0 in (self.action.shape or ()):
            raise InputError(
                f"The action space {self.action} is not supported. "
                f"Add a wrapper (env.wrappers) that presents it as a {_LEAF_NAMES}."
            )
        names = [leaf.name for leaf in self.leaves]
        if not names or len(set(names)) < len(names):
            raise InputError(
                f"The observation space {self.observation} is not supported: "
                "it needs at least one entry, and no two with the same dotted path."
            )
        if self.action_mask is not None:
            self._check_mask()
        _ = self.images  # which checks env.images

    @functools.cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        return tuple(_leaves(self.observation, ()))

    @functools.cached_property
    def actions(self) -> Continuous | Choices:
        space = self.action
        return Continuous(space, self.version) if isinstance(space, gs.Box) else Choices(space)

    @functools.cached_property
    def images(self) -> dict[str, Image]:
        """The leaves that are images, by name."""
        return images_of(self.leaves, self.named_images, standardized=self.version > 1)

    @property
    def wants_normalized_observations(self) -> bool:
        """Whether the agent has to stand in for a `NormalizeObservation`."""
        return OBSERVATION in self.removed_wrappers

    @property
    def wants_normalized_rewards(self) -> bool:
        """Whether the agent has to stand in for a `NormalizeReward`."""
        return REWARD in self.removed_wrappers

    @functools.cached_property
    def mask(self) -> str | None:
        """The name of the leaf that holds the action mask."""
        return None if self.action_mask is None else f"observation.{self.action_mask}"

    def describe(self) -> dict[str, Any]:
        return {
            "observation": describe(self.observation),
            "action": describe(self.action),
            "action_mask": self.action_mask,
            **({"tasks": self.tasks} if self.tasks else {}),
            **({} if self.named_images is None else {"images": list(self.named_images)}),
            **({"removed_wrappers": dict(self.removed_wrappers)} if self.removed_wrappers else {}),
            **({"version": self.version} if self.version > 1 else {}),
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

    def require_task(self, task: int | None, key: str) -> None:
        if task is not None and task >= (self.tasks or 0):
            known = f"tasks 0 to {self.tasks - 1}" if self.tasks else "no `task_count`"
            raise InputError(f"{key}: there is no task {task}. The environment has {known}.")

    def read(self, observations: Sequence[Any], ended: Sequence[int] = ()) -> Arrays:
        """A checked batch. The rows in `ended` end their episodes, so their masks may be empty."""
        batch = {leaf.name: leaf.read(observations) for leaf in self.leaves}
        if self.mask:
            self.require_an_action(batch, ended)
        return batch

    def require_an_action(self, batch: Arrays, ended: Sequence[int]) -> None:
        if self.mask and isinstance(self.actions, Choices):
            can_act = np.all(np.any(self.actions.allowed(batch[self.mask]), axis=2), axis=1)
            if not can_act.all() and set(np.flatnonzero(~can_act)) - set(ended):
                raise EnvError(f"{self.mask} allows no action")

    def zeros(self, count: int) -> Arrays:
        """A batch of observations that are all zero."""
        return {leaf.name: np.zeros((count, *leaf.shape), leaf.dtype) for leaf in self.leaves}

    def nested(self, leaves: Mapping[str, Any]) -> Any:
        """Puts leaves back into the Dicts and Tuples in which the environment gave them."""
        return _nested(self.observation, leaves, "observation")

    def first_of(self, batch: Arrays) -> Any:
        """A copy of a batch's first observation, as the environment gave it."""
        return self.nested({name: rows[0].copy() for name, rows in batch.items()})

    def _check_mask(self) -> None:
        shapes = {leaf.name: leaf.shape for leaf in self.leaves}
        if self.mask not in shapes:
            keys = [name.partition(".")[2] for name in shapes if "." in name]
            hint = suggest(str(self.action_mask), keys) or "Make the observation a Dict."
            raise InputError(f"env.action_mask: the observation has no {self.action_mask}. {hint}")
        if isinstance(self.actions, Continuous):
            raise InputError("env.action_mask: a Box of actions cannot be masked. Remove the key.")
        size = int(np.prod(shapes[self.mask]))
        if size != self.actions.mask_size:
            raise InputError(
                f"env.action_mask: {self.action_mask} has {size} entries, "
                f"but {self.action} needs {self.actions.mask_size}."
            )


def _leaves(space: Space, path: tuple[str | int, ...]) -> Iterator[Leaf]:
    if isinstance(space, gs.Dict | gs.Tuple):
        children = space.spaces.items() if isinstance(space, gs.Dict) else enumerate(space.spaces)
        for key, child in children:
            yield from _leaves(child, (*path, key))
    elif isinstance(space, LEAVES):
        yield Leaf(path, space)
    else:
        where = f" at {'.'.join(map(str, path))}" if path else ""
        raise InputError(
            f"The observation space {type(space).__name__}{where} is not supported. "
            f"Add a wrapper (env.wrappers) that turns it into a {_LEAF_NAMES}."
        )


def _nested(space: Space, leaves: Mapping[str, Any], name: str) -> Any:
    if isinstance(space, gs.Dict):
        return {key: _nested(part, leaves, f"{name}.{key}") for key, part in space.items()}
    if isinstance(space, gs.Tuple):
        return tuple(_nested(part, leaves, f"{name}.{i}") for i, part in enumerate(space))
    return leaves[name]
