"""Scores or rolls out any player outside any run, as the commands do."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from rollyard.core.errors import InputError, RollyardError, StoreError
from rollyard.core.player_names import names_an_external_player
from rollyard.core.seeds import Purpose
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.config.loading import Source, combine, is_override, validate
from rollyard.tasks.config.merging import leaves, merged
from rollyard.tasks.config.passwords import refuse_passwords
from rollyard.tasks.config.placement import STEPS
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.evaluation.env_changes import Changes
from rollyard.tasks.evaluation.environments import fitting_spaces, warm_evaluation_envs
from rollyard.tasks.evaluation.external_players import ExternalPlayer, PlayerAgent, PlayerSnapshot
from rollyard.tasks.evaluation.resumable_commands import CommandEpisodes, saving_on_failure
from rollyard.tasks.evaluation.rllib_checkpoint import RLlibCheckpoint, open_checkpoint
from rollyard.tasks.evaluation.rollouts import roll_out
from rollyard.tasks.evaluation.scoring import score_weights
from rollyard.tasks.jobs.context import StepContext
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.players.fixed_players import pinned_snapshots, with_pins, without_pins_for
from rollyard.tasks.records.commits import Stored, digest
from rollyard.tasks.records.manifests import (
    PLAYED_BY_COMMANDS,
    PLAYED_FOLDER,
    WEIGHTS,
    Rollout,
    Snapshot,
)
from rollyard.tasks.records.scores import Score
from rollyard.tasks.runs.lookup import find_snapshot

_REQUEST = "request"
_ROLLOUT_FILE = re.compile(r"episode-\d+\.npz|video-\d+\.mp4|(episodes|steps(-\d+)?)\.csv")
_CHANGEABLE = (
    "env",
    "evaluate.deterministic",
    "evaluate.max_frames",
    "evaluate.adaptation",
    "rollout.csv",
    "rollout.task",
    "rollout.subpolicy",
    "stall_seconds",
)


@dataclass(frozen=True)
class StandaloneEvaluator:
    """Plays a snapshot: by default on its run's rollout seeds, which never chose a snapshot."""

    snapshot: Stored[Snapshot]
    context: StepContext
    seed: int
    store: Store

    def evaluate(self, episodes: int | None) -> Score:
        rules = self.context.config.rollout
        if rules.task is not None or rules.subpolicy is not None:
            raise InputError("An evaluation covers every task and sub-policy. To choose, roll out.")
        count = episodes or rules.episodes
        weights = self.snapshot.arrays(WEIGHTS)
        folder = self.store / PLAYED_BY_COMMANDS / self._request(count)
        played = CommandEpisodes(self.context, weights, folder)
        with saving_on_failure(played, self.context):
            scored = score_weights(
                self.context, weights, self.seed, Purpose.ROLLOUT, count, played=played
            )
        with contextlib.suppress(StoreError):  # as from a store that is read-only
            played.clear()
        return scored.score

    def rollout(
        self,
        episodes: int | None,
        frames: int | None,
        videos: int | None,
        out: str | None,
        parent: Store | None = None,
    ) -> Stored[Rollout]:
        """Saves in `out`, or else in a folder of its own in `parent`, by default ./rollouts."""
        defaults = self.context.config.rollout
        episodes = episodes if episodes or frames else defaults.episodes
        request = self._request(episodes, frames)
        is_external = isinstance(self.snapshot, PlayerSnapshot)
        folder, played = self._rollout_folder(request, out, parent)
        try:
            with saving_on_failure(played, self.context):
                stored = roll_out(
                    self.context,
                    self.snapshot,
                    folder,
                    seed=self.seed,
                    episodes=episodes,
                    frames=frames,
                    videos=defaults.videos if videos is None else videos,
                    rules=self.context.config.evaluate if is_external else None,
                    kept=played,
                )
        except RollyardError:
            if folder.names() == [PLAYED_FOLDER]:
                folder.delete(PLAYED_FOLDER)
            raise
        leftovers = set(filter(_ROLLOUT_FILE.fullmatch, folder.names())) - {*stored.manifest.files}
        for name in [*leftovers, PLAYED_FOLDER]:
            folder.delete(name)
        return stored

    def _rollout_folder(
        self, request: str, out: str | None, parent: Store | None
    ) -> tuple[Store, CommandEpisodes]:
        """The folder of the same command's unfinished rollout, or else an empty one."""

        def is_unfinished(folder: Store) -> bool:
            is_begun = folder.read(f"{PLAYED_FOLDER}/{_REQUEST}") == request.encode()
            return is_begun and not folder.read(Rollout.filename)

        def played_in(folder: Store) -> CommandEpisodes:
            weights = self.snapshot.arrays(WEIGHTS)
            return CommandEpisodes(self.context, weights, folder / PLAYED_FOLDER / "rollout")

        if out:
            folder = open_store(out)
            if folder.names() and not is_unfinished(folder):
                raise InputError(f"--out: {folder.uri} is not empty. Name a new folder.")
        else:
            parent, manifest = parent or open_store("rollouts"), self.snapshot.manifest
            prefix = f"{Path(manifest.run).name}-{manifest.step}-"
            own = [parent / name for name in reversed(parent.names()) if name.startswith(prefix)]
            if (last := next(filter(is_unfinished, own), None)) and (
                played := played_in(last)
            ).episodes:
                return last, played
            folder = parent / f"{prefix}{datetime.now():%Y%m%d-%H%M%S-%f}"
        folder.probe()
        played = played_in(folder)
        folder.write(f"{PLAYED_FOLDER}/{_REQUEST}", request.encode())
        return folder, played

    def _request(self, *limits: int | None) -> str:
        """A checksum of all in the command that decides its episodes."""
        config = self.context.config
        env = config.env.learning_keys() | config.env.model_dump(include={"metrics", "restore"})
        env |= {"pinned": pinned} if (pinned := pinned_snapshots(config.env)) else {}
        rules = config.evaluate.model_dump(include={"deterministic", "max_frames", "adaptation"})
        policy = self.snapshot.sha256, self.snapshot.manifest.files[WEIGHTS].sha256
        choice = config.rollout.task, config.rollout.subpolicy
        return digest([policy, env, rules, choice, self.seed, limits])[:16]


