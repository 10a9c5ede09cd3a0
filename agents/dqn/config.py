"""DQN's settings, named as Stable-Baselines3 names them."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from rollyard.agents.off_policy.config import OffPolicyConfig, OffPolicySchedules
from rollyard.agents.schedules import Schedule, scheduled
from rollyard.core.errors import InputError

if TYPE_CHECKING:
    from rollyard.agents.off_policy.learner import OffPolicyLearner
    from rollyard.agents.off_policy.scaling import Inputs
    from rollyard.core.protocols import Array, Arrays, BatchPolicy, Estimates
    from rollyard.envs.spaces import Spaces

EXPLORATION_RATE = "exploration_rate"
"""The weight that holds the chance of a random action, so that actors and snapshots know it."""


class DQNSchedules(OffPolicySchedules):
    exploration_rate: Schedule = "linear"

    @model_validator(mode="after")
    def _is_a_chance(self) -> Self:
        points = () if isinstance(self.exploration_rate, str) else self.exploration_rate
        if any(value > 1 for _, value in points):
            raise self.refusal(EXPLORATION_RATE, "is a chance, so no value can be above 1.")
        return self


class DQNConfig(OffPolicyConfig):
    learning_rate: PositiveFloat = 5e-4
    """Adam's step size."""
    tau: float = Field(1.0, gt=0, le=1)
    """The share of the way that the target network moves towards the trained one."""
    target_update_interval: PositiveInt = 250
    """Transitions, of all environments together, between two moves of the target network."""
    exploration_initial_eps: float = Field(1.0, ge=0, le=1)
    """The first chance of a random action. With `imitate`, it defaults to the last."""
    exploration_final_eps: float = Field(0.05, ge=0, le=1)
    """The last chance of a random action."""
    exploration_fraction: float = Field(0.1, ge=0, le=1)
    """The share of `steps` over which that chance moves from first to last."""
    schedule: DQNSchedules = DQNSchedules()
    """How `learning_rate` and `exploration_rate` move: `linear`, `cosine`, or through
    [points](../guides/customizing.md#schedules)."""
    max_grad_norm: PositiveFloat = 10.0
    """The gradient is shortened to this norm."""
    double_q: bool = True
    """The trained network chooses a target's action, and the target network only values it."""
    dueling: bool = True
    """Predict a state's value and each action's advantage apart."""

    @model_validator(mode="before")
    @classmethod
    def _lets_a_clone_act(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("imitate"):
            last = "exploration_final_eps"
            return {
                "exploration_initial_eps": given.get(last, cls.model_fields[last].default)
            } | given
        return given

    def learner(self, inputs: "Inputs") -> "OffPolicyLearner":
        from rollyard.agents.dqn.learner import learner_for
        from rollyard.agents.dqn.networks import QNetwork

        return learner_for(self, QNetwork.of(self, inputs))

    def policy_on(self, inputs: "Inputs", weights: "Arrays") -> "BatchPolicy":
        from rollyard.agents.dqn.networks import QNetwork
        from rollyard.agents.dqn.policy import DQNPolicy

        return DQNPolicy(QNetwork.of(self, inputs), inputs, weights)

    def estimating_policy(self, spaces: "Spaces", weights: "Arrays") -> "Estimates":
        from rollyard.agents.dqn.networks import QNetwork
        from rollyard.agents.dqn.policy import EstimatingDQNPolicy

        inputs = self._stored_inputs(spaces, weights)
        return EstimatingDQNPolicy(QNetwork.of(self, inputs), inputs, weights)

    def target_moves(self, updates: "Array", steps: "Array") -> "Array":
        return steps // self.target_update_interval

    def exploration(self, fraction: float) -> "Arrays":
        return {EXPLORATION_RATE: np.array(self.schedules(fraction)[EXPLORATION_RATE])}

    def schedules(self, fraction: float) -> dict[str, float]:
        first, rate = self.exploration_initial_eps, self.exploration_final_eps
        if not isinstance(schedule := self.schedule.exploration_rate, str):
            rate = scheduled(schedule, first, None, fraction)
        elif fraction < self.exploration_fraction:
            rate = scheduled(schedule, first, rate, fraction / self.exploration_fraction)
        return super().schedules(fraction) | {EXPLORATION_RATE: rate}

    def check(self, spaces: "Spaces", env_count: int) -> None:
        if spaces.continuous:
            raise InputError(
                f"agent.kind: dqn needs discrete actions, and {spaces.action} is continuous. "
                "Choose sac or ppo."
            )
        super().check(spaces, env_count)

    def search_space(self, steps: int) -> dict[str, Any]:
        return super().search_space(steps) | {
            "target_update_interval": {"log": [50, 2000]},
            "exploration_fraction": {"log": [0.02, 0.3]},
            "exploration_final_eps": {"log": [0.005, 0.1]},
        }

    def _shaping_keys(self) -> list[str]:
        return [*super()._shaping_keys(), "dueling"]
