"""Scoring a policy's weights."""

from typing import NamedTuple

from rollyard.core.protocols import Arrays, Episode
from rollyard.core.seeds import Purpose
from rollyard.tasks.evaluation import adaptation
from rollyard.tasks.evaluation.environments import warm_evaluation_envs
from rollyard.tasks.evaluation.episodes import Players, episode_specs, trained
from rollyard.tasks.jobs.context import StepContext
from rollyard.tasks.jobs.progress import report
from rollyard.tasks.records.heartbeats import Progress
from rollyard.tasks.records.scores import Score


class Scored(NamedTuple):
    score: Score
    masters: Arrays
    """Of a meta-learner: the weights that add the best fresh master for each task."""
    first: Episode | None = None
    """With its steps, if they were asked for."""


def score_weights(
    context: StepContext,
    weights: Arrays,
    seed: int,
    purpose: Purpose,
    count: int,
    record: bool = False,
) -> Scored:
    eval_envs = context.warm(warm_evaluation_envs)
    if context.config.agent.subpolicies():
        played, tasks, masters = adaptation.score_adapted(context, weights, seed, purpose, count)
        return Scored(eval_envs.scored(played).but(tasks=tasks), masters)
    episodes: list[Episode] = []
    planned = list(episode_specs(seed, purpose, count))
    planned[0] = planned[0]._replace(record=record)
    for episode in Players(context, trained, weights, False).play(planned):
        episodes.append(episode)
        report(Progress("evaluate", len(episodes), count))
    return Scored(eval_envs.scored(episodes), {}, episodes[0] if record else None)
