"""Refuses the runs of several agents whose scores or self-play would mean nothing."""

import logging
import time

import numpy as np

from rollyard.agents.capabilities import plays_itself
from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.core.errors import InputError
from rollyard.core.protocols import Array
from rollyard.core.seeds import Purpose
from rollyard.envs.player import Player, episode_specs
from rollyard.envs.portable.joint_env import AGENT_RETURN
from rollyard.envs.spaces import Spaces
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies.env_dependencies import open_env

logger = logging.getLogger(__name__)
_EPISODES, _FRAMES, _SECONDS = 30, 2000, 5
_ENOUGH, _LEAST_CORRELATION = 10, 0.3
_REMEDY = (
    "Set agent.self_play=true, which is scored against a random player or evaluate.env.opponents. "
    "Or train against fixed players, with env.opponents or env.players."
)


def require_meaningful_scores(config: RunConfig, spaces: Spaces) -> None:
    assert spaces.agents
    scored = config.evaluation_env
    if plays_itself(config.agent) and config.env.opponents:
        raise InputError(
            "env.opponents would leave no seat for agent.self_play. To be scored against them, "
            "write evaluate.env.opponents."
        )
    with open_env(config, scored, spaces, "Trying the environment") as (envs, beat):
        assert envs.spaces.agents
        if untrained := set(spaces.agents.fixed) - set(envs.spaces.agents.fixed):
            raise InputError(
                f"evaluate.env.players: the policy never learns to play {min(untrained)}, so that "
                "needs a fixed player in evaluations too."
            )
        if scored.player_names or scored.restore == "reset":  # it may be hardware
            return
        player = Player(RandomPolicy(spaces), spaces, False, _FRAMES, False, beat, "mark")
        deadline, episodes = time.monotonic() + _SECONDS, []
        for episode in player.play(envs, episode_specs(0, Purpose.EVALUATE, _EPISODES)):
            episodes += [] if "crashed" in episode else [episode["outcome"]["metrics"]]
            if time.monotonic() > deadline:
                break
    names = spaces.agents.names
    returns = np.array([[one.get(AGENT_RETURN + name, 0) for name in names] for one in episodes])
    if len(returns) and (total := _constant_sum(returns)) is not None:
        raise InputError(
            f"{scored.id} is a {'constant' if total else 'zero'}-sum game, so the mean return of "
            f"its agents never changes, and cannot tell a good policy from a bad one. {_REMEDY}"
        )
    if (sides := spaces.agents.sides) and len(returns) >= _ENOUGH:
        by_side = np.array([returns[:, spaces.agents.flags(side)].sum(axis=1) for side in sides])
        if np.ptp(by_side, axis=1).all() and np.corrcoef(by_side)[0, 1] < _LEAST_CORRELATION:
            logger.warning(
                "The returns of %s and %s do not rise together. If those compete, the mean of all "
                "agents is no measure of a policy. %s",
                *(sides[0][0], sides[1][0], _REMEDY),
            )


def _constant_sum(returns: Array) -> float | None:
    """The sum of all agents' returns `[episode, agent]`, if it is only the shares that differ."""
    totals, rounding = returns.sum(axis=1), 1e-6 * np.abs(returns).max()
    if rounding and np.abs(totals).max() <= rounding:
        return 0
    is_shared_out = len(returns) >= _ENOUGH and np.ptp(returns, axis=0).max() > rounding
    return float(totals[0]) if is_shared_out and np.ptp(totals) <= rounding else None
