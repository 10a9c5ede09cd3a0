"""Hindsight experience replay (Andrychowicz et al., 2017), with goals from an episode's future."""

import numpy as np

from rollyard.agents.replay.buffer import Replay
from rollyard.agents.replay.transitions import Transitions, draw_paths, transitions_along
from rollyard.core.protocols import Array, Arrays, ComputeOutcomes
from rollyard.envs.goals import ACHIEVED, DESIRED

_RELABELLED = 0.8
_HORIZON = 1000  # steps; it bounds the cost where episodes never end


def sample_hindsight(
    replay: Replay,
    rng: np.random.Generator,
    count: int,
    n_steps: int,
    gamma: float,
    compute: ComputeOutcomes,
) -> Transitions:
    """Like `sample_transitions`, but most rows desire a goal that their episode went on to achieve.

    All n rewards of such a row are computed anew. So are its terminations, if the environment can
    tell them, except those that the episode's own goal does not explain, such as a fall.
    """
    paths = draw_paths(replay, rng, count, n_steps)
    reward, terminated = (replay.take(name, paths[1:]) for name in ("reward", "terminated"))
    chosen = np.flatnonzero(rng.random(count) < _RELABELLED)
    goals = replay.take(ACHIEVED, _future_rows(replay, rng, paths[1, chosen]))
    if len(chosen):
        steps, ended = paths[1:, chosen], terminated[:, chosen]
        achieved = replay.take(ACHIEVED, steps.ravel())
        outcomes = compute(achieved, np.concatenate([goals] * n_steps))
        reward[:, chosen] = outcomes.reward.reshape(steps.shape)
        if outcomes.terminated is not None:
            if ended.any():
                own = replay.take(DESIRED, paths[:-1, chosen][ended])
                ended[ended] = ~np.asarray(compute(achieved[ended.ravel()], own).terminated)
            terminated[:, chosen] = ended | outcomes.terminated.reshape(steps.shape)
    transitions = transitions_along(replay, paths, reward, terminated, gamma)
    for observation in (transitions.observation, transitions.next_observation):
        observation[DESIRED][chosen] = goals
    return transitions


def with_both_goals(observation: Arrays) -> Arrays:
    """Return the rows twice, the second time with the achieved goal as the desired one.

    Statistics of the desired goals alone would not fit relabelled ones, least of all for one goal.
    """
    relabelled = observation | {DESIRED: observation[ACHIEVED].astype(observation[DESIRED].dtype)}
    return {name: np.concatenate([rows, relabelled[name]]) for name, rows in observation.items()}


def _future_rows(replay: Replay, rng: np.random.Generator, rows: Array) -> Array:
    """Draw, for each row, that row or any later one of its episode so far."""
    later, live, ends = np.zeros(len(rows), np.int64), np.arange(len(rows)), rows
    for _ in range(_HORIZON - 1):
        following = replay.following(ends)
        goes_on = following > ends
        live, ends = live[goes_on], following[goes_on]
        if not len(live):
            break
        later[live] += 1
    # In order of the steps to go, the rows that still have to move are always the last ones.
    steps = rng.integers(later + 1)
    order = steps.argsort(kind="stable")
    drawn = rows[order]
    for first in steps[order].searchsorted(np.arange(steps.max(initial=0)), "right"):
        drawn[first:] = replay.following(drawn[first:])
    drawn[order] = drawn.copy()
    return drawn
