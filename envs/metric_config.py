"""`env.metrics`: which `info` keys are reported, and how each becomes one number an episode."""

from typing import Annotated, Any, Literal, TypeAlias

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
    def _reduction_alone(cls, given: Any) -> Any:
        return {"reduce": given} if isinstance(given, str) else given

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
