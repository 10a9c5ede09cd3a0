"""Takes Gymnasium's `NormalizeObservation` and `NormalizeReward` out of an environment.

Their running statistics are in no checkpoint or snapshot, and a normalised reward is not the
environment's own. So the environment gives raw values, and the agent normalises them.
"""

from __future__ import annotations

import copy
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ...core.errors import InputError

OBSERVATION, REWARD = "observation", "reward"
_NORMALIZERS = {OBSERVATION: "NormalizeObservation", REWARD: "NormalizeReward"}
_LEAST_CLIP = 3  # standard deviations; a narrower clip changes ordinary values too
_METHODS = ("step", "reset", OBSERVATION, REWARD, "normalize")
# Gymnasium's wrappers that do the same whatever the scale of the values.
_INDIFFERENT = (
    *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Autoreset", "AutoResetWrapper"),
    *("RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering"),
    *("FlattenObservation", "ReshapeObservation", "TimeAwareObservation", "FrameStack"),
    *("FrameStackObservation", "StickyAction", "NormalizeObservation", "NormalizeReward"),
)


class Meter(gym.Wrapper):  # type: ignore[type-arg]
    """Remembers the last observation that passes through it, and adds up the rewards."""

    observation: Any = None
    _total = 0.0

    def reset(self, **keywords: Any) -> Any:
        outcome = self.env.reset(**keywords)
        self.observation = copy.copy(outcome[0])
        return outcome

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self.observation = copy.copy(outcome[0])
        reward = outcome[1]
        self._total += float(np.asarray(reward).item())
        return outcome

    def take_reward(self) -> float:
        """The sum of the rewards since the last call."""
        total, self._total = self._total, 0.0
        return total


class PassThroughCheck(gym.Wrapper):  # type: ignore[type-arg]
    """Checks that a wrapper which was written for a normalised value leaves the raw one alone.

    Only playing can tell a wrapper that adds to `info` or ends episodes from one that rescales.
    """

    def __init__(self, env: Any, wrapper: Any, value: str) -> None:
        """`env` is the wrapper, or the check of its other value."""
        super().__init__(env)
        self._wrapper, self._value = wrapper, value
        self._meter = wrapper.env = Meter(wrapper.env)

    def reset(self, **keywords: Any) -> Any:
        outcome = self.env.reset(**keywords)
        self._meter.take_reward()
        if self._value == OBSERVATION:
            self._require_same(outcome[0], self._meter.observation)
        return outcome

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        if self._value == OBSERVATION:
            self._require_same(outcome[0], self._meter.observation)
        else:
            self._require_same(outcome[1], self._meter.take_reward())
        return outcome

    def _require_same(self, found: Any, given: Any) -> None:
        if not (np.array_equal(found, given) or _is_close(found, given)):
            raise _misplaced(self._wrapper, self._value)


class Unwrapped(NamedTuple):
    env: Any
    removed: dict[str, list[str]]
    """The names of the wrappers that were taken out, for `OBSERVATION` and `REWARD`."""
    meter: Meter | None
    """The meter below a `NormalizeReward` that was kept, if there is one."""


def without_normalizers(env: Any, kept: Sequence[str]) -> Unwrapped:
    """Removes each normaliser and the clips above it, except those of the `kept` values.

    Raises InputError for a wrapper that would do something else on raw values.
    """
    wrappers: list[Any] = []
    while isinstance(env, gym.Wrapper):
        wrappers.insert(0, env)
        env = env.env
    removed: dict[str, list[str]] = {}
    meter = None
    for wrapper in wrappers:
        if wrapper.env is not env:
            wrapper.env = env
        if value := next((v for v in _NORMALIZERS if _is_removed(wrapper, v, kept, removed)), None):
            removed.setdefault(value, []).append(type(wrapper).__name__)
            continue
        if meter is None and _normalizer_class(wrapper, REWARD):
            meter = wrapper.env = Meter(env)
        env = wrapper
        for value in removed:
            if not _ignores_scale(wrapper, value):
                env = PassThroughCheck(env, wrapper, value)
    return Unwrapped(env, removed, meter)


def normalized_values(wrappers: Sequence[Any]) -> list[str]:
    """Which of `OBSERVATION` and `REWARD` the wrappers normalise."""
    return [value for value in _NORMALIZERS if any(_normalizer_class(w, value) for w in wrappers)]


