"""A control task as a Gymnasium environment."""

import logging
from collections.abc import Iterator
from typing import Any, Literal

import gymnasium as gym
import mujoco
import numpy as np
from dm_control import suite

from rollyard.core.errors import InputError
from rollyard.core.protocols import Array, Arrays
from rollyard.core.seeds import Purpose, generator, purpose_of
from rollyard.envs.rendering import require_renderer
from rollyard.envs.suite.control import backgrounds

_WALKING = (
    "cheetah",
    "dog",
    "hopper",
    "humanoid",
    "humanoid_CMU",
    "quadruped",
    "stacker",
    "walker",
)
_CAMERAS = {"quadruped": 2}
# About the suite's own model files, so nothing that a user could act on.
logging.getLogger("absl").addFilter(lambda record: "'settotalmass'" not in record.getMessage())


class ControlTask(gym.Env[Arrays, Array]):
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(
        self,
        domain: str,
        task: str,
        background: str,
        *,
        observation: Literal["pixels", "state", "both"] = "pixels",
        image_size: int = 64,
        camera: int | str | None = None,
        video_dir: str | None = None,
        video_dir_train: str | None = None,
        video_dir_test: str | None = None,
        render_mode: str | None = None,
    ) -> None:
        if observation not in ("pixels", "state", "both"):
            raise InputError(
                f"env.kwargs.observation: must be pixels, state or both, not {observation}."
            )
        if type(image_size) is not int or not 8 <= image_size <= 480:
            raise InputError(f"env.kwargs.image_size: must be from 8 to 480, not {image_size}.")
        if background != "video" and (video_dir or video_dir_train or video_dir_test):
            raise InputError("env.id must end in _video or _driving for the video folders to show.")
        if background != "none" and observation == "state":
            raise InputError("env.kwargs.observation: a state has no background. Remove env.id's.")
        self._has_image, self._has_state = observation != "state", observation != "pixels"
        if self._has_image or render_mode:
            require_renderer()
        self._background, self._size = background, image_size
        self._camera = _CAMERAS.get(domain, 0) if camera is None else camera
        self._clips = {}
        if background == "video":
            folders = {"video_dir_train": video_dir_train, "video_dir_test": video_dir_test}
            for key, own in folders.items():
                if not (folder := own or video_dir):
                    raise InputError(f"env.kwargs.{key} is required for a video background.")
                self._clips[key] = backgrounds.clips_in(str(folder), key if own else "video_dir")

        self._env = suite.load(domain, task, {"random": 0})
        model = self._env.physics.model
        self._replaced = [
            plane
            for plane in np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE)
            if domain not in _WALKING or model.id2name(plane, "geom") == "background"
        ]
        self._is_training = True
        self._backdrops: Iterator[Array] | None = None
        self._backdrop: Array | None = None
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": 1 / self._env.control_timestep()}

        action = self._env.action_spec()
        self.action_space = gym.spaces.Box(
            np.float32(action.minimum), np.float32(action.maximum), action.shape
        )
        parts: dict[str, gym.Space[Any]] = {}
        if self._has_image:
            parts["image"] = gym.spaces.Box(0, 255, (image_size, image_size, 3), np.uint8)
        for key, spec in self._env.observation_spec().items() if self._has_state else []:
            parts[key] = gym.spaces.Box(-np.inf, np.inf, spec.shape or (1,), np.float32)
        self.observation_space = gym.spaces.Dict(parts)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, dict[str, Any]]:
        """Training episodes get the training clips, and all others the test clips."""
        super().reset(seed=seed)
        if seed is not None:  # a wrapper's own reset goes on with the same kind of episode
            self._is_training = purpose_of(seed) is Purpose.TRAIN
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        self._env.task.random.seed(seed)
        rng = generator(seed, "background")
        if self._background == "noise":
            self._backdrops = backgrounds.noise(rng, self._size)
        elif self._background == "video":
            key = "video_dir_train" if self._is_training else "video_dir_test"
            self._backdrops = backgrounds.video(rng, self._size, self._clips[key])
        return self._observed(self._env.reset()), {}

    def step(self, action: Array) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        result = self._env.step(action)
        terminated = result.last() and result.discount == 0
        truncated = result.last() and not terminated
        return self._observed(result), float(result.reward), terminated, truncated, {}

    def render(self) -> Array:  # type: ignore[override]
        return self._picture()

    def close(self) -> None:
        self._env.physics.free()

    def _observed(self, result: Any) -> Arrays:
        self._backdrop = next(self._backdrops) if self._backdrops else None
        state = result.observation.items() if self._has_state else []
        seen = {key: np.atleast_1d(np.float32(value)) for key, value in state}
        return seen | {"image": self._picture()} if self._has_image else seen

    def _picture(self) -> Array:
        """The background is where segmentation finds no object, or a floor that is only decor."""
        physics, view = self._env.physics, (self._size, self._size, self._camera)
        picture: Array = physics.render(*view).copy()
        if self._backdrop is None:
            return picture
        number, kind = np.moveaxis(physics.render(*view, segmentation=True), -1, 0)
        is_geom = kind == mujoco.mjtObj.mjOBJ_GEOM
        is_behind = (number < 0) | (is_geom & np.isin(number, self._replaced))
        return np.where(is_behind[..., None], self._backdrop, picture)
