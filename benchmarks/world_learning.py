"""The small world models on many seeds: python -m benchmarks.world_learning [TASK...] [k=v...]"""

import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.running import rollyard_run

TASKS = {
    "pendulum": (["dreamer-pendulum", "steps=3000"], -250, range(10, 15)),
    "cartpole": (["dreamer-cartpole"], 450, range(5)),
    "inverse": (["dreamer-pendulum", "agent.kind=inverse", "steps=4000"], -250, range(10, 20)),
    "swingup": (["dreamer-control"], 513, range(3)),
    "balance": (["dreamer-control", "env.id=dmc_cartpole_balance"], 821, range(3)),
}
MOST_SECONDS = 180


def outcome(sources: list[str], seed: int) -> tuple[float, float]:
    """The best snapshot's return on fresh episodes, and the seconds of training."""
    measured, rows = rollyard_run(*sources, f"seed={seed}", "rollout.videos=0")
    return measured.result["mean_return"], rows[-1]["run/seconds"]


def main(arguments: list[str]) -> int:
    overrides, missed = [argument for argument in arguments if "=" in argument], False
    with ThreadPoolExecutor(2) as pool:
        runs = {
            task: [
                pool.submit(outcome, TASKS[task][0] + overrides, seed) for seed in TASKS[task][2]
            ]
            for task in [argument for argument in arguments if "=" not in argument] or TASKS
        }
        for task, futures in runs.items():
            results, floor = [future.result() for future in futures], TASKS[task][1]
            passed = sum(score >= floor and seconds < MOST_SECONDS for score, seconds in results)
            missed |= passed < 0.8 * len(results)
            each = ", ".join(f"{score:.1f} in {seconds:.0f} s" for score, seconds in results)
            print(f"{task}: {passed} of {len(results)} reach {floor} in time: {each}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
