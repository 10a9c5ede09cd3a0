"""Finding the files, libraries and variables that an environment depends on.

`from_config` starts with what the config names. `discover` adds what a few random episodes read,
and records those episodes, so that replaying them later shows any other change.
"""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.core.errors import InputError
from rollyard.core.protocols import BatchPolicy
from rollyard.core.secret_detection import VARIABLE, is_access_number, words_of
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.envs import input_paths, recorded_episodes
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.fingerprint import library_checksums, main_numbers, main_variables
from rollyard.envs.portable import env_variables
from rollyard.envs.portable.checksums import entry_checksum
from rollyard.envs.portable.file_accesses import MOST_FILES, Accesses
from rollyard.envs.recorded_episodes import RecordedEpisode
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import VecEnv, open_vec_env
from rollyard.infra.stores import Store
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies import bundles, input_files, provenance
from rollyard.tasks.dependencies.secret_files import absolute, is_key_file
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.players.fixed_players import factory_of
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.commits import File, digest, read_file, sha256
from rollyard.tasks.records.manifests import CHANGED, EVALUATION, TRAINING, Dependencies

logger = logging.getLogger(__name__)
UNREPEATABLE = "the environment ignores its seed, or shares a random generator"
_ENOUGH_STEPS, _MOST_STEPS, _MOST_EPISODES, _SECONDS = 100, 2000, 10, 1.0
_MOST_OUTPUTS = 200
_NUMBER = re.compile(r"[-+]?(\d{1,7}(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_WORD_OR_DATE = re.compile(r"[A-Za-z_]{0,16}|\d{4}(-\d\d){1,2}")
_CREDENTIAL_OR_ADDRESS = re.compile(
    r"secret|passw|token|cred(?!it)|auth|licen[cs]e|session|(?<!g)host|(?<!ob)server|endpoint|addr"
    r"|(^|_)(key|apikey|pass|pwd?|pin|user|username|port|url|uri|dsn)s?(_|$)"
)
_PATH = re.compile(r"(^|_)(path|dir|folder|file)s?(_|$)")


def environments(config: RunConfig) -> dict[str, EnvConfig]:
    """Return the training environment and, if it differs, the evaluation environment."""
    own = {EVALUATION: config.evaluation_env} if config.evaluate.env else {}
    return {TRAINING: config.env, **own}


def scoring_key(config: RunConfig) -> str:
    """Return the key, in `environments`, of the one that evaluations and rollouts play."""
    return EVALUATION if config.evaluate.env else TRAINING


def settings_of(env: EnvConfig) -> str:
    """Return a checksum of the settings that make an environment what it is."""
    keys = env.learning_keys(defaults=False)
    return digest({key: value for key, value in keys.items() if key != "count"})[:16]


def from_config(env: EnvConfig) -> Dependencies:
    """Return the dependencies that the config names, before the environment is built."""
    paths = [path for path in input_files.named_with_data(env) if _can_be_tracked(path)]
    found = {path: checksum for path in paths if (checksum := _checksum(path))}
    return Dependencies(
        settings=settings_of(env),
        files=found,
        unopened=list(found),
        variables=variable_checksums(env),
        cpu=provenance.cpu(),
    )


def renewed(known: Dependencies | None, env: EnvConfig, outputs: Iterable[str]) -> Dependencies:
    """Start the record again after a change. Files that were found late stay, as they are now."""
    named = from_config(env)
    if known and known.settings == named.settings:
        found = {path: checksum for path in known.files if (checksum := _checksum(path))}
        named = named.but(files=named.files | found)
    return without_outputs(named, outputs)


def with_accesses(known: Dependencies, env: EnvConfig, accesses: Accesses) -> Dependencies:
    """Add the files that the environment has read since, and remove those that it has written."""
    name = _tracked_paths(known, env)
    read = {name(path): versions[0] for path, versions in accesses["read"].items()}
    written = set(map(name, accesses["written"]))
    written |= set(map(name, accesses["recent"])) - known.files.keys()
    unopened = [path for path in known.unopened if path not in read]
    written.update(_earlier_outputs(unopened, written, env))
    known = without_outputs(known.but(unopened=unopened), written)
    outputs = written | set(known.outputs)
    outputs |= {f"{PurePath(path).parent}/" for path in outputs if not path.endswith("/")}
    new = [path for path in read if path not in known.files and path not in outputs]
    room = max(0, 2 * MOST_FILES - len(known.files))
    added = {path: read[path] for path in new[:room] if _can_be_tracked(path)}
    kept = {path: checksum for path, checksum in known.files.items() if path not in outputs}
    return known.but(files=kept | added)


def without_outputs(known: Dependencies, outputs: Iterable[str]) -> Dependencies:
    """Move files that the environment has turned out to write from the inputs to the outputs."""
    new = {path for path in outputs if path.isprintable()} - set(known.outputs)
    tracked = sorted(new & known.files.keys())
    others = sorted(new - known.files.keys())[: max(0, _MOST_OUTPUTS - len(known.outputs))]
    return known.but(
        files={path: checksum for path, checksum in known.files.items() if path not in new},
        unopened=[path for path in known.unopened if path not in new],
        outputs=[*known.outputs, *tracked, *others],
    )


def changed_files(known: Dependencies) -> dict[str, str]:
    """Return the changed files with their new checksums, less those that this machine lacks."""
    now = {path: _checksum(path) for path in known.files if _is_in_sight(path)}
    then = known.checksums
    return {path: checksum for path, checksum in now.items() if checksum != then[path]}


def read_in_another_version(known: Dependencies, env: EnvConfig, accesses: Accesses) -> list[str]:
    """Return the files that were read with other content, though they may be back as before."""
    name = _tracked_paths(known, env)
    return [
        path
        for opened, versions in accesses["read"].items()
        if (then := known.files.get(path := name(opened)))
        and not then.startswith(CHANGED)
        and set(versions) != {then}
        and _is_in_sight(path)
    ]


def variable_checksums(env: EnvConfig, with_paths: bool = False) -> dict[str, str]:
    """Return short checksums of the variables that an environment uses, less secrets and addresses.

    They are each `${env:NAME}` that holds a number, a word or a date, and those of a script or
    notebook. Paths are left out by default, so that a project can move.
    """

    def suggests_a_setting(name: str) -> bool:
        words = words_of(name)
        return not _CREDENTIAL_OR_ADDRESS.search(words) and (with_paths or not _PATH.search(words))

    def is_setting(value: str, *names: str) -> bool:
        if _NUMBER.fullmatch(value):
            return not any(is_access_number(name, value) for name in names)
        return bool(_WORD_OR_DATE.fullmatch(value)) and all(map(suggests_a_setting, names))

    numbers = main_numbers(factory := Factory.of(env))
    in_main = {
        name: checksum[:4]
        for name, checksum in main_variables(factory).items()
        if name in numbers or suggests_a_setting(name)
    }
    return in_main | {
        f"${{env:{name}}}": digest([name, os.environ[name]])[:4]
        for key, name in _variables(input_paths.arguments(env), "")
        if name in os.environ and is_setting(os.environ[name], key, name)
    }


def variables_of(env: EnvConfig) -> list[str]:
    return sorted({f"${{env:{name}}}" for _, name in _variables(input_paths.arguments(env), "")})


@dataclass(frozen=True)
class Discovery:
    """What `discover` has found, with the episodes that it has recorded."""

    dependencies: Dependencies
    recording: bytes | None
    repeatable: bool

    def save(self, run_folder: Store) -> None:
        if self.recording and self.dependencies.recording:
            run_folder.write(self.dependencies.recording.path, self.recording)


def discover(config: RunConfig, key: str, spaces: Spaces, known: Dependencies) -> Discovery:
    """Play random episodes in the environment `key`, and add what they use to `known`."""
    env, episodes, repeatable = environments(config)[key], [], True
    with open_env(config, env, spaces, "Trying the environment") as (envs, beat):
        spaces.require_same(envs.spaces, key)
        if env.restore != "reset":
            task = 0 if config.evaluator else None
            episodes = sample_episodes(envs, RandomPolicy(envs.spaces), task, beat)
            repeatable = not recorded_episodes.first_difference(envs, episodes, beat)
            if repeatable and recorded_episodes.depends_on_earlier_episodes(envs, episodes, beat):
                logger.warning(
                    "%s keeps state from one episode to the next. Every scored episode is the "
                    "first of a new environment: choose a level or a day by the seed, or fix it in "
                    "evaluate.env.",
                    env.id,
                )
        accesses = current_accesses(envs)
    found = with_accesses(known, env, accesses)
    found = without_outputs(found, changed_files(found))
    # A variable that playing has changed, such as a log or a cache, is an output too.
    unchanged = found.variables.items() & variable_checksums(env).items()
    found = found.but(variables=dict(sorted(unchanged)))
    recording = array_trees.pack(episodes) if episodes and repeatable else None
    libraries = library_checksums(Factory.of(env), accesses["libraries"])
    file = recording and File.of(f"recordings/{sha256(recording)}.safetensors", recording)
    return Discovery(found.but(libraries=libraries, recording=file), recording, repeatable)


@contextlib.contextmanager
def open_env(
    config: RunConfig, env: EnvConfig, spaces: Spaces, activity: str
) -> Iterator[tuple[VecEnv, Callable[[], None]]]:
    """Open one environment, and yield it with the function to call at each of its steps."""
    with (
        Watchdog(config.stall_seconds, activity) as watchdog,
        open_vec_env(factory_of(env, spaces.version), 1, watchdog.beat) as envs,
    ):
        yield envs, watchdog.beat


def current_accesses(envs: VecEnv) -> Accesses:
    """Return the files that the environment has used. Refuse one that it holds an old copy of."""
    if outdated := envs.outdated_files():
        raise InputError(
            f"{', '.join(outdated)} changed after the environment read it in this process, and it "
            "has not read it again. Restart Python, or clear the environment's cache."
        )
    return envs.accesses()


def recording_of(known: Dependencies, run_folder: Store) -> list[RecordedEpisode]:
    return array_trees.unpack(read_file(run_folder, known.recording)) if known.recording else []


def warn_of_randomness(env: EnvConfig) -> None:
    logger.warning(
        "%s played differently twice from one seed, so this run cannot be repeated exactly. "
        "Call super().reset(seed=seed), and draw from self.np_random. In PettingZoo, make that in "
        "reset, by np.random.default_rng(seed).",
        env.id,
        extra={"once": True},
    )


def _tracked_paths(known: Dependencies, env: EnvConfig) -> Callable[[str], str]:
    """Return a map from an opened file to its tracked path, which holds no variable's value."""
    tracked = {_absolute(_located(path)): path for path in [*known.outputs, *known.files]}
    return lambda opened: tracked.get(_absolute(opened)) or env_variables.redact(opened, env)


def _checksum(path: str) -> str:
    """Return the checksum of a tracked file or folder listing, or "" if it does not exist."""
    return entry_checksum(_located(path))


def _absolute(path: str) -> str:
    return f"{absolute(path)}{'/' * path.endswith('/')}"


def _located(path: str) -> str:
    try:
        return input_paths.located(env_variables.resolve(path))
    except InputError:  # its variable is not set, which building the environment reports
        return path


def _can_be_tracked(path: str) -> bool:
    if not path.isprintable() or path.startswith(input_paths.SENT) or is_key_file(_located(path)):
        return False
    return not (path.endswith("/") and bundles.is_in_a_copy())


def _is_in_sight(path: str) -> bool:
    """False for a file that a job's copy of the folder lacks, or on a mount that is missing."""
    place = absolute(_located(path))
    if bundles.is_in_a_copy():
        return place.is_file()
    return not input_paths.is_outside(_located(path)) or place.parent.exists()


def _earlier_outputs(unopened: list[str], written: set[str], env: EnvConfig) -> Iterator[str]:
    """Yield a named folder's files of a kind that the environment writes, such as old logs."""
    for folder in map(PurePath, input_paths.named_paths(env) if written and unopened else ()):
        kinds = {path.suffix for path in map(PurePath, written) if folder in path.parents}
        for member in unopened:
            if PurePath(member).suffix in kinds and folder in PurePath(member).parents:
                yield member


def _variables(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Yield each `${env:NAME}` as the key of the argument that uses it, and the name."""
    if isinstance(value, str):
        yield from ((key, match[1]) for match in VARIABLE.finditer(value))
    elif isinstance(value, dict | list):
        for inner, item in value.items() if isinstance(value, dict) else ((key, v) for v in value):
            yield from _variables(item, inner)


def sample_episodes(
    envs: VecEnv, policy: BatchPolicy, task: int | None, on_step: Callable[[], None]
) -> list[RecordedEpisode]:
    """Record episodes whose seeds are the same for every run, and are not training's."""
    episodes: list[RecordedEpisode] = []
    budget = recorded_episodes.StepBudget(_MOST_STEPS, _SECONDS, on_step)
    for index in itertools.count():
        seed = episode_seed(0, Purpose.EVALUATE, "survey", index)
        episodes.append(recorded_episodes.record(envs, policy, seed, task, budget.goes_on))
        if budget.steps >= _ENOUGH_STEPS or len(episodes) == _MOST_EPISODES or not budget.goes_on():
            break
    return episodes
