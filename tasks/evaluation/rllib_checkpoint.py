"""Opens a checkpoint that RLlib itself wrote, so that it can be played as a snapshot is."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rollyard.agents.config import AgentConfig
from rollyard.agents.rllib import checkpoint_files
from rollyard.agents.rllib.startup import import_rllib
from rollyard.core.errors import InputError
from rollyard.core.libraries import require_extra
from rollyard.core.protocols import Arrays
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.config.loading import validate
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.commits import File, Stored
from rollyard.tasks.records.manifests import WEIGHTS, Snapshot
from rollyard.tasks.records.scores import Score


@dataclass(frozen=True)
class RLlibCheckpoint(Stored[Snapshot]):
    """A snapshot in memory, whose spaces are unknown until its environment is built."""

    agent: AgentConfig
    weights: bytes

    def read(self, name: str) -> bytes:
        return self.weights

    def arrays(self, name: str) -> Arrays:
        return array_trees.unpack_arrays(self.weights)


def rllibs_folder(ref: str) -> Store | None:
    """None unless `ref` is the path or URI of RLlib's checkpoint, or of Tune's trial."""
    if "/" not in ref and not Path(ref[:255]).is_dir():
        return None
    folder = open_store(ref.removesuffix(f"/{checkpoint_files.MARK}"))
    return folder if checkpoint_files.is_rllibs(folder.names()) else None


def open_checkpoint(ref: str, imports: Sequence[str], trust: bool) -> RLlibCheckpoint | None:
    if not (folder := rllibs_folder(ref)):
        return None
    if not trust:
        raise InputError(
            f"RLlib wrote {folder.uri} as pickles, and opening one runs its code. If you trust its "
            "author, add --trust."
        )
    require_extra("rllib", "RLlib's checkpoint", "ray", "torch")
    import_rllib()
    from rollyard.agents.rllib.checkpoint_agent import CheckpointAgent

    names = folder.names()
    if checkpoint_files.MARK not in names and (newest := checkpoint_files.newest_in_trial(names)):
        folder = folder / newest
    files = {key: np.frombuffer(content, np.uint8) for key, content in _files(folder).items()}
    agent = CheckpointAgent(kind="rllib", imports=tuple(imports))
    weights = array_trees.pack_arrays(files)
    config = validate({"agent": {"kind": "rllib"}, "steps": 10**9, **agent.sections(files)})
    manifest = Snapshot(
        files={WEIGHTS: File.of(WEIGHTS, weights)},
        run=folder.name,
        step=0,
        config=config.plain(),
        spaces={},
        code={},
        score=Score.of([]),
    )
    return RLlibCheckpoint(folder, manifest, "", agent, weights)


def _files(folder: Store) -> dict[str, bytes]:
    keys = checkpoint_files.needed([file.key for file in folder.files()], folder.read, folder.uri)
    contents = {key: folder.read(key) for key in keys}
    params = checkpoint_files.PARAMS
    contents[params] = folder.read(params) or folder.parent.read(params)
    return {key: content for key, content in contents.items() if content is not None}
