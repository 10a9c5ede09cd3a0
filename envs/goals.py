"""Goal-conditioned environments: their spaces, and checking and calling their `compute_reward`."""

import contextlib

import numpy as np

from rollyard.core.errors import InputError
from rollyard.core.protocols import Array, Arrays, GoalOutcomes
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import CrashError, VecEnv

ACHIEVED, DESIRED = "observation.achieved_goal", "observation.desired_goal"


def require_goals(spaces: Spaces) -> None:
    shapes = {leaf.name: leaf.shape for leaf in spaces.observed}
    if ACHIEVED not in shapes or shapes[ACHIEVED] != shapes.get(DESIRED):
        raise InputError(
            "agent.her: the observation must be a Dict whose achieved_goal and desired_goal are "
            f"arrays of one shape, and it is {spaces.observation}."
        )


def require_goal_rewards(envs: VecEnv, steps: Arrays) -> None:
    """Raises InputError unless `compute_reward` gives the rewards of a played episode."""
    computed = envs.goal_outcomes(steps[ACHIEVED][1:], steps[DESIRED][:-1]).reward
    # A goal at the very edge of success may be rounded to the other side in the observation.
    differing = np.flatnonzero(~np.isclose(computed, steps["reward"], 1e-3, 1e-4))
    if len(differing) > len(computed) // 50:
        raise InputError(
            f"agent.her: a step paid {steps['reward'][differing[0]]:.6g}, but compute_reward gives "
            f"{computed[differing[0]]:.6g} for its goals and an empty info. The two have to "
            "agree: give any wrapper that changes rewards or goals a compute_reward of its own."
        )


def ask_for_outcomes(envs: VecEnv, achieved: Array, desired: Array) -> GoalOutcomes:
    """Calls `envs.goal_outcomes`, and again if its subprocess has crashed."""
    while True:  # until `env.max_restarts` ends it
        with contextlib.suppress(CrashError):
            return envs.goal_outcomes(achieved, desired)
