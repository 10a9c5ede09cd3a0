"""Jobs' heartbeats. They pass through the store, so they do not stop with Prefect's server."""

import time
from dataclasses import dataclass

from rollyard.core.errors import DamagedError
from rollyard.infra.stores import Store
from rollyard.tasks.records.commits import Record

HEARTBEAT_SECONDS = 2


@dataclass(frozen=True)
class Progress:
    """How far a job has come with one activity, such as training."""

    activity: str
    done: int
    total: int
    mean_return: float | None = None
    steps_per_second: float | None = None


class Heartbeat(Record):
    """The record that a live job overwrites every `HEARTBEAT_SECONDS`."""

    progress: list[Progress]


def write_heartbeat(run: Store, attempt: str, progress: list[Progress]) -> None:
    run.write(f"pulses/{attempt}.json", Heartbeat(progress=progress).encode())


def read_heartbeat(run: Store, attempt: str) -> Heartbeat | None:
    try:
        return Heartbeat.decode(run.read(f"pulses/{attempt}.json") or b"", attempt)
    except DamagedError:
        return None


class SilenceTimer:
    """Measures how long a heartbeat has stayed the same, by the listener's own clock.

    A gap in the listening, such as a store's outage or a laptop's sleep, does not count as silence.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self.interval = 0.0
        """The time between the last two readings, up to `HEARTBEAT_SECONDS`."""
        self._last: Heartbeat | None = None
        self._heard = time.monotonic()

    def hear(self, heartbeat: Heartbeat | None) -> float:
        """Take in the heartbeat that was just read, and return the seconds of silence."""
        before, self._heard = self._heard, time.monotonic()
        self.interval = min(self._heard - before, HEARTBEAT_SECONDS)
        if heartbeat is None or (self._last and heartbeat.time == self._last.time):
            self.seconds += min(self._heard - before, 2 * HEARTBEAT_SECONDS)
        else:
            self.seconds, self._last = 0, heartbeat
        return self.seconds
