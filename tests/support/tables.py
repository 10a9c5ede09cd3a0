"""Reading a rollout's CSV files back."""

import csv
import io
import re

import numpy as np
import pytest


def rows_of(data):
    return list(csv.DictReader(io.StringIO(data.decode(), newline="")))


def assert_tables_agree(rollout):
    """Every cell of `steps.csv` is in a trajectory, and `episodes.csv` adds them up."""
    episodes, steps = (rows_of(rollout.read(f"{name}.csv")) for name in ("episodes", "steps"))
    assert [int(row["seed"]) for row in episodes] == rollout.manifest.score.seeds
    assert len(steps) == rollout.manifest.frames
    for index, name in enumerate(name for name in rollout.manifest.files if name.endswith(".npz")):
        saved = dict(np.load(io.BytesIO(rollout.read(name))))
        own = [dict(row) for row in steps if row["episode"] == str(index)]
        assert [int(row.pop("step")) for row in own] == list(range(len(saved["reward"])))
        for time, row in enumerate(own):
            assert len(row) == 1 + sum(array[time].size for array in saved.values())
            for column in row.keys() - {"episode"}:
                key, *place = re.split(r"\]?\[", column.removesuffix("]"))
                assert float(row[column]) == saved[key][(time, *map(int, place))], column
        for row in episodes[index : index + 1]:
            assert (int(row["episode"]), int(row["length"])) == (index, len(own))
            assert float(row["return"]) == pytest.approx(saved["reward"].sum())
            assert float(row["mean_reward"]) == pytest.approx(saved["reward"].mean())
    return episodes, steps
