"""Setting up a Prefect server."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rollyard.infra.stores import open_store
from rollyard.tasks.config.loading import Source, combine, validate_as
from rollyard.tasks.config.site import SiteConfig

if TYPE_CHECKING:
    from rollyard.api.training import Location
    from rollyard.flows.server_setup.deploy import Change
    from rollyard.flows.server_setup.desired_state import DesiredState


def deploy(*site: Source, store: "Location | None" = None) -> list["Change"]:
    """Make pools, deployments, result storage and an automation on Prefect's server.

    Args:
        site: Pools and the schedule: YAML files and mappings, and then `key.path=value` overrides.
        store: The deployments' store. By default `ROLLYARD_STORE`, else `./runs`.

    Returns:
        The `kind`, `name` and `outcome` of each thing on the server.
    """
    desired = desired_state_of(site, store)

    from rollyard.flows.server_setup.deploy import deploy

    return deploy(desired, bool(store or os.environ.get("ROLLYARD_STORE")))


def desired_state_of(
    site: Sequence[Source], store: "Location | None", is_local: bool = False
) -> "DesiredState":
    config = validate_as(SiteConfig, combine(site))

    from rollyard.flows.server_setup.desired_state import desired_state

    return desired_state(config, open_store(store), is_local)
