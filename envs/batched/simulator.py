"""One interface to a Gymnasium `VectorEnv` in any autoreset mode, and to an envpool one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces as gs
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers

from rollyard.core.errors import EnvError, InputError
from rollyard.core.protocols import Array, State
from rollyard.envs.batched.final_observations import FinalObservationCheck
from rollyard.envs.portable.unseeded_state import offers_state

_NORMALIZERS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}
_STATELESS = (wrappers.TransformAction, wrappers.TransformObservation, wrappers.TransformReward)
_CARTPOLE_STATE = ("state", "steps", "prev_done")
_ENVPOOL_SEEDS = 2**31 - 2**13  # it adds each environment's index, in 32 bits


class BatchStep(NamedTuple):
    """One step of a simulator. Observations are nested like their space, with `[env, ...]`."""

    observation: Any
    """Where an episode has ended, this is its true last observation."""
    reward: Array
    terminated: Array
    truncated: Array
    info: Any


class Simulator:
    """A built `VectorEnv`. Raises InputError if it cannot be used.

    It is seeded as a whole, since the environments of a batch may share one generator.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any], name: str) -> None:
        self._name = name
        self.layers: list[Any] = [env]
        """The wrappers, outermost first, and then the simulator itself."""
        while isinstance(self.layers[-1], VectorWrapper):
            self.layers.append(self.layers[-1].env)
        core = self.layers[-1]
        self.num_envs: int = env.num_envs
        self.observation_space, self.action_space = self._single_spaces()
        self._is_envpool = any(is_from_envpool(kind) for kind in type(core).__mro__)
        self._has_sub_envs = isinstance(core, SyncVectorEnv | AsyncVectorEnv)
        self.mode = self._autoreset_mode()
        is_known = len(self.layers) == 1 and (self._is_envpool or self._has_sub_envs)
        self.can_reset_some = is_known or self.mode is AutoresetMode.DISABLED
        """Whether `reset_mask` is obeyed. Others ignore it, and would reset every environment."""
        self._latest: Any = None
        wraps_finals = self.mode is AutoresetMode.SAME_STEP and len(self.layers) > 1
        self._final_check = FinalObservationCheck(core) if wraps_finals else None
        self._require_supported()

    @property
    def env(self) -> VectorEnv[Any, Any, Any]:
        outermost: VectorEnv[Any, Any, Any] = self.layers[0]
        return outermost

    def watched(self) -> list[Any]:
        """The layers, and those of the environments inside that are in this process."""
        found = list(self.layers)
        for env in self.layers[-1].envs if isinstance(self.layers[-1], SyncVectorEnv) else ():
            found.append(env)
            while found[-1] is not env.unwrapped:
                found.append(found[-1].env)
        return found

    def reset(self, seed: int) -> Any:
        if self._is_envpool:
            self._reseed_envpool(seed)
        observation, _ = self.env.reset(seed=None if self._is_envpool else seed)
        self._latest = self._copied(observation)
        return self._latest

    def step(self, actions: Any) -> BatchStep:
        """Takes actions that are nested like their space, with `[env, ...]`."""
        actions = map_leaves(np.copy, self.action_space, actions)
        observation, reward, terminated, truncated, info = self.env.step(actions)
        self._latest = observation = self._copied(observation)
        reward = self._column(reward, "reward", np.float64)
        terminated = self._column(terminated, "terminated", bool)
        truncated = self._column(truncated, "truncated", bool)
        if self.mode is AutoresetMode.SAME_STEP:
            if (ended := terminated | truncated).any():
                observation = self._with_final(observation, info, np.flatnonzero(ended))
        elif isinstance(info, Mapping) and np.any(info.get("_final_obs", "final_obs" in info)):
            raise EnvError(
                f"its autoreset_mode is {self.mode.name}, but info holds final_obs, as in SAME_STEP"
            )
        return BatchStep(observation, reward, terminated, truncated, info)

    def next_episodes(self, ended: Array, cut: Array) -> Any:
        """The observations to act on next, or None if the next step is spent on resetting.

        The masks mark the episodes that the simulator has ended, and those that the caller ends.
        """
        if self.mode is AutoresetMode.SAME_STEP:
            return self._reset_some(cut) if cut.any() else self._latest
        return self._reset_some(ended | cut) if self.can_reset_some else None

    def has_action_masks(self) -> bool:
        is_own = any(hasattr(layer, "action_masks") for layer in self.layers)
        return is_own or self._is_inside("action_masks")

    def can_save_state(self) -> bool:
        *outer, core = self.layers
        is_saved = offers_state(core) or type(core) is CartPoleVectorEnv
        return is_saved and all(offers_state(one) or type(one) in _STATELESS for one in outer)

    def get_state(self) -> State:
        random = self.layers[-1].np_random.bit_generator.state
        return {"layers": [_get_state(layer) for layer in self.layers], "random": random}

    def set_state(self, state: State) -> None:
        for layer, saved in reversed(list(zip(self.layers, state["layers"], strict=True))):
            if offers_state(layer):
                layer.set_state(saved)
            elif type(layer) is CartPoleVectorEnv:
                vars(layer).update({key: np.array(saved[key]) for key in _CARTPOLE_STATE})
        self.layers[-1].np_random.bit_generator.state = state["random"]

    def _reset_some(self, mask: Array) -> Any:
        observation, _ = self.env.reset(options={"reset_mask": mask.copy()})

        def merged(latest: Array, given: Any) -> Array:
            given, whole = np.asarray(given), latest.copy()
            if len(given) == self.num_envs and not np.array_equal(given[~mask], latest[~mask]):
                raise EnvError(
                    "reset(options={'reset_mask': mask}) changed the observations of environments "
                    "outside the mask. Reset only those inside, and return the others as they were"
                )
            whole[mask] = given[mask] if len(given) == self.num_envs else given  # as envpool's
            return whole

        return map_leaves(merged, self.observation_space, self._latest, observation)

    def _with_final(self, observation: Any, info: Any, rows: Array) -> Any:
        if not isinstance(info, Mapping) or (final := info.get("final_obs")) is None:
            raise EnvError(
                "its autoreset_mode is SAME_STEP, so a step that ends an episode must return the "
                "last observations in info['final_obs']"
            )
        if self._final_check:
            self._final_check.require_wrapped(observation, final)

        def replaced(leaf: Array, last: Any) -> Array:
            whole = leaf.copy()
            whole[rows] = last
            return whole

        space = self.observation_space
        if isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
            last = map_leaves(lambda *each: np.array(each), space, *(final[row] for row in rows))
        else:
            last = map_leaves(lambda leaf: np.asarray(leaf)[rows], space, final)
        return map_leaves(replaced, space, observation, last)

    def _copied(self, observation: Any) -> Any:
        def copied(leaf: Any) -> Array:
            if (array := np.asarray(leaf)).shape[:1] != (self.num_envs,):
                raise EnvError(
                    f"an observation has the shape {array.shape}, without a row for each of "
                    f"{self.num_envs} environments"
                )
            return array.copy()  # simulators reuse their buffers

        return map_leaves(copied, self.observation_space, observation)

    def _column(self, values: Any, name: str, dtype: type) -> Array:
        if (column := np.asarray(values)).size != self.num_envs:
            raise EnvError(f"{name} has the shape {column.shape}, and not ({self.num_envs},)")
        return column.astype(dtype).reshape(self.num_envs)

    def _reseed_envpool(self, seed: int) -> None:
        """A pool takes its seed only when it is made, so it is made again from its own spec."""
        old = self.layers[-1]
        config = old.spec.config._replace(seed=seed % _ENVPOOL_SEEDS, env_seed=[])
        self.layers[-1] = new = type(old)(type(old.spec)(config))
        vars(new).update({k: v for k, v in vars(old).items() if k.startswith("_render_")})
        if len(self.layers) > 1:
            self.layers[-2].env = new
        old.close()

    def _single_spaces(self) -> tuple[Any, Any]:
        try:
            return self.env.single_observation_space, self.env.single_action_space
        except AttributeError:
            raise self._refusal("needs single_observation_space and single_action_space.") from None

    def _autoreset_mode(self) -> AutoresetMode:
        if self._has_sub_envs:  # their metadata is one dict for all that are made from one class
            return AutoresetMode(self.layers[-1].autoreset_mode)
        try:
            return AutoresetMode(self.env.metadata.get("autoreset_mode"))
        except ValueError:
            raise self._refusal(
                "does not say when it resets an environment. Set its metadata['autoreset_mode'] to "
                "gymnasium.vector.AutoresetMode.NEXT_STEP, SAME_STEP or DISABLED."
            ) from None

    def _require_supported(self) -> None:
        core = self.layers[-1]
        if self._is_envpool and (core.is_async or core.config["max_num_players"] > 1):
            raise self._refusal("must step all environments at once. Remove its batch_size.")
        for attribute, wrapper in _NORMALIZERS.items():
            if self._is_inside(attribute) or any(
                attribute in vars(layer) for layer in self.layers[:-1]
            ):
                raise self._refusal(
                    f"has a {wrapper}, whose statistics no snapshot could hold. Remove it: the "
                    "agent normalises."
                )
        is_next_step = self.mode is AutoresetMode.NEXT_STEP
        if is_next_step and isinstance(core, AsyncVectorEnv) and not core.shared_memory:
            raise self._refusal(  # its workers forget a pending reset only with shared memory
                "would reset twice after an episode. Give it shared_memory=True, or the autoreset "
                "mode SAME_STEP or DISABLED."
            )

    def _is_inside(self, attribute: str) -> bool:
        return self._has_sub_envs and any(self.layers[-1].call("has_wrapper_attr", attribute))

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"env.id: the VectorEnv of {self._name} {problem}")


