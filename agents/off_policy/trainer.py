"""The off-policy loop: collect a few steps into the replay, then make the updates that are due."""

import math
from collections.abc import Callable

import keras
import numpy as np

from rollyard.agents.nn import backend
from rollyard.agents.nn.optimizers import Moments
from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.agents.nn.sgd import Batch
from rollyard.agents.nn.user_encoder import UserEncoder
from rollyard.agents.off_policy.config import HAS_LEARNED, USUAL_BURST, OffPolicyConfig
from rollyard.agents.off_policy.imitation import Clone, cloned
from rollyard.agents.off_policy.learner import OffPolicyState
from rollyard.agents.off_policy.scaling import Inputs, Scaling
from rollyard.agents.replay.buffer import Replay, episode_rows, row_bytes, row_layout
from rollyard.agents.replay.demonstrations import Demonstrations
from rollyard.agents.replay.hindsight import sample_hindsight, with_both_goals
from rollyard.agents.replay.stacked import StackedReplay
from rollyard.agents.replay.transitions import Transitions, interleaved, sample_transitions
from rollyard.core.errors import NonFiniteError
from rollyard.core.protocols import (
    Array,
    Arrays,
    BatchPolicy,
    ComputeOutcomes,
    Experience,
    Pause,
    Segment,
    State,
)
from rollyard.core.seeds import generator
from rollyard.envs.goals import ACHIEVED
from rollyard.envs.spaces import Spaces

_TRANSITIONS_PER_ROW = 200  # of the curves
_CALL_BYTES = 16 * 2**20  # of the rows that are sampled for one compiled call


