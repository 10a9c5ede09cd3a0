"""Processes that work in lockstep: each makes the same calls, in the same order."""

from typing import TypeVar

from rollyard.core.protocols import Array

T = TypeVar("T")


class Communicator:
    """As it stands, a team of one. Rank 0 is the leader."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        """Another place only gives a share and a random stream: an actor's, who meets nobody."""
        self.rank, self.size = rank, size

    @property
    def stream(self) -> tuple[int, ...]:
        """Ends the path of a seed that differs by rank. The leader's is that of one process."""
        return (self.rank,) if self.rank else ()

    def sum(self, values: Array) -> Array:
        """Over the ranks. Each gets the very same bits."""
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value, for every rank."""
        return [value]

    def report(self, value: T) -> list[T]:
        """Every rank's value, for the leader. The others get none."""
        return [value]

    def broadcast(self, value: T) -> T:
        """The leader's value."""
        return value

    def show_life(self) -> None:
        """Let a leader that is waiting know that this rank is at work."""

    def share(self, count: int) -> range:
        """This rank's part of so many things, which the team's size divides."""
        each = count // self.size
        return range(self.rank * each, (self.rank + 1) * each)


ALONE = Communicator()
