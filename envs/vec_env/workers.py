"""Workers, which run environments in a thread, a subprocess or another interpreter."""

import abc
import functools
import os
import pickle
import queue
import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import cloudpickle

from rollyard.core import child_process
from rollyard.core.child_process import SocketChild, error_from, python_command
from rollyard.core.errors import InputError
from rollyard.envs.config import EnvConfig
from rollyard.envs.portable import env_variables, interpreter_main, serialization, server
from rollyard.envs.portable.builder import EnvBuilder
from rollyard.envs.portable.runner import EnvRunner, EpisodePosition, RunnerSettings
from rollyard.envs.portable.shared_memory import SharedMemory
from rollyard.envs.portable.source_files import import_paths
from rollyard.envs.rendering import headless_variables
from rollyard.envs.vec_env.crashes import CrashError

T = TypeVar("T")
Request: TypeAlias = tuple[str, tuple[Any, ...]]
_CLOSE_SECONDS = 5
_OUR_PYTHONS = ("PYTHONPATH", "PYTHONHOME")  # they would bring in the very packages that clash


class Worker(abc.ABC):
    """Takes one call at a time to `portable.server`. The first call builds the environment."""

    has_answered = False
    """Whether a call has come back, so that a crash was not one of starting up."""
    _is_busy = False

    def submit(self, method: Callable[..., Any], *arguments: Any) -> None:
        """Starts a call. The result of an earlier one is dropped, if nobody has taken it."""
        if self._is_busy:
            self._receive()
        self._is_busy = True
        self._send((method.__name__, arguments))

    def result(self) -> Any:
        """Waits for the call, and returns or raises what the method did."""
        answer = self._receive()
        self._is_busy, self.has_answered = False, True
        if isinstance(answer, Exception):
            raise answer
        return answer

    def call(self, method: Callable[..., T], *arguments: Any) -> T:
        self.submit(method, *arguments)
        result: T = self.result()
        return result

    @abc.abstractmethod
    def close(self) -> None:
        """Closes the environment. A worker that is still busy is not waited for."""

    @abc.abstractmethod
    def _send(self, request: Request | None) -> None: ...

    @abc.abstractmethod
    def _receive(self) -> Any: ...


class ThreadWorker(Worker):
    """The environment is built and stepped in one thread, as graphics contexts require."""

    def __init__(self, builder: EnvBuilder, settings: RunnerSettings) -> None:
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        arguments = (lambda: EnvRunner(builder, settings), self._requests.get, self._answers.put)
        self._thread = threading.Thread(
            target=server.serve, args=arguments, kwargs={"owns_process": False}, daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._send(None)
        self._thread.join(0 if self._is_busy else _CLOSE_SECONDS)

    def _send(self, request: Request | None) -> None:
        self._requests.put(request)

    def _receive(self) -> Any:
        return self._answers.get()


class _SubprocessWorker(Worker):
    def __init__(self, env_id: str, child: SocketChild) -> None:
        self._id, self._child = env_id, child

    def close(self) -> None:
        try:
            self._send(None)
            self._child.exit_status(0.1 if self._is_busy else _CLOSE_SECONDS)
        finally:
            self._child.kill()

    def _receive_bytes(self) -> bytes:
        try:
            return self._child.receive()
        except EOFError:
            raise CrashError(
                f"The subprocess of {self._id} ended: {self._child.ending()}."
            ) from None
        except BaseException:  # half an answer may be left in the socket
            self._child.kill()
            raise


class ProcessWorker(_SubprocessWorker):
    """The subprocess is a new Python, never a fork: TensorFlow's threads would not survive one."""

    def __init__(
        self, kind: Callable[..., object], builder: EnvBuilder, settings: RunnerSettings, *more: Any
    ) -> None:
        """Its calls are to `kind(builder, settings, *more)`."""
        try:
            pickled = cloudpickle.dumps(functools.partial(kind, builder, settings, *more))
        except Exception as error:
            raise InputError(
                f"env.id: {builder.name} cannot be sent to a subprocess ({error}). "
                "Move it into a module of its own."
            ) from None
        self._memory = memory = SharedMemory()
        command = python_command(server.__name__)
        child = SocketChild(command, [memory.descriptor], env=_child_variables(settings))
        super().__init__(builder.name, child)
        child.send(pickle.dumps((sys.path, memory.descriptor, pickled)))

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._memory.close()

    def _send(self, request: Request | None) -> None:
        self._child.send(pickle.dumps(request))

    def _receive(self) -> Any:
        return self._memory.loads(self._receive_bytes())


class InterpreterWorker(_SubprocessWorker):
    """Runs `env.python`. Without `settings`, its calls are to an `EnvSource`, and not a runner."""

    def __init__(self, config: EnvConfig, settings: RunnerSettings | None = None) -> None:
        self._config = config
        self._has_started = False
        self._position: EpisodePosition | None = None
        folders = [Path(child_process.__file__).parents[1], Path(server.__file__).parents[2]]
        folders += [Path(path).absolute() for path in import_paths()]
        command = [self._executable(), "-u", interpreter_main.__file__, *map(str, folders)]
        own = {k: v for k, v in _child_variables(settings).items() if k not in _OUR_PYTHONS}
        try:
            super().__init__(config.id, SocketChild(command, env=own))
        except OSError as error:
            raise self._unfit(f"cannot be started: {error.strerror}. Name a Python.") from None
        self._send_plain((config.id, [wrapper.id for wrapper in config.wrappers], settings))

    def _send(self, request: Request | None) -> None:
        if request and not self._has_started:
            self._await_start()
        if request and self._position:  # a crash in this call is reported at the new position
            method, arguments = request
            if method == EnvRunner.reset.__name__:
                self._position = self._position._replace(seed=arguments[0], frames=0)
            elif method == EnvRunner.step.__name__:
                self._position = self._position._replace(frames=self._position.frames + 1)
        self._send_plain(request)

    def _receive(self) -> Any:
        try:
            kind, answer, position = serialization.loads(self._receive_bytes())
        except CrashError as error:
            raise (
                CrashError(f"In {self._position}: {error}") if self._position else error
            ) from None
        self._position = position and EpisodePosition(*position)
        return error_from(kind, env_variables.redact(answer, self._config)) if kind else answer

    def _send_plain(self, message: Any) -> None:
        self._child.send(serialization.dumps(message, serialization.as_data))

    def _await_start(self) -> None:
        try:
            problem = self._receive_bytes().decode()
        except CrashError:
            how = self._child.ending()
            problem = f"ended at once ({how}). Name a Python, 3.9 or newer, that has Gymnasium."
        if problem:
            raise self._unfit(problem)
        self._has_started = True

    def _executable(self) -> str:
        """Links are not followed: a virtual environment is known by the path of its link."""
        given = env_variables.resolve(self._config.python)
        path: str = os.path.expanduser(given)  # noqa: PTH111 (keeps a "./")
        if found := shutil.which(path):
            return found
        if shutil.which(os.path.join(path, "bin/python")):  # noqa: PTH118
            raise self._unfit("is a folder. Add /bin/python.")
        raise self._unfit(
            "is not a program on this machine. Give the path of a Python, such as "
            "VENV/bin/python. If it differs between machines, write ${env:NAME}."
        )

    def _unfit(self, problem: str) -> InputError:
        config = self._config
        return InputError(f"env.python: {config.python} {env_variables.redact(problem, config)}")


def _child_variables(settings: RunnerSettings | None) -> dict[str, str]:
    """The user's own environment variables win over the defaults for rendering."""
    return (headless_variables() if settings and settings.render else {}) | os.environ
