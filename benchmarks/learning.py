"""Each preset's final score over three seeds: python -m benchmarks.learning [PRESET...] [k=v...]"""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.running import rollyard_run

FLOORS = {"cartpole": 495, "pendulum": -250, "acrobot": -90, "hopper": 1900, "halfcheetah": 1300}
SEEDS = (0, 1, 2)


def score(preset: str, seed: int, overrides: list[str]) -> float:
    measured, _ = rollyard_run(preset, f"seed={seed}", "rollout.videos=0", *overrides)
    return float(measured.result["mean_return"])


def main(arguments: list[str]) -> int:
    overrides = [argument for argument in arguments if "=" in argument]
    presets = [argument for argument in arguments if "=" not in argument] or list(FLOORS)
    missed = 0
    with ThreadPoolExecutor(2) as pool:
        runs = {p: [pool.submit(score, p, seed, overrides) for seed in SEEDS] for p in presets}
        for preset, futures in runs.items():
            scores = [future.result() for future in futures]
            median, floor = statistics.median(scores), FLOORS[preset]
            missed += median < floor
            each = ", ".join(f"{value:.1f}" for value in scores)
            print(f"{preset:12} median {median:8.1f}  floor {floor:5}  seeds {each}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
