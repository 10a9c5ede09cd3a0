"""The world models' settings, named as in the papers' code where that has them."""

from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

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
    LearnsFromActors,
    LearnsFromDemonstrations,
    Normalization,
    Normalizes,
    Preloads,
    TakesMixedActions,
    Tunable,
)
from rollyard.agents.config import AgentConfig
from rollyard.core.errors import InputError
from rollyard.core.keras_import import import_quietly

if TYPE_CHECKING:
    from rollyard.core.protocols import Arrays, BatchPolicy, Experience, Trainer
    from rollyard.envs.spaces import Spaces

Activation: TypeAlias = Literal["elu", "relu", "swish", "leaky_relu"]
_SHAPING = ("_size", "_depth", "_units", "_layers", "_act", "pcont", "normalize", "_std", "_mask")


class DreamerConfig(
    AgentConfig,
    Tunable,
    LearnsFromActors,
    LearnsFromDemonstrations,
    Normalizes,
    ChecksMachine,
    Preloads,
    TakesMixedActions,
):
    deter_size: PositiveInt = 32
    """The size of the recurrent state."""
    stoch_size: PositiveInt = 8
    """The size of the sampled state."""
    cnn_depth: PositiveInt = 16
    """Channels of an image's first convolution. Each later one doubles them."""
    num_units: PositiveInt = 32
    """The width of hidden layers."""
    vector_layers: PositiveInt = 1
    """Hidden layers in the encoder and the decoder of all that is not an image."""
    reward_layers: PositiveInt = 2
    """Hidden layers in the reward head."""
    pcont_layers: PositiveInt = 1
    """Hidden layers in the continue head, and in the head that predicts action masks."""
    actor_layers: PositiveInt = 2
    """Hidden layers in the actor."""
    value_layers: PositiveInt = 2
    """Hidden layers in the value head."""
    dense_act: Activation = "elu"
    """The activation of hidden layers, those of the RSSM included."""
    cnn_act: Activation = "relu"
    """The activation of convolutions."""
    precision: Literal["32", "16", "bfloat16"] = "32"
    """What layers compute in while they learn. `16` scales its losses. Weights stay float32."""
    xla: bool | None = None
    """Whether TensorFlow compiles updates with XLA. By default, where that is faster."""

    replay_capacity: int = Field(default=500_000, ge=2)
    """The most rows that are kept: one for each decision, and one more for each episode."""
    batch_size: PositiveInt = 16
    """Sequences in a batch."""
    batch_length: int = Field(default=16, ge=2)
    """Rows in a sequence. It may span episodes."""
    pretrain: NonNegativeInt = 100
    """Updates on the prefill alone."""
    train_every: PositiveInt = 50
    """Frames between bursts of updates."""
    train_steps: PositiveInt = 25
    """Updates in a burst."""

    normalize: bool = True
    """Standardise all but images of bytes, and scale rewards, by the replay at the first update."""
    clip_rewards: Literal["none", "tanh"] = "none"
    """Squash rewards before they are learned."""
    free_nats: NonNegativeFloat = 1.0
    """Free nats: the KL below which the loss stops falling."""
    kl_scale: NonNegativeFloat = 1.0
    """The weight of the KL."""
    kl_balance: bool = True
    """Pull the prior ten times as hard as the posterior, and floor each step's KL, not the mean."""
    reward_scale: NonNegativeFloat = 1.0
    """The weight of the reward's loss. For `tia`, the default follows the images and rewards."""
    pcont: bool = True
    """Learn where episodes terminate. Without it, imagined ones never do."""
    pcont_scale: NonNegativeFloat = 1.0
    """The weight of the continue head's loss."""
    model_lr: PositiveFloat = 3e-3
    """The world model's learning rate."""
    actor_lr: PositiveFloat = 1e-3
    """The actor's learning rate."""
    value_lr: PositiveFloat = 3e-3
    """The value head's learning rate."""
    grad_clip: PositiveFloat = 100.0
    """Each optimiser's gradient is shortened to this norm."""
    weight_decay: float = Field(default=0.0, ge=0, lt=1)
    """The share of every weight that each update takes away."""

    horizon: PositiveInt = 10
    """Steps that are imagined."""
    imagine_starts: PositiveInt = 64
    """The most states of a batch from which trajectories are imagined."""
    discount: float = Field(default=0.98, ge=0, le=1)
    """The discount for each decision."""
    disclam: float = Field(default=0.95, ge=0, le=1)
    """The λ of the imagined returns."""
    value_scale: PositiveFloat = 10.0
    """The value is this many times its head's output."""
    slow_value_rate: float = Field(default=0.05, gt=0, le=1)
    """How fast the copy of the value head that returns bootstrap from follows it. 1 is at once."""
    normalize_returns: bool = True
    """Divide the actor's objective by the spread of the returns, where that is above 1."""
    actor_entropy: NonNegativeFloat = 3e-3
    """The weight of the entropy bonus."""
    action_init_std: PositiveFloat | None = None
    """If set, continuous actions start with this unbounded spread, not one from 0.1 to 1."""
    expl_amount: NonNegativeFloat = 0.0
    """While collecting: the spread of noise on an action, or the chance of a random option."""
    expl_decay: NonNegativeFloat = 0.0
    """If above 0, the steps in which `expl_amount` halves."""
    expl_min: NonNegativeFloat = 0.0
    """The least that `expl_amount` decays to."""
    log_images: bool = True
    """Draw the model's predictions at the end of each round, if it sees images."""

    @field_validator("precision", mode="before")
    @classmethod
    def _precision_as_typed(cls, given: Any) -> Any:
        names = {"float32": "32", "fp32": "32", "float16": "16", "fp16": "16", "bf16": "bfloat16"}
        return names.get(str(given), str(given))

    def trainer(
        self, spaces: "Spaces", experience: "Experience", seed: int, steps: int
    ) -> "Trainer":
        from rollyard.agents.dreamer.trainer import DreamerTrainer

        return DreamerTrainer(self, spaces, experience, seed)

    def policy(self, spaces: "Spaces", weights: "Arrays") -> "BatchPolicy":
        return self._policy(spaces, weights, exploration=0)

    def explorer(self, spaces: "Spaces", weights: "Arrays", step: int) -> "BatchPolicy":
        return self._policy(spaces, weights, self.exploration(step))

    def actor_mode(self) -> Literal["asynchronous"]:
        return "asynchronous"

    def steps_per_update(self) -> int:
        return 0

    def normalization(self, spaces: "Spaces") -> Normalization:
        return Normalization(
            self.normalize or spaces.wants_normalized_observations,
            self.normalize or spaces.wants_normalized_rewards,
        )

    def check(self, spaces: "Spaces", env_count: int) -> None:
        from rollyard.agents.nn.features import Features

        Features(spaces)
        if self.replay_capacity < self.batch_length * env_count:
            raise InputError(
                f"agent.replay_capacity: {self.replay_capacity} rows cannot hold one sequence of "
                "each environment (agent.batch_length times env.count). Raise it."
            )

    def check_machine(self, spaces: "Spaces") -> None:
        from rollyard.agents.replay.buffer import require_memory, row_layout

        require_memory(row_layout(spaces), self.replay_capacity, "agent.replay_capacity")

    def preload(self) -> None:
        import_quietly("rollyard.agents.dreamer.trainer")

    def search_space(self, steps: int) -> dict[str, Any]:
        """The sizes of world models differ widely, so these ranges lie around the given values."""
        scaled = ["model_lr", "actor_lr", "value_lr", "actor_entropy", "kl_scale"]
        given = {key: value for key in scaled if (value := getattr(self, key))}
        ranges = {key: {"log": [value / 4, value * 4]} for key, value in given.items()}
        return ranges | {"discount": {"logit": [0.9, 0.997]}, "horizon": [5, 10, 15, 20]}

    def misfits(self, source: Self) -> list[str]:
        shaping = [key for key in type(self).model_fields if key.endswith(_SHAPING)]
        differing = (key for key in shaping if getattr(self, key) != getattr(source, key))
        return [key for key in differing if key != "batch_size"]

    def why_inexact(self) -> str | None:
        from rollyard.agents.nn.network import why_keras_is_inexact

        return why_keras_is_inexact()

    def exploration(self, step: int) -> float:
        decay = 0.5 ** (step / self.expl_decay) if self.expl_decay else 1
        return float(max(self.expl_min, self.expl_amount * decay))

    def _policy(self, spaces: "Spaces", weights: "Arrays", exploration: float) -> "BatchPolicy":
        from rollyard.agents.dreamer.policy import DreamerPolicy
        from rollyard.agents.dreamer.preprocessing import DreamerInputs

        inputs = DreamerInputs.trained(self, spaces, weights)
        return DreamerPolicy(self, inputs, weights, exploration)


