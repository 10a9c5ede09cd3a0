"""What the sender's subprocess is asked, and what it answers."""

from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from rollyard.core.errors import RollyardError


class ServerError(RollyardError):
    """MLflow's server cannot be reached, or has refused a request."""


class Destination(NamedTuple):
    url: str
    experiment: str


class OnnxFile(NamedTuple):
    snapshot: str
    """The snapshot's URI."""
    model: bytes


@dataclass(frozen=True)
class Request:
    """Asks for all that MLflow lacks of a run."""

    target: Destination
    run: str
    uri: str
    group: str | None = None
    """The URI of the group to nest the run under. By default, the group that started the run."""
    is_final: bool = True
    """Otherwise more requests follow: no file is sent, and without news the reply is None."""
    onnx: OnnxFile | None = None


class TrackedRun(BaseModel):
    """What `rollyard.track` returns for each run, and what `track --json` prints under `runs`."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    run: str
    """The run's name."""
    mlflow_run: str
    """The id of the run in MLflow."""
    url: str
    """The run's page in MLflow."""
    points: int
    """How many points MLflow lacked, and was sent."""
    files: list[str]
    """The files that MLflow lacked, and was sent."""


class Reply(NamedTuple):
    tracked: TrackedRun
    warnings: list[str]
    unexported: str | None
    """The URI of a completed run's best snapshot, if MLflow lacks its ONNX file."""


class Waiting(NamedTuple):
    """Comes before a reply, as each request to the server begins and ends."""

    since: float | None
    """When the request should have arrived, which for a file lies ahead. None once it is answered.

    It is by `time.monotonic`, which a machine's processes share.
    """
