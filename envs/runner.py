"""One environment, with the tally of its episode in progress."""

import functools
import logging
import math
import traceback
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from rollyard.core.errors import EnvError, NonFiniteError, RollyardError
from rollyard.core.protocols import Array, Outcome, State
from rollyard.envs.factory import Factory
from rollyard.envs.info import InfoTally
from rollyard.envs.interpreter import RaisedThere
from rollyard.envs.portable import variables
from rollyard.envs.portable.file_accesses import Accesses
from rollyard.envs.portable.normalizers import REWARD
from rollyard.envs.spaces import Spaces

logger = logging.getLogger(__name__)

Step: TypeAlias = tuple[Any, float, bool, bool, int]
"""The observation as the environment gave it, reward, terminated, truncated, frames taken."""


class EnvRunner:
    """Everything that a lane can be asked to do, wherever the lane runs."""

    def __init__(self, factory: Factory, render: bool = False) -> None:
        self._config = factory.config
        self._repeat = factory.config.action_repeat
        self._factory, self._instance = factory, factory.build(render=render)
        self._is_metered = REWARD in self._layers.kept
        self._by_state = factory.config.restore == "auto" and self._layers.can_save_state()
        self._task: int | None = None
        self._begin(seed=0)

    @property
    def _env(self) -> Any:
        return self._instance.env

    @property
    def _layers(self) -> Any:
        return self._instance.layers

    def spaces(self) -> Spaces:
        missing: Any = None
        observation = getattr(self._env, "observation_space", missing)
        action = getattr(self._env, "action_space", missing)
        config, layers = self._config, self._layers
        reading = config.images, layers.removed, self._factory.version, layers.kept
        return Spaces(observation, action, config.action_mask, layers.tasks(), *reading)

    def set_task(self, task: int | None) -> None:
        """For the episodes that start from now on. None leaves it to the environment."""
        self._task, self._ended = task, False  # the last episode could not be replayed in it

    def time_limit(self) -> int | None:
        """The frames after which a wrapper is certain to end an episode, if one does."""
        limit: int | None = self._layers.time_limit()
        return limit

    def renew(self) -> None:
        """Make the next episode independent of those before it. Hardware is left as it is."""
        if self._config.restore != "reset" and (kept := self._guarded(self._instance.renew)):
            _say_once(
                f"{self._config.id} is slow to build, and is built again for each scored episode "
                f"because {kept} outlives an episode. Set it in reset to spare that."
            )

    def accesses(self) -> Accesses:
        return self._instance.accesses()

    def outdated_files(self) -> list[str]:
        return self._instance.outdated_files()

    def changed_attributes(self) -> dict[str, int]:
        return {} if self._by_state else self._instance.changed_attributes()

    def reset(self, seed: int) -> Any:
        self._begin(seed)
        told: Any = {} if self._task is None else {"options": {"task": self._task}}
        try:
            observation = self._instance.reset({"seed": seed, **told})
            if self._is_metered:
                self._layers.metered_reward()  # a wrapper may take steps as it resets
            return observation
        except (Exception, SystemExit) as error:
            raise self._explained(error) from None

    def step(self, action: Array) -> Step:
        """Hold an action of the environment's own space for `action_repeat` frames."""
        total, frames = 0.0, 0
        try:
            while True:
                frames += 1
                given = action.copy() if action.ndim else action  # it may be changed in place
                observation, reward, terminated, truncated, info = self._instance.step(given)
                total += reward if type(reward) is float else float(np.asarray(reward).item())
                if self._info:
                    self._info.add(info)
                if terminated or truncated or frames == self._repeat:
                    break
            if not math.isfinite(total):
                raise NonFiniteError(f"the reward is {total}")
        except (Exception, SystemExit) as error:
            self._frames += frames
            raise self._explained(error) from None
        self._frames += frames
        own = self._layers.metered_reward() if self._is_metered else total
        self._reward += own
        total = total if self._factory.normalized_rewards else own
        self._ended = terminated or truncated
        return observation, total, bool(terminated), bool(truncated), frames

    def outcome(self) -> Outcome:
        metrics = self._info.reduced() if self._info else {}
        return Outcome(seed=self._seed, reward=self._reward, frames=self._frames, metrics=metrics)

    def where(self) -> str:
        name = self._config.id + ("" if self._task is None else f", task {self._task}")
        return f"{name}, at frame {self._frames} of the episode with seed {self._seed}"

    def can_render(self) -> bool:
        """Tries it, which also loads the graphics libraries."""
        if self._env.render_mode != "rgb_array":
            return False
        self.reset(seed=3)  # not one of training's
        return self.render()[0] is not None

    def render(self) -> tuple[Array | None, float]:
        """The picture, if the environment draws one, and how many make a second."""
        rate = (self._env.metadata.get("render_fps") or 30) / self._repeat
        picture = self._guarded(self._env.render)
        return None if picture is None else np.asarray(picture), rate

    def save(self) -> State:
        return {
            "seed": self._seed,
            "frames": self._frames,
            "reward": self._reward,
            "info": self._info.state() if self._info else {},
            "env": self._guarded(self._layers.get_state) if self._by_state else None,
            "ended": bool(self._ended),
            "attributes": self.changed_attributes(),
            "draws_unseeded": self._instance.draws_unseeded(),
        }

    def restore(self, saved: State) -> bool:
        """Bring a saved episode back through `set_state`, and say whether that is possible."""
        if not self._by_state or saved["env"] is None:
            return False
        self.reset(saved["seed"])
        self._guarded(lambda: self._layers.set_state(saved["env"]))
        self._frames, self._reward = saved["frames"], saved["reward"]
        if self._info:
            self._info.load(saved["info"])
        return True

    def close(self) -> None:
        try:
            self._instance.close()
        except (Exception, SystemExit) as error:  # the work is done, and must not be lost over this
            logger.warning("Closing the environment failed. %s", self._explained(error))

    def _begin(self, seed: int) -> None:
        self._seed, self._frames, self._reward, self._ended = seed, 0, 0.0, False
        self._info = InfoTally(self._config.metrics) if self._config.metrics else None

    def _guarded(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except (Exception, SystemExit) as error:
            raise self._explained(error) from None

    def _explained(self, error: BaseException) -> RollyardError:
        if isinstance(error, RaisedThere):
            trace = error.trace
        elif isinstance(error, EnvError | NonFiniteError):
            return type(error)(f"In {self.where()}: {str(error).removesuffix('.')}.")
        elif isinstance(error, RollyardError):
            return error
        else:
            trace = variables.redact("".join(traceback.format_exception(error)), self._config)
        return EnvError(f"The environment raised in {self.where()}:\n{trace.rstrip()}")


@functools.cache
def _say_once(message: str) -> None:
    logger.warning("%s", message)
