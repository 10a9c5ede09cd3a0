"""Loads the policy of a snapshot."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rollyard.agents.capabilities import forcing
from rollyard.core import protocols
from rollyard.core.errors import EnvError, InputError, NonFiniteError
from rollyard.envs.spaces import Spaces
from rollyard.tasks.config.loading import validate
from rollyard.tasks.records.commits import Stored
from rollyard.tasks.records.manifests import WEIGHTS, Snapshot


def policy_of(
    snapshot: Stored[Snapshot], task: int | None = None, subpolicy: int | None = None
) -> protocols.BatchPolicy:
    """The snapshot's policy. It needs the agent installed, and imports nothing that is named."""
    config = validate(snapshot.manifest.config)
    spaces = Spaces.from_description(snapshot.manifest.spaces)
    for key, value in {"task": task, "subpolicy": subpolicy}.items():
        if value is not None and not config.evaluator:
            raise InputError(f"{key}: {config.agent.kind} has no master to choose.")
    policy = forcing(config.agent, subpolicy).policy(spaces, snapshot.arrays(WEIGHTS))
    if task is not None and isinstance(policy, protocols.MultiTaskPolicy):
        return policy.for_task(task)
    return policy


@dataclass(frozen=True)
class _Memory:
    arrays: protocols.Arrays


class Policy:
    """A trained policy that acts in its environment's own spaces. `load_policy` makes one."""

    def __init__(
        self,
        snapshot: Stored[Snapshot],
        deterministic: bool | None,
        seed: int | None,
        task: int | None = None,
        subpolicy: int | None = None,
    ) -> None:
        self._policy = policy_of(snapshot, task, subpolicy)
        self._spaces = Spaces.from_description(snapshot.manifest.spaces)
        as_evaluated: bool = snapshot.manifest.config["evaluate"]["deterministic"]
        self._deterministic = as_evaluated if deterministic is None else deterministic
        self._rng = np.random.default_rng(seed)
        self.observation_space = self._spaces.observation
        self.action_space = self._spaces.action

    def act(self, observation: Any, state: Any = None, action_mask: Any = None) -> tuple[Any, Any]:
        """The action for one observation, and the state to pass next; None starts an episode.

        `action_mask` is needed if training took masks from `action_masks()` or `info`. It is that
        mask or, if `env.action_mask` names parts, a dict of those masks by the same names.
        """
        spaces = self._spaces
        if spaces.mask and spaces.outside_masks:
            observation = observation, spaces.mask.read_outside(action_mask)
        elif action_mask is not None:
            raise InputError("Cannot act: this policy has no mask outside its observation.")
        try:
            batch = spaces.read([observation])
        except (EnvError, NonFiniteError) as error:
            raise InputError(f"Cannot act: {error}.") from None
        memory = self._policy.initial_state(1) if state is None else state.arrays
        chosen, memory = self._policy.act(batch, memory, self._rng, self._deterministic)
        return spaces.env_action(spaces.actions.to_env(chosen)[0]), _Memory(memory)
