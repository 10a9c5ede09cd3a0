"""Trying a config's environments, before any work is paid for."""

import logging
from dataclasses import dataclass

from rollyard.agents.sampling import RandomPolicy
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.envs.factory import Factory
from rollyard.envs.fingerprint import named_files
from rollyard.envs.lanes import open_lanes
from rollyard.envs.player import Player
from rollyard.envs.requests import ask
from rollyard.envs.spaces import Spaces
from rollyard.tasks.config.model import RunConfig
from rollyard.tasks.records import trees
from rollyard.tasks.watchdog import Watchdog

logger = logging.getLogger(__name__)
_FRAMES = 4


@dataclass(frozen=True)
class Trial:
    spaces: Spaces
    repeatable: bool
    inputs: dict[str, str]
    """Checksums of the files that the arguments name, less those that the environment writes."""


def fitting_spaces(config: RunConfig) -> Spaces:
    """The environment's spaces, if the agent and the evaluation environment agree with them."""
    with Watchdog(config.stall_seconds, "Building the environment"):
        with open_lanes(Factory.of(config.env), 1) as [lane]:
            spaces: Spaces = ask(lane, "spaces")
        if config.evaluate.env:
            with open_lanes(Factory.of(config.evaluation_env), 1) as [lane]:
                spaces.require_same(ask(lane, "spaces"), "evaluate.env")
    config.agent.check(spaces, config.env.count)
    return spaces


def try_out(config: RunConfig) -> Trial:
    """Play the same few steps in two new environments, and compare them."""
    before = named_files(config.env)
    spaces = fitting_spaces(config)
    plays = []
    with Watchdog(config.stall_seconds, "Trying the environment") as watchdog:
        player = Player(RandomPolicy(spaces), spaces, False, _FRAMES, True, watchdog.beat)
        for _ in range(2):
            with open_lanes(Factory.of(config.env), 1) as lanes:
                [episode] = player.play(lanes, [episode_seed(config.seed, Purpose.TRAIN, "trial")])
                plays.append(trees.pack(episode["steps"]))
                trees.pack(ask(lanes[0], "save"))  # refuses a state that no checkpoint could hold
    _warn_if_too_short(config)
    inputs = dict(sorted(before.items() & named_files(config.env).items()))
    return Trial(spaces, repeatable=plays[0] == plays[1], inputs=inputs)


def _warn_if_too_short(config: RunConfig) -> None:
    per_update = config.agent.steps_per_update() * config.env.count * config.env.action_repeat
    if config.steps < config.prefill.steps + per_update:
        logger.warning(
            "The first update is at step %s, so steps=%s will learn nothing.",
            f"{config.prefill.steps + per_update:,}",
            f"{config.steps:,}",
        )
