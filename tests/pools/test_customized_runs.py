"""The examples of a curriculum, a memory and an encoder, killed at random and moved to pools."""

import random
import shutil
import time

import pytest

from tests.support.pipelines import ROOT, curve, finish

BRIEF = ["stop.target_return=", "evaluate.episodes=2", "rollout={episodes: 1, videos: 0}", "--json"]


@pytest.mark.slow
@pytest.mark.parametrize("example", ["curriculum", "memory", "encoder"])
def test_it_ends_on_the_unbroken_hash(site, tmp_path, example):
    for file in ROOT.glob(f"examples/{example}.*"):
        shutil.copy(file, tmp_path)
    run = ["run", f"{example}.yaml", "steps=20_000", "evaluate.every=2000", "--name", example]
    run += ["train.checkpoint_seconds=0.1", *BRIEF]
    unbroken, _ = site.command(*run, "--store", site.folder / "unbroken", cwd=tmp_path)

    rng = random.Random(example)
    for step in sorted(rng.sample(range(2000, 14_000), 2)):
        parent = site.start(*run, "evaluate.pool=second", cwd=tmp_path)
        passed = f"checkpoints/{step:012d}"
        site.await_state(
            example, lambda now, at=passed: any(x.path > at for x in now.checkpoints), "a step"
        )
        time.sleep(rng.uniform(0, 0.2))
        parent.kill()
        finish(parent, -9)
    summary, _ = site.command(*run, "evaluate.pool=second", "train.pool=process", cwd=tmp_path)
    assert summary["exact"] and summary["weights_sha256"] == unbroken["weights_sha256"]
    assert curve(summary["uri"]) == curve(unbroken["uri"])


@pytest.mark.slow
def test_self_play_and_its_fixed_opponents_reach_the_pools(site, tmp_path):
    (tmp_path / "bots.py").write_text("def first(seen):\n    return seen['action_mask'].argmax()\n")
    run = ["run", "tictactoe", "steps=5000", "evaluate.every=2500", *BRIEF]
    site.command(*run, "--name", "elder", cwd=tmp_path)
    site.command("export", "elder", "--onnx", "elder.onnx", cwd=tmp_path)
    run += ["evaluate.env.opponents=[bots:first, elder, elder.onnx]", "evaluate.episodes=12"]
    here, _ = site.command(*run, "--name", "here", cwd=tmp_path)
    pools = "evaluate.pool=second", "rollout.pool=second", "train.pool=process"
    there, _ = site.command(*run, *pools, "rollout.videos=1", "--name", "there", cwd=tmp_path)
    assert there["exact"] and there["videos"]
    assert (there["weights_sha256"], there["metrics"]) == (here["weights_sha256"], here["metrics"])
