"""The classes and functions of `__main__`, which is the running script or notebook.

No file says what they are: a cell may be edited and not run, or run and then deleted. So their
checksums are of the loaded objects, and other processes are sent a pickle of them.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import inspect
import pickle
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from ...core.secret_detection import always_names_a_secret, is_access_number, masked, words_of

MAIN = "__main__"
PREFIX = f"{MAIN}:"
_CONSTANTS = (type(None), type(...), bool, int, float, complex, str, bytes)
_STOPWATCH = re.compile(r"t_?0|tic|t_start|start(ed|_?time)?", re.IGNORECASE)
_PASSWORD = re.compile(r"passw|secret|(^|_)(pass|pwd?|pin)(_|$)")
_YEAR = 365 * 86400
_MOST_SEARCHED = 1000
"""How many of a variable's dicts, and of a dict's items, are searched for passwords."""
_received: list[bytes] = []


class MainCode:
    """Some definitions, and all that they use of `__main__`. Comments and file names are left out.

    A definition holds its code, and its defaults and class attributes that are constants. All
    other data that it uses is a variable.
    """

    def __init__(self, named: Mapping[str, Any]) -> None:
        self.variables: dict[str, Any] = {}
        self.imported: list[Any] = []
        """The modules that they use, and the classes and functions from those."""
        self.modules: set[str] = set()
        """The names of those modules, and of any that a function imports for itself."""
        self._texts: dict[str, set[str]] = defaultdict(set)
        self._assigned: set[str] = set()
        self._appended: set[str] = set()
        self._read: set[str] = set()
        self._seen: set[int] = set()
        self._pending: list[tuple[str, Any]] = []
        for name, value in named.items():
            self._texts[name].add(self._reference(name, value))
        for label, definition in self._pending:  # which grows
            describe = self._class if isinstance(definition, type) else self._function
            self._texts[label.partition(".")[0]].add(repr(describe(label, definition)))

    def checksums(self) -> dict[str, str]:
        """The checksum of each definition, by its name as `__main__:NAME`."""
        return {
            PREFIX + name: hashlib.sha256(repr(sorted(texts)).encode()).hexdigest()
            for name, texts in self._texts.items()
        }

    def variable_checksums(self) -> dict[str, str]:
        """Leaves out readings of a clock, and lists that the code only appends to."""
        return {
            PREFIX + name: _checksum_of({name: value})
            for name, value in self.variables.items()
            if name in self._read or name not in self._appended
            if not _is_a_clock_reading(name, value)
        }

    def assigned(self) -> set[str]:
        """The global variables that the code itself assigns to."""
        return {PREFIX + name for name in self._assigned}

    def numbers(self) -> set[str]:
        """The variables that hold only numbers, also in lists, dicts or arrays."""
        return {PREFIX + name for name, value in self.variables.items() if _holds_numbers(value)}

    def constants(self) -> set[str]:
        """The global variables that hold numbers, and that only the user changes."""
        return {
            PREFIX + name
            for name, value in self.variables.items()
            if _is_numeric(value) and name.isidentifier() and name not in self._assigned
        }

    def _reference(self, label: str, value: Any) -> str:
        """Follows a value, and returns what names it. That is nothing for a variable."""
        if isinstance(value, ModuleType):
            return self._import(value, value.__name__)
        if parts := _parts(value):
            return repr([self._setting(f"{label}.{key}", part) for key, part in parts.items()])
        if not isinstance(value, (type, FunctionType)):
            self.variables[label] = value
            if type(value).__module__ == MAIN:
                self._reference(label, type(value))
            return ""
        name, is_class = value.__qualname__, isinstance(value, type)
        if value.__module__ != MAIN and (is_class or "<locals>" not in name):
            return f"{self._import(value, value.__module__)}:{name}"
        if id(value) not in self._seen:
            self._seen.add(id(value))
            self._pending.append((value.__name__ if is_class else label, value))
        is_lambda = isinstance(value, FunctionType) and value.__name__ == "<lambda>"
        return _literal(value.__code__) if is_lambda else name  # type: ignore[union-attr]

    def _setting(self, label: str, value: Any) -> str:
        return _literal(value) if _is_constant(value) else self._reference(label, value)

    def _import(self, value: Any, module: str) -> str:
        self.imported.append(value)
        self.modules.add(str(module))
        return module

    def _class(self, label: str, kind: type) -> list[Any]:
        """An attribute that a method assigns to, such as a counter, is a variable."""
        methods = (x for x in _own_members(kind).values() if isinstance(x, FunctionType))
        assigned = {name for x in methods for name in _operands(x.__code__, "STORE_ATTR")}
        described = [kind.__qualname__, *(self._reference(label, base) for base in kind.__bases__)]
        for name, value in _own_members(kind).items():
            follow = self._reference if name in assigned else self._setting
            if text := follow(f"{label}.{name}", value):
                described.append(f"{name}={text}")
        return described

    def _function(self, label: str, function: FunctionType) -> list[Any]:
        """Of a library's wrapper around a function, only what it encloses counts."""
        code, scope = function.__code__, function.__globals__
        used = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            try:
                used[f"{label}.{name}"] = cell.cell_contents
            except ValueError:  # nothing has been assigned to it
                continue
        described: list[Any] = [function.__qualname__]
        if scope.get("__name__") == MAIN:
            names = sorted(set(_operands(code, "LOAD_GLOBAL", "LOAD_NAME")))
            used.update({name: scope[name] for name in names if name in scope and name[:2] != "__"})
            self.modules.update(_imports(code))
            self._assigned.update(_operands(code, "STORE_GLOBAL"))
            steps = list(_instructions(code))
            for one, following in zip(steps, steps[1:]):
                if one.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    is_log = type(scope.get(one.argval)) is list and _appends(following)
                    (self._appended if is_log else self._read).add(one.argval)
            positional = code.co_varnames[: code.co_argcount]
            defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ())))
            defaults.update(function.__kwdefaults__ or {})
            described.append(_literal(code))
            described += [self._setting(f"{label}.{key}", x) for key, x in defaults.items()]
        references = ((name, self._reference(name, value)) for name, value in used.items())
        return described + [(name.rpartition(".")[2], text) for name, text in references if text]


