"""Where action masks come from, and the reading of those that are outside the observation."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Optional, Union

import gymnasium as gym
import numpy as np
from gymnasium import spaces as gs

from ...core.errors import EnvError, InputError, suggest
from .nesting import CONTAINERS, Path, Space, children, dotted, entries, leaves, look_up

if TYPE_CHECKING:
    from ...core.protocols import Array

MaskSetting = Optional[Union[str, dict[str, str]]]
"""The value of `env.action_mask`."""
METHOD = "action_masks()"
INFO = "info."
DISCRETE = (gs.Discrete, gs.MultiDiscrete, gs.MultiBinary)


class MaskSource(NamedTuple):
    """One mask, and the entry of the action space that it applies to."""

    key: str
    """`METHOD`, `info.KEY`, or a key of the observation."""
    is_outside: bool
    """Whether the mask is outside the observation."""
    path: Path
    space: Space


def mask_sources(setting: MaskSetting, observation: Space, action: Space) -> list[MaskSource]:
    """Raises InputError if the setting names something that cannot be masked."""
    parts = {dotted(path): (path, space) for path, space in entries(action)}
    observed = {dotted(path) for path, _ in entries(observation)}
    sources = []
    for part, key in ({"": setting} if isinstance(setting, str) else setting or {}).items():
        if part not in parts:
            known = [name for name in parts if name]
            hint = f"Its parts are {', '.join(known)}." if known else "Give the mask's key alone."
            raise InputError(
                f"env.action_mask: the action has no part {part}. {suggest(part, known) or hint}"
            )
        if not _discrete(parts[part][1]):
            name = f"env.action_mask.{part}" if part else "env.action_mask"
            raise InputError(f"{name}: a Box of actions cannot be masked. Remove the key.")
        is_outside = key not in observed and (key == METHOD or key.startswith(INFO))
        sources.append(MaskSource(key, is_outside, *parts[part]))
    return sources


def setting_for(setting: MaskSetting, layers: Sequence[Any]) -> MaskSetting:
    """The setting or, if there is none, `METHOD` for an environment that has such masks."""
    if setting is None and _discrete(getattr(layers[0], "action_space", None)):
        return METHOD if _method(layers) else None
    return setting or None


def option_entries(space: Space, paired: bool) -> Array:
    """For each option of the space's discrete leaves, its entry in a flat mask, or -1 for none.

    A switch of a MultiBinary has the options off and on. If `paired`, each has an entry, as in
    sb3-contrib. If not, off is always allowed.
    """
    needs_entry: list[bool] = []
    for leaf in _discrete(space):
        if isinstance(leaf, gs.MultiBinary):
            needs_entry += [paired, True] * math.prod(leaf.shape)
        else:
            needs_entry += [True] * int(
                np.sum(leaf.n if isinstance(leaf, gs.Discrete) else leaf.nvec)
            )
    return np.where(needs_entry, np.cumsum(needs_entry) - 1, -1)


def entries_of_mask(space: Space, size: int) -> Array:
    """`option_entries` for a mask of that size. Raises ValueError if none has it."""
    tables = [option_entries(space, paired) for paired in (False, True)]
    by_size = {int(table[-1]) + 1: table for table in tables}
    if size not in by_size:
        raise ValueError(f"has {size} entries, but {space} needs {' or '.join(map(str, by_size))}")
    return by_size[size]


class MaskReader:
    """Turns a mask, flat or nested as the actions are, into a flag for every option."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._inner = {key: MaskReader(child) for key, child in children(space)}
        self.size = len(option_entries(space, paired=True))

    def read(self, mask: Any) -> Array:
        """Raises ValueError, with a reason that follows the mask's name."""
        if (by_key := self._by_key(mask)) is not None:
            if unknown := [str(key) for key in by_key if key not in self._inner]:
                raise ValueError(f"has the part {unknown[0]}, which {self._space} lacks")
            parts = [inner._read_part(by_key.get(key)) for key, inner in self._inner.items()]
            return np.concatenate(parts)
        is_ragged = isinstance(mask, (list, tuple)) and len(mask) and not np.isscalar(mask[0])
        flat = np.concatenate([np.ravel(part) for part in mask]) if is_ragged else np.ravel(mask)
        if flat.dtype != bool and not (flat.dtype.kind in "iuf" and np.isin(flat, (0, 1)).all()):
            raise ValueError(f"must hold only 0 and 1, or booleans, and is {mask!r:.200}")
        if flat.size != self.size:
            flat = np.append(flat, True)[entries_of_mask(self._space, flat.size)]
        return flat.astype(bool)

    def _by_key(self, mask: Any) -> Mapping[Any, Any] | None:
        if isinstance(self._space, CONTAINERS) and isinstance(mask, Mapping):
            return mask
        is_tuple = isinstance(self._space, gs.Tuple) and isinstance(mask, (list, tuple))
        if is_tuple and len(mask) == len(self._inner) and not any(map(np.isscalar, mask)):
            return dict(enumerate(mask))
        return None

    def _read_part(self, mask: Any) -> Array:
        return np.ones(self.size, bool) if mask is None or not self.size else self.read(mask)


class OutsideMasks(gym.Wrapper):  # type: ignore[type-arg]
    """Gives each observation as a pair: the environment's own, and a list of the sources' masks."""

    def __init__(
        self, env: gym.Env[Any, Any], sources: Sequence[MaskSource], layers: Sequence[Any]
    ) -> None:
        super().__init__(env)
        self._readers = [(source.key, MaskReader(source.space)) for source in sources]
        self._method = _method(layers)
        if not self._method and any(source.key == METHOD for source in sources):
            raise InputError(f"env.action_mask: the environment has no method {METHOD}.")

    def reset(self, **keywords: Any) -> Any:
        observation, info = self.env.reset(**keywords)
        return (observation, self._masks(info, False, False)), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        masks = self._masks(info, terminated, truncated)
        return (observation, masks), reward, terminated, truncated, info

    def _masks(self, info: Mapping[str, Any], terminated: bool, truncated: bool) -> list[Array]:
        """No action follows an episode's last observation, so that one may lack its masks."""
        masks = []
        for key, reader in self._readers:
            if key != METHOD:
                mask = look_up(info, key.removeprefix(INFO))
            else:
                mask = self._method() if self._method and not terminated else None
            try:
                if mask is None and not (terminated or truncated):
                    raise ValueError("gave no mask. It is needed after reset and after each step")
                masks.append(np.ones(reader.size, bool) if mask is None else reader.read(mask))
            except ValueError as error:
                advice = ". To train without it, set env.action_mask={}" if key == METHOD else ""
                raise EnvError(f"{key} {error}{advice}") from None
        return masks


def _discrete(space: Any) -> list[Any]:
    return [leaf for _, leaf in leaves(space) if isinstance(leaf, DISCRETE)]


def _method(layers: Sequence[Any]) -> Callable[[], Any] | None:
    """The outermost `action_masks`. Old wrappers forward any attribute, so they are not asked."""
    name = METHOD.removesuffix("()")
    for layer in layers:
        if isinstance(found := inspect.getattr_static(layer, name, None), property):
            return functools.partial(getattr, layer, name)
        if found is not None and callable(method := getattr(layer, name)):
            return method  # type: ignore[no-any-return]
    return None