class OffPolicyTrainer:
    """Its work is laid out by the counts of transitions and updates, so a pause changes nothing."""

    keeps_demonstrations = True
    compute_outcomes: ComputeOutcomes

    def __init__(
        self, config: OffPolicyConfig, spaces: Spaces, experience: Experience, seed: int, steps: int
    ) -> None:
        config.check_machine(spaces)
        self._config, self._spaces, self._experience = config, spaces, experience
        self._seed, self._steps = seed, steps
        normalized = config.normalization(spaces)
        inputs = Inputs.blank(
            spaces, normalized.observations, UserEncoder.built(config.encoder, spaces)
        )
        gamma = config.gamma if normalized.rewards else None
        self._scaling = Scaling(inputs, gamma, experience.count)
        self._learner = learner = config.learner(inputs)
        self._state = backend.to_device(learner.initial_state(learner.initial_weights(seed)))
        self._exploration = config.exploration(experience.step / steps)
        self.replay = StackedReplay(spaces, config.buffer_size)
        self._demonstrations = Demonstrations(spaces)
        self._clone: Clone | None = None

        self._length, self._updates_per_burst = config.burst(experience.count)
        self._steps_per_burst = self._length * experience.count
        batch_bytes = 2 * config.batch_size * row_bytes(row_layout(spaces))
        most = min(USUAL_BURST, max(1, _CALL_BYTES // batch_bytes))
        # All calls have one size, to be compiled once. A remainder waits for the next burst.
        calls = math.ceil(self._updates_per_burst / most)
        self._updates_per_call = self._updates_per_burst // calls

        self._collected_to = experience.step  # where the last whole segment ended
        self._collected = 0  # transitions since `learning_starts`
        self._updates = 0
        self._has_learned = False  # in this run, or in the one that it started warm from
        self._unreported = _TRANSITIONS_PER_ROW  # transitions; the first burst has a row of its own
        self._totals = np.zeros((2, len(learner.terms)))  # the `Terms` since the last row

    def advance(self, pause: Pause) -> dict[str, float] | None:
        while True:
            due = self._collected * self._updates_per_burst // self._steps_per_burst
            if self._updates + self._updates_per_call <= due:
                if pause():
                    return None
                self._learn()
            elif self._updates and self._unreported >= _TRANSITIONS_PER_ROW:
                return self._take_metrics()
            elif segment := self._experience.collect(self._explorer(), self._length, pause):
                self._add(segment)
            else:
                return None

    @property
    def burst_updates(self) -> int:
        return int(self._totals[1].max())

    def policy(self) -> BatchPolicy:
        if self._acting_clone():
            return self._config.policy(self._spaces, self.weights())
        weights = self._learner.weights(self._state, self._learner.acting)
        return self._config.policy_on(self._scaling.inputs, weights | self._exploration)

    def weights(self) -> Arrays:
        clone = self._acting_clone()
        schedule = self._exploration | {HAS_LEARNED: np.array(self._has_learned, np.float32)}
        return (clone.weights if clone else self._learned_weights()) | schedule

    def state(self) -> State:
        current: OffPolicyState = backend.to_host(self._state)
        return {
            "moments": {group: moments._asdict() for group, moments in current.moments.items()},
            "target": current.target,
            "replay": self.replay.state(),
            "scaling": self._scaling.state(),
            "counts": [self._collected_to, self._collected, self._updates, self._unreported],
            "totals": self._totals,
            "clone": self._clone.weights if self._clone else None,
            "learned": self._learned_weights() if self._acting_clone() else None,
        }

    def load(self, weights: Arrays, state: State | None) -> None:
        learned = (state and state["learned"]) or weights
        self._scaling.load(learned, state and state["scaling"])
        current = self._learner.initial_state(learned)
        self._exploration = {name: weights[name] for name in self._exploration}
        self._has_learned = bool(weights[HAS_LEARNED])
        if state is not None:
            moments = {group: Moments(**saved) for group, saved in state["moments"].items()}
            current = OffPolicyState(current.vectors, moments, state["target"])
            self.replay.load(state["replay"])
            self._collected_to, self._collected, self._updates, self._unreported = state["counts"]
            self._totals = state["totals"]
            self._clone = state["clone"] and Clone(self._config, self._spaces, state["clone"])
        self._state = backend.to_device(current)

    def prefill(self, episode: Arrays) -> None:
        self.replay.add_episode(episode_rows(self._spaces, episode))
        self._scaling.prefill(episode | self._as_learned(episode))

    def add_demonstration(self, episode: Arrays) -> None:
        self._demonstrations.add(episode)
        self._scaling.prefill(episode | self._as_learned(episode), is_demonstration=True)

    def imitate(self, on_update: Callable[[], None]) -> None:
        if updates := self._config.imitate:
            inputs, shown = self._scaling.inputs, self._demonstrations
            self._state = cloned(
                self._learner, self._state, inputs, shown, updates, self._seed, on_update
            )
            self._has_learned = True
            self._clone = Clone(self._config, self._spaces, self.weights())

    def _acting_clone(self) -> Clone | None:
        return self._clone if self._clone and self._updates < self._clone.warm_up else None

    def _learned_weights(self) -> Arrays:
        learned = self._learner.weights(self._state, self._learner.layouts)
        if broken := [name for name, x in learned.items() if not np.isfinite(x).all()]:
            raise self._non_finite(broken[:1])
        return learned | self._scaling.weights()

    def _as_learned(self, observation: Arrays) -> Arrays:
        """Return the observations that the statistics have to cover."""
        leaves = {leaf.name: observation[leaf.name] for leaf in self._spaces.leaves}
        return with_both_goals(leaves) if self._config.her else leaves

    def _explorer(self) -> BatchPolicy:
        is_random = self._config.acts_at_random(self._collected_to, self._has_learned)
        return RandomPolicy(self._spaces) if is_random else self.policy()

    def _add(self, segment: Segment) -> None:
        self.replay.add_segment(segment)
        self._scaling.observe({**segment, "observation": self._as_learned(segment["observation"])})
        self._collected_to = self._experience.step
        self._exploration = self._config.exploration(self._collected_to / self._steps)
        if self._collected_to > self._config.learning_starts:
            self._collected += segment["reward"].size
            self._unreported += segment["reward"].size

    def _learn(self) -> None:
        """Make the updates of one compiled call."""
        rng = generator(self._seed, "update", self._updates)
        transitions = self._sample(rng, self._updates_per_call * self._config.batch_size)
        if self._config.her and not self._updates:
            reached = self.compute_outcomes(*[transitions.next_observation[ACHIEVED][:1]] * 2)
            self._scaling.expect_goal(reached.reward.item(), bool(np.any(reached.terminated)))
        batches = keras.tree.map_structure(
            lambda x: x.reshape(self._updates_per_call, self._config.batch_size, *x.shape[1:]),
            self._batch(transitions, rng),
        )
        scalars = {
            "learning_rate": np.array(self._schedules()["learning_rate"], np.float32),
            "reward_scale": np.array(self._scaling.reward_scale, np.float32),
        }
        state, terms = self._learner.update(self._state, batches, self._target_rates(), scalars)
        totals = self._totals + np.array([np.asarray(x) for x in terms])
        if not (is_finite := np.isfinite(totals[0])).all():
            raise self._non_finite(np.array(self._learner.terms)[~is_finite].tolist())
        self._state, self._totals, self._has_learned = state, totals, True
        self._updates += self._updates_per_call
        if self._clone and self._updates >= self._clone.end:
            self._clone = None

    def _sample(self, rng: np.random.Generator, count: int) -> Transitions:
        """Half of every batch is from the demonstrations, as in RLPD (Ball et al., 2023)."""
        n_steps, gamma = self._config.n_steps, self._config.gamma

        def sample(replay: Replay, count: int) -> Transitions:
            if self._config.her:
                return sample_hindsight(replay, rng, count, n_steps, gamma, self.compute_outcomes)
            return sample_transitions(replay, rng, count, n_steps, gamma)

        if not self._demonstrations:
            return sample(self.replay, count)
        own = sample(self.replay, count - count // 2)
        return interleaved(own, sample(self._demonstrations.replay, count // 2))

    def _batch(self, transitions: Transitions, rng: np.random.Generator) -> Batch:
        batch: Batch = {
            "inputs": self._scaling.inputs.of(transitions.observation),
            "next_inputs": self._scaling.inputs.of(transitions.next_observation),
            "reward": self._scaling.rewards(transitions.reward, self._config.n_steps),
            "discount": transitions.discount,
            **self._learner.agent_batch(self._spaces, transitions, rng),
        }
        if self._clone:
            batch["clone"] = self._clone.batch(transitions.observation, rng, self._updates)
        return batch

    def _target_rates(self) -> Array:
        """Return how far the target network moves before each update of the next call."""
        updates = self._updates + np.arange(-1, self._updates_per_call)
        steps = (updates // self._updates_per_burst + 1) * self._steps_per_burst
        moves = np.diff(self._config.target_moves(updates, steps))
        return np.asarray(1 - (1 - self._config.tau) ** moves, np.float32)

    def _schedules(self) -> dict[str, float]:
        return self._config.schedules(self._collected_to / self._steps)

    def _take_metrics(self) -> dict[str, float]:
        terms = zip(self._learner.terms, *self._totals.tolist(), strict=True)
        means = {name: total / count for name, total, count in terms if count}
        self._totals, self._unreported = np.zeros_like(self._totals), 0
        progress = {"updates": self._updates, "reward_scale": self._scaling.reward_scale}
        return means | progress | self._schedules() | self._scaling.outliers.metrics()

    def _non_finite(self, names: list[str]) -> NonFiniteError:
        return NonFiniteError(
            f"{self._config.kind.upper()}'s {', '.join(names)} became non-finite in an update at "
            f"step {self._experience.step:,}. Try a lower agent.learning_rate, and normalising "
            "observations and rewards."
        )
