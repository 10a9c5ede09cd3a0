"""What ranks gain and cost: python -m benchmarks.ranks [speed|waiting]... [k=v...]"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import psutil
from gymnasium.envs.classic_control import CartPoleEnv

from benchmarks.running import rollyard, rollyard_run

UPDATES, WARM_UP, TURNS = 40, 3, 5
BRIEF = ["evaluate={every: 1e9, episodes: 1}", "rollout={episodes: 1, videos: 0}"]


class Lopsided(CartPoleEnv):
    """Rank 0 is slow, so the others wait for it."""

    def step(self, action: Any) -> Any:
        time.sleep(0.05 if os.environ.get("PMI_RANK") == "0" else 0)
        return super().step(action)


def steps_per_second(ranks: int, overrides: list[str]) -> float:
    """On as many cores as ranks, by the clock times in the run's curve."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:ranks])
    steps = f"steps={1000 + 2048 * (WARM_UP + UPDATES)}"
    _, rows = rollyard_run("hopper", *BRIEF, steps, f"train.resources.ranks={ranks}", *overrides)
    os.sched_setaffinity(0, cores)
    first, last = rows[WARM_UP - 1], rows[-1]
    return (last["step"] - first["step"]) / (last["time"] - first["time"])


def speed(overrides: list[str]) -> None:
    turns = [[steps_per_second(ranks, overrides) for ranks in (1, 2)] for _ in range(TURNS)]
    one, two = (statistics.median(column) for column in zip(*turns, strict=True))
    ratios = sorted(turn[1] / turn[0] for turn in turns)
    print(
        f"Hopper: {one:,.0f} steps/s on one rank, {two:,.0f} on two: "
        f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f}; aim: 1.6)"
    )


def waiting(overrides: list[str]) -> None:
    """Before the first update, which would be work."""
    config = ["cartpole", "env.id=benchmarks.ranks:Lopsided", "agent.n_steps=1000"]
    config += ["train.resources.ranks=2", *overrides]
    with tempfile.TemporaryDirectory() as store:
        command = rollyard("run", *config, "--store", store)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
            assert run.stderr
            next(line for line in run.stderr if line.startswith("train"))
            children = psutil.Process(run.pid).children(recursive=True)
            family = [child for child in children if child.environ().get("PMI_RANK") == "1"]
            [rank] = [child for child in family if child.parent() not in family]
            print(f"A waiting rank takes {rank.cpu_percent(10):.1f}% of a core")
            rank.kill()
            start = time.perf_counter()
            run.communicate()
            print(f"The command ends {time.perf_counter() - start:.1f} s after a rank is killed")


if __name__ == "__main__":
    given = [argument for argument in sys.argv[1:] if "=" in argument]
    for name in [word for word in sys.argv[1:] if word not in given] or ["speed", "waiting"]:
        {"speed": speed, "waiting": waiting}[name](given)
