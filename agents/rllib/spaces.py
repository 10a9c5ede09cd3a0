"""Presents an environment's spaces as RLlib's default modules need them."""

import numpy as np
from gymnasium import spaces as gs

from rollyard.agents.nn.features import Features
from rollyard.core.errors import InputError
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.actions import Choices, Continuous, Mixed
from rollyard.envs.spaces import Space, Spaces


class RLlibSpaces:
    """Observations are one vector or one image of float32. Actions are as in `envs.actions`."""

    def __init__(self, spaces: Spaces) -> None:
        require_plain_actions(spaces)
        self.spaces, self.features = spaces, Features(spaces, (0, 1))
        if spaces.mask:
            raise InputError(
                "env.action_mask: RLlib's modules take no mask. Use agent.kind=ppo, or set "
                "env.action_mask={} to train without one."
            )
        if self.features.images and len(spaces.leaves) > 1:
            raise InputError(
                f"RLlib's modules read an image only if it is the whole observation, and not in "
                f"{spaces.observation}. Add a wrapper (env.wrappers), or use agent.kind=ppo."
            )
        self.image = next(iter(self.features.images), None)
        shape = self.image.shape if self.image else (self.features.size,)
        self.observation = gs.Box(-np.inf, np.inf, shape, np.float32)
        assert not isinstance(spaces.actions, Mixed)
        self.actions = spaces.actions
        self.action = _action_space(self.actions)

    def __call__(self, observation: Arrays) -> Array:
        if not (image := self.image):
            return self.features.vector(observation)
        [pictures] = self.features.pictures(observation).values()
        scaled: Array = (pictures.astype(np.float32) - image.low) / (image.high - image.low)
        return scaled


def require_plain_actions(spaces: Spaces) -> None:
    if spaces.action_rows:
        raise InputError(
            f"Rollyard gives RLlib no Dict or Tuple of actions, as {spaces.action} is. Add a "
            "wrapper (env.wrappers) that flattens it, or train with agent.kind=ppo."
        )


def _action_space(actions: Continuous | Choices) -> Space:
    if isinstance(actions, Continuous):
        bound = np.where(actions.bounded, 1, np.inf).astype(np.float32)
        return gs.Box(-bound, bound)
    sizes = actions.sizes
    return gs.Discrete(int(sizes[0])) if len(sizes) == 1 else gs.MultiDiscrete(sizes)
