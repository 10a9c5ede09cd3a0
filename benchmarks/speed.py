"""PPO beside its peers: python -m benchmarks.speed [PART]...

The parts are steady, pictures, wide, recurrent, encoder, whole, fixed and memory. Run it from the
repository's root on an otherwise idle machine, after `make peers`.
"""

import os
import statistics
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from benchmarks.running import measure, rollyard, rollyard_run

HERE = Path(__file__).parent
PEERS = Path(os.environ.get("PEERS_PYTHON", HERE / ".peers/bin/python"))
SETTINGS = ("env.id=CartPole-v1", "agent.kind=ppo")
TURNS = int(os.environ.get("TURNS", 5))


class Work(NamedTuple):
    """Rollyard's settings, and what every library must do in one update."""

    settings: tuple[str, ...]
    steps: int
    gradient_steps: int
    warm_up: int = 3


SMALL = Work(SETTINGS, 8 * 256, 320)
WIDE = Work(
    (
        *SETTINGS,
        "env={batched: true, count: 256}",
        "agent={n_steps: 32, batch_size: 2048, n_epochs: 2}",
    ),
    steps=256 * 32,
    gradient_steps=8,
)
PICTURES = Work(
    (
        "env.id=benchmarks.pictures_env:Pictures",
        "agent={kind: ppo, n_steps: 128, batch_size: 256, n_epochs: 4, net_arch: []}",
    ),
    steps=8 * 128,
    gradient_steps=16,
    warm_up=1,
)
RECURRENT = Work((*SETTINGS, "agent.memory=gru"), SMALL.steps, SMALL.gradient_steps, warm_up=1)


def steady() -> None:
    """CartPole with PPO's defaults. The numbers of updates give each about ten seconds."""
    peers = {"sb3": 8, "sbx": 16, "rllib": 4}
    timers = {name: partial(_peer_speed, SMALL, name, count) for name, count in peers.items()}
    compare(partial(our_speed, SMALL, 80), timers)


def pictures() -> None:
    timers = {
        f"sb3, {n} threads": partial(_peer_speed, PICTURES, "sb3", 3, "pictures", n) for n in "12"
    }
    compare(partial(our_speed, PICTURES, 6), timers)


def wide() -> None:
    timers = {
        f"sb3, {envs}, {n} threads": partial(_peer_speed, WIDE, "sb3", updates, envs, n)
        for envs, updates in (("wide", 30), ("batched", 100))
        for n in "12"
    }
    compare(partial(our_speed, WIDE, 300), timers)


def recurrent() -> None:
    """The settings of `steady`, with memories of 64 for actor and critic. The peer's are LSTMs."""
    timer = partial(_peer_speed, RECURRENT, "sb3", 2, "recurrent", "1")
    compare(partial(our_speed, RECURRENT, 20), {"sb3-contrib": timer})


def encoder() -> None:
    """Built-in networks beside the same ones as `agent.encoder`, which is "rollyard" below."""
    for name, work, updates in (("nature_cnn", PICTURES, 4), ("two_layers", SMALL, 30)):
        own = (f"agent.encoder=benchmarks.encoders:{name}", "agent.net_arch=[]")
        apart = [] if work is PICTURES else ["agent.share_features_extractor=false"]
        theirs = work._replace(settings=(*work.settings, *own, *apart))
        print(name)
        compare(
            partial(our_speed, theirs, updates), {"built-in": partial(our_speed, work, updates)}
        )


