"""Calls the user's hooks, and keeps all that a checkpoint needs of them."""

import contextlib
import functools
import inspect
import io
import pickle
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from rollyard.core.errors import HookError, Interrupted, RollyardError
from rollyard.core.protocols import State
from rollyard.envs.portable.runner import Call
from rollyard.envs.portable.unseeded_state import (
    has_unseeded_generator,
    offers_state,
    watching_global_draws,
)
from rollyard.tasks.config.run_config import HookConfig
from rollyard.tasks.dependencies.hook_classes import hook_class
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.commits import sha256
from rollyard.tasks.records.metrics import Row

T = TypeVar("T")
CallEnvs: TypeAlias = Callable[[str, Sequence[Any]], list[Any] | None]
_OF_THE_CLOCK = ("time/", "run/seconds", "run/steps_per_second")


class HookRun:
    """The `run` that a hook is given."""

    def __init__(self, row: Row, call_envs: CallEnvs) -> None:
        self.step: int = row["step"]
        curves = {k: x for k, x in row.items() if "/" in k and not k.startswith(_OF_THE_CLOCK)}
        scores = {k: x for k, x in curves.items() if k.startswith(("episode/", "evaluation/"))}
        self.metrics: Mapping[str, float] = {
            k.partition("/")[2]: x for k, x in scores.items()
        } | curves
        """By the names of the curves. The episodes' means are also under `return` and so on."""
        self.recorded: Row = {}
        self.stop_reason: str | None = None
        self._call_envs = call_envs

    def record(self, name: str, value: float) -> None:
        """Add a point to the curve `hooks/NAME`."""
        self.recorded[f"hooks/{name}"] = float(value)

    def call_envs(self, method: str, *arguments: Any) -> list[Any] | None:
        """Call a method of every training environment. Returns the results, except with actors."""
        return self._call_envs(method, arguments)

    def stop(self, reason: str) -> None:
        """End training here. The policy is still evaluated and rolled out."""
        self.stop_reason = self.stop_reason or f"hook: {reason}"


class Hooks:
    """The saved state is always that after a whole event, so one that raised is repeated."""

    def __init__(self, configs: list[HookConfig], call_envs: CallEnvs) -> None:
        self._hooks = [
            _guarded(x.id, functools.partial(hook_class(x), **x.kwargs)) for x in configs
        ]
        self._names, self._call_envs = [x.id for x in configs], call_envs
        self.calls: list[Call] = []
        """Every call of the environments so far, which a resume makes again."""
        self.stop_reason: str | None = None
        self.inexact: list[str] = []
        self.is_savable = True
        """False once a hook has raised after calling the environments, which cannot be undone."""
        self._as_built = list(map(_checksums, self._hooks))
        self._saved = self._states()

    def has(self, event: str) -> bool:
        return any(hasattr(hook, event) for hook in self._hooks)

    def call(self, event: str, row: Row) -> Row:
        """Give a row of the curves to each hook that has this method. Returns what they record."""
        run = HookRun(row, self._logged_call)
        for name, hook in zip(self._names, self._hooks, strict=True):
            if hasattr(hook, event):
                self._call_one(name, hook, functools.partial(getattr(hook, event), run))
        self._saved, self.is_savable = self._states(), True
        self.stop_reason = self.stop_reason or run.stop_reason
        return run.recorded

    def state(self) -> State:
        return {"hooks": self._saved, "calls": self.calls, "stop_reason": self.stop_reason}

    def load(self, state: State) -> None:
        self.calls, self.stop_reason = state["calls"], state["stop_reason"]
        for name, hook, saved in zip(self._names, self._hooks, state["hooks"], strict=True):
            if offers_state(hook) and saved["own"]:
                _guarded(name, functools.partial(hook.set_state, array_trees.unpack(saved["own"])))
            now = _checksums(hook)
            if lost := [
                key for key, x in saved["attributes"].items() if not x or x != now.get(key)
            ]:
                self._note_inexact(f"no get_state saved {', '.join(lost)} of a hook")
        self._saved = self._states()

    def _call_one(self, name: str, hook: object, method: Callable[[], object]) -> None:
        _, has_drawn = watching_global_draws(lambda: _guarded(name, method))
        if has_drawn or has_unseeded_generator([hook]):
            self._note_inexact(f"{name} draws random numbers without a seed")

    def _logged_call(self, method: str, arguments: Sequence[Any]) -> list[Any] | None:
        stored = array_trees.unpack(array_trees.pack(arguments))  # as a resume will have them
        self.is_savable = False
        try:
            results = self._call_envs(method, stored)
        except Exception:  # which the hook may catch
            self._note_inexact("a call of the environments failed, perhaps in only some of them")
            raise
        self.calls.append((method, stored))
        return results

    def _states(self) -> list[State]:
        def packed(hook: Any) -> bytes:
            return array_trees.pack(hook.get_state()) if offers_state(hook) else b""

        return [
            {
                "own": _guarded(name, functools.partial(packed, hook)),
                "attributes": {
                    k: x for k, x in _checksums(hook).items() if not x or x != built.get(k)
                },
            }
            for name, hook, built in zip(self._names, self._hooks, self._as_built, strict=True)
        ]

    def _note_inexact(self, reason: str) -> None:
        self.inexact += [] if reason in self.inexact else [reason]


def _checksums(hook: object) -> dict[str, str]:
    """Of each attribute that can be pickled. That of a generator is empty, since none can tell."""
    found = {}
    for key, value in (dict(vars(type(hook))) | getattr(hook, "__dict__", {})).items():
        if key.startswith("__") or callable(value):
            continue
        name, pickler = f"{type(hook).__name__}.{key}", pickle.Pickler(data := io.BytesIO())
        pickler.fast = True  # equal values then give equal bytes, whichever objects they share
        if inspect.isgenerator(value):
            found[name] = ""
        with contextlib.suppress(Exception):  # as for an open file or a connection
            pickler.dump(sorted(map(repr, value)) if isinstance(value, set) else value)
            found[name] = sha256(data.getvalue())
    return found


def _guarded(name: str, call: Callable[[], T]) -> T:
    try:
        return call()
    except Interrupted:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        is_ours = isinstance(error, RollyardError)  # which explains itself after the user's line
        lines = traceback.format_list(frames[:1] if is_ours else frames)
        lines += [str(error)] if is_ours else traceback.format_exception_only(error)
        raise HookError(f"The hook {name} raised:\n{''.join(lines).rstrip()}") from None
