"""Several environments in one subprocess, and the test of whether they can share one."""

from __future__ import annotations

import contextlib
import copy
import os
import pickle
import random
import resource
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from . import env_subprocesses
from .builder import Env, EnvBuilder
from .runner import EnvRunner, RunnerSettings
from .unseeded_state import shared_checksums

_TRIED_STEPS = 16
_SEEDS = (3, 7)  # none of training's


class RunnerGroup:
    """Runners by their index in the `VecEnv`. The first call to each builds its environment."""

    def __init__(self, builder: EnvBuilder, settings: RunnerSettings) -> None:
        self._builder, self._settings, self._pid = builder, settings, os.getpid()
        self._runners: dict[int, EnvRunner] = {}

    def call(self, method: str, rows: Sequence[tuple[int, Sequence[Any]]]) -> list[Any]:
        """Calls a method of `EnvRunner` for each index and arguments. An error is an answer too."""
        answers = []
        for index, arguments in rows:
            try:
                if index not in self._runners:
                    self._runners[index] = EnvRunner(self._builder, self._settings)
                answers.append(getattr(self._runners[index], method)(*arguments))
            except Exception as error:
                env_subprocesses.exit_if_forked(self._pid, error)
                env_subprocesses.exit_if_asked(method, error)
                answers.append(error)
        return answers

    def can_share_a_process(self) -> bool:
        """Whether nothing shows that two environments in one process affect or delay each other.

        They must play alike alone and in turns, leave the global generators and the variables of
        their modules and classes alone, and not wait in every step. Discard the process afterwards.
        """
        try:
            with contextlib.ExitStack() as stack:
                return self._try_two(lambda: stack.enter_context(contextlib.closing(self._build())))
        except (Exception, SystemExit) as error:  # as from a simulator that allows one instance
            env_subprocesses.exit_if_forked(self._pid, error)
            return False

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()

    def _try_two(self, build: Callable[[], Env]) -> bool:
        generators = _global_generators()
        first = build()
        variables, actions, waits = shared_checksums(_layers(first)), self._actions(first), _waits()
        alone = _played([first], actions)
        if _waits() - waits >= max(len(alone) - 1, 4):
            return False
        return (
            _played([build(), first], actions) == alone
            and variables == shared_checksums(_layers(first))
            and generators == _global_generators()
        )

    def _build(self) -> Env:
        arguments = copy.deepcopy(self._settings.arguments)
        return self._builder.build(arguments, self._settings.time_limit, render=False)

    def _actions(self, env: Env) -> list[Any]:
        """Random actions, unless a mask might forbid them."""
        if self._settings.action_mask or any(hasattr(one, "action_masks") for one in _layers(env)):
            return []
        space = copy.deepcopy(env.action_space)
        space.seed(0)
        return [space.sample() for _ in range(_TRIED_STEPS)]


def _played(envs: Sequence[Env], actions: Sequence[Any]) -> list[bytes]:
    """What the first environment gives, read after the others have had their turn."""
    results: list[Any] = [env.reset(seed=seed) for env, seed in zip(envs, _SEEDS)]
    seen, live = [pickle.dumps(results[0][0])], list(envs)
    for action in actions:
        results = [env.step(copy.deepcopy(action)) for env in live]
        seen.append(pickle.dumps(results[0][:4]))
        live = [env for env, result in zip(live, results) if not any(result[2:4])]
        if envs[0] not in live:
            break
    return seen


def _layers(env: Any) -> list[Any]:
    return [env, *_layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def _global_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _waits() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