def is_from_envpool(definition: object) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] == "envpool"


def map_leaves(function: Callable[..., Any], space: gs.Space[Any], *values: Any) -> Any:
    """Applies a function to each leaf of values that are nested like `space`."""
    if isinstance(space, gs.Dict):
        parts = space.spaces.items()
        return {key: map_leaves(function, part, *(v[key] for v in values)) for key, part in parts}
    if isinstance(space, gs.Tuple):
        return tuple(map_leaves(function, s, *(v[i] for v in values)) for i, s in enumerate(space))
    return function(*values)


def info_column(step: BatchStep, key: str) -> Array:
    """An `info` entry's number for each environment, or NaN where the step did not report it."""
    if not isinstance(step.info, Mapping):
        raise EnvError(f"env.metrics needs info to be a dict, not a {type(step.info).__name__}")
    count, final = len(step.reward), step.info.get("final_info")
    try:
        column = _numbers(step.info, key, count)
        if isinstance(final, Mapping):  # the rest of `info` is then of the next episode's reset
            column = np.where(step.terminated | step.truncated, _numbers(final, key, count), column)
    except (TypeError, ValueError):
        raise EnvError(
            f"env.metrics needs a number for each environment in info[{key!r}]"
        ) from None
    return column


def _numbers(info: Mapping[str, Any], key: str, count: int) -> Array:
    """Gymnasium marks the environments that have reported `key` in the entry `_key`."""
    outer, _, inner = key.partition(".")
    if info.get(key) is not None:
        values = np.broadcast_to(np.asarray(info[key]).astype(np.float64).reshape(-1), count)
        return np.where(info.get(f"_{key}", True), values, np.nan)
    if isinstance(info.get(outer), Mapping):
        return np.where(info.get(f"_{outer}", True), _numbers(info[outer], inner, count), np.nan)
    return np.full(count, np.nan)


def _get_state(layer: Any) -> Any:
    if offers_state(layer):
        return layer.get_state()
    if type(layer) is CartPoleVectorEnv:
        return {key: np.array(getattr(layer, key)) for key in _CARTPOLE_STATE}
    return None
