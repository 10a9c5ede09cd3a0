"""The `train.actors` section."""

import re
from typing import Any, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from rollyard.core.config import Section
from rollyard.tasks.config.placement import POOL_NAME, Resources

_VARIABLE = r"\$\{env:\w+\}"


class ActorsConfig(Section):
    count: int = Field(default=0, ge=0, le=256)
    """Rollout workers that share `env.count` evenly. With 0, the trainer steps them itself."""
    pool: str | None = Field(default=None, pattern=POOL_NAME)
    """The work pool that runs each as a job. By default, they are processes beside the trainer."""
    resources: Resources = Resources()
    """What each asks of that pool."""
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
        written = re.sub(_VARIABLE, "", given := given.strip())
        if re.search(r"://[^/]*:.+@|password=[^&]", written):
            raise ValueError("holds a password, and configs are stored. Write ${env:NAME} for it")
        if given and not re.match(rf"(rediss?|unix)://|{_VARIABLE}", given):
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
