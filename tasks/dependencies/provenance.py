"""What a run was made with: checksums of its code, package versions, git commit and machine."""

import contextlib
import functools
import importlib
import json
import os
import platform
import re
import subprocess
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias

from rollyard.agents.capabilities import encoder_of
from rollyard.agents.config import AgentConfig
from rollyard.agents.nn.user_encoder import UserEncoder
from rollyard.core.errors import InputError
from rollyard.core.keras_import import import_quietly, importing_for_forks
from rollyard.core.libraries import THREAD_VARIABLES, usable_cores
from rollyard.envs.factory import Factory
from rollyard.envs.fingerprint import code_fingerprint
from rollyard.envs.joint_policy import policy_spaces
from rollyard.envs.portable.builder import find_callable
from rollyard.envs.portable.checksums import checksum
from rollyard.envs.portable.main_code import PREFIX, MainCode
from rollyard.envs.portable.source_files import sources_of
from rollyard.envs.spaces import Spaces
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies.hook_classes import hook_class
from rollyard.tasks.records.commits import digest, sha256

_Definitions: TypeAlias = dict[str, Callable[..., Any]]
_LAYERS = ("core", "infra", "envs", "agents", "tasks", "flows")
_NUMERIC_PACKAGES = ("rollyard", "gymnasium", "keras", "mujoco", "numpy")
_CLASS = re.compile(r'"(\w+(?:\.\w+)*):\w+"')
_first_seen: dict[str, str] = {}
KERNEL_VARIABLES = (
    "NPY_DISABLE_CPU_FEATURES",
    "ONEDNN_MAX_CPU_ISA",
    "OPENBLAS_CORETYPE",
    "XLA_FLAGS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    *THREAD_VARIABLES,
    "TF_ENABLE_ONEDNN_OPTS",
)


@functools.cache
def packages() -> dict[str, str]:
    # Each access to a distribution's name or version would parse its whole description again.
    headers = [found.metadata for found in metadata.distributions()]
    installed = {found["Name"]: found["Version"] for found in reversed(headers) if "Name" in found}
    return {"python": platform.python_version(), **dict(sorted(installed.items()))}


@functools.cache
def release() -> str:
    """Return Rollyard's version and a checksum of its source, as commits share a version."""
    modules = {}
    for layer in _LAYERS:
        [folder] = importlib.import_module(f"rollyard.{layer}").__path__
        for path in Path(folder).rglob("*.py"):
            source = path.read_bytes().replace(b"\r\n", b"\n")
            modules[f"{layer}/{path.relative_to(folder)}"] = sha256(source)
    return f"{metadata.version('rollyard')}+{digest(modules)[:8]}"


def git_commit() -> dict[str, str | bool] | None:
    """Return the working directory's commit, or None outside a repository."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=20).decode()

    try:
        commit = git("rev-parse", "HEAD").strip()
        return {"commit": commit, "dirty": bool(git("status", "--porcelain", "-uno"))}
    except (OSError, subprocess.SubprocessError):
        return None


def cpu() -> str:
    with contextlib.suppress(OSError):
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return model[1]
    return platform.machine()


def machine(ranks: int = 1, actors: int = 0) -> dict[str, str]:
    """Return all that may change how floating-point results round."""
    facts = {"CPU": cpu(), "cores": str(usable_cores())}
    if ranks > 1:
        facts["ranks"] = str(ranks)
    if actors:
        facts["actors"] = str(actors)
    for name in (*_NUMERIC_PACKAGES, os.environ.get("KERAS_BACKEND", "tensorflow")):
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[name] = metadata.version(name)
    return facts | {name: os.environ[name] for name in KERNEL_VARIABLES if name in os.environ}


def agent_code(agent: AgentConfig) -> dict[str, str]:
    """Return checksums of an outside agent's source files, and of the classes that it names.

    Raises InputError if a file was edited after this process may have loaded it.
    """
    settings = agent.model_dump(mode="json", exclude={"encoder"} if encoder_of(agent) else None)
    named = [type(agent).__module__, *_CLASS.findall(json.dumps(settings))]
    return _loaded_code(named, "The agent")


def encoder_facts(agent: AgentConfig, spaces: Spaces) -> dict[str, str]:
    """Return what a user's encoder adds to `machine`. Its graph holds any data that it has read."""
    built = (UserEncoder.built(encoder_of(agent), own) for own in policy_spaces(spaces))
    if not (graphs := b"".join(encoder.graph for encoder in built if encoder)):
        return {}
    return {"agent.encoder": sha256(graphs), "onnxruntime": metadata.version("onnxruntime")}


def plugged_in_code(config: RunConfig) -> dict[str, dict[str, str]]:
    """Return the same of `train.hooks` and `agent.encoder`, by key. This imports them."""
    hooks, encoders = _hooks_and_encoders(config)
    return {
        "train.hooks": _code_of(hooks, "A hook"),
        "agent.encoder": _code_of(encoders, "The encoder"),
    }


def training_code(config: RunConfig) -> dict[str, str]:
    plugged_in = plugged_in_code(config)
    return agent_code(config.agent) | plugged_in["train.hooks"] | plugged_in["agent.encoder"]


def mutable_variables(config: RunConfig) -> set[str]:
    """Return the variables in `training_code` that a hook or an encoder may have changed itself."""
    hooks, encoders = _hooks_and_encoders(config)
    in_main = _main_code(hooks | encoders)
    return {PREFIX + name for name in in_main.variables} - in_main.constants()


def _hooks_and_encoders(config: RunConfig) -> tuple[_Definitions, _Definitions]:
    hooks, encoders = {hook.id: hook_class(hook) for hook in config.train.hooks}, {}
    if name := encoder_of(config.agent):
        with importing_for_forks():  # the run has yet to choose its threads
            import_quietly("keras")
        encoders[name] = find_callable(name, "agent.encoder")
    return hooks, encoders


def _main_code(named: _Definitions) -> MainCode:
    return MainCode({k.removeprefix(PREFIX): v for k, v in named.items() if k.startswith(PREFIX)})


def _code_of(definitions: _Definitions, whose: str) -> dict[str, str]:
    """Of a script or notebook, the definitions count, with the code and variables that they use."""
    in_main, modules = _main_code(definitions), [name.partition(":")[0] for name in definitions]
    variables = {name: value[:4] for name, value in in_main.variable_checksums().items()}
    return _loaded_code(modules, whose, in_main.modules) | in_main.checksums() | variables


def _loaded_code(modules: list[str], whose: str, imported: Iterable[str] = ()) -> dict[str, str]:
    found = {}
    for name, path in sources_of(modules, imported).files.items():
        found[name] = checksum(path)
        if _first_seen.setdefault(str(path), found[name]) != found[name]:
            raise InputError(f"{whose}'s {name} was edited after it was loaded. Restart Python.")
    return dict(sorted(found.items()))


def env_code(config: RunConfig) -> dict[str, str]:
    """Return checksums of the source files of the run's environments."""
    code = code_fingerprint(Factory.of(config.env))
    if config.evaluate.env:
        code |= code_fingerprint(Factory.of(config.evaluation_env))
    return code


def differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Return the keys whose values differ, or that only one of the two has."""
    return [key for key in sorted(old | new) if old.get(key) != new.get(key)]


def differing_in_common(then: dict[str, str], now: dict[str, str]) -> list[str]:
    """Return the keys that both have, and whose values differ."""
    return [name for name in sorted(now) if then.get(name, now[name]) != now[name]]