@dataclass(frozen=True)
class Playable:
    """A snapshot, with a config that plays it here, in the environment where it was evaluated."""

    snapshot: Stored[Snapshot]
    config: RunConfig
    spaces: Spaces

    @property
    def name(self) -> str:
        manifest = self.snapshot.manifest
        return f"{manifest.run}@{manifest.step}" if manifest.step else manifest.run


def playable(snapshot: Stored[Snapshot], overrides: Sequence[Source] = ()) -> Playable:
    config = _overridden(validate(snapshot.manifest.config), overrides)
    if isinstance(snapshot, RLlibCheckpoint):
        config = config.model_copy(update={"agent": snapshot.agent})
        # It was trained elsewhere, with all of its wrappers, which version 1 keeps.
        return Playable(snapshot, config, fitting_spaces(config, version=1))
    return Playable(snapshot, config, Spaces.from_description(snapshot.manifest.spaces))


def external_playable(player: ExternalPlayer, sources: Sequence[Source], store: Store) -> Playable:
    """Plays it as a run of these sources would be evaluated."""
    changeable = (*_CHANGEABLE, "seed", "rollout.episodes", "rollout.videos")
    # Overrides also replace what the config sets in `evaluate.env`. So do mappings of such keys
    # that follow the whole config, which has named the environment.
    parts, overrides = (
        [one for one in sources if not is_override(one)],
        [*filter(is_override, sources)],
    )
    while parts and not _refused_key(parts[-1], changeable) and "env" in combine(parts[:-1]):
        overrides.insert(0, parts.pop())
    whole = player.config(sources)
    refuse_passwords(whole.plain())
    config = _overridden(whole, overrides, changeable)
    agent = PlayerAgent(player=player, action_repeat=config.env.action_repeat)
    config = config.model_copy(update={"agent": agent, "env": with_pins(config.env, store)})
    return Playable(PlayerSnapshot.of(player), config, fitting_spaces(config))


