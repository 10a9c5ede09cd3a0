"""Playing checkpoints that RLlib and Tune wrote by themselves."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rollyard
from rollyard.core.ray_cluster import ON_CLUSTER
from rollyard.infra.stores import open_store
from rollyard.tasks.evaluation.standalone import open_evaluator
from tests.support.pipelines import ROOT, command

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("rllib checkpoints")]
MODULE = "tests.support.plain_rllib"


@pytest.fixture(scope="module", params=["new", pytest.param("old", marks=pytest.mark.slow)])
def trial(request, tmp_path_factory):
    """Its folder, and the return that RLlib's own evaluation found."""
    script = [sys.executable, ROOT / "tests/support/plain_rllib.py", request.param]
    lean = os.environ | {"OMP_NUM_THREADS": "1", "RLLIB_TEST_NO_TF_IMPORT": "1"}
    done = subprocess.run(
        [*script, tmp_path_factory.mktemp("tune")],
        env=lean,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    score, folder = done.stdout.split()[-2:]
    return Path(folder), float(score)


def evaluate(ref, *overrides, trust=True):
    with open_evaluator(str(ref), open_store("runs"), overrides, None, trust, [MODULE]) as playback:
        return playback.evaluate(5).mean_return


def test_a_trial_rolls_out_at_its_trained_score(trial, tmp_path):
    folder, score = trial
    options = ("--import", MODULE, "--steps", 45, "--videos", 1, "--out", tmp_path, "--json")
    result, _ = command("rollout", folder, "--trust", *options)
    assert result["returns"] == [score] * 4 and score == 30  # as evaluation_config pays
    assert result["snapshot"].endswith("checkpoint_000001") and len(result["videos"]) == 1
    episodes = [np.load(path) for path in sorted(tmp_path.glob("episode-*"))]
    assert [len(episode["action"]) for episode in episodes] == [10, 10, 10, 10, 5]


@pytest.mark.slow
def test_a_clusters_nodes_play_it_too(trial, tmp_path):
    options = ("--trust", "--import", MODULE, "--episodes", 3, "--json")
    result, _ = command("evaluate", trial[0], *options, cwd=tmp_path, **{ON_CLUSTER: 1})
    assert result["returns"] == [trial[1]] * 3


def test_a_checkpoint_plays_from_s3_with_other_settings(trial, bucket):
    checkpoint = trial[0] / "checkpoint_000001"
    for path in filter(Path.is_file, checkpoint.rglob("*")):
        open_store(bucket).write(str(path.relative_to(checkpoint)), path.read_bytes())
    stale = "eval_env_runner/env_to_module_connector/state.pkl"
    open_store(bucket).write(stale, b"an evaluation's own filter, which must not be used")
    assert evaluate(bucket, "env.kwargs.pay=2") == 20
    assert 10 < evaluate(bucket, "evaluate.deterministic=false") <= 30


def test_what_cannot_be_restored_is_refused_by_name(trial, tmp_path):
    folder = shutil.copytree(trial[0] / "checkpoint_000001", tmp_path / "copy")
    with pytest.raises(rollyard.InputError, match="add --trust"):
        evaluate(folder, trust=False)
    stacking = "{id: 'gymnasium.wrappers:FrameStackObservation', kwargs: {stack_size: 2}}"
    with pytest.raises(rollyard.InputError, match="was made for"):
        evaluate(
            folder,
            f"env.wrappers={stacking}",
        )

    [weights] = [*folder.rglob("module_state.pkl"), *folder.rglob("policy_state.pkl")][-1:]
    weights.write_bytes(weights.read_bytes()[:99])
    with pytest.raises(rollyard.InputError, match="cannot restore the checkpoint"):
        evaluate(folder)
    weights.unlink()
    with pytest.raises(rollyard.InputError, match=r"it lacks .*_state\.pkl"):
        evaluate(folder)
    shutil.copytree(weights.parent, weights.parent.with_name("rival"))
    with pytest.raises(rollyard.InputError, match=r"several agents \(rival\)"):
        evaluate(folder)
    (folder / "rllib_checkpoint.json").write_text(json.dumps({"checkpoint_version": "3.0"}))
    with pytest.raises(rollyard.InputError, match=r"a checkpoint of format 3\.0"):
        evaluate(folder)
    (folder / "checkpoint-7.tune_metadata").touch()
    with pytest.raises(rollyard.InputError, match=r"format 0\.1"):
        evaluate(folder)
