"""The Redis streams of a run: one to the trainer, and one to each actor.

A stream that Redis has lost is made again. All keys share a hash tag, so in a cluster they lie on
one node.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias
from urllib.parse import parse_qs, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from rollyard.core.errors import InputError, LostError

Fields: TypeAlias = dict[bytes, bytes]
KEY = "train.actors.redis"
_LEAST_VERSION = (6, 2)  # for NOMKSTREAM
_LIFETIME = 3600  # seconds: then Redis itself clears away what a killed run has left
_GROUP = "trainer"
_FAILOVERS = (redis.ReadOnlyError, redis.exceptions.MovedError)
_OUR_OPTIONS = {"decode_responses", "legacy_responses", "protocol"}


class RedisUnavailable(LostError):
    """Redis does not answer, or refuses. That may pass."""


class RedisDataLost(RedisUnavailable):
    """Redis answers, but has lost something."""


class Streams:
    def __init__(self, url: str, name: str) -> None:
        """`name` is the trainer's own, so that no two runs or attempts ever meet."""
        try:
            parts = urlsplit(url)
            self.address = parts.netloc.rpartition("@")[2] or parts.path
            self._redis = _client(url)
            self._redis.connection_pool.make_connection()  # it checks the URL's options
            if _OUR_OPTIONS & parse_qs(parts.query).keys():
                raise ValueError
        except (ValueError, TypeError):  # whose text might show the password
            raise InputError(
                f"{KEY}: must be a URL such as redis://HOST:6379, with special characters in a "
                "password percent-encoded, and no option but those for connecting."
            ) from None
        self._url = url
        self._prefix = f"rollyard:{{{name}}}"
        self._inbox, self._work = f"{self._prefix}:trainer", f"{self._prefix}:work"
        self._is_connected = self._is_listening = self._has_failed_over = False
        self._cursor = ">"
        self._received = b""

    def try_out(self) -> None:
        """Raises RedisUnavailable if nothing answers, and InputError if the server is unfit."""
        with self._explained():
            about = self._redis.execute_command("HELLO")  # unlike INFO, any user may
        if tuple(map(int, about[b"version"].split(b".")[:2])) < _LEAST_VERSION:
            raise self._too_old()
        if about[b"role"] == b"replica":
            self._is_connected = False
            raise RedisUnavailable(f"Redis at {self.address} is a replica. Name its primary.")

    def close(self) -> None:
        self._redis.close()

    # The trainer's end

    def listen(self) -> None:
        """Creates the trainer's stream if it is missing, and then every session starts anew."""
        with self._explained():
            exists = self._redis.exists(self._inbox) and self._redis.xinfo_groups(self._inbox)
            if not exists or self._has_failed_over:  # a new primary may lack the last messages
                self.clear()
                with self._redis.pipeline() as both:
                    both.xgroup_create(self._inbox, _GROUP, "0", mkstream=True)
                    both.expire(self._inbox, _LIFETIME).execute()
        self._is_listening, self._has_failed_over, self._cursor = True, False, "0"

    def receive(self, seconds: float) -> Fields | None:
        """The next message, acknowledged. One whose delivery was cut off comes again first."""
        with self._explained():
            if not self._is_listening:
                self.listen()
            found = self._redis.xreadgroup(
                _GROUP, _GROUP, {self._inbox: self._cursor}, 1, _milliseconds(seconds)
            )
        if not (entries := _entries(found)):
            self._cursor = ">"
            return None
        [(number, fields)], before = entries, self._received
        self._received = number
        with contextlib.suppress(RedisUnavailable), self._pipeline() as both:
            both.xack(self._inbox, _GROUP, number).xdel(self._inbox, number).execute()
        return None if number == before else fields

    def answer(self, session: str, fields: Mapping[str, Any]) -> None:
        """Answers an actor. One whose session has gone receives nothing, and opens another."""
        with self._explained():
            self._redis.xadd(
                self._session(session), fields, maxlen=1, approximate=False, nomkstream=True
            )

    def work_shown(self) -> bytes | None:
        """A counter that changes with every actor's heartbeat."""
        with self._explained():
            shown: bytes | None = self._redis.get(self._work)
            return shown

    def end(self, *sessions: str) -> None:
        with self._explained():
            self._redis.delete(*map(self._session, sessions))

    def clear(self) -> None:
        with self._explained():
            for key in self._redis.scan_iter(f"{self._prefix}:*", count=1000):
                self._redis.delete(key)

    # An actor's end

    def open_session(self, session: str) -> bytes:
        """Creates an actor's stream, and returns the id after which its answers come."""
        with self._pipeline() as both:
            key = self._session(session)
            number: bytes = both.xadd(key, {"open": 1}).expire(key, _LIFETIME).execute()[0]
            return number

    def send(self, session: str, fields: Mapping[str, Any]) -> None:
        with self._pipeline() as every:
            every.xadd(self._inbox, fields, nomkstream=True)
            every.expire(self._inbox, _LIFETIME).expire(self._session(session), _LIFETIME)
            if not every.execute()[0]:
                raise RedisDataLost(f"The trainer is not listening at {self.address}.")

    def next_answer(
        self, session: str, after: bytes, seconds: float
    ) -> tuple[bytes, Fields] | None:
        key = self._session(session)
        with self._explained():
            for entry in _entries(self._redis.xread({key: after}, 1, _milliseconds(seconds))):
                return entry
            if self._redis.exists(key, self._inbox) < 2:
                raise RedisDataLost(f"Redis at {self.address} no longer knows this actor.")
            return None

    def show_work(self) -> None:
        with contextlib.suppress(RedisUnavailable), self._pipeline() as both:
            both.incr(self._work).expire(self._work, _LIFETIME).execute()

    def _session(self, session: str) -> str:
        return f"{self._prefix}:session:{session}"

    def _connect(self) -> None:
        """Connects anew: after a failover, the URL's name or a cluster leads to another node."""
        self._redis.close()
        self._redis = _client(self._url)
        try:
            self._redis.exists(self._inbox)
        except redis.exceptions.MovedError as moved:
            parts = urlsplit(self._url)
            user = "".join(parts.netloc.rpartition("@")[:2])
            host = f"[{moved.host}]" if ":" in moved.host else moved.host or parts.hostname
            self._redis.close()
            self._redis = _client(parts._replace(netloc=f"{user}{host}:{moved.port}").geturl())
        self._is_connected = True

    def _too_old(self) -> InputError:
        return InputError(f"{KEY}: Redis at {self.address} is too old. It has to be 6.2 or newer.")

    @contextlib.contextmanager
    def _pipeline(self) -> Iterator[Any]:
        with self._explained(), self._redis.pipeline() as commands:
            yield commands

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            if not self._is_connected:
                self._connect()
            yield
        except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
            raise InputError(
                f"{KEY}: Redis at {self.address} refuses this user or password: {error}"
            ) from None
        except redis.RedisError as error:
            # Redis 5 lacks HELLO, and 6.0 wants its arguments. The reply may quote the password.
            if re.match(
                r"(unknown command|wrong number of arguments for) .hello", str(error), re.I
            ):
                raise self._too_old() from None
            self._is_connected = self._is_listening = False
            self._has_failed_over |= isinstance(error, _FAILOVERS) or "UNBLOCKED" in str(error)
            # A pipeline's error starts with the whole command.
            cause = str(error).rpartition("caused error: ")[2][:200]
            raise RedisUnavailable(f"Redis at {self.address} is of no use: {cause}") from None


def _client(url: str) -> Any:
    return redis.Redis.from_url(
        url,
        socket_connect_timeout=5,
        socket_timeout=30,
        socket_keepalive=True,
        retry=Retry(NoBackoff(), 0),  # a repeated XADD would send a batch twice
        legacy_responses=False,
    )


def _entries(found: Mapping[bytes, list[tuple[bytes, Fields]]]) -> list[tuple[bytes, Fields]]:
    return [entry for entries in found.values() for entry in entries]


def _milliseconds(seconds: float) -> int:
    return max(1, round(1000 * seconds))  # 0 would wait for ever