def find_playable(
    ref: str, store: Store, overrides: Sequence[Source], trust: bool, imports: Sequence[str] = ()
) -> Playable:
    is_external = names_an_external_player(ref)
    from_rllib = None if is_external else open_checkpoint(ref, imports, trust)
    if imports and not from_rllib:
        raise InputError(f"--import is for a checkpoint that RLlib wrote, which {ref} is not.")
    if is_external:
        return external_playable(ExternalPlayer.find(ref, store), overrides, store)
    found = playable(from_rllib or find_snapshot(ref, store), overrides)
    if not trust and store.key_of(uri := found.snapshot.folder.uri) is None:
        raise InputError(
            f"{uri} is outside the store {store.uri}, and playing it imports and runs the code "
            f"that it names ({found.config.env.id}). If you trust its author, add --trust."
        )
    env = with_pins(found.config.env, store)
    return replace(found, config=found.config.model_copy(update={"env": env}))


@contextlib.contextmanager
def open_evaluator(
    ref: str,
    store: Store,
    overrides: Sequence[Source],
    seed: int | None,
    trust: bool,
    imports: Sequence[str] = (),
) -> Iterator[StandaloneEvaluator]:
    found = find_playable(ref, store, overrides, trust, imports)
    snapshot, config, spaces = found.snapshot, found.config, found.spaces
    if config.evaluator:
        config.agent.check(spaces, config.env.count)
    spaces.require_task(config.rollout.task, "rollout.task")
    changes = Changes({"this snapshot was made": snapshot}, config.env)
    with Watchdog(config.stall_seconds, "Playing") as watchdog, contextlib.ExitStack() as resources:
        context = StepContext(config, spaces, watchdog, resources)
        if known := snapshot.manifest.dependencies:
            context.input_files = known.files.keys
        changes.before_playing(context.warm(warm_evaluation_envs))
        yield StandaloneEvaluator(snapshot, context, config.seed if seed is None else seed, store)
        changes.after_playing(context.warm(warm_evaluation_envs))


def _refused_key(source: Source, changeable: Sequence[str]) -> str | None:
    """A file's name, or else the first key that the source may not set."""
    if isinstance(source, Mapping):
        keys = [key for key, _ in leaves(source)]
    else:
        keys = [os.fspath(source).partition("=")[0].strip()]
        if not is_override(source):
            return keys[0]
    prefixes = tuple(f"{own}." for own in changeable)
    return next((key for key in keys if not f"{key}.".startswith(prefixes)), None)


def _overridden(
    config: RunConfig, overrides: Sequence[Source], changeable: Sequence[str] = _CHANGEABLE
) -> RunConfig:
    for override in overrides:
        if (key := _refused_key(override, changeable)) is not None:
            raise InputError(
                f"{key} cannot be set for a policy that is only played. Give key=value for a key "
                f"of env, or for {', '.join(changeable[1:])}."
            )
    refuse_passwords(changes := combine(overrides))
    as_evaluated: dict[str, Any] = config.plain()
    as_evaluated["env"] = without_pins_for(config.evaluation_env, changes.get("env"))
    if isinstance(config.agent, PlayerAgent):
        as_evaluated["agent"] = config.agent
    if config.evaluator:
        as_evaluated["env"]["count"] = config.env.count  # which sizes a master's group
    for step in STEPS:
        as_evaluated[step] |= {"pool": None, "resources": {}}
    as_evaluated["evaluate"] |= {"env": {}, "metric": "return"}
    as_evaluated["rollout"] |= {"task": None, "subpolicy": None}
    return validate(merged(as_evaluated, changes))
