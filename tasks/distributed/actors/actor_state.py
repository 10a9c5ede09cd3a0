"""What the trainer knows of each actor, and how a checkpoint holds it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rollyard.core.communicator import Communicator
from rollyard.core.protocols import Segment, State
from rollyard.envs.collector import joined, share_of
from rollyard.envs.episode_restore import blank_trace, extended
from rollyard.envs.spaces import Spaces
from rollyard.tasks.distributed.actors.messages import Assignment, Batch, BatchHeader


class ReceivedBatch(NamedTuple):
    head: BatchHeader
    batch: Batch
    segment: Segment


@dataclass
class ActorState:
    """The state of one actor's share of the environments, which outlasts the actor's process."""

    state: State
    """The state of the actor's collector after the last accepted batch."""
    after: str = ""
    """The tag of the last accepted batch."""
    machine: dict[str, str] = field(default_factory=dict)
    session: str | None = None
    holds: str | None = None
    """The tag of the last batch that the session's process has made or gone back to."""
    assignment: Assignment | None = None
    assignments: int = 0
    arrival: ReceivedBatch | None = None
    """A batch that has arrived, and waits for the batches of the other actors."""
    malformed_in_a_row: int = 0
    stale_in_a_row: int = 0

    def accept_arrival(self, replay_limit: int) -> ReceivedBatch:
        """Moves the state past the batch that has arrived, and returns that batch."""
        assert self.arrival
        head, batch, segment = arrival = self.arrival
        self.after, self.arrival = head.tag, None
        self.state = self.state | {
            **{key: getattr(batch, key) for key in ("started", "due", "memory", "lanes", "calls")},
            "observation": {name: leaf[-1].copy() for name, leaf in batch.following.items()},
            "tapes": extended(self.state["tapes"], segment, replay_limit),
            "segments": self.state["segments"] + 1,
        }
        return arrival


def blank_state(spaces: Spaces, count: int) -> State:
    """As much of a new collector's state as `actor_states_from` needs."""
    observation, envs = spaces.zeros(count), [{"env": None}] * count
    counts = {"started": [0] * count, "segments": 0, "calls": 0}
    return counts | {"lanes": envs, "observation": observation}


def _between_episodes(parts: Sequence[State]) -> State:
    """Joins collectors' states without their episodes in progress, so any layout can resume it."""
    started = [count for part in parts for count in part["started"]]
    return {
        "observation": joined([part["observation"] for part in parts], axis=0),
        "started": started,
        "due": list(range(len(started))),
        "lanes": [env | {"call_frames": []} for part in parts for env in part["lanes"]],
        "calls": min(part.get("calls", 0) for part in parts),
        "tapes": [blank_trace() for _ in started],
        "segments": max(part["segments"] for part in parts),
        **dict.fromkeys(["memory", "rng", "rows"]),
    }


def actor_states_from(state: State, count: int) -> list[ActorState]:
    """Episodes in progress are kept only if the state was saved with as many actors."""
    if len(saved := state.get("actors", [])) == count:
        return [ActorState(**actor) for actor in saved]
    whole = _between_episodes([state]) | {"step": 0, "episodes": 0, "outcomes": []}
    return [ActorState(share_of(whole, Communicator(index, count))) for index in range(count)]


def saved_actor_states(actors: Sequence[ActorState]) -> State:
    """Only the joined state has the file accesses, where `take_accesses` removes them."""
    kept = []
    for actor in actors:
        envs = [{k: x for k, x in env.items() if k != "accesses"} for env in actor.state["lanes"]]
        state = actor.state | {"lanes": envs}
        kept.append({"state": state, "after": actor.after, "machine": actor.machine})
    return _between_episodes([actor.state for actor in actors]) | {"actors": kept}
