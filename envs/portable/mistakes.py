"""Recognises common mistakes in an environment's code, and says where and how to correct them.

The code is looked at only after an error, so a step pays nothing for this.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import re
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from . import python_source
from .pettingzoo_apis import is_pettingzoo
from .unseeded_state import with_simulators

_IMPORT_GYMNASIUM = (
    "Write `import gymnasium as gym` and `from gymnasium import spaces` in place of old Gym's."
)
_RETURNS = {
    "step": "observation, reward, terminated, truncated, info",
    "reset": "observation, info",
}
_OLD_DONE = "Old Gym's `done` is now `terminated`, or `truncated` at a time limit."
_UNPACKING = re.compile(r"values to unpack \(expected (\d+)(?:, got (\d+))?|cannot unpack|over a 0")
_RESET_KEYWORD = re.compile(r"reset\(\) got an unexpected keyword argument '(seed|options)'")
_FOLDERS = (Path(__file__).parents[1], *gym.__path__, *np.__path__)
_LIBRARIES = tuple(f"{folder}/" for folder in _FOLDERS)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def in_one_line(error: BaseException) -> str:
    """An error of an import or a build, with the last place in the user's code that it passed."""
    if mistake := _command_line_read(error):
        return mistake
    advice = ""
    is_old_space = "gym" in sys.modules and re.search(r"instance of Space|inherit from", str(error))
    if is_old_space or (isinstance(error, ModuleNotFoundError) and error.name == "gym"):
        advice = f". {_IMPORT_GYMNASIUM[:-1]}"
    text = str(error) or traceback.extract_tb(error.__traceback__)[-1].line  # as of a bare assert
    return f"{type(error).__name__}: {text}{_last_own_place(error)}{advice}"


def not_an_env(made: object, name: str) -> str:
    """Why what `name` has returned is no environment."""
    problem = f"{name} must return a gymnasium.Env, but gave {type(made).__name__}"
    kinds = type(made).__mro__
    if any(kind.__module__ == "gym.core" for kind in kinds):
        place = _class_place(type(getattr(made, "unwrapped", made)))
        return (
            f"{problem}, an environment of old Gym{place}. {_IMPORT_GYMNASIUM} Then reset takes "
            f"`seed` and `options` and returns `{_RETURNS['reset']}`, and step returns "
            f"`{_RETURNS['step']}`. Shimmy's GymV21CompatibilityV0 wraps one that you cannot edit."
        )
    if hasattr(made, "step") and (place := _class_place(type(made))):
        has_agents = hasattr(made, "possible_agents")
        base = "PettingZoo's ParallelEnv or AECEnv" if has_agents else "gymnasium.Env"
        return f"{problem}{place}. Derive the class from {base}."
    return f"{problem}."


def wrong_space(env: Any) -> str | None:
    """Why a space of the environment is not one of Gymnasium's, if one is not."""
    for name in () if is_pettingzoo(env) else ("observation_space", "action_space"):
        space = getattr(env, name, None)
        if isinstance(space, gym.Space):
            continue
        layers = [env]
        while isinstance(layers[-1], gym.Wrapper) and vars(layers[-1]).get(f"_{name}") is None:
            layers.append(layers[-1].env)
        kind = type(layers[-1])
        place = _assignment_place(kind, name) or _class_place(kind)
        if type(space).__module__.startswith("gym."):
            return f"{kind.__name__}'s {name} is one of old Gym{place}. {_IMPORT_GYMNASIUM}"
        problem = f"has no {name}" if space is None else f"has {_shown(space)} as its {name}"
        example = "Discrete(2)" if name == "action_space" else "Box(-1, 1, (3,))"
        return (
            f"{kind.__name__} {problem}{place}. Set it in __init__, as in "
            f"`self.{name} = gymnasium.spaces.{example}`."
        )
    return None


def wrong_reset(layers: Sequence[Any]) -> str:
    """For a `reset` that has returned something other than an observation and a dict."""
    return (
        f"reset must return `{_RETURNS['reset']}`, where old Gym's returned the observation alone. "
        f"Write `return observation, {{}}`{_sources(_own_methods(layers, 'reset'))}"
    )


