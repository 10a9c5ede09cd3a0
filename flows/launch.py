"""Running the pipeline flow in this process."""

import contextlib
import logging
import signal
from collections.abc import Iterator

from prefect.exceptions import TerminationSignal

from rollyard.core.errors import Interrupted
from rollyard.flows import server
from rollyard.flows.pipeline import pipeline
from rollyard.flows.results import RollyardStore
from rollyard.tasks import interrupts
from rollyard.tasks.records.record import digest
from rollyard.tasks.runs.admission import Plan, claim


def launch(plan: Plan) -> None:
    server.begin_connecting()
    with interrupts.deferred():
        plan.config.agent.preload()  # seconds of imports, during which the server starts
        with server.connection(), _prefect_kept_off_the_terminal():
            interrupts.raise_if_pending()
            results = RollyardStore(uri=(plan.run.folder / "results").uri)
            results.save(f"rollyard-{digest(results.uri)[:16]}", overwrite=True)
            flow = pipeline.with_options(flow_run_name=plan.run.name, result_storage=results)
            try:
                flow(claim(plan))
            except TerminationSignal:  # it came before the job had taken the signals back
                raise Interrupted(signal.SIGTERM) from None


@contextlib.contextmanager
def _prefect_kept_off_the_terminal() -> Iterator[None]:
    """Its lines for each task, and its tracebacks of errors raised anyway, go only to the UI."""
    loggers = [logging.getLogger(f"prefect.{name}") for name in ("flow_runs", "task_runs")]
    before = [logger.propagate for logger in loggers]
    for logger in loggers:
        logger.propagate = False
    try:
        yield
    finally:
        for logger, propagate in zip(loggers, before, strict=True):
            logger.propagate = propagate
