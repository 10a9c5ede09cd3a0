"""SAC's settings, named as Stable-Baselines3 names them."""

import contextlib
import math
from typing import TYPE_CHECKING, Any, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rollyard.agents.off_policy.config import OffPolicyConfig
from rollyard.core.errors import InputError

if TYPE_CHECKING:
    from rollyard.agents.off_policy.learner import OffPolicyLearner
    from rollyard.agents.off_policy.scaling import Inputs
    from rollyard.core.protocols import Array, Arrays, BatchPolicy, Estimates
    from rollyard.envs.spaces import Spaces


class SACConfig(OffPolicyConfig):
    learning_starts: NonNegativeInt = 3000
    """Until this step, prefill included, nothing is learned. Actions are random, unless there is a
    clone or a warm start."""
    batch_size: int = Field(128, ge=2)
    """Transitions in an update."""
    net_arch: tuple[PositiveInt, ...] = (128, 128)
    """The widths of the hidden layers."""
    critic_net_arch: tuple[PositiveInt, ...] | None = None
    """The widths of the critics' hidden layers. By default, `net_arch`."""
    n_critics: PositiveInt = 2
    """How many critics there are. The lowest value counts."""
    target_update_interval: PositiveInt = 1
    """Updates between two moves of the target critics."""
    policy_delay: PositiveInt = 1
    """Updates of the critics for each one of the actor and the temperature."""
    ent_coef: NonNegativeFloat | str = "auto"
    """The temperature: a number, in the units of the environment's reward, or `auto` to learn it.
    `auto` starts at 0.01 if rewards are normalised and else at 1, and `auto_0.1` starts at 0.1."""
    target_entropy: float | None = None
    """The entropy that a learned temperature aims at. By default, or with `auto`, minus the number
    of the action's entries times `target_entropy_scale`."""
    target_entropy_scale: PositiveFloat = 0.5
    """1 in plain SAC. Less keeps the policy more random."""
    batch_norm: bool = True
    """Batch normalisation in all layers. Critics see both ends of a transition in one batch."""
    weight_norm: bool = True
    """After each step, scale every unit's incoming weights to a length of 1."""
    categorical_critic: bool = True
    """Critics predict a distribution over 101 values from -5 to 5. It needs `normalize_rewards`."""

    @field_validator("target_entropy", mode="before")
    @classmethod
    def _auto_is_the_default(cls, given: Any) -> Any:
        return None if given == "auto" else given

    @field_validator("ent_coef", mode="before")
    @classmethod
    def _is_a_number_or_auto(cls, given: Any) -> Any:
        if given == "auto":
            return given
        with contextlib.suppress(TypeError, ValueError):
            if not str(given).startswith("auto_"):
                if float(given) >= 0:
                    return float(given)
            elif 0 < float(given.removeprefix("auto_")) < math.inf:
                return given
        raise ValueError("must be auto, auto_ and a start above 0, or a number of at least 0")

    @model_validator(mode="after")
    def _values_fit_the_atoms(self) -> Self:
        if self.categorical_critic and not self.normalize_rewards:
            raise self.refusal(
                "normalize_rewards",
                "a categorical critic holds values from -5 to 5 only, so it needs normalised "
                "rewards. Also set agent.categorical_critic=false.",
            )
        return self

    def first_temperature(self, spaces: "Spaces") -> float:
        """Where a learned temperature starts."""
        if isinstance(self.ent_coef, str) and self.ent_coef != "auto":
            return float(self.ent_coef.removeprefix("auto_"))
        return 0.01 if self.normalization(spaces).rewards else 1.0

    def learner(self, inputs: "Inputs") -> "OffPolicyLearner":
        from rollyard.agents.sac.learner import learner_for
        from rollyard.agents.sac.networks import SACNetworks

        model = SACNetworks.of(self, inputs)
        return learner_for(self, model, self.first_temperature(inputs.spaces))

    def policy_on(self, inputs: "Inputs", weights: "Arrays") -> "BatchPolicy":
        from rollyard.agents.sac.networks import SACNetworks
        from rollyard.agents.sac.policy import SACPolicy

        return SACPolicy(SACNetworks.of(self, inputs), inputs, weights)

    def estimating_policy(self, spaces: "Spaces", weights: "Arrays") -> "Estimates":
        from rollyard.agents.sac.networks import SACNetworks
        from rollyard.agents.sac.policy import EstimatingSACPolicy

        inputs = self._stored_inputs(spaces, weights)
        return EstimatingSACPolicy(SACNetworks.of(self, inputs), inputs, weights)

    def target_moves(self, updates: "Array", steps: "Array") -> "Array":
        return updates // self.target_update_interval

    def check(self, spaces: "Spaces", env_count: int) -> None:
        if not spaces.continuous:
            raise InputError(
                f"agent.kind: sac needs continuous actions, and {spaces.action} is discrete. "
                "Choose dqn or ppo."
            )
        if not spaces.continuous.bounded.all():
            raise InputError(
                f"agent.kind: sac squashes its actions between two bounds, which {spaces.action} "
                "does not have for every entry. Give the space its real bounds, or choose ppo."
            )
        super().check(spaces, env_count)

    def search_space(self, steps: int) -> dict[str, Any]:
        space = super().search_space(steps) | {"tau": {"log": [0.002, 0.05]}}
        if isinstance(self.ent_coef, str) and self.target_entropy is None:
            space["target_entropy_scale"] = {"log": [0.25, 2.0]}
        return space

    def _shaping_keys(self) -> list[str]:
        own = ["critic_net_arch", "n_critics", "batch_norm", "weight_norm", "categorical_critic"]
        return [*super()._shaping_keys(), *own]
