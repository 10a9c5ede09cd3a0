"""Loads the policy of a snapshot."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from rollyard.agents.capabilities import GivesEstimates, forcing
from rollyard.core import protocols
from rollyard.core.errors import EnvError, InputError, NonFiniteError
from rollyard.envs.spaces import Spaces
from rollyard.tasks.config.loading import validate
from rollyard.tasks.evaluation.joint_observations import JointObservations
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
        version: int | None = None,
    ) -> None:
        manifest = snapshot.manifest
        self._spaces = Spaces.from_description(manifest.spaces)
        self._agent = agent = validate(manifest.config).agent
        self._estimates: protocols.Estimates | None = None
        is_plain = task is None and subpolicy is None and not self._spaces.agents
        if isinstance(agent, GivesEstimates) and is_plain:
            self._estimates = agent.estimating_policy(self._spaces, snapshot.arrays(WEIGHTS))
        self._policy = self._estimates or policy_of(snapshot, task, subpolicy)
        as_evaluated: bool = manifest.config["evaluate"]["deterministic"]
        self._deterministic = as_evaluated if deterministic is None else deterministic
        self._rng = np.random.default_rng(seed)
        self.observation_space = self._spaces.observation
        self.action_space = self._spaces.action
        self.run, self.step = manifest.run, manifest.step
        self.weights_sha256 = manifest.files[WEIGHTS].sha256
        self.version = version
        """Its number in the registry, if it was loaded as a model's version."""

    def act(self, observation: Any, state: Any = None, action_mask: Any = None) -> tuple[Any, Any]:
        """The action for one observation, and the state to pass next; None starts an episode.

        `action_mask` is needed if training took masks from `action_masks()` or `info`. It is that
        mask or, if `env.action_mask` names parts, a dict of those masks by the same names.

        With several agents, the observation, the masks and the action are dicts by agent, as in
        PettingZoo. They hold only the agents that have to act.
        """
        [action], state = self.act_batch([observation], state, [action_mask])
        return action, state

    def act_batch(
        self,
        observations: Any,
        state: Any = None,
        action_masks: Sequence[Any] | None = None,
        episode_starts: Sequence[bool] | None = None,
    ) -> tuple[Any, Any]:
        """`act` for a list of observations, or for a batch as a Gymnasium `VectorEnv` gives it.

        The actions have the same form. Where `episode_starts` is true, the state starts anew.
        """
        is_list, space = isinstance(observations, list), self.action_space
        rows = observations if is_list else self._rows_of(observations)
        masks = [None] * len(rows) if action_masks is None else action_masks
        starts = np.zeros(len(rows), bool) if episode_starts is None else np.ravel(episode_starts)
        if not len(masks) == len(starts) == len(rows) > 0:
            raise InputError(
                f"Cannot act on {len(rows)} observations: there must be at least one, and as many "
                "action_masks and episode_starts."
            )
        batch, memory = self._read(rows, state, masks)
        for key, blank in self._policy.initial_state(len(rows)).items() if starts.any() else ():
            memory[key] = np.where(starts.reshape(-1, *[1] * (blank.ndim - 1)), blank, memory[key])
        actions, state = self._act(batch, memory)
        if is_list and self._spaces.agents:
            pairs = zip(actions, rows, strict=True)
            return [{agent: joint[str(agent)] for agent in row} for joint, row in pairs], state
        if is_list:
            return actions, state
        return concatenate(space, actions, create_empty_array(space, len(rows))), state

    def probabilities(
        self, observation: Any, state: Any = None, action_mask: Any = None
    ) -> protocols.Array:
        """The chance that sampling takes each action: `[option]` for a Discrete.

        For other actions it is `[part, option]`, of their discrete parts, and padded with zeros.
        """
        estimates = self._required_estimates()
        if not self._spaces.choices:
            raise InputError(f"{self.action_space} is continuous, so no action has a probability.")
        [found] = estimates.probabilities(*self._read([observation], state, [action_mask]))
        return np.asarray(found[0] if isinstance(self.action_space, Discrete) else found)

    def value(self, observation: Any, state: Any = None, action_mask: Any = None) -> float:
        """The critic's estimate of the discounted return, in the units of the reward."""
        estimates = self._required_estimates()
        return float(estimates.values(*self._read([observation], state, [action_mask]))[0])

    def _act(self, batch: protocols.Arrays, memory: protocols.Arrays) -> tuple[list[Any], _Memory]:
        chosen, memory = self._policy.act(batch, memory, self._rng, self._deterministic)
        spaces = self._spaces
        return list(map(spaces.env_action, spaces.actions.to_env(chosen))), _Memory(memory)

    def _read(
        self, observations: Sequence[Any], state: Any, masks: Sequence[Any]
    ) -> tuple[protocols.Arrays, protocols.Arrays]:
        spaces, count = self._spaces, len(observations)
        if spaces.agents:
            observations = list(map(self._joint_observation, observations, masks))
        elif spaces.mask and spaces.outside_masks:
            observations = list(
                zip(observations, map(spaces.mask.read_outside, masks), strict=True)
            )
        elif any(mask is not None for mask in masks):
            raise InputError("Cannot act: this policy has no mask outside its observation.")
        try:
            batch = spaces.read(observations)
        except (EnvError, NonFiniteError) as error:
            raise InputError(f"Cannot act: {error}.") from None
        memory = self._policy.initial_state(count) if state is None else dict(state.arrays)
        if any(len(rows) != count for rows in memory.values()):
            raise InputError(f"Cannot act: the state is not that of {count} observations.")
        return batch, memory

    @functools.cached_property
    def _joint_observation(self) -> JointObservations:
        return JointObservations(self._spaces)

    def _rows_of(self, batch: Any) -> list[Any]:
        try:
            return list(iterate(batch_space(self.observation_space), batch))
        except (TypeError, LookupError, ValueError) as error:
            space = self.observation_space
            raise InputError(f"Cannot act: this is no batch of {space} ({error}).") from None

    def _required_estimates(self) -> protocols.Estimates:
        if self._estimates is None:
            whose = "several agents" if self._spaces.agents else self._agent.kind
            raise InputError(f"A policy of {whose} gives no probabilities or values.")
        return self._estimates
