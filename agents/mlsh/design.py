"""What the settings and the spaces make of the two levels: their networks, and their inputs."""

from dataclasses import replace

import numpy as np

from rollyard.agents.features import Features
from rollyard.agents.mlsh.config import MLSHConfig
from rollyard.agents.mlsh.networks import Network
from rollyard.agents.normalizer import Normalizer
from rollyard.agents.sampling import head_shape
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.spaces import Spaces

_LEAST_VARIANCE = 0.01  # or a rare one-hot entry would dwarf the rest
_MOST_DEVIATIONS = 5


class Design:
    def __init__(self, config: MLSHConfig, spaces: Spaces) -> None:
        self.config, self.spaces = config, spaces
        self.features = features = Features(spaces)
        self.subpolicy = Network(features.size, config.net_arch, head_shape(spaces))
        self.master = Network(features.size, config.net_arch, (1, config.num_subs))


class Inputs:
    """The same for acting and for learning."""

    def __init__(self, design: Design, normalizer: Normalizer) -> None:
        self._design = design
        variance = np.maximum(normalizer.variance, _LEAST_VARIANCE)
        self._normalizer = replace(normalizer, variance=variance)

    def __call__(self, observation: Arrays) -> tuple[Array, Array]:
        """The masters' and the sub-policies', each `[row, input]`."""
        raw = self._design.features.vector(observation)
        scores = self._normalizer.scores(raw).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        return scores if self._design.config.normalize_master_input else raw, scores
