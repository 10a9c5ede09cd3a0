"""Exports a rollout as a Minari dataset, in the folder where Minari looks for datasets."""

import contextlib
import copy
import json
import logging
import shutil
import uuid
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces as gs
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from rollyard.core.errors import InputError, Interrupted
from rollyard.core.libraries import require_extra
from rollyard.core.secret_detection import secret_settings
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.portable import env_variables, nesting
from rollyard.envs.portable.builder import Env
from rollyard.envs.spaces import Spaces
from rollyard.tasks.exports.saved_rollouts import SavedRollout

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    id: str
    path: Path
    episodes: int
    steps: int


def vacant_folder(dataset_id: str) -> Path:
    """The folder for a new dataset of this id. Refuses an id that is invalid or taken."""
    require_extra("minari", "A Minari dataset", "minari", "h5py")
    from minari.dataset.minari_dataset import DATASET_ID_RE
    from minari.storage import get_dataset_path

    parts = DATASET_ID_RE.fullmatch(dataset_id)
    if not parts or not parts["version"] or "//" in dataset_id:
        raise InputError(
            f"--minari: {dataset_id!r} is not a dataset's id. Write NAME-v0 or NAMESPACE/NAME-v0, "
            "with letters, digits, '_' and '-', and a namespace of two or more."
        )
    with _writing():
        folder: Path = get_dataset_path(dataset_id).absolute()
        namespaces = dataset_id.split("/")[:-1]
        # Minari takes any folder that holds a `data` for a dataset, and looks no deeper.
        above = folder.parents[: len(namespaces)]
        if "data" in namespaces or any((parent / "data").exists() for parent in above):
            raise InputError(
                f"--minari: Minari would not list {dataset_id}. Choose a namespace that is neither "
                "called data nor a dataset."
            )
        if folder.exists():
            raise InputError(
                f"--minari: {folder} exists. Give a later version, or `minari delete` this one."
            )
    return folder


def export_minari(saved: SavedRollout, dataset_id: str) -> Dataset:
    """Writes the dataset, which appears whole or not at all. It holds one episode in memory."""
    folder, spaces = vacant_folder(dataset_id), saved.spaces
    import minari
    from minari.dataset.minari_storage import MinariStorage
    from minari.namespace import create_namespace, list_local_namespaces

    _require_plain_keys(spaces)
    spec, run, rollout = _verified_spec(saved), saved.run, saved.rollout.manifest
    staged = folder.with_name(f".{uuid.uuid4().hex}.part")  # Minari lists no hidden folder
    try:
        with _writing():
            staged.mkdir(parents=True)
            storage = MinariStorage.new(
                staged / "data", spaces.observation, spaces.action, spec, jpeg_encoding=False
            )
            storage.update_metadata(
                {
                    "dataset_id": dataset_id,
                    "minari_version": minari.__version__,
                    "algorithm_name": run.config.agent.kind,
                    "description": f"Snapshot {rollout.snapshot} of the Rollyard run {run.name}.",
                    "weights_sha256": rollout.weights_sha256,
                }
            )
            storage.update_episodes(_buffers(saved))
            dataset = Dataset(dataset_id, folder, storage.total_episodes, storage.total_steps)
            namespace = dataset_id.rpartition("/")[0]
            if namespace and namespace not in list_local_namespaces():
                create_namespace(namespace)
            staged.rename(folder)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    return dataset


def _buffers(saved: SavedRollout) -> Iterator[Any]:
    from minari.data_collector import EpisodeBuffer

    for seed, steps in saved.episodes():
        yield EpisodeBuffer(
            seed=seed,
            options={"task": int(steps["task"])} if "task" in steps else None,
            observations=saved.spaces.nested(steps),
            actions=saved.spaces.nested_action(steps),
            rewards=steps["reward"],
            terminations=steps["terminated"],
            truncations=steps["truncated"],
            infos={leaf.name: steps[leaf.name] for leaf in saved.spaces.outside_masks},
        )


def _require_plain_keys(spaces: Spaces) -> None:
    """Refuses keys that cannot name a group in Minari's HDF5 file."""
    for root, whole in {"observation": spaces.observation, "action": spaces.action}.items():
        dicts = (space for _, space in nesting.entries(whole) if isinstance(space, gs.Dict))
        for key in (key for space in dicts for key in space.spaces):
            if not isinstance(key, str) or "/" in key or key in ("", "."):
                raise InputError(
                    f"Minari cannot store the {root}'s key {key!r}: it takes only text "
                    "without a slash. Rename the key with a wrapper (env.wrappers)."
                )


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"--minari: cannot write the dataset: {error}. MINARI_DATASETS_PATH names the folder."
        ) from None


def _verified_spec(saved: SavedRollout) -> EnvSpec | None:
    """The environment as a Gymnasium spec, or None if no spec repeats the first episode.

    The episode is replayed because a rollout may have changed its run's environment.
    """
    config = saved.run.config.evaluation_env
    try:
        written = _spec(config).to_json()
        if any(secret_settings(json.loads(written))):
            raise ValueError("the environment's arguments hold a password or token")
        spec = EnvSpec.from_json(written)
        with warnings.catch_warnings(action="ignore"), contextlib.closing(gym.make(spec)) as env:
            _replay(env, saved)
    except Interrupted:
        raise
    except Exception as error:  # whatever the user's code raises, the episodes are worth having
        reason = env_variables.redact(str(error).removesuffix(".") or repr(error), config)
        logger.info("The dataset will not offer recover_environment(): %s.", reason)
        return None
    return spec


def _spec(config: EnvConfig) -> EnvSpec:
    if config.action_repeat > 1:
        raise ValueError("Gymnasium has no env.action_repeat")
    if "${env:" in config.model_dump_json(include={"kwargs", "wrappers"}):
        raise ValueError("the values of ${env:NAME} are never stored")
    if not (builder := Factory.of(config).builder):
        raise ValueError("the environment needs its env.python")
    if isinstance(builder.maker, EnvSpec):
        spec = builder.maker
    elif ":" in config.id:
        spec = EnvSpec(config.id.rpartition(":")[2], config.id, order_enforce=False)
    else:
        raise ValueError(f"Gymnasium does not know {config.id}")
    wrappers = (WrapperSpec(w.id.rpartition(":")[2], w.id, w.kwargs) for w in config.wrappers)
    return replace(
        spec,
        kwargs=spec.kwargs | config.kwargs,
        max_episode_steps=config.time_limit or spec.max_episode_steps,
        disable_env_checker=True,
        additional_wrappers=(*spec.additional_wrappers, *wrappers),
    )


def _replay(env: Env, saved: SavedRollout) -> None:
    (seed, steps), spaces = next(saved.episodes()), saved.spaces
    options: Any = {"options": {"task": int(steps["task"])}} if "task" in steps else {}
    first, _ = copy.deepcopy(env.reset(seed=seed, **options))  # it may reuse its buffers
    actions = map(spaces.env_action, spaces.join_actions(steps))
    seen, reward, terminated, truncated, _ = zip(
        *(copy.deepcopy(env.step(action)) for action in actions), strict=True
    )
    found = {leaf.name: leaf.read([first, *seen]) for leaf in spaces.observed}
    found |= {"reward": np.ravel(reward), "terminated": np.array(terminated)}
    if not saved.rollout.manifest.score.capped:
        found["truncated"] = np.array(truncated)
    if not all(np.allclose(x, steps[name], atol=1e-5) for name, x in found.items()):
        raise ValueError("the run's environment does not repeat the rollout's first episode")
