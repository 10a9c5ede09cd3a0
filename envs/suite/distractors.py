"""A small task from pixels with distracting objects, after ManyWorld (Fu et al., 2021)."""

from typing import Any

import gymnasium as gym
import numpy as np

from rollyard.core.protocols import Array

_ID = "Distractors-v0"
_SIDE, _WIDTH, _STEPS = 16, 4, 25  # of the picture and of a square, in pixels; of an episode
_LOW, _HIGH = _WIDTH / 2, _SIDE - _WIDTH / 2  # of a square's centre
_GOAL = (_SIDE / 2, _SIDE / 2)
_SPEED, _SLIP = 3.0, 0.3
_BACKGROUND = 40
_RED, _GREEN = (215, 40, 40), (40, 215, 40)
_OTHER_COLOURS = [(215, 215, 40), (215, 40, 215), (40, 215, 215), (215, 215, 215)]
_CENTRES = np.arange(_SIDE) + 0.5


def register() -> None:
    if _ID not in gym.registry:
        gym.register(_ID, f"{__name__}:Distractors", max_episode_steps=_STEPS)


class Distractors(gym.Env[Array, Array]):
    """Steer the red square onto the green one, among `count` others that move by themselves.

    A step pays 1 on the goal, and 0 at half the picture's side from it.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, count: int = 4, render_mode: str | None = None) -> None:
        if isinstance(count, bool) or not isinstance(count, int) or count < 0:
            raise ValueError(f"count must be a whole number of 0 or more; got {count!r}.")
        self.observation_space = gym.spaces.Box(0, 255, (_SIDE, _SIDE, 3), np.uint8)
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
        self.render_mode = render_mode
        self._count = count
        self._colours = np.vstack([np.resize(_OTHER_COLOURS, (count, 3)), _GREEN, _RED])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        rng = self.np_random
        self._agent = rng.uniform(_LOW, _HIGH, 2)
        self._others = rng.uniform(_LOW, _HIGH, (self._count, 2))
        self._velocities = rng.uniform(-_SPEED, _SPEED, (self._count, 2))
        return self._picture(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        move = _SPEED * np.clip(action, -1, 1) + self.np_random.normal(0, _SLIP, 2)
        self._agent = np.clip(self._agent + move, _LOW, _HIGH)
        moved = self._others + self._velocities
        self._others = np.clip(moved, _LOW, _HIGH)
        self._velocities[moved != self._others] *= -1
        reward = 1 - float(np.linalg.norm(self._agent - _GOAL)) / (_SIDE / 2)
        return self._picture(), reward, False, False, {}

    def render(self) -> Any:
        return self._picture().repeat(16, axis=0).repeat(16, axis=1)

    def agent_mask(self) -> Array:
        """`[height, width]`: how much of each pixel the agent covers. The goal never moves."""
        mask: Array = self._covers()[-1]
        return mask

    def _covers(self) -> Array:
        """`[square, height, width]`: how much of each pixel a square covers, from back to front."""
        centres = np.vstack([self._others, _GOAL, self._agent])
        along = np.clip((_WIDTH + 1) / 2 - np.abs(_CENTRES - centres[..., None]), 0, 1)
        covers: Array = along[:, 0, :, None] * along[:, 1, None, :]
        return covers

    def _picture(self) -> Array:
        covers = self._covers()
        covers[:-1] *= np.cumprod(1 - covers[:0:-1], axis=0)[::-1]  # less what lies in front
        painted = covers.reshape(len(covers), -1).T @ (self._colours - _BACKGROUND)
        picture: Array = np.rint(_BACKGROUND + painted).astype(np.uint8).reshape(_SIDE, _SIDE, 3)
        return picture
