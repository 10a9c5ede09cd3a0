"""The `Communicator` over MPI. Importing this module starts MPI, so only ranks import it."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeVar

import numpy as np
import psutil
from mpi4py import MPI

from rollyard.core.communicator import Communicator
from rollyard.core.protocols import Array

T = TypeVar("T")
_EAGER_SECONDS = 0.001  # a short wait would be doubled by the shortest sleep
_LONGEST_SLEEP = 0.02
_HEARTBEAT_SECONDS = 0.5


class MPICommunicator(Communicator):
    """Collectives that poll until all ranks have arrived, since MPI's own waits spin."""

    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD
        self._heartbeats = self._world.Dup()  # from the other ranks to rank 0
        self._last_heartbeat = 0.0
        self.rank, self.size = self._world.rank, self._world.size
        self.on_life: Callable[[], None] = lambda: None
        """Called during a wait: in rank 0 on another rank's heartbeat, elsewhere all along."""
        self._await(self._world.Ibarrier())
        _unlink_shared_memory()

    def sum(self, values: Array) -> Array:
        values = np.ascontiguousarray(values)
        total = np.empty_like(values)
        self._await(self._world.Iallreduce(values, total))
        return total

    def gather(self, value: T) -> list[T]:
        self._await(self._world.Ibarrier())
        return self._world.allgather(value)

    def report(self, value: T) -> list[T]:
        self._await(self._world.Ibarrier())
        return self._world.gather(value) or []

    def broadcast(self, value: T) -> T:
        self._await(self._world.Ibarrier())
        given: T = self._world.bcast(value)
        return given

    def show_life(self) -> None:
        if (now := time.monotonic()) > self._last_heartbeat + _HEARTBEAT_SECONDS:
            self._last_heartbeat = now
            if self.rank:
                self._heartbeats.Isend(b"", 0).Free()
            else:
                self._receive_heartbeats()  # or they would pile up

    def finish(self) -> None:
        self._await(self._world.Ibarrier())
        self._receive_heartbeats()
        MPI.Finalize()

    def abort(self) -> NoReturn:
        """Ends every rank, from any thread."""
        self._world.Abort(1)

    def _await(self, request: MPI.Request) -> None:
        start = time.monotonic()
        while not request.Test():
            if (waited := time.monotonic() - start) < _EAGER_SECONDS:
                os.sched_yield()
                continue
            if self.rank or self._receive_heartbeats():
                self.on_life()
            time.sleep(min(waited / 20, _LONGEST_SLEEP))

    def _receive_heartbeats(self) -> bool:
        heard = False
        while heartbeat := self._heartbeats.Improbe():
            heartbeat.Recv(bytearray())
            heard = True
        return heard


def _unlink_shared_memory() -> None:
    """MPICH leaves its shared memory if a rank dies, and a requeued job then fails on it."""
    for region in psutil.Process().memory_maps():
        if region.path.startswith("/dev/shm/mpich_"):
            Path(region.path).unlink(missing_ok=True)
