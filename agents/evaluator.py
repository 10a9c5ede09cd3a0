"""The interface of an agent that is scored in its own way, after adapting to each task."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypedDict, TypeVar

from pydantic import Field

from rollyard.agents.config import AgentConfig
from rollyard.core.config import Section

if TYPE_CHECKING:
    from rollyard.core.protocols import Arrays, Episode
    from rollyard.core.seeds import Purpose
    from rollyard.envs.collector import Collector
    from rollyard.envs.player import EpisodeSpec
    from rollyard.envs.spaces import Spaces

Item = TypeVar("Item")
Result = TypeVar("Result")


class AdaptationConfig(Section):
    iterations: int = Field(default=10, ge=1, le=10_000)
    """The budget: a fresh master is trained for this many iterations, and then scored."""
    masters: int = Field(default=4, ge=1, le=1000)
    """How many fresh masters adapt to each task."""
    tasks: int = Field(default=16, ge=1, le=1000)
    """Of a larger family, only this many tasks are evaluated: the first."""


class TaskScore(TypedDict):
    """How the agent did on one task. The stored `TaskResult` describes the keys."""

    task: int
    frames: int
    mean_return: float | None
    curve: list[tuple[int, float]]
    subpolicies: list[float]


class Evaluated(NamedTuple):
    episodes: "list[Episode]"
    tasks: list[TaskScore]
    weights: "Arrays"
    """The weights that adapting has added. The snapshot holds them beside the trained ones."""


class EvaluationContext(Protocol):
    """The environments and processes that an `Evaluator` works with."""

    @property
    def spaces(self) -> "Spaces": ...

    @property
    def env_count(self) -> int:
        """The run's `env.count`."""

    def play(
        self, agent: AgentConfig, weights: "Arrays", specs: "Iterable[EpisodeSpec]"
    ) -> "list[Episode]":
        """Plays the episodes with the agent's frozen policy."""

    def collector(self, count: int, seed: int) -> "Collector":
        """Experience to adapt on, from `count` evaluation environments that are as new."""

    def never_pause(self) -> bool:
        """The `pause` to collect with, which also shows that the step is making progress."""

    def map(
        self,
        work: "Callable[[EvaluationContext, Arrays, Item], Result]",
        weights: "Arrays",
        items: Sequence[Item],
    ) -> Iterator[Result]:
        """`work(context, weights, item)` for each item, in order, on the step's ranks or nodes.

        `work` is pickled, and its result must not depend on the process that runs it. A result of
        arrays and plain values, in dicts, lists and tuples, is kept if the step is interrupted.
        """


class Evaluator(Protocol):
    def evaluate(
        self,
        context: EvaluationContext,
        weights: "Arrays",
        seed: int,
        purpose: "Purpose",
        count: int,
    ) -> Evaluated:
        """Adapts to the tasks, and plays `count` episodes that `seed` and `purpose` draw."""

    def adapt(
        self, context: EvaluationContext, weights: "Arrays", task: int, seed: int
    ) -> "Arrays":
        """The weights to add for a rollout of one task."""
