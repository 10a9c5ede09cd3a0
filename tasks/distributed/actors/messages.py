"""What a trainer and its actors say: a head of JSON, and a body of arrays. Neither can be code."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from rollyard.tasks.records.commits import File

AFTER_A_BATCH = 3
"""An actor that gets so many assignments has delivered: one brought a state, and one asked."""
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
    """The process."""
    holds: str | None
    """The tag of the batch after which its environments stand, if it has made one."""
    machine: dict[str, str]


class Assignment(Head):
    """Asks for one batch. With a body, it asks instead to go back to that state, and say hello.

    Going back may take long, and the policy would have gone stale meanwhile.
    """

    number: int = 0
    """The same again if the trainer could not tell whether Redis had taken it."""
    after: str = ""
    """The tag of that state."""
    length: int = Field(ge=1)
    version: int
    """From how many segments the policy has learned."""
    policy: File
    step: int
    """The run's, which exploration follows."""


class Sent(Head):
    """Its body is a `Batch`."""

    kind: Literal["batch"] = "batch"
    actor: int = Field(ge=0)
    session: Id
    sender: Id
    sequence: int = Field(ge=1)
    version: int

    @property
    def tag(self) -> str:
        return f"{self.sender}-{self.sequence}"


_FROM_AN_ACTOR: TypeAdapter[Hello | Sent] = TypeAdapter(
    Annotated[Hello | Sent, Field(discriminator="kind")]
)


def from_an_actor(fields: Mapping[bytes, bytes]) -> Hello | Sent:
    """Raises ValueError for anything else."""
    return _FROM_AN_ACTOR.validate_json(fields.get(b"head", b""))
