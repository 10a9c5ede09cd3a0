"""An agent without Keras, found through a real entry point, for quick tests of the pipeline.

Its weights depend on every number it has seen, and its recurrent policy on its weights, so one
wrong step anywhere changes the final checksum.
"""

import os
import zlib

import numpy as np

from rollyard.agents.capabilities import LearnsFromActors, LearnsFromDemonstrations, TrainsOnRanks
from rollyard.agents.config import AgentConfig
from rollyard.agents.nn.sampling import allowed_options, choose
from rollyard.core.errors import NonFiniteError


class ToyConfig(AgentConfig, TrainsOnRanks, LearnsFromActors, LearnsFromDemonstrations):
    n_steps: int = 16
    keeps_segments: bool = False
    diverges_at: int | None = None
    """The update that fails as a loss that is NaN does."""
    ballast: int = 0
    """Bytes that make a checkpoint large: a third in its weights, as with Adam."""

    def trainer(self, spaces, experience, seed, steps):
        return ToyTrainer(self, spaces, experience)

    def policy(self, spaces, weights):
        return ToyPolicy(spaces, weights)

    def steps_per_update(self):
        return self.n_steps

    def actor_mode(self):
        return "asynchronous"

    def explorer(self, spaces, weights, step):
        return self.policy(spaces, weights)

    def why_not_on(self, ranks):
        return None


class ToyPolicy:
    def __init__(self, spaces, weights):
        self.spaces, self.digest = spaces, int(weights["digest"])

    def initial_state(self, batch):
        return {"age": np.zeros(batch, int)}

    def act(self, observation, state, rng, deterministic):
        options = np.arange(self.spaces.actions.options.shape[1])
        logits = np.sin(self.digest + np.outer(state["age"] // 4 + 1, options))[:, None]
        allowed = allowed_options(self.spaces, observation)
        return choose(logits, allowed, None if deterministic else rng), {"age": state["age"] + 1}


class ToyTrainer:
    def __init__(self, config, spaces, experience):
        self.config, self.spaces, self.experience = config, spaces, experience
        self.digest = self.updates = 0
        self.segments = []
        self.ballast = [np.ones(config.ballast // 3, np.uint8) for _ in range(3)]

    def advance(self, pause):
        segment = self.experience.collect(self.policy(), self.config.n_steps, pause)
        if segment is None:
            return None
        parts = self.experience.communicator.gather(segment)
        for part in [segment] if "TOY_IS_SELFISH" in os.environ else parts:
            self.prefill(part)
        self.updates += 1
        if self.updates == self.config.diverges_at:
            raise NonFiniteError("The loss became non-finite.")
        self.segments += [segment] if self.config.keeps_segments else []
        return {"updates": self.updates}

    def prefill(self, arrays):
        for value in arrays.values():
            if isinstance(value, dict):
                self.prefill(value)
            else:
                self.digest = zlib.crc32(value.tobytes(), self.digest)

    def policy(self):
        return ToyPolicy(self.spaces, self.weights())

    def weights(self):
        ballast = {"ballast": self.ballast[0]} if self.config.ballast else {}
        return {"digest": np.array(self.digest), **ballast}

    def state(self):
        return {"updates": self.updates, "segments": self.segments, "ballast": self.ballast[1:]}

    def load(self, weights, state):
        self.digest = int(weights["digest"])
        self.updates = state["updates"] if state else 0
        self.segments = state["segments"] if state else []
