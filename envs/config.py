"""The `env` section of a config."""

import math
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    PositiveInt,
    field_validator,
    model_serializer,
    model_validator,
)

from rollyard.core.config import HOUSEKEEPING, NamedSection, Section

Reduction: TypeAlias = Literal["last", "sum", "mean", "max", "min"]
BUILT_IN_METRICS = ("return", "length")
VERSION = 2
"""The version of the rules by which spaces are read and scaled. A run keeps the one it began with.

Under version 1 (stored formats 1 to 4) no action bound of 1e9 or more counts, every image is scaled
by its bounds, observations are standardised in float32 with their outliers, normalising
wrappers stay in, and `action_masks()` is obeyed only if `env.action_mask` names it.
"""


class MetricConfig(Section):
    reduce: Reduction = "last"
    """How the values of an episode's frames become one."""
    missing: float | None = None
    """The value of an episode that never reports the key."""

    @model_validator(mode="before")
    @classmethod
    def _from_short_form(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("missing"), bool):
            return given | {"missing": float(given["missing"])}
        return {"reduce": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _numbers_are_finite(self) -> Self:
        """Replaces `Section`'s rule to allow `inf`, the time to a goal that is never reached."""
        if self.missing is not None and math.isnan(self.missing):
            raise self.refusal("missing", "must be a number; got nan.")
        return self

    @model_serializer
    def _to_short_form(self) -> Any:
        """This form must stay, because a rollout's folder is named for a hash of it."""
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


def _by_dotted_key(given: Any, path: tuple[str, ...]) -> dict[str, Any]:
    """Flattens mappings and lists, less their nulls. Numbers, the keys of a Tuple, become text."""
    if isinstance(given, dict | list | tuple):
        items = given.items() if isinstance(given, dict) else enumerate(given)
        inner = (_by_dotted_key(value, (*path, str(key))) for key, value in items)
        return {key: value for flat in inner for key, value in flat.items()}
    return {} if given is None else {".".join(path): str(given) if type(given) is int else given}


class WrapperConfig(NamedSection):
    id: str
    """`module:callable`. It is given the environment and returns the wrapped one."""
    kwargs: dict[str, JsonValue] = {}
    """Further arguments for the callable."""


class EnvConfig(Section):
    id: str = Field(min_length=1)
    """A Gymnasium id, `module:Id-v0` to import that first, `module:callable`, or `dmc_...`. A
    callable may give a [PettingZoo environment](../guides/multi-agent.md)."""
    kwargs: dict[str, JsonValue] = {}
    """Arguments for the environment. `${env:NAME}` in a text is replaced where a step runs."""
    wrappers: tuple[WrapperConfig, ...] = ()
    """Wrappers, innermost first: each a `module:callable`, or `{id, kwargs}`."""
    count: int = Field(8, ge=1, le=4096)
    """How many environments train side by side."""
    batched: bool | None = None
    """Whether `id` gives one `VectorEnv` of `count` environments. By default, if it takes
    `num_envs`. For a Gymnasium id, `true` chooses its vector entry point."""
    action_repeat: PositiveInt = 1
    """Frames for which each action is held. Their rewards are added up."""
    time_limit: PositiveInt | None = None
    """Frames after which an episode is truncated, in place of a Gymnasium id's own limit."""
    action_mask: str | dict[str, str] | None = None
    """What is 1 for each allowed action: an observation key, `info.KEY` or `action_masks()`; or
    `{PART: KEY}` for Dict and Tuple actions. By default, `action_masks()` if it exists; `{}` for
    no mask."""
    ignore: tuple[str, ...] = ()
    """The observation keys (dotted, if nested) that the agent is not given, such as a text."""
    images: tuple[str, ...] | None = None
    """The observation keys that are images, in place of the guess; `[]` for none."""
    players: dict[str, str] = {}
    """With several agents: a fixed player for some, by name or by a pattern such as `prey_*`. It is
    a REF, a `module:callable`, an ONNX file or `random`."""
    opponents: tuple[str, ...] | None = None
    """Fixed players for a game of two sides. Each episode draws one, and the side that it plays."""
    sides: tuple[tuple[str, ...], tuple[str, ...]] | None = None
    """The agents or patterns of each side. By default, two agents, or two names with numbers."""
    pinned: Annotated[tuple[tuple[str, str], ...], HOUSEKEEPING] = ()
    """Set at a run's first start: each REF among the fixed players, with the URI that it meant."""
    parallel: Annotated[Literal["none", "thread", "process"], HOUSEKEEPING] = "none"
    """Step the environments one after another, in threads, or in subprocesses."""
    processes: Annotated[PositiveInt | None, HOUSEKEEPING] = None
    """The subprocesses of `parallel: process`. By default, one for each core if environments can
    safely share one, and otherwise one for each environment."""
    max_restarts: Annotated[int, HOUSEKEEPING] = Field(100, ge=0)
    """How often a step restarts subprocesses whose environments have crashed, before it fails."""
    python: Annotated[str | None, HOUSEKEEPING] = Field(None, min_length=1)
    """Another Python, 3.9 or newer with Gymnasium, to run the environment and its wrappers in."""
    single_instance: Annotated[bool | None, HOUSEKEEPING] = None
    """Never have two environments open at once. By default, if a second one fails to open."""
    metrics: Annotated[Metrics, HOUSEKEEPING] = {}
    """`info` keys to report per episode: a list, `key: sum`, or `key: {reduce, missing}`."""
    lives: str | None = Field(None, min_length=1)
    """The `info` key that counts a game's lives. Learning takes a lost life for a termination,
    while the episode and its score go on."""
    restore: Annotated[Literal["auto", "replay", "reset"], HOUSEKEEPING] = "auto"
    """How episodes in progress resume. `auto` uses `set_state` if it can, and replays if not."""
    replay_limit: Annotated[PositiveInt, HOUSEKEEPING] = 100_000
    """The most actions of one episode that are kept for replay. A longer one starts anew."""

    @property
    def player_names(self) -> list[str]:
        """The names of the fixed players, each once."""
        return sorted({*self.players.values(), *(self.opponents or ())})

    @field_validator("players", mode="before")
    @classmethod
    def _players_by_dotted_name(cls, given: Any) -> Any:
        return _by_dotted_key(given, ()) if isinstance(given, dict) else given

    @field_validator("sides", mode="before")
    @classmethod
    def _two_sides(cls, given: Any) -> Any:
        if not isinstance(given, list | tuple) or len(given) != 2:
            raise ValueError("must be two lists of agents, as in [[red_*], [blue_0, blue_1]]")
        return list(map(cls._keys_as_text, given))

    @field_validator("images", "ignore", "opponents", mode="before")
    @classmethod
    def _keys_as_text(cls, given: Any) -> Any:
        """Accepts numbers too, which are the keys of a Tuple."""
        keys = given if isinstance(given, list | tuple) else [given]
        return [str(key) if type(key) is int else key for key in keys]

    @field_validator("action_mask", mode="before")
    @classmethod
    def _masks_by_dotted_part(cls, given: Any) -> Any:
        found = _by_dotted_key(given, ())
        if not all(isinstance(key, str) and key for key in found.values()):
            raise ValueError(
                "must be a key, or a key for each masked part, as in {order: can_order}"
            )
        return found.get("", found)

    @field_validator("wrappers", mode="before")
    @classmethod
    def _one_wrapper(cls, given: Any) -> Any:
        return [given] if isinstance(given, str | dict) else given

    @model_validator(mode="after")
    def _fits_another_python(self) -> Self:
        if self.player_names and self.python:
            raise self.refusal(
                "python", "cannot run fixed players. Install the environment beside Rollyard."
            )
        if self.batched and self.python:
            raise self.refusal(
                "python", "cannot run a batched simulator. Install it beside Rollyard."
            )
        return self
