"""`Communicator`: the collective operations of ranks that make the same calls in lockstep."""

from typing import TypeVar

from rollyard.core.protocols import Array

T = TypeVar("T")


class Communicator:
    """The communicator of a single process. MPI's subclasses it. Rank 0 is the leader."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        """An actor passes a rank and a size, for its share and its random stream alone."""
        self.rank, self.size = rank, size

    @property
    def stream(self) -> tuple[int, ...]:
        """The suffix of a seed's path that differs by rank. The leader's is empty."""
        return (self.rank,) if self.rank else ()

    def sum(self, values: Array) -> Array:
        """Return the sum over all ranks. Every rank gets the same bits."""
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        return [value]

    def report(self, value: T) -> list[T]:
        """Return every rank's value on the leader, and an empty list on the others."""
        return [value]

    def broadcast(self, value: T) -> T:
        """Return the leader's value, on every rank."""
        return value

    def show_life(self) -> None:
        """Let a leader that is waiting know that this rank is at work."""

    def share(self, count: int) -> range:
        """Return this rank's part of `count` items. The number of ranks has to divide `count`."""
        each = count // self.size
        return range(self.rank * each, (self.rank + 1) * each)


ALONE = Communicator()
