"""A `redis-server` of a trainer's own, which keeps nothing on disk and ends with the trainer."""

import logging
import secrets
import shutil
import socket
import subprocess

from rollyard.core.errors import InputError, LostError

logger = logging.getLogger(__name__)
_MOST_FAILED_STARTS = 3


def require_server() -> None:
    if not shutil.which("redis-server"):
        raise InputError(
            "train.actors needs Redis. Install redis-server (Debian: apt-get install "
            "redis-server), or name one in train.actors.redis."
        )


class LocalRedis:
    def __init__(self, is_for_other_hosts: bool) -> None:
        require_server()
        self._interface = "0.0.0.0" if is_for_other_hosts else "127.0.0.1"
        with socket.create_server((self._interface, 0)) as probe:
            self.port: int = probe.getsockname()[1]
        self.password = secrets.token_hex(32)
        self._failed_starts = 0
        self._process = self._start()

    def look(self) -> None:
        """Starts the server again if it has died."""
        if self._process.poll() is None:
            return
        assert self._process.stdout
        with self._process.stdout as log:
            words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        self._failed_starts += self._process.returncode > 0
        if self._failed_starts >= _MOST_FAILED_STARTS:
            raise LostError(f"redis-server does not start: {words}")
        logger.warning("redis-server has stopped, and is started again.")
        self._process = self._start()

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def _start(self) -> "subprocess.Popen[bytes]":
        process = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", "redis-server", "-"],
            stdin=subprocess.PIPE,  # an argument would show the password to every user
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            process_group=0,
        )
        assert process.stdin
        with process.stdin as settings:
            settings.write(
                f"bind {self._interface}\nport {self.port}\nrequirepass {self.password}\n"
                'save ""\nloglevel warning\n'.encode()
            )
        return process
