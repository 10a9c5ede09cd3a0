"""The subprocess in which `env.python` runs one environment."""

import contextlib
import os
import shutil
import signal
import subprocess
import threading
import time
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from rollyard.core import errors
from rollyard.core.errors import EnvError, InputError, StallError
from rollyard.envs.config import EnvConfig
from rollyard.envs.portable import interpreter_main, serialization, variables
from rollyard.envs.portable.sources import import_paths

_CLOSE_SECONDS = 5
_OURS = ("PYTHONPATH", "PYTHONHOME")  # they would bring in the very packages that clash
_awaited: dict[threading.Thread, "Interpreter"] = {}


class RaisedThere(EnvError):
    def __init__(self, trace: str) -> None:
        super().__init__(trace)
        self.trace = trace

    def __str__(self) -> str:
        return f"The environment raised:\n{self.trace.rstrip()}"


class Interpreter:
    """It has a socket of its own to answer on, so the simulator may print what it likes."""

    def __init__(self, config: EnvConfig) -> None:
        self._config = config
        folders = [Path(errors.__file__).parents[1], Path(__file__).parents[1]]
        folders += [Path(path).absolute() for path in import_paths()]
        program = executable(config)
        self._connection, theirs = Pipe()
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [program, "-u", interpreter_main.__file__, str(theirs.fileno()), *folders],
                    stdin=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    env={name: value for name, value in os.environ.items() if name not in _OURS},
                    process_group=0,  # Ctrl-C is for the parent, which still needs it to save
                )
        except OSError as error:
            raise _unfit(config, f"cannot be started: {error.strerror}. Name a Python.") from None
        try:
            self._greet()
            self.ask("look_up", config.id, [wrapper.id for wrapper in config.wrappers])
        except BaseException:
            self.kill()
            raise

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `Guest` there."""
        kind, answer = serialization.loads(
            self._exchange(serialization.dumps((method, arguments), serialization.as_data))
        )
        if kind == "done":
            return answer
        error = {"raised": RaisedThere, "InputError": InputError}.get(kind, EnvError)
        raise error(variables.redact(answer, self._config))

    def close(self) -> None:
        limit = threading.Timer(_CLOSE_SECONDS, self.kill)
        limit.start()
        try:
            if self._process.returncode is None:
                self.ask("close")
                self._process.wait()
        finally:
            limit.cancel()
            self.kill()
            self._connection.close()

    def kill(self) -> None:
        """With whatever the simulator started. Any thread may call this."""
        assert self._process.stdin
        if not self._process.stdin.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.stdin.close()
        self._process.wait()

    def show_stacks(self) -> None:
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(0.2)

    def _greet(self) -> None:
        try:
            problem = self._exchange(None).decode()
        except EnvError:
            how = ending(self._process.returncode)
            problem = f"ended at once ({how}). Name a Python, 3.9 or newer, that has Gymnasium."
        if problem:
            raise _unfit(self._config, problem)

    def _exchange(self, request: bytes | None) -> bytes:
        _awaited[threading.current_thread()] = self
        try:
            if request:
                self._connection.send_bytes(request)
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSE_SECONDS)
            self.kill()
            how = ending(self._process.returncode)
            raise EnvError(f"The subprocess of {self._config.id} ended: {how}.") from None
        except BaseException as error:  # its answer would be taken for that to the next request
            if isinstance(error, StallError):
                self.show_stacks()
            self.kill()
            raise
        finally:
            del _awaited[threading.current_thread()]


def executable(config: EnvConfig) -> str:
    """Links are not followed: a virtual environment is known by the path of its link."""
    path: str = os.path.expanduser(variables.resolve(config.python))  # noqa: PTH111 (keeps a "./")
    if found := shutil.which(path):
        return found
    if shutil.which(os.path.join(path, "bin/python")):  # noqa: PTH118
        raise _unfit(config, "is a folder. Add /bin/python.")
    raise _unfit(
        config,
        "is not a program on this machine. Give the path of a Python, such as VENV/bin/python. "
        "If it differs between machines, write ${env:NAME}.",
    )


def awaited_by(thread: threading.Thread) -> Interpreter | None:
    """The one whose answer the thread is waiting for."""
    return _awaited.get(thread)


def ending(status: int) -> str | None:
    return signal.strsignal(-status) if status < 0 else f"exit code {status}"


def _unfit(config: EnvConfig, problem: str) -> InputError:
    return InputError(f"env.python: {config.python} {variables.redact(problem, config)}")
