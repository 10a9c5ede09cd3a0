"""The public functions. Each imports what it needs late, so that bad input is refused quickly."""

import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from rollyard.infra.stores import Store, open_store
from rollyard.tasks.config.merging import merged
from rollyard.tasks.config.sources import Source, combine, validate

if TYPE_CHECKING:
    from rollyard.tasks.policies import Policy
    from rollyard.tasks.runs.admission import Plan
    from rollyard.tasks.runs.summary import RunSummary

logger = logging.getLogger(__name__)
Location: TypeAlias = str | os.PathLike[str]


def run(
    *config: Source,
    name: str | None = None,
    store: Location | None = None,
    fresh: bool = False,
    accept_changes: bool = False,
) -> "RunSummary":
    """Run the pipeline, or resume it, as `rollyard run` does.

    Args:
        config: Presets, YAML files and mappings, merged from left to right, and then
            `key.path=value` overrides.
        name: The run's name. By default, one made from the config.
        store: A directory or `s3://bucket/prefix`. By default `ROLLYARD_STORE`, else `./runs`.
        fresh: Start anew although the run exists. The old one is kept.
        accept_changes: Go on although the environment's code or files have changed.

    Raises:
        InputError: The config, the environment or the store has to be corrected.
        Interrupted: Ctrl-C or SIGTERM stopped the run, which the same call resumes.
        RollyardError: Any other failure; also the base of those two.
    """
    return carry_out(plan_run(config, name, open_store(store), fresh, accept_changes))


def load_policy(
    ref: Location,
    *,
    store: Location | None = None,
    deterministic: bool | None = None,
    seed: int | None = None,
) -> "Policy":
    """Load a snapshot's policy. Nothing that the snapshot names is imported or run.

    Args:
        ref: `RUN` (its best snapshot), `RUN@latest`, `RUN@STEP`, or a snapshot's path or URI.
        store: Where to look for `RUN`.
        deterministic: Take the most likely action. By default, as the run was evaluated.
        seed: For sampled actions.
    """
    from rollyard.tasks.policies import Policy
    from rollyard.tasks.runs.refs import find_snapshot

    return Policy(find_snapshot(os.fspath(ref), open_store(store)), deterministic, seed)


def plan_run(
    sources: Sequence[Source], name: str | None, store: Store, fresh: bool, accept_changes: bool
) -> "Plan":
    given = combine(sources)
    names_env = isinstance(given.get("env"), dict) and "id" in given["env"]
    if name is not None and not names_env:  # the run's own config is meant, if there is a run
        from rollyard.tasks.runs.names import Names, check_name

        if existing := Names(store).newest(check_name(name)):
            given = merged(existing.state.config, given)
    config = validate(given)

    from rollyard.tasks.runs.admission import plan

    return plan(config, store, name, fresh, accept_changes)


def carry_out(plan: "Plan") -> "RunSummary":
    from rollyard.tasks.runs.summary import summarize

    if plan.finished:
        logger.info("%s is already complete. Raise steps to extend it.", plan.run.name)
    else:
        logger.info("Starting %s in %s.", plan.run.name, plan.run.folder.uri)
        from rollyard.flows.launch import launch

        launch(plan)
    return summarize(plan.reopened())
