"""PPO with several agents: python -m benchmarks.multi_agent [spread] [tictactoe] [speed]"""

import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from mpe2.simple_spread_v4 import parallel_env

from benchmarks.learning import SEEDS
from benchmarks.running import measure, rollyard
from benchmarks.speed import HERE, Work, compare, our_speed, require_equal_work
from rollyard.tasks.config.loading import combine, validate

_GAMES = 10_000


def spread() -> None:
    returns = [score["mean_return"] for score in _trained("simple-spread", 300)]
    print("simple_spread:", ", ".join(f"{value:.2f}" for value in returns))
    if statistics.median(returns) < -15:
        sys.exit("The median is below -15.")


def tictactoe() -> None:
    worst = []
    for score in _trained("tictactoe", _GAMES):
        seats = [score["metrics"][f"return.player_{number}"] for number in (1, 2)]
        games = [np.array([value for value in seat if value is not None]) for seat in seats]
        worst.append(max(np.mean(returns < 0) for returns in games))
        shares = (f"wins {np.mean(x > 0):.1%}, loses {np.mean(x < 0):.2%}" for x in games)
        print("tic-tac-toe, moving first: {}; second: {}".format(*shares))
    if statistics.median(worst) >= 0.01:
        sys.exit("The median seed loses 1% or more from a seat.")


def speed() -> None:
    """The preset's own settings, in one process and with a subprocess for each core."""
    config = validate(combine(["simple-spread"]))
    agent, count = config.agent.model_dump(mode="json"), config.env.count
    steps = count * agent["n_steps"]
    gradient_steps = agent["n_epochs"] * (3 * steps // agent["batch_size"])
    work = Work(("simple-spread",), steps, gradient_steps, warm_up=2)

    def rllib() -> float:
        script = [sys.executable, HERE / "peers/rllib_spread.py", "1", "4", json.dumps(agent)]
        result = measure([*script, str(count)]).result
        require_equal_work(work, "rllib", result["steps"], result["gradient_steps"])
        return float(result["steps"] / result["seconds"])

    # The first 1,000 steps of an environment are watched for unseeded draws, and are slower.
    ours = work._replace(warm_up=1000 // agent["n_steps"] + 1)
    serial = ours._replace(settings=(*work.settings, "env.parallel=none"))
    peers = {"rllib": rllib, "bare": _bare_speed, "serial": partial(our_speed, serial, 12)}
    compare(partial(our_speed, ours, 24), peers)


def _bare_speed() -> float:
    """Of one environment, with actions that are drawn beforehand, and no call of `state()`."""
    env, episodes = parallel_env(), 400
    actions = iter(np.random.default_rng(0).integers(5, size=(episodes * 25, 3)).tolist())
    start = time.perf_counter()
    for seed in range(episodes):
        env.reset(seed=seed)
        while env.agents:
            env.step(dict(zip(env.agents, next(actions), strict=True)))
    return episodes * 25 / (time.perf_counter() - start)


def _trained(preset: str, episodes: int) -> list[Any]:
    """For each seed, the best snapshot's score over fresh episodes."""

    def run(seed: int) -> Any:
        with tempfile.TemporaryDirectory() as store:
            keys = f"seed={seed}", "env.parallel=none", "rollout={episodes: 1, videos: 0}"
            measure(rollyard("run", preset, *keys, "--name", "it", "--store", store))
            ask = "evaluate", "it", "--episodes", str(episodes), "--store", store, "--json"
            return measure(rollyard(*ask)).result

    with ThreadPoolExecutor(len(SEEDS)) as pool:
        return list(pool.map(run, SEEDS))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (spread, tictactoe, speed)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
        sys.stdout.flush()
