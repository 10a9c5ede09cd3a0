"""What tracking costs training: python -m benchmarks.tracking [SECONDS] [CONFIG... k=v...]

The same run takes turns without `track.mlflow`, with a real `mlflow server` on loopback, and with
that server killed in mid-run. By default it is `cartpole`, which makes the most points a second.
The server shares this machine's cores, so its own work counts against tracking.
"""

import contextlib
import itertools
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import rollyard
from benchmarks.running import training_rows
from tests.support import servers
from tests.support.tracking import Experiment, stored_points

TRAINING_SECONDS, WARM_UP_SECONDS, PROBE_STEPS = 9, 3, 20_000
BRIEF = ["evaluate={episodes: 1}", "rollout={episodes: 1, videos: 0}"]
CASES = ["untracked", "server up", "server stopped"]


class Timing(NamedTuple):
    steps_per_second: float
    """By the clock times in the curve, once the sender has made its imports."""
    seconds: float
    """Of the whole call, with the last requests and the ONNX export."""


def timed(config: list[str], store: Path, warm_up: float) -> Timing:
    began = time.perf_counter()
    rollyard.run(*config, name=store.name, store=store)
    seconds, rows = time.perf_counter() - began, training_rows(str(store))
    first, last = rows[int(warm_up * len(rows))], rows[-1]
    return Timing((last["step"] - first["step"]) / (last["time"] - first["time"]), seconds)


def measured(case: str, config: list[str], server: servers.Mlflow, store: Path) -> Timing:
    mlflow = Experiment(server, "benchmark")
    stop = threading.Timer((WARM_UP_SECONDS + TRAINING_SECONDS) / 2, server.stop)
    if case == "server stopped":
        stop.start()
    keys = [] if case == "untracked" else mlflow.keys
    timing = timed([*config, *keys], store, WARM_UP_SECONDS / TRAINING_SECONDS)
    if case == "server stopped":
        stop.join()
        server.start()
    return timing


def main(budget: float, given: list[str]) -> None:
    config, began = [*given, *BRIEF], time.monotonic()
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        server = servers.mlflow(folder).start()
        stack.callback(server.stop)
        # The first run compiles the update, which the others in this process reuse.
        probe = timed([*config, f"steps={PROBE_STEPS}"], folder / "probe", 0.5)
        config.append(f"steps={round(TRAINING_SECONDS * probe.steps_per_second, -3):.0f}")
        turns: list[dict[str, Timing]] = []
        for turn in itertools.count():
            turn_began, order = time.monotonic(), CASES[turn % 3 :] + CASES[: turn % 3]
            stores = {case: folder / f"{case.split()[-1]}-{turn}" for case in order}
            turns.append({case: measured(case, config, server, stores[case]) for case in order})
            if 2 * time.monotonic() - turn_began - began > budget - 15:
                break
        mlflow, up, stopped = Experiment(server, "benchmark"), *(stores[c] for c in CASES[1:])
        [late] = rollyard.track(stopped.name, store=stopped)
        is_exact = all(mlflow.points(s.name) == stored_points(s / s.name) for s in (up, stopped))
        points = len(stored_points(up / up.name))

    speed = statistics.median(one["untracked"].steps_per_second for one in turns)
    print(f"{' '.join(config)}: {speed:,.0f} steps/s untracked, in {len(turns)} turns")
    for case in CASES[1:]:
        pairs = [(one[case], one["untracked"]) for one in turns]
        slower = sorted(1 - ours.steps_per_second / bare.steps_per_second for ours, bare in pairs)
        longer = statistics.median(ours.seconds - bare.seconds for ours, bare in pairs)
        print(
            f"{case}: training is {statistics.median(slower):.1%} slower ({slower[0]:.1%} to "
            f"{slower[-1]:.1%}; aim: 2%), and the call takes {longer:.1f} s longer"
        )
    print(f"Of {points:,} points, `track` sent {late.points:,} late. MLflow is exact: {is_exact}")


if __name__ == "__main__":
    words = sys.argv[1:]
    seconds = float(words.pop(0)) if words and words[0].isdecimal() else 170
    main(seconds, words if any("=" not in word for word in words) else ["cartpole", *words])
