import contextlib

import pytest

from rollyard.core.errors import InputError
from rollyard.tasks.distributed.ray.pool import WorkerPool
from rollyard.tasks.distributed.ray.worker import BuildCall, PlayWorker
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.jobs.watchdog import Watchdog
from tests.support.jobs import claimed
from tests.support.pipelines import stored_run


@pytest.mark.parametrize("content", ["1", "2"])
def test_a_ray_node_plays_only_with_the_jobs_input_files(store, tmp_path, content):
    (table := tmp_path / "table.txt").write_text("1")
    handle = claimed(store, "env.id=tests.support.hosts:Priced", f"env.kwargs.path={table}")
    run = stored_run(store, handle["run"])
    job = Job(run, handle["attempt"], Watchdog(60, "It"), contextlib.ExitStack())
    worker = PlayWorker(WorkerPool(job)._spec, "far")
    worker._call = call = BuildCall(print, None)
    table.write_text(content)
    answer = worker.work(call, lambda _, item: item, "played")
    if content == "1":
        assert answer == "played"
    else:
        assert isinstance(answer, InputError) and str(table) in str(answer)
