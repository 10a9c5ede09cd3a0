"""Each preset's final score over three seeds: python -m benchmarks.learning [PRESET...] [k=v...]"""

import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.running import rollyard_run
from benchmarks.speed import WIDE

FLOORS = {"cartpole": 495, "pendulum": -250, "acrobot": -90, "hopper": 1900, "halfcheetah": 1300}
FLOORS |= {"wide": 495, "minigrid": 0.9, "no-velocity": 500, "repeat-previous": 0.95}
WITHOUT_PRESET = {
    "wide": [*WIDE.settings, "steps=2e6"],
    "minigrid": [
        *("env.id=minigrid:MiniGrid-Empty-8x8-v0", "agent.kind=ppo", "steps=50_000"),
        "env.wrappers=['minigrid.wrappers:FullyObsWrapper', 'minigrid.wrappers:ImgObsWrapper']",
    ],
    "no-velocity": [
        *("cartpole", "env.id=benchmarks.hidden_state_env:make"),
        "agent={memory: gru, normalize_observations: true, normalize_rewards: true}",
    ],
    "repeat-previous": [  # needs popgym
        *("env.id=popgym:popgym-RepeatPreviousEasy-v0", "agent={kind: ppo, memory: gru}"),
        *("steps=1e6", "stop.target_return=0.99", "evaluate.every=50_000"),
    ],
}
SEEDS = tuple(map(int, os.environ.get("SEEDS", "0,1,2").split(",")))


def score(preset: str, seed: int, overrides: list[str]) -> float:
    sources = WITHOUT_PRESET.get(preset, [preset])
    measured, _ = rollyard_run(*sources, f"seed={seed}", "rollout.videos=0", *overrides)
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
            each = ", ".join(f"{value:.4g}" for value in scores)
            print(f"{preset:12} median {median:8.4g}  floor {floor:5}  seeds {each}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
