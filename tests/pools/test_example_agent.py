"""An agent from another package on a process pool."""

import os

import pytest

from tests.support import example_agent
from tests.support.pipelines import ROOT, curve

pytestmark = pytest.mark.slow
CARTPOLE = ["env.id=CartPole-v1", "agent.kind=linear", "steps=50_000", "rollout.episodes=10"]
STEPS = ("prefill", "train", "evaluate", "snapshot", "rollout")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = example_agent.install(tmp_path_factory.mktemp("example"))
    return {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, folder]))}


def test_it_learns_on_a_pool_as_in_one_process(site, installed, tmp_path):
    site.deploy("pools.linear.type=process")
    site.start_worker("linear", **installed)
    try:
        site.await_workers("linear")
        placed = [f"{step}.pool=linear" for step in STEPS]
        pooled, errors = site.command("run", *CARTPOLE, *placed, "--json", **installed)
    finally:
        site.stop_worker("linear")
    assert "[linear] Step " in errors
    assert pooled["exact"] and pooled["mean_return"] >= 475

    alone, _ = site.command("run", *CARTPOLE, "--store", tmp_path, "--json", **installed)
    assert pooled["weights_sha256"] == alone["weights_sha256"]
    assert curve(pooled["uri"]) == curve(alone["uri"])


def test_a_pool_that_lacks_it_says_so(site, installed):
    config = [*CARTPOLE, "train.pool=process", "--name", "lacking"]
    _, errors = site.command("run", *config, status=2, **installed)
    assert "unknown agent linear" in errors and "Traceback" not in errors
