"""Checkpoints by the count of episodes."""

import json
from pathlib import Path

from tests.support.pipelines import ENVS

EPISODES_ALONE = ("train={keep: 100, checkpoint_seconds: 1e6}", "evaluate.every=1e6")


def episodes_saved(summary):
    manifests = sorted(Path(summary.uri).glob("checkpoints/*/manifest.json"))
    return [json.loads(path.read_text())["episodes"] for path in manifests]


def test_each_multiple_is_saved_and_learning_is_the_same(run, unbroken):
    summary = run(*EPISODES_ALONE, "train.checkpoint_episodes=9")
    assert (summary.run, summary.weights_sha256) == (unbroken.run, unbroken.weights_sha256)
    counts = episodes_saved(summary)[:-1]
    assert [count // 9 for count in counts] == [1, 2, 3, 4] and all(n % 9 < 4 for n in counts)


def test_a_count_that_jumps_past_a_multiple_is_saved_also_after_a_resume(run):
    together = (f"env.id={ENVS}:Constant", "env.kwargs.ending=truncated")  # four at a time
    overrides = (*together, *EPISODES_ALONE, "train.checkpoint_episodes=7")
    run(*overrides, "stop.episodes=17")
    assert episodes_saved(run(*overrides, "stop.episodes=36")) == [8, 16, 20, 24, 28, 36]
