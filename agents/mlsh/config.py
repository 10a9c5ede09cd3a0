"""MLSH's settings. Keys that the paper's code also has keep its names."""

from typing import TYPE_CHECKING, Any, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from rollyard.agents.capabilities import (
    Adapts,
    Normalization,
    Normalizes,
    Preloads,
    TrainsOnRanks,
    Tunable,
)
from rollyard.agents.config import AgentConfig
from rollyard.agents.evaluator import AdaptationConfig, Evaluator
from rollyard.core.errors import InputError
from rollyard.core.keras_import import import_quietly

if TYPE_CHECKING:
    from rollyard.agents.mlsh.policy import MLSHPolicy
    from rollyard.core.protocols import Arrays, Experience, Trainer
    from rollyard.envs.spaces import Spaces


class MLSHConfig(AgentConfig, TrainsOnRanks, Adapts, Normalizes, Preloads, Tunable):
    num_subs: int = Field(2, ge=1, le=256)
    """How many sub-policies all tasks share."""
    macro_duration: PositiveInt = 10
    """Steps for which a master's choice holds, unless the episode ends."""
    num_rollouts: PositiveInt = 400
    """Steps that each environment takes in an iteration. A multiple of `macro_duration`."""
    warmup_time: NonNegativeInt = 9
    """Iterations in which a new master learns alone."""
    train_time: PositiveInt = 1
    """Iterations in which the sub-policies then learn, before the next task and master."""
    num_groups: PositiveInt | None = None
    """Groups of environments, each with a task and a master. By default, one for each."""
    force_subpolicy: NonNegativeInt | None = None
    """If set, this sub-policy always acts, and no master learns."""
    stagger: bool = False
    """Spread the groups over the cycle of warm-up and joint phase, instead of keeping in step."""
    random_override: float = Field(0, ge=0, lt=1)
    """The chance that, in training, a sub-policy drawn at random replaces a master's choice."""
    sample_master: bool = False
    """Have masters go on sampling and learning in the joint phase, and not take their favourite."""
    normalize_master_input: bool = False
    """Standardise the masters' observations too. It keeps them from committing to one choice."""
    net_arch: tuple[PositiveInt, ...] = (32, 32)
    """The widths of the tanh layers of every actor and critic."""
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount: for each step of a sub-policy, and for each choice of a master."""
    clip_range: PositiveFloat = 0.2
    """How far from 1 the probability ratio may move and still be rewarded."""
    learning_rate: PositiveFloat = 1e-3
    """Adam's step size for the sub-policies."""
    n_epochs: PositiveInt = 4
    """The sub-policies' passes over an iteration's steps."""
    n_minibatches: PositiveInt = 8
    """The sub-policies' gradient steps in each pass."""
    gae_lambda: float = Field(0.9, ge=0, le=1)
    """How far the sub-policies' advantages trust sampled rewards over the critic."""
    ent_coef: NonNegativeFloat = 0.01
    """The weight of the sub-policies' entropy bonus."""
    master_learning_rate: PositiveFloat = 0.03
    """As `learning_rate`, for the masters."""
    master_n_epochs: PositiveInt = 4
    """As `n_epochs`, for the masters."""
    master_n_minibatches: PositiveInt = 1
    """As `n_minibatches`, for the masters."""
    master_gae_lambda: float = Field(0.98, ge=0, le=1)
    """As `gae_lambda`, for the masters."""
    master_ent_coef: NonNegativeFloat = 0.0
    """As `ent_coef`, for the masters."""

    def trainer(
        self, spaces: "Spaces", experience: "Experience", seed: int, steps: int
    ) -> "Trainer":
        from rollyard.agents.mlsh.networks import MLSHNetworks
        from rollyard.agents.mlsh.trainer import MLSHTrainer

        return MLSHTrainer(MLSHNetworks(self, spaces), experience, seed)

    def policy(self, spaces: "Spaces", weights: "Arrays") -> "MLSHPolicy":
        from rollyard.agents.mlsh.networks import MLSHNetworks
        from rollyard.agents.mlsh.policy import MLSHPolicy

        return MLSHPolicy(MLSHNetworks(self, spaces), weights)

    def steps_per_update(self) -> int:
        return (self.warmup_time + 1) * self.num_rollouts

    def normalization(self, spaces: "Spaces") -> Normalization:
        return Normalization(True, spaces.wants_normalized_rewards)

    def check(self, spaces: "Spaces", env_count: int) -> None:
        from rollyard.agents.nn.features import Features

        if not spaces.tasks:
            raise InputError(
                "env.id: MLSH needs a family of tasks, such as MovementBandits-v0: an environment "
                'with a task_count, which takes its task from reset(options={"task": k}).'
            )
        if Features(spaces).images:
            raise InputError(
                f"MLSH reads vectors, and {spaces.observation} holds an image. Set "
                "env.images=[] to flatten it."
            )
        if env_count % self.groups(env_count):
            raise InputError(
                f"agent.num_groups: {self.num_groups} groups cannot share env.count ({env_count}) "
                "evenly."
            )

    def groups(self, env_count: int) -> int:
        return self.num_groups or env_count

    def why_not_on(self, ranks: int) -> None:
        return None

    def evaluator(self, budget: AdaptationConfig) -> Evaluator:
        from rollyard.agents.mlsh.evaluator import MLSHEvaluator

        return MLSHEvaluator(self, budget)

    def forcing(self, subpolicy: int) -> Self:
        if subpolicy not in range(count := self.num_subs):
            raise InputError(f"the sub-policies are 0 to {count - 1}; got {subpolicy}.")
        return self.model_copy(update={"force_subpolicy": subpolicy})

    def preload(self) -> None:
        import_quietly("rollyard.agents.mlsh.trainer")

    def search_space(self, steps: int) -> dict[str, Any]:
        durations = sorted({max(1, self.macro_duration * n // 2) for n in (1, 2, 4)})
        return {
            "learning_rate": {"log": [1e-4, 3e-3]},
            "master_learning_rate": {"log": [3e-3, 0.1]},
            "ent_coef": {"log": [1e-3, 0.1]},
            "gae_lambda": {"logit": [0.8, 0.99]},
            "macro_duration": [n for n in durations if self.num_rollouts % n == 0],
        }

    def misfits(self, source: Self) -> list[str]:
        keys = ("num_subs", "net_arch")
        return [key for key in keys if getattr(self, key) != getattr(source, key)]

    def why_inexact(self) -> str | None:
        from rollyard.agents.nn.network import why_keras_is_inexact

        return why_keras_is_inexact()

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.num_rollouts % self.macro_duration:
            raise self.refusal(
                "num_rollouts", f"must be a multiple of macro_duration ({self.macro_duration})."
            )
        if (self.force_subpolicy or 0) >= self.num_subs:
            raise self.refusal("force_subpolicy", f"the sub-policies are 0 to {self.num_subs - 1}.")
        return self
