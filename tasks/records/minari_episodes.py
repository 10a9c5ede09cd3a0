"""Reading a Minari dataset, from the folder in which Minari keeps those of this machine."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces as gs

from rollyard.core.errors import InputError
from rollyard.core.libraries import require_extra
from rollyard.core.protocols import Arrays
from rollyard.envs.observations import Leaf, categories_of
from rollyard.envs.portable import nesting
from rollyard.envs.portable.checksums import checksum
from rollyard.envs.portable.mask_sources import INFO, MaskReader, mask_sources
from rollyard.envs.spaces import Space, Spaces
from rollyard.tasks.records.commits import digest

_UNBOUNDED = 1e9


class MinariEpisodes:
    def __init__(self, dataset_id: str) -> None:
        require_extra("minari", "A Minari dataset", "minari", "h5py")
        import minari
        from minari.dataset.minari_storage import MinariStorage
        from minari.storage import get_dataset_path

        self._id = dataset_id
        self._folder: Path = get_dataset_path(dataset_id) / "data"
        if not self._folder.is_dir():
            raise InputError(
                f"there is no Minari dataset {dataset_id} in {get_dataset_path()}. Run `minari "
                f"download {dataset_id}`, or name its folder with MINARI_DATASETS_PATH."
            )
        try:
            metadata = MinariStorage.read_raw_metadata(self._folder)
            # Without them, Minari would import and build the environment that the dataset names.
            if not {"observation_space", "action_space"} <= metadata.keys():
                raise ValueError("it does not record its spaces")
            self._dataset = minari.load_dataset(dataset_id)
        except (AssertionError, ImportError, KeyError, OSError, ValueError) as error:
            raise InputError(f"cannot read the Minari dataset {dataset_id}: {error}.") from None
        if not len(self):
            raise InputError(f"the Minari dataset {dataset_id} holds no episode.")
        self.known_steps = int(self._dataset.total_steps)

    def __len__(self) -> int:
        return len(self._dataset)

    def name_of(self, index: int) -> str:
        return f"episode {index} of {self._id}"

    def checksum(self) -> str:
        files = (path for path in self._folder.rglob("*") if path.is_file())
        return digest({str(path.relative_to(self._folder)): checksum(path) for path in files})

    def read(self, first: int, spaces: Spaces) -> Iterator[Arrays]:
        dataset = self._dataset
        self._require_fit(spaces.observed, dataset.observation_space)
        self._require_fit(spaces.action_leaves, dataset.action_space)
        for episode in dataset.iterate_episodes(range(first, len(self))):
            yield {
                **{leaf.name: _at(leaf.path, episode.observations) for leaf in spaces.observed},
                **{leaf.name: _at(leaf.path, episode.actions) for leaf in spaces.action_leaves},
                **_outside_masks(spaces, episode.infos or {}),
                "reward": episode.rewards,
                "terminated": episode.terminations,
                "truncated": episode.truncations,
            }

    def _require_fit(self, leaves: tuple[Leaf, ...], recorded: Space) -> None:
        """The dataset may hold further entries, such as those that `env.ignore` names."""
        theirs = dict(nesting.leaves(recorded))
        for leaf in leaves:
            found = theirs.get(leaf.path)
            if found is None or not _is_alike(leaf.space, found):
                has = f"missing from {recorded}" if found is None else found
                raise InputError(
                    f"the Minari dataset {self._id} does not fit the environment: its {leaf.name} "
                    f"is {has}, but the environment's is {leaf.space}."
                )


def _is_alike(ours: Space, theirs: Space) -> bool:
    """Precision may differ, and so may the large numbers that stand for infinity."""
    if type(ours) is not type(theirs) or ours.shape != theirs.shape:
        return False
    if isinstance(ours, gs.Box) and isinstance(theirs, gs.Box):
        bounds = np.array([[box.low, box.high] for box in (ours, theirs)], float)
        bounds = bounds.clip(-_UNBOUNDED, _UNBOUNDED)
        return np.allclose(bounds[0], bounds[1])
    return np.array_equal(categories_of(ours) or (), categories_of(theirs) or ())


def _at(path: nesting.Path, nested: Any) -> Any:
    for key in path:
        nested = nested[key]
    return np.asarray(nested)


def _outside_masks(spaces: Spaces, infos: dict[str, Any]) -> Arrays:
    """Return the masks that `infos` holds: under an export's names, or as the environment's."""
    sources = mask_sources(spaces.action_mask, spaces.observation, spaces.action)
    masks = {}
    outside = [source for source in sources if source.is_outside]
    for leaf, source in zip(spaces.outside_masks, outside, strict=True):
        key = source.key.removeprefix(INFO)
        if leaf.name in infos and leaf.name != key:
            masks[leaf.name] = infos[leaf.name]
        elif key in infos:
            masks[leaf.name] = np.array([*map(MaskReader(source.space).read, infos[key])])
        else:
            raise ValueError(f"its infos hold no {leaf.name}, the mask from {source.key}")
    return masks
