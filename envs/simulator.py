"""One environment, checked at every step, with a record of the episode in progress."""

import math
import traceback
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rollyard.core.errors import EnvError, NonFiniteError, RollyardError
from rollyard.core.protocols import Array, Arrays, Outcome, State
from rollyard.envs import variables
from rollyard.envs.factory import Factory, layers
from rollyard.envs.info import InfoTally
from rollyard.envs.spaces import Spaces
from rollyard.envs.states import can_save_state, get_state, set_state


class Step(NamedTuple):
    observation: Arrays
    reward: float
    terminated: bool
    truncated: bool
    frames: int


class Simulator:
    """Everything that a lane can be asked to do, wherever the lane runs."""

    def __init__(self, factory: Factory, render: bool = False) -> None:
        self._config = config = factory.config
        self._env = env = factory.build(render=render)
        observation, action = (getattr(env, f"{k}_space", None) for k in ("observation", "action"))
        self._spaces = Spaces(observation, action, config.action_mask)  # type: ignore[arg-type]
        self._by_state = config.restore == "auto" and can_save_state(env)
        self._begin(seed=0)

    def spaces(self) -> Spaces:
        return self._spaces

    def time_limit(self) -> int | None:
        """The frames after which a wrapper is certain to end an episode, if one does."""
        timers = [layer for layer in layers(self._env) if isinstance(layer, gym.wrappers.TimeLimit)]
        return min((timer._max_episode_steps for timer in timers), default=None)

    def reset(self, seed: int) -> Arrays:
        self._begin(seed)
        try:
            observation, _ = self._env.reset(seed=seed)
            return self._observe(observation, over=False)
        except Exception as error:
            raise self._explained(error) from None

    def step(self, action: Array) -> Step:
        """Hold an action of the environment's own space for `action_repeat` frames."""
        self._length += 1
        if self._length <= self._config.replay_limit:
            self._actions += action.tobytes()
        total, before = 0.0, self._frames
        try:
            for _ in range(self._config.action_repeat):
                self._frames += 1
                given = action.copy() if action.ndim else action  # it may be changed in place
                observation, reward, terminated, truncated, info = self._env.step(given)
                total += _number(reward)
                if self._info:
                    self._info.add(info)
                if terminated or truncated:
                    break
            if not math.isfinite(total):
                raise NonFiniteError(f"the reward is {total}")
            self._reward += total
            leaves = self._observe(observation, over=terminated or truncated)
            return Step(leaves, total, bool(terminated), bool(truncated), self._frames - before)
        except Exception as error:
            raise self._explained(error) from None

    def outcome(self) -> Outcome:
        metrics = self._info.reduced() if self._info else {}
        return Outcome(seed=self._seed, reward=self._reward, frames=self._frames, metrics=metrics)

    def render(self) -> tuple[Array | None, float]:
        """The picture, if the environment draws one, and how many make a second."""
        rate = (self._env.metadata.get("render_fps") or 30) / self._config.action_repeat
        if self._env.render_mode != "rgb_array":
            return None, rate
        picture = self._guarded(self._env.render)
        return None if picture is None else np.asarray(picture), rate

    def save(self) -> State:
        """All that `restore` needs to bring the episode in progress back."""
        return {
            "seed": self._seed,
            "length": self._length,
            "frames": self._frames,
            "reward": self._reward,
            "digest": self._digest,
            "info": self._info.state() if self._info else {},
            "actions": np.frombuffer(bytes(self._actions), np.uint8),
            "env": self._guarded(lambda: get_state(self._env)) if self._by_state else None,
        }

    def restore(self, saved: State) -> str | None:
        """Bring a saved episode back. Returns None, or the reason why that did not work."""
        if self._config.restore == "reset":
            return "env.restore is reset"
        self.reset(saved["seed"])
        if self._by_state and saved["env"] is not None:
            self._guarded(lambda: set_state(self._env, saved["env"]))
            self._length, self._frames = saved["length"], saved["frames"]
            self._reward, self._digest = saved["reward"], saved["digest"]
            self._actions = bytearray(saved["actions"].tobytes())
            if self._info:
                self._info.load(saved["info"])
            return None
        return self._replay(saved)

    def close(self) -> None:
        self._env.close()

    def _replay(self, saved: State) -> str | None:
        space = self._spaces.action
        actions = np.frombuffer(saved["actions"].tobytes(), space.dtype)
        actions = actions.reshape(-1, *space.shape or ())
        if len(actions) < saved["length"]:
            return "an episode was longer than env.replay_limit"
        mismatch = "the environment did not repeat an episode from its seed and actions"
        try:
            steps = (self.step(action) for action in actions)
            ended = any(step.terminated or step.truncated for step in steps)
        except EnvError:  # in an episode that went another way, an old action may be illegal
            return mismatch
        same = (self._digest, self._reward) == (saved["digest"], saved["reward"])
        return None if same and not ended else mismatch

    def _begin(self, seed: int) -> None:
        self._seed = seed
        self._length = self._frames = self._digest = 0
        self._reward = 0.0
        self._actions = bytearray()
        self._info = InfoTally(self._config.metrics) if self._config.metrics else None

    def _observe(self, observation: Any, over: bool) -> Arrays:
        leaves = {}
        for leaf in self._spaces.leaves:
            leaves[leaf.name] = value = leaf.read(observation)
            self._digest = zlib.crc32(value.tobytes(), self._digest)
        if self._spaces.mask and not over:
            self._spaces.require_an_action(leaves)
        return leaves

    def _guarded(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except Exception as error:
            raise self._explained(error) from None

    def _explained(self, error: Exception) -> RollyardError:
        where = f"{self._config.id}, at frame {self._frames} of the episode with seed {self._seed}"
        if isinstance(error, EnvError | NonFiniteError):
            return type(error)(f"In {where}: {error}.")
        if isinstance(error, RollyardError):
            return error
        trace = variables.redact("".join(traceback.format_exception(error)), self._config)
        return EnvError(f"The environment raised in {where}:\n{trace.rstrip()}")


def _number(reward: Any) -> float:
    return float(reward.item() if isinstance(reward, np.ndarray) else reward)
