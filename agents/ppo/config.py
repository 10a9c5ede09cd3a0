"""PPO's settings, named as Stable-Baselines3 names them."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    field_validator,
    model_validator,
)

from rollyard.agents.capabilities import (
    GivesEstimates,
    HasSchedules,
    LearnsFromActors,
    LearnsFromDemonstrations,
    Normalization,
    Normalizes,
    Preloads,
    TakesEncoder,
    TakesMixedActions,
    TrainsOnRanks,
    TrainsSeveralAgents,
    Tunable,
    check_imitation,
)
from rollyard.agents.config import AgentConfig
from rollyard.agents.schedules import Schedule, scheduled
from rollyard.core.config import Section
from rollyard.core.errors import InputError
from rollyard.core.keras_import import import_quietly

if TYPE_CHECKING:
    from rollyard.core.protocols import Arrays, BatchPolicy, Estimates, Experience, Trainer
    from rollyard.envs.spaces import Spaces


class NetArch(Section):
    pi: tuple[PositiveInt, ...] = (64, 64)
    """The widths of the actor's hidden layers."""
    vf: tuple[PositiveInt, ...] = (64, 64)
    """The widths of the critic's."""


class Schedules(Section):
    learning_rate: Schedule = "linear"
    clip_range: Schedule = "linear"
    ent_coef: Schedule = "linear"


class SelfPlay(Section):
    every: PositiveInt = 5
    """Updates between two copies of the policy for the pool of opponents."""
    pool: int = Field(20, ge=2, le=1000)
    """The most copies. The first stays, and a new one replaces another at random."""
    latest: float = Field(0.5, ge=0, le=1)
    """The share of episodes against the present policy, in which both sides learn."""


_WIDTHS = TypeAdapter(tuple[PositiveInt, ...])


