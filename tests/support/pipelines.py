"""Small runs: in this process, and as real commands."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.core.libraries import users_variables
from rollyard.envs.batch_collector import BatchCollector
from rollyard.envs.collector import Collector
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.portable.runner import EnvRunner
from rollyard.envs.vec_env import BatchedVecEnv, open_training_envs, open_vec_env
from rollyard.infra.stores import open_store
from rollyard.tasks.config.loading import combine, validate
from rollyard.tasks.records.metrics import read_rows
from rollyard.tasks.runs.lookup import RunIndex
from tests.support import command_server

ROOT = Path(__file__).parents[2]
ENVS = "tests.support.environments"
TOY = [
    f"env.id={ENVS}:Walk",
    "env.count=4",
    "agent.kind=toy",
    "prefill.steps=100",
    "steps=1300",
    "evaluate={every: 400, episodes: 3}",
    "rollout={episodes: 4, videos: 0}",
]
SEARCH = [
    *TOY,
    "search={trials: 5, retest: 1, seeds: 2}",
    "search.space={agent.n_steps: {log: [4, 12]}, agent.diverges_at: [null, 1]}",
]
PPO = [
    *TOY,
    "agent={kind: ppo, n_steps: 16, batch_size: 32, n_epochs: 2, net_arch: [8]}",
    "agent.final_learning_rate=0",
]
_OFF_POLICY = [
    *TOY,
    "agent={train_freq: 16, gradient_steps: 3, batch_size: 8, net_arch: [8]}",
    "agent={learning_starts: 0, buffer_size: 500}",
]
SAC = [*_OFF_POLICY, "env.id=Pendulum-v1", "env.time_limit=20", "agent.kind=sac"]
DQN = [*_OFF_POLICY, "agent={kind: dqn, exploration_fraction: 0, target_update_interval: 100}"]
WORLD = [
    *TOY,
    "agent={kind: dreamer, deter_size: 4, stoch_size: 2, num_units: 4, cnn_depth: 2, horizon: 2}",
    "agent={batch_size: 4, batch_length: 4, pretrain: 2, train_every: 64, train_steps: 2}",
    "agent.replay_capacity=500",
]
MLSH = [
    *TOY,
    "env={id: MovementBandits-v0, time_limit: 7}",
    "agent={kind: mlsh, num_groups: 2, macro_duration: 4, num_rollouts: 16, warmup_time: 1}",
    "agent={net_arch: [8], n_epochs: 2, n_minibatches: 2, master_n_epochs: 2}",
    "evaluate={deterministic: false, adaptation: {iterations: 2, masters: 2}}",
]


def built_env(config):
    """The Gymnasium environment itself, from an `EnvConfig`."""
    factory = Factory.of(config)
    return EnvRunner(factory.builder, factory.runner_settings()).env


def config_of(*sources):
    return validate(combine(sources))


@contextlib.contextmanager
def trainer_for(*overrides, base=(*PPO, "agent.final_learning_rate=")):
    config = config_of(*base, *overrides)
    with open_vec_env(Factory.of(config.env), config.env.count) as envs:
        spaces = envs.spaces
        collector = Collector(envs, config.seed, 0)
        yield config.agent.trainer(spaces, collector, config.seed, config.steps), collector


@contextlib.contextmanager
def collecting(count, **keys):
    """A collector as training has it, and a function that collects a segment at random."""
    with open_training_envs(Factory.of(EnvConfig(**keys)), count) as envs:
        collector = (BatchCollector if isinstance(envs, BatchedVecEnv) else Collector)(envs, 0, 0)
        policy = RandomPolicy(envs.spaces)
        yield collector, lambda length, pause=bool: collector.collect(policy, length, pause)


def stored_run(store, name):
    return RunIndex(open_store(store)).get(name)


def curve(uri):
    """The training rows, less what depends on the clock."""
    timed = ("time", "run/seconds", "run/steps_per_second", "actors/")
    rows = [row for row in read_rows(open_store(uri)) if "run/episodes" in row]
    return [{key: value for key, value in row.items() if not key.startswith(timed)} for row in rows]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def command_variables(**more):
    paths = os.pathsep.join(map(str, [ROOT, ROOT / "tests/support/site"]))
    given = {name: str(value) for name, value in more.items()}
    return users_variables() | {"PYTHONPATH": paths} | given


def start(*arguments, cwd=None, fault=None, umask=-1, under=None, prefect=False, **variables):
    """Starts the `rollyard` command; with a fault from `faults.py`, if one is named.

    A single run uses the direct executor, unless `prefect` is set or a server is named. The
    process is forked from a `command_server`, unless it is to run `under` a program, or `()`.
    """
    prefect = prefect or "PREFECT_API_URL" in variables
    module, arguments = "rollyard" if prefect else "tests.support.direct", list(map(str, arguments))
    if fault:
        module = "tests.support.faults"
        arguments = ["prefect" if prefect else "direct", fault, *arguments]
    options = {
        "cwd": cwd,
        "env": command_variables(**variables),
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
        "umask": umask,
        "start_new_session": True,
    }
    if under is None:
        return command_server.start_module(module, arguments, **options)
    return subprocess.Popen([*under, sys.executable, "-P", "-m", module, *arguments], **options)


def finish(process, status=0):
    """Its output, parsed if it is JSON, and its standard error."""
    try:
        output, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, errors
    with contextlib.suppress(ValueError):
        output = json.loads(output)
    return output, errors


def command(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)
