"""Scales observations and rewards. The replay holds raw values, which are scaled when sampled."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rollyard.agents.nn.features import Features
from rollyard.agents.nn.normalization import (
    Normalizer,
    ObservationStatistics,
    clipped,
    running_returns,
)
from rollyard.agents.nn.outliers import Outliers
from rollyard.agents.nn.user_encoder import UserEncoder
from rollyard.core.protocols import Array, Arrays, Segment, State
from rollyard.envs.observations import as_rows, concatenate
from rollyard.envs.spaces import Spaces

LARGEST_RETURN = 5.0
"""No discounted return that has been seen is larger than this, once it is scaled."""
_ROWS_AT_ONCE = 200  # fewer observations are too few to tell an outlier by


@dataclass(frozen=True)
class Inputs:
    """Turns observations into the networks' inputs, for acting and for learning."""

    features: Features
    statistics: ObservationStatistics | None
    """None if nothing is standardised."""
    encoder: UserEncoder | None

    @classmethod
    def blank(cls, spaces: Spaces, normalized: bool, encoder: UserEncoder | None = None) -> Self:
        features = Features(spaces, (0, 1) if normalized else None)
        has_statistics = normalized and (features.size or features.standardized_images)
        statistics = ObservationStatistics.blank(features) if has_statistics else None
        return cls(features, statistics, encoder)

    @property
    def spaces(self) -> Spaces:
        return self.features.spaces

    def trained(self, weights: Arrays) -> Self:
        if not self.statistics:
            return self
        return replace(self, statistics=ObservationStatistics.from_weights(self.features, weights))

    def of(self, observation: Arrays) -> Arrays:
        if self.statistics:
            return self.statistics.inputs(observation, clipped)
        return self.features.inputs(observation)