def misplaced_info(layers: Sequence[Any]) -> str:
    """For a `step` whose `info` has been taken for the end of its episode."""
    return (
        f"step returned a dict as terminated or truncated. Return `{_RETURNS['step']}`, in that "
        f"order{_sources(_own_methods(layers, 'step'))}"
    )


def behind(error: BaseException, layers: Sequence[Any]) -> str | None:
    """The mistake that has made a call raise, if it is known. `layers` are outermost first."""
    layers = with_simulators(layers)
    if mistake := _command_line_read(error):
        return mistake
    if found := _RESET_KEYWORD.search(str(error)):
        resets = [reset for reset in _own_methods(layers, "reset") if not _takes(reset, found[1])]
        if resets:
            return (
                f"{resets[-1].__qualname__} takes no `{found[1]}`, as in old Gym"
                f"{_place(resets[-1].__code__.co_filename, resets[-1].__code__.co_firstlineno)}. "
                "Write `def reset(self, *, seed=None, options=None)`, call "
                f"`super().reset(seed=seed)`, and return `{_RETURNS['reset']}`"
            )
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    calls = [frame for frame in frames if frame.f_code.co_name in _RETURNS]
    if not calls:
        return None
    method, is_own = calls[-1].f_code.co_name, _is_own(calls[-1].f_code.co_filename)
    if calls[-1] is frames[-1] and (found := _UNPACKING.search(str(error))):
        if not is_own:
            return wrong_reset(layers) if method == "reset" else _wrong_step(layers, found[2])
        return _wrong_unpacking(error, found[1], found[2])
    return None if is_own else _wrong_value(calls[-1].f_locals, layers)


def _wrong_step(layers: Sequence[Any], count: str | None) -> str:
    problem = f"step must return five values: `{_RETURNS['step']}`"
    if count == "4":
        problem = f"step returned four values, as in old Gym. Return `{_RETURNS['step']}`"
    return f"{problem}{_sources(_own_methods(layers, 'step'))}. {_OLD_DONE}"


def _wrong_unpacking(error: BaseException, expected: str | None, count: str | None) -> str | None:
    """For the user's own wrapper, where it and the environment inside follow different APIs."""
    if ".step(" not in (traceback.extract_tb(error.__traceback__)[-1].line or ""):
        return None
    if expected == "4" and count in (None, "5"):
        problem = "four values are taken from step, as in old Gym"
    elif (expected, count) == ("5", "4"):
        problem = "an inner step returned four values, as in old Gym"
    else:
        return None
    return f"{problem}{_last_own_place(error)}. A step returns `{_RETURNS['step']}`. {_OLD_DONE}"


def _wrong_value(variables: Mapping[str, Any], layers: Sequence[Any]) -> str | None:
    """Looks at what a step of Rollyard's, or of a wrapper of Gymnasium's, has been handed."""
    reward = variables.get("reward", 0)
    if getattr(reward, "requires_grad", False):
        method = "detach" if getattr(reward, "ndim", 0) else "item"
        problem = f"the reward is a tensor with a gradient. Return `reward.{method}()`"
    elif not _is_a_number(reward):
        problem = f"the reward is {_shown(reward)}. Return one number"
        if reward is None:
            problem += " on every path, such as 0.0"
        else:
            problem += ", such as a weighted sum, and report its parts in info (env.metrics)"
    elif flags := [n for n in ("terminated", "truncated") if np.size(variables.get(n, 0)) != 1]:
        problem = f"{flags[0]} is {_shown(variables[flags[0]])}. Return one bool"
        return problem + _sources(_own_methods(layers, "step"))
    else:
        return None
    return problem + _sources([*_reward_methods(layers), *_own_methods(layers, "step", "reward")])


def _reward_methods(layers: Sequence[Any]) -> Iterator[Any]:
    """The methods that a step takes its reward from, as in `reward = self.score()`."""
    for layer in layers:
        for node in (node for step in _own_methods([layer], "step") for node in _nodes(step)):
            if isinstance(node, ast.Assign) and (
                found := re.match(r"\w*reward\w* = self\.(\w+)\(", ast.unparse(node))
            ):
                yield from _own_methods([layer], found[1])[-1:]


