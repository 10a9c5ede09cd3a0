"""Which Redis a run's actors use, and how the trainer and the actors connect to it."""

import contextlib
import json
import math
import os
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import psutil

from rollyard.core.errors import InputError, LostError
from rollyard.core.libraries import require_extra
from rollyard.envs.fingerprint import require_importable
from rollyard.envs.portable import env_variables
from rollyard.envs.spaces import Spaces
from rollyard.infra.redis.local import LocalRedis, require_server
from rollyard.infra.stores import Store
from rollyard.tasks.config.run_config import RunConfig

if TYPE_CHECKING:
    from rollyard.infra.redis.streams import Streams

URL_VARIABLE = "ROLLYARD_REDIS_URL"
"""This is set for a job whose pool has started a Redis for its run."""
_CONNECT_SECONDS = 2
_MOST_BYTES = 500 * 10**6  # Redis takes 512 MiB in one value


def named_url(config: RunConfig) -> str | None:
    given = config.train.actors.redis
    return str(env_variables.resolve(given)).strip() if given else os.environ.get(URL_VARIABLE)


def open_streams(url: str, run: str, trainer: str) -> "Streams":
    require_extra("redis", "train.actors", "redis")
    from rollyard.infra.redis.streams import Streams

    return Streams(url, f"{run}:{trainer}")


def require_answer(
    streams: "Streams", seconds: float, on_wait: Callable[[], None] = lambda: None
) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return streams.try_out()
        except LostError as error:
            if time.monotonic() >= deadline:
                raise InputError(f"train.actors.redis: {error}") from None
        on_wait()
        time.sleep(0.05)


def require_fit(size: int) -> None:
    if size > _MOST_BYTES:
        raise InputError(
            f"train.actors.count: an actor's batch has {size / 1e6:,.0f} MB, and the limit is "
            f"{_MOST_BYTES / 1e6:.0f}. Use more actors, or fewer steps between updates."
        )


def publish_address(run: Store, trainer: str, server: LocalRedis) -> None:
    """Tells actors on a pool where the trainer's own Redis is. The file lasts as long as it."""
    # A pod's or a container's host name may mean nothing elsewhere.
    ips = [
        one.address
        for interface in psutil.net_if_addrs().values()
        for one in interface
        if one.family == socket.AF_INET and not one.address.startswith(("127.", "169.254."))
    ]
    address = {"host": socket.gethostname(), "ips": ips, "port": server.port}
    data = json.dumps(address | {"password": server.password}).encode()
    run.write(f"actors/{trainer}/redis.json", data)


def published_url(run: Store, trainer: str) -> str | None:
    """The trainer's own Redis, at the first of its host's name and addresses that answers."""
    if (data := run.read(f"actors/{trainer}/redis.json")) is None:
        return None
    address = json.loads(data)
    name = "127.0.0.1" if address["host"] == socket.gethostname() else address["host"]
    host = next((one for one in [name, *address["ips"]] if _is_open(one, address["port"])), name)
    return f"redis://:{address['password']}@{host}:{address['port']}"


def _is_open(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), _CONNECT_SECONDS):
        return True
    return False


def require_ready(config: RunConfig, spaces: Spaces, code: dict[str, str], is_here: bool) -> None:
    """Checks that a config can run with actors. A trainer elsewhere tries its Redis itself."""
    if not (count := config.train.actors.count):
        return
    require_importable(code, "train.actors", "actors")
    row = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in spaces.leaves)
    require_fit(row * config.agent.steps_per_update() * config.env.count // count)
    if is_here:
        require_extra("redis", "train.actors", "redis")
        if config.train.actors.redis:
            with contextlib.closing(open_streams(str(named_url(config)), "", "")) as streams:
                require_answer(streams, 0)
        else:
            require_server()
