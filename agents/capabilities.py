"""What only some agents can do. An agent's config inherits from each capability that it has."""

import abc
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from rollyard.agents.config import AgentConfig
from rollyard.agents.evaluator import AdaptationConfig, Evaluator
from rollyard.core.errors import InputError

if TYPE_CHECKING:
    from rollyard.core.protocols import Arrays, BatchPolicy, Estimates, Experience
    from rollyard.envs.config import EnvConfig
    from rollyard.envs.spaces import Spaces


class TrainsOnRanks(abc.ABC):
    """Each MPI rank has a trainer, and `experience.communicator` keeps their weights equal."""

    @abc.abstractmethod
    def why_not_on(self, ranks: int) -> str | None:
        """The reason why these settings do not suit this many ranks, or None if they do."""


class LearnsFromActors(abc.ABC):
    """Other processes may step the environments, with weights that the trainer publishes."""

    @abc.abstractmethod
    def actor_mode(self) -> Literal["synchronous", "asynchronous"]:
        """An asynchronous agent can also learn from the steps of an older policy."""

    @abc.abstractmethod
    def explorer(self, spaces: "Spaces", weights: "Arrays", step: int) -> "BatchPolicy":
        """The policy that a trainer with these weights collects with, at that step of the run."""


class Workers(NamedTuple):
    """The processes and GPUs that the train step's `resources` ask for."""

    env_runners: int
    learners: int
    gpus: int


class StepsOwnEnvs(abc.ABC):
    """The agent builds and steps the training environments itself, on Ray."""

    @abc.abstractmethod
    def own_experience(
        self, env: "EnvConfig", spaces: "Spaces", step: int, workers: Workers
    ) -> "Experience":
        """The trainer's `experience`, in which it counts the steps and episodes that it takes."""

    def why_no_ranks(self) -> str:
        """The reason that a user is given when `train.resources.ranks` is refused."""
        return (
            "this agent steps its own environments, and cannot use ranks. "
            "Use train.resources.env_runners."
        )


class Adapts(abc.ABC):
    """The agent learns sub-policies for a family of tasks, and adapts to a task to be scored."""

    @abc.abstractmethod
    def evaluator(self, budget: AdaptationConfig) -> Evaluator: ...

    @abc.abstractmethod
    def forcing(self, subpolicy: int) -> Self:
        """The config whose policy acts with one sub-policy.

        Raises InputError if there is no such sub-policy. The message gives only the reason, and
        the caller adds the name of the key or argument.
        """


class Normalization(NamedTuple):
    """What an agent scales by the statistics of what it has seen."""

    observations: bool
    rewards: bool


class Normalizes(abc.ABC):
    """The agent says what it standardises, which `check` lists and a warm start must keep."""

    @abc.abstractmethod
    def normalization(self, spaces: "Spaces") -> Normalization: ...


class HasSchedules(abc.ABC):
    """Some settings change over the run, so a user who extends it is warned that they jump."""

    @abc.abstractmethod
    def schedules(self, fraction: float) -> dict[str, float]:
        """The values of those settings, by key, once `fraction` of the run is done."""


class GivesEstimates(abc.ABC):
    """A loaded policy has `probabilities` and `value`."""

    @abc.abstractmethod
    def estimating_policy(self, spaces: "Spaces", weights: "Arrays") -> "Estimates":
        """It acts as `policy` does."""


class TakesEncoder(abc.ABC):
    """`encoder` may name the user's features extractor, which is then checked and tracked."""

    encoder: str | None


class ChecksMachine(abc.ABC):
    """The agent needs something of the machine that trains it, such as memory."""

    @abc.abstractmethod
    def check_machine(self, spaces: "Spaces") -> None:
        """Raises InputError if this machine could not train with these settings."""


class Preloads(abc.ABC):
    """The agent's framework is slow to import, so that is done while other things start."""

    @abc.abstractmethod
    def preload(self) -> None:
        """Imports what training needs."""


