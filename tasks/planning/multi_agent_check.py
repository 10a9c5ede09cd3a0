"""Refuses the runs of several agents whose scores or self-play would mean nothing."""

import math
import time

from rollyard.agents.capabilities import plays_itself
from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.core.errors import InputError
from rollyard.core.protocols import Outcome
from rollyard.core.seeds import Purpose
from rollyard.envs.player import Player, episode_specs
from rollyard.envs.portable.joint_env import AGENT_RETURN, TEAM_RETURN
from rollyard.envs.spaces import Spaces
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies.env_dependencies import open_env

_EPISODES, _FRAMES, _SECONDS = 30, 2000, 10
_SELF_PLAY = (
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
        deadline, findings = time.monotonic() + _SECONDS, set()
        for episode in player.play(envs, episode_specs(0, Purpose.EVALUATE, _EPISODES)):
            findings.add(_is_zero_sum(episode["outcome"]))
            if False in findings or time.monotonic() > deadline:
                break
    if True in findings and False not in findings:
        raise InputError(
            f"{scored.id} is a zero-sum game, so the mean return of its agents is always 0, and "
            f"cannot tell a good policy from a bad one. {_SELF_PLAY}"
        )


def _is_zero_sum(outcome: Outcome) -> bool | None:
    """None for an episode in which no agent earned anything."""
    metrics = outcome["metrics"]
    size = sum(abs(value) for name, value in metrics.items() if name.startswith(AGENT_RETURN))
    return math.isclose(metrics[TEAM_RETURN], 0, abs_tol=size * 1e-6) if size else None
