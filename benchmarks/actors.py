"""What actors gain, and what a trainer can take in: python -m benchmarks.actors [PART]...

The parts are scaling, intake and learning.
"""

import contextlib
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
from gymnasium.envs.classic_control import CartPoleEnv

from benchmarks.running import rollyard, rollyard_run, training_rows
from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.agents.replay.buffer import Replay, row_layout
from rollyard.envs.spaces import Spaces
from rollyard.infra.redis.local import LocalRedis
from rollyard.infra.redis.streams import Streams
from rollyard.infra.stores import open_store
from rollyard.tasks.config.loading import combine, validate
from rollyard.tasks.distributed.actors import messages, redis_connection
from rollyard.tasks.distributed.actors.experience import ActorExperience, PolicyVersions
from rollyard.tasks.distributed.actors.messages import Assignment, BatchHeader, Hello
from rollyard.tasks.records.actor_batch_counts import BatchCounts
from rollyard.tasks.runs.lease import new_id

BRIEF = ["evaluate={every: 1e9, episodes: 1}", "rollout={episodes: 1, videos: 0}"]
ACTORS, TURNS, WARM_UP, UPDATES, SECONDS = 8, 3, 2, 8, 5
VECTORS = gym.spaces.Box(-np.inf, np.inf, (17,), np.float32)
IMAGES = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)


class Waiting(CartPoleEnv):
    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return super().step(action)


def speeds(actors: int) -> tuple[float, float, float]:
    """Steps a second while collecting, and with learning; and an actor's megabytes."""
    config = ["env.id=benchmarks.actors:Waiting", "env.time_limit=500", "agent.kind=ppo", *BRIEF]
    config += [f"env.count={actors}", f"train.actors.count={actors}", "prefill.steps=0"]
    config += [f"steps={256 * actors * (WARM_UP + UPDATES)}"]
    with tempfile.TemporaryDirectory() as store:
        command, memory = rollyard("run", *config, "--store", store), 0
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
            while run.poll() is None:
                time.sleep(1)
                with contextlib.suppress(psutil.NoSuchProcess):
                    for child in psutil.Process(run.pid).children():
                        if "rollyard.tasks.distributed.actors.local_actors" in child.cmdline():
                            memory = max(memory, child.memory_info().rss)
        first, *rows = training_rows(store)[WARM_UP - 1 :]
    steps, seconds = rows[-1]["step"] - first["step"], rows[-1]["time"] - first["time"]
    learning = sum(row["time/learn"] for row in rows)
    return steps / (seconds - learning), steps / seconds, memory / 1e6


def scaling() -> None:
    turns = np.array([[speeds(actors) for actors in (1, ACTORS)] for _ in range(TURNS)])
    for column, name in enumerate(["Collecting", "With learning"]):
        (one, many), ratios = np.median(turns[..., column], 0), turns[:, 1] / turns[:, 0]
        low, middle, high = np.percentile(ratios[:, column], [0, 50, 100])
        print(f"{name}: {one:,.0f} and {many:,.0f} steps/s, {middle:.2f}x ({low:.2f}-{high:.2f})")
    print(f"An actor holds {turns[..., 2].max():.0f} MB")


def ready_made(space: gym.spaces.Box, length: int, num_envs: int) -> bytes:
    rng, shape = np.random.default_rng(0), (length, num_envs)
    seen = {"observation": (255 * rng.random((*shape, *space.shape))).astype(space.dtype)}
    segment: Any = {"observation": seen, "next_observation": seen, "reward": rng.random(shape)}
    segment |= {"action": rng.random((*shape, 6), np.float32), "terminated": np.zeros(shape, bool)}
    segment["first"] = rng.random(shape) < 1 / 200
    env = {"seed": 0, "frames": 0, "reward": 0.0, "info": {}, "env": None}
    env |= {"ended": False, "attributes": {}, "draws_unseeded": False}
    outcomes = [{"seed": 0, "reward": 0.0, "frames": 200, "metrics": {}}] * segment["first"].sum()
    state = {"started": [1] * num_envs, "due": [], "memory": {}, "lanes": [env] * num_envs}
    rest = {"inexact": [], "collect_seconds": 0.0, "transfer_seconds": 0.0}
    return messages.pack_batch(
        segment, frames=length * num_envs, outcomes=outcomes, **state, **rest
    )


