"""A rollout as CSV: a row for each episode, and a row for each step."""

import csv
import io
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rollyard.core.protocols import Arrays
from rollyard.envs.spaces import Spaces
from rollyard.tasks.records.scores import Score

logger = logging.getLogger(__name__)
MOST_COLUMNS = 10_000
"""The limit on columns of actions and observations together. A spreadsheet has 16,384."""
PART_BYTES = 64 * 2**20
_FIRST = ("reward", "terminated", "truncated")
_FORMULA = re.compile(r"[\t\r]|\s*[=+@-]")


def episode_table(score: Score, metrics: Sequence[str]) -> bytes:
    """Returns episodes.csv. A metric's cell is empty where the episode never reported it."""
    own = ["episode", "seed", "return", "length", "mean_reward"]
    lines = [csv_line([*own, *(f"info.{name}" if name in own else name for name in metrics)])]
    episodes = zip(score.seeds, score.returns, score.lengths, strict=True)
    for index, (seed, total, length) in enumerate(episodes):
        measured = (column[index] if column else None for column in map(score.metrics.get, metrics))
        lines.append(_line([index, seed, total, length, total / length, *measured]))
    return b"".join(lines)


class StepTable:
    """Writes steps.csv, whose rows hold an observation, the action on it, and the outcome.

    A store takes whole files, so a table that outgrows `part_bytes` goes on in another.
    """

    def __init__(self, spaces: Spaces, part_bytes: int = PART_BYTES) -> None:
        self._shapes = _shapes(spaces)
        self._leaves = {leaf.name for leaf in (*spaces.action_leaves, *spaces.leaves)}
        self._part_bytes = part_bytes
        self._part, self._parts = io.BytesIO(), 0

    def add(self, episode: int, steps: Arrays) -> Iterator[dict[str, bytes]]:
        """Yields each part that gets full, by its name."""
        length = len(steps["reward"])
        notes = [name for name in steps if name not in (*_FIRST, *self._leaves)]
        names = (*_FIRST, *notes, *self._shapes)
        shapes = {name: steps[name].shape[1:] for name in names if name in steps}
        columns = [
            steps[name] if steps[name].ndim else np.full(length, steps[name]) for name in shapes
        ]
        columns = [c.astype(np.uint8) if c.dtype == bool else c for c in columns]
        for step in range(length):
            cells = [cell for column in columns for cell in column[step].ravel().tolist()]
            line = _line([episode, step, *cells])
            if self._part.tell() and self._part.tell() + len(line) > self._part_bytes:
                yield self.take()
            if not self._part.tell():
                self._part.write(csv_line(["episode", "step", *_column_names(shapes)]))
            self._part.write(line)

    def take(self) -> dict[str, bytes]:
        """Returns the part that is being written, by its name, and starts the next."""
        name = f"steps-{self._parts:05d}.csv" if self._parts else "steps.csv"
        full, self._part, self._parts = self._part, io.BytesIO(), self._parts + 1
        return {name: full.getvalue()}


def _shapes(spaces: Spaces) -> dict[str, tuple[int, ...]]:
    """The shapes of the arrays that get columns: no images, and the smallest others that fit."""
    shapes = {leaf.name: leaf.shape for leaf in (*spaces.action_leaves, *spaces.leaves)}
    huge = {leaf.name for leaf in spaces.leaves if math.prod(leaf.shape) > MOST_COLUMNS}
    left_out = [name for name in shapes if name in huge or name in spaces.images]
    room = MOST_COLUMNS
    for size, name in sorted((math.prod(shapes[n]), n) for n in shapes if n not in left_out):
        room -= size
        left_out += [name] if room < 0 else []
    if left_out:
        logger.warning(
            "steps.csv takes no images and at most %s columns, so only the .npz files hold %s.",
            *(f"{MOST_COLUMNS:,}", ", ".join(left_out)),
        )
    return {name: shape for name, shape in shapes.items() if name not in left_out}


def _column_names(shapes: dict[str, tuple[int, ...]]) -> Iterator[str]:
    for name, shape in shapes.items():
        yield from (name + "".join(f"[{i}]" for i in index) for index in np.ndindex(shape))


def csv_line(cells: Iterable[Any]) -> bytes:
    """Returns one line, with a quote before any text that a spreadsheet would run."""
    return _line([f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in cells])


def _line(cells: Sequence[Any]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().encode(errors="replace")