def whole() -> None:
    """Rollyard also evaluates ten times, and ends with 100 episodes and a video."""
    before = rollyard_run(*SETTINGS, "steps=1e6")[0].seconds
    theirs = measure([PEERS, HERE / "peers/sb3_ppo.py", "0", str(1_000_000 // SMALL.steps)]).seconds
    after = rollyard_run(*SETTINGS, "steps=1e6")[0].seconds
    print(
        f"1M steps: Stable-Baselines3 {theirs:.0f} s, Rollyard {before:.0f} s before it and "
        f"{after:.0f} s after: {theirs / statistics.mean([before, after]):.1f}x"
    )


def fixed() -> None:
    """The shortest run with all five steps: one update, 10 + 100 episodes and a video.

    BASELINE may name a checkout of another version, which then runs in every turn too.
    """
    least = (*SETTINGS, "steps=3048", "evaluate.every=3048")
    bare = ("evaluate.episodes=1", "rollout={episodes: 1, videos: 0}")

    def seconds(*settings: str, **variables: str) -> float:
        with mock.patch.dict(os.environ, variables):
            return rollyard_run(*least, *settings)[0].seconds

    timers: dict[str, Callable[[], float]] = {
        "shortest run": seconds,
        "without cached code": partial(seconds, TF_XLA_FLAGS=""),
        "one episode, no video": partial(seconds, *bare),
        "--help": lambda: measure(rollyard("--help")).seconds,
        "config error": lambda: measure(rollyard("run", "cartpole", "a=1"), status=2).seconds,
    }
    if baseline := os.environ.get("BASELINE"):
        timers["baseline"] = partial(seconds, PYTHONPATH=baseline)
    seconds()  # fills the cache
    turns = [{name: timer() for name, timer in timers.items()} for _ in range(TURNS)]
    for name in timers:
        times = [turn[name] for turn in turns]
        line = f"{name}: {statistics.median(times):.2f} s (slowest {max(times):.2f})"
        if baseline:
            line += f"; {_spread([turn[name] / turn['baseline'] for turn in turns])} the baseline"
        print(line)


def memory() -> None:
    for steps in (200_000, 2_000_000):
        measured, _ = rollyard_run(*SETTINGS, f"steps={steps}", memory=True)
        print(f"peak memory at {steps:,} steps: {measured.peak_megabytes:,.0f} MB")


def compare(
    ours: Callable[[], float], peers: Mapping[str, Callable[[], float]], unit: str = "steps"
) -> None:
    """Everyone runs in every turn, so that a machine's changing load falls on all alike."""
    timers = {**peers, "rollyard": ours}
    turns = [{name: timer() for name, timer in timers.items()} for _ in range(TURNS)]
    for name in timers:
        ratios = [turn["rollyard"] / turn[name] for turn in turns]
        print(
            f"{name:24}{statistics.median(turn[name] for turn in turns):8,.0f} {unit}/s; Rollyard "
            f"is {_spread(ratios)}"
        )


def _spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def _peer_speed(work: Work, peer: str, updates: int, *arguments: str) -> float:
    script = HERE / f"peers/{peer}_ppo.py"
    result = measure([PEERS, script, str(work.warm_up), str(updates), *arguments]).result
    require_equal_work(work, peer, result["steps"], result["gradient_steps"])
    return float(result["steps"] / result["seconds"])


def our_speed(work: Work, updates: int) -> float:
    """From the clock times in a real run's curve, with all of its checks and bookkeeping on."""
    steps = 1000 + (work.warm_up + updates) * work.steps
    brief = (f"evaluate.every={steps}", "rollout={episodes: 1, videos: 0}")
    _, rows = rollyard_run(*work.settings, f"steps={steps}", *brief)
    start, *timed = rows[work.warm_up - 1 :]
    taken = timed[-1]["step"] - start["step"]
    counts = [key for key in start if key.endswith("_gradient_steps")]
    assert counts, "The curve counts no gradient steps."
    for key in counts:
        require_equal_work(work, "rollyard", taken, sum(row[key] for row in timed))
    return taken / (timed[-1]["time"] - start["time"])


def require_equal_work(work: Work, name: str, steps: float, gradient_steps: float) -> None:
    if abs(gradient_steps / steps * work.steps / work.gradient_steps - 1) > 0.05:
        sys.exit(f"{name} took {gradient_steps} gradient steps for {steps} steps.")


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (steady, pictures, wide, recurrent, encoder, whole, fixed, memory)
    }
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
        sys.stdout.flush()
