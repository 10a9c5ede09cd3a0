"""The messages between a trainer and its actors, and the checks that a batch must pass.

A message has a head of JSON and a body of arrays, so neither can be code.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired, TypeAlias

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, TypeAdapter
from safetensors import SafetensorError
from typing_extensions import TypedDict

from rollyard.core.errors import EnvError, NonFiniteError
from rollyard.core.protocols import Array, Arrays, BatchPolicy, Segment
from rollyard.envs.spaces import Spaces
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.commits import File

ASSIGNMENTS_AFTER_A_BATCH = 3
"""An actor's first assignment brings a state and its second asks for a batch, so by the third it
has delivered one."""
Id = Annotated[str, Field(pattern=r"^[0-9a-f]{12}$")]


class Head(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def fields(self, body: bytes = b"") -> dict[str, Any]:
        return {"head": self.model_dump_json(), "body": body}


class Hello(Head):
    """Opens a session: at an actor's start, and whenever a message may have been lost."""

    kind: Literal["hello"] = "hello"
    actor: int = Field(ge=0)
    session: Id
    sender: Id
    """The id of the actor's process."""
    holds: str | None
    """The tag of the last batch that the process has made or gone back to, if there is one."""
    machine: dict[str, str]


class Assignment(Head):
    """Asks for one batch, after the hooks' `calls` of the environments that its body lists.

    With a `state` in the body, it asks instead to go back to that state, which follows those calls,
    and say hello. Going back may take long, and the policy would have gone stale meanwhile.
    """

    number: int = 0
    """A number is sent twice if the trainer could not tell whether Redis had taken it."""
    after: str = ""
    """The tag of the last accepted batch, which is that of the state in the body."""
    length: int = Field(ge=1)
    version: int
    """The number of segments that the policy has learned from."""
    policy: File
    step: int
    """The run's step, on which exploration depends."""


class BatchHeader(Head):
    """The head of a message whose body is a `Batch`."""

    kind: Literal["batch"] = "batch"
    actor: int = Field(ge=0)
    session: Id
    sender: Id
    sequence: int = Field(ge=1)
    version: int

    @property
    def tag(self) -> str:
        return f"{self.sender}-{self.sequence}"


_ACTOR_HEAD: TypeAdapter[Hello | BatchHeader] = TypeAdapter(
    Annotated[Hello | BatchHeader, Field(discriminator="kind")]
)


def parse_actor_head(fields: Mapping[bytes, bytes]) -> Hello | BatchHeader:
    """Raises ValueError for a message that is neither of the two."""
    return _ACTOR_HEAD.validate_json(fields.get(b"head", b""))


_Layout: TypeAlias = dict[str, tuple[tuple[int, ...], Any]]
"""The shape and the type of each array, by name."""


class _Outcome(TypedDict):
    seed: int
    reward: float
    frames: int
    metrics: dict[str, float]


class _Accesses(TypedDict):
    read: dict[str, list[str]]
    recent: list[str]
    written: list[str]
    libraries: list[str]


class _EnvState(TypedDict):
    seed: int
    frames: int
    reward: float
    info: dict[str, Any]
    env: Any
    ended: bool
    call_frames: NotRequired[list[int]]
    lives: NotRequired[float | None]
    attributes: dict[str, int]
    draws_unseeded: bool
    accesses: NotRequired[_Accesses]
    restarts: NotRequired[int]


class Batch(BaseModel):
    """One actor's segment, with the state of its collector afterwards."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    following: dict[str, np.ndarray]
    """The segment's next observations `[time, env, ...]`."""
    starts: dict[str, np.ndarray]
    """The observations that do not follow from the step before, `[row, ...]`."""
    steps: dict[str, np.ndarray]
    """The segment's `action`, `reward`, `first` and `terminated`."""
    notes: dict[str, np.ndarray]
    frames: NonNegativeInt
    outcomes: list[_Outcome]
    # The collector's state afterwards, as far as the segment does not tell it:
    started: list[NonNegativeInt]
    due: list[NonNegativeInt]
    memory: dict[str, np.ndarray]
    lanes: list[_EnvState]
    """The state of each environment, under the key that checkpoints have for it."""
    calls: NonNegativeInt = 0
    """How many of the hooks' calls the environments have had."""
    inexact: list[str]
    """Why episodes had to start anew before this batch."""
    collect_seconds: NonNegativeFloat
    transfer_seconds: NonNegativeFloat


