"""Run on every rank: the ranks learn together, and then rank 0 learns alone from the same steps.

Each argument is a config, as a JSON list. For each, the leader prints one line of JSON.
"""

import json
import sys

import keras
import numpy as np

from rollyard.core.communicator import ALONE
from rollyard.envs.collector import joined
from rollyard.envs.factory import Factory
from rollyard.envs.vec_env import open_vec_env
from rollyard.infra.mpi.communicator import MPICommunicator
from rollyard.tasks.distributed.mpi.collector import RankCollector
from tests.support.pipelines import config_of

UPDATES = 2


class CountingTeam(MPICommunicator):
    sums = 0

    def sum(self, values):
        self.sums += values.dtype == np.float32  # gradients; counts and statistics are wider
        return super().sum(values)


class Recorder(RankCollector):
    def collect(self, *arguments):
        segment = super().collect(*arguments)
        self.segments.append(joined(self.communicator.gather(segment), axis=1))
        return segment


class Recording:
    communicator, step = ALONE, 0

    def __init__(self, recorder):
        self.count, self.segments = recorder.count, iter(recorder.segments)

    def assign(self, tasks):
        pass

    def collect(self, *_):
        return next(self.segments)


def learned(trainer):
    """Among the state are Adam's moments, which are sums of the gradients."""
    for _ in range(UPDATES):
        trainer.advance(lambda: False)
    everything = {"weights": trainer.weights(), "state": trainer.state()}
    leaves = keras.tree.flatten_with_path(everything)
    return {"/".join(map(str, path)): x for path, x in leaves if x is not None}


def compare(communicator, config):
    with open_vec_env(Factory.of(config.env), config.env.count // communicator.size) as envs:
        spaces = envs.spaces
        recorder = Recorder(envs, config.seed, 0, communicator)
        recorder.segments, communicator.sums = [], 0
        ranks = communicator.gather(
            learned(config.agent.trainer(spaces, recorder, 0, config.steps))
        )
    if communicator.rank == 0:
        alone = learned(config.agent.trainer(spaces, Recording(recorder), 0, config.steps))
        result = {
            "identical": all(
                np.array_equal(x, r[key]) for r in ranks for key, x in ranks[0].items()
            ),
            "sums": communicator.sums / UPDATES,
            "errors": {
                key: float(np.linalg.norm(ranks[0][key] - x) / (np.linalg.norm(x) or 1))
                for key, x in alone.items()
                if not key.startswith("weights") or key.endswith(("mean", "variance", "count"))
            },
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    world = CountingTeam()
    for sources in sys.argv[1:]:
        compare(world, config_of(*json.loads(sources)))
    world.finish()
