"""Sending stored runs to MLflow."""

import logging
from typing import TYPE_CHECKING

from rollyard.core.errors import InputError, Interrupted, LostError, RollyardError
from rollyard.core.libraries import require_extra
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.config.loading import validate_as
from rollyard.tasks.config.run_config import TrackConfig
from rollyard.tasks.tracking.messages import Destination, Request, ServerError, TrackedRun

if TYPE_CHECKING:
    from rollyard.api.training import Location
    from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)


def track(
    *names: str,
    mlflow: str | None = None,
    experiment: str | None = None,
    store: "Location | None" = None,
) -> list[TrackedRun]:
    """Send MLflow what it lacks of stored runs, as `rollyard track` does.

    Args:
        names: Runs, groups, or patterns such as `lr-*`.
        mlflow: The server's URL. By default, each run's `track.mlflow`.
        experiment: By default, each run's `track.experiment`.
        store: A directory or `s3://bucket/prefix`. By default `ROLLYARD_STORE`, else `./runs`.

    Raises:
        InputError: A name or a URL is wrong or missing. Nothing has been sent.
        RollyardError: The server cannot be used, or some runs cannot be read. In the second case,
            the others have been sent.
    """
    from rollyard.tasks.tracking.sender import open_sender

    require_extra("mlflow", "Tracking", "mlflow")
    opened, given = open_store(store), {"mlflow": mlflow, "experiment": experiment}
    overrides = validate_as(TrackConfig, given).model_dump(exclude_unset=True)
    requests = [
        Request(_target(run, overrides), run.name, run.folder.uri, group)
        for run, group in _selected(opened, names)
    ]
    tracked, problems = [], []
    with open_sender(is_beside_training=False) as sender:
        for request in requests:
            try:
                tracked.append(sender.send_all(request, opened))
            except (ServerError, LostError, Interrupted):
                raise
            except RollyardError as error:
                problems.append(f"{request.run} was not sent in full: {error}")
    if problems:
        raise RollyardError("\n".join([*problems, f"Other runs that were sent: {len(tracked)}."]))
    return tracked


def _selected(store: Store, names: tuple[str, ...]) -> list[tuple["Run", str | None]]:
    """Returns each run once, with the URI of the group that it was named by, if any."""
    from rollyard.tasks.groups.group import find_group
    from rollyard.tasks.reports.publishing import select

    if not names:
        raise InputError("Name at least one run or group.")
    runs: dict[str, Run] = {}
    groups: dict[str, str] = {}
    for name in names:
        if group := find_group(store, name):
            found, missing = group.runs(), group.missing()
            groups |= {run.folder.uri: group.folder.uri for run in found}
        else:
            _, found, missing = select(store, [name])
        runs |= {run.folder.uri: run for run in found}
        for folder, reason in missing.items():
            logger.warning("%s is left out. %s", folder, reason)
    return [(run, groups.get(uri)) for uri, run in runs.items()]


def _target(run: "Run", overrides: dict[str, str]) -> Destination:
    rules = validate_as(TrackConfig, run.state.config.get("track", {}) | overrides)
    if not rules.mlflow:
        raise InputError(f"{run.name} has no track.mlflow. Name a server with --mlflow URL.")
    return Destination(rules.mlflow, rules.experiment)
