import json
import math

import numpy as np
import pytest

from rollyard.core.errors import DamagedError, InputError
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.infra.stores import open_store
from rollyard.tasks.records import array_trees, commits
from rollyard.tasks.records.scores import Score


def test_a_tree_comes_back_with_its_types():
    turned = np.arange(6).reshape(2, 3).T
    tree = {"a": [turned, np.array(True), np.zeros((0, 2))], 3: (2**100, -math.inf, b"\0", None)}
    tree["scalar"], tree["array"] = np.float16(1.5), "a key that the format uses too"
    np.testing.assert_equal(back := array_trees.unpack(array_trees.pack(tree)), tree)
    assert type(back[3]) is tuple and type(back["scalar"]) is np.float16
    assert back["a"][1].shape == () and back["a"][0].flags.writeable


@pytest.mark.parametrize("value", [object(), np.array([{}]), {1, 2}, len])
def test_nothing_that_could_be_code_is_saved(value):
    with pytest.raises(InputError, match="cannot be saved"):
        array_trees.pack({"state": value})


@pytest.mark.parametrize("damage", [b"", b"[]", b"null", b"{}", b"\xff\xfe\0"])
def test_a_record_that_is_not_one_is_damaged(damage):
    with pytest.raises(DamagedError, match="somewhere"):
        commits.Manifest.decode(damage, "somewhere")


def test_an_edited_record_is_damaged():
    edited = json.loads(commits.Manifest().encode()) | {"time": "2001-01-01T00:00:00Z"}
    with pytest.raises(DamagedError):
        commits.Manifest.decode(json.dumps(edited).encode(), "somewhere")


def test_a_newer_format_is_refused_by_name():
    with pytest.raises(InputError, match=rf"format {commits.FORMAT + 1}.*Upgrade"):
        commits.Manifest.decode(commits.Manifest(format=commits.FORMAT + 1).encode(), "somewhere")


def test_a_manifest_cannot_point_outside_its_folder(store):
    root = open_store(store)
    root.write("secret", b"x")
    file = commits.File(path="../secret", sha256=commits.sha256(b"x"), size=1)
    stored = commits.commit(root / "folder", commits.Manifest(files={"weights": file}))
    with pytest.raises(InputError, match="does not stay inside"):
        stored.read("weights")


def test_the_first_commit_of_a_folder_stands(store):
    folder = open_store(store)
    first = commits.commit(
        folder, commits.Manifest(files=commits.write_files(folder, {"a": b"1"}, "x"))
    )
    later = commits.commit(
        folder, commits.Manifest(files=commits.write_files(folder, {"a": b"2"}, "y"))
    )
    assert later == first and later.read("a") == b"1"


def test_the_interval_agrees_with_theory():
    returns = np.random.default_rng(0).normal(10, 2, 400)
    outcomes = [{"seed": 0, "reward": value, "frames": 1, "metrics": {}} for value in returns]
    score = Score.of([{"outcome": outcome, "capped": False} for outcome in outcomes])
    margin = 1.96 * returns.std() / 20
    assert score.interval == pytest.approx(
        (returns.mean() - margin, returns.mean() + margin), abs=0.02
    )


def test_purposes_never_share_a_seed_and_seeds_stay_what_they_are():
    for purpose in Purpose:
        seeds = {episode_seed(seed, purpose, n) for seed in range(10) for n in range(100)}
        assert len(seeds) == 1000 and max(seeds) < 2**31
        assert {seed % 4 for seed in seeds} == {purpose}
    assert episode_seed(0, Purpose.EVALUATE, 0) == 444955869
