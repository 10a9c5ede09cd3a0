"""Snapshots without a run, and a Python that holds only what an exported model needs."""

import contextlib
import importlib.metadata
from pathlib import Path

import numpy as np
from gymnasium import spaces as gs
from packaging.requirements import Requirement

from rollyard.agents.mlsh.networks import MLSHNetworks
from rollyard.core.seeds import generator
from rollyard.infra.stores import open_store
from rollyard.tasks.evaluation.environments import fitting_spaces
from rollyard.tasks.evaluation.standalone import open_evaluator
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.commits import commit, write_files
from rollyard.tasks.records.manifests import WEIGHTS, Snapshot
from rollyard.tasks.records.scores import Score
from tests.support.environments import Spaced, _picture
from tests.support.interpreters import bare_python
from tests.support.pipelines import ENVS, config_of, trainer_for


class Screen(Spaced):
    """A picture of a size that the papers' networks take."""

    def __init__(self):
        super().__init__()
        self.observation_space = _picture((32, 32, 3))


class Oddities(Spaced):
    """Uncommon types and keys. `action` is the type of its Box."""

    def __init__(self, action):
        super().__init__()
        types = ("bool", "int8", "uint16", "uint32", "uint64", "float16")
        leaves = {name: gs.Box(0, 1, (2,), np.dtype(name)) for name in types}
        leaves |= {"é / ü": gs.MultiDiscrete([2, 3], np.uint8), "empty": gs.Box(0, 1, (2, 0))}
        leaves |= {"keyed": gs.Dict({7: gs.Discrete(1)}), "deep": _picture((8, 8, 1), np.uint16)}
        self.observation_space = gs.Dict(leaves)
        self.action_space = gs.Box(0, 1, (2,), np.dtype(action))


def spaced(kwargs):
    mask = "legal.now" if "mask" in kwargs else ""
    return [f"env.id={ENVS}:SpacedFamily", f"env.kwargs={kwargs}", f"env.action_mask={mask}"]


def new_weights(*sources):
    """Drawn at random, normalisers too: a new agent's are partly zeros, which would hide faults."""
    config, rng = config_of(*sources), generator(0)
    with trainer_for(base=sources) as (trainer, _):
        weights = trainer.weights()
    if config.evaluator:
        master = MLSHNetworks(config.agent, fitting_spaces(config)).master
        for task in range(2):
            weights |= master.layout.unflatten(master.initial_parameters(rng), f"task.{task}.")

    def redrawn(name, x):
        if name.endswith(("variance", "size", "count")):
            return rng.uniform(0.5, 2, x.shape)
        inputs = np.prod(x.shape[:-1]) if name.endswith("kernel") else 10
        return rng.normal(size=x.shape) / np.sqrt(inputs)

    return {name: np.asarray(redrawn(name, x), x.dtype) for name, x in weights.items()}


@contextlib.contextmanager
def playback_of(folder, *sources, weights=None):
    config, store = config_of(*sources), open_store(folder)
    contents = {WEIGHTS: array_trees.pack_arrays(weights or new_weights(*sources))}
    manifest = Snapshot(
        files=write_files(store / "snapshot", contents),
        run="drawn",
        step=0,
        config=config.plain(),
        spaces=fitting_spaces(config).describe(),
        code={},
        score=Score.of([]),
    )
    snapshot = commit(store / "snapshot", manifest)
    choices = [source for source in sources if source.startswith("rollout.")]
    with open_evaluator(snapshot.folder.uri, store, choices, None, False) as playback:
        yield playback


def python_with(folder, *distributions):
    """It holds these and what they require, linked from this one, and nothing else."""
    python = bare_python(folder)
    [packages] = folder.glob("lib/*/site-packages")
    waiting = list(distributions)
    while waiting:
        found = importlib.metadata.distribution(waiting.pop())
        for file in found.files:
            link = packages / file
            if ".." not in file.parts and not link.exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(Path(found.locate_file(file)))
        needs = map(Requirement, found.requires or [])
        waiting += [r.name for r in needs if not r.marker or r.marker.evaluate({"extra": ""})]
    return python
