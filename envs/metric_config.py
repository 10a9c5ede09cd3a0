"""`env.metrics`: which `info` keys are reported, and how each becomes one number an episode."""

import math
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, BeforeValidator, model_serializer, model_validator

from rollyard.core.config import Section

Reduction: TypeAlias = Literal["last", "sum", "mean", "max", "min"]
BUILT_IN_METRICS = ("return", "length")


class MetricConfig(Section):
    reduce: Reduction = "last"
    """How the values of an episode's frames become one."""
    missing: float | None = None
    """The value of an episode that never reports the key."""

    @model_validator(mode="before")
    @classmethod
    def _as_people_write_it(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("missing"), bool):
            return given | {"missing": float(given["missing"])}
        return {"reduce": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _numbers_are_finite(self) -> Self:
        """In place of `Section`'s rule: the time to a goal that is never reached is `inf`."""
        if self.missing is not None and math.isnan(self.missing):
            raise self.refusal("missing", "must be a number; got nan.")
        return self

    @model_serializer
    def _in_short(self) -> Any:
        """A rollout's folder is named for a hash of this form."""
        return self.reduce if self.missing is None else dict(self)


def _by_name(given: Any) -> Any:
    if isinstance(given, str):
        given = [given]
    if isinstance(given, list | tuple) and all(isinstance(name, str) for name in given):
        return dict.fromkeys(given, "last")
    return given


def _require_new_names(metrics: dict[str, MetricConfig]) -> dict[str, MetricConfig]:
    if taken := sorted(metrics.keys() & BUILT_IN_METRICS):
        raise ValueError(f"{taken[0]} is always reported; give yours another info key")
    return metrics


Metrics: TypeAlias = Annotated[
    dict[str, MetricConfig], BeforeValidator(_by_name), AfterValidator(_require_new_names)
]