class InverseConfig(DreamerConfig):
    action_layers: PositiveInt = 2
    """Hidden layers in the head that predicts the action from two embeddings."""


class TIAConfig(DreamerConfig):
    disen_deter_size: PositiveInt | None = None
    """The size of the distractor model's recurrent state. By default, as the task's."""
    disen_stoch_size: PositiveInt | None = None
    """The size of the distractor model's sampled state. By default, as the task's."""
    disen_cnn_depth: PositiveInt | None = None
    """The depth of the distractor model's convolutions. By default, as the task's."""
    disen_kl_scale: NonNegativeFloat = 1.0
    """The weight of the distractor model's KL."""
    disen_rec_scale: NonNegativeFloat = 1.5
    """The weight of reconstructing the observation from the distractor state alone."""
    reward_scale: NonNegativeFloat | None = None  # type: ignore[assignment]
    """The weight of the reward's loss. By default 1 for every 128 values of the images, divided by
    the scaled rewards' variance; but 1 without images or `normalize`."""
    disen_neg_rew_scale: NonNegativeFloat | None = None
    """The weight of hiding the reward from the distractor state. By default five times the default
    `reward_scale`; but 1 without images or `normalize`."""
    crisp_mask: bool = True
    """Start the mask near 0, charge for opening it, and bound both pictures so that none can shine
    through a low mask."""
    disen_reward_lr: PositiveFloat = 3e-3
    """The learning rate of the adversary, which predicts the reward from the distractor state."""
    num_reward_opt_iters: PositiveInt = 20
    """The adversary's steps in each update."""
