"""A rollout's CSV files."""

import shutil
from pathlib import Path

import numpy as np
from gymnasium import spaces as gs

import rollyard
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import open_store
from rollyard.tasks.evaluation.rollout_csv import StepTable, episode_table
from rollyard.tasks.evaluation.standalone import open_evaluator
from rollyard.tasks.records.commits import digest, load
from rollyard.tasks.records.manifests import Rollout
from rollyard.tasks.records.scores import Score
from tests.support.pipelines import TOY
from tests.support.tables import assert_tables_agree, rows_of

ENDINGS = {"terminated": np.zeros(3, bool), "truncated": np.arange(3) == 2}


def steps_of(spaces):
    seen = {leaf.name: np.ones((4, *leaf.shape), leaf.dtype) for leaf in spaces.leaves}
    actions = np.zeros((3, *spaces.action.shape), spaces.action.dtype)
    return {**seen, "action": actions, "reward": np.array([-1.0, 0, 1]), **ENDINGS}


def test_tables_can_be_added_to_a_finished_run(unbroken, store):
    shutil.copytree(unbroken.uri, store / unbroken.run)
    summary = rollyard.run(*TOY, "rollout.csv=true", "env.metrics={left: sum}", store=store)
    episodes, steps = assert_tables_agree(load(open_store(summary.rollout), Rollout))
    assert list(steps[0]) == [
        *("episode", "step", "reward", "terminated", "truncated"),
        *("action", "observation[0]", "observation[1]"),
    ]
    assert sum(float(row["left"]) for row in episodes) == sum(row["action"] == "0" for row in steps)


def test_a_rollout_without_tables_keeps_the_name_that_it_always_had(unbroken):
    settings = [Path(unbroken.snapshot).name, {"episodes": 4, "videos": 0}, {}]
    assert unbroken.rollout.endswith(digest(settings)[:8])
    assert not list(Path(unbroken.rollout).rglob("*.csv"))


def test_an_episode_that_is_cut_short_has_steps_but_no_return(unbroken, tmp_path):
    store = open_store(Path(unbroken.uri).parent)
    with open_evaluator(unbroken.run, store, ["rollout.csv=true"], None, False) as playback:
        rollout = playback.rollout(None, 35, 0, str(tmp_path))
    episodes, steps = assert_tables_agree(rollout)
    assert len(steps) == 35 and int(steps[-1]["episode"]) == len(episodes) > 0


def test_images_and_huge_arrays_get_no_columns(caplog):
    wide = {name: gs.Box(0, 1, (size,)) for name, size in [("a", 7000), ("b", 6000), ("c", 10**6)]}
    seen = gs.Dict({**wide, "camera": gs.Box(0, 255, (8, 8, 3), np.uint8), "n": gs.Discrete(10**6)})
    spaces = Spaces(seen, gs.MultiDiscrete([[2, 3]]))
    table = StepTable(spaces)
    assert not list(table.add(0, steps_of(spaces) | {"task": np.array(7)}))
    rows = rows_of(table.take()["steps.csv"])
    assert list(rows[0])[5:9] == ["task", "action[0][0]", "action[0][1]", "observation.b[0]"]
    assert (len(rows[2]), rows[2]["task"], rows[2]["observation.n"]) == (6009, "7", "1")
    assert "observation.c, observation.camera, observation.a." in caplog.text


def test_a_long_table_is_handed_over_in_parts_with_their_own_headers():
    spaces = Spaces(gs.Box(0, 1, (2,)), gs.Discrete(2))
    table, parts = StepTable(spaces, part_bytes=200), {}
    for episode in range(4):
        for part in table.add(episode, steps_of(spaces)):
            parts |= part
    parts |= table.take()
    assert list(parts) == ["steps.csv", "steps-00001.csv", "steps-00002.csv"]
    assert max(map(len, parts.values())) <= 200
    rows = [(row["episode"], row["reward"]) for data in parts.values() for row in rows_of(data)]
    assert rows == [(str(i), reward) for i in range(4) for reward in ("-1.0", "0.0", "1.0")]


def test_a_metric_of_any_name_stays_text_and_keeps_its_column():
    names = ["=1+1", "+a", "-b", "@c", "seed", 'x,"y"\nz']
    outcome = {"seed": 6, "reward": -3.0, "frames": 2, "metrics": dict.fromkeys(names, -1.0)}
    score = Score.of([{"outcome": outcome, "capped": False}])
    [row] = rows_of(episode_table(score, [*names, "never"]))
    assert row == {
        **{"episode": "0", "seed": "6", "return": "-3.0", "length": "2", "mean_reward": "-1.5"},
        **dict.fromkeys(["'=1+1", "'+a", "'-b", "'@c", "info.seed", names[-1]], "-1.0"),
        "never": "",
    }