class Scaling:
    """A trainer's statistics, which start from the prefill and follow what it collects.

    Rewards are divided by the standard deviation of the discounted return, or by more if a return
    would then pass `LARGEST_RETURN`, as in SimbaV2 (Lee et al., 2025). Targets bootstrap past a
    time limit, so there the return counts as if its rewards went on at the same rate.
    """

    def __init__(self, inputs: Inputs, gamma: float | None, env_count: int) -> None:
        """Without a `gamma`, rewards stay as they are."""
        self.inputs, self._gamma = inputs, gamma
        self.outliers = Outliers(inputs.spaces.version)
        self._pending: list[Arrays] = []  # observations that the statistics do not cover yet
        self._pending_rows = 0
        self._returns = Normalizer.blank(1)
        self._largest_return = 0.0
        self._running = np.zeros((3, env_count))  # as `_add_rewards` returns it
        self._is_loaded = self._is_resumed = False

    @property
    def reward_scale(self) -> float:
        return _reward_scale(self._returns, self._largest_return)

    def rewards(self, sums: Array, n_steps: int) -> Array:
        """Scale sums of at most `n_steps` rewards, and clip the outliers among them."""
        if self._gamma is None:
            return sums
        return self.outliers.limited(sums / n_steps) * np.float32(n_steps / self.reward_scale)

    def prefill(self, episode: Arrays, is_demonstration: bool = False) -> None:
        """After a warm start only the rewards of demonstrations count, as they may be far larger.

        Other states than the trained policy's would shift the inputs that its weights expect.
        """
        if not self._is_loaded:
            self._add_observations({x.name: episode[x.name] for x in self.inputs.spaces.leaves})
        elif self._is_resumed or not is_demonstration:
            return
        reward, terminated = episode["reward"][:, None], episode["terminated"][:, None]
        *_, continued = self._add_rewards(
            reward, np.zeros(reward.shape, bool), terminated, np.zeros((3, 1))
        )
        if "capped" not in episode:  # the prefill's end is no time limit that training would meet
            self._note_returns(continued)

    def expect_goal(self, reward: float, ends_episode: bool) -> None:
        """Make room for the return of staying at a goal, which hindsight sees before play does."""
        if self._gamma is not None:
            is_paid_once = ends_episode or self._gamma == 1
            self._note_returns(np.array(reward if is_paid_once else reward / (1 - self._gamma)))

    def observe(self, segment: Segment) -> None:
        self._add_observations(as_rows(segment["observation"]))
        envs = segment.get("env_indices", slice(None))
        self._running[:, envs] = self._add_rewards(
            segment["reward"], segment["first"], segment["terminated"], self._running[:, envs]
        )

    def weights(self) -> Arrays:
        weights = self.inputs.statistics.weights() if self.inputs.statistics else {}
        weights |= self.inputs.encoder.weights() if self.inputs.encoder else {}
        if self._gamma is not None:
            weights |= self._returns.weights("return")
            weights["return.largest"] = np.array(self._largest_return)
        return weights

    def state(self) -> State:
        return {
            "pending": list(self._pending),
            "pending_rows": self._pending_rows,
            "running_return": self._running.copy(),
            "outliers": self.outliers.state(),
        }

    def load(self, weights: Arrays, state: State | None) -> None:
        if self.inputs.encoder:
            self.inputs.encoder.require_fit(weights)
        self.inputs = self.inputs.trained(weights)
        self._is_loaded, self._is_resumed = True, state is not None
        if self._gamma is not None:
            self._returns = Normalizer.from_weights(weights, "return")
            self._largest_return = weights["return.largest"].item()
        if state is not None:
            self._pending, self._pending_rows = list(state["pending"]), state["pending_rows"]
            self._running = state["running_return"].copy()
            self.outliers.load(state["outliers"])

    def _add_observations(self, observation: Arrays) -> None:
        """Update the statistics once enough rows have come, or as many as they cover so far."""
        if not (old := self.inputs.statistics):
            return
        self._pending.append(observation)
        self._pending_rows += len(next(iter(observation.values())))
        covered = max(normalizer.count for normalizer in old.normalizers.values())
        if self._pending_rows >= min(_ROWS_AT_ONCE, covered):
            statistics = old.including([concatenate(self._pending)], self.outliers)
            self.inputs = replace(self.inputs, statistics=statistics)
            self._pending, self._pending_rows = [], 0

    def _add_rewards(self, reward: Array, first: Array, terminated: Array, before: Array) -> Array:
        """Take in `[time, env]`, and return `[3, env]` for the next call's `before`.

        That is each episode's discounted return, its discounted number of steps, and what the
        return would be if the episode were cut off here, and its rewards went on for ever.
        """
        if (gamma := self._gamma) is None:
            return before
        # Among fewer than four rewards, the largest would count as usual.
        self.outliers.observe_rewards(np.append(reward, np.zeros(3)))
        limited = self.outliers.limited(reward.astype(np.float64))
        both = np.stack([limited, np.ones_like(limited)], axis=1)
        returns, steps = running_returns(both, first[:, None], before[:2], gamma).swapaxes(0, 1)
        endless = returns / (steps * (1 - gamma)) if gamma < 1 else returns
        continued = np.vstack([before[2], np.where(terminated, 0, endless)])
        self._returns = self._returns.including(returns.reshape(-1, 1))
        self._note_returns(np.append(returns, continued[:-1][first]))
        return np.array([returns[-1], steps[-1], continued[-1]])

    def _note_returns(self, returns: Array) -> None:
        self._largest_return = max(self._largest_return, float(np.abs(returns).max()))


def stored_reward_scale(weights: Arrays) -> float:
    """Return what the rewards were divided by when these weights were trained."""
    if "return.largest" not in weights:
        return 1.0
    return _reward_scale(
        Normalizer.from_weights(weights, "return"), weights["return.largest"].item()
    )


def _reward_scale(returns: Normalizer, largest_return: float) -> float:
    return max(returns.std.item(), largest_return / LARGEST_RETURN) or 1.0
