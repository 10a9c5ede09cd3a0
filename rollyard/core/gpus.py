"""NVIDIA GPUs: dividing a machine's among its processes, and saying why none is seen."""

import importlib
import os
import socket
import subprocess
import sys
from importlib import metadata
from typing import Literal, TypeAlias

from rollyard.core.errors import InputError
from rollyard.core.keras_import import import_quietly

Framework: TypeAlias = Literal["tensorflow", "jax", "torch"]
Library: TypeAlias = Literal["keras"] | Framework
VISIBLE = "CUDA_VISIBLE_DEVICES"
_DRIVER_SECONDS = 60


def visible_gpus() -> list[str]:
    """The GPUs that this process may use. This does not start CUDA, so they can still be chosen."""
    if VISIBLE not in os.environ:
        return _ask_driver()[0]
    named = [name.strip() for name in os.environ[VISIBLE].split(",")]
    return [name for name in named if name and not name.startswith("-")]


def take_gpus(place: int, count: int = 1) -> None:
    """Leaves the machine's process number `place` its own GPUs. With too few, they are shared."""
    if len(found := visible_gpus()) > count:
        own = (found[(place * count + i) % len(found)] for i in range(count))
        os.environ[VISIBLE] = ",".join(own)


def take_free_gpus(count: int) -> None:
    """Leaves this process GPUs that no other job on the machine has taken, if there are enough."""
    if len(found := visible_gpus()) <= count:
        return
    for place in range(len(found) // count):
        # An abstract socket's name is the machine's, and is free again once its process has died.
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0rollyard-gpu-{found[place * count]}")
        except OSError:
            claim.close()
        else:
            claim.detach()
            take_gpus(place, count)
            return
    take_gpus(os.getpid(), count)


def loaded_library() -> Library | None:
    libraries: tuple[Library, ...] = ("keras", "torch", "jax", "tensorflow")
    return next((name for name in libraries if sys.modules.get(name)), None)


def require_gpu(key: str, library: Library | None) -> None:
    """Raises InputError unless the library sees a GPU, or with None, the driver does."""
    framework = _framework(library) if library else None
    if framework and _sees_gpu(framework):
        return
    cause = _why_hidden() or (framework and _why_unused(framework))
    if cause:
        raise InputError(f"{key} asks for a GPU, but {cause}")


def _framework(library: Library) -> Framework:
    if library != "keras":
        return library
    import_quietly("keras")
    backend: Framework = sys.modules["keras"].backend.backend()
    return backend


def _sees_gpu(framework: Framework) -> bool:
    module = importlib.import_module(framework)
    if framework == "tensorflow":
        return bool(module.config.list_physical_devices("GPU"))
    return bool(
        module.cuda.is_available() if framework == "torch" else module.default_backend() != "cpu"
    )


def _why_hidden() -> str | None:
    if VISIBLE in os.environ and not visible_gpus():
        return f"{VISIBLE}={os.environ[VISIBLE]} hides them all. Unset it."
    found, said = _ask_driver()
    if found:
        return None
    return (
        f"NVIDIA's driver shows none on {os.uname().nodename} ({said}). Use a machine with a GPU "
        "and its driver, give a container access to it, or remove the key."
    )


def _why_unused(framework: Framework) -> str:
    installed = {found.name.lower().replace("_", "-") for found in metadata.distributions()}
    cudnns = sorted(name for name in installed if name.startswith("nvidia-cudnn-cu"))
    if len(cudnns) > 1:
        remedy = (
            f"{' and '.join(cudnns)} overwrite each other. Install the gpu extra and the rllib "
            "extra in separate environments."
        )
    elif framework == "tensorflow" and "nvidia-cudnn-cu12" not in cudnns:
        remedy = (
            "its CUDA libraries are missing. Install the gpu extra: pip install '.[gpu]' in "
            "Rollyard's folder, or add gpu to the image's EXTRAS."
        )
    elif framework == "jax" and not any(name.startswith("jax-cuda") for name in installed):
        remedy = "its CUDA plugin is missing. Install jax[cuda12]."
    elif framework == "torch" and not sys.modules["torch"].version.cuda:
        remedy = "this build of it is for CPUs. Install one for CUDA."
    else:
        remedy = (
            f"the driver may be too old for its CUDA libraries, or {VISIBLE} may name no device. "
            "TF_CPP_MIN_LOG_LEVEL=0 shows what TensorFlow and JAX tried."
        )
    return f"{framework} sees none, although the driver does: {remedy}"


def _ask_driver() -> tuple[list[str], str]:
    """The machine's GPUs by index, as any host can name them, and what explains an empty list."""
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_DRIVER_SECONDS)
    except OSError:
        return [], "nvidia-smi is not found"
    except subprocess.TimeoutExpired:
        return [], "nvidia-smi does not answer"
    found = [line for line in done.stdout.split() if line.startswith("GPU-")]
    return list(
        map(str, range(len(found)))
    ), f"nvidia-smi: {' '.join((done.stdout + done.stderr).split())}"
