"""RLlib through the pipeline: python -m benchmarks.rllib [learning|speed]... [PRESET...]"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.running import measure, rollyard, rollyard_run, training_rows
from rollyard.infra.stores import open_store
from rollyard.tasks.config.loading import combine, validate
from rollyard.tasks.records.metrics import read_rows

FLOORS = {"rllib-cartpole": 450, "rllib-pendulum": -250}
TIMED = {"rllib-cartpole": (4000, 20_000), "rllib-pendulum": (1200, 3000)}  # from and to, in steps
TURNS = 3
SEEDS = (0, 1, 2)
SHARING = ("env", "OMP_WAIT_POLICY=PASSIVE")  # two runs share the cores


def reaches_its_floor(preset: str) -> bool:
    with ThreadPoolExecutor(2) as pool:
        return min(pool.map(worst_return, [preset] * len(SEEDS), SEEDS)) >= FLOORS[preset]


def worst_return(preset: str, seed: int) -> float:
    """Once its steps are done, the run is extended, killed half a round on, and resumed."""
    config = validate(combine([preset]))
    with tempfile.TemporaryDirectory() as store:
        words = ("run", preset, f"seed={seed}", "rollout.videos=0", "--store", store, "--json")
        command = [*SHARING, *rollyard(*words)]
        first = measure(command).result
        longer = [*command, f"steps={config.steps + 2 * config.round_steps}"]
        with subprocess.Popen(
            [*longer, "train.checkpoint_seconds=2"], stderr=subprocess.DEVNULL
        ) as run:
            while training_rows(store)[-1]["step"] < first["steps"] + config.round_steps / 2:
                assert run.poll() is None, "The extended run ended by itself."
                time.sleep(0.5)
            run.kill()
        killed = training_rows(store)[-1]["step"]
        rows = read_rows(open_store(measure(longer).result["uri"]))
    after = [
        row["evaluation/return"]
        for row in rows
        if "evaluation/return" in row and row["step"] > killed
    ]
    assert len(after) == 2, f"{len(after)} evaluations followed the kill at step {killed:,}."
    print(
        f"{preset}, seed {seed}: {first['mean_return']:.1f}; evaluations after a "
        f"kill at step {killed:,}: {', '.join(f'{mean:.1f}' for mean in after)}",
        flush=True,
    )
    return float(min(first["mean_return"], *after))


def speed(preset: str) -> None:
    (start, end), plain = TIMED[preset], json.dumps(validate(combine([preset])).plain())
    peer = [
        sys.executable,
        Path(__file__).parent / "peers/rllib_loop.py",
        plain,
        str(start),
        str(end),
    ]
    brief = ["evaluate={every: 1e9, episodes: 1}", "rollout={episodes: 1, videos: 0}"]
    ratios = []
    for _ in range(TURNS):
        _, rows = rollyard_run(preset, *brief, "prefill.steps=1", f"steps={end}")
        first, last = next(row for row in rows if row["step"] >= start), rows[-1]
        ours = (last["step"] - first["step"]) / (last["time"] - first["time"])
        ratios.append(ours / measure(peer).result["steps_per_second"])
    print(
        f"{preset}: {statistics.median(ratios):.0%} of a bare loop's speed "
        f"({min(ratios):.0%} to {max(ratios):.0%}; aim: 95%); last turn: {ours:,.0f} steps/s",
        flush=True,
    )


if __name__ == "__main__":
    parts = {"learning", "speed"}
    chosen = parts.intersection(sys.argv[1:]) or parts
    presets = [word for word in sys.argv[1:] if word not in parts] or list(FLOORS)
    missed = [name for name in presets if "learning" in chosen and not reaches_its_floor(name)]
    if "speed" in chosen:
        for name in presets:
            speed(name)
    if missed:
        sys.exit(f"Below the floor: {', '.join(missed)}")
