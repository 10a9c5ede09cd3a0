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
