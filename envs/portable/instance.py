"""One built environment with its wrappers, and what is learned about it while it runs."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import OrderEnforcing, TimeLimit

from ...core.errors import EnvError
from . import file_accesses, mistakes
from .action_rows import RowActions
from .builder import Env, EnvBuilder
from .joint_env import JointEnv, joint_env
from .mask_sources import MaskSetting, OutsideMasks, mask_sources, setting_for
from .nesting import CONTAINERS
from .normalizers import Meter, PassThroughCheck, normalized_values, without_normalizers
from .pettingzoo_apis import is_pettingzoo
from .seating import NO_PLAYERS, SeatSettings
from .source_files import Sources, find_sources
from .unseeded_state import GlobalDraws, attribute_checksums, has_unseeded_generator, offers_state

_SLOW_BUILD_SECONDS = 0.5
_ALWAYS_USED = ("gymnasium", "numpy")
_STATELESS = tuple(
    getattr(gym.wrappers, name)
    for name in (
        "OrderEnforcing",
        "PassiveEnvChecker",
        "TransformAction",
        "TransformObservation",
        "TransformReward",
    )
    if hasattr(gym.wrappers, name)
)


class WrapperStack:
    """The wrappers, outermost first, and then the environment itself."""

    def __init__(self, env: gym.Env[Any, Any], kept: Sequence[str] = ()) -> None:
        """`self.env` is `env` without its normalising wrappers, but for the `kept` ones."""
        try:
            self.env, self.removed, self._meter = without_normalizers(env, kept)
        except BaseException:
            env.close()
            raise
        layers: list[Any] = [self.env]
        while isinstance(layers[-1], gym.Wrapper):
            layers.append(layers[-1].env)
        self.all = [layer for layer in layers if not isinstance(layer, (Meter, PassThroughCheck))]
        self.kept = normalized_values(self.all)
        self.joint = layers[-1] if isinstance(layers[-1], JointEnv) else None

    def metered_reward(self) -> float:
        """The rewards below a `NormalizeReward` that was kept, since the last call."""
        assert self._meter
        return self._meter.take_reward()

    def tasks(self) -> int | None:
        counts = (getattr(layer, "task_count", None) for layer in self.all)
        return next((int(n) for n in counts if isinstance(n, (int, np.integer)) and n > 0), None)

    def time_limit(self) -> int | None:
        timers = [layer for layer in self.all if isinstance(layer, TimeLimit)]
        return min((timer._max_episode_steps for timer in timers), default=None)

    def resets_wholly(self) -> bool:
        """True for Gymnasium's classic control tasks, whose reset is known to leave no trace."""
        *wrappers, core = map(type, self.all)
        is_classic = core.__module__.startswith("gymnasium.envs.classic_control.")
        return is_classic and all(kind in (TimeLimit, OrderEnforcing) for kind in wrappers)

    def can_save_state(self) -> bool:
        """False if a layer has no `get_state` and may have state, as a frame stack has."""
        return all(
            offers_state(layer) or isinstance(layer, (TimeLimit, *_STATELESS)) for layer in self.all
        )

    def get_state(self) -> dict[str, Any]:
        # Few authors would think of the generator that `reset(seed=...)` made, so it is saved here.
        return {
            "layers": [_get(layer) for layer in self.all],
            "random": self.env.unwrapped.np_random.bit_generator.state,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        if len(state["layers"]) != len(self.all):
            raise ValueError("the state was saved with other wrappers")
        for layer, saved in reversed(list(zip(self.all, state["layers"]))):
            if offers_state(layer):
                layer.set_state(saved)
            elif isinstance(layer, TimeLimit):
                layer._elapsed_steps = saved
        self.env.unwrapped.np_random.bit_generator.state = state["random"]


def _get(layer: Any) -> Any:
    if offers_state(layer):
        return layer.get_state()
    return layer._elapsed_steps if isinstance(layer, TimeLimit) else None


def accesses_of(log: file_accesses.AccessLog, sources: Sources) -> file_accesses.Accesses:
    """The files and libraries that an environment, and the modules that it names, have used."""
    logs = [log, *map(file_accesses.log_of, sources.named)]
    report = file_accesses.merged(one.report(map(str, sources.files.values())) for one in logs)
    report["libraries"] = sorted({*report["libraries"], *sources.libraries, *_ALWAYS_USED})
    return report


def _adapted(layers: WrapperStack, action_mask: MaskSetting) -> Env:
    """The environment, which takes each action as an array and gives all its masks as it steps."""
    env: Env = layers.env
    if action_mask and not layers.joint:
        sources = mask_sources(action_mask, env.observation_space, env.action_space)
        if outside := [source for source in sources if source.is_outside]:
            env = OutsideMasks(env, outside, layers.all)
    return RowActions(env) if isinstance(getattr(env, "action_space", None), CONTAINERS) else env


class Instance:
    """Builds an environment, and watches its files, attributes and generators as it is called."""

    _first_reset: tuple[dict[str, Any], dict[str, int]] | None
    """The first reset's keywords and, if building is slow, the attributes after that reset."""

    def __init__(
        self,
        builder: EnvBuilder,
        arguments: Sequence[dict[str, Any]],
        limit: int | None,
        render: bool,
        kept: Sequence[str] = (),
        action_mask: MaskSetting = None,
        seats: SeatSettings = NO_PLAYERS,
    ) -> None:
        self._builder, self._arguments, self._seats = builder, arguments, seats
        self._limit, self._renders = limit, render
        self._kept_normalizers, self._configured_mask = kept, action_mask
        self._log = file_accesses.log_of(builder.name, arguments)
        self._draws = GlobalDraws()
        self._build()

    def reset(self, keywords: dict[str, Any]) -> Any:
        observation, info = self._draws.reset(
            lambda: self._log.call(lambda given: self.env.reset(**given), keywords)
        )
        if self._first_reset is None:
            if not (info is None or isinstance(info, Mapping)):  # an observation of two entries
                raise EnvError(mistakes.wrong_reset(self.layers.all))
            self._first_reset = (keywords, self._attributes() if self._is_slow else {})
        return observation

    @property
    def has_been_reset(self) -> bool:
        return self._first_reset is not None

    def step(self, action: Any) -> Any:
        if self._draws.steps_to_watch:
            return self._draws.step(functools.partial(self._log.call, self.env.step, action))
        return self._log.call(self.env.step, action)

    def renew(self) -> str | None:
        """Makes the environment as it was before its first episode, by building it again.

        One that is slow to build is kept if its first reset, repeated, leaves every attribute as
        it did then. If an attribute prevents that, its name is returned.
        """
        if self._first_reset is None or self.layers.resets_wholly():
            return None
        keywords, before = self._first_reset
        kept = []
        if self._is_slow:
            self.reset(keywords)
            after = self._attributes()
            if not (kept := [name for name in before if before[name] != after.get(name)]):
                return None
        self.close()
        self._build()
        return next(iter(kept), None)

    def changed_attributes(self) -> dict[str, int]:
        """The checksums of the attributes that are no longer as they were built."""
        return dict(self._attributes().items() - self._as_built.items())

    def draws_unseeded(self) -> bool:
        """Whether the environment has drawn from a generator that no reset seeds."""
        return self._draws.seen or has_unseeded_generator(self.layers.all)

    def accesses(self) -> file_accesses.Accesses:
        return accesses_of(self._log, self._sources)

    def outdated_files(self) -> list[str]:
        return self._log.outdated()

    def close(self) -> None:
        self._log.call(lambda env: env.close(), self.env)

    @functools.cached_property
    def _sources(self) -> Sources:
        return find_sources(self._builder)

    def _build(self) -> None:
        start = time.monotonic()
        arguments = copy.deepcopy(self._arguments)  # which the environment may change
        built = self._draws.build(lambda: self._log.build(self._gymnasium_env, arguments))
        self.layers = WrapperStack(built, self._kept_normalizers)
        joint, configured = self.layers.joint, self._configured_mask
        self.action_mask = joint.action_mask if joint else setting_for(configured, self.layers.all)
        try:
            self.env = _adapted(self.layers, self.action_mask)
        except BaseException:
            self.layers.env.close()
            raise
        self._is_slow = time.monotonic() - start > _SLOW_BUILD_SECONDS
        self._as_built = self._attributes()
        self._first_reset = None

    def _gymnasium_env(self, arguments: Sequence[dict[str, Any]]) -> Env:
        env = self._builder.build(arguments, self._limit, self._renders)
        if is_pettingzoo(env):
            return joint_env(env, self._seats, self._configured_mask, self._limit)
        return env

    def _attributes(self) -> dict[str, int]:
        return attribute_checksums(self.layers.all)
