"""Builds an `AlgorithmConfig` from flat settings, and refuses the keys that RLlib would ignore."""

import contextlib
import dataclasses
import inspect
import pkgutil
from collections.abc import Iterator
from typing import Any

from ray.rllib.algorithms.registry import ALGORITHMS
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from rollyard.agents.rllib.config import RLlibConfig
from rollyard.agents.rllib.observation_filter import MeanStdFilter
from rollyard.core.errors import InputError, RollyardError, suggest

_METHODS = (
    *("training", "rl_module", "env_runners", "learners", "environment"),
    *("reporting", "fault_tolerance", "callbacks", "debugging", "experimental"),
)
_INSTEAD = {
    "env": "env.id",
    "env_config": "env.kwargs",
    "seed": "seed",
    "num_envs_per_env_runner": "env.count",
    "num_env_runners": "train.resources.env_runners",
    "num_learners": "train.resources.learners",
    "num_gpus_per_learner": "train.resources.gpus",
    "observation_filter": "agent.normalize_observations",
    "env_to_module_connector": "env.wrappers, which also apply to a snapshot",
    "module_to_env_connector": "env.wrappers, which also apply to a snapshot",
    "model": "agent.settings.model_config",
    "evaluation_interval": "evaluate.every",
    "evaluation_duration": "evaluate.episodes",
}
_CLASSES = ("callbacks_class", "learner_class")


def algorithm_config(agent: RLlibConfig) -> Any:
    _, config = ALGORITHMS[agent.algorithm]()
    config.debugging(log_level="ERROR")  # RLlib warns of its own deprecated calls
    config.env_runners(sample_timeout_s=None)  # or a slow environment's steps are dropped
    config.environment(normalize_actions=False)  # `envs.actions` scales and clips them
    # Signals and cancels wait for an iteration's end.
    config.reporting(min_time_s_per_iteration=min(config.min_time_s_per_iteration or 0, 1))
    methods = _methods_by_key(type(config))
    for key, value in agent.settings.items():
        name = {"lambda": "lambda_"}.get(key, key)
        if name in _INSTEAD:
            raise InputError(f"agent.settings.{key}: Rollyard sets this. Use {_INSTEAD[name]}.")
        if name not in methods:
            hint = suggest(key, methods)
            raise InputError(f"agent.settings.{key}: {agent.algorithm} has no such setting. {hint}")
        with refusing(f"agent.settings.{key}"):
            getattr(config, methods[name])(**{name: _checked(name, value)})
    if agent.normalize_observations:
        config.env_runners(env_to_module_connector=lambda env, spaces, device: MeanStdFilter())
    return config


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turn any error into an InputError, since RLlib reports a bad setting with any kind."""
    try:
        yield
    except RollyardError:
        raise
    except Exception as error:
        raise InputError(f"{what}: {type(error).__name__}: {error}") from None


def _methods_by_key(kind: type) -> dict[str, str]:
    return {
        name: method
        for method in reversed(_METHODS)
        for base in kind.__mro__
        if method in vars(base)
        for name, parameter in inspect.signature(vars(base)[method]).parameters.items()
        if name != "self" and parameter.kind is not parameter.VAR_KEYWORD
    }


def _checked(name: str, value: Any) -> Any:
    if name == "model_config":
        known = [field.name for field in dataclasses.fields(DefaultModelConfig)]
        if unknown := [key for key in dict(value) if key not in known]:
            hint = suggest(unknown[0], known)
            raise InputError(f"agent.settings.model_config.{unknown[0]}: unknown key. {hint}")
    return pkgutil.resolve_name(value) if name in _CLASSES else value
