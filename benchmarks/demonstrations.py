"""Goals and demonstrations: python -m benchmarks.demonstrations [goals|cloning|sparse]... [k=v...]

Run it from the repository's root. All settings are the defaults. A score is that of the best
snapshot, over 100 fresh episodes. The runs share this process, without Prefect.
"""

import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

import rollyard
from rollyard.flows import foreground
from rollyard.tasks.runs.run_summary import RunSummary
from tests.support import direct

SEEDS = tuple(map(int, os.environ.get("SEEDS", "101,102,103").split(",")))
MOUNTAIN_CAR, DEMONSTRATIONS, MOST_STEPS = "MountainCarContinuous-v0", 20, 30_000


def lean(observation: Any) -> int:
    return int(observation[2] + observation[3] > 0)


def goals(overrides: list[str]) -> bool:
    """DQN's rate of success in flipping 15 bits."""
    task = ["env.id=BitFlipping-v0", "env.metrics={is_success: last}", "agent.kind=dqn"]
    task += ["steps=20_000", *overrides]
    rates = []
    for her in ("agent.her=true", "agent.her=false"):
        rates.append(_median(her, [x.metrics["is_success"] for x in _results(*task, her)]))
    return rates[0] >= 0.95 and rates[1] <= 0.05


def cloning(overrides: list[str]) -> bool:
    """The return of a CartPole controller's clone. The run ends before its first update."""
    task = ["env.id=CartPole-v1", "prefill={policy: 'benchmarks.demonstrations:lean', steps: 5000}"]
    task += ["agent.imitate=2000", "steps=5001", *overrides]
    returns = [
        _median(kind, [x.mean_return for x in _results(f"agent.kind={kind}", *task)])
        for kind in ("ppo", "dqn")
    ]
    return min(returns) >= 300


def sparse(overrides: list[str]) -> bool:
    """SAC's steps until an evaluation returns 90. Without demonstrations it gets twice as many."""
    task = [f"env.id={MOUNTAIN_CAR}", "agent.kind=sac", "stop.target_return=90"]
    task += ["evaluate={every: 1000, episodes: 5}", *overrides]

    def median_steps(name: str, *more: str) -> float:
        results = _results(*task, *more)
        _median(f"return {name}", [x.mean_return for x in results])
        return _median(f"steps {name}", [x.steps for x in results])

    with tempfile.TemporaryDirectory() as folder:
        print(f"{DEMONSTRATIONS} demonstrations hold {_demonstrate(folder):,} steps.", flush=True)
        shown = median_steps("with", f"prefill.episodes={folder}", f"steps={MOST_STEPS}")
    return shown < MOST_STEPS and median_steps("without", f"steps={2 * shown:.0f}") >= 2 * shown


def _demonstrate(folder: str) -> int:
    """Write episodes that push the way that the car is going, and return their steps."""
    env, total = gym.make(MOUNTAIN_CAR), 0
    for seed in range(DEMONSTRATIONS):
        seen, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            action = np.float32([0.7 if seen[-1][1] > 0 else -0.7])
            observation, *outcome, _ = env.step(action)
            seen.append(observation)
            steps.append((action, *outcome))
        names, columns = ("action", "reward", "terminated", "truncated"), zip(*steps, strict=True)
        np.savez(f"{folder}/{seed}.npz", observation=seen, **dict(zip(names, columns, strict=True)))
        total += len(steps)
    return total


def _results(*sources: str) -> list[RunSummary]:
    with tempfile.TemporaryDirectory() as store:
        return [rollyard.run(*sources, f"seed={x}", "rollout.videos=0", store=store) for x in SEEDS]


def _median(name: str, values: Sequence[float]) -> float:
    median, each = statistics.median(values), ", ".join(f"{value:g}" for value in values)
    print(f"{name:16} median {median:8g}  seeds {each}", flush=True)
    return median


def main(arguments: list[str]) -> int:
    parts = {part.__name__: part for part in (goals, cloning, sparse)}
    overrides = [word for word in arguments if "=" in word]
    names = [word for word in arguments if word not in overrides]
    if unknown := set(names) - parts.keys():
        sys.exit(f"Unknown: {', '.join(sorted(unknown))}. The parts are {', '.join(parts)}.")
    passed = [parts[name](overrides) for name in names or parts]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    foreground.run_in_foreground = direct.run_in_foreground
    sys.exit(main(sys.argv[1:]))
