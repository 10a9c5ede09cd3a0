"""Finds the state of an environment that its seed does not determine.

Checksums of its attributes show state that outlives an episode. Watching random generators shows
draws that no reset seeds, which a replay would notice only if they altered a recorded step.
"""

from __future__ import annotations

import ast
import collections
import functools
import inspect
import random
import re
import sys
import textwrap
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from . import python_source

T = TypeVar("T")
_WATCHED_STEPS = 1000
_TRACED_SECONDS = 10.0  # of the processor, since tracing slows a step in Python severalfold
_SYSTEM_ENTROPY = range(2**100, 2**128)  # what NumPy takes when it is given no seed
_DEPTH = 3
_MOST_ITEMS = 4096
_OF_THE_PROCESS = re.compile(r"(^|_)(pid|port|fd|uuid)$", re.IGNORECASE)
_OF_THE_CLOCK = re.compile(r"time|clock|started|^_?t0$", re.IGNORECASE)
_A_COUNT = re.compile(r"step|(^|_)times(_|$)", re.IGNORECASE)
_LOGGING = re.compile(r"print|debug|info|warn|log|write|add_scalar")


def attribute_checksums(layers: Iterable[Any]) -> dict[str, int]:
    """Checksums, by dotted name, of the numbers, arrays and generators that the layers read."""
    found: dict[str, int] = {}
    for layer in with_simulators(layers):
        found.update(_checksums(layer, type(layer).__name__, frozenset(), _DEPTH))
    return found


def module_checksums(modules: Sequence[ModuleType]) -> dict[str, int]:
    """Checksums of the modules' variables, and of the attributes of their classes and objects."""
    owners: dict[str, Any] = {module.__name__: module for module in modules}
    names = set(owners)
    for module in modules:
        for key, value in vars(module).items():
            kind = value if isinstance(value, type) else type(value)
            if kind.__module__ in names or kind is SimpleNamespace:
                owners[f"{module.__name__}.{key}"] = value
    return {
        f"{name}.{key}": zlib.crc32(_as_bytes(value, _DEPTH) or b"")
        for name, owner in owners.items()
        for key, value in getattr(owner, "__dict__", {}).items()
        if not key.startswith("__")
    }


def offers_state(layer: object) -> bool:
    return hasattr(type(layer), "get_state") and hasattr(type(layer), "set_state")


def with_simulators(layers: Iterable[Any]) -> list[Any]:
    """The layers, and those of a batched or PettingZoo environment that the last stands for."""
    layers = list(layers)
    return [*layers, *getattr(layers[-1], "simulator_layers", ())] if layers else []


def _checksums(owner: Any, path: str, read: frozenset[str], depth: int) -> Iterator[Any]:
    classes = [kind for kind in type(owner).__mro__ if _is_the_users(kind)]
    if not classes or not depth:
        return
    read = read.union(*map(_attributes_read, classes))
    attributes = {key: value for kind in reversed(classes) for key, value in vars(kind).items()}
    attributes.update(getattr(owner, "__dict__", {}))
    for key, value in attributes.items():
        if key in read and key != "env" and not _differs_between_processes(key, value):
            if (data := _as_bytes(value, _DEPTH)) is not None:
                yield f"{path}.{key}", zlib.crc32(data)
            else:
                yield from _checksums(value, f"{path}.{key}", read, depth - 1)


def _differs_between_processes(key: str, value: Any) -> bool:
    """True for a `pid` or a `start_time`, and false for a whole number `total_timesteps`."""
    is_count = isinstance(value, (int, np.integer)) and _A_COUNT.search(key)
    return bool(_OF_THE_PROCESS.search(key) or (_OF_THE_CLOCK.search(key) and not is_count))


def _as_bytes(value: Any, depth: int) -> bytes | None:
    """The value as bytes, or None for anything that is not small, plain data."""
    if value is None or isinstance(value, (int, float, np.number, np.bool_)):
        return repr(value).encode()
    if isinstance(value, str):  # a word, unlike a path or an id
        return value.encode() if re.fullmatch(r"[A-Za-z_ -]+\d{0,3}", value) else None
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.dtype.kind in "biuf" and value.size <= _MOST_ITEMS else None
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state).encode()
    if isinstance(value, (dict, list, tuple, collections.deque)) and depth:
        if len(value) > _MOST_ITEMS:
            return repr(len(value)).encode()
        items = value.values() if isinstance(value, dict) else value
        return b"[%b]" % b",".join(_as_bytes(item, depth - 1) or b"" for item in items)
    return None


