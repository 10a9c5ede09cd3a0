"""Seeds as one group, against the same seeds one after another. Run it on an idle machine.

.ci/offline .venv/bin/python -m benchmarks.seeds [--seeds N] [--turns N] [CONFIG...] [k=v...]
"""

import argparse
import sys
import tempfile
import time
from dataclasses import dataclass
from statistics import median

import psutil

from benchmarks.running import measure, rollyard
from rollyard.core.libraries import usable_cores

LEAST_BUSY = 0.85


@dataclass(frozen=True)
class Turn:
    seconds: float
    cores: float
    """How many were busy, on average. The machine's count: no server or fork escapes it."""
    weights: list[str]

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.cores:.2f} of {usable_cores()} cores busy"


def busy_seconds() -> float:
    times = psutil.cpu_times(percpu=True)
    ours = [times[core] for core in psutil.Process().cpu_affinity()]
    return sum(core.user + core.nice + core.system for core in ours)


def timed(commands: list[list[str]]) -> Turn:
    with tempfile.TemporaryDirectory() as store:
        start, busy = time.perf_counter(), busy_seconds()
        results = [
            measure(rollyard("run", *c, "--store", store, "--json")).result for c in commands
        ]
        seconds = time.perf_counter() - start
        cores = (busy_seconds() - busy) / seconds
    runs = [run for result in results for run in result.get("runs", [result])]
    return Turn(seconds, cores, [run["weights_sha256"] for run in runs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="*", default=["cartpole"])
    parser.add_argument("--seeds", type=int, default=4, help="how many")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_intermixed_args()

    ratios, shares = [], []
    for _ in range(options.turns):
        alone = timed([[*options.config, f"seed={seed}"] for seed in range(options.seeds)])
        group = timed([[*options.config, "--seeds", f"0-{options.seeds - 1}"]])
        if group.weights != alone.weights:
            sys.exit(f"The weights differ: {group.weights} in the group, {alone.weights} alone.")
        print(f"one after another: {alone}\nas a group:        {group}; same weights", flush=True)
        ratios.append(alone.seconds / group.seconds)
        shares.append(group.cores / usable_cores())
    print(
        f"The group is {median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f}),"
        f" and keeps the cores {median(shares):.0%} busy."
    )
    sys.exit(median(ratios) <= 1 or median(shares) < LEAST_BUSY)


if __name__ == "__main__":
    main()