def is_from_main(definition: Any) -> bool:
    while isinstance(definition, functools.partial):
        definition = definition.func
    return getattr(definition, "__module__", None) == MAIN


def receive(pickled: bytes) -> None:
    """Keeps another process's definitions. Loading may run the user's code, so it has to wait."""
    _received.append(pickled)


def load_received() -> None:
    while _received:
        vars(sys.modules[MAIN]).update(pickle.loads(_received.pop()))


def _parts(value: Any) -> dict[str, Any]:
    """The functions and arguments that a partial, a method or a decorator's object is made of."""
    if isinstance(value, functools.partial):
        return {
            "func": value.func,
            **{str(i): x for i, x in enumerate(value.args)},
        } | value.keywords
    if isinstance(value, MethodType):
        return {"func": value.__func__, "self": value.__self__}
    if isinstance(value, (staticmethod, classmethod)):
        return {"func": value.__func__}
    if isinstance(value, functools.cached_property):
        return {"func": value.func}
    if isinstance(value, property):
        return {"get": value.fget, "set": value.fset}
    wrapped = inspect.getattr_static(value, "__wrapped__", None)
    is_decorated = isinstance(wrapped, FunctionType) and not isinstance(value, FunctionType)
    return {"func": wrapped} if is_decorated else {}


def _own_members(kind: type) -> dict[str, Any]:
    """Leaves out Python's own notes, and what a base class has too, as a pickled class does."""
    inherited = {name: x for base in reversed(kind.__bases__) for name, x in vars(base).items()}
    return {
        name: value
        for name, value in sorted(vars(kind).items())
        if name not in inherited or inherited[name] is not value
        if not name.startswith("__") or isinstance(value, (FunctionType, staticmethod, classmethod))
        if not name.startswith("__annotate")
    }


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_constant, value))
    return type(value) in _CONSTANTS


def _is_numeric(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_numeric, value))
    return isinstance(value, (int, float, np.number, np.bool_))


