"""A host whose link can be delayed or cut: a network namespace, behind vde's wirefilter.

It needs root, nftables, vde-switch and vde-wirefilter, and changes the network of `.ci/offline`.
"""

import contextlib
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

SERVERS = "10.78.255.1"
"""This machine's address, as the hosts reach it."""


def add_servers_address() -> None:
    if _shell("ip route show default"):
        sys.exit("This changes the network, so it only runs under .ci/offline.")
    _shell(f"ip address add {SERVERS}/32 dev lo")


class NetworkHost(contextlib.ExitStack):
    def __init__(self, number: int, folder: Path) -> None:
        super().__init__()
        inner, self._link, network = f"host{number}", f"link{number}", f"10.78.{number}"
        self._address, switch = f"{network}.2", folder / inner
        for tap in (inner, self._link):
            _shell(f"ip tuntap add {tap} mode tap")
        self._first = self._start("unshare --net cat")
        self._start(f"vde_switch --hub --tap {inner} --sock {switch}")
        _shell(f"ip link set {inner} up")
        while not ((switch / "ctl").exists() and "LOWER_UP" in _shell(f"ip link show {inner}")):
            time.sleep(0.1)
        self._filter = self._start(f"wirefilter -v {switch}:tap://{self._link}")
        self.entering = ["nsenter", "--net", f"--target={self._first.pid}"]
        """The start of a command that runs on the host."""
        _shell(f"ip link set {inner} netns {self._first.pid}")
        _shell(f"ip address add {network}.1/24 dev {self._link}")
        _shell(f"ip link set {self._link} up")
        for change in (
            "link set lo up",
            f"link set {inner} up",
            f"address add {self._address}/24 dev {inner}",
            f"route add {SERVERS} via {network}.1",
        ):
            _shell(f"{' '.join(self.entering)} ip {change}")
        self.callback(self.kill_all)

    def processes(self) -> list[psutil.Process]:
        """All that were started on the host, whoever their parent is now."""
        own = _network_of(self._first.pid)
        found = [one for one in psutil.process_iter() if _network_of(one.pid) == own]
        return [process for process in found if process.pid != self._first.pid]

    def kill_all(self) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    @contextlib.contextmanager
    def delayed(self, milliseconds: int) -> Iterator[None]:
        """In each direction, give or take half."""
        self._tell_filter(f"delay {milliseconds}+{milliseconds // 2}")
        trips = (self._round_trip() for _ in range(50))
        assert any(seconds > milliseconds / 1000 for seconds in trips), "The link has no delay."
        try:
            yield
        finally:
            self._tell_filter("delay 0+0")

    @contextlib.contextmanager
    def cut_from(self, port: int) -> Iterator[Callable[[], int]]:
        """Drops the packets to and from a server. Yields a function that counts them."""
        table = f"table inet {self._link}"
        rules = [
            f"chain up {{ type filter hook input priority 0; iif {self._link} tcp dport {port}",
            "counter drop; };",
            f"chain down {{ type filter hook output priority 0; oif {self._link} tcp sport {port}",
            "drop; };",
        ]
        _shell(f"nft add {table} {{ {' '.join(rules)} }}")
        try:
            yield lambda: int(re.findall(r"packets (\d+)", _shell(f"nft list {table}"))[0])
        finally:
            _shell(f"nft delete {table}")

    def _round_trip(self) -> float:
        time.sleep(0.1)
        start = time.monotonic()
        with contextlib.suppress(ConnectionRefusedError):
            socket.create_connection((self._address, 1), timeout=30).close()
        return time.monotonic() - start

    def _tell_filter(self, command: str) -> None:
        self._filter.stdin.write(f"{command}\n".encode())

    def _start(self, command: str) -> Any:
        process = subprocess.Popen(
            command.split(), bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process


def _network_of(pid: int) -> Path | None:
    with contextlib.suppress(OSError):  # it has ended
        return Path(f"/proc/{pid}/ns/net").readlink()
    return None


def _shell(command: str) -> str:
    return subprocess.check_output(command.split(), text=True)
