"""Finds, among files that RLlib or Tune wrote, a checkpoint that this Ray can restore."""

import json
import re
from collections.abc import Callable, Collection

from rollyard.core.errors import InputError

MARK = "rllib_checkpoint.json"
PARAMS = "params.pkl"
OLD_STATE = "algorithm_state.pkl"
OLD_POLICY = "policies/default_policy"
NEW_CONFIG = "class_and_ctor_args.pkl"
NEW_MODULE = "learner_group/learner/rl_module/default_policy"
NEW_CONNECTORS = ("env_to_module_connector", "module_to_env_connector")


def is_rllibs(names: Collection[str]) -> bool:
    """Tell from the names in a folder whether RLlib or Tune wrote it."""
    return bool({MARK, PARAMS, OLD_STATE} & set(names)) or any(map(_is_format_0, names))


def newest_in_trial(names: Collection[str]) -> str | None:
    numbered = {name: re.fullmatch(r"checkpoint_(\d+)", name) for name in names}
    found = {name: int(match[1]) for name, match in numbered.items() if match}
    return max(found, key=found.__getitem__, default=None)


def needed(keys: Collection[str], read: Callable[[str], bytes | None], uri: str) -> list[str]:
    """Return the keys of the checkpoint's files that acting needs, without opening a pickle."""

    def refusal(what: str) -> InputError:
        return InputError(f"{uri} is {what}, which this Ray cannot restore for Rollyard.")

    if any(map(_is_format_0, keys)):
        raise refusal("a checkpoint of format 0.1, from before Ray 2.1")
    try:
        mark = json.loads(read(MARK) or b"")
    except (ValueError, RecursionError):
        raise InputError(f"{uri} holds no checkpoint: its {MARK} is missing or damaged.") from None
    if mark.get("type", "Algorithm") != "Algorithm":
        raise refusal(f"the checkpoint of a {mark['type']} alone, without its algorithm")
    has_msgpack_files = any(key.endswith((".msgpck", ".msgpack")) for key in keys)
    if mark.get("format") == "msgpack" or has_msgpack_files:
        raise refusal("a msgpack checkpoint")
    version = str(mark.get("checkpoint_version"))
    if version[:2] not in ("1.", "2."):
        raise refusal(f"a checkpoint of format {version}")
    is_old = version.startswith("1.")
    policy = OLD_POLICY if is_old else NEW_MODULE
    parent = policy.rpartition("/")[0] + "/"
    policies = {key.removeprefix(parent).partition("/") for key in keys if key.startswith(parent)}
    if others := sorted({name for name, slash, _ in policies if slash} - {"default_policy"}):
        raise refusal(f"a checkpoint of several agents ({', '.join(others)})")
    state = f"{policy}/policy_state.pkl" if is_old else f"{policy}/module_state.pkl"
    core = [OLD_STATE if is_old else NEW_CONFIG, state]
    if missing := [key for key in core if key not in keys]:
        raise InputError(f"{uri} is not a whole checkpoint: it lacks {missing[0]}.")
    parts = (policy, *NEW_CONNECTORS)
    trained = [key for key in keys if not key.startswith("eval_env_runner/")]  # with its own filter
    return [key for key in trained if key in core or any(f"{part}/" in key for part in parts)]


def _is_format_0(name: str) -> bool:
    return name.endswith(".tune_metadata")
