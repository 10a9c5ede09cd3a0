"""Scores a policy's weights: by playing episodes, or with the agent's own `Evaluator`."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollyard.agents.config import AgentConfig
from rollyard.agents.evaluator import EvaluationContext, Item, Result
from rollyard.core.errors import InputError
from rollyard.core.protocols import Arrays, Episode
from rollyard.core.seeds import Purpose
from rollyard.envs.collector import Collector
from rollyard.envs.player import EpisodeSpec, episode_specs
from rollyard.envs.vec_env import VecEnv, open_vec_env
from rollyard.tasks.distributed.ray.replicated import RayReplicated
from rollyard.tasks.evaluation.environments import warm_evaluation_envs
from rollyard.tasks.evaluation.played_episodes import PlayedEpisodes
from rollyard.tasks.evaluation.players import Players, trained_player
from rollyard.tasks.jobs.context import StepContext
from rollyard.tasks.jobs.progress import report
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.heartbeats import Progress
from rollyard.tasks.records.scores import Score, TaskResult


class Scored(NamedTuple):
    score: Score
    adapted_weights: Arrays
    """The weights that the agent's evaluator has added, if it has one."""
    first: Episode | None = None
    """The first episode with its steps, if they were asked for."""


def score_weights(
    context: StepContext,
    weights: Arrays,
    seed: int,
    purpose: Purpose,
    count: int,
    record: bool = False,
    played: PlayedEpisodes | None = None,
) -> Scored:
    """`played` has the first episodes, if an earlier attempt has kept any, and gets the rest."""
    eval_envs = context.warm(warm_evaluation_envs)
    if evaluator := context.config.evaluator:
        here = StepEvaluationContext(context, played=played)
        found = evaluator.evaluate(here, weights, seed, purpose, count)
        tasks = [TaskResult(**task) for task in found.tasks]
        return Scored(eval_envs.scored(found.episodes).but(tasks=tasks), found.weights)
    played = played or PlayedEpisodes()
    specs = list(episode_specs(seed, purpose, count))
    specs[0] = specs[0]._replace(record=record)
    players = Players(context, trained_player, context.config.agent, weights, False, "mark")
    for episode in players.play(specs[len(played.episodes) :]):
        played.add(episode)
        report(Progress("evaluate", len(played.episodes), count))
    played.require_a_result()
    episodes = played.episodes[:count]
    first = episodes[0] if record and "crashed" not in episodes[0] else None
    return Scored(eval_envs.scored(episodes), {}, first)


class StepEvaluationContext:
    """Gives an agent's `Evaluator` the environments, and the ranks or Ray nodes, of a step."""

    def __init__(
        self, context: StepContext, is_leader: bool = True, played: PlayedEpisodes | None = None
    ) -> None:
        """Only the leader shares work among the other processes, and keeps results in `played`."""
        self._context, self._is_leader = context, is_leader
        self._played, self._calls = played, itertools.count()
        self.spaces, self.env_count = context.spaces, context.config.env.count

    def play(
        self, agent: AgentConfig, weights: Arrays, specs: Iterable[EpisodeSpec]
    ) -> list[Episode]:
        if self._is_leader:
            players = Players(self._context, trained_player, agent, weights)
            return list(self._results(next(self._calls), players.play, list(specs)))
        return trained_player(self._context, agent, weights).play(list(specs))

    def collector(self, count: int, seed: int) -> Collector:
        envs = self._context.warm(_AdaptationEnvs(count))
        envs.renew()
        return Collector(envs, seed, 0)

    def never_pause(self) -> bool:
        self._context.tick()
        return False

    def map(
        self,
        work: Callable[[EvaluationContext, Arrays, Item], Result],
        weights: Arrays,
        items: Sequence[Item],
    ) -> Iterator[Result]:
        workers = RayReplicated(self._context, _EvaluatorWorker, work, weights)
        spread = functools.partial(workers.spread, _EvaluatorWorker.run)
        for done, result in enumerate(self._results(next(self._calls), spread, items), 1):
            report(Progress("adapt", done, len(items)))
            yield result

    def _results(
        self, call: int, compute: Callable[[list[Item]], Iterator[Result]], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Each item's result, from an earlier attempt's same call or else from `compute`."""
        earlier = self._played.episodes if self._played else []
        kept = {one["item"]: one["result"] for one in earlier if one["call"] == call}
        new = compute([item for index, item in enumerate(items) if index not in kept])
        for index in range(len(items)):
            if index in kept:
                yield array_trees.unpack(kept[index])
                continue
            result = next(new)
            if self._played and (packed := _packed(result)):
                self._played.add({"call": call, "item": index, "result": packed})
            yield result


def _packed(result: object) -> bytes | None:
    """None for a result that holds more than arrays and plain values."""
    try:
        return array_trees.pack(result)
    except InputError:
        return None


class _EvaluatorWorker:
    """Runs the items of `StepEvaluationContext.map` that fall to one rank or node."""

    def __init__(self, context: StepContext, work: Callable[..., Any], weights: Arrays) -> None:
        self._context = StepEvaluationContext(context, is_leader=False)
        self._work, self._weights = work, weights

    def run(self, item: object) -> Any:
        return self._work(self._context, self._weights, item)


@dataclass(frozen=True)
class _AdaptationEnvs:
    """Opens the environments that an agent adapts in. Equal counts share them between rounds."""

    count: int

    def __call__(self, context: StepContext) -> VecEnv:
        factory = context.warm(warm_evaluation_envs).factory.for_learning()
        return context.resources.enter_context(open_vec_env(factory, self.count, context.tick))
