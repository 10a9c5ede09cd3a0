"""Telling runs apart: the environment that scores a run, and the recipe that made it."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from rollyard.core.credentials import masked
from rollyard.envs.config import EnvConfig
from rollyard.tasks.config.merging import leaves
from rollyard.tasks.runs.run import Run

Keys: TypeAlias = dict[str, str]
"""Values as text, by dotted path."""
_TASK = {"id", "kwargs", "wrappers", "time_limit"}
"""The keys of `env` that can change what a score means."""
_JUDGING: dict[str, Any] = {
    "steps": True,
    "stop": True,
    "evaluate": {"every", "episodes", "deterministic", "metric", "goal", "adaptation"},
    "rollout": {"task", "subpolicy"},
}
_MOST_KEYS_IN_A_LABEL = 3


def flattened(values: Mapping[str, Any]) -> Keys:
    return {key: _text(value) for key, value in leaves(values)}


def shown(key: str, text: str) -> str:
    """A value of `Keys` with its passwords masked. Runs are told apart by the real values."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text
    safe = masked({key: value})[key]
    return text if safe == value else _text(safe)


def environments_of(runs: Sequence[Run]) -> list[Keys]:
    """An edited source or input file makes another environment of the same config."""
    files = [run.state.code | run.state.files for run in runs]
    versions = defaultdict(set)
    for own in files:
        for name, checksum in own.items():
            versions[name].add(checksum)
    return [
        _task(run.config.evaluation_env)
        | flattened({"evaluate.max_frames": run.config.evaluate.max_frames})
        | {f"file {name}": own[name][:8] for name in own if len(versions[name]) > 1}
        for run, own in zip(runs, files, strict=True)
    ]


def recipe_of(run: Run) -> Keys:
    """All that shapes a result, but for the seed and the environment that scores it."""
    config = run.config
    scoring, training = _task(config.evaluation_env), _task(config.env)
    learning = flattened(config.learning_keys())
    keys = {key: value for key, value in learning.items() if key not in {"seed", *training}}
    for key in scoring | training:
        if scoring.get(key) != training.get(key):
            keys[key] = training.get(key, "unset")
    # Each rank and each actor has its own random stream.
    sharing = {
        "train.resources.ranks": config.train.resources.ranks or 1,
        "train.actors.count": config.train.actors.count,
        "train.actors.max_lag": config.max_lag,
    }
    if origin := run.manifest.origin:  # an alias may have moved between two seeds
        keys["init_from"] += f" ({origin.weights_sha256[:8]})"
    return keys | flattened(sharing | config.model_dump(mode="json", include=_JUDGING))


def is_scored_as_trained(run: Run) -> bool:
    return _task(run.config.evaluation_env) == _task(run.config.env)


def labels(distinct: Sequence[Keys], first: str) -> list[str]:
    """The value of the key `first`, and what tells each from the others that share that."""
    families = defaultdict(list)
    for keys in distinct:
        families[keys[first]].append(keys)
    telling = {name: _telling(family) for name, family in families.items()}
    return [
        " ".join([keys[first], *(_setting(key, keys) for key in telling[keys[first]])])
        for keys in distinct
    ]


def shortened(text: str, most: int) -> str:
    """From the middle, as paths and tracebacks differ at their ends."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def _telling(family: Sequence[Keys]) -> list[str]:
    def kinds(chosen: list[str]) -> int:
        return len({tuple(keys.get(key) for key in chosen) for keys in family})

    varying = [key for key in {key: 0 for keys in family for key in keys} if kinds([key]) > 1]
    if len(varying) <= _MOST_KEYS_IN_A_LABEL:
        return varying
    needed: list[str] = []
    for key in varying:
        if kinds([*needed, key]) > kinds(needed):
            needed.append(key)
    return needed


def _setting(key: str, keys: Keys) -> str:
    name = key.removeprefix("agent.").removeprefix("env.kwargs.")
    return f"{shortened(name, 60)}={shortened(shown(key, keys.get(key, 'unset')), 60)}"


def _task(env: EnvConfig) -> Keys:
    return flattened({"env": env.model_dump(mode="json", include=_TASK)})


def _text(value: Any) -> str:
    """Bare, unless a text would then look like a number or another value."""
    if isinstance(value, str):
        try:
            json.loads(value)
        except (ValueError, RecursionError):
            return value
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
