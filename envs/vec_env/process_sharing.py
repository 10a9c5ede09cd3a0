"""Decides whether several environments can share a subprocess, and leave each other alone."""

import contextlib
import itertools
import os
import pickle
import random
import re
import resource
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from rollyard.core.protocols import Array, Arrays
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.portable import env_subprocesses
from rollyard.envs.portable.builder import EnvBuilder
from rollyard.envs.portable.runner import EnvRunner, RunnerSettings
from rollyard.envs.portable.source_files import find_sources, sources_of
from rollyard.envs.portable.unseeded_state import module_checksums
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env.crashes import CrashError
from rollyard.envs.vec_env.workers import ProcessWorker

_KNOWN_LIBRARIES = {
    *("ale_py", "Box2D", "cv2", "matplotlib", "minigrid", "mujoco", "networkx", "numpy"),
    *("mpe2", "pandas", "pettingzoo", "PIL", "pygame", "scipy", "typing_extensions", "yaml"),
}
"""Libraries that keep no simulation in global variables."""
_HIDDEN_STATE = re.compile(rb"^\s*global\s+\w+\s*[,#;\r\n]|\bctypes", re.MULTILINE)
_STEPS, _PROCESSOR_SECONDS, _FEWEST_WAITS = 256, 2, 16


def can_share_a_process(factory: Factory) -> bool:
    """Whether the code can hide no global state, and a trial in a spare subprocess shows none."""
    assert factory.builder
    if (files := _inspectable_files(factory.builder)) is None:
        return False
    arguments = factory.builder, factory.runner_settings(), factory.config, factory.version
    with contextlib.closing(ProcessWorker(_Trial, *arguments)) as worker:
        try:
            return worker.call(_Trial.passes, files)
        except CrashError:
            return False


def _inspectable_files(builder: EnvBuilder) -> set[Path] | None:
    """The environment's own modules, or None if it may have state that a short trial would miss.

    That is native code, an unknown library, a `global` statement, or a script's or notebook's code.
    """
    named = find_sources(builder).named
    sources = sources_of([name for name in named if name.split(".")[0] not in _KNOWN_LIBRARIES])
    files = set(sources.files.values())
    if "__main__" in named or sources.libraries - _KNOWN_LIBRARIES:
        return None
    if any(file.suffix != ".py" or _HIDDEN_STATE.search(file.read_bytes()) for file in files):
        return None
    return files


class _Trial:
    """Plays one environment alone, and then in turns with another."""

    def __init__(
        self, builder: EnvBuilder, settings: RunnerSettings, config: EnvConfig, version: int
    ) -> None:
        self._builder, self._settings = builder, settings
        self._config, self._version = config, version
        self._runners: list[EnvRunner] = []

    def passes(self, files: set[Path]) -> bool:
        """It must play alike, leave global generators and variables alone, and mostly not wait."""
        pid = os.getpid()
        try:
            return self._compare(files)
        except Exception as error:  # as from a simulator that allows one instance
            env_subprocesses.exit_if_forked(pid, error)
            return False

    def close(self) -> None:
        for runner in self._runners:
            runner.close()

    def _build(self) -> EnvRunner:
        self._runners.append(EnvRunner(self._builder, self._settings))
        return self._runners[-1]

    def _compare(self, files: set[Path]) -> bool:
        generators, first = _global_generators(), self._build()
        modules = [module for module in list(sys.modules.values()) if _file_of(module) in files]
        variables, deadline = module_checksums(modules), time.process_time() + _PROCESSOR_SECONDS
        alone, waits = [], {_waits()}  # which gains a count with each step that has waited
        for result in self._play(first, seed=3):
            alone.append(result())
            waits.add(_waits())
            if len(waits) > max(len(alone) / 2, _FEWEST_WAITS):
                return False
            if len(alone) == _STEPS or time.process_time() > deadline:
                break
        first.renew()
        in_turns = self._play(first, seed=3), self._play(self._build(), seed=7)
        return (
            all(result() == expected for expected, result, _ in zip(alone, *in_turns, strict=False))
            and variables == module_checksums(modules)
            and generators == _global_generators()
        )

    def _play(self, runner: EnvRunner, seed: int) -> Iterator[Callable[[], int]]:
        """For each reset and step, a checksum that is taken later, to show a shared buffer."""
        spaces = Spaces.of(runner.spaces(), self._config, self._version)
        rng = np.random.default_rng(seed)

        def checksum() -> int:
            return hash(pickle.dumps((spaces.read([observation], [0]), reward, ends)))

        for episode_seed in itertools.count(seed, 8):  # none of training's
            observation, reward, ends = runner.reset(episode_seed), 0.0, [False, False]
            yield checksum
            while not any(ends):
                action = _random_action(spaces, spaces.read([observation]), rng)
                observation, reward, *ends, _ = runner.step(action)
                yield checksum


def _random_action(spaces: Spaces, observation: Arrays, rng: np.random.Generator) -> Array:
    parts = []
    if spaces.choices:
        allowed = spaces.mask.allowed(observation) if spaces.mask else spaces.choices.options[None]
        parts.append(np.argmax(allowed * (1 + rng.random(allowed.shape)), axis=2))
    if spaces.continuous:
        parts.append(rng.uniform(-1, 1, (1, spaces.continuous.width)))
    action: Array = spaces.actions.to_env(np.concatenate(parts, axis=1))[0]
    return action


def _file_of(module: object) -> Path:
    return Path(getattr(module, "__dict__", {}).get("__file__") or "")


def _global_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _waits() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