class PPOConfig(
    AgentConfig,
    TrainsOnRanks,
    LearnsFromActors,
    LearnsFromDemonstrations,
    Normalizes,
    HasSchedules,
    GivesEstimates,
    Preloads,
    TakesEncoder,
    TakesMixedActions,
    TrainsSeveralAgents,
    Tunable,
):
    n_steps: PositiveInt = 256
    """Steps that each environment takes between updates."""
    batch_size: int = Field(64, ge=2)
    """Steps in a minibatch. A remainder is left out of the epoch, a different one each time."""
    n_epochs: PositiveInt = 10
    """Passes over the collected steps in one update."""
    learning_rate: PositiveFloat = 3e-4
    """Adam's step size."""
    final_learning_rate: NonNegativeFloat | None = None
    """If set, the learning rate moves to this value at `steps`."""
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """How far advantages trust sampled rewards over the critic."""
    clip_range: PositiveFloat = 0.2
    """How far from 1 the probability ratio may move and still be rewarded."""
    final_clip_range: NonNegativeFloat | None = None
    """If set, the clip range moves to this value at `steps`."""
    clip_range_vf: PositiveFloat | None = None
    """If set, how far the critic's prediction may move in one update."""
    ent_coef: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    final_ent_coef: NonNegativeFloat | None = None
    """If set, that weight moves to this value at `steps`."""
    schedule: Schedules = Schedules()
    """How those three reach their final values, by key: `linear`, `cosine`, or through
    [points](../guides/customizing.md#schedules)."""
    vf_coef: NonNegativeFloat = 0.5
    """The weight of the critic's loss. It matters little, unless the two networks share a CNN."""
    max_grad_norm: PositiveFloat = 0.5
    """Each network's gradient is shortened to this norm. With a shared CNN, they count as one."""
    target_kl: PositiveFloat | None = None
    """If set, the actor's update ends once a minibatch's KL passes 1.5 times this."""
    normalize_advantage: bool = True
    """Standardise the advantages in each minibatch."""
    normalize_observations: bool = True
    """Standardise observations, other than images of bytes, by their running mean and variance."""
    normalize_rewards: bool = True
    """Divide rewards by the running standard deviation of the discounted return."""
    clip_rewards: PositiveFloat | None = None
    """If set, learning sees rewards clipped to plus or minus this. Returns stay unclipped."""
    net_arch: tuple[PositiveInt, ...] | NetArch = (64, 64)
    """The widths of the hidden layers. Actor and critic each have their own, which
    `{pi: [64], vf: [256, 256]}` sets apart."""
    encoder: str | None = None
    """A `module:function` that returns a Keras layer:
    [your own features extractor](../guides/customizing.md#encoder)."""
    memory: Literal["gru"] | None = None
    """If set, actor and critic each remember the episode so far, ahead of their hidden layers."""
    memory_size: PositiveInt = 64
    """The width of each memory."""
    sequence_length: int = Field(16, ge=2)
    """With memory, the consecutive steps that a gradient flows through. It must divide
    `batch_size`."""
    share_features_extractor: bool = True
    """Whether actor and critic share one CNN or `encoder`, which halves an update's cost."""
    activation: Literal["tanh", "relu"] = "tanh"
    """The hidden layers' activation."""
    log_std_init: float = 0.0
    """The first log standard deviation of continuous actions, whose bounds are at -1 and 1."""
    imitate: NonNegativeInt = 0
    """Updates of behaviour cloning on the prefill's demonstrations, before training."""
    self_play: SelfPlay | bool = False
    """In a [game of two sides](../guides/multi-agent.md#self-play), train against the run's own
    earlier policies. `true` takes the defaults of `{every, pool, latest}`."""

    @field_validator("self_play", mode="before")
    @classmethod
    def _is_a_switch_or_a_section(cls, given: Any) -> Any:
        return given is not False and SelfPlay.model_validate({} if given is True else given)

    @field_validator("net_arch", mode="before")
    @classmethod
    def _is_a_list_or_two(cls, given: Any) -> Any:
        """Read it here, so that an error is about the form that was meant."""
        is_apart = isinstance(given, dict | NetArch)
        return NetArch.model_validate(given) if is_apart else _WIDTHS.validate_python(given)

    @model_validator(mode="after")
    def _memory_fits(self) -> Self:
        if self.memory and self.batch_size % self.sequence_length:
            raise self.refusal(
                "batch_size",
                f"{self.batch_size} steps are no whole number of sequences. Choose a multiple of "
                f"agent.sequence_length ({self.sequence_length}).",
            )
        if self.memory and self.imitate:
            raise self.refusal("imitate", "clones single steps, so it cannot teach agent.memory.")
        return self

    @property
    def widths(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the actor's hidden layers, and of the critic's."""
        arch = self.net_arch
        return (arch.pi, arch.vf) if isinstance(arch, NetArch) else (arch, arch)

    def trainer(
        self, spaces: "Spaces", experience: "Experience", seed: int, steps: int
    ) -> "Trainer":
        from rollyard.agents.ppo.multi_agent import MultiAgentTrainer
        from rollyard.agents.ppo.trainer import PPOTrainer

        kind = MultiAgentTrainer if spaces.agents else PPOTrainer
        return kind(self, spaces, experience, seed, steps)

    def policy(self, spaces: "Spaces", weights: "Arrays") -> "BatchPolicy":
        from rollyard.agents.ppo.policy import stored_policy

        return stored_policy(self, spaces, weights)

    def estimating_policy(self, spaces: "Spaces", weights: "Arrays") -> "Estimates":
        from rollyard.agents.ppo.networks import PPONetworks
        from rollyard.agents.ppo.policy import EstimatingPolicy

        return EstimatingPolicy(
            PPONetworks.stored(self, spaces, weights), weights, self.normalization(spaces).rewards
        )

    def steps_per_update(self) -> int:
        return self.n_steps

    def actor_mode(self) -> Literal["synchronous"]:
        return "synchronous"

    def explorer(self, spaces: "Spaces", weights: "Arrays", step: int) -> "BatchPolicy":
        from rollyard.agents.ppo.policy import stored_policy

        return stored_policy(self, spaces, weights, is_collecting=True)

    def plays_itself(self) -> bool:
        return bool(self.self_play)

    def normalization(self, spaces: "Spaces") -> Normalization:
        return Normalization(
            self.normalize_observations or spaces.wants_normalized_observations,
            self.normalize_rewards or spaces.wants_normalized_rewards,
        )

    def check(self, spaces: "Spaces", env_count: int) -> None:
        from rollyard.agents.nn.features import Features
        from rollyard.envs.joint_policy import policy_spaces
        from rollyard.envs.portable.seating import NO_SIDES

        features = [Features(own) for own in policy_spaces(spaces)]
        agents = max(len(own.spaces.shared_by) or 1 for own in features)
        if self.batch_size > (steps := self.n_steps * env_count * agents):
            raise InputError(
                f"agent.batch_size: {self.batch_size} is more than the {steps} steps in an update "
                f"(agent.n_steps times env.count{f', for {agents} agents' * (agents > 1)}). "
                "Lower it, or raise those."
            )
        if self.self_play and not (spaces.agents and spaces.agents.sides):
            reason = NO_SIDES if spaces.agents else "it needs a PettingZoo environment"
            raise InputError(f"agent.self_play: {reason}.")
        if self.imitate and spaces.agents:
            raise InputError("agent.imitate: demonstrations are for environments of one agent.")

    def check_demonstrations(self, are_given: bool) -> None:
        check_imitation(self.imitate, are_given)
        if are_given and not self.imitate:
            raise InputError(
                "agent.imitate: ppo learns from prefill.episodes and prefill.policy only by "
                "cloning them. Set agent.imitate=2000, say, or remove those keys."
            )

    def check_room_for(self, steps: int, spaces: "Spaces") -> None:
        from rollyard.agents.replay.demonstrations import require_room

        require_room(spaces, steps)

    def why_not_on(self, ranks: int) -> str | None:
        if self.batch_size % ranks:
            return f"{ranks} ranks cannot share agent.batch_size ({self.batch_size}) evenly."
        if self.memory and (sequences := self.batch_size // self.sequence_length) % ranks:
            return f"{ranks} ranks cannot share the {sequences} sequences of a minibatch evenly."
        return None

    def preload(self) -> None:
        import_quietly("rollyard.agents.ppo.multi_agent")

    def schedules(self, fraction: float) -> dict[str, float]:
        ends = {
            "learning_rate": (self.learning_rate, self.final_learning_rate),
            "clip_range": (self.clip_range, self.final_clip_range),
            "ent_coef": (self.ent_coef, self.final_ent_coef),
        }
        return {
            name: scheduled(schedule, *ends[name], fraction) for name, schedule in self.schedule
        }

    def search_space(self, steps: int) -> dict[str, Any]:
        """It leans to faster learning, since slow settings look safe throughout a short trial."""
        lengths = sorted({max(1, self.n_steps * n // 8) for n in (1, 2, 4, 8, 16)})
        return {
            "learning_rate": {"log": [self.learning_rate / 1.5, max(3e-3, 3 * self.learning_rate)]},
            "gamma": {"logit": [0.9, 0.999]},
            "gae_lambda": {"logit": [0.8, 0.99]},
            "clip_range": [0.1, 0.2, 0.3, 0.4],
            "ent_coef": {"log": [1e-4, 0.05]},
            "n_epochs": sorted({max(1, self.n_epochs * n // 2) for n in (1, 2, 4)}),
            "n_steps": [n for n in lengths if 2 * n <= steps] or lengths[:1],
            "batch_size": [self.batch_size * n for n in (1, 2, 4)],
        }

    def misfits(self, source: Self) -> list[str]:
        keys = [] if self.widths == source.widths else ["net_arch"]
        keys += ["activation", "share_features_extractor", "encoder", "memory"]
        keys += ["memory_size"] if source.memory else []
        keys += ["normalize_observations", "normalize_rewards"]
        return [key for key in keys if getattr(self, key) != getattr(source, key)]

    def why_inexact(self) -> str | None:
        from rollyard.agents.nn.network import why_keras_is_inexact

        return why_keras_is_inexact()
