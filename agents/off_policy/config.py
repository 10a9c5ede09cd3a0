"""The settings that SAC and DQN share, named as Stable-Baselines3 names them."""

import abc
import logging
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from rollyard.agents.capabilities import (
    ChecksMachine,
    GivesEstimates,
    HasSchedules,
    LearnsFromActors,
    LearnsFromDemonstrations,
    Normalization,
    Normalizes,
    Preloads,
    StoresFramesOnce,
    TakesEncoder,
    Tunable,
    UsesGoals,
    check_imitation,
)
from rollyard.agents.config import AgentConfig
from rollyard.agents.schedules import Schedule, scheduled
from rollyard.core.config import Section
from rollyard.core.errors import InputError
from rollyard.core.keras_import import import_quietly

if TYPE_CHECKING:
    from rollyard.agents.off_policy.learner import OffPolicyLearner
    from rollyard.agents.off_policy.scaling import Inputs
    from rollyard.core.protocols import Array, Arrays, BatchPolicy, Experience, Trainer
    from rollyard.envs.spaces import Spaces

logger = logging.getLogger(__name__)
USUAL_BURST = 32
"""Enough updates in a row that the cost of starting a compiled call does not matter."""
HAS_LEARNED = "has_learned"
"""The weight that tells actors and warm starts whether the others are worth acting with."""


class OffPolicySchedules(Section):
    learning_rate: Schedule = "linear"