class LearnsFromDemonstrations(abc.ABC):  # noqa: B024
    """The agent uses the episodes of `prefill.episodes` and `prefill.policy`. Others refuse them.

    They reach the trainer's `prefill`, unless it `TakesDemonstrations` apart.
    """

    def check_demonstrations(self, are_given: bool) -> None:  # noqa: B027
        """Raises InputError if these settings would leave them unused, or need some."""

    def check_room_for(self, steps: int, spaces: "Spaces") -> None:  # noqa: B027
        """Raises InputError if this machine could not hold so many steps of demonstrations."""


class UsesGoals(abc.ABC):
    """The agent may learn from other goals than an episode's own, as in hindsight replay."""

    @abc.abstractmethod
    def relabels_goals(self) -> bool:
        """If so, the environment is checked for it, and the trainer `RelabelsGoals`."""


class Tunable(abc.ABC):
    """The agent has a space of settings that `tune` searches unless it is given one."""

    @abc.abstractmethod
    def search_space(self, steps: int) -> dict[str, Any]:
        """As `search.space`, by the agent's own keys.

        Trials are first compared once each environment has taken `steps` to learn from.
        """

    def steps_before_learning(self) -> int:
        """The step of the run until which the agent only collects."""
        return 0


class StoresFramesOnce(abc.ABC):  # noqa: B024
    """The agent's replay shares the frames of a stack, so `Spaces.frame_stacks` is found out."""


class TakesMixedActions(abc.ABC):  # noqa: B024
    """The agent can act in a Dict or Tuple that has both discrete parts and Boxes."""


class TrainsSeveralAgents(abc.ABC):  # noqa: B024
    """The agent can play in a PettingZoo environment, whose `Spaces` have `agents`."""

    def plays_itself(self) -> bool:
        """Whether it trains against its own policies, and so needs opponents to be scored."""
        return False


def check_agent(agent: AgentConfig, spaces: "Spaces", env_count: int) -> None:
    """Raises InputError if the agent cannot work with that environment."""
    if spaces.agents and not isinstance(agent, TrainsSeveralAgents):
        raise InputError(
            f"agent.kind: {agent.kind} learns for a single agent, and this is a PettingZoo "
            f"environment of {len(spaces.agents.names)}. Choose ppo."
        )
    if spaces.choices and spaces.continuous and not isinstance(agent, TakesMixedActions):
        raise InputError(
            f"agent.kind: {agent.kind} cannot take actions that mix discrete and continuous parts, "
            f"as {spaces.action} does. Choose ppo, dreamer, tia or inverse."
        )
    agent.check(spaces, env_count)


def check_imitation(updates: int, are_given: bool) -> None:
    """Raises InputError if `agent.imitate` asks for updates, and there are no demonstrations."""
    if updates and not are_given:
        raise InputError(
            "agent.imitate: there is nothing to imitate. Set prefill.episodes or prefill.policy."
        )


def encoder_of(agent: AgentConfig) -> str | None:
    return agent.encoder if isinstance(agent, TakesEncoder) else None


def relabels_goals(agent: AgentConfig) -> bool:
    return isinstance(agent, UsesGoals) and agent.relabels_goals()


def plays_itself(agent: AgentConfig) -> bool:
    return isinstance(agent, TrainsSeveralAgents) and agent.plays_itself()


def preload(agent: AgentConfig) -> None:
    if isinstance(agent, Preloads):
        agent.preload()


def normalization_of(agent: AgentConfig, spaces: "Spaces") -> Normalization | None:
    """None if the agent does not say."""
    return agent.normalization(spaces) if isinstance(agent, Normalizes) else None


def forcing(agent: AgentConfig, subpolicy: int | None) -> AgentConfig:
    """The agent, held to a sub-policy if one is chosen."""
    if subpolicy is None or not isinstance(agent, Adapts):
        return agent
    try:
        return agent.forcing(subpolicy)
    except InputError as error:
        raise InputError(f"subpolicy: {error}") from None