def pack_batch(segment: Segment, **rest: Any) -> bytes:
    """The body of a `Batch`. It holds each observation only once."""
    fresh = _fresh(segment["first"])
    return array_trees.pack(
        {
            "following": segment["next_observation"],
            "starts": {name: leaf[fresh] for name, leaf in segment["observation"].items()},
            "steps": {key: segment[key] for key in ("action", "reward", "first", "terminated")},
            "notes": segment.get("notes", {}),
            **rest,
        }
    )


def unpack_batch(
    body: bytes, spaces: Spaces, policy: BatchPolicy, shape: tuple[int, int]
) -> tuple[Batch, Segment]:
    """Raises ValueError unless the policy could have made the batch in `[time, env]` steps."""
    try:
        batch = Batch.model_validate(array_trees.unpack(body))
        _check(batch, spaces, policy, shape)
        return batch, _segment(batch)
    except (SafetensorError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it cannot be read ({type(error).__name__})") from None
    except (EnvError, NonFiniteError) as error:
        raise ValueError(str(error)) from None


def _segment(batch: Batch) -> Segment:
    steps, observation = batch.steps, {}
    for name, following in batch.following.items():
        observation[name] = leaf = np.roll(following, 1, axis=0)
        leaf[_fresh(steps["first"])] = batch.starts[name]
    segment = Segment(
        observation=observation,
        next_observation=batch.following,
        action=steps["action"],
        reward=steps["reward"],
        first=steps["first"],
        terminated=steps["terminated"],
    )
    if batch.notes:
        segment["notes"] = batch.notes
    return segment


def _fresh(first: Array) -> Array:
    fresh = first.copy()
    fresh[0] = True
    return fresh


def _check(batch: Batch, spaces: Spaces, policy: BatchPolicy, shape: tuple[int, int]) -> None:
    actions, num_envs, memory = spaces.actions, shape[1], policy.initial_state(1)
    steps: _Layout = {"reward": ((), np.floating), "first": ((), bool), "terminated": ((), bool)}
    steps["action"] = ((actions.width,), np.floating if spaces.continuous else np.integer)
    _require_layout(batch.steps, shape, steps)
    leaves: _Layout = {leaf.name: (leaf.shape, leaf.dtype) for leaf in spaces.leaves}
    _require_layout(batch.following, shape, leaves)
    _require_layout(batch.starts, (int(_fresh(batch.steps["first"]).sum()),), leaves)
    remembered: _Layout = {name: (array.shape[1:], np.generic) for name, array in memory.items()}
    _require_layout(batch.memory, (num_envs,), remembered)
    noted = {name: remembered[name] for name in getattr(policy, "noted", ())}
    _require_layout(batch.notes, shape, noted)
    for leaf in spaces.leaves:
        leaf.checked(batch.following[leaf.name].reshape(shape[0] * num_envs, *leaf.shape))
        leaf.checked(batch.starts[leaf.name])
    action = batch.steps["action"]
    if not (np.isfinite(batch.steps["reward"]).all() and np.isfinite(action).all()):
        raise ValueError("a reward or an action is not finite")
    if not actions.exist(action):
        raise ValueError("an action is outside its space")
    lengths = {len(batch.started), len(batch.lanes)}
    if lengths != {num_envs} or max(batch.due, default=0) >= num_envs:
        raise ValueError(f"its state is not that of {num_envs} environments")


def _require_layout(arrays: Arrays, leading: tuple[int, ...], layout: _Layout) -> None:
    if arrays.keys() != layout.keys():
        raise ValueError(f"it does not hold exactly {', '.join(layout) or 'nothing more'}")
    for name, (shape, kind) in layout.items():
        array = arrays[name]
        if array.shape != leading + shape or not np.issubdtype(array.dtype, kind):
            raise ValueError(f"its {name} is {array.dtype}{list(array.shape)}")
