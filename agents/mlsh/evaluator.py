"""Scores MLSH's sub-policies by how well fresh masters do with them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, TypedDict

from rollyard.agents.evaluator import AdaptationConfig, Evaluated, EvaluationContext, TaskScore
from rollyard.agents.mlsh.config import MLSHConfig
from rollyard.core.protocols import Arrays, Episode
from rollyard.core.seeds import Purpose, derive
from rollyard.envs.player import EpisodeSpec, episode_specs


class FreshMaster(NamedTuple):
    """A master to train on a task, and the episodes that it is then scored on."""

    task: int
    seed: int
    specs: list[EpisodeSpec]


class AdaptedMaster(TypedDict):
    weights: Arrays
    curve: dict[int, tuple[int, float]]
    """By iteration: the frames before it, and the mean return of the episodes that ended in it."""
    frames: int
    episodes: list[Episode]


@dataclass(frozen=True)
class MLSHEvaluator:
    config: MLSHConfig
    budget: AdaptationConfig

    def evaluate(
        self, context: EvaluationContext, weights: Arrays, seed: int, purpose: Purpose, count: int
    ) -> Evaluated:
        """The episodes are shared evenly among all fresh masters. Each task's best one is kept."""
        tasks = range(min(context.spaces.tasks or 0, self.budget.tasks))
        count = max(count, len(tasks))  # so that every task counts
        specs = list(episode_specs(seed, purpose, count, tasks))
        size = self.budget.masters * len(tasks)
        fresh = [
            FreshMaster(task, derive(seed, "master", purpose.name, task, number), specs[i::size])
            for i, (number, task) in enumerate(itertools.product(range(self.budget.masters), tasks))
        ]
        adapted = list(context.map(self.train_master, weights, fresh))

        per_task = list(episode_specs(seed, purpose, -(-count // len(tasks))))
        forced = [
            self._forced(context, weights, subpolicy, tasks, per_task)
            for subpolicy in range(self.config.num_subs)
        ]
        scores = []
        best: Arrays = {}
        for task in tasks:
            masters = adapted[task :: len(tasks)]
            scores.append(_task_score(task, masters, [returns[task] for returns in forced]))
            scored = [one for one in masters if one["episodes"]]  # the first always has some
            best |= max(scored, key=lambda master: _mean_return(master["episodes"]))["weights"]
        episodes = [adapted[i % size]["episodes"][i // size] for i in range(count)]
        return Evaluated(episodes, scores, best)

    def adapt(self, context: EvaluationContext, weights: Arrays, task: int, seed: int) -> Arrays:
        fresh = FreshMaster(task, derive(seed, "rollout's master", task), [])
        return self.train_master(context, weights, fresh)["weights"]

    def train_master(
        self, context: EvaluationContext, weights: Arrays, fresh: FreshMaster
    ) -> AdaptedMaster:
        """Trains one master in as many environments as a group has in training, and scores it."""
        group_size = context.env_count // self.config.groups(context.env_count)
        collector = context.collector(group_size, fresh.seed)
        policy = self.config.policy(context.spaces, weights)
        iterations = policy.adapt(collector, fresh.task, fresh.seed, context.never_pause)
        curve = {}
        for iteration in range(self.budget.iterations):
            before, master = collector.step, next(iterations)
            if outcomes := collector.take_outcomes():
                curve[iteration] = (before, fmean(outcome["reward"] for outcome in outcomes))
        episodes = context.play(self.config, weights | master, fresh.specs)
        return AdaptedMaster(weights=master, curve=curve, frames=collector.step, episodes=episodes)

    def _forced(
        self,
        context: EvaluationContext,
        weights: Arrays,
        subpolicy: int,
        tasks: range,
        specs: list[EpisodeSpec],
    ) -> list[float]:
        """The mean return on each task of a sub-policy that acts alone."""
        on_tasks = [spec._replace(task=task) for spec in specs for task in tasks]
        episodes = context.play(self.config.forcing(subpolicy), weights, on_tasks)
        return [_mean_return(episodes[task :: len(tasks)]) for task in tasks]


def _task_score(task: int, masters: Sequence[AdaptedMaster], forced: list[float]) -> TaskScore:
    curve = []
    for iteration in sorted({iteration for master in masters for iteration in master["curve"]}):
        points = [master["curve"][iteration] for master in masters if iteration in master["curve"]]
        frames, returns = zip(*points, strict=True)
        curve.append((round(fmean(frames)), fmean(returns)))
    return TaskScore(
        task=task,
        frames=round(fmean(master["frames"] for master in masters)),
        mean_return=_mean_return([episode for master in masters for episode in master["episodes"]]),
        curve=curve,
        subpolicies=forced,
    )


def _mean_return(episodes: Sequence[Episode]) -> float:
    return fmean(episode["outcome"]["reward"] for episode in episodes)
