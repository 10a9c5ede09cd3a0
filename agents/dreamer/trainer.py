"""The world models' loop: make the updates that are due, then collect more."""

import collections
import functools
import math
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import keras
import numpy as np

from rollyard.agents.dreamer import visualization
from rollyard.agents.dreamer.config import DreamerConfig
from rollyard.agents.dreamer.learner import LearnerState, learner_for
from rollyard.agents.dreamer.policy import DreamerPolicy
from rollyard.agents.dreamer.preprocessing import DreamerInputs
from rollyard.agents.dreamer.unrolling import SEEDS
from rollyard.agents.nn import backend
from rollyard.agents.nn.layers import Tensors
from rollyard.agents.nn.outliers import Outliers
from rollyard.agents.replay.buffer import Replay, episode_rows, row_layout
from rollyard.core.errors import NonFiniteError
from rollyard.core.protocols import Arrays, Experience, Pause, Segment, State
from rollyard.core.seeds import generator
from rollyard.envs.observations import as_rows
from rollyard.envs.spaces import Spaces

_PIECE_BYTES = 16 * 2**20
_IN_FLIGHT = 2  # updates that the device may lag behind the host
_SAMPLERS_FOR_A_GPU = 3  # one thread copies a batch of images more slowly than a GPU learns it


class DreamerTrainer:
    def __init__(
        self, config: DreamerConfig, spaces: Spaces, experience: Experience, seed: int
    ) -> None:
        config.check_machine(spaces)
        self._config = config
        self._experience = experience
        self._seed = seed
        self._inputs = DreamerInputs.blank(config, spaces)
        self._outliers = Outliers(spaces.version)
        self._learner = learner = learner_for(config, self._inputs.shapes)
        self._state = backend.to_device(learner.initial_state(learner.initial_weights(seed)))
        self._samplers = _SAMPLERS_FOR_A_GPU if backend.has_gpu() else 1
        self._sampler = ThreadPoolExecutor(self._samplers, "sampler")
        self.replay = Replay(row_layout(spaces), config.replay_capacity)

        self._first_step = experience.step
        self._updates = 0
        self._updates_due = config.pretrain
        self._totals: dict[str, float] = {}  # of the burst so far, with its count of `updates`

    def advance(self, pause: Pause) -> dict[str, float] | None:
        c, experience = self._config, self._experience
        while self._updates == self._updates_due or not self.replay.span:
            exploration = c.exploration(self._collected_to)
            explorer = DreamerPolicy(c, self._inputs, self.weights(), exploration)
            length = max(1, round(c.train_every / experience.frames_per_step))
            if (segment := experience.collect(explorer, length, pause)) is None:
                return None
            self.replay.add_segment(segment)
            self._look_for_outliers(segment)
            frames = experience.step - self._first_step
            self._updates_due = c.pretrain + frames * c.train_steps // c.train_every
        if not self._burst(pause):
            return None
        totals, self._totals = self._totals, {}
        count = totals.pop("updates")
        means = {name: total / count for name, total in totals.items()}
        return means | {"updates": self._updates} | self._outliers.metrics()

    @property
    def burst_updates(self) -> int:
        return int(self._totals.get("updates", 0))

    def policy(self) -> DreamerPolicy:
        return DreamerPolicy(self._config, self._inputs, self.weights())

    def weights(self) -> Arrays:
        return self._learner.optimizer.weights(self._state.groups) | self._inputs.weights()

    def state(self) -> State:
        current = backend.to_host(self._state)
        return {
            # The vectors are left out: they are the weights.
            "optimizers": {k: keras.tree.flatten(g[1:]) for k, g in current.groups.items()},
            "slow_value": current.slow_value,
            "spread": current.return_range,
            "replay": self.replay.state(),
            "counts": [self._first_step, self._updates, self._updates_due],
            "totals": self._totals,
            "outliers": self._outliers.state(),
        }

    def load(self, weights: Arrays, state: State | None) -> None:
        self._inputs = DreamerInputs.trained(self._config, self._inputs.spaces, weights)
        current = self._learner.initial_state(weights)
        if state is not None:
            groups = {
                name: keras.tree.pack_sequence_as(group, [group.vector, *state["optimizers"][name]])
                for name, group in current.groups.items()
            }
            current = LearnerState(groups, state["slow_value"], state["spread"])
            self.replay.load(state["replay"])
            self._first_step, self._updates, self._updates_due = state["counts"]
            self._totals = state["totals"]
            self._outliers.load(state.get("outliers"))
        self._state = backend.to_device(current)

    def prefill(self, episode: Arrays) -> None:
        self.replay.add_episode(episode_rows(self._inputs.spaces, episode))

    def pictures(self) -> Arrays:
        if not (self._config.log_images and self._inputs.shapes.images and self.replay.span):
            return {}
        rng = generator(self._seed, "pictures")
        drawn = self.replay.sample(rng, 20 * visualization.SEQUENCES, visualization.LENGTH)
        # A new episode cannot be predicted, so the sequences with the fewest resets are shown.
        shown = drawn["first"][1:].sum(axis=0).argsort(kind="stable")[: visualization.SEQUENCES]
        batch = self._inputs.batch({name: column[:, shown] for name, column in drawn.items()})
        return visualization.draw_predictions(self._learner, self._state.groups, batch)

    @property
    def _collected_to(self) -> int:
        """The step at which the last segment ended, roughly, and independent of any pause."""
        c = self._config
        return self._first_step + (self._updates_due - c.pretrain) * c.train_every // c.train_steps

    def _burst(self, pause: Pause) -> bool:
        """Make the updates that are due, while the next batches are sampled. False if paused."""
        running: collections.deque[dict[str, Any]] = collections.deque()
        coming: collections.deque[Future[Tensors]] = collections.deque()
        while self._updates < self._updates_due and not pause():
            self._fit_scales()
            last = min(self._updates + self._samplers, self._updates_due - 1)
            for update in range(self._updates + len(coming), last + 1):
                coming.append(self._sampler.submit(self._batch, update))
            batch = coming.popleft().result()
            self._updates += 1
            self._state, metrics = self._learner.update(self._state, batch)
            running.append(metrics)
            if len(running) > _IN_FLIGHT:
                self._add_metrics(running.popleft())
        while running:
            self._add_metrics(running.popleft())
        wait(coming)  # so that nothing reads the replay while it changes
        return self._updates == self._updates_due

    def _fit_scales(self) -> None:
        """Fit the scales of observations and rewards to the whole replay, at the first update."""
        pieces = functools.partial(self.replay.pieces, self.replay.span, _PIECE_BYTES)
        if self._outliers.largest_reward is None:
            self._outliers.observe_rewards(np.concatenate([rows["reward"] for _, rows in pieces()]))
        if not self._inputs.is_fitted and any(self._config.normalization(self._inputs.spaces)):
            self._inputs = self._inputs.fitted((rows for _, rows in pieces()), self._outliers)

    def _look_for_outliers(self, segment: Segment) -> None:
        """Count and report the outliers in a segment, once the scales have been fitted."""
        if self._outliers.largest_reward is not None:
            self._outliers.observe_rewards(segment["reward"])
        if self._inputs.is_fitted:
            self._inputs.statistics.cleaned([as_rows(segment["next_observation"])], self._outliers)

    def _batch(self, update: int) -> Tensors:
        c, rng = self._config, generator(self._seed, "update", update)
        drawn = self.replay.sample(rng, c.batch_size, c.batch_length)
        batch = self._inputs.batch(drawn | {"reward": self._outliers.limited(drawn["reward"])})
        batch["starts"] = rng.permutation(len(batch["reward"]))[: c.imagine_starts].astype(np.int32)
        batch["seeds"] = rng.integers(2**31, size=(SEEDS, 2), dtype=np.uint32)
        on_device: Tensors = backend.to_device(batch)
        return on_device

    def _add_metrics(self, metrics: dict[str, Any]) -> None:
        values = {name: float(value) for name, value in metrics.items()}
        if broken := [name for name, value in values.items() if not math.isfinite(value)]:
            raise NonFiniteError(
                f"{', '.join(sorted(broken))} became non-finite in an update at step "
                f"{self._experience.step:,}. Try lower learning rates, agent.normalize=true, or "
                "agent.precision=32."
            )
        for name, value in sorted((values | {"updates": 1}).items()):
            self._totals[name] = self._totals.get(name, 0) + value
