"""The trainer's knowledge of each actor, and that knowledge in a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rollyard.core.communicator import Communicator
from rollyard.core.protocols import Segment, State
from rollyard.envs.rank_collector import share_of
from rollyard.envs.restoring import blank_trace, extended
from rollyard.envs.spaces import Spaces
from rollyard.tasks.distributed.actors.messages import Assignment, Batch, Sent


class ReceivedBatch(NamedTuple):
    head: Sent
    batch: Batch
    segment: Segment


@dataclass
class ActorState:
    """One share of the environments, whichever process steps it."""

    state: State
    """A collector's, after the last batch that counted."""
    after: str = ""
    """That batch's tag."""
    machine: dict[str, str] = field(default_factory=dict)
    session: str | None = None
    holds: str | None = None
    """The tag of the batch after which the process of that session stands."""
    assignment: Assignment | None = None
    assignments: int = 0
    arrival: ReceivedBatch | None = None
    """A batch that waits for the other actors'."""
    malformed: int = 0
    stale: int = 0
    """Both count batches in a row."""

    def move_past(self, arrival: ReceivedBatch, replay_limit: int) -> None:
        head, batch, segment = arrival
        self.after, self.arrival = head.tag, None
        self.state = self.state | {
            **{key: getattr(batch, key) for key in ("started", "due", "memory", "lanes")},
            "observation": {name: leaf[-1].copy() for name, leaf in batch.following.items()},
            "tapes": extended(self.state["tapes"], segment, replay_limit),
            "segments": self.state["segments"] + 1,
        }


def blank_state(spaces: Spaces, count: int) -> State:
    """What `posts_from` needs of a collector that has not begun."""
    observation = {leaf.name: np.zeros((count, *leaf.shape), leaf.dtype) for leaf in spaces.leaves}
    lanes = [{"env": None}] * count
    return {"started": [0] * count, "lanes": lanes, "segments": 0, "observation": observation}


def between_episodes(parts: Sequence[State]) -> State:
    """Collectors' states as one, less the episodes in progress. Any arrangement can resume it."""
    started = [count for part in parts for count in part["started"]]
    return {
        "observation": {
            name: np.concatenate([part["observation"][name] for part in parts])
            for name in parts[0]["observation"]
        },
        "started": started,
        "due": list(range(len(started))),
        "lanes": [lane for part in parts for lane in part["lanes"]],
        "tapes": [blank_trace() for _ in started],
        "segments": max(part["segments"] for part in parts),
        **dict.fromkeys(["memory", "rng", "rows"]),
    }


def actor_states_from(state: State, count: int) -> list[ActorState]:
    if len(saved := state.get("actors", [])) == count:
        return [ActorState(**post) for post in saved]
    whole = between_episodes([state]) | {"step": 0, "episodes": 0, "outcomes": []}
    return [ActorState(share_of(whole, Communicator(index, count))) for index in range(count)]


def saved_actor_states(posts: Sequence[ActorState]) -> State:
    kept = [{"state": post.state, "after": post.after, "machine": post.machine} for post in posts]
    return between_episodes([post.state for post in posts]) | {"actors": kept}