def _is_the_users(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    if package in ("gymnasium", "numpy", "rollyard", "builtins", "typing", "abc"):
        return False
    source = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return "-packages/" in source or not source.startswith(sys.base_prefix + "/lib")


@functools.cache
def _attributes_read(kind: type) -> frozenset[str]:
    """The attributes that a class reads. A counter that is only raised or logged is not one."""
    try:
        source = textwrap.dedent(python_source.source_of(kind))
        return frozenset(_loads(python_source.parse(source)))
    except (OSError, TypeError, SyntaxError):  # as for a class in a notebook
        codes = [value.__code__ for value in vars(kind).values() if inspect.isfunction(value)]
        return frozenset(name for code in codes for name in code.co_names)


def _loads(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        called = node.value.func
        name = getattr(called, "attr", None) or getattr(called, "id", "")
        if _LOGGING.match(name):
            return
        if name in ("append", "extend"):  # which reads its arguments, and not the list
            node = ast.Tuple(node.value.args)
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        yield node.attr
    for child in ast.iter_child_nodes(node):
        yield from _loads(child)


class _Position(NamedTuple):
    """The position of a Mersenne Twister. A seed changes `block`, as does every 624th draw."""

    block: int
    drawn: int

    def follows(self, earlier: _Position) -> bool:
        return self.block == earlier.block and self.drawn > earlier.drawn


class GlobalDraws:
    """Watches NumPy's global generator between resets, and Python's during the first steps.

    A generator that a reset seeds is left to the comparison of two episodes. Prefect's threads draw
    from Python's too, so once that has moved, calls are traced to see whether they draw themselves.
    """

    _drawing_builds = 0
    """The builds in this process that have moved NumPy's generator, which environments share."""

    def __init__(self) -> None:
        self.steps_to_watch = _WATCHED_STEPS
        self._resets, self._traced_seconds = 0, 0.0
        self._has_drawn_from_numpy = self._has_drawn_from_python = False
        self._has_python_moved = self._is_python_seeded = False
        self._numpy: _Position | None = None
        self._builds_seen = 0

    @property
    def seen(self) -> bool:
        return self._has_drawn_from_numpy or self._has_drawn_from_python

    def seen_since_reset(self) -> bool:
        """Like `seen`, for a simulator that is reset only once. Any draw from NumPy's counts."""
        is_comparable = self._builds_seen == GlobalDraws._drawing_builds
        now = _numpy_position()
        self._has_drawn_from_numpy |= is_comparable and self._numpy not in (None, now)
        self._numpy, self._builds_seen = now, GlobalDraws._drawing_builds
        return self.seen

    def build(self, build: Callable[[], T]) -> T:
        """A constructor may draw, which is no fault. No environment compares across such a draw."""
        before = _numpy_position()
        built = build()
        GlobalDraws._drawing_builds += _numpy_position() != before
        self._numpy, self._resets = None, 0
        return built

    def reset(self, reset: Callable[[], T]) -> T:
        self._resets += 1
        if self._resets > 3 and self._resets % 16 and not self.steps_to_watch:
            return reset()
        numpy = _numpy_position()
        if self.steps_to_watch:
            outcome, self._is_python_seeded = self._watch_python(reset)
        else:
            outcome = reset()
        numpy_after = _numpy_position()
        is_comparable = self._builds_seen == GlobalDraws._drawing_builds
        has_moved = is_comparable and self._numpy not in (None, numpy) and numpy == numpy_after
        self._has_drawn_from_numpy |= has_moved or numpy_after.follows(numpy)
        self._numpy, self._builds_seen = numpy_after, GlobalDraws._drawing_builds
        return outcome

    def step(self, step: Callable[[], T]) -> T:
        """Watches one step. Call it only while there are `steps_to_watch`."""
        self.steps_to_watch -= 1
        if self._is_python_seeded or self._traced_seconds > _TRACED_SECONDS:
            return step()
        return self._watch_python(step)[0]

    def _watch_python(self, call: Callable[[], T]) -> tuple[T, bool]:
        """Returns the call's result, and whether it may have seeded Python's generator."""
        before = _python_position()
        if self._has_python_moved and not self._has_drawn_from_python:
            start = time.thread_time()
            outcome, uses_random = _trace_random(call)
            self._traced_seconds += time.thread_time() - start
        else:
            outcome, uses_random = call(), False
        if (after := _python_position()).follows(before):
            self._has_python_moved = True
            self._has_drawn_from_python |= uses_random
        return outcome, after.block != before.block


def watching_global_draws(call: Callable[[], T]) -> tuple[T, bool]:
    """Returns the call's result, and whether it used NumPy's or Python's global generator."""
    numpy, python = _numpy_position(), _python_position()
    outcome, uses_random = _trace_random(call)
    return outcome, numpy != _numpy_position() or (uses_random and python != _python_position())


def _trace_random(call: Callable[[], T]) -> tuple[T, bool]:
    """Returns the call's result, and whether this thread may have used `random` meanwhile."""
    if sys.getprofile():  # a profiler could not be put back
        return call(), True
    generator, uses = random.random.__self__, []  # type: ignore[attr-defined]

    def note(_frame: Any, event: str, function: Any) -> None:
        if event == "c_call" and getattr(function, "__self__", None) is generator:
            uses.append(function)

    sys.setprofile(note)
    try:
        return call(), bool(uses)
    finally:
        sys.setprofile(None)


def has_unseeded_generator(layers: Iterable[Any]) -> bool:
    """Whether an attribute is a NumPy generator that was made without a seed, and has been used."""
    for value in (value for layer in with_simulators(layers) for value in vars(layer).values()):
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
