"""A fork server for the `rollyard` command, which spares each start the seconds of its imports.

A forked command is a child of the test's process, with its own session, folder, variables and
pipes, so a test treats it like any other `Popen`. As a program, this module is the server.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import inspect
import json
import os
import runpy
import socket
import subprocess
import sys
import threading

from tests.support.shortcuts import index_modules

PRELOADED = (
    "rollyard.cli.app",
    "rollyard.api.training",
    "rollyard.flows.foreground",
    "rollyard.flows.submit_detached",
    "rollyard.flows.pipeline",
    "boto3",
    "keras",
)
READ_BY_IMPORTS = ("HOME", "PYTHON", "PREFECT_", "KERAS_", "TF_", "XLA_", "ONEDNN_", "OMP_", "NPY_")
"""Prefixes of the variables in which a command must equal the server that forks it."""
PR_SET_CHILD_SUBREAPER = 36

_servers = []


@contextlib.contextmanager
def serving(variables):
    """Inside, commands with these variables are forked. The server starts with the first."""
    _servers.append(server := _Server(variables))
    try:
        yield
    finally:
        _servers.remove(server)
        server.stop()


def start_module(module, arguments, **options):
    """Starts `python -P -m module` with Popen's options: as a fork, if a server has its `env`."""
    command = [sys.executable, "-P", "-m", module, *arguments]
    for server in _servers:
        if _read_by_imports(server.variables) == _read_by_imports(options["env"]):
            return _Fork(server, command, **options)
    return subprocess.Popen(command, **options)


def _read_by_imports(variables):
    names = variables.keys() - {"PYTHONBREAKPOINT"}  # which Ray sets in the test's process
    return {name: variables[name] for name in names if name.startswith(READ_BY_IMPORTS)}


class _Server:
    def __init__(self, variables):
        self.variables, self.process, self.lock = variables, None, threading.Lock()

    def fork(self, request, pipes):
        with self.lock:
            if not self.process:
                self._start()
            # The fork's own parent exits at once, and the kernel hands the fork to this process.
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                socket.send_fds(self.socket, [json.dumps(request).encode()], pipes)
                return max(int(self.socket.recv(16)), int(self.socket.recv(16)))
            finally:
                ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.socket.close()

    def _start(self):
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=self.variables,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,  # so that Python buffers it as it would a command's
                pass_fds=[theirs.fileno()],
            )
            self.process.stdout.close()
        assert self.socket.recv(16), "The command server did not start."


class _Fork(subprocess.Popen):
    def __init__(self, server, *arguments, **options):
        self.server = server
        super().__init__(*arguments, **options)

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        pipes = [given["c2pwrite"], given["errwrite"]]
        request = {
            "argv": given["args"][3:],
            "cwd": os.path.abspath(given["cwd"] or "."),  # noqa: PTH100
            "env": given["env"],
            "umask": given["umask"],
        }
        self.pid, self._child_created = self.server.fork(request, pipes), True
        for pipe in pipes:
            os.close(pipe)


def _serve(connection):
    """Returns only in a fork, with its request and its pipes."""
    connection.send(b"ready")
    while True:
        message, pipes, *_ = socket.recv_fds(connection, 2**20, 2)
        if not message:
            os._exit(0)
        if not (parent := os.fork()):
            if os.fork():
                os._exit(0)
            os.setsid()
            connection.send(b"%d" % os.getpid())
            return json.loads(message), pipes
        os.waitpid(parent, 0)
        for pipe in pipes:
            os.close(pipe)
        connection.send(b"0")


def _main():
    given, statuses = dict(os.environ), []
    atexit.register(_exit_quickly, statuses)  # before any other, so that it runs last
    gc.disable()
    for module in PRELOADED:
        importlib.import_module(module)
    index_modules()
    gc.freeze()
    gc.enable()
    set_by_imports = dict(os.environ.items() - given.items())
    with socket.socket(fileno=int(sys.argv[1])) as connection:
        request, pipes = _serve(connection)
    for descriptor, pipe in enumerate(pipes, start=1):
        os.dup2(pipe, descriptor)
        os.close(pipe)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(set_by_imports | request["env"])
    if request["umask"] >= 0:
        os.umask(request["umask"])
    sys.modules["numpy"].random.seed()  # or every fork would draw the same numbers
    sys.argv = request["argv"]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        statuses.append(ending.code or 0)
        raise


def _exit_quickly(statuses):
    """Taking TensorFlow's modules apart would last longer than most commands."""
    if statuses:
        sys.stdout.flush()
        sys.stderr.flush()
        ctypes.CDLL(None).fflush(None)
        os._exit(statuses[0])


if __name__ == "__main__":
    _main()
