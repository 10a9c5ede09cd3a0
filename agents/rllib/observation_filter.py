"""A corrected `MeanStdFilter` for RLlib, and the saving and restoring of its statistics."""

from typing import Any

import numpy as np
from ray.rllib.connectors import env_to_module
from ray.rllib.core import COMPONENT_ENV_TO_MODULE_CONNECTOR
from ray.rllib.utils import filter as plain
from ray.rllib.utils.filter import RunningStat

from rollyard.agents.nn.outliers import OBSERVATION_FACTOR, UNVARIED_LIMIT, Outliers
from rollyard.core.protocols import Array, Arrays

CLIP = 10
"""RLlib's filter clips standard scores to this size."""
_NAME = "MeanStdFilter"
_PARTS = ("num_pushes", "mean_array", "sum_sq_diff_array")
_ENOUGH_ROWS = 32  # to tell an outlier by
_outliers = Outliers()  # only to report them, once in each process


class MeanStdFilter(env_to_module.MeanStdFilter):  # type: ignore[misc]
    """Standardises observations, and merges the env runners' statistics correctly.

    RLlib's own merge mistakes the change in a runner's mean for its mean. Here a runner's state
    also holds the statistics of its samples since the last merge. A step's observations are
    filtered as one batch: one by one, they cost a small policy 8% of its training time.
    """

    _first: tuple[Array, ...] = ()

    def __call__(self, *, batch: Any, episodes: list[Any], **_: Any) -> Any:
        if self._filters is None:
            self._init_new_filters()
        if not episodes:
            return batch
        own = self._filters[None]
        rows = np.stack([episode.get_observations(-1) for episode in episodes])
        if self._update_stats:
            counted = self._counted(rows, own)
            mean = counted.mean(0, np.float64)
            squares = np.square(counted - mean).sum(0)
            for statistics in (own.running_stats, own.buffer):
                _add(statistics, len(counted), mean, squares)
        for episode, row in zip(episodes, own(rows, update=False), strict=True):
            episode.set_observations(at_indices=-1, new_data=row)
            episode.observation_space = self.observation_space
        return batch

    def get_state(self, *arguments: Any, **options: Any) -> Any:
        state, own = super().get_state(*arguments, **options), self._filters[None]
        state[None]["fresh"], own.buffer = own.buffer.to_state(), RunningStat(own.buffer.shape)
        state[None]["outliers"] = list(_outliers.reported.values())
        return state

    def merge_states(self, states: list[Any]) -> Any:
        self.get_state()  # which makes the statistics, if there are none yet
        whole = self._filters[None].running_stats
        for part in (RunningStat.from_state(state[None]["fresh"]) for state in states):
            _add(whole, part.num_pushes, part.mean_array, part.sum_sq_diff_array)
        for outlier in (found for state in states for found in state[None]["outliers"]):
            _outliers.report(*outlier)  # a remote runner's own log is not shown
        return self.get_state()

    def _counted(self, rows: Array, own: Any) -> Array:
        """Return the rows to count, less outliers. The first are recounted once they are enough."""
        if own.running_stats.num_pushes >= _ENOUGH_ROWS:
            return _limited(rows, own.running_stats)
        self._first += (rows,)
        first = np.concatenate(self._first)
        is_unshared = own.buffer.num_pushes == len(first) - len(rows)
        if len(first) < _ENOUGH_ROWS or not is_unshared:
            return rows
        own.running_stats, own.buffer = RunningStat(rows.shape[1:]), RunningStat(rows.shape[1:])
        flat = first.reshape(len(first), -1)
        cleaned, _ = _outliers.cleaned(flat, np.zeros(flat.shape[1]), lambda _: "observation")
        return cleaned.reshape(first.shape)


def statistics_of(algorithm: Any) -> Any:
    """Return the statistics of the algorithm's filter, or None if it has no filter."""
    state = _central(algorithm).get_state().get(_NAME)
    return state and RunningStat.from_state(state[None]["running_stats"][0])


def applied(statistics: Any, inputs: Array) -> Array:
    if statistics is None:
        return inputs
    standardize = plain.MeanStdFilter(np.array(inputs.shape[1:]))
    standardize.running_stats = statistics
    return np.asarray(standardize(inputs, update=False))


def as_weights(statistics: Any) -> Arrays:
    parts = () if statistics is None else _PARTS
    return {f"observation.{part}": np.asarray(getattr(statistics, part)) for part in parts}


def restore(algorithm: Any, weights: Arrays) -> None:
    """Restore the statistics in every env runner. RLlib's `set_state` skips the remote ones."""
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


def _limited(rows: Array, seen: Any) -> Array:
    """Move outliers to the filter's clip, so that the statistics still follow a lasting change."""
    mean, std = seen.mean, seen.std
    # A rare 1 among zeros is many deviations out, and no outlier.
    limit = np.where(std > 0, np.maximum(OBSERVATION_FACTOR * std, 1), UNVARIED_LIMIT)
    if not (is_outlier := np.abs(rows - mean) > limit).any():
        return rows
    place = tuple(np.argwhere(is_outlier)[0])
    _outliers.report("observation", rows[place], mean[place[1:]])
    reach = limit * CLIP / OBSERVATION_FACTOR
    return np.where(is_outlier, rows.clip(mean - reach, mean + reach), rows)


def _add(whole: Any, count: int, mean: Array, squares: Array) -> None:
    """`squares` is the sum of the new samples' squared distances from their own mean."""
    share, shift = count / max(whole.num_pushes + count, 1), mean - whole.mean_array
    whole.sum_sq_diff_array += squares + shift**2 * whole.num_pushes * share
    whole.mean_array += shift * share
    whole.num_pushes += count


def _central(algorithm: Any) -> Any:
    local = algorithm.env_runner
    return local._env_to_module if local else algorithm.env_to_module_connector
