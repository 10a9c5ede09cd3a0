"""An agent and its environments alone: no Prefect, no store, and either back end."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollyard.core.protocols import Arrays
from rollyard.core.seeds import Purpose
from rollyard.envs.batch_collector import BatchCollector
from rollyard.envs.collector import Collector
from rollyard.envs.factory import Factory
from rollyard.envs.vec_env import BatchedVecEnv, open_training_envs
from rollyard.tasks.config.loading import Source, combine, validate
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.evaluation.players import Players, prefill_episode_specs, prefill_player
from rollyard.tasks.evaluation.scoring import score_weights
from rollyard.tasks.jobs.context import StepContext
from rollyard.tasks.jobs.watchdog import Watchdog


@dataclass
class Bare:
    config: RunConfig
    trainer: Any
    collector: Collector | BatchCollector
    context: StepContext
    seconds: float = 0

    def train_to(self, step: int) -> dict[str, float]:
        """Returns the last update's metrics."""
        start, metrics = time.perf_counter(), {}
        while self.collector.step < step:
            metrics = self.trainer.advance(lambda: self.collector.step >= step) or metrics
        self.seconds += time.perf_counter() - start
        return metrics

    def score(self, episodes: int, purpose: Purpose, weights: Arrays | None = None) -> float:
        weights = weights or self.trainer.weights()
        verdict = score_weights(self.context, weights, self.config.seed, purpose, episodes)
        return verdict.score.means()["return"]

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
    with contextlib.ExitStack() as resources:
        envs = resources.enter_context(open_training_envs(Factory.of(config.env), config.env.count))
        spaces = envs.spaces
        context = StepContext(config, spaces, Watchdog(config.stall_seconds, "It"), resources)
        with contextlib.closing(Players(context, prefill_player)) as players:
            episodes = list(
                players.play_for(prefill_episode_specs(config.seed), config.prefill.steps)
            )
        played = sum(episode["outcome"]["frames"] for episode in episodes)
        collector = (
            BatchCollector(envs, config.seed, played)
            if isinstance(envs, BatchedVecEnv)
            else Collector(envs, config.seed, played)
        )
        trainer = config.agent.trainer(spaces, collector, config.seed, config.steps)
        while episodes:
            trainer.prefill(episodes.pop(0)["steps"])
        yield Bare(config, trainer, collector, context)
