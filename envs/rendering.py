"""Chooses and checks the graphics library for rendering without a display."""

import ctypes.util
import functools
import logging
import os
import sys
from importlib.metadata import distributions

from rollyard.core.errors import InputError

logger = logging.getLogger(__name__)
_LIBRARIES = {"egl": ("EGL", "libegl1"), "osmesa": ("OSMesa", "libosmesa6")}


def headless_renderer() -> str | None:
    """What MUJOCO_GL should be here, if there is no display and a library can do without one."""
    if sys.platform != "linux" or os.environ.get("DISPLAY"):
        return None
    return next(
        (name for name, (lib, _) in _LIBRARIES.items() if ctypes.util.find_library(lib)), None
    )


def headless_variables() -> dict[str, str]:
    """Environment variables with which SDL and MuJoCo render without a display."""
    variables = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
    renderer = headless_renderer()
    return variables | {"MUJOCO_GL": renderer} if renderer else variables


def require_renderer() -> None:
    """Raises InputError if a library for rendering is missing. The user's MUJOCO_GL is kept."""
    chosen = os.environ.get("MUJOCO_GL", "").lower()
    if chosen in _LIBRARIES and not ctypes.util.find_library(_LIBRARIES[chosen][0]):
        library, package = _LIBRARIES[chosen]
        raise InputError(f"MUJOCO_GL is {chosen}, but lib{library} is missing. Install {package}.")
    is_headless = sys.platform == "linux" and not os.environ.get("DISPLAY")
    if not chosen and is_headless and not headless_renderer():
        raise InputError(
            "Rendering without a display needs libEGL or libOSMesa, and both are missing. "
            "Install libegl1 or libosmesa6."
        )


@functools.cache
def warn_of_two_pygames() -> None:
    """Pip installs one over the other without a word."""
    if all(any(distributions(name=name)) for name in ("pygame", "pygame-ce")):
        logger.warning(
            "pygame and pygame-ce are both installed, and have overwritten each other's files. "
            "Run: pip uninstall pygame pygame-ce && pip install pygame-ce"
        )