def _holds_numbers(value: Any, depth: int = 4) -> bool:
    if isinstance(value, (list, tuple, set, frozenset, dict)):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_holds_numbers(item, depth - 1) for item in items)
    return value.dtype.kind in "biuf" if isinstance(value, np.ndarray) else _is_numeric(value)


def _is_a_clock_reading(name: str, value: Any) -> bool:
    """A time that someone has typed, such as `START_TIME = 8.5`, has few decimals."""
    if type(value) is datetime:
        return bool(value.microsecond)
    if type(value) is not float or round(value, 3) == value:
        return False
    return abs(value - time.time()) < _YEAR or bool(_STOPWATCH.fullmatch(name))


def _gives_access(name: str, value: Any) -> bool:
    """Stricter than a config's rule, since a short password could be guessed from a checksum."""
    if isinstance(value, int):
        return is_access_number(name, value)
    is_named = always_names_a_secret(name) or _PASSWORD.search(words_of(name))
    return bool(is_named) or is_access_number(name, value)


def _may_be_secret(value: Any) -> bool:
    if type(value) in (list, tuple):
        return 0 < len(value) <= _MOST_SEARCHED and all(type(item) is str for item in value)
    return type(value) in (str, bytes, int)


def _literal(value: Any) -> str:
    """A constant, or code, as a text that is the same in every process."""
    if isinstance(value, CodeType):
        arguments = (value.co_argcount, value.co_kwonlyargcount, value.co_varnames)
        handlers = getattr(value, "co_exceptiontable", b"")
        names = (value.co_names, value.co_freevars, value.co_cellvars)
        return _literal((value.co_code, value.co_consts, arguments, handlers, names))
    if isinstance(value, (tuple, frozenset)):
        items = [_literal(item) for item in value]
        return f"({','.join(items if isinstance(value, tuple) else sorted(items))})"
    return repr(value)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _operands(code: CodeType, *operations: str) -> Iterator[str]:
    return (one.argval for one in _instructions(code) if one.opname in operations)


def _appends(one: dis.Instruction) -> bool:
    return one.opname in ("LOAD_METHOD", "LOAD_ATTR") and one.argval in ("append", "extend")


def _imports(code: CodeType) -> Iterator[str]:
    module = ""
    for one in _instructions(code):
        if one.opname == "IMPORT_NAME":
            yield (module := one.argval)
        elif one.opname == "IMPORT_FROM":
            yield f"{module}.{one.argval}"


def _checksum_of(value: Any) -> str:
    digest = hashlib.sha256()
    try:
        _StablePickler(SimpleNamespace(write=digest.update), 4).dump(value)
    except Exception:  # such as a connection or a lock, of which only a replay can tell
        return hashlib.sha256(type(value).__name__.encode()).hexdigest()
    return digest.hexdigest()


class _StablePickler(pickle.Pickler):
    """Writes equal bytes for equal values, whatever a set's order, and whatever is shared.

    Passwords and tokens are masked, so that no checksum depends on one.
    """

    _searched = 0

    def persistent_id(self, value: Any) -> Any:
        if type(value) is dict and max(len(value), self._searched) <= _MOST_SEARCHED:
            self._searched += 1
            plain = {k: v for k, v in value.items() if type(k) is str and _may_be_secret(v)}
            if plain:
                hidden = {k: None for k, v in plain.items() if _gives_access(k, v)}
                return list((value | masked(plain) | hidden).items())
        if type(value) is str:
            return value.encode(errors="surrogatepass")
        if isinstance(value, np.dtype):
            return repr(value).encode()
        if isinstance(value, gym.Space):  # whose generator a call of `sample` in any cell moves
            return [type(value), {k: v for k, v in vars(value).items() if k != "_np_random"}]
        if isinstance(value, (set, frozenset)):
            return sorted(map(_checksum_of, value))
        if isinstance(value, (type, FunctionType, ModuleType)):
            known = vars(self).setdefault("known", {})
            if id(value) not in known:
                known[id(value)] = value, repr(MainCode({"": value}).checksums()).encode()
            return known[id(value)][1]
        return None
