"""An agent and its environments alone: no Prefect, no store, and either back end."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollyard.agents.sampling import RandomPolicy
from rollyard.core.protocols import Policy
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.envs.collector import Collector
from rollyard.envs.factory import Factory
from rollyard.envs.lanes import open_lanes
from rollyard.envs.player import Player
from rollyard.envs.requests import ask
from rollyard.tasks.arena import Arena, open_arena
from rollyard.tasks.config.model import RunConfig
from rollyard.tasks.config.sources import Source, combine, validate


@dataclass
class Bare:
    config: RunConfig
    trainer: Any
    collector: Collector
    arena: Arena
    seconds: float = 0

    def train_to(self, step: int) -> dict[str, float]:
        """Returns the last update's metrics."""
        start, metrics = time.perf_counter(), {}
        while self.collector.step < step:
            metrics = self.trainer.advance(lambda: self.collector.step >= step) or metrics
        self.seconds += time.perf_counter() - start
        return metrics

    def score(self, episodes: int, purpose: Purpose, policy: Policy | None = None) -> float:
        policy = policy or self.trainer.policy()
        return self.arena.score(policy, self.config.seed, purpose, episodes).means()["return"]

    def milliseconds_per_update(self, seconds: float) -> tuple[float, float]:
        """Of a world model, with sampling; and the seconds of the first, which compiles."""
        stamps: list[float] = []

        def enough() -> bool:
            stamps.append(time.perf_counter())
            return len(stamps) > 8 and stamps[-1] - stamps[4] > seconds

        assert self.trainer.advance(enough) is None, "Raise agent.pretrain."
        return 1000 * (time.perf_counter() - stamps[4]) / (len(stamps) - 5), stamps[1] - stamps[0]


@contextlib.contextmanager
def bare(*sources: Source) -> Iterator[Bare]:
    """Prefilled as a run would be."""
    config = validate(combine(sources))
    with open_lanes(Factory.of(config.env), config.env.count) as lanes:
        spaces, frames = ask(lanes[0], "spaces"), config.prefill.steps
        seeds = (episode_seed(config.seed, Purpose.TRAIN, "prefill", i) for i in itertools.count())
        player = Player(RandomPolicy(spaces), spaces, False, frames, record=True)
        episodes = list(player.play_for(lanes[0], seeds, frames))
        played = sum(episode["outcome"]["frames"] for episode in episodes)
        collector = Collector(lanes, config.env, spaces, config.seed, played)
        trainer = config.agent.trainer(spaces, collector, config.seed, config.steps)
        while episodes:
            trainer.prefill(episodes.pop(0)["steps"])
        with open_arena(config, spaces, lambda: None) as arena:
            yield Bare(config, trainer, collector, arena)
