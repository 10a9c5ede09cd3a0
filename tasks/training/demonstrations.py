"""Checksums and size of a run's demonstrations: `prefill.episodes` and `prefill.policy`."""

import contextlib
from collections.abc import Iterator

from rollyard.agents.capabilities import LearnsFromDemonstrations
from rollyard.core.errors import InputError
from rollyard.envs.portable.checksums import entry_checksum
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store
from rollyard.tasks.config.run_config import PrefillConfig, RunConfig
from rollyard.tasks.evaluation.policy_sources import find_policy_source
from rollyard.tasks.records.imported_episodes import find_episodes
from rollyard.tasks.runs.run import Run

EPISODES_KEY, POLICY_KEY = "prefill.episodes", "prefill.policy"


@contextlib.contextmanager
def about(key: str) -> Iterator[None]:
    """Start an InputError's message with the key that caused it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def source_checksum(name: str, prefill: PrefillConfig, store: Store) -> str:
    """`name` is one of the two keys, or the path of a file that a controller reads."""
    if name == EPISODES_KEY and prefill.episodes:
        return find_episodes(prefill.episodes).checksum()
    if name == POLICY_KEY and prefill.policy:
        return find_policy_source(prefill.policy, store).checksum
    return entry_checksum(name)


def changed_sources(run: Run) -> list[str]:
    """Name the sources that differ from what the run began with. One that is gone does not."""
    changed = []
    for name, then in run.manifest.demonstrations.items():
        with contextlib.suppress(InputError):
            if source_checksum(name, run.config.prefill, run.folder.parent) not in (then, ""):
                changed.append(name)
    return changed


def require_room(config: RunConfig, spaces: Spaces, frames: int) -> None:
    """Raise InputError if the agent could not hold so many frames of demonstrations here."""
    if frames and isinstance(config.agent, LearnsFromDemonstrations):
        config.agent.check_room_for(frames // config.env.action_repeat, spaces)
