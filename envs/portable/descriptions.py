"""Spaces as plain values. `envs/spaces.py` rebuilds them."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces as gs
from numpy.typing import NDArray

LEAVES = (gs.Box, gs.Discrete, gs.MultiDiscrete, gs.MultiBinary)
VERSION = 2
"""Of the rules by which spaces are read and scaled. A run and its snapshots keep theirs for good.

Under version 1 (stored formats 1 to 4) no action bound of 1e9 or more counts, every image is scaled
by its bounds, observations are standardised in float32 with their outliers, and normalising
wrappers stay in.
"""


def describe(space: gs.Space[Any]) -> dict[str, Any]:
    if isinstance(space, gs.Dict):  # pairs, because the order of the keys matters
        return {"kind": "Dict", "spaces": [[k, describe(v)] for k, v in space.spaces.items()]}
    if isinstance(space, gs.Tuple):
        return {"kind": "Tuple", "spaces": [describe(child) for child in space.spaces]}
    if not isinstance(space, LEAVES):
        return {"kind": "Other", "name": type(space).__name__, "text": str(space)}
    shared = {"shape": [int(n) for n in space.shape or ()], "dtype": str(space.dtype)}
    if isinstance(space, gs.Box):
        return {"kind": "Box", "low": _bound(space.low), "high": _bound(space.high), **shared}
    if isinstance(space, gs.Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start), **shared}
    if isinstance(space, gs.MultiDiscrete):
        start = getattr(space, "start", np.zeros_like(space.nvec))  # new in Gymnasium 0.29
        sizes = {"n": space.nvec.tolist(), "start": start.tolist()}
        return {"kind": "MultiDiscrete", **sizes, **shared}
    return {"kind": "MultiBinary", "n": np.asarray(space.n).tolist(), **shared}


def _bound(bound: NDArray[Any]) -> list[Any]:
    """Flat; one entry if all are equal; infinities as text, since JSON has none."""
    flat = bound.ravel()
    values = flat[:1] if np.all(flat == flat[:1]) else flat
    return [value if np.isfinite(value) else str(value) for value in values.tolist()]
