"""SAC and DQN: python -m benchmarks.off_policy [speed|scores|race]... [TASK...] [k=v...]

Run it from the repository's root on an otherwise idle machine, after `make peers`. Tasks are for
`scores`, and overrides for `scores` and `race`. LunarLander needs box2d. FetchReach runs only if it
is named, with `env.python=` an interpreter that has gymnasium-robotics.
"""

import os
import statistics
import sys
from functools import partial
from typing import NamedTuple

from benchmarks.running import measure, rollyard_run
from benchmarks.speed import HERE, PEERS, compare
from rollyard.core.libraries import usable_cores

SEEDS = tuple(map(int, os.environ.get("SEEDS", "3,4,5").split(",")))
"""The defaults were chosen on seeds 0 to 2."""
BURST = 32


class Size(NamedTuple):
    width: int
    batch: int
    steps: int
    """Stable-Baselines3 takes about ten seconds for these, and the others are given more."""


SIZES = (Size(64, 100, 2048), Size(256, 256, 1024))
TASKS = {
    "pendulum": (["sac-pendulum"], -200),
    "hopper": (["env.id=Hopper-v4", "agent.kind=sac", "steps=100_000"], 1500),
    "halfcheetah": (["env.id=HalfCheetah-v4", "agent.kind=sac", "steps=100_000"], 6156),
    "cartpole": (["dqn-cartpole"], 475),
    "lunarlander": (["dqn-lunarlander"], 195),
}
"""Each task's config, and the floor for its median score."""
FETCH = [
    "env={id: 'gymnasium_robotics:FetchReach-v4', metrics: {is_success: last}}",
    *("agent={kind: sac, her: true}", "steps=20_000", "evaluate.metric=is_success"),
]


def speed() -> None:
    """Plain SAC on Pendulum, with one update for each step, in bursts of equal length."""
    for size in SIZES:
        print(f"width {size.width}, batch {size.batch}")
        peers = {f"sb3, {n} threads": partial(_peer_speed, "sb3", size, n, 1) for n in (1, 2)}
        peers["sbx"] = partial(_peer_speed, "sbx", size, 2, 2)
        compare(partial(_our_speed, size), peers, "updates")


def scores(tasks: list[str], overrides: list[str]) -> bool:
    """The best snapshot's mean return over 100 fresh episodes. False if a floor is missed."""
    passed = True
    for task in tasks or TASKS:
        sources, floor = (FETCH, 0.95) if task == "fetch" else TASKS[task]
        runs = [
            rollyard_run(*sources, f"seed={seed}", "rollout.videos=0", *overrides)[0]
            for seed in SEEDS
        ]
        returns = [
            run.result["metrics"]["is_success" if task == "fetch" else "return"] for run in runs
        ]
        median, seconds = statistics.median(returns), statistics.median(x.seconds for x in runs)
        each = ", ".join(f"{value:.4g}" for value in returns)
        print(f"{task:12} median {median:8.4g}  floor {floor:5}  {seconds:5.0f} s  seeds {each}")
        passed &= median >= floor
    return passed


def race(overrides: list[str]) -> None:
    """Whole commands with their defaults, until an evaluation on HalfCheetah reaches a return.

    The peer is stopped once it has taken PATIENCE times as long, and the ratio is a lower bound.
    """
    target, most = int(os.environ.get("TARGET", 5000)), 300_000
    ours, _ = rollyard_run(
        *("env.id=HalfCheetah-v4", "agent.kind=sac", f"steps={most}", f"seed={SEEDS[0]}"),
        *(f"stop.target_return={target}", "evaluate={every: 5000, episodes: 5}"),
        *("rollout={episodes: 5, videos: 0}", *overrides),
    )
    limit = round(float(os.environ.get("PATIENCE", 10)) * ours.seconds)
    sizes = ("HalfCheetah-v4", 256, 256, 1, usable_cores())
    theirs = measure(_peer("sb3", *sizes, most, target, limit))
    for name, run, key in [("sb3", theirs, "return"), ("rollyard", ours, "mean_return")]:
        print(f"{name:10}{run.result[key]:7,.0f} at {run.result['steps']:,}: {run.seconds:.0f} s")
    if ours.result["steps"] < most:
        bound = "over " if theirs.result["return"] < target else ""
        print(f"Rollyard ends {bound}{theirs.seconds / ours.seconds:.1f}x as soon.")


def _peer(*arguments: object) -> list[str]:
    return list(map(str, [PEERS, HERE / "peers/sac.py", *arguments]))


def _peer_speed(peer: str, size: Size, threads: int, times: int) -> float:
    command = _peer(peer, "Pendulum-v1", size.width, size.batch, BURST, threads, times * size.steps)
    return _rate(peer, **measure(command).result)


def _our_speed(size: Size) -> float:
    """From the clock times in a real run's curve, with all of its checks and bookkeeping on."""
    steps = 1500 + 4 * size.steps
    _, rows = rollyard_run(
        *("sac-plain", "env.id=Pendulum-v1", f"steps={steps}", f"evaluate.every={steps}"),
        *(f"agent.net_arch={[size.width] * 2}", f"agent.batch_size={size.batch}"),
        *(f"agent.train_freq={BURST}", "rollout={episodes: 1, videos: 0}"),
    )
    spans = (rows[-1][key] - rows[1][key] for key in ("step", "time", "train/updates"))
    return _rate("rollyard", *spans)


def _rate(name: str, steps: float, seconds: float, updates: float) -> float:
    if abs(updates / steps - 1) > 0.05:
        sys.exit(f"{name} made {updates} updates for {steps} steps.")
    return updates / seconds


def main(arguments: list[str]) -> int:
    overrides = [word for word in arguments if "=" in word]
    tasks = [word for word in arguments if word in (*TASKS, "fetch")]
    parts = [word for word in arguments if word not in (*overrides, *tasks)]
    if unknown := set(parts) - {"speed", "scores", "race"}:
        sys.exit(f"Unknown: {', '.join(sorted(unknown))}. The tasks are {', '.join(TASKS)}.")
    parts = parts or (["scores"] if tasks else ["speed", "scores", "race"])
    if "speed" in parts:
        speed()
    passed = "scores" not in parts or scores(tasks, overrides)
    if "race" in parts:
        race(overrides)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main(sys.argv[1:]))
