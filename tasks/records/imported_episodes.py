"""Reading `prefill.episodes`: a Minari dataset, or `.npz` files of a rollout or of Dreamer."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from rollyard.core.errors import EnvError, InputError, NonFiniteError
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.actions import Continuous, Mixed
from rollyard.envs.portable.checksums import checksum
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import at_once, open_store
from rollyard.tasks.records.commits import digest, find, sha256
from rollyard.tasks.records.manifests import Rollout
from rollyard.tasks.records.minari_episodes import MinariEpisodes

_MINARI = "minari:"
_MOST_BYTES = 2 * 2**30  # of one episode, unpacked
_UNUSABLE = (
    *(KeyError, ValueError, EnvError, NonFiniteError),
    *(OSError, zipfile.BadZipFile, zlib.error),
)


class EpisodeSource(Protocol):
    known_steps: int
    """The steps of all episodes, or 0 if only reading them would tell."""

    def __len__(self) -> int: ...

    def name_of(self, index: int) -> str:
        """Name an episode in a message."""

    def checksum(self) -> str:
        """Of all the episodes' contents."""

    def read(self, first: int, spaces: Spaces) -> Iterator[Arrays]:
        """Yield the episodes from `first` on, unchecked."""


def find_episodes(source: str) -> EpisodeSource:
    if source.lower().startswith(_MINARI):
        return MinariEpisodes(source[len(_MINARI) :])
    return _EpisodeFiles(source)


def checked_episodes(source: EpisodeSource, first: int, spaces: Spaces) -> Iterator[Arrays]:
    """Yield the episodes from `first` on, in the form of an `Episode`'s `steps`."""
    episodes = source.read(first, spaces)
    for index in range(first, len(source)):
        try:
            yield _checked(next(episodes), spaces)
        except _UNUSABLE as error:
            raise InputError(f"cannot use {source.name_of(index)}: {error}.") from None


def obeys_masks(steps: Arrays, spaces: Spaces) -> bool:
    """Whether the masks allow every action of an episode."""
    if not spaces.mask:
        return True
    actions = spaces.actions
    chosen = actions.from_env(steps["action"])
    indices = actions.split(chosen)[0] if isinstance(actions, Mixed) else chosen
    allowed = (spaces.mask.allowed(steps) | np.expand_dims(spaces.idle_parts(steps), -1))[:-1]
    return bool(np.take_along_axis(allowed, indices.astype(int)[..., None], axis=2).all())


class _EpisodeFiles:
    """The `.npz` files that a rollout's manifest names, or else all in a folder."""

    known_steps = 0

    def __init__(self, source: str) -> None:
        self._folder = folder = open_store(source)
        rollout = find(folder, Rollout)
        files = [x.path for x in rollout.manifest.files.values()] if rollout else folder.names()
        self._names = [name for name in files if name.endswith(".npz") and name[0] != "."]
        if not self._names:
            raise InputError(
                f"{folder.uri} is no rollout, and holds no .npz file. For a Minari dataset, write "
                f"{_MINARI}DATASET_ID."
            )

    def __len__(self) -> int:
        return len(self._names)

    def name_of(self, index: int) -> str:
        return f"{self._folder.uri}/{self._names[index]}"

    def checksum(self) -> str:
        def of_file(name: str) -> str:
            if self._folder.is_directory:
                return checksum(Path(self._folder.uri, name))
            return sha256(self._folder.read(name) or b"")

        return digest(list(at_once(of_file, self._names)))

    def read(self, first: int, spaces: Spaces) -> Iterator[Arrays]:
        for name in self._names[first:]:
            yield _arrays(self._folder.read(name) or b"")


def _arrays(data: bytes) -> Arrays:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > _MOST_BYTES:
            raise ValueError(f"it unpacks to over the limit of {_MOST_BYTES >> 30} GiB")
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return dict(arrays)


def _checked(arrays: Arrays, spaces: Spaces) -> Arrays:
    is_dreamers = "discount" in arrays and "terminated" not in arrays
    steps = _from_dreamer(arrays, spaces) if is_dreamers else arrays
    length = len(np.atleast_1d(_entry(steps, "reward")))
    if not length:
        raise ValueError("it holds no step")
    checked = {}
    for leaf in spaces.leaves:
        checked[leaf.name] = leaf.checked(_entry(steps, leaf.name, (length + 1, *leaf.shape)))
    given = {x.name: _entry(steps, x.name, (length, *x.shape)) for x in spaces.action_leaves}
    action = spaces.join_actions(given)
    reward = _entry(steps, "reward", (length,)).astype(np.float64)
    if not (np.isfinite(action).all() and np.isfinite(reward).all()):
        raise ValueError("an action or a reward is not finite")
    actions = spaces.actions
    chosen = actions.from_env(action)
    repeated = actions.to_env(chosen)
    if not actions.exist(chosen) or not np.allclose(repeated, action, 1e-3, 1e-3):
        raise ValueError(f"an action is outside {spaces.action}")
    flags = {key: _entry(steps, key, (length,)).astype(bool) for key in ("terminated", "truncated")}
    if early := [key for key, flag in flags.items() if flag[:-1].any()]:
        raise ValueError(f"it goes on after it has {early[0]}")
    checked |= flags | {"action": action.astype(repeated.dtype), "reward": reward}
    if not obeys_masks(checked, spaces):
        raise ValueError("it takes an action that its mask forbids")
    return checked


def _from_dreamer(arrays: Arrays, spaces: Spaces) -> Arrays:
    """Convert Dreamer's form: row 0 is blank, and actions span -1 to 1 or are one-hot."""
    reward, actions = _entry(arrays, "reward").ravel(), spaces.actions
    if isinstance(actions, Mixed):
        raise ValueError("it has no terminated, and Dreamer's form cannot hold mixed actions")
    if isinstance(actions, Continuous):
        chosen = _entry(arrays, "action", (len(reward), actions.size)).astype(np.float32)
        if np.any(np.abs(chosen[:, actions.bounded]) > 1.001):
            raise ValueError("its actions must lie between -1 and 1")
    else:
        one_hot = _entry(arrays, "action", (len(reward), actions.options.size))
        one_hot = one_hot.reshape(len(reward), *actions.options.shape)
        if not np.allclose(one_hot[1:].max(axis=-1), 1, atol=0.01):
            raise ValueError("its actions must be one-hot")
        chosen = one_hot.argmax(axis=-1)
    terminated = _entry(arrays, "discount", reward.shape)[1:] == 0
    is_last = np.arange(len(terminated)) == len(terminated) - 1
    keys = {leaf.name: leaf.name.partition(".")[2] or "image" for leaf in spaces.observed}
    return {
        **{name: _entry(arrays, key) for name, key in keys.items()},
        **spaces.split_actions(actions.to_env(chosen)[1:]),
        "reward": reward[1:],
        "terminated": terminated,
        "truncated": is_last & ~terminated,
    }


def _entry(arrays: Arrays, key: str, shape: tuple[int, ...] | None = None) -> Array:
    """Return a numeric entry in `shape`. Axes of length one may be missing or extra."""
    if key not in arrays:
        raise ValueError(f"it has no {key}, only {', '.join(sorted(arrays)) or 'nothing'}")
    found = arrays[key]
    if found.dtype.kind not in "biuf":
        raise ValueError(f"its {key} is not numeric")
    if shape is None:
        return found
    if [n for n in found.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(f"its {key} has the shape {found.shape}, but this run needs {shape}")
    return found.reshape(shape)