def _is_a_number(value: Any) -> bool:
    try:
        float(np.asarray(value).item())
    except Exception:  # a tensor raises whatever its library likes
        return False
    return True


def _shown(value: Any) -> str:
    if value is None:
        return "None"
    if shape := getattr(value, "shape", None):
        return f"an array of the shape {tuple(shape)}"
    kind = type(value).__name__
    return f"{'an' if kind[0] in 'aeiou' else 'a'} {kind}"


def _command_line_read(error: BaseException) -> str | None:
    frames = traceback.extract_tb(error.__traceback__)
    if not isinstance(error, SystemExit) or Path(frames[-1].filename).name != "argparse.py":
        return None
    return (
        f"argparse has read Rollyard's own command line{_last_own_place(error)}. Take the settings "
        "as arguments, from env.kwargs, or call `parse_args([])` for the defaults. Keep a script's "
        'own parsing under `if __name__ == "__main__":`'
    )


def _is_own(file: str) -> bool:
    """Whether a file may be the user's. An installed simulator's counts too."""
    is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages/" not in file
    return not is_standard and not file.startswith(_LIBRARIES)


def _last_own_place(error: BaseException) -> str:
    """A file that the user can edit says more than one of an installed library."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_own(frame.filename)]
    own = [frame for frame in own if "-packages/" not in frame.filename] or own
    return _place(own[-1].filename, own[-1].lineno) if own else ""


def _place(file: str, line: int | None) -> str:
    return f" ({file}, line {line})"


def _own_methods(layers: Sequence[Any], *names: str) -> list[Any]:
    """The user's methods of these names, innermost first, and a base class's before its heir's."""
    kinds = [kind for layer in reversed(layers) for kind in reversed(type(layer).__mro__)]
    methods = [inspect.unwrap(vars(k)[n]) for k in kinds for n in names if n in vars(k)]
    return [m for m in methods if inspect.isfunction(m) and _is_own(m.__code__.co_filename)]


def _takes(function: Any, keyword: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(p.name == keyword or p.kind is p.VAR_KEYWORD for p in parameters)


def _sources(methods: Sequence[Any]) -> str:
    """Names the user's `return`s that are plainly wrong, or else all that a value passes."""
    suspect: list[str] = []
    wrong: list[str] = []
    for method in methods:
        name, code = method.__qualname__, method.__code__
        length = len(_RETURNS.get(method.__name__, "").split(","))
        returns = [node for node in _nodes(method) if isinstance(node, ast.Return)]
        for node in returns:
            size = len(node.value.elts) if isinstance(node.value, ast.Tuple) else None
            if method.__name__ == "reset" and size == length:
                continue
            is_wrong = method.__name__ in _RETURNS and size not in (None, length)
            (wrong if is_wrong else suspect).append(name + _place(code.co_filename, node.lineno))
        if not returns:
            suspect.append(name + _place(code.co_filename, code.co_firstlineno))
    places = wrong or suspect
    return f". See {', '.join(places[:4])}" if places else ""


def _class_place(kind: type) -> str:
    for node in _nodes(kind):
        if isinstance(node, ast.ClassDef) and _is_own(file := inspect.getfile(kind)):
            return _place(file, node.lineno)
    return ""


def _assignment_place(kind: type, name: str) -> str:
    for base in kind.__mro__:
        for node in _nodes(base):
            is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
            is_named = name in (getattr(node, "attr", None), getattr(node, "id", None))
            if is_stored and is_named and _is_own(file := inspect.getfile(base)):
                return _place(file, getattr(node, "lineno", None))
    return ""


def _nodes(code: Any) -> Iterator[ast.AST]:
    """The syntax of a class or a function, with its file's line numbers, if it has a source."""
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        lines, first = inspect.getsourcelines(code)
        tree = python_source.parse(textwrap.dedent("".join(lines)))
        yield from ast.walk(ast.increment_lineno(tree, first - 1))
