"""Running the pipeline flow in this process, with as little waiting as possible."""

import contextlib
import gc
import logging
import os
import signal
from collections.abc import Iterator

from rollyard.core.errors import Interrupted
from rollyard.flows import temporary_server
from rollyard.tasks import interrupts
from rollyard.tasks.records.record import digest
from rollyard.tasks.runs.admission import Plan, claim


def launch(plan: Plan) -> None:
    if not os.environ.get("PREFECT_API_URL"):
        temporary_server.start()  # on one core, while the imports below take the other
    with interrupts.deferred(), contextlib.ExitStack() as stack:
        stack.callback(gc.unfreeze)
        with _importing():
            from prefect.exceptions import TerminationSignal

            from rollyard.flows import server
            from rollyard.flows.pipeline import pipeline
            from rollyard.flows.results import RollyardStore

            if server.has_own_server():
                temporary_server.stop()
                server.require_answer()
            interrupts.raise_if_pending()
            plan.config.agent.preload()
        stack.enter_context(server.connection())
        stack.enter_context(_prefect_kept_off_the_terminal())

        results = RollyardStore(uri=(plan.run.folder / "results").uri)
        results.save(f"rollyard-{digest(results.uri)[:16]}", overwrite=True)
        flow = pipeline.with_options(flow_run_name=plan.run.name, result_storage=results)
        interrupts.raise_if_pending()
        try:
            flow(claim(plan))
        except TerminationSignal:  # it came before the job had taken the signals back
            raise Interrupted(signal.SIGTERM) from None


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Imports make many objects that are never garbage; looking through them costs seconds."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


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
