"""The sender's subprocess, which answers one `Request` after another."""

import logging
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace

from rollyard.core.child_process import connect_to_parent, die_with_parent, ignore_sigterm
from rollyard.core.errors import RollyardError
from rollyard.core.libraries import importing
from rollyard.tasks.tracking.messages import Reply, Request, Waiting

_NICENESS = 10


class Answerer:
    """Keeps the last run's `RunSync`, so that a request costs only what is new."""

    def __init__(self, note_waiting: Callable[[float | None], None]) -> None:
        with importing():
            from rollyard.tasks.tracking.run_sync import RunSync
        self._note_waiting = note_waiting
        self._last: tuple[Request, RunSync] | None = None

    def answer(self, request: Request) -> Reply | None:
        from rollyard.tasks.tracking.mlflow_server import MlflowServer
        from rollyard.tasks.tracking.run_sync import RunSync

        subject = replace(request, is_final=True, onnx=None)
        sync = self._last[1] if self._last and self._last[0] == subject else None
        if sync and not request.is_final and not sync.has_news():
            return None
        self._last = None
        if not (sync and sync.refresh()):
            sync = RunSync(MlflowServer(request.target, self._note_waiting), request)
        reply = sync.send(request)
        self._last = (subject, sync)
        return reply


def main() -> None:
    ignore_sigterm()
    die_with_parent()
    logging.disable()  # the parent reports what matters
    with connect_to_parent() as parent:
        sys.path[:], is_beside_training = parent.recv()

        def note_waiting(seconds: float | None) -> None:
            parent.send(Waiting(None if seconds is None else time.monotonic() + seconds))

        answerer = Answerer(note_waiting)
        if is_beside_training:
            os.nice(_NICENESS)
        while True:
            request = parent.recv()
            answer: Reply | RollyardError | None
            try:
                answer = answerer.answer(request)
            except RollyardError as error:
                answer = error
            except Exception as error:
                answer = RollyardError(repr(error))
            parent.send(answer)


if __name__ == "__main__":
    main()
