"""The config that a command or a form asks for. This module loads quickly."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollyard.infra.stores import Store
from rollyard.tasks.config.merging import merged
from rollyard.tasks.config.model import RunConfig
from rollyard.tasks.config.sources import Source, combine, validate


def requested_config(sources: Sequence[Source], name: str | None, store: Store) -> RunConfig:
    given = combine(sources)
    if name is not None and not names_env(given):  # the run's own config is meant, if any
        from rollyard.tasks.runs.names import Names, check_run_name

        if existing := Names(store).newest(check_run_name(name, store)):
            given = merged(existing.state.config, given)
    return validate(given)


def names_env(given: Mapping[str, Any]) -> bool:
    return isinstance(given.get("env"), dict) and "id" in given["env"]
