"""`RunConfig` and its sections: the config that the CLI, the Python API and the flows share.

Each field's docstring is its entry in docs/reference/configuration.md.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rollyard.agents.capabilities import (
    Adapts,
    LearnsFromActors,
    StepsOwnEnvs,
    TrainsOnRanks,
    plays_itself,
)
from rollyard.agents.config import AgentConfig, agent_config_class, agent_kinds
from rollyard.agents.evaluator import AdaptationConfig, Evaluator
from rollyard.core.config import HOUSEKEEPING, NamedSection, Section
from rollyard.core.errors import InputError, suggest
from rollyard.core.player_names import RANDOM
from rollyard.envs.config import BUILT_IN_METRICS, EnvConfig
from rollyard.tasks.config.merging import merged
from rollyard.tasks.config.placement import STEPS, ActorsConfig, JobsConfig, Placeable, Placement

MOST_EPISODES = 100_000


class PrefillConfig(Placeable):
    steps: NonNegativeInt = 1000
    """Frames of play before training, at random or by `policy`. They count towards `steps`."""
    episodes: str | None = None
    """Demonstrations: `minari:DATASET_ID`, or a folder or S3 prefix of `.npz` episodes. Random play
    only tops them up."""
    policy: str | None = None
    """Plays demonstrations in place of random play: a REF, a `module:callable` or an ONNX file."""

    @model_validator(mode="after")
    def _policy_plays(self) -> Self:
        if self.policy and not self.steps:
            raise self.refusal("steps", "must be above 0, or prefill.policy would play nothing.")
        return self


class HookConfig(NamedSection):
    id: str
    """`module:Class`."""
    kwargs: dict[str, JsonValue] = {}
    """Arguments for the class."""


class TrainConfig(Placeable):
    checkpoint_seconds: PositiveFloat = 60
    """Seconds of training between checkpoints. A kill loses at most this time and one update."""
    checkpoint_episodes: PositiveInt | None = None
    """If set, also checkpoint whenever the training episodes reach or pass a multiple of this."""
    keep: PositiveInt = 3
    """How many of the newest checkpoints are kept."""
    hooks: list[HookConfig] = []
    """Your [hooks](../guides/customizing.md#hooks), each `module:Class` or
    `{id: ..., kwargs: ...}`. This is a learning key."""
    actors: ActorsConfig = ActorsConfig()

    @field_validator("hooks", mode="before")
    @classmethod
    def _one_alone(cls, given: Any) -> Any:
        return [given] if isinstance(given, str | dict) else given


class EvaluateConfig(Placeable):
    every: PositiveInt | None = None
    """Steps in a round. By default, a tenth of `steps`."""
    episodes: int = Field(default=10, ge=1, le=MOST_EPISODES)
    """Episodes in each evaluation."""
    deterministic: bool = True
    """Take the most likely action instead of sampling; also in rollouts and `load_policy`."""
    metric: str = "return"
    """The metric that chooses the best snapshot: `return`, `length`, or a key of `env.metrics`."""
    goal: Literal["max", "min"] = "max"
    """Whether more of that metric is better, or less."""
    max_frames: PositiveInt | None = None
    """The most frames in an evaluation or rollout episode. By default the environment's time limit,
    else 10,000."""
    env: dict[str, JsonValue] = {}
    """Keys of `env` that differ in evaluations and rollouts."""
    adaptation: AdaptationConfig = AdaptationConfig()


class SnapshotConfig(Placeable):
    keep: PositiveInt = 5
    """How many of the newest snapshots are kept, besides the best."""
    every: PositiveInt | None = None
    """If set, the first snapshot at or after each multiple of this step is kept for good."""


class RolloutConfig(Placeable):
    episodes: int = Field(default=100, ge=1, le=MOST_EPISODES)
    """Episodes that give the final score. Every step of them is saved."""
    videos: NonNegativeInt = 1
    """How many of those episodes are filmed: the best, the worst, the median, then the first."""
    csv: bool = False
    """Also write `episodes.csv`, with a row for each episode, and `steps.csv`, for each step."""
    task: NonNegativeInt | None = None
    """For MLSH: adapt a fresh master to this task. By default, the snapshot's tasks take turns."""
    subpolicy: NonNegativeInt | None = None
    """For MLSH: have this sub-policy act throughout, with no master."""


class Target(Section):
    min: float | None = None
    max: float | None = None

    def is_met_by(self, mean: float) -> bool:
        return (self.min is None or mean >= self.min) and (self.max is None or mean <= self.max)

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if (bound := self.max if self.min is None else self.min) is None or not self.is_met_by(
            bound
        ):
            raise ValueError("needs a min or a max, and no min above its max")
        return self


class StopConfig(Section):
    at_step: PositiveInt | None = None
    """Stop training at this step, while schedules still span `steps`. Raise or remove it to go on
    as if the run had not stopped."""
    episodes: PositiveInt | None = None
    """Stop training after this many training episodes."""
    target_return: float | None = None
    """Stop training once an evaluation's mean return reaches this."""
    seconds: PositiveFloat | None = None
    """Stop training after this much training time, added up over all attempts."""
    metrics: dict[str, Target] = {}
    """Stop training once an evaluation's means meet all of these, as in `{success: {min: 0.9}}` or
    `{length: {max: 50}}`."""
    patience: PositiveInt | None = None
    """Stop training after this many evaluations in a row without a new best `evaluate.metric`."""


class TrackConfig(Section):
    mlflow: str | None = None
    """The URL of an [MLflow](../guides/tracking.md) server, which is sent the run as it goes."""
    experiment: str = Field(default="rollyard", min_length=1, max_length=256)
    """MLflow's experiment. It is created if it is missing."""

    @field_validator("mlflow")
    @classmethod
    def _plain_url(cls, given: str) -> str:
        """The message does not quote the URL, which may hold a secret."""
        if re.search("[@?]", given):
            raise ValueError(
                "cannot hold credentials or a query, as the URL is stored and shown. Set "
                "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"
            )
        server = given.partition("#")[0].rstrip("/")  # a browser's address names a page too
        if not re.fullmatch(r"https?://([\w.-]+|\[[\w:.]+\])(:\d{1,5})?(/\S*)?", server):
            raise ValueError("must be a server's URL, such as http://localhost:5000")
        return server


class RunConfig(Section):
    env: EnvConfig
    agent: SerializeAsAny[AgentConfig]
    steps: Annotated[int, HOUSEKEEPING] = Field(ge=1, le=10**12 - 10**9)
    """Simulator frames in training environments, prefill included. Raise it to extend a run."""
    seed: int = Field(0, ge=0, lt=2**64)
    """The seed that every random stream derives from."""
    init_from: str | None = None
    """A snapshot to start from, with its normalisers and critic. Copied at the first start."""
    stall_seconds: Annotated[PositiveFloat, HOUSEKEEPING] = Field(600, le=10**6)
    """A step that makes no progress for this long fails, and prints its stacks."""
    outage_seconds: Annotated[float, HOUSEKEEPING] = Field(120, ge=0)
    """How long a run waits for a store that has stopped answering."""
    prefill: PrefillConfig = PrefillConfig()
    train: Annotated[TrainConfig, HOUSEKEEPING] = TrainConfig()
    evaluate: Annotated[EvaluateConfig, HOUSEKEEPING] = Field(
        EvaluateConfig(), validate_default=True
    )
    snapshot: Annotated[SnapshotConfig, HOUSEKEEPING] = SnapshotConfig()
    rollout: Annotated[RolloutConfig, HOUSEKEEPING] = RolloutConfig()
    stop: Annotated[StopConfig, HOUSEKEEPING] = StopConfig()
    jobs: Annotated[JobsConfig, HOUSEKEEPING] = JobsConfig()
    track: Annotated[TrackConfig, HOUSEKEEPING] = TrackConfig()

    @property
    def round_steps(self) -> int:
        return self.evaluate.every or -(-self.steps // 10)

    @property
    def waits_for_evaluations(self) -> bool:
        """Whether the next round depends on the last one's score."""
        stop = self.stop
        is_judged = stop.target_return is not None or stop.metrics or stop.patience
        return bool(is_judged or self.train.hooks)

    @property
    def evaluation_env(self) -> EnvConfig:
        env = merged({"env": self.env.model_dump(mode="json")}, {"env": self.evaluate.env})
        return EnvConfig.model_validate(env["env"])

    @property
    def evaluator(self) -> Evaluator | None:
        """The agent's own way of being scored, if it has one."""
        agent = self.agent
        return agent.evaluator(self.evaluate.adaptation) if isinstance(agent, Adapts) else None

    @property
    def actor_mode(self) -> Literal["synchronous", "asynchronous"] | None:
        """None if the agent cannot learn from actors."""
        return self.agent.actor_mode() if isinstance(self.agent, LearnsFromActors) else None

    @property
    def max_lag(self) -> int:
        """By how many batches an actor's policy may be behind the trainer's."""
        actors = self.train.actors
        usual = 4 * actors.count if self.actor_mode == "asynchronous" else 0
        return usual if actors.max_lag is None else actors.max_lag

    def placements(self) -> list[Placement]:
        """Return the jobs that pools are asked for."""
        placements: dict[str, Placement] = {}
        for step in STEPS:
            section: Placeable = getattr(self, step)
            if section.pool:
                key = json.dumps([section.pool, section.resources.model_dump()], sort_keys=True)
                placement = Placement(section.pool, section.resources, [])
                placements.setdefault(key, placement).steps.append(step)
        actors = self.train.actors
        pooled = range(actors.count if actors.pool else 0)
        return [
            *placements.values(),
            *(Placement(str(actors.pool), actors.resources, [], index) for index in pooled),
        ]

    def ranks(self, step: str, pooled: bool) -> int | None:
        """Return a step's ranks on its pool, or off it. `--local` ignores those of a pool."""
        section: Placeable = getattr(self, step)
        is_shared = step != "snapshot"  # a snapshot is always written by one process
        return section.resources.ranks if is_shared and pooled == bool(section.pool) else None

    def rank_keys(self, steps: Iterable[str], pooled: bool) -> list[str]:
        return [f"{step}.resources.ranks" for step in steps if self.ranks(step, pooled)]

    def gpu_steps(self, steps: Iterable[str], pooled: bool) -> list[str]:
        """Return those of the steps that need a GPU. `--local` ignores those of a pool."""
        sections: dict[str, Placeable] = {step: getattr(self, step) for step in steps}
        return [s for s, own in sections.items() if own.resources.gpus and pooled == bool(own.pool)]

    def unplaced(self) -> dict[str, Any]:
        """Return the config without its placement, which cannot change a result."""
        where: dict[str, Any] = {step: set(Placeable.model_fields) for step in STEPS}
        where["train"].add("actors")
        return self.model_dump(mode="json", exclude={"jobs": True, **where})

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def _learning_keys(self, defaults: bool) -> Iterator[tuple[str, Any]]:
        yield from super()._learning_keys(defaults)
        if self.train.hooks:
            yield "train.hooks", [hook.model_dump(mode="json") for hook in self.train.hooks]

    @classmethod
    def _hint_for(cls, unknown: str) -> str:
        """Suggest the section of a key that is spelt right but stands at the top level."""
        agents = [("agent", agent_config_class(kind)) for kind in agent_kinds()]
        fields = [(name, field.annotation) for name, field in cls.model_fields.items()]
        if unknown in Placeable.model_fields:
            return f"Each step has its own. Did you mean train.{unknown}?"
        for name, section in [*agents, *fields]:
            if unknown in getattr(section, "model_fields", ()):
                return f"Did you mean {name}.{unknown}?"
        return super()._hint_for(unknown)

    @field_validator("agent", mode="before")
    @classmethod
    def _agent_of_its_kind(cls, given: Any) -> Any:
        if isinstance(given, AgentConfig):
            return given
        if not isinstance(given, dict):
            raise ValueError("must be a section; write agent.kind to choose the agent")
        kind, kinds = str(given.get("kind") or "").lower(), agent_kinds()
        if kind not in kinds:
            problem = f"unknown agent {given['kind']}." if kind else "is required."
            advice = " If it is another package's, install that here." if kind else ""
            raise cls.refusal("kind", f"{problem} {suggest(kind, kinds)}{advice}")
        return agent_config_class(kind).model_validate({**given, "kind": kind})

    @field_validator("evaluate")
    @classmethod
    def _self_play_has_opponents(
        cls, given: EvaluateConfig, info: ValidationInfo
    ) -> EvaluateConfig:
        """Unless it is given others, self-play is scored against a random player."""
        env, agent = info.data.get("env"), info.data.get("agent")
        if not (env and agent and plays_itself(agent)) or env.opponents is not None:
            return given
        usual: dict[str, Any] = {"opponents": [] if given.env.get("players") else [RANDOM]}
        own = {key: value for key, value in given.env.items() if value is not None}
        return given.model_copy(update={"env": usual | own})

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.steps <= self.prefill.steps:
            raise self.refusal(
                "steps",
                f"{self.steps} leaves nothing to train on, as it includes prefill.steps "
                f"({self.prefill.steps}). Raise it, or lower that.",
            )
        if self.stop.at_step and self.stop.at_step <= self.prefill.steps:
            raise self.refusal(
                "stop.at_step",
                f"must be above prefill.steps ({self.prefill.steps}), which it includes.",
            )
        try:
            metrics = [*BUILT_IN_METRICS, *self.evaluation_env.metrics]
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(["evaluate.env", *map(str, first["loc"])])
            raise self.refusal(key, first["msg"]) from None
        named = {f"stop.metrics.{name}": name for name in self.stop.metrics}
        for key, name in ({"evaluate.metric": self.evaluate.metric} | named).items():
            if name not in metrics:
                raise self.refusal(key, f"is not listed in env.metrics. {suggest(name, metrics)}")
        if (ranks := self.train.resources.ranks or 1) > 1:
            reason = _why_not_on(self.agent, ranks)
            if not reason and self.env.count % ranks:
                reason = f"{ranks} ranks cannot share env.count ({self.env.count}) evenly."
            if reason:
                raise self.refusal("train.resources.ranks", reason)
        for step, key in itertools.product(STEPS, ("env_runners", "learners")):
            is_set = getattr(getattr(self, step).resources, key) is not None
            is_shared = getattr(self, step).resources == self.train.resources  # as one job's are
            if is_set and not (isinstance(self.agent, StepsOwnEnvs) and is_shared):
                raise self.refusal(f"{step}.resources.{key}", "is for training RLlib's agents.")
        if self.env.count % (runners := self.train.resources.env_runners or 1):
            reason = f"{runners} env runners cannot share env.count ({self.env.count}) evenly."
            raise self.refusal("train.resources.env_runners", reason)
        if self.env.lives and isinstance(self.agent, StepsOwnEnvs):
            raise self.refusal("env.lives", f"{self.agent.kind} cannot use it. Set it to null.")
        for key in ("task", "subpolicy"):
            if getattr(self.rollout, key) is not None and not isinstance(self.agent, Adapts):
                raise self.refusal(f"rollout.{key}", f"{self.agent.kind} has no master to choose.")
        if self.rollout.subpolicy is not None and isinstance(self.agent, Adapts):
            try:
                self.agent.forcing(self.rollout.subpolicy)
            except InputError as error:
                raise self.refusal("rollout.subpolicy", str(error)) from None
        return self

    @model_validator(mode="after")
    def _actors_fit(self) -> Self:
        count, kind, mode = self.train.actors.count, self.agent.kind, self.actor_mode
        if not count:
            return self
        if mode is None:
            raise self.refusal("train.actors", f"{kind} cannot learn from actors. Remove the key.")
        if plays_itself(self.agent):
            reason = (
                "are not sent self-play's opponents. Use train.resources.ranks or env.parallel."
            )
            raise self.refusal("train.actors", reason)
        if self.train.resources.ranks:
            raise self.refusal("train.actors", "cannot stand beside train.resources.ranks.")
        if self.env.count % count:
            reason = f"{count} actors cannot share env.count ({self.env.count}) evenly."
            raise self.refusal("train.actors.count", reason)
        if self.max_lag and mode == "synchronous":
            reason = f"must be 0, as {kind} learns only from its current policy."
            raise self.refusal("train.actors.max_lag", reason)
        return self


def _why_not_on(agent: AgentConfig, ranks: int) -> str | None:
    if isinstance(agent, TrainsOnRanks):
        return agent.why_not_on(ranks)
    if isinstance(agent, StepsOwnEnvs):
        return agent.why_no_ranks()
    return f"{agent.kind} trains in one process, and cannot use {ranks} ranks. Remove the key."
