"""Signs of life. They pass through the store, so they do not stop with Prefect's server."""

import time
from dataclasses import dataclass

from rollyard.core.errors import DamagedError
from rollyard.infra.stores import Store
from rollyard.tasks.records.record import Record

PULSE_SECONDS = 2


@dataclass(frozen=True)
class Progress:
    activity: str
    done: int
    total: int
    mean_return: float | None = None
    steps_per_second: float | None = None


class Pulse(Record):
    """The one record that is overwritten."""

    progress: list[Progress]


def write_pulse(run: Store, attempt: str, progress: list[Progress]) -> None:
    run.write(f"pulses/{attempt}.json", Pulse(progress=progress).encode())


def read_pulse(run: Store, attempt: str) -> Pulse | None:
    try:
        return Pulse.decode(run.read(f"pulses/{attempt}.json") or b"", attempt)
    except DamagedError:
        return None


class Silence:
    """For how long a pulse has stayed the same, by the listener's own clock.

    A gap in the listening, such as a store's outage or a laptop's sleep, is not held against it.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._pulse: Pulse | None = None
        self._heard = time.monotonic()

    def hear(self, pulse: Pulse | None) -> float:
        before, self._heard = self._heard, time.monotonic()
        if pulse is None or (self._pulse and pulse.time == self._pulse.time):
            self.seconds += min(self._heard - before, 2 * PULSE_SECONDS)
        else:
            self.seconds, self._pulse = 0, pulse
        return self.seconds
