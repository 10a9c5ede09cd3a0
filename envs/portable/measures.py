"""Reading the user's own metrics from `info`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.errors import EnvError


def measured(info: Mapping[str, Any], key: str) -> float | None:
    if info.get(key) is None:
        return None
    try:
        return float(np.asarray(info[key]).item())
    except (TypeError, ValueError):
        kind = type(info[key]).__name__
        raise EnvError(f"env.metrics needs a number in info[{key!r}], not a {kind}") from None