def _is_removed(wrapper: Any, value: str, kept: Sequence[str], removed: Container[str]) -> bool:
    """Whether the wrapper normalises the value, or clips it after one that was `removed`."""
    if value in kept:
        return False
    if base := _normalizer_class(wrapper, value):
        if _overrides(wrapper, base) and not _only_normalizes(wrapper, base):
            raise InputError(
                f"The wrapper {type(wrapper).__name__} does more than Gymnasium's "
                f"{base.__name__}, which Rollyard takes out so that the agent normalises instead. "
                f"Move the rest into a wrapper of its own, applied before {base.__name__}."
            )
        return True
    is_transform = _is_plain(wrapper, _wrapper_class(value)) and not _ignores_scale(wrapper, value)
    if value not in removed or not is_transform:
        return False
    if not _only_clips(wrapper, value):
        raise _misplaced(wrapper, value)
    return True


def _misplaced(wrapper: Any, value: str) -> InputError:
    name, normalizer = type(wrapper).__name__, _NORMALIZERS[value]
    return InputError(
        f"The wrapper {name} changes the {value} after {normalizer}, which Rollyard takes out so "
        f"that the agent normalises instead. Apply {name} before {normalizer}, or remove it."
    )


def _gymnasiums_class(wrapper: Any) -> type:
    """The wrapper's class, or the nearest of its bases, that Gymnasium defines."""
    return next(kind for kind in type(wrapper).__mro__ if kind.__module__.startswith("gymnasium."))


def _normalizer_class(wrapper: Any, value: str) -> type | None:
    kind = _gymnasiums_class(wrapper)
    return kind if kind.__name__.startswith(_NORMALIZERS[value]) else None


def _overrides(wrapper: Any, base: type, methods: Sequence[str] = _METHODS) -> bool:
    return any(getattr(type(wrapper), m, None) is not getattr(base, m, None) for m in methods)


def _is_plain(wrapper: Any, base: type) -> bool:
    return isinstance(wrapper, base) and not _overrides(wrapper, base, ("step", "reset"))


def _ignores_scale(wrapper: Any, value: str) -> bool:
    other = REWARD if value == OBSERVATION else OBSERVATION
    if _normalizer_class(wrapper, other):
        return True
    bases = (gym.Wrapper, gym.ActionWrapper, _wrapper_class(other))
    if any(_is_plain(wrapper, base) for base in bases):
        return True
    kind = _gymnasiums_class(wrapper)
    if value == OBSERVATION and vars(wrapper).get("padding_type", "reset") != "reset":
        return False  # a frame stack that pads with a fixed value
    return kind.__name__ in _INDIFFERENT and not _overrides(wrapper, kind)


def _wrapper_class(value: str) -> type:
    return gym.ObservationWrapper if value == OBSERVATION else gym.RewardWrapper


def _only_clips(wrapper: Any, value: str) -> bool:
    """Tries the wrapper's function on values from tiny to huge."""
    sizes = np.geomspace(1e-3, 1e4, 57)
    try:
        shape = wrapper.env.observation_space.shape if value == OBSERVATION else ()
        given = np.random.default_rng(0).permuted(
            np.multiply.outer([0, *sizes, *-sizes], np.ones(shape)), axis=0
        )
        return _is_clipped(np.array([getattr(wrapper, value)(x.copy()) for x in given]), given)
    except Exception:  # a clip takes any number
        return False


def _is_clipped(found: Any, given: Any) -> bool:
    low, high = min(found.min(), -_LEAST_CLIP), max(found.max(), _LEAST_CLIP)
    return _is_close(found, given.clip(low, high))


def _is_close(found: Any, given: Any) -> bool:
    return np.shape(found) == np.shape(given) and np.allclose(found, given, 1e-4, 1e-6)


def _only_normalizes(wrapper: Any, base: type) -> bool:
    """Whether a subclass gives what Gymnasium's own class does, but for a clip."""
    try:
        found, wanted = (_outputs(wrapper, kind) for kind in (type(wrapper), base))
        return all(map(_is_clipped, found, wanted))
    except Exception:  # it needs more of the environment than its observations and rewards
        return False


def _outputs(wrapper: Any, kind: type) -> list[Any]:
    """What a copy of the wrapper, as that class, makes of an episode of random numbers."""
    twin: Any = object.__new__(kind)
    vars(twin).update(copy.deepcopy({**vars(wrapper), "env": None}))
    twin.env = _Noise(wrapper.env)
    first = twin.reset(seed=0)[0]
    steps = [twin.step(twin.env.action_space.sample())[:4] for _ in range(50)]
    observations, *others = zip(*steps)
    return [np.array(column, float) for column in ([first, *observations], *others)]


class _Noise(gym.Env):  # type: ignore[type-arg]
    """Random observations and rewards, in another environment's spaces."""

    def __init__(self, like: Any) -> None:
        self.observation_space = like.observation_space
        self.action_space = copy.deepcopy(like.action_space)
        self._rng = np.random.default_rng(0)

    def reset(self, **_: Any) -> Any:
        return self._rng.normal(size=self.observation_space.shape or ()), {}

    def step(self, action: Any) -> Any:
        return self.reset()[0], self._rng.normal(), False, False, {}
