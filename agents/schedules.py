"""How a setting moves from its first value to its final one over a run."""

import itertools
import math
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator

_Points: TypeAlias = tuple[tuple[float, float], ...]


def _as_schedule(given: Any) -> Any:
    if isinstance(given, str) and given.lower() in ("linear", "cosine"):
        return given.lower()
    try:
        points = tuple((float(fraction), float(value)) for fraction, value in given)
    except (TypeError, ValueError):
        points = ()
    if not points:
        raise ValueError("must be linear, cosine, or points such as [[0.5, 1e-4], [0.8, 1e-5]]")
    if not all(a <= b for a, b in itertools.pairwise([0, *(x for x, _ in points), 1])):
        raise ValueError("its points must be at rising shares of `steps`, from 0 to 1")
    if not all(0 <= value < math.inf for _, value in points):
        raise ValueError("its values must be finite, and at least 0")
    return points


Schedule: TypeAlias = Annotated[
    Literal["linear", "cosine"] | _Points, BeforeValidator(_as_schedule)
]


def scheduled(schedule: Schedule, first: float, final: float | None, fraction: float) -> float:
    """Return the value once `fraction` of the run is done.

    Without a final value, a line stays level, a cosine falls to 0, and points keep their last.
    """
    fraction = min(fraction, 1)
    if schedule == "cosine":
        return first + (1 - math.cos(math.pi * fraction)) / 2 * ((final or 0) - first)
    points = [(0.0, first), *(() if schedule == "linear" else schedule)]
    if points[-1][0] < 1:
        points.append((1, points[-1][1] if final is None else final))
    lines = [(a, b) for a, b in itertools.pairwise(points) if a[0] <= fraction and a[0] < b[0]]
    (start, low), (end, high) = lines[-1]
    return low + (fraction - start) / (end - start) * (high - low)
