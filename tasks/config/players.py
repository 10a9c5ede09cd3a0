"""The arguments with which a player is named and played, outside any run."""

import os
import sys
from operator import attrgetter

from pydantic import Field, NonNegativeInt, PositiveInt

from rollyard.core.config import Section
from rollyard.core.errors import InputError
from rollyard.tasks.config.run_config import MOST_EPISODES


class PlayCounts(Section):
    episodes: int | None = Field(None, ge=1, le=MOST_EPISODES)
    steps: PositiveInt | None = None
    videos: NonNegativeInt | None = None
    seed: NonNegativeInt | None = None


def player_name(player: object) -> str:
    """Return a REF or a path as text, and a function or a class as its `module:callable`."""
    if isinstance(player, str | os.PathLike):
        return str(os.fspath(player))
    module, name = getattr(player, "__module__", ""), getattr(player, "__qualname__", "")
    try:
        is_found = attrgetter(name)(sys.modules[module]) == player
    except (AttributeError, KeyError):
        is_found = False
    if not is_found:
        raise InputError(
            f"Cannot play this {type(player).__name__}. Give a REF, an ONNX file, or a function or "
            "a class that is defined at the top level of a module, a script or a notebook."
        )
    return f"{module}:{name}"
