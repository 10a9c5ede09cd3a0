"""Groups runs by the recipe that trained them and by the environment that scores them."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from rollyard.core.secret_detection import masked
from rollyard.envs.config import EnvConfig
from rollyard.tasks.config.merging import leaves
from rollyard.tasks.records.commits import digest
from rollyard.tasks.reports.formatting import shortened
from rollyard.tasks.reports.run_results import RunResult
from rollyard.tasks.runs.run import Run

Keys: TypeAlias = dict[str, str]
"""Config values as text, by dotted path."""
Labelled: TypeAlias = tuple[str, list[RunResult]]
"""A group's label and its runs."""
_ENV_KEYS = {"id", "kwargs", "wrappers", "time_limit"}
"""The keys of `env` that can change what a score means."""
_SEAT_KEYS = ("players", "opponents", "sides", "pinned")
"""Further such keys, which only a multi-agent environment sets."""
_SELECTION_KEYS: dict[str, Any] = {
    "steps": True,
    "stop": True,
    "evaluate": {"every", "episodes", "deterministic", "metric", "goal", "adaptation"},
    "rollout": {"task", "subpolicy"},
}
"""The keys that decide when a run ends and which of its snapshots is the best."""
_MOST_KEYS_IN_A_LABEL = 3


def by_recipe(results: Sequence[RunResult]) -> list[Labelled]:
    return _grouped({result: _recipe_keys(result.run) for result in results}, "agent.kind")


def by_environment(results: Sequence[RunResult]) -> list[Labelled]:
    keys = _environment_keys([result.run for result in results])
    return _grouped(dict(zip(results, keys, strict=True)), "env.id")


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


def is_scored_as_trained(run: Run) -> bool:
    return _env_keys(run.config.evaluation_env) == _env_keys(run.config.env)


def _environment_keys(runs: Sequence[Run]) -> list[Keys]:
    """The keys of each run's environment. An edited source or input file makes another one."""
    files = [run.state.code | run.state.files for run in runs]
    versions = defaultdict(set)
    for own in files:
        for name, checksum in own.items():
            versions[name].add(checksum)
    return [
        _env_keys(run.config.evaluation_env)
        | flattened({"evaluate.max_frames": run.config.evaluate.max_frames})
        | {f"file {name}": own[name][:8] for name in own if len(versions[name]) > 1}
        for run, own in zip(runs, files, strict=True)
    ]


def _recipe_keys(run: Run) -> Keys:
    """The keys that shape a run's result, other than its seed and its evaluation environment."""
    config = run.config
    scoring, training = _env_keys(config.evaluation_env), _env_keys(config.env)
    learning = flattened(config.learning_keys())
    keys = {key: value for key, value in learning.items() if key not in {"seed", *training}}
    for key in scoring | training:
        if scoring.get(key) != training.get(key):
            keys[key] = training.get(key, "unset")
    # Each rank and each actor has its own random stream.
    parallelism = {
        "train.resources.ranks": config.train.resources.ranks or 1,
        "train.actors.count": config.train.actors.count,
        "train.actors.max_lag": config.max_lag,
    }
    if origin := run.manifest.origin:  # an alias may have moved between two seeds
        keys["init_from"] += f" ({origin.weights_sha256[:8]})"
    return keys | flattened(parallelism | config.model_dump(mode="json", include=_SELECTION_KEYS))


def _grouped(keys: Mapping[RunResult, Keys], first: str) -> list[Labelled]:
    """Groups the runs that have equal keys.

    A label is the value of the key `first`, and the keys that tell apart the groups that share it.
    """
    groups, families = defaultdict(list), defaultdict(list)
    for result, own in keys.items():
        groups[digest(own)].append(result)
    distinct = [keys[results[0]] for results in groups.values()]
    for own in distinct:
        families[own[first]].append(own)
    shown_keys = {name: _distinguishing(family) for name, family in families.items()}
    return [
        (" ".join([own[first], *(_setting(key, own) for key in shown_keys[own[first]])]), results)
        for own, results in zip(distinct, groups.values(), strict=True)
    ]


def _distinguishing(family: Sequence[Keys]) -> list[str]:
    """The keys that vary or, if there are many, enough of them to tell all groups apart."""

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


def _env_keys(env: EnvConfig) -> Keys:
    keys = _ENV_KEYS | {key for key in _SEAT_KEYS if getattr(env, key)}
    return flattened({"env": env.model_dump(mode="json", include=keys)})


def _text(value: Any) -> str:
    """The value as JSON. A string has no quotes, unless it would then look like another value."""
    if isinstance(value, str):
        try:
            json.loads(value)
        except (ValueError, RecursionError):
            return value
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
