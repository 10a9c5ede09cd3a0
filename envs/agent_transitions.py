"""Turns segments of joint steps into the transitions of single agents."""

from typing import Any

import numpy as np

from rollyard.core.protocols import Array, Arrays, Segment, State
from rollyard.envs.agents import shown
from rollyard.envs.collector import cut, joined
from rollyard.envs.joint_policy import AgentType
from rollyard.envs.portable.joint_env import ACTING, REWARD, STATE, TERMINATED, TRUNCATED


class AgentTransitions:
    """A transition runs from an agent's action to its next turn, or to its end.

    One that is still open at a segment's end is given with the segment in which it closes.
    """

    def __init__(self, agent_type: AgentType) -> None:
        self._type = agent_type
        self.open: State | None = None
        """The actions whose transitions are open. A checkpoint has to hold them."""

    def of(self, segment: Segment, notes: Arrays, learns: Array | bool = True) -> Segment | None:
        """Returns a segment `[row, 1]` that has one agent's steps after another's, or None.

        `notes [time, env, member, ...]` are the type's own. `learns [time, env, agent]` leaves out
        whole episodes of an agent. Observations hold `STATE` if the joint ones do.
        """
        places, following = self._type.places, segment["next_observation"]
        steps = self._actions(segment, notes, learns)
        time, env, member = steps["where"].T
        length = len(segment["first"])

        times = np.where(shown(following)[..., places], np.arange(length)[:, None, None], length)
        closing = np.minimum.accumulate(times[::-1])[::-1][np.maximum(time, 0), env, member]
        episodes = np.cumsum(segment["first"], axis=0)
        episode = np.where(time < 0, 0, episodes[time, env])
        goes_on = episodes[np.minimum(closing, length - 1), env] == episode  # unless it was dropped
        self.open = cut(steps, goes_on & (closing == length))
        self.open["where"][:, 0] = -1

        closed = np.flatnonzero(goes_on & (closing < length))
        if not len(closed):
            return None
        order = closed[np.lexsort((time[closed], member[closed], env[closed]))]
        steps, where = cut(steps, order), (closing[order], env[order], member[order])
        reward, terminated, truncated = (
            following[key][..., places][where] for key in (REWARD, TERMINATED, TRUNCATED)
        )
        owner = np.stack([*where[1:], episode[order]])
        is_last = (owner[:, :-1] != owner[:, 1:]).any(axis=0) | (terminated | truncated)[:-1]
        rows = {
            "observation": steps["observation"],
            "next_observation": self._observations(following, where),
            "action": steps["action"],
            "reward": reward,
            "first": np.append(True, is_last),
            "terminated": terminated,
            **({"notes": steps["notes"]} if notes else {}),
        }
        transitions: Segment = cut(rows, (slice(None), None))
        return transitions

    def _actions(self, segment: Segment, notes: Arrays, learns: Array | bool) -> dict[str, Any]:
        """Each action of the type's agents, with its `[time, env, member]`. Open ones have -1."""
        agent_type, observation = self._type, segment["observation"]
        where = time, env, member = np.nonzero(
            (observation[ACTING] & learns)[..., agent_type.places]
        )
        action = segment["action"][time[:, None], env[:, None], agent_type.columns[member]]
        steps = {
            "where": np.stack(where, axis=1),
            "observation": self._observations(observation, where),
            "action": action.astype(np.float32 if agent_type.spaces.continuous else np.int64),
            **({"notes": cut(notes, where)} if notes else {}),
        }
        return joined([self.open, steps], axis=0) if self.open else steps

    def _observations(self, joint: Arrays, where: tuple[Array, ...]) -> Arrays:
        state = {STATE: joint[STATE][where[:-1]]} if STATE in joint else {}
        return self._type.observations(joint, where) | state
