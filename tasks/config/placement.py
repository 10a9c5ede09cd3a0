"""The config's keys that say where steps and actors run: pools, resources and jobs."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeAlias, get_args

from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator, model_validator

from rollyard.core.config import HOUSEKEEPING, Section
from rollyard.core.errors import suggest
from rollyard.core.secret_detection import VARIABLE

Step: TypeAlias = Literal["prefill", "train", "evaluate", "snapshot", "rollout"]
STEPS: tuple[Step, ...] = get_args(Step)
POOL_NAME = r"^[A-Za-z0-9][\w.-]{0,62}$"
_TOLERATION_KEYS = ("key", "operator", "value", "effect", "tolerationSeconds")


def as_text(value: Any) -> Any:
    """Convert a YAML number or switch to text, which Kubernetes requires."""
    return str(value).lower() if isinstance(value, int | float) else value


class Resources(Section):
    cpus: PositiveFloat | None = None
    """Cores to reserve. For `train`, also the number of threads that learn, rounded up."""
    memory: str | None = None
    """Memory to reserve, and the most that the job may use, such as `4Gi` or `500 MB`."""
    gpus: NonNegativeInt = 0
    """NVIDIA GPUs. A step that asks for one and sees none fails."""
    ranks: int | None = Field(default=None, ge=1, le=4096)
    """MPI ranks that share the step's work. They start wherever the step runs."""
    nodes: int | None = Field(default=None, ge=1, le=1000)
    """Machines of an AzureML job, which form a Ray cluster."""
    env_runners: int | None = Field(default=None, ge=0, le=4096)
    """For RLlib: processes that share `env.count`. By default the trainer steps them itself."""
    learners: int | None = Field(default=None, ge=0, le=256)
    """For RLlib: processes that share each gradient step. By default the trainer takes it."""
    image: str | None = None
    """A container image, in place of the pool's own."""
    node_selector: dict[str, str] = {}
    """Labels that the node must have."""
    tolerations: tuple[dict[str, str | int], ...] = ()
    """Taints that the node may have, as Kubernetes writes them: `{key, operator, effect, ...}`."""

    @field_validator("memory")
    @classmethod
    def _quantity(cls, given: str) -> str:
        """Require a unit. To Kubernetes, `500m` would be half a byte and `4` four bytes."""
        found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([mgt])(i?)b?", given.strip().lower())
        if not found or not float(found[1]):
            raise ValueError(f"must be an amount with a unit, such as 4Gi or 500M; got {given!r}")
        return found[1] + found[2].upper() + found[3]

    @field_validator("node_selector", mode="before")
    @classmethod
    def _labels(cls, given: Any) -> Any:
        return {k: as_text(v) for k, v in given.items()} if isinstance(given, dict) else given

    @field_validator("tolerations", mode="before")
    @classmethod
    def _one_toleration(cls, given: Any) -> Any:
        tolerations = [given] if isinstance(given, dict) else given
        if not isinstance(tolerations, list | tuple):
            return given
        return [cls._toleration(one) if isinstance(one, dict) else one for one in tolerations]

    @staticmethod
    def _toleration(given: dict[str, Any]) -> dict[str, Any]:
        if unknown := set(map(str, given)) - set(_TOLERATION_KEYS):
            key = min(unknown)
            raise ValueError(f"unknown key {key}. {suggest(key, _TOLERATION_KEYS).rstrip('.')}")
        return {key: as_text(value) if key == "value" else value for key, value in given.items()}


class Placeable(Section):
    """The keys that every step's section has."""

    pool: Annotated[str | None, HOUSEKEEPING] = Field(default=None, pattern=POOL_NAME)
    """The work pool that runs this step. By default, the process that started the run."""
    resources: Annotated[Resources, HOUSEKEEPING] = Resources()
    """What the step asks of its pool. Steps with equal `pool` and `resources` share one job."""

    @classmethod
    def _hint_for(cls, unknown: str) -> str:
        if unknown in Resources.model_fields:
            return f"Did you mean resources.{unknown}?"
        return super()._hint_for(unknown)


class ActorsConfig(Section):
    count: int = Field(default=0, ge=0, le=256)
    """Rollout workers that share `env.count` evenly. With 0, the trainer steps them itself."""
    pool: str | None = Field(default=None, pattern=POOL_NAME)
    """The work pool that runs each actor as a job. By default, actors are processes beside the
    trainer."""
    resources: Resources = Resources()
    """The resources that each actor asks of that pool."""
    max_lag: NonNegativeInt | None = None
    """By how many batches a batch's policy may be behind the trainer's. 0 is synchronous, as PPO
    has to be. For the world models, four times `count` by default."""
    redis: str | None = None
    """A Redis URL, with `${env:NAME}` for its password or for all of it. By default, one is
    started."""
    logs: bool = False
    """Show all that the actors log and print, and not only their warnings."""

    @model_validator(mode="before")
    @classmethod
    def _is_a_section(cls, given: Any) -> Any:
        if isinstance(given, int):
            raise ValueError(f"is a section. Write train.actors.count={given}")
        return given

    @field_validator("redis")
    @classmethod
    def _no_password(cls, given: str) -> str | None:
        written = VARIABLE.sub("", given := given.strip())
        if re.search(r"://[^/]*:.+@|password=[^&]", written):
            raise ValueError("holds a password, and configs are stored. Write ${env:NAME} for it")
        if given and not re.match(rf"(rediss?|unix)://|{VARIABLE.pattern}", given):
            raise ValueError("must start with redis://, rediss:// or unix://")
        return given or None

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.max_lag and self.max_lag < self.count:
            reason = f"must be 0, or at least count ({self.count}): each has a batch under way."
            raise self.refusal("max_lag", reason)
        for key in ("ranks", "nodes", "env_runners", "learners"):
            if getattr(self.resources, key) is not None:
                raise self.refusal(f"resources.{key}", "an actor is one process. Raise count.")
        if self.model_fields_set and "count" not in self.model_fields_set:
            raise self.refusal("count", f"is required beside {min(self.model_fields_set)}.")
        return self


class JobsConfig(Section):
    start_seconds: PositiveFloat = 900
    """How long a job may take to start: to find a worker and a node, and to pull its image."""
    silence_seconds: float = Field(default=90, ge=10)
    """A job is given up, and replaced, within this time of its last heartbeat."""
    retries: NonNegativeInt = 3
    """How many lost jobs in a row are replaced although they committed nothing."""


@dataclass(frozen=True)
class Placement:
    """A job on a pool: the steps that share it, or one actor."""

    pool: str
    resources: Resources
    steps: list[Step]
    actor: int | None = None

    @property
    def key(self) -> str:
        """The section of the config that asks for the job."""
        return self.steps[0] if self.steps else "train.actors"
