"""The statistics of RLlib's observation filter: in an algorithm, and as weights."""

from typing import Any

import numpy as np
from ray.rllib.core import COMPONENT_ENV_TO_MODULE_CONNECTOR
from ray.rllib.utils.filter import MeanStdFilter, RunningStat

from rollyard.core.protocols import Array, Arrays

_NAME = "MeanStdFilter"
_PARTS = ("num_pushes", "mean_array", "sum_sq_diff_array")


def statistics_of(algorithm: Any) -> Any:
    """None without a filter."""
    state = _central(algorithm).get_state().get(_NAME)
    return state and RunningStat.from_state(state[None]["running_stats"][0])


def applied(statistics: Any, inputs: Array) -> Array:
    if statistics is None:
        return inputs
    standardize = MeanStdFilter(np.array(inputs.shape[1:]))
    standardize.running_stats = statistics
    return np.array([standardize(row, update=False) for row in inputs])


def as_weights(statistics: Any) -> Arrays:
    parts = () if statistics is None else _PARTS
    return {f"observation.{part}": np.asarray(getattr(statistics, part)) for part in parts}


def restore(algorithm: Any, weights: Arrays) -> None:
    """In every env runner too. RLlib's own `set_state` would leave the remote ones blank."""
    if not (state := _central(algorithm).get_state()).get(_NAME):
        return
    count, mean, squares = (weights[f"observation.{part}"] for part in _PARTS)
    statistics = RunningStat(mean.shape)
    statistics.num_pushes, statistics.mean_array = int(count), mean
    statistics.sum_sq_diff_array = squares
    state[_NAME][None]["running_stats"] = [statistics.to_state()]
    _central(algorithm).set_state(state)
    given = {COMPONENT_ENV_TO_MODULE_CONNECTOR: state}
    algorithm.env_runner_group.foreach_env_runner(lambda runner: runner.set_state(given))


def _central(algorithm: Any) -> Any:
    local = algorithm.env_runner
    return local._env_to_module if local else algorithm.env_to_module_connector