class OffPolicyConfig(
    AgentConfig,
    LearnsFromActors,
    LearnsFromDemonstrations,
    UsesGoals,
    Normalizes,
    GivesEstimates,
    HasSchedules,
    ChecksMachine,
    StoresFramesOnce,
    TakesEncoder,
    Preloads,
    Tunable,
):
    buffer_size: int = Field(1_000_000, ge=2)
    """The most rows in the replay: one for each transition, and one more for each episode."""
    learning_starts: NonNegativeInt = 100
    """Until this step, prefill included, nothing is learned. Actions are random, unless there is a
    clone or a warm start."""
    train_freq: PositiveInt | None = None
    """Steps that each environment takes between bursts of updates. If unset, `gradient_steps`
    counts for each step, and steps are grouped into bursts of about 32 updates, which is faster."""
    gradient_steps: int = -1
    """Updates for every `train_freq` steps. -1 is one for each transition of each environment."""
    batch_size: int = Field(64, ge=2)
    """Transitions in an update."""
    learning_rate: PositiveFloat = 1e-3
    """Adam's step size."""
    final_learning_rate: NonNegativeFloat | None = None
    """If set, the learning rate moves to this value at `steps`."""
    schedule: OffPolicySchedules = OffPolicySchedules()
    """How `learning_rate` gets there: `linear`, `cosine`, or through
    [points](../guides/customizing.md#schedules)."""
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount."""
    n_steps: PositiveInt = 3
    """Rewards that a target adds up before it bootstraps."""
    tau: float = Field(0.005, gt=0, le=1)
    """The share of the way that the target network moves towards the trained one."""
    net_arch: tuple[PositiveInt, ...] = (256, 256)
    """The widths of the hidden layers."""
    encoder: str | None = None
    """A `module:function` that returns a Keras layer:
    [your own features extractor](../guides/customizing.md#encoder)."""
    activation: Literal["relu", "tanh"] = "relu"
    """The hidden layers' activation."""
    normalize_observations: bool = True
    """Standardise observations, other than images of bytes, by their running mean and variance."""
    normalize_rewards: bool = True
    """Divide rewards by the running standard deviation of the discounted return."""
    her: bool = False
    """Hindsight experience replay: four in five transitions get a goal that was reached later."""
    imitate: NonNegativeInt = 0
    """Updates of behaviour cloning on the prefill's demonstrations, before training."""

    @field_validator("gradient_steps")
    @classmethod
    def _makes_updates(cls, given: int) -> int:
        if given < 1 and given != -1:
            raise ValueError("must be at least 1, or -1 for one update for each transition")
        return given

    @abc.abstractmethod
    def learner(self, inputs: "Inputs") -> "OffPolicyLearner": ...

    @abc.abstractmethod
    def policy_on(self, inputs: "Inputs", weights: "Arrays") -> "BatchPolicy":
        """The policy that reads observations through `inputs`."""

    @abc.abstractmethod
    def target_moves(self, updates: "Array", steps: "Array") -> "Array":
        """How often the target network has moved after so many updates, and so many transitions."""

    def exploration(self, fraction: float) -> "Arrays":
        """The weights that are not learned but scheduled, once `fraction` of the run is done."""
        return {}

    def burst(self, env_count: int) -> tuple[int, int]:
        """The steps of each environment between two bursts, and the updates in a burst."""
        steps = self.train_freq or 1
        updates = self.gradient_steps if self.gradient_steps > 0 else steps * env_count
        grouped = 1 if self.train_freq else max(1, USUAL_BURST // updates)
        return grouped * steps, grouped * updates

    def trainer(
        self, spaces: "Spaces", experience: "Experience", seed: int, steps: int
    ) -> "Trainer":
        from rollyard.agents.off_policy.trainer import OffPolicyTrainer

        if steps <= self.learning_starts:
            logger.warning(
                "agent.learning_starts is %s, so steps=%s will learn nothing.",
                *(f"{self.learning_starts:,}", f"{steps:,}"),
            )
        return OffPolicyTrainer(self, spaces, experience, seed, steps)

    def policy(self, spaces: "Spaces", weights: "Arrays") -> "BatchPolicy":
        return self.policy_on(self._stored_inputs(spaces, weights), weights)

    def explorer(self, spaces: "Spaces", weights: "Arrays", step: int) -> "BatchPolicy":
        from rollyard.agents.nn.sampling import RandomPolicy

        is_random = self.acts_at_random(step, bool(weights[HAS_LEARNED]))
        return RandomPolicy(spaces) if is_random else self.policy(spaces, weights)

    def acts_at_random(self, step: int, has_learned: bool) -> bool:
        return step < self.learning_starts and not has_learned

    def actor_mode(self) -> Literal["asynchronous"]:
        return "asynchronous"

    def steps_per_update(self) -> int:
        return self.train_freq or 1

    def normalization(self, spaces: "Spaces") -> Normalization:
        return Normalization(
            self.normalize_observations or spaces.wants_normalized_observations,
            self.normalize_rewards or spaces.wants_normalized_rewards,
        )

    def schedules(self, fraction: float) -> dict[str, float]:
        ends = self.learning_rate, self.final_learning_rate
        return {"learning_rate": scheduled(self.schedule.learning_rate, *ends, fraction)}

    def check(self, spaces: "Spaces", env_count: int) -> None:
        from rollyard.agents.nn.features import Features
        from rollyard.envs.goals import require_goals

        Features(spaces)
        if self.her:
            require_goals(spaces)
        frames = max((stack.frames for stack in spaces.frame_stacks.values()), default=1)
        if self.buffer_size < (least := 2 * (self.n_steps + frames) * env_count):
            raise InputError(
                f"agent.buffer_size: {self.buffer_size} rows cannot hold a transition of each of "
                f"{env_count} environments (env.count). Raise it to at least {least}."
            )

    def check_demonstrations(self, are_given: bool) -> None:
        check_imitation(self.imitate, are_given)

    def check_room_for(self, steps: int, spaces: "Spaces") -> None:
        from rollyard.agents.replay.demonstrations import require_room

        require_room(spaces, steps, self.buffer_size)

    def relabels_goals(self) -> bool:
        return self.her

    def check_machine(self, spaces: "Spaces") -> None:
        from rollyard.agents.replay.buffer import require_memory
        from rollyard.agents.replay.stacked import stacked_layout

        require_memory(stacked_layout(spaces), self.buffer_size, "agent.buffer_size")

    def preload(self) -> None:
        import_quietly("rollyard.agents.off_policy.trainer")

    def search_space(self, steps: int) -> dict[str, Any]:
        return {
            "learning_rate": {"log": [1e-4, 3e-3]},
            "gamma": {"logit": [0.9, 0.999]},
            "n_steps": [1, 2, 3, 5],
            "batch_size": [64, 128, 256],
        }

    def steps_before_learning(self) -> int:
        return self.learning_starts

    def misfits(self, source: Self) -> list[str]:
        return [key for key in self._shaping_keys() if getattr(self, key) != getattr(source, key)]

    def why_inexact(self) -> str | None:
        from rollyard.agents.nn.network import why_keras_is_inexact

        return why_keras_is_inexact()

    def _stored_inputs(self, spaces: "Spaces", weights: "Arrays") -> "Inputs":
        from rollyard.agents.nn.user_encoder import UserEncoder
        from rollyard.agents.off_policy.scaling import Inputs

        normalized, encoder = (
            self.normalization(spaces).observations,
            UserEncoder.stored_in(weights),
        )
        return Inputs.blank(spaces, normalized, encoder).trained(weights)

    def _shaping_keys(self) -> list[str]:
        """The keys that decide which weights there are, and what they mean."""
        return ["net_arch", "encoder", "activation", "normalize_observations", "normalize_rewards"]
