"""Training on the MPI pool, from a deployment, with S3 as the store."""

import os
import re
import signal

import pytest

from tests.pools.conftest import in_process
from tests.support import pipelines
from tests.support.pipelines import finish
from tests.support.pools import mpi_pool
from tests.support.sites import is_alive, ranks_of, until

TWO = ("agent.kind=toy", "train.resources.ranks=2")


@pytest.fixture(scope="module")
def on_two(installation):
    """Starts the pool. Returns the result of two ranks without one."""
    with mpi_pool(installation):
        yield in_process(installation, "two", *TWO)


@pytest.mark.slow
def test_a_lost_rank_or_job_leaves_no_ranks_and_the_retry_is_exact(on_two, site):
    site.gate.order = "hold"
    sources = [site.project / "corridor.yaml", *TWO, f"env.kwargs.gate={site.gate.url}"]
    overrides = pipelines.combine([*sources, "train.pool=mpi"])
    flow_run = site.submit("rollyard/pipeline", overrides=overrides, name="ranked")

    seen = set()
    for victim in ("rank", "job"):

        def new_job_has_saved(state):
            job = state.jobs and state.jobs[0].attempt
            return job and job.id not in seen and any(job.id in c.path for c in state.checkpoints)

        job = site.await_state("ranked", new_job_has_saved, "a checkpoint").jobs[0].attempt
        seen.add(job.id)
        _, *ranks = ranks_of(job.pid)
        assert [rank.environ()["SITE"] for rank in ranks] == ["ours"] * 2
        assert not [name for name in ranks[0].environ() if name.startswith("PREFECT_API")]
        os.kill(ranks[1].pid if victim == "rank" else job.pid, signal.SIGKILL)
        pids = [job.pid, *(rank.pid for rank in ranks)]
        until(lambda pids=pids: not any(map(is_alive, pids)), "the end of the job and its ranks")

    site.gate.order = "go"
    site.assert_same(site.result_of(site.ending_of(flow_run)), on_two)
    first = next(run for run in site.flow_runs("ranked") if run["name"] == "ranked-train")
    assert re.search(r"Rank 1 \(process|One of ranks 0, 1 on", first["state"]["message"])
    site.assert_nothing_runs("ranked")


@pytest.mark.slow
def test_a_rank_that_raises_is_named_and_not_retried(on_two, site):
    parent, _ = site.start_held("sinking", *TWO, "train.pool=mpi")
    site.gate.order = "raise"
    _, errors = finish(parent, 1)
    assert "The train job on mpi failed: Rank " in errors and "the floor gave way" in errors
    assert len(site.flow_runs("sinking")) == 2
    site.assert_nothing_runs("sinking")
