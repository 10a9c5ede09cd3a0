"""Sends runs to MLflow through a subprocess: beside training, or on request.

MLflow's client takes seconds to import, encodes each point in Python, and blocks while a server is
silent. In a process of its own, it can do none of that to training.
"""

import contextlib
import importlib.util
import logging
import math
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from rollyard.core.child_process import SocketChild, python_command
from rollyard.core.errors import Interrupted, LostError, RollyardError
from rollyard.infra.stores import Store
from rollyard.tasks.tracking.messages import (
    OnnxFile,
    Reply,
    Request,
    TrackedRun,
    Waiting,
)

logger = logging.getLogger(__name__)
# By default, the client would try a server that is down for four minutes.
_CLIENT_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
}
_POLL_SECONDS = 0.1


class Sender:
    """The subprocess, which works on one request at a time."""

    def __init__(self, child: SocketChild) -> None:
        self._child = child
        self.is_busy = False
        self._waiting_since: float | None = None
        self._heard = time.monotonic()

    @property
    def server_seconds(self) -> float:
        """For how long the server has left a request unanswered."""
        return time.monotonic() - (self._waiting_since or math.inf)

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._heard

    def start(self, request: Request) -> None:
        self.is_busy, self._heard = True, time.monotonic()
        self._child.send(pickle.dumps(request))

    def poll(self, seconds: float = 0) -> Reply | None:
        """Returns the reply if that has come and has news, or raises the request's error."""
        while self.is_busy and self._child.has_message(seconds):
            try:
                message = pickle.loads(self._child.receive())
            except EOFError:
                raise LostError(f"The sender to MLflow ended: {self._child.ending()}.") from None
            self._heard, seconds = time.monotonic(), 0
            if isinstance(message, Waiting):
                self._waiting_since = message.since
                continue
            self.is_busy = False
            if isinstance(message, RollyardError):
                raise message
            reply: Reply | None = message
            for warning in reply.warnings if reply else ():
                logger.warning("%s", warning)
            return reply
        return None

    def wait(self, check: Callable[[], None]) -> Reply | None:
        """Waits for the reply, unless `check` raises meanwhile."""
        reply = self.poll()
        while self.is_busy:
            check()
            reply = self.poll(_POLL_SECONDS)
        return reply

    def send_all(
        self, request: Request, store: Store, check: Callable[[], None] = lambda: None
    ) -> TrackedRun:
        """Sends all that MLflow lacks. The ONNX file is made here, where the user's code is."""
        self.start(request)
        reply = self.wait(check)
        assert reply
        if not (reply.unexported and (onnx := _exported(reply.unexported, store))):
            return reply.tracked
        self.start(replace(request, onnx=onnx))
        more = self.wait(check)
        assert more
        files = reply.tracked.files + more.tracked.files
        return reply.tracked.model_copy(update={"files": files})


@contextlib.contextmanager
def open_sender(is_beside_training: bool) -> Iterator[Sender]:
    """Beside training, the subprocess has a low priority."""
    child = SocketChild(
        python_command("rollyard.tasks.tracking.sender_process"),
        env=_CLIENT_DEFAULTS | os.environ,
        stdout=subprocess.DEVNULL,
    )
    try:
        child.send(pickle.dumps((sys.path, is_beside_training)))
        yield Sender(child)
    finally:
        child.kill()


def _exported(snapshot: str, store: Store) -> OnnxFile | None:
    """Returns None without the onnx extra, for a policy that has no graph, or after saying why."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        return None

    from rollyard.agents.nn.onnx.contract import Exportable
    from rollyard.envs.joint_policy import JointPolicy
    from rollyard.tasks.evaluation.policies import policy_of
    from rollyard.tasks.evaluation.standalone import open_evaluator, playable
    from rollyard.tasks.exports.onnx import export_onnx
    from rollyard.tasks.runs.lookup import find_snapshot

    try:
        policy = policy_of(stored := find_snapshot(snapshot, store))
        if not isinstance(policy, Exportable | JointPolicy):
            return None
        if isinstance(policy, JointPolicy) and len(policy.policies) > 1:
            logger.info("MLflow is sent no ONNX file, as each type of agent has its own.")
            return None
        if playable(stored).config.env.restore == "reset":
            logger.info(
                "MLflow is sent no ONNX file, as checking one would play an environment with "
                "env.restore=reset. `rollyard export --onnx` makes it."
            )
            return None
        with open_evaluator(snapshot, store, [], None, False) as evaluator:
            return OnnxFile(snapshot, export_onnx(evaluator).model)
    except Interrupted:
        raise
    except Exception as error:
        logger.warning("MLflow is sent no ONNX file of %s: %s", snapshot, error)
        return None
