"""What each level of the hierarchy learns from a segment."""

from dataclasses import replace

import numpy as np

from rollyard.agents.mlsh.ensemble import NOBODY, Ensemble, Rules
from rollyard.agents.mlsh.hierarchy import Hierarchy
from rollyard.agents.mlsh.networks import Members, MLSHNetworks
from rollyard.agents.nn.policy_gradient import advantages
from rollyard.agents.nn.sampling import as_judged
from rollyard.core.communicator import Communicator
from rollyard.core.protocols import Array, Arrays, Segment


class Masters:
    """A master's step is a choice, and its reward the plain sum of those until the next."""

    def __init__(
        self, design: MLSHNetworks, count: int, groups: Array, communicator: Communicator
    ) -> None:
        """`groups`: of this rank's environments, in ascending order."""
        self._design, self._groups, config = design, groups, design.config
        rules = Rules(
            config.master_learning_rate,
            config.master_n_epochs,
            config.master_n_minibatches,
            config.clip_range,
            config.master_ent_coef,
        )
        here = slice(groups[0], groups[-1] + 1)
        self.cohort = Ensemble("master", design.master, count, rules, communicator, here)

    def directing(self, hierarchy: Hierarchy, iteration: int) -> Hierarchy:
        return replace(
            hierarchy,
            masters=Members(self._design.master, self.cohort.parameters),
            groups=self._groups,
            iteration=iteration,
            noted=Hierarchy.noted,
        )

    def learn(
        self, segment: Segment, acted: Hierarchy, rng: np.random.Generator
    ) -> dict[str, float]:
        config, notes, time = self._design.config, segment["notes"], len(segment["reward"])
        starts = np.flatnonzero(_rows(notes["age"]) == 1)
        ends = np.append(starts[1:], segment["reward"].size) - 1
        group = self._groups[starts // time]
        inputs, _ = acted.inputs(_picked(segment["observation"], starts))
        following, _ = acted.inputs(_picked(segment["next_observation"], ends))
        value, next_value = (acted.masters.run("critic", group, x) for x in (inputs, following))
        advantage = advantages(  # all environments' choices, as one column
            np.add.reduceat(_rows(segment["reward"]), starts).astype(np.float32)[:, None],
            value,
            next_value,
            (_rows(segment["first"])[starts] | (starts % time == 0))[:, None],
            _rows(segment["terminated"])[ends, None],
            config.gamma,
            config.master_gae_lambda,
        )
        batch = {
            "inputs": inputs,
            "action": _rows(notes["subpolicy"])[starts, None],
            "advantage": advantage[:, 0],
            "target": (value + advantage)[:, 0],
        }
        # A choice that the master did not draw says nothing about its distribution.
        member = np.where(_rows(notes["sampled"])[starts], group, NOBODY)
        return self.cohort.learn(member, batch, rng)


class Subpolicies:
    """Each learns from the steps at which it acted. Values carry on across a switch."""

    def __init__(self, design: MLSHNetworks, communicator: Communicator) -> None:
        self._design, config = design, design.config
        rules = Rules(
            config.learning_rate,
            config.n_epochs,
            config.n_minibatches,
            config.clip_range,
            config.ent_coef,
        )
        everyone = slice(None)
        self.cohort = Ensemble(
            "subpolicy", design.subpolicy, config.num_subs, rules, communicator, everyone
        )

    def learn(
        self, segment: Segment, acted: Hierarchy, is_joint: Array, rng: np.random.Generator
    ) -> dict[str, float]:
        """From the environments for which `is_joint [env]` is true."""
        design, acting, first = self._design, segment["notes"]["subpolicy"], segment["first"]
        successor = acting.copy()
        successor[:-1] = np.where(first[1:], acting[:-1], acting[1:])
        observation = _picked(segment["observation"], slice(None))
        _, inputs = acted.inputs(observation)
        _, following = acted.inputs(_picked(segment["next_observation"], slice(None)))
        value, next_value = (
            acted.subpolicies.run("critic", _rows(member), x).reshape(acting.T.shape).T
            for member, x in ((acting, inputs), (successor, following))
        )
        advantage = advantages(
            segment["reward"].astype(np.float32),
            value,
            next_value,
            first,
            segment["terminated"],
            design.config.gamma,
            design.config.gae_lambda,
        )
        batch = {
            "inputs": inputs,
            **as_judged(design.spaces, observation, _rows(segment["action"])),
            "advantage": _rows(advantage),
            "target": _rows(value + advantage),
        }
        return self.cohort.learn(_rows(np.where(is_joint, acting, NOBODY)), batch, rng)


def _rows(array: Array) -> Array:
    """`[time, env, ...]` to `[row, ...]`, one environment after another."""
    return array.swapaxes(0, 1).reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def _picked(observation: Arrays, rows: Array | slice) -> Arrays:
    return {name: _rows(leaf)[rows] for name, leaf in observation.items()}
