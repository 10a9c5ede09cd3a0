"""How long a trainer waits: for Redis, and for its actors to do any work."""

import contextlib
import logging
import time
from collections.abc import Iterator

from rollyard.core.errors import LostError, StallError
from rollyard.infra.redis.streams import RedisUnavailable, Streams
from rollyard.tasks.config.run_config import RunConfig

logger = logging.getLogger(__name__)
_RETRY_SECONDS = 0.25
_ASK_SECONDS = 2


class Timeouts:
    """Only time that is spent waiting counts, and not the learning and saving in between."""

    def __init__(self, config: RunConfig, streams: Streams) -> None:
        self._config = config
        self._streams = streams
        self._away = self._idle = self._asked = 0.0
        self._shown: bytes | None = None

    def note_work(self) -> None:
        self._idle = self._asked = 0

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Around a turn of speaking to Redis. If that is away, the rest of the turn is skipped."""
        start = time.monotonic()
        try:
            yield
            self._idle += time.monotonic() - start
            self._require_work()
            self._away = 0
        except RedisUnavailable as error:
            seconds = self._config.outage_seconds
            if not self._away:
                logger.warning("%s Trying again for %.0f s.", error, seconds)
            time.sleep(_RETRY_SECONDS)
            self._away += time.monotonic() - start
            if self._away > seconds + 2 * _RETRY_SECONDS:  # an emptied Redis costs one turn
                raise LostError(f"{error} It has been so for outage_seconds.") from None

    def _require_work(self) -> None:
        if self._idle < self._asked + _ASK_SECONDS:
            return
        self._asked = self._idle
        if (shown := self._streams.work_shown()) != self._shown:
            self._shown = shown
            self.note_work()
        # Whoever looks after a stalled actor has replaced it by then.
        limit = self._config.stall_seconds + self._config.jobs.start_seconds
        if self._idle > limit:
            raise StallError(
                f"The trainer has waited {limit:g} s (stall_seconds and jobs.start_seconds) for "
                "an actor that does no work. Run the same command again."
            )
