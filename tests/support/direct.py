"""The pipeline without Prefect's server and engine, for tests that are not about Prefect.

As a program, this module is the `rollyard` command with that change.
"""

import contextlib
import json
import os
import sys

from rollyard.agents.capabilities import preload
from rollyard.cli import app
from tests.support.shortcuts import skip_fsync

SHARED_SERVER = "TEST_SHARED_SERVER"


class DirectExecutor:
    """Calls each step's function, and keeps its result in the store."""

    def __init__(self, job):
        self.folder = job.run.folder / "results"

    def running(self, task, result_key):
        return contextlib.nullcontext(task.fn)

    def keep(self, key, result):
        self.folder.write(key, json.dumps(result).encode())

    def read(self, key):
        return json.loads(self.folder.read(key))


def run_in_foreground(plan):
    """Stands in for `rollyard.flows.foreground.run_in_foreground`."""
    from rollyard.flows.pipeline import open_parent_job, run_rounds
    from rollyard.flows.work_pools.requirements import ready_bundle
    from rollyard.flows.work_pools.supervisor import claim_with_pools
    from rollyard.tasks.jobs import signals

    with signals.deferred():
        bundle = ready_bundle(plan)
        if plan.trains_here:
            preload(plan.config.agent)
        with open_parent_job(claim_with_pools(plan, bundle)) as job:
            run_rounds(job, DirectExecutor(job))


def run_group_in_foreground(plan):
    """Stands in for its namesake, and runs the members in this process, one after the other."""
    from rollyard.core.errors import NonFiniteError
    from rollyard.tasks.groups import lifecycle
    from rollyard.tasks.groups.search_plan import plan_next_stage
    from rollyard.tasks.reports.publishing import publish_group

    group, attempt = plan.group, lifecycle.claim(plan, "direct")
    with lifecycle.holding(group, attempt):
        while plan and plan.pending:
            for _, member in plan.pending:
                with contextlib.suppress(NonFiniteError):
                    run_in_foreground(member)
            if plan := plan_next_stage(group, local=True):
                group.update_as(attempt, lambda s, p=plan: s.next_stage(p.listed, p.search))
        lifecycle.close(group, attempt, publish_group)


def main():
    skip_fsync()
    if sys.argv[1] == "run":
        from rollyard.flows import foreground, temporary_server

        foreground.run_in_foreground = run_in_foreground
        if address := os.environ.get(SHARED_SERVER):
            temporary_server.start = lambda: temporary_server.TemporaryServer(
                *address.split(), None
            )
    app.main()


if __name__ == "__main__":
    main()
