"""Action masks: which options of an action's discrete parts an observation allows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces as gs

from rollyard.core.errors import EnvError, InputError, suggest
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.actions import Choices
from rollyard.envs.observations import Leaf
from rollyard.envs.portable.mask_sources import (
    DISCRETE,
    METHOD,
    MaskReader,
    MaskSource,
    entries_of_mask,
    option_entries,
)
from rollyard.envs.portable.nesting import Path, Space, dotted, leaves

OUTSIDE = "action_mask"
"""The root of the names of the masks that are outside the observation."""


class ActionMask:
    """All of an environment's masks. Raises InputError if one does not fit its part."""

    def __init__(
        self,
        sources: Sequence[MaskSource],
        observed: Sequence[Leaf],
        action: Space,
        choices: Choices,
    ) -> None:
        self.outside: list[Leaf] = []
        """A leaf for each mask outside the observation, with a flag for every option."""
        self.names: list[str] = []
        """The leaves that hold masks."""
        self._readers = [(s, MaskReader(s.space)) for s in sources if s.is_outside]
        self._options = choices.options
        self._signed: list[str] = []
        self._sources: dict[Path, str] = {}
        # The part of the action that each option belongs to, and the option's entry in the masks.
        counts = {path: len(option_entries(leaf, paired=True)) for path, leaf in leaves(action)}
        self._paths = [path for path, count in counts.items() for _ in range(count)]
        entries, size = np.full(len(self._paths), -1), 0
        for source in sources:
            for path, space, leaf in self._leaves_of(source, observed):
                own = [i for i, part in enumerate(self._paths) if part[: len(path)] == path]
                if twice := [self._paths[i] for i in own if self._paths[i] in self._sources]:
                    raise InputError(f"env.action_mask: {dotted(twice[0])} has two masks.")
                try:
                    found = entries_of_mask(space, math.prod(leaf.shape))
                except ValueError as error:
                    raise InputError(f"env.action_mask: {leaf.key} {error}.") from None
                entries[own] = np.where(found < 0, -1, size + found)
                size += math.prod(leaf.shape)
                self.names.append(leaf.name)
                if np.min(getattr(leaf.space, "low", 0)) < 0:
                    self._signed.append(leaf.name)
                name = source.key if source.is_outside else leaf.name
                self._sources |= {self._paths[option]: name for option in own}
        self._entries = np.zeros(self._options.shape, np.int64)
        self._entries[self._options] = entries
        self._always = self._entries < 0

    def allowed(self, observation: Arrays) -> Array:
        """`[batch, part, option]`: the options that exist and that no mask forbids."""
        masks = [observation[name] for name in self.names]
        flat = [mask.reshape(len(mask), -1).astype(bool) for mask in masks]
        flags = flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)
        marked = np.logical_and(flags.take(self._entries, axis=1), self._options)
        allowed: Array = np.logical_or(marked, self._always)
        return allowed

    def require_an_action(
        self, observation: Arrays, ended: Sequence[int], is_idle: Array | bool = False
    ) -> None:
        """Raises EnvError if a part has no option left, in a row that does not end its episode.

        `is_idle [batch, part]` exempts the parts of agents whose turn it is not.
        """
        for name in self._signed:
            if (lowest := observation[name].min()) < 0:  # as in a mask that is added to logits
                raise EnvError(
                    f"{name} holds {lowest:g}. A mask is 1 for an allowed action, and otherwise 0"
                )
        has_option = np.any(self.allowed(observation), axis=2) | is_idle
        has_option[list(ended)] = True
        if not has_option.all():
            part = np.argwhere(~has_option)[0, 1]
            path = self._paths[self._options[:part].sum()]
            where = f" for {dotted(path)}" if path else ""
            raise EnvError(f"{self.source_of(path)} allows no action{where}")

    def read_outside(self, given: Any) -> list[Array]:
        """The `outside` leaves from a user's `action_mask`: one mask, or one for each part."""
        masks, by_part = (
            [],
            {str(k): v for k, v in given.items()} if isinstance(given, dict) else {},
        )
        for source, reader in self._readers:
            part = dotted(source.path)
            mask = by_part.get(part) if part else given
            name = f"action_mask[{part!r}]" if part else "action_mask"
            if mask is None:
                raise InputError(f"Cannot act: give the mask from {source.key} as {name}.")
            try:
                masks.append(reader.read(mask))
            except ValueError as error:
                raise InputError(f"Cannot act: {name} {error}.") from None
        return masks

    def source_of(self, path: Path) -> str | None:
        """Names the mask of a leaf of the action, if the leaf has one."""
        return self._sources.get(path)

    def _leaves_of(
        self, source: MaskSource, observed: Sequence[Leaf]
    ) -> Iterator[tuple[Path, Space, Leaf]]:
        """The masked entries of the action space, each with the leaf that holds its flat mask."""
        if source.is_outside:
            flags = gs.Box(0, 1, (MaskReader(source.space).size,), np.bool_)  # type: ignore[arg-type]
            self.outside.append(Leaf(source.path, flags, OUTSIDE))
            yield source.path, source.space, self.outside[-1]
            return
        by_key = {leaf.key: leaf for leaf in observed if leaf.path}
        if source.key in by_key:
            yield source.path, source.space, by_key[source.key]
            return
        below = [leaf for key, leaf in by_key.items() if key.startswith(f"{source.key}.")]
        if not below:
            reason = f"the observation has no {source.key}. {suggest(source.key, by_key)}".rstrip()
            raise InputError(
                f"env.action_mask: {reason} For a mask outside the observation, write "
                f"info.{source.key} or {METHOD}."
            )
        parts = {dotted((source.key, *path)): (path, part) for path, part in leaves(source.space)}
        for leaf in below:
            if leaf.key not in parts or not isinstance(parts[leaf.key][1], DISCRETE):
                raise InputError(
                    f"env.action_mask: {source.key} must be one array, or be nested as the actions "
                    f"are, but {leaf.key} matches no discrete part of {source.space}."
                )
            path, part = parts[leaf.key]
            yield (*source.path, *path), part, leaf
