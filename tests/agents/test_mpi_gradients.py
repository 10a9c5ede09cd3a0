"""Ranks under a real mpiexec learn what one process would."""

import json
import subprocess
import sys

import pytest

from rollyard.infra.mpi.launcher import launch_command, rank_variables
from tests.support.pipelines import ENVS, MLSH, PPO, ROOT

pytestmark = pytest.mark.integration

# Minibatches hold all the rows, since ranks shuffle theirs in another way than one process.
VECTORS = [*PPO, "env.count=6", "agent={batch_size: 96, n_epochs: 3, final_learning_rate: null}"]
IMAGES = [*VECTORS, f"env.id={ENVS}:Lamp"]
# Each group spans two ranks, and the middle rank has a part of both.
GROUPS = [*MLSH, "env.count=6", "agent={n_minibatches: 1, stagger: true, random_override: 0.3}"]


def on_three_ranks(*configs, **variables):
    program = [sys.executable, "-m", "mpi4py", "-m", "tests.support.mpi_gradients"]
    done = subprocess.run(
        [*launch_command(3), *program, *map(json.dumps, configs)],
        env=rank_variables() | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    results = list(map(json.loads, done.stdout.splitlines()))
    for result in results:
        assert result["identical"]
        assert result["errors"] == pytest.approx(dict.fromkeys(result["errors"], 0), abs=1e-3)
    return results


def test_gradients_equal_one_processs_and_take_one_sum_for_each_step():
    pooled, averaged, grouped = on_three_ranks(VECTORS, IMAGES, GROUPS)
    assert {"state/shared/first", "state/shared/second"} <= averaged["errors"].keys()
    assert {"state/master_moments/first", "state/masters"} <= grouped["errors"].keys()
    assert (pooled["sums"], averaged["sums"]) == (0, 3 + 1)
    assert grouped["sums"] == (2 + (2 + 2)) / 2  # a warm-up, and then one group's joint phase


@pytest.mark.slow
def test_they_do_on_jax_too():
    [averaged] = on_three_ranks(
        [*IMAGES, "agent.share_features_extractor=false"], KERAS_BACKEND="jax"
    )
    assert averaged["sums"] == 3 + 1
