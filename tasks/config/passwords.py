"""Keeping passwords and tokens out of configs, which are stored and shown."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from rollyard.core import secret_detection
from rollyard.core.errors import InputError
from rollyard.core.secret_detection import MASK, VARIABLE, SecretSetting, masked


def refuse_passwords(config: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> None:
    """Raise InputError if the config holds a password that its `stored` version does not."""
    old = secret_detection.secret_values(stored)
    found = secret_detection.secret_settings(config)
    new = [setting for setting in found if not old.issuperset(setting.values)]
    if not new:
        return
    keys = ", ".join(dict.fromkeys(map(_key_of, new)))
    problem = f"{keys}: a password or token cannot stand in a config, which is stored and shown."
    names: dict[str, str] = {}
    lines = [
        _line_for(setting, names) for setting in new if "kwargs" in _key_of(setting).split(".")
    ]
    if not lines:  # `${env:NAME}` is replaced only in an environment's arguments
        raise InputError(
            f"{problem} Remove it, and let the code that needs it read an environment variable."
        )
    raise InputError(
        f"{problem} Set {', '.join(names.values())} where the environment runs, and write:\n  "
        + "\n  ".join(dict.fromkeys(lines))
    )


def differs_only_in_passwords(old: Any, new: Any) -> bool:
    """Whether `new` is `old` with `${env:NAME}` in the place of some of its passwords."""
    by_path = {setting.path: setting for setting in secret_detection.secret_settings(old)}

    def is_same(was: Any, now: Any, path: tuple[str | int, ...]) -> bool:
        if isinstance(was, dict) and isinstance(now, dict) and was.keys() == now.keys():
            return all(is_same(was[key], now[key], (*path, key)) for key in was)
        if isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
            return all(is_same(item, now[i], (*path, i)) for i, item in enumerate(was))
        return was == now or (path in by_path and _stands_for(by_path[path], str(now)))

    return is_same(old, new, ())


def _stands_for(setting: SecretSetting, text: str) -> bool:
    """Whether `text` has variables for the passwords, or for a URL to the same place."""
    hidden = setting.masked
    if whole := VARIABLE.fullmatch(text):
        return hidden in (MASK, masked(os.environ.get(whole[1], "")))
    pattern = VARIABLE.pattern.join(map(re.escape, hidden.split(MASK)))
    return bool(re.fullmatch(pattern, text))


def _key_of(setting: SecretSetting) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in setting.path)[1:]


def _line_for(setting: SecretSetting, names: dict[str, str]) -> str:
    """Return the line to write, with variables. `names` gathers each secret's variable."""
    own = secret_detection.words_of(re.sub(r"\[\d+\]", "", _key_of(setting)).rpartition(".")[2])
    for value, secret in zip(setting.values, setting.secrets, strict=True):
        kind = secret_detection.words_of(secret.name.rpartition(".")[2])
        name = (own if own.endswith(kind) else f"{own}_{kind}").upper()
        name = re.sub(r"^(?=PWD$|\d)", "SIM_", name)  # the shell sets PWD itself
        names.setdefault(value, f"{name}_{len(names) + 1}" if name in names.values() else name)
    variables = [f"${{env:{names[value]}}}" for value in setting.values]
    text = secret_detection.replaced(setting.text, setting.secrets, variables)
    return f"{_key_of(setting)}: {json.dumps(text, ensure_ascii=False)}"
