"""Committing a new run."""

import contextlib
import logging

from rollyard.core.errors import InputError, RollyardError
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store
from rollyard.tasks.config.model import RunConfig
from rollyard.tasks.config.sources import validate
from rollyard.tasks.records.manifests import WEIGHTS, Birth, Origin, Snapshot
from rollyard.tasks.records.record import Stored, commit, write_files
from rollyard.tasks.runs import provenance
from rollyard.tasks.runs.refs import find_snapshot
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.survey import UNREPEATABLE, warn_of_randomness
from rollyard.tasks.runs.trial import Trial

logger = logging.getLogger(__name__)


def warm_source(config: RunConfig, spaces: Spaces, store: Store) -> Stored[Snapshot] | None:
    """The snapshot that `init_from` names, if the new run can start from it."""
    if config.init_from is None:
        return None
    try:
        source = find_snapshot(config.init_from, store)
    except InputError as error:
        raise InputError(f"init_from: {error}") from None
    whose = f"init_from ({config.init_from})"
    spaces.require_same(Spaces.from_description(source.manifest.spaces), whose)
    agent = validate(source.manifest.config).agent
    misfits = config.agent.misfits(agent) if agent.kind == config.agent.kind else ["kind"]
    if misfits:
        needed = ", ".join(f"agent.{key}={agent.model_dump(mode='json')[key]}" for key in misfits)
        raise InputError(f"The agent does not fit {whose}. Set {needed}.")
    return source.verify()


def warn_of_a_moved_source(run: Run, store: Store) -> None:
    """`RUN` and `model:NAME` come to mean other snapshots. A run does without its source."""
    if (origin := run.birth.manifest.origin) and (ref := run.config.init_from):
        with contextlib.suppress(RollyardError):
            if find_snapshot(ref, store).manifest.files[WEIGHTS].sha256 != origin.weights_sha256:
                logger.warning(
                    "%s started from what %s meant then. Add --fresh to start from today's.",
                    *(run.name, ref),
                )


def create(
    run: Run, config: RunConfig, trial: Trial, code: dict[str, str], source: Stored[Snapshot] | None
) -> None:
    """If another process creates the run at the same moment, the first one's stands."""
    files, origin, inexact = {}, None, []
    if source:
        checksum = source.manifest.files[WEIGHTS].sha256
        origin = Origin(uri=source.folder.uri, weights_sha256=checksum)
        files = write_files(
            run.folder, {WEIGHTS: source.arrays(WEIGHTS)}, f"origin/{checksum[:12]}"
        )
    if not trial.repeatable:
        inexact = [UNREPEATABLE]
        warn_of_randomness(config.env)
    for survey in trial.surveys.values():
        survey.save(run.folder)
    birth = Birth(
        files=files,
        config=config.plain(),
        identity=config.learning_keys(defaults=False),
        spaces=trial.spaces.describe(),
        code=code,
        inputs=trial.inputs,
        inexact=inexact,
        dependencies={key: survey.dependencies for key, survey in trial.surveys.items()},
        origin=origin,
        packages=provenance.packages(),
        git=provenance.git_commit(),
    )
    commit(run.folder, birth)