def answer_at_once(url: str, name: str, body: bytes) -> None:
    """Actors that take no time to collect, so that the trainer is the limit."""

    def answer(actor: int) -> None:
        streams, ids = Streams(url, name), {"session": new_id(), "sender": new_id()}
        entry, sequence = streams.open_session(ids["session"]), 0
        streams.send(ids["session"], Hello(actor=actor, holds="", machine={}, **ids).fields())
        while found := streams.next_answer(ids["session"], entry, 20):
            (entry, fields), sequence = found, sequence + 1
            version = Assignment.model_validate_json(fields[b"head"]).version
            head = BatchHeader(actor=actor, sequence=sequence, version=version, **ids)
            streams.send(ids["session"], head.fields(body))

    for actor in range(ACTORS):
        threading.Thread(target=answer, args=[actor]).start()


def taken_in(url: str, space: gym.spaces.Box, length: int, num_envs: int, lag: int) -> float:
    """Steps a second: checked and joined or, with a lag, added to a replay."""
    keys = ["env.id=none", "agent.kind=dreamer", "steps=1e9", f"env.count={ACTORS * num_envs}"]
    config = validate(combine([*keys, f"train.actors={{count: {ACTORS}, max_lag: {lag}}}"]))
    spaces, name = Spaces(space, gym.spaces.Box(-1, 1, (6,))), new_id()
    streams, replay = Streams(url, name), Replay(row_layout(spaces), 20_000)
    streams.listen()
    arguments = (url, name, ready_made(space, length, num_envs))
    senders = multiprocessing.get_context("spawn").Process(target=answer_at_once, args=arguments)
    senders.start()
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        policies = PolicyVersions(open_store(folder), name)
        experience = ActorExperience(config, spaces, streams, policies, 0, BatchCounts())
        experience.weights = lambda: {"new": np.full(12_000, experience.step, np.float32)}
        for seconds in (1, SECONDS):
            experience.collect(RandomPolicy(spaces), length, lambda: False)
            start, before = time.perf_counter(), experience.step
            while (spent := time.perf_counter() - start) < seconds:
                segment = experience.collect(RandomPolicy(spaces), length, lambda: False)
                if lag and segment:
                    replay.add_segment(segment)
    senders.kill()
    streams.clear()
    return (experience.step - before) / spent


def intake() -> None:
    with contextlib.closing(LocalRedis(False)) as server:
        url = f"redis://:{server.password}@127.0.0.1:{server.port}"
        redis_connection.require_answer(Streams(url, ""), 20)
        for space, length, num_envs in [(VECTORS, 256, 8), (VECTORS, 256, 1), (IMAGES, 64, 4)]:
            for lag in (0, 4 * ACTORS):
                rates = [taken_in(url, space, length, num_envs, lag) for _ in range(TURNS)]
                rate, size = statistics.median(rates), space.sample().nbytes
                print(
                    f"{space.shape}, {length} x {num_envs}, max_lag {lag}: {rate:,.0f} steps/s "
                    f"({min(rates):,.0f}-{max(rates):,.0f}), {rate * size / 1e6:,.0f} MB/s"
                )


def learning() -> None:
    for seed in range(3):
        config = ["dreamer-pendulum", "env.count=2", "train.actors.count=2", f"seed={seed}"]
        measured, rows = rollyard_run(*config, "rollout.videos=0")
        lag = max(row.get("actors/most_policy_lag", 0) for row in rows)
        result = measured.result
        print(f"Seed {seed}: {result['mean_return']:.0f}, lag up to {lag}, {result['batches']}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["scaling", "intake", "learning"]:
        {"scaling": scaling, "intake": intake, "learning": learning}[part]()
