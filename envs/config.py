"""The `env` section of a config."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, PositiveInt, field_validator, model_validator

from rollyard.core.config import HOUSEKEEPING, Section
from rollyard.envs.metric_config import Metrics


class WrapperConfig(Section):
    id: str
    """`module:callable`. It is given the environment and returns the wrapped one."""
    kwargs: dict[str, JsonValue] = {}
    """Further arguments for the callable."""

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, given: Any) -> Any:
        return {"id": given} if isinstance(given, str) else given


class EnvConfig(Section):
    id: str = Field(min_length=1)
    """A Gymnasium id, `module:Id-v0` to import that first, `module:callable`, or `dmc_...`."""
    kwargs: dict[str, JsonValue] = {}
    """Arguments for the environment. `${env:NAME}` in a text is replaced where a step runs."""
    wrappers: tuple[WrapperConfig, ...] = ()
    """Wrappers, innermost first: each a `module:callable`, or `{id, kwargs}`."""
    count: int = Field(8, ge=1, le=4096)
    """How many environments train side by side."""
    action_repeat: PositiveInt = 1
    """Frames for which each action is held. Their rewards are added up."""
    time_limit: PositiveInt | None = None
    """Frames after which an episode is truncated, in place of a Gymnasium id's own limit."""
    action_mask: str | None = None
    """The observation key (dotted, if nested) that is 1 for each allowed action."""
    images: tuple[str, ...] | None = None
    """The observation keys that are images, in place of the guess; `[]` for none."""
    parallel: Annotated[Literal["none", "thread", "process"], HOUSEKEEPING] = "none"
    """Step the environments one after another, in threads, or in subprocesses."""
    python: Annotated[str | None, HOUSEKEEPING] = Field(None, min_length=1)
    """Another Python, 3.9 or newer with Gymnasium, to run the environment and its wrappers in."""
    metrics: Annotated[Metrics, HOUSEKEEPING] = {}
    """`info` keys to report per episode: a list, `key: sum`, or `key: {reduce, missing}`."""
    restore: Annotated[Literal["auto", "replay", "reset"], HOUSEKEEPING] = "auto"
    """How episodes in progress resume. `auto` uses `set_state` if it can, and replays if not."""
    replay_limit: Annotated[PositiveInt, HOUSEKEEPING] = 100_000
    """The most actions of one episode that are kept for replay. A longer one starts anew."""

    @field_validator("images", mode="before")
    @classmethod
    def _keys_as_text(cls, given: Any) -> Any:
        """A Tuple's keys are numbers."""
        keys = given if isinstance(given, list | tuple) else [given]
        return [str(key) if type(key) is int else key for key in keys]

    @field_validator("wrappers", mode="before")
    @classmethod
    def _one_wrapper(cls, given: Any) -> Any:
        return [given] if isinstance(given, str | dict) else given
