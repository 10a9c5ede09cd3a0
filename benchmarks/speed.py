"""PPO beside its peers on CartPole-v1: python -m benchmarks.speed [steady|whole|fixed|memory]...

Everyone takes 8 x 256 steps, then 10 epochs of minibatches of 64, with two 64x64 tanh networks.
Run it on an otherwise idle machine, after `make peers`.
"""

import os
import statistics
import sys
from pathlib import Path

from benchmarks.running import measure, rollyard, rollyard_run

HERE = Path(__file__).parent
PEERS = Path(os.environ.get("PEERS_PYTHON", HERE / ".peers/bin/python"))
SETTINGS = ("env.id=CartPole-v1", "agent.kind=ppo")  # the defaults are the settings above
UPDATE, GRADIENT_STEPS, WARM_UP = 2048, 320, 3
TURNS = 5

# Updates to time, chosen so that each takes about ten seconds.
UPDATES = {"sb3": 8, "sbx": 16, "rllib": 4, "rollyard": 80}


def steady() -> None:
    """Everyone runs in every turn, so that a machine's changing load falls on all alike."""
    speeds: dict[str, list[float]] = {name: [] for name in UPDATES}
    for _ in range(TURNS):
        for name, updates in UPDATES.items():
            speeds[name].append(
                _our_speed(updates) if name == "rollyard" else _speed(name, updates)
            )
    ours = speeds["rollyard"]
    for name, theirs in speeds.items():
        ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
        print(
            f"{name:9}{statistics.median(theirs):8,.0f} steps/s; Rollyard is "
            f"{statistics.median(ratios):.1f}x ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        )


def whole() -> None:
    """Rollyard also evaluates ten times, and ends with 100 episodes and a video."""
    before = rollyard_run(*SETTINGS, "steps=1e6")[0].seconds
    theirs = measure([PEERS, HERE / "peers/sb3_ppo.py", "0", str(1_000_000 // UPDATE)]).seconds
    after = rollyard_run(*SETTINGS, "steps=1e6")[0].seconds
    print(
        f"1M steps: Stable-Baselines3 {theirs:.0f} s, Rollyard {before:.0f} s before it and "
        f"{after:.0f} s after: {theirs / statistics.mean([before, after]):.1f}x"
    )


def fixed() -> None:
    """The shortest run with all five steps: one update, 10 + 100 episodes and a video."""
    least = (*SETTINGS, "steps=3048", "evaluate.every=3048")
    times = {
        "shortest run": [rollyard_run(*least)[0].seconds for _ in range(5)],
        "shortest run, one episode, no video": [
            rollyard_run(*least, "evaluate.episodes=1", "rollout={episodes: 1, videos: 0}")[
                0
            ].seconds
            for _ in range(5)
        ],
        "--help": [measure(rollyard("--help")).seconds for _ in range(5)],
        "config error": [
            measure(rollyard("run", "cartpole", "agent.gama=1"), status=2).seconds for _ in range(5)
        ],
    }
    for name, seconds in times.items():
        print(f"{name}: {statistics.median(seconds):.2f} s (slowest {max(seconds):.2f})")


def memory() -> None:
    for steps in (200_000, 2_000_000):
        measured, _ = rollyard_run(*SETTINGS, f"steps={steps}", memory=True)
        print(f"peak memory at {steps:,} steps: {measured.peak_megabytes:,.0f} MB")


def _speed(peer: str, updates: int) -> float:
    result = measure([PEERS, HERE / f"peers/{peer}_ppo.py", str(WARM_UP), str(updates)]).result
    _require_equal_work(peer, result["steps"], result["gradient_steps"])
    return float(result["steps"] / result["seconds"])


def _our_speed(updates: int) -> float:
    """From the clock times in a real run's curve, with all of its checks and bookkeeping on."""
    steps = 1000 + (WARM_UP + updates) * UPDATE
    brief = (f"evaluate.every={steps}", "rollout={episodes: 1, videos: 0}")
    _, rows = rollyard_run(*SETTINGS, f"steps={steps}", *brief)
    start, *timed = rows[WARM_UP - 1 :]
    taken = timed[-1]["step"] - start["step"]
    for network in ("actor", "critic"):
        _require_equal_work(
            "rollyard", taken, sum(r[f"train/{network}_gradient_steps"] for r in timed)
        )
    return taken / (timed[-1]["time"] - start["time"])


def _require_equal_work(name: str, steps: float, gradient_steps: float) -> None:
    if abs(gradient_steps / steps * UPDATE / GRADIENT_STEPS - 1) > 0.05:
        sys.exit(f"{name} took {gradient_steps} gradient steps for {steps} steps.")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (steady, whole, fixed, memory)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
        sys.stdout.flush()
