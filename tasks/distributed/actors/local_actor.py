"""The program of an actor beside its trainer. It ends with the trainer, so it reads no log."""

import contextlib
import json
import logging
import os
import signal
import sys
import time
import traceback
from dataclasses import replace
from typing import Any

from rollyard.core.background import repeating
from rollyard.core.errors import RollyardError
from rollyard.envs.portable.forks import follow_parent
from rollyard.envs.spaces import Spaces
from rollyard.infra.redis.streams import RedisUnavailable
from rollyard.tasks.distributed.actors import redis_connection
from rollyard.tasks.distributed.actors.actor import Actor
from rollyard.tasks.distributed.actors.messages import AFTER_A_BATCH
from rollyard.tasks.distributed.mpi import messages
from rollyard.tasks.jobs.context import StepContext
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.runs.run import open_run_handle

_OUTPUT = 1


def work(task: dict[str, Any], resources: contextlib.ExitStack) -> None:
    assignments = 0

    def count(has_come: bool) -> bool:
        nonlocal assignments
        assignments += has_come
        return True

    resources.enter_context(
        repeating(lambda: messages.say(_OUTPUT, delivered=assignments >= AFTER_A_BATCH), 1, 0)
    )
    run = open_run_handle(task["handle"])
    config, spaces = run.config, Spaces.from_description(run.manifest.spaces)
    messages.log_to(_OUTPUT, logging.INFO if config.train.actors.logs else logging.WARNING)
    watchdog = resources.enter_context(Watchdog(config.stall_seconds, "It"))
    folder = replace(run.folder, patience=config.outage_seconds, on_wait=watchdog.beat)
    actor = Actor(StepContext(config, spaces, watchdog, resources), folder, task["index"])
    url = os.environ.pop(redis_connection.PROVIDED)
    streams = redis_connection.open_streams(url, run.name, task["handle"]["attempt"])
    while True:
        with contextlib.suppress(RedisUnavailable):  # the trainer keeps the deadline for that
            actor.serve(streams, count)
        watchdog.beat()
        time.sleep(0.25)


def main(task: dict[str, Any]) -> None:
    follow_parent()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have had it ignored
    sys.path[:] = task["paths"]
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as resources:
        try:
            work(task, resources)
        except Exception as error:
            is_ours = isinstance(error, RollyardError)
            text = str(error) if is_ours else "".join(traceback.format_exception(error))
            messages.say(_OUTPUT, error=type(error).__name__, text=text)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
