"""Playing a few random episodes to learn what an environment depends on."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.core.errors import InputError
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.envs import replaying
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.fingerprint import library_checksums
from rollyard.envs.portable.audit import Accesses
from rollyard.envs.replaying import RecordedEpisode
from rollyard.envs.requests import ask
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import Lane, open_lanes
from rollyard.infra.stores import Store
from rollyard.tasks.config.model import RunConfig
from rollyard.tasks.dependencies import env_dependencies
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.dependencies import Dependencies
from rollyard.tasks.records.record import File, read_file, sha256

logger = logging.getLogger(__name__)
UNREPEATABLE = "the environment ignores its seed, or shares a random generator"
_ENOUGH_STEPS, _MOST_STEPS, _MOST_EPISODES, _SECONDS = 100, 2000, 10, 1.0


@dataclass(frozen=True)
class Discovery:
    dependencies: Dependencies
    recording: bytes | None
    repeatable: bool

    def save(self, run_folder: Store) -> None:
        if self.recording and self.dependencies.recording:
            run_folder.write(self.dependencies.recording.path, self.recording)


def discover(config: RunConfig, key: str, spaces: Spaces, known: Dependencies) -> Discovery:
    """`key` names one of the config's environments, and `known` is what is known of it so far."""
    env, episodes, repeatable = env_dependencies.environments(config)[key], [], True
    with open_lane(config, env, spaces, "Trying the environment") as (lane, beat):
        spaces.require_same(ask(lane, "spaces"), key)
        if env.restore != "reset":
            episodes = _random_episodes(
                lane, spaces, 0 if config.agent.subpolicies() else None, beat
            )
            repeatable = not replaying.first_difference(lane, spaces, episodes, beat)
            if repeatable and replaying.depends_on_earlier_episodes(lane, spaces, episodes, beat):
                logger.warning(
                    "%s keeps state from one episode to the next. Every scored episode is the "
                    "first of a new environment: choose a level or a day by the seed, or fix it in "
                    "evaluate.env.",
                    env.id,
                )
        accesses = current_accesses(lane)
    found = env_dependencies.including(known, env, accesses)
    found = env_dependencies.without(found, env_dependencies.changed_files(found))
    recording = array_trees.pack(episodes) if episodes and repeatable else None
    libraries = library_checksums(Factory.of(env), accesses["libraries"])
    return Discovery(
        found.but(libraries=libraries, recording=recording and _file(recording)),
        recording,
        repeatable,
    )


@contextlib.contextmanager
def open_lane(
    config: RunConfig, env: EnvConfig, spaces: Spaces, activity: str
) -> Iterator[tuple[Lane, Callable[[], None]]]:
    """One environment, and what to call at each of its steps."""
    with (
        Watchdog(config.stall_seconds, activity) as watchdog,
        open_lanes(Factory.of(env, spaces.version), 1, watchdog.beat) as [lane],
    ):
        yield lane, watchdog.beat


def current_accesses(lane: Lane) -> Accesses:
    """Raises InputError if the environment works from a file's old content."""
    if outdated := ask(lane, "outdated_files"):
        raise InputError(
            f"{', '.join(outdated)} changed after the environment read it in this process, and it "
            "has not read it again. Restart Python, or clear the environment's cache."
        )
    accesses: Accesses = ask(lane, "accesses")
    return accesses


def recording_of(known: Dependencies, run_folder: Store) -> list[RecordedEpisode]:
    return array_trees.unpack(read_file(run_folder, known.recording)) if known.recording else []


def warn_of_randomness(env: EnvConfig) -> None:
    logger.warning(
        "%s played differently twice from one seed, so this run cannot be repeated exactly. "
        "Call super().reset(seed=seed), and draw from self.np_random.",
        env.id,
    )


def _random_episodes(
    lane: Lane, spaces: Spaces, task: int | None, on_step: Callable[[], None]
) -> list[RecordedEpisode]:
    """Their seeds are the same for every run, and are none of training's."""
    episodes: list[RecordedEpisode] = []
    steps, deadline = 0, time.monotonic() + _SECONDS

    def goes_on() -> bool:
        nonlocal steps
        on_step()
        steps += 1
        return steps < _MOST_STEPS and time.monotonic() < deadline

    for index in itertools.count():
        seed = episode_seed(0, Purpose.EVALUATE, "survey", index)
        episodes.append(replaying.record(lane, spaces, RandomPolicy(spaces), seed, task, goes_on))
        if steps >= _ENOUGH_STEPS or len(episodes) == _MOST_EPISODES or not goes_on():
            break
    return episodes


def _file(recording: bytes) -> File:
    checksum = sha256(recording)
    return File(path=f"recordings/{checksum}.safetensors", sha256=checksum, size=len(recording))
