"""Refuses a config whose keys the server has reordered, where their order can change a result.

PostgreSQL stores a flow run's parameters as JSONB, which sorts the keys of every object. Text
arrives as it was written, so Rollyard sends its own configs as YAML. An object can only come from
a user, and its order cannot be recovered.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec, load_env_creator

from rollyard.core.errors import InputError
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.tasks.config.merging import expanded
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies.env_dependencies import environments
from rollyard.tasks.dependencies.hook_classes import hook_class


def require_written_order(config: RunConfig, parameters: Mapping[str, Any]) -> None:
    """Raises InputError if the user's code would get a mapping in the server's order.

    `parameters` are the flow run's, as the server has returned them.
    """
    if any(keys != sorted(keys, key=_jsonb_order) for _, keys in _keys_by_path("", parameters)):
        return
    gate = parameters.get("gate")
    gate_env = expanded(gate, "gate").get("env") if isinstance(gate, dict) else None
    found = {
        "overrides": _ordered_keys(config),
        "gate": (one for one in _keys_by_path("gate.env", gate_env) if ".kwargs" in one[0]),
    }
    for name, mappings in found.items():
        sent = {key for _, keys in _keys_by_path("", parameters.get(name)) for key in keys}
        sent |= {part for key in sent for part in key.split(".")}
        for path, keys in mappings if sent else ():
            if len(sent.intersection(keys)) > 1:
                raise InputError(
                    f"{path}: the order of its keys is lost, since Prefect's database sorts the "
                    f"keys of a JSON object. Give `{name}` as YAML text, such as "
                    f"-p '{name}=\"{{key: value}}\"', or deploy the schedule's config again."
                )


def _jsonb_order(key: str) -> tuple[int, bytes]:
    return len(key.encode()), key.encode()


def _keys_by_path(path: str, value: object) -> Iterator[tuple[str, list[str]]]:
    """Yields the keys of every mapping in a value."""
    if isinstance(value, Mapping):
        yield path, list(value)
        for key, item in value.items():
            yield from _keys_by_path(f"{path}.{key}", item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _keys_by_path(f"{path}[{index}]", item)


def _ordered_keys(config: RunConfig) -> Iterator[tuple[str, list[str]]]:
    """Yields the keys of every mapping whose order an agent, an environment or a hook can see."""
    for name, value in config.agent:
        yield from _keys_by_path(f"agent.{name}", value)
    for section, env in environments(config).items():
        arguments = {f"{section}.kwargs": env.kwargs}
        arguments |= {
            f"{section}.wrappers[{i}].kwargs": w.kwargs for i, w in enumerate(env.wrappers)
        }
        for (path, kwargs), named in zip(arguments.items(), _named_parameters(env), strict=True):
            yield from _argument_keys(path, kwargs, named)
    for index, hook in enumerate(config.train.hooks):
        named = set(inspect.signature(hook_class(hook)).parameters)
        yield from _argument_keys(f"train.hooks[{index}].kwargs", hook.kwargs, named)


def _argument_keys(
    path: str, kwargs: Mapping[str, Any], named: set[str]
) -> Iterator[tuple[str, list[str]]]:
    yield path, [key for key in kwargs if key not in named]
    for key, value in kwargs.items():
        yield from _keys_by_path(f"{path}.{key}", value)


def _named_parameters(env: EnvConfig) -> Iterator[set[str]]:
    """Yields those of the environment, and then of each wrapper. Only `**kwargs` has an order."""
    builder = Factory.of(env).builder
    if builder is None:  # they are another interpreter's
        yield from [set()] * (1 + len(env.wrappers))
        return
    maker = builder.maker.entry_point if isinstance(builder.maker, EnvSpec) else builder.maker
    maker = load_env_creator(maker) if isinstance(maker, str) else maker
    for function in [maker, *(wrap for _, wrap in builder.wrappers)]:
        try:
            yield set(inspect.signature(function).parameters)  # type: ignore[arg-type]
        except (TypeError, ValueError):  # a compiled class may have no signature
            yield set()
