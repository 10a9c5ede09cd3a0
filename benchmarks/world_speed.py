"""Dreamer's updates beside SheepRL's, at equal sizes: python -m benchmarks.world_speed [TURNS]

With `cpu` after the turns, both take one thread and CPU time counts, as suits a busy machine.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.running import measure

PEER = os.environ.get("SHEEPRL_PYTHON", str(Path(__file__).parent / ".sheeprl/bin/python"))
SECONDS = 6
# As SheepRL has it: no continue head, and imagination from every state of the batch.
SIZES = {
    "vector": {"deter": 32, "stoch": 8, "units": 32, "depth": 1, "batch": 16, "length": 16},
    "pixels": {"deter": 128, "stoch": 16, "units": 128, "depth": 16, "batch": 8, "length": 16},
}


class Blank(gym.Env[Any, Any]):
    """The spaces of SheepRL's dummy environment. Only updates are timed."""

    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, size: str) -> None:
        image = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
        self.observation_space = image if size == "pixels" else gym.spaces.Box(-20, 20, (10,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self.observation_space.sample(), float(action[0]), False, False, {}


def ours(size: str, clock: str) -> None:
    from benchmarks.bare import bare

    s = SIZES[size]
    agent = {"kind": "dreamer", "deter_size": s["deter"], "stoch_size": s["stoch"], "pcont": False}
    agent |= {"num_units": s["units"], "cnn_depth": s["depth"], "vector_layers": 2, "horizon": 10}
    agent |= {"batch_size": s["batch"], "batch_length": s["length"], "imagine_starts": 10_000}
    agent |= {"pretrain": 10**6, "replay_capacity": 1000}
    env = {"id": "benchmarks.world_speed:Blank", "kwargs": {"size": size}, "count": 1}
    with bare({"env": env, "agent": agent, "steps": 1000, "prefill.steps": 300}) as run:
        _, first = run.milliseconds_per_update(0)
        now, updates = getattr(time, clock), run.trainer.burst_updates
        start = now()
        run.trainer.advance(lambda: now() > start + SECONDS)
        milliseconds = 1000 * (now() - start) / (run.trainer.burst_updates - updates)
        weights = sum(array.size for array in run.trainer.weights().values())
    print(json.dumps({"milliseconds": milliseconds, "first": first, "weights": weights}))


def theirs(size: str, threads: int, clock: str, logs: str) -> list[str]:
    s, keys = SIZES[size], ("[rgb]", "[]") if size == "pixels" else ("[]", "[state]")
    model = {"stochastic_size": s["stoch"], "encoder.cnn_channels_multiplier": s["depth"]}
    model |= {f"{part}_model.hidden_size": s["deter"] for part in ("transition", "representation")}
    model |= {"recurrent_model.recurrent_state_size": s["deter"]}
    algo = {"dense_units": s["units"], "mlp_layers": 2, "critic.mlp_layers": 2, "horizon": 10}
    algo |= {"per_rank_batch_size": s["batch"], "per_rank_sequence_length": s["length"]}
    algo |= {"learning_starts": 300, "per_rank_pretrain_steps": 1000 if size == "vector" else 60}
    return [
        *(
            "env",
            f"OMP_NUM_THREADS={threads}",
            PEER,
            str(Path(__file__).parent / "peers/sheeprl_dreamer.py"),
            clock,
            str(SECONDS),
        ),
        *("exp=dreamer_v1", "env=dummy", "env.id=continuous_dummy", "env.num_envs=1"),
        *("env.capture_video=false", "env.sync_env=true", "buffer.size=1000", "metric.log_level=0"),
        *(
            "fabric.accelerator=cpu",
            f"num_threads={threads}",
            f"hydra.run.dir={logs}",
            f"root_dir={logs}",
        ),
        *(f"algo.cnn_keys.{part}={keys[0]}" for part in ("encoder", "decoder")),
        *(f"algo.mlp_keys.{part}={keys[1]}" for part in ("encoder", "decoder")),
        *(f"algo.{key}={value}" for key, value in algo.items()),
        *(f"algo.world_model.{key}={value}" for key, value in model.items()),
    ]


def compare(size: str, turns: int, by_cpu: bool) -> None:
    clock = "process_time" if by_cpu else "perf_counter"
    alone = ["env", "TF_NUM_INTRAOP_THREADS=1", "TF_NUM_INTEROP_THREADS=1"] if by_cpu else []
    with tempfile.TemporaryDirectory() as logs:
        commands = {
            "rollyard": [*alone, sys.executable, "-m", "benchmarks.world_speed", size, clock],
            "sheeprl, 1 thread": theirs(size, 1, clock, logs),
        } | ({} if by_cpu else {"sheeprl, 2 threads": theirs(size, 2, clock, logs)})
        results = [
            {k: measure(command).result for k, command in commands.items()} for _ in range(turns)
        ]
    for name in commands:
        peer = [
            min(turn[k]["milliseconds"] for k in commands if "sheeprl" in k) for turn in results
        ]
        times = [turn[name]["milliseconds"] for turn in results]
        ratios = ", ".join(f"{best / own:.2f}" for best, own in zip(peer, times, strict=True))
        last = results[-1][name]
        print(
            f"{size}, {name}: {1000 / median(times):.1f} updates/s; against the peer: {ratios}; "
            f"{last['weights']:,} weights; first update {last.get('first', 0):.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    if set(sys.argv) & SIZES.keys():
        ours(*sys.argv[1:])
    else:
        for size in SIZES:
            compare(size, int(sys.argv[1]) if sys.argv[1:] else 3, "cpu" in sys.argv)
