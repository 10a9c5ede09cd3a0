"""PPO for several agents (Yu et al., 2022): a policy for each type, whose critic sees the state."""

from collections.abc import Sequence

import numpy as np

from rollyard.agents.nn.normalization import Normalizer, clipped
from rollyard.agents.nn.outliers import Outliers
from rollyard.agents.ppo.config import PPOConfig, SelfPlay
from rollyard.agents.ppo.policy import stored_policy
from rollyard.agents.ppo.self_play import LEARNS, OpponentPool
from rollyard.agents.ppo.trainer import PPOTrainer
from rollyard.core.communicator import ALONE
from rollyard.core.protocols import Arrays, BatchPolicy, Experience, Pause, Segment, State
from rollyard.core.seeds import derive
from rollyard.envs.agent_transitions import AgentTransitions
from rollyard.envs.collector import joined
from rollyard.envs.joint_policy import JointPolicy, agent_types, of_type, type_prefix
from rollyard.envs.portable.joint_env import ACTING, STATE
from rollyard.envs.spaces import Spaces


class MultiAgentTrainer:
    """Collects joint steps, and hands each type's transitions to a `PPOTrainer` of its own.

    Ranks share the collecting. Each then makes the whole update, as their agents' steps would not
    fill equal parts of a minibatch.
    """

    def __init__(
        self, config: PPOConfig, spaces: Spaces, experience: Experience, seed: int, steps: int
    ) -> None:
        assert spaces.agents
        self._config, self._spaces, self._experience = config, spaces, experience
        self._types, size = agent_types(spaces), spaces.agents.state_size
        self._transitions = list(map(AgentTransitions, self._types))
        self._handed = _HandedExperience(experience)
        self._trainers = []
        for index, own in enumerate(self._types):
            own_seed, rows = derive(seed, "type", index), config.n_steps * experience.count
            self._trainers.append(
                PPOTrainer(
                    config, own.spaces, self._handed, own_seed, steps, size, rows * len(own.agents)
                )
            )
        self._state_statistics, self._outliers = Normalizer.blank(size), Outliers()
        self._pool = None
        if isinstance(config.self_play, SelfPlay):
            self._pool = OpponentPool(config.self_play, spaces, seed, self._policy_with)

    def advance(self, pause: Pause) -> dict[str, float] | None:
        policy: BatchPolicy = self._joint([trainer.explorer() for trainer in self._trainers])
        if self._pool:
            policy = self._pool.playing_against(policy, self.weights)
        collected = self._experience.collect(policy, self._config.n_steps, pause)
        if collected is None:
            return None
        segment = joined(self._experience.communicator.gather(collected), axis=1)
        if STATE in segment["observation"]:
            segment = self._with_standardized_state(segment)
        metrics: dict[str, float] = {}
        notes = segment.get("notes", {})
        for index, trainer in enumerate(self._trainers):
            own_notes, learns = of_type(notes, index), notes.get(LEARNS, True)
            self._handed.segment = self._transitions[index].of(segment, own_notes, learns)
            suffix = f".{self._types[index].agents[0]}" if len(self._types) > 1 else ""
            metrics |= {name + suffix: x for name, x in (trainer.advance(pause) or {}).items()}
        if self._pool:
            self._pool.after_update(self.weights)
        return metrics

    def policy(self) -> BatchPolicy:
        return self._joint([trainer.policy() for trainer in self._trainers])

    def weights(self) -> Arrays:
        weights = self._state_statistics.weights(STATE)
        for index, trainer in enumerate(self._trainers):
            weights |= {type_prefix(index) + name: x for name, x in trainer.weights().items()}
        return weights

    def state(self) -> State:
        return {
            "types": [trainer.state() for trainer in self._trainers],
            "open_transitions": [transitions.open for transitions in self._transitions],
            "pool": self._pool and self._pool.state(),
        }

    def load(self, weights: Arrays, state: State | None) -> None:
        self._state_statistics = Normalizer.from_weights(weights, STATE)
        for index, trainer in enumerate(self._trainers):
            trainer.load(of_type(weights, index), state and state["types"][index])
            self._transitions[index].open = state and state["open_transitions"][index]
        if self._pool and state:
            self._pool.load(state["pool"])

    def prefill(self, episode: Arrays) -> None:
        for own, trainer in zip(self._types, self._trainers, strict=True):
            if len((where := np.nonzero(episode[ACTING][:, own.places]))[0]):
                trainer.prefill(own.observations(episode, where))

    def _joint(self, policies: Sequence[BatchPolicy]) -> JointPolicy:
        return JointPolicy(list(zip(self._types, policies, strict=True)))

    def _policy_with(self, weights: Arrays) -> BatchPolicy:
        return stored_policy(self._config, self._spaces, weights)

    def _with_standardized_state(self, segment: Segment) -> Segment:
        """No action depends on the state, so its statistics can already cover this segment."""
        old, rows = self._state_statistics, np.concatenate(segment["observation"][STATE])
        cleaned, _ = self._outliers.cleaned(rows, old.std, lambda column: f"state()[{column}]")
        self._state_statistics = statistics = old.including(cleaned)
        seen, following = (
            observation | {STATE: clipped(statistics.scores(observation[STATE]))}
            for observation in (segment["observation"], segment["next_observation"])
        )
        return {**segment, "observation": seen, "next_observation": following}


class _HandedExperience:
    """The `Experience` of a type's trainer: the transitions that have been collected for it."""

    communicator, count = ALONE, 1

    def __init__(self, joint: Experience) -> None:
        self._joint = joint
        self.frames_per_step = joint.frames_per_step
        self.segment: Segment | None = None

    @property
    def step(self) -> int:
        return self._joint.step

    def collect(self, policy: BatchPolicy, length: int, pause: Pause) -> Segment | None:
        return self.segment

    def assign(self, tasks: Sequence[int]) -> None:
        self._joint.assign(tasks)
