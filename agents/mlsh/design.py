"""What the settings and the spaces make of the two levels: their networks, and their inputs."""

from dataclasses import replace

import numpy as np

from rollyard.agents.mlsh.config import MLSHConfig
from rollyard.agents.mlsh.networks import Network
from rollyard.agents.nn.features import VECTOR, Features
from rollyard.agents.nn.sampling import head_shape
from rollyard.agents.nn.statistics import Statistics
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.spaces import Spaces

_LEAST_VARIANCE = 0.01  # or a rare one-hot entry would dwarf the rest
_MOST_DEVIATIONS = 5
_RAW_SIZES = (1e-3, 30)  # of the entries that a master can read as they are


class Design:
    def __init__(self, config: MLSHConfig, spaces: Spaces) -> None:
        self.config, self.spaces = config, spaces
        self.features = features = Features(spaces)
        self.subpolicy = Network(features.size, config.net_arch, head_shape(spaces))
        self.master = Network(features.size, config.net_arch, (1, config.num_subs))


class MLSHInputs:
    """The same for acting and for learning."""

    def __init__(self, design: Design, statistics: Statistics) -> None:
        self._features, spaces = design.features, design.spaces
        normalizer = statistics.normalizers[VECTOR]
        variance = np.maximum(normalizer.variance, _LEAST_VARIANCE)
        asked = design.config.normalize_master_input or spaces.wants_normalized_observations
        self._for_master = np.full(design.features.size, asked)
        """Which entries the masters read standardised."""
        if spaces.version > 1:
            is_measured = design.features.float_columns() & normalizer.has_varied
            variance = np.where(is_measured, normalizer.variance, variance)
            size = np.hypot(normalizer.mean, normalizer.spread)
            self._for_master |= (is_measured & (size < _RAW_SIZES[0])) | (size > _RAW_SIZES[1])
        floored = {VECTOR: replace(normalizer, variance=variance)}
        self._statistics = replace(statistics, normalizers=floored)
        self._is_any_for_master = self._for_master.any()

    def __call__(self, observation: Arrays) -> tuple[Array, Array]:
        """The masters' and the sub-policies', each `[row, input]`."""
        raw = self._features.vector(observation)
        scores = self._statistics.scores(observation, VECTOR, _clipped)
        return np.where(self._for_master, scores, raw) if self._is_any_for_master else raw, scores


def _clipped(scores: Array) -> Array:
    return scores.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
