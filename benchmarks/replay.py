"""The replay's memory, and a checkpoint's cost: python -m benchmarks.replay [TASK...]

Each task is a real run, at the usual `buffer_size` and at ten times that. Its first episode is
repeated until the replay is full, and no update is made. Breakout needs 8 GB of memory and of disk.
"""

import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

import rollyard
from rollyard.agents.replay.buffer import episode_rows
from rollyard.flows import foreground
from rollyard.tasks.config.loading import combine
from rollyard.tasks.training.training import Training
from tests.support import direct

TASKS = {
    "pendulum": ({"id": "Pendulum-v1"}, "sac", 1_000_000, 3 * 4 + 4),
    "halfcheetah": ({"id": "HalfCheetah-v4"}, "sac", 1_000_000, 17 * 8 + 6 * 4),
    "breakout": (combine(["atari"])["env"], "dqn", 100_000, 84 * 84 + 4),
}
"""The environment, the agent, the usual rows, and the bytes of one frame with its action."""
OUTCOME_BYTES = 5  # a reward, and whether the episode has terminated
SETTINGS = [
    *("env.count=1", "steps=7000", "agent.learning_starts=7000"),
    *("evaluate={every: 1000, episodes: 1}", "rollout={episodes: 1, videos: 0}"),
]


def measure(task: str, times: int) -> str:
    from rollyard.agents.off_policy.trainer import OffPolicyTrainer

    env, kind, usual, step_bytes = TASKS[task]
    rows, process, save = times * usual, psutil.Process(), Training.save
    shares, sizes, seconds = [], [], []

    def fill(trainer: Any, episode: Any) -> None:
        if not shares:
            repeated, before = episode_rows(trainer._spaces, episode), process.memory_info().rss
            while trainer.replay.span.stop < rows:
                trainer.replay.add_episode(repeated)
            taken = process.memory_info().rss - before
            shares.append(taken / rows / (step_bytes + OUTCOME_BYTES))

    def measured_save(training: Training, ends_round: bool) -> Any:
        before, start = set(Path(store).rglob("*")), time.process_time()
        stored = save(training, ends_round)
        seconds.append(time.process_time() - start)
        new = set(Path(store).rglob("*")) - before
        sizes.append(sum(path.stat().st_size for path in new if path.is_file()))
        return stored

    with (
        tempfile.TemporaryDirectory() as store,
        mock.patch.object(foreground, "run_in_foreground", direct.run_in_foreground),
        mock.patch.object(OffPolicyTrainer, "prefill", fill),
        mock.patch.object(Training, "save", measured_save),
    ):
        agent = {"kind": kind, "buffer_size": rows}
        rollyard.run({"env": env, "agent": agent}, *SETTINGS, store=store)
    size, cost = (statistics.median(x[1:]) for x in (sizes, seconds))  # the first holds the filling
    return (
        f"{task:12}{rows:12,} rows: {shares[0]:.3f} times the raw size in memory; a checkpoint "
        f"after 1,000 steps writes {size:,.0f} bytes in {cost:.3f} CPU seconds"
    )


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as new:
        for name in sys.argv[1:] or TASKS:
            for line in new.map(measure, [name] * 2, [1, 10]):
                print(line, flush=True)
