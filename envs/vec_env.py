"""Lanes: simulators in this thread, in threads of their own, or in subprocesses."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import Pipe
from typing import Any, Protocol

import cloudpickle

from rollyard.core.errors import EnvError, InputError, StallError
from rollyard.envs import interpreter
from rollyard.envs.factory import Factory
from rollyard.envs.portable import forks
from rollyard.envs.runner import EnvRunner

_CLOSE_SECONDS = 5


class Lane(Protocol):
    def send(self, method: str, *arguments: Any) -> None:
        """Ask for a method of `EnvRunner` to be called."""

    def receive(self) -> Any:
        """Wait for that call, and return or raise what it did."""

    def close(self) -> None: ...


@contextlib.contextmanager
def open_lanes(
    factory: Factory, count: int, on_open: Callable[[], None] = lambda: None
) -> Iterator[list[Lane]]:
    kinds: dict[str, Callable[[Factory], Lane]] = {
        "none": DirectLane,
        "thread": ThreadLane,
        # With `env.python` it has a process already, and a thread is enough to wait for that.
        "process": ThreadLane if factory.config.python else ProcessLane,
    }
    kind = kinds[factory.config.parallel]
    with forks.supervising(), contextlib.ExitStack() as stack:
        lanes = []
        for _ in range(count):
            lanes.append(stack.enter_context(contextlib.closing(kind(factory))))
            on_open()
        yield lanes


class DirectLane:
    def __init__(self, factory: Factory) -> None:
        forks.reset_handlers_in_children()  # RLlib's workers build lanes without `open_lanes`
        self._pid = os.getpid()
        try:
            self._simulator = EnvRunner(factory)
        except BaseException as error:
            forks.exit_if_forked(self._pid, error)
            raise
        self._answer: Any = None

    def send(self, method: str, *arguments: Any) -> None:
        try:
            self._answer = getattr(self._simulator, method)(*arguments)
        except BaseException as error:
            forks.exit_if_forked(self._pid, error)
            raise

    def receive(self) -> Any:
        return self._answer

    def close(self) -> None:
        self._simulator.close()


class ThreadLane:
    """The environment is built and stepped in one thread, as graphics contexts require."""

    def __init__(self, factory: Factory) -> None:
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._busy = False
        arguments = (lambda: EnvRunner(factory), self._requests.get, self._answers.put)
        self._thread = threading.Thread(target=serve, args=arguments, daemon=True)
        self._thread.start()

    def send(self, method: str, *arguments: Any) -> None:
        self._busy = True
        self._requests.put((method, arguments))

    def receive(self) -> Any:
        try:
            answer = self._answers.get()
        except StallError:
            if awaited := interpreter.awaited_by(self._thread):
                awaited.show_stacks()
            raise
        self._busy = False
        return _unwrapped(answer)

    def close(self) -> None:
        if self._busy and (awaited := interpreter.awaited_by(self._thread)):
            awaited.kill()
        self._requests.put(None)
        self._thread.join(0 if self._busy else _CLOSE_SECONDS)


class ProcessLane:
    """A new interpreter, never a fork: TensorFlow's threads would not survive one."""

    def __init__(
        self, factory: Factory, render: bool = False, variables: Mapping[str, str] | None = None
    ) -> None:
        self._name = factory.config.id
        try:
            recipe = cloudpickle.dumps((factory, render))
        except Exception as error:
            raise InputError(
                f"env.id: {self._name} cannot be sent to a subprocess ({error}). "
                "Move it into a module of its own."
            ) from None
        self._connection, theirs = Pipe()
        self._busy = False
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rollyard.envs.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**(variables or {}), **os.environ},
                process_group=0,  # Ctrl-C is for the parent, which still needs the lane to save
            )
        self._post((sys.path, recipe))

    def send(self, method: str, *arguments: Any) -> None:
        self._busy = True
        self._post((method, arguments))

    def receive(self) -> Any:
        try:
            answer = self._connection.recv()
        except (EOFError, OSError):
            how = interpreter.ending(self._process.wait())
            raise EnvError(f"The subprocess of {self._name} ended: {how}.") from None
        except StallError:
            self._process.send_signal(signal.SIGUSR1)  # it prints its own stacks
            time.sleep(0.2)
            raise
        self._busy = False
        return _unwrapped(answer)

    def close(self) -> None:
        self._post(None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.1 if self._busy else _CLOSE_SECONDS)
        self._process.kill()
        self._process.communicate()
        self._connection.close()

    def _post(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # if the process has ended, `receive` says how
            self._connection.send(message)


def serve(
    build: Callable[[], EnvRunner], receive: Callable[[], Any], send: Callable[[Any], None]
) -> None:
    """Answer requests until None arrives. The first request builds the simulator."""
    simulator, pid = None, os.getpid()
    while request := receive():
        method, arguments = request
        try:
            simulator = simulator or build()
            send(getattr(simulator, method)(*arguments))
        except Exception as error:
            forks.exit_if_forked(pid, error)
            send(error)
    if simulator:
        simulator.close()


def _unwrapped(answer: Any) -> Any:
    if isinstance(answer, Exception):
        raise answer
    return answer
