"""What has changed in an environment since a snapshot was scored in it."""

import contextlib
import logging
from collections.abc import Iterator

from rollyard.envs import replaying
from rollyard.envs.fingerprint import code_fingerprint, library_checksums
from rollyard.envs.portable import audit
from rollyard.envs.requests import ask_each
from rollyard.tasks.playing.arena import Arena
from rollyard.tasks.records import trees
from rollyard.tasks.records.dependencies import Dependencies
from rollyard.tasks.records.manifests import RECORDING, Snapshot
from rollyard.tasks.records.record import Stored
from rollyard.tasks.runs import dependencies, survey
from rollyard.tasks.runs.dependencies import differing_in_common
from rollyard.tasks.runs.review import behaviour, listed

logger = logging.getLogger(__name__)
_REPLAY_SECONDS = 2.0


@contextlib.contextmanager
def naming_changes(snapshot: Stored[Snapshot], arena: Arena, since: str) -> Iterator[list[str]]:
    """Play inside it. It warns of each change, and its list has their names at the end."""
    env, known = arena.factory.config, snapshot.manifest.dependencies
    survey.current_accesses(arena.lanes[0])
    names: list[str] = []

    def warn(found: list[str]) -> None:
        if new := [name for name in found if name not in names]:
            logger.warning("Changed since %s: %s.", since, listed(new))
            names.extend(new)

    code = differing_in_common(snapshot.manifest.code, code_fingerprint(arena.factory))
    if known and known.settings == dependencies.settings_of(env):
        warn(code + _in_the_same_environment(snapshot, known, arena, is_explained=bool(code)))
    warn(code)
    yield names
    if known:  # under another config, only the files that both use are compared
        warn(differing_in_common(known.checksums, files_in_use(arena)))


def files_in_use(arena: Arena) -> dict[str, str]:
    """Checksums of the files that the config names, and that the environments have read."""
    env, accesses = arena.factory.config, audit.merged(ask_each(arena.lanes, "accesses"))
    return dependencies.including(dependencies.named_by(env), env, accesses).files


def _in_the_same_environment(
    snapshot: Stored[Snapshot], known: Dependencies, arena: Arena, is_explained: bool
) -> list[str]:
    env, difference = arena.factory.config, None
    replays = RECORDING in snapshot.manifest.files and env.restore != "reset"
    if replays:
        episodes = trees.unpack(snapshot.read(RECORDING))
        difference = replaying.first_difference(
            arena.lanes[0], arena.spaces, episodes, arena.tick, _REPLAY_SECONDS
        )
    now = dependencies.including(known, env, survey.current_accesses(arena.lanes[0]))
    files = [path for path in dependencies.changed_files(now) if path in known.files]
    others = differing_in_common(
        known.variables | known.libraries,
        dependencies.variable_checksums(env) | library_checksums(arena.factory, known.libraries),
    )
    differs = difference and not (difference.is_random or difference.is_rounding)
    if differs and not (files or is_explained):
        return [behaviour(env, difference, others)]
    return files + others
