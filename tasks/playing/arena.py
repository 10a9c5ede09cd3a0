"""The environments in which frozen policies are judged."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rollyard.core.protocols import Episode, Policy
from rollyard.envs.factory import Factory
from rollyard.envs.lanes import Lane, open_lanes
from rollyard.envs.player import Player
from rollyard.envs.portable.normalizers import OBSERVATION
from rollyard.envs.requests import ask
from rollyard.envs.spaces import Spaces
from rollyard.tasks.config.model import RunConfig
from rollyard.tasks.jobs.seat import Seat
from rollyard.tasks.records.scores import Score
from rollyard.tasks.runs.scaling import warn_of_a_kept_normalizer

logger = logging.getLogger(__name__)
_CAP_WITHOUT_A_TIME_LIMIT = 10_000


@dataclass(frozen=True)
class Arena:
    factory: Factory
    lanes: list[Lane]
    spaces: Spaces
    deterministic: bool
    max_frames: int
    tick: Callable[[], None]

    def player(self, policy: Policy, record: bool = False) -> Player:
        return Player(policy, self.spaces, self.deterministic, self.max_frames, record, self.tick)

    def scored(self, episodes: list[Episode]) -> Score:
        score = Score.of(episodes, self.factory.config.metrics)
        if score.capped:
            logger.warning(
                "%d of %d episodes had not ended after %s frames, and were capped there "
                "(evaluate.max_frames).",
                *(score.capped, len(episodes), f"{self.max_frames:,}"),
            )
        for name in self.factory.config.metrics:
            if episodes and not score.reported[name]:
                logger.warning("env.metrics names %s, but no episode's info held it.", name)
        return score


@contextlib.contextmanager
def open_arena(config: RunConfig, spaces: Spaces, tick: Callable[[], None]) -> Iterator[Arena]:
    env, rules = config.evaluation_env, config.evaluate
    factory = Factory.of(env, spaces.version)
    with open_lanes(factory, 1 if env.parallel == "none" else env.count, tick) as lanes:
        found: Spaces = ask(lanes[0], "spaces")
        found.require_same(spaces, "the policy")
        if OBSERVATION in found.kept_normalizers:
            warn_of_a_kept_normalizer()
        if config.agent.subpolicies():
            found.require_task((spaces.tasks or 1) - 1, "evaluate.env")
        cap = rules.max_frames or ask(lanes[0], "time_limit") or _CAP_WITHOUT_A_TIME_LIMIT
        yield Arena(factory, lanes, spaces, rules.deterministic, cap, tick)


def seat_arena(seat: Seat) -> Arena:
    return seat.resources.enter_context(open_arena(seat.config, seat.spaces, seat.tick))
