"""Playing two policies in one environment, on the same seeds."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from rollyard.core.errors import InputError, suggest
from rollyard.core.protocols import Episode, MetaPolicy, Policy
from rollyard.core.seeds import Purpose
from rollyard.envs.fingerprint import code_fingerprint
from rollyard.envs.metric_config import BUILT_IN_METRICS
from rollyard.envs.player import Game, Player
from rollyard.envs.spaces import Spaces
from rollyard.tasks.config.model import RunConfig
from rollyard.tasks.jobs.progress import Progress, report
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.models.config import GateConfig
from rollyard.tasks.models.controllers import Controller
from rollyard.tasks.models.decision import decide
from rollyard.tasks.models.records import Comparison, Side
from rollyard.tasks.models.registry import Model
from rollyard.tasks.playing.arena import Arena, open_arena
from rollyard.tasks.playing.playback import Playable, playable, warn_of_edits
from rollyard.tasks.playing.players import games
from rollyard.tasks.playing.policies import policy_from
from rollyard.tasks.records.manifests import WEIGHTS
from rollyard.tasks.runs.resumption import differing

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Contender:
    """A policy as it would serve: sampling or not as it was evaluated, with its own masters."""

    name: str
    policy: Policy
    deterministic: bool = True
    weights_sha256: str | None = None


@dataclass(frozen=True)
class Venue:
    """The environment in which a match is played."""

    owner: str
    config: RunConfig
    spaces: Spaces
    code: dict[str, str]

    @classmethod
    def of(cls, host: Playable, owner: str) -> "Venue":
        return cls(owner, host.config, host.spaces, host.snapshot.manifest.code)

    @classmethod
    def of_model(cls, model: Model) -> "Venue":
        """A model keeps the environment in which its first version was evaluated."""
        return cls.of(playable(model.snapshot(model.versions[0])), f"the model {model.name}")

    def require_same_manner(self, guest: RunConfig) -> None:
        """A version is served as its own config says, which has to be how it was judged."""
        ours, theirs = self.config.env, guest.evaluation_env
        for key in ("wrappers", "action_repeat"):
            if getattr(ours, key) != getattr(theirs, key):
                was, now = (json.dumps(env.model_dump(mode="json")[key]) for env in (ours, theirs))
                raise InputError(
                    f"env.{key} is {now}, but {self.owner} is served with {was}. Restore it (for "
                    f"judging alone, as evaluate.env.{key}), or start a new model."
                )

    def hosting(self, guest: RunConfig, spaces: Spaces) -> "Venue":
        """With the guest's further metrics, and its newer word on how to start the simulator."""
        spaces.require_same(self.spaces, self.owner)
        ours, theirs = self.config.env, guest.evaluation_env
        keys = differing(ours.learning_keys(), theirs.learning_keys())
        if others := [f"env.{key}" for key in keys if key != "count"]:
            logger.warning(
                "The candidate was made with another %s. It is judged in the environment of %s.",
                *(", ".join(others), self.owner),
            )
        starting = {"python": theirs.python, "parallel": theirs.parallel, "count": theirs.count}
        changes = {"metrics": theirs.metrics | ours.metrics} | ({} if "id" in keys else starting)
        config = self.config.model_copy(update={"env": ours.model_copy(update=changes)})
        return Venue(self.owner, config, self.spaces, self.code)

    def trained(self, name: str, source: Playable) -> Contender:
        snapshot, config = source.snapshot, source.config
        self.spaces.require_same(source.spaces, name)
        policy = policy_from(config, source.spaces, snapshot.arrays(WEIGHTS))
        checksum = snapshot.manifest.files[WEIGHTS].sha256
        return Contender(name, policy, config.evaluate.deterministic, checksum)

    def controller(self, name: str) -> Contender:
        return Contender(name, Controller(name, self.spaces))


def require_metrics(gate: GateConfig, config: RunConfig) -> None:
    known = [*BUILT_IN_METRICS, *config.evaluation_env.metrics]
    for name in gate.limits:
        if name not in known:
            raise InputError(f"gate.limits.{name}: is not in env.metrics. {suggest(name, known)}")


def play_match(
    venue: Venue, candidate: Contender, incumbent: Contender | None, gate: GateConfig, seed: int
) -> Comparison:
    """The seeds have a purpose of their own, so none has trained a policy or picked a snapshot."""
    config = venue.config
    require_metrics(gate, config)
    contenders = {"candidate": candidate} | ({"incumbent": incumbent} if incumbent else {})
    planned = list(games(seed, Purpose.GATE, gate.episodes, _tasks([*contenders.values()])))
    sides = {}
    with Watchdog(config.stall_seconds, "Playing") as watchdog:
        for role, contender in contenders.items():
            # New environments for each, as one may remember its earlier episodes.
            with open_arena(config, venue.spaces, watchdog.beat) as arena:
                sides[role] = _play(arena, role, contender, planned)
        code = code_fingerprint(arena.factory)
    warn_of_edits(venue.code, code, f"the environment of {venue.owner} was recorded")
    ours, theirs = sides["candidate"], sides.get("incumbent")
    return Comparison(
        decision=decide(ours.score, theirs.score if theirs else None, gate),
        candidate=ours,
        incumbent=theirs,
        gate=gate.model_dump(mode="json"),
        env=config.env.model_dump(mode="json"),
        max_frames=arena.max_frames,
        code=code,
    )


def _tasks(contenders: Sequence[Contender]) -> list[int]:
    """Those of the incumbent's masters, if it has any: a candidate cannot leave one out."""
    held = [c.policy.tasks for c in contenders if isinstance(c.policy, MetaPolicy)]
    return held[-1] if held else []


def _play(arena: Arena, role: str, contender: Contender, planned: list[Game]) -> Side:
    player = Player(
        contender.policy, arena.spaces, contender.deterministic, arena.max_frames, False, arena.tick
    )
    episodes: list[Episode] = []
    for episode in player.play(arena.lanes, planned):
        episodes.append(episode)
        report(Progress(role, len(episodes), len(planned)))
    score = arena.scored(episodes)
    return Side(name=contender.name, weights_sha256=contender.weights_sha256, score=score)
