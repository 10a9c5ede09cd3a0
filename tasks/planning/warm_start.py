"""A warm start: finding the snapshot that `init_from` names, and checking that it fits."""

import contextlib
import logging

from rollyard.agents.capabilities import normalization_of
from rollyard.core.errors import InputError, RollyardError
from rollyard.envs.config import VERSION
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store
from rollyard.tasks.config.loading import validate
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.records.commits import Stored
from rollyard.tasks.records.manifests import WEIGHTS, Snapshot
from rollyard.tasks.runs.lookup import find_snapshot
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)


def warm_source(config: RunConfig, store: Store) -> Stored[Snapshot] | None:
    """Return the verified snapshot that `init_from` names, if it is set."""
    if config.init_from is None:
        return None
    try:
        return find_snapshot(config.init_from, store).verify()
    except InputError as error:
        raise InputError(f"init_from: {error}") from None


def spaces_version(source: Stored[Snapshot] | None) -> int:
    """Return how to read the spaces: for a warm start, as its source's weights expect."""
    return Spaces.from_description(source.manifest.spaces).version if source else VERSION


def require_fit(config: RunConfig, spaces: Spaces, source: Stored[Snapshot] | None) -> None:
    """Raise InputError if the source's spaces, networks or normalisation differ from the run's."""
    if source is None:
        return
    whose = f"init_from ({config.init_from})"
    theirs = Spaces.from_description(source.manifest.spaces)
    spaces.require_same_for_learning(theirs, whose)
    if spaces.agents and theirs.agents and spaces.agents.fixed != theirs.agents.fixed:
        fixed = ", ".join(theirs.agents.fixed) or "no agent"
        raise InputError(f"env.players does not fit {whose}, in which {fixed} had a fixed player.")
    if spaces.images != theirs.images:
        keys = ", ".join(leaf.key for leaf in theirs.leaves if leaf.name in theirs.images)
        raise InputError(f"The images do not fit {whose}. Set env.images=[{keys}].")
    agent = validate(source.manifest.config).agent
    misfits = config.agent.misfits(agent) if agent.kind == config.agent.kind else ["kind"]
    if misfits:
        needed = ", ".join(f"agent.{key}={agent.model_dump(mode='json')[key]}" for key in misfits)
        raise InputError(f"The agent does not fit {whose}. Set {needed}.")
    now, was = normalization_of(config.agent, spaces), normalization_of(agent, theirs)
    if now != was:
        raise InputError(
            f"The run does not fit {whose}, which was trained with {was} and would go on with "
            f"{now}. Restore the agent's normalize keys and the normalising wrappers."
        )


def warn_of_a_moved_source(run: Run, store: Store) -> None:
    """Warn if `init_from` means another snapshot today. A source that is gone is no error."""
    if (origin := run.manifest.origin) and (ref := run.config.init_from):
        with contextlib.suppress(RollyardError):
            if find_snapshot(ref, store).manifest.files[WEIGHTS].sha256 != origin.weights_sha256:
                logger.warning(
                    "%s started from what %s meant then. A new run would start from today's.",
                    *(run.name, ref),
                )
