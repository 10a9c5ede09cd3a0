"""Loading a config from presets, files and overrides, and explaining what is wrong with it."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rollyard.core.config import Section
from rollyard.core.errors import InputError, suggest
from rollyard.core.secret_detection import masked_text
from rollyard.tasks.config import rl_zoo
from rollyard.tasks.config.merging import expanded, merged
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.config.sweep import spelled_out
from rollyard.tasks.config.yaml_parser import SIZE_LIMIT, parse_yaml

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
"""A preset's name, a YAML file, a `key.path=value` override, or a mapping."""

S = TypeVar("S", bound=Section)
_OVERRIDE = re.compile(r"(\w[\w.*-]*)\s*=(.*)", re.DOTALL)


def presets() -> dict[str, Path]:
    """Return the configs that ship with Rollyard, by name."""
    folder = Path(__file__).parent.parent / "presets"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def preset_description(path: Path) -> str:
    """Return the comment in a preset's first line, which says what it is."""
    return path.read_text().partition("\n")[0].removeprefix("# ")


def combine(sources: Iterable[Source]) -> dict[str, Any]:
    """Merge the sources from left to right, with the overrides last."""
    combined: dict[str, Any] = {}
    for source in sorted(sources, key=is_override):
        combined = merged(combined, _read(source))
    return combined


def validate(given: Mapping[str, Any]) -> RunConfig:
    if "sweep" in given:
        raise InputError(
            "sweep: this takes a single run. A group is for `rollyard run`, rollyard.run_group "
            "and the pipeline deployment."
        )
    return validate_as(RunConfig, {key: value for key, value in given.items() if key != "search"})


def validate_as(section: type[S], given: Mapping[str, Any]) -> S:
    try:
        return section.model_validate(dict(given))
    except ValidationError as error:
        # What is wrong says more than what is missing: it may be the missing key, misspelt.
        first = min(error.errors(), key=lambda details: details["type"] == "missing")
        raise InputError(_explain(first)) from None


def is_override(source: Source) -> bool:
    if not isinstance(source, str) or not _OVERRIDE.fullmatch(source):
        return False
    return not os.path.isfile(source)  # noqa: PTH113 (Path.is_file raises on a long override)


def _read(source: Source) -> dict[str, Any]:
    if isinstance(source, Mapping):
        return _sections(source, "The config")
    name = os.fspath(source)
    if is_override(source):
        key, _, text = name.partition("=")
        return _sections({key.strip(): parse_yaml(text, f"The value of {key}")}, key)

    path = Path(name).expanduser()
    if not os.path.isfile(path):  # noqa: PTH113
        path = presets().get(name.lower(), path)
    try:
        with path.open("rb") as file:
            content = parse_yaml(file.read(SIZE_LIMIT + 1), name)
    except FileNotFoundError:
        is_env = re.fullmatch(r"[\w.]+:[\w.-]+", name)
        hint = f"For an environment, write env.id={name}." if is_env else suggest(name, presets())
        raise InputError(
            f"{name} is not a file, a preset or a key=value override. {hint}"
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    if not isinstance(content, dict | None):
        raise InputError(f"{name} must hold keys and values, such as `steps: 100_000`.")
    return _sections(content or {}, name)


def _sections(content: Mapping[str, Any], source: str) -> dict[str, Any]:
    sections = expanded(content, source)
    if "sweep" in sections:
        sections["sweep"] = spelled_out(sections["sweep"], source)
    return sections


def _explain(details: ErrorDetails) -> str:
    path = details["loc"]
    if "kwargs" in path:  # below it, pydantic puts each container's type between the keys
        cut = path.index("kwargs") + 1
        path = (*path[:cut], *(part for part in path[cut:] if part not in ("dict", "list")))
    key = ".".join(map(str, path))
    is_unknown = details["msg"].startswith("unknown key.")
    if is_unknown and (hint := rl_zoo.hint_for_key(str(path[-1]))):
        return f"{key}: unknown key. {hint}"
    if is_unknown and path[-4:-2] == ("env", "metrics"):
        return f"{key}: {details['msg']} For a nested info key, write {path[-2]}.{path[-1]}."
    if hint := rl_zoo.hint_for_value(key, details["input"]):
        return f"{key}: must be a number; got {_shown(details)}. {hint}"
    match details["type"]:
        case "refused":
            return f"{key}: {details['msg']}"
        case "missing":
            key = {"env": "env.id", "agent": "agent.kind"}.get(key, key)
            if key not in ("env.id", "agent.kind", "steps"):
                return f"{key} is required. Add {key}=..."
            return (
                f"{key} is required. A run needs three keys, as in env.id=my_module:MyEnv "
                "agent.kind=ppo steps=1e6, or one of `rollyard presets`."
            )
        case "model_type" | "dict_type":
            advice = f" Write {key}.id=... to name it." if key == "env" else ""
            return f"{key}: must be a section of keys and values, not {_shown(details)}.{advice}"
        case "value_error":
            return f"{key}: {details['msg'].removeprefix('Value error, ')}."
        case "string_pattern_mismatch":
            return f"{key}: must be letters, digits, '.', '_' and '-'; got {_shown(details)}."
        case "tuple_type":
            return f"{key}: must be a list, such as [a, b], not {_shown(details)}."
        case "string_type" if details["loc"][-1] == "[key]":
            return f"{key.removesuffix('.[key]')}: keys must be text. Put this one in quotes."
    reason = details["msg"].replace("Input should", "must").partition(", unable to parse")[0]
    return f"{key}: {reason}; got {_shown(details)}."


def _shown(details: ErrorDetails) -> str:
    text = masked_text(repr(details["input"]))  # before it is cut
    return text if len(text) <= 60 else text[:57] + "..."
