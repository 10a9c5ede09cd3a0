"""The arguments with which a player is named and played, outside any run."""

import os

from pydantic import Field, NonNegativeInt, PositiveInt

from rollyard.core.config import Section
from rollyard.core.errors import InputError
from rollyard.tasks.config.callables import described, name_of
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
    if name := name_of(player):  # an older definition is refused, as it may be the incumbent
        return name
    raise InputError(
        f"Cannot play {described(player)}. Give a REF, an ONNX file, or a function or a class that "
        "is defined at the top level of a module, a script or a notebook."
    )
