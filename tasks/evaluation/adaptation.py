"""Judging a meta-learner by what it is for: how well fresh masters do with its sub-policies."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from rollyard.core.protocols import Arrays, Episode, MetaPolicy
from rollyard.core.seeds import Purpose, derive
from rollyard.envs.collector import Collector
from rollyard.envs.player import EpisodeSpec
from rollyard.envs.requests import ask_each
from rollyard.envs.vec_env import Lane, open_lanes
from rollyard.tasks.distributed.ray.pool import RayReplicated
from rollyard.tasks.evaluation.environments import warm_evaluation_envs
from rollyard.tasks.evaluation.episodes import Players, episode_specs, trained
from rollyard.tasks.evaluation.policies import policy_from
from rollyard.tasks.jobs.context import StepContext
from rollyard.tasks.jobs.progress import report
from rollyard.tasks.records.heartbeats import Progress
from rollyard.tasks.records.scores import TaskResult


class AdaptationTrial(NamedTuple):
    """One fresh master, and the games that it is to be scored on."""

    task: int
    seed: int
    games: list[EpisodeSpec]


class Adapted(NamedTuple):
    master: Arrays
    curve: dict[int, tuple[int, float]]
    """By iteration: the frames before it, and the mean return of the episodes that ended in it."""
    frames: int
    episodes: list[Episode]


class MasterAdapter:
    """A trial's result depends on the trial alone, whichever rank or node takes it."""

    def __init__(self, context: StepContext, weights: Arrays) -> None:
        self._context, self._weights = context, weights
        policy = policy_from(context.config, context.spaces, weights)
        assert isinstance(policy, MetaPolicy)
        self._policy = policy
        self._lanes = context.warm(_Lanes(policy.environments(context.config.env.count)))

    def adapt(self, trial: AdaptationTrial) -> Adapted:
        context, config = self._context, self._context.config
        ask_each(self._lanes, "renew")
        collector = Collector(self._lanes, config.evaluation_env, context.spaces, trial.seed, 0)
        masters = self._policy.adapt(collector, trial.task, trial.seed, self._never_pause)
        curve = {}
        for iteration in range(config.evaluate.adaptation.iterations):
            before, master = collector.step, next(masters)
            if outcomes := collector.take_outcomes():
                curve[iteration] = (before, fmean(outcome["reward"] for outcome in outcomes))
        episodes = trained(context, self._weights | master, record=False).play(trial.games)
        return Adapted(master, curve, collector.step, episodes)

    def _never_pause(self) -> bool:
        self._context.tick()
        return False


@dataclass(frozen=True)
class _Lanes:
    count: int

    def __call__(self, context: StepContext) -> list[Lane]:
        factory = context.warm(warm_evaluation_envs).factory.for_learning()
        return context.resources.enter_context(open_lanes(factory, self.count, context.tick))


def adapted_to(context: StepContext, weights: Arrays, task: int, seed: int) -> Arrays:
    """The weights, with a fresh master for the task."""
    trial = AdaptationTrial(task, derive(seed, "rollout's master", task), [])
    return weights | MasterAdapter(context, weights).adapt(trial).master


def score_adapted(
    context: StepContext, weights: Arrays, seed: int, purpose: Purpose, count: int
) -> tuple[list[Episode], list[TaskResult], Arrays]:
    """`count` episodes, shared evenly among all fresh masters; and each task's best master."""
    rules = context.config.evaluate.adaptation
    tasks = range(min(context.spaces.tasks or 0, rules.tasks))
    count = max(count, len(tasks))  # so that every task counts
    planned, size = list(episode_specs(seed, purpose, count, tasks)), rules.masters * len(tasks)
    trials = [
        AdaptationTrial(
            task, derive(seed, "master", purpose.name, task, number), planned[index::size]
        )
        for index, (number, task) in enumerate(itertools.product(range(rules.masters), tasks))
    ]
    done: list[Adapted] = []
    for adapted in RayReplicated(context, MasterAdapter, weights).spread(
        MasterAdapter.adapt, trials
    ):
        done.append(adapted)
        report(Progress("adapt", len(done), size))

    each = -(-count // len(tasks))
    table = [
        _forced_returns(
            context, weights, subpolicy, list(episode_specs(seed, purpose, each)), tasks
        )
        for subpolicy in range(context.config.agent.subpolicies())
    ]
    results = []
    masters: Arrays = {}
    for task in tasks:
        own = done[task :: len(tasks)]
        results.append(_result(task, own, [row[task] for row in table]))
        scored = [adapted for adapted in own if adapted.episodes] or own[:1]
        masters |= max(scored, key=lambda adapted: _mean(adapted.episodes) or 0).master
    return [done[i % size].episodes[i // size] for i in range(count)], results, masters


def _forced_returns(
    context: StepContext, weights: Arrays, subpolicy: int, planned: list[EpisodeSpec], tasks: range
) -> list[float]:
    players = Players(context, trained, weights, False, subpolicy)
    played = (players.play(game._replace(task=task) for game in planned) for task in tasks)
    return [fmean(episode["outcome"]["reward"] for episode in episodes) for episodes in played]


def _result(task: int, masters: Sequence[Adapted], subpolicies: list[float]) -> TaskResult:
    curve = []
    for iteration in sorted({iteration for adapted in masters for iteration in adapted.curve}):
        points = [adapted.curve[iteration] for adapted in masters if iteration in adapted.curve]
        frames, returns = zip(*points, strict=True)
        curve.append((round(fmean(frames)), fmean(returns)))
    return TaskResult(
        task=task,
        frames=round(fmean(adapted.frames for adapted in masters)),
        mean_return=_mean([episode for adapted in masters for episode in adapted.episodes]),
        curve=curve,
        subpolicies=subpolicies,
    )


def _mean(episodes: Sequence[Episode]) -> float | None:
    return fmean(episode["outcome"]["reward"] for episode in episodes) if episodes else None
