"""Checksums and size of a run's demonstrations: `prefill.episodes` and `prefill.policy`."""

import contextlib
from collections.abc import Iterator

from rollyard.agents.capabilities import LearnsFromDemonstrations
from rollyard.core.errors import InputError
from rollyard.envs.portable.checksums import entry_checksum
from rollyard.envs.portable.main_code import PREFIX
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store
from rollyard.tasks.config.run_config import PrefillConfig, RunConfig
from rollyard.tasks.dependencies.provenance import differing_in_common
from rollyard.tasks.players.policy_sources import find_policy_source, main_code_of_policy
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


def controller_variables(name: str) -> dict[str, str]:
    """Short checksums of a script's or notebook's variables that a controller does not assign."""
    in_main = main_code_of_policy(name)
    checksums, assigned = in_main.variable_checksums(), in_main.assigned()
    return {key: checksum[:4] for key, checksum in checksums.items() if key not in assigned}


def changed_sources(run: Run, with_variables: bool = True) -> list[str]:
    """Name the sources that differ from what the run began with. One that is gone does not."""
    known, prefill, changed = run.manifest.demonstrations, run.config.prefill, []
    for name, then in known.items():
        with contextlib.suppress(InputError):
            is_source = not name.startswith(PREFIX)
            if is_source and source_checksum(name, prefill, run.folder.parent) not in (then, ""):
                changed.append(name)
    if with_variables and prefill.policy:
        with contextlib.suppress(InputError):
            changed += differing_in_common(known, controller_variables(prefill.policy))
    return changed


def require_room(config: RunConfig, spaces: Spaces, frames: int) -> None:
    """Raise InputError if the agent could not hold so many frames of demonstrations here."""
    if frames and isinstance(config.agent, LearnsFromDemonstrations):
        config.agent.check_room_for(frames // config.env.action_repeat, spaces)
