"""Noticing that an environment draws from a generator which its resets do not seed.

A replay shows such a draw only if it alters a recorded step, which a rare event may never do.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")
_WATCHED_STEPS = 1000
_ENOUGH_DRAWS = 3  # another thread may draw from `random` during a step
_SYSTEM_ENTROPY = range(2**100, 2**128)  # what NumPy takes when it is given no seed


class _Position(NamedTuple):
    """Of a Mersenne Twister. A seed changes `block`, and so does every 624th draw."""

    block: int
    drawn: int

    def follows(self, earlier: _Position) -> bool:
        return self.block == earlier.block and self.drawn > earlier.drawn


class GlobalDraws:
    """Watches NumPy's global generator between resets, and Python's during the first steps.

    A generator that a reset seeds is left to the comparison of two episodes.
    """

    def __init__(self) -> None:
        self.steps_to_watch = _WATCHED_STEPS
        self._resets = self._python_draws = 0
        self._has_drawn_from_numpy = self._is_python_seeded = False
        self._numpy: _Position | None = None

    @property
    def seen(self) -> bool:
        return self._has_drawn_from_numpy or self._python_draws >= _ENOUGH_DRAWS

    def rebuilt(self) -> None:
        """The environment's constructor may have drawn, which is no fault."""
        self._numpy, self._resets = None, 0

    def reset(self, reset: Callable[[], T]) -> T:
        self._resets += 1
        if self._resets > 3 and self._resets % 16 and not self.steps_to_watch:
            return reset()
        numpy, python = _numpy_position(), _python_position()
        outcome = reset()
        numpy_after, python_after = _numpy_position(), _python_position()
        has_moved = self._numpy not in (None, numpy) and numpy == numpy_after
        self._has_drawn_from_numpy |= has_moved or numpy_after.follows(numpy)
        self._numpy = numpy_after
        if self.steps_to_watch:
            self._python_draws += python_after.follows(python)
            self._is_python_seeded = python_after.block != python.block
        return outcome

    def step(self, step: Callable[[], T]) -> T:
        """Call it while there are `steps_to_watch`."""
        self.steps_to_watch -= 1
        before = _python_position()
        outcome = step()
        self._python_draws += not self._is_python_seeded and _python_position().follows(before)
        return outcome


def has_unseeded_generator(layers: Iterable[Any]) -> bool:
    """Whether an attribute is a NumPy generator that was made without a seed, and has been used."""
    for value in (value for layer in layers for value in vars(layer).values()):
        if isinstance(value, (np.random.Generator, np.random.RandomState)):
            bits: Any = value._bit_generator  # type: ignore[union-attr]
            entropy = getattr(bits._seed_seq, "entropy", None)
            is_unseeded = type(entropy) is int and entropy in _SYSTEM_ENTROPY
            if is_unseeded and repr(bits.state) != repr(type(bits)(bits._seed_seq).state):
                return True
    return False


def _numpy_position() -> _Position:
    _, key, drawn, *_ = np.random.get_state()
    return _Position(int(key[1]), int(drawn))


def _python_position() -> _Position:
    state = random.getstate()[1]
    return _Position(state[1], state[-1])
