"""Ray's Jobs API, with time limits, and errors that name the fix."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from rollyard.core.errors import InputError, LostError
from rollyard.core.libraries import require_extra

_SECONDS_TO_CONNECT = 5
_SECONDS_TO_ANSWER = 30
_DASHBOARD = re.compile(r"https?://[^/@\s]+(/\S*)?")


def connect(address: str) -> Any:
    """Ray's `JobSubmissionClient`, which has had an answer with this machine's token."""
    if not _DASHBOARD.fullmatch(address):  # it is not shown, since it may hold a password
        raise InputError(
            "The pool's address must be that of Ray's dashboard, with no password in it, such as "
            "http://head:8265. Set pools.NAME.variables.address with `rollyard deploy`."
        )
    require_extra("ray", "The worker of a Ray pool", "ray")
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):  # type: ignore[misc]
        def _do_request(self, *arguments: Any, **options: Any) -> Any:
            limits = (_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER)  # Ray sets none
            return super()._do_request(*arguments, timeout=limits, **options)

    for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"):  # Ray prefers these to its argument
        os.environ.pop(name, None)
    with asking(address):
        return Client(address)


@contextlib.contextmanager
def asking(address: str) -> Iterator[None]:
    """Raises InputError if asking again cannot help, and LostError if it may."""
    from ray.exceptions import AuthenticationError

    try:
        yield
    except AuthenticationError:
        raise InputError(
            f"The pool's worker lacks the token of the Ray cluster at {address}. Restart it with "
            "that token in RAY_AUTH_TOKEN, or with RAY_AUTH_MODE=disabled if the cluster has none."
        ) from None
    except (OSError, KeyError) as error:  # also an answer that is not Ray's
        raise LostError(
            f"The pool's worker cannot reach the Ray cluster at {address}. Start the cluster, or "
            f"set pools.NAME.variables.address to its dashboard. ({_last_line(error)})"
        ) from None
    except RuntimeError as error:
        raise LostError(f"The Ray cluster at {address} answers: {_last_line(error)}") from None


def _last_line(error: Exception) -> str:
    return str(error).strip(".\n").rpartition("\n")[2][:300]
