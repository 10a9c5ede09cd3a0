"""Scoring a policy's weights."""

from typing import NamedTuple

from rollyard.core.protocols import Arrays, Episode
from rollyard.core.seeds import Purpose
from rollyard.tasks.evaluation import adaptation
from rollyard.tasks.evaluation.environments import seat_arena
from rollyard.tasks.evaluation.episodes import Players, games, trained
from rollyard.tasks.jobs.context import Seat
from rollyard.tasks.jobs.progress import report
from rollyard.tasks.records.heartbeats import Progress
from rollyard.tasks.records.scores import Score


class Verdict(NamedTuple):
    score: Score
    masters: Arrays
    """Of a meta-learner: the weights that add the best fresh master for each task."""
    first: Episode | None = None
    """With its steps, if they were asked for."""


def judge(
    seat: Seat, weights: Arrays, seed: int, purpose: Purpose, count: int, record: bool = False
) -> Verdict:
    arena = seat.warm(seat_arena)
    if seat.config.agent.subpolicies():
        played, tasks, masters = adaptation.judge(seat, weights, seed, purpose, count)
        return Verdict(arena.scored(played).but(tasks=tasks), masters)
    episodes: list[Episode] = []
    planned = list(games(seed, purpose, count))
    planned[0] = planned[0]._replace(record=record)
    for episode in Players(seat, trained, weights, False).play(planned):
        episodes.append(episode)
        report(Progress("evaluate", len(episodes), count))
    return Verdict(arena.scored(episodes), {}, episodes[0] if record else None)
