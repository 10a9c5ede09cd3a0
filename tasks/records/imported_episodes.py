"""Reading `prefill.episodes`: the `.npz` files of a rollout, or of Dreamer's original code."""

import io
import zipfile
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from rollyard.core.errors import EnvError, InputError, NonFiniteError
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.actions import Continuous, Mixed
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import open_store
from rollyard.tasks.records.commits import find
from rollyard.tasks.records.manifests import Rollout

_MOST_BYTES = 2 * 2**30  # of one episode, unpacked
_UNUSABLE = (ValueError, EnvError, NonFiniteError, OSError, zipfile.BadZipFile, zlib.error)


def episode_files(source: str) -> list[str]:
    """List the `.npz` files that a rollout's manifest names, or else all in the folder."""
    folder = open_store(source)
    rollout = find(folder, Rollout)
    names = [file.path for file in rollout.manifest.files.values()] if rollout else folder.names()
    if found := [name for name in names if name.endswith(".npz") and not name.startswith(".")]:
        return found
    raise InputError(f"prefill.episodes: {folder.uri} is no rollout, and holds no .npz file.")


def read_episodes(source: str, names: Sequence[str], spaces: Spaces) -> Iterator[Arrays]:
    """Yield each file, checked against the spaces, in the form of an `Episode`'s `steps`."""
    folder = open_store(source)
    for name in names:
        try:
            yield _checked(_arrays(folder.read(name) or b""), spaces)
        except _UNUSABLE as error:
            uri = f"{folder.uri}/{name}"
            raise InputError(f"prefill.episodes: cannot use {uri}: {error}.") from None


def _arrays(data: bytes) -> Arrays:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > _MOST_BYTES:
            raise ValueError(f"it unpacks to over the limit of {_MOST_BYTES >> 30} GiB")
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return dict(arrays)


def _checked(arrays: Arrays, spaces: Spaces) -> Arrays:
    steps = arrays if "terminated" in arrays else _from_dreamer(arrays, spaces)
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
    return checked | flags | {"action": action.astype(repeated.dtype), "reward": reward}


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
