"""RLlib's settings. Reading them needs neither Ray nor torch."""

from typing import TYPE_CHECKING, Any, Self

from pydantic import JsonValue, field_validator

from rollyard.agents.capabilities import (
    ChecksMachine,
    Normalization,
    Normalizes,
    Preloads,
    StepsOwnEnvs,
    Tunable,
    Workers,
)
from rollyard.agents.config import AgentConfig
from rollyard.agents.rllib.startup import import_rllib
from rollyard.core.errors import suggest
from rollyard.core.libraries import require_extra

if TYPE_CHECKING:
    from rollyard.core.protocols import Arrays, BatchPolicy, Experience, Trainer
    from rollyard.envs.config import EnvConfig
    from rollyard.envs.spaces import Spaces


class RLlibConfig(AgentConfig, StepsOwnEnvs, Normalizes, ChecksMachine, Preloads, Tunable):
    algorithm: str = "PPO"
    """`PPO`, `APPO`, `IMPALA`, `DQN` or `SAC`."""
    settings: dict[str, JsonValue] = {}
    """Arguments for the methods of its `AlgorithmConfig`, such as `lr` and `model_config`."""
    normalize_observations: bool | None = None
    """Use RLlib's `MeanStdFilter`. By default for floats, but in DQN and SAC only for images."""

    def own_experience(
        self, env: "EnvConfig", spaces: "Spaces", step: int, workers: Workers
    ) -> "Experience":
        from rollyard.agents.rllib.env_runners import EnvRunnerExperience

        return EnvRunnerExperience(env, spaces, step, workers)  # type: ignore[return-value]

    def why_no_ranks(self) -> str:
        return "RLlib runs on Ray, and not on ranks. Use train.resources.env_runners."

    def trainer(
        self, spaces: "Spaces", experience: "Experience", seed: int, steps: int
    ) -> "Trainer":
        from rollyard.agents.rllib.env_runners import EnvRunnerExperience
        from rollyard.agents.rllib.trainer import RLlibTrainer

        assert isinstance(experience, EnvRunnerExperience)
        filtered = {"normalize_observations": self.normalization(spaces).observations}
        return RLlibTrainer(self.model_copy(update=filtered), spaces, experience, seed)

    def policy(self, spaces: "Spaces", weights: "Arrays") -> "BatchPolicy":
        require_extra("onnx", "An RLlib policy", "onnxruntime")
        from rollyard.agents.rllib.policy import GraphPolicy

        return GraphPolicy(spaces, weights)

    def steps_per_update(self) -> int:
        return 0

    def search_space(self, steps: int) -> dict[str, Any]:
        rates = ["actor_lr", "critic_lr"] if self.algorithm == "SAC" else ["lr"]
        space: dict[str, Any] = {rate: {"log": [3e-5, 3e-3]} for rate in rates}
        space["gamma"] = {"logit": [0.9, 0.999]}
        if self.algorithm in ("SAC", "DQN"):
            space["n_step"] = [1, 2, 3, 5]
        else:
            space["entropy_coeff"] = {"log": [1e-4, 0.05]}
        return {f"settings.{key}": values for key, values in space.items()}

    def normalization(self, spaces: "Spaces") -> Normalization:
        """RLlib scales no rewards, so a `NormalizeReward` stays in for its learning."""
        if (asked := self.normalize_observations) is None:
            # A replay buffer would hold observations as the statistics of their day scaled them.
            suits = spaces.version > 1 and self.algorithm not in ("DQN", "SAC")
            asked = suits and any(leaf.dtype.kind == "f" for leaf in spaces.leaves)
            asked = asked or any(image.standardized for image in spaces.images.values())
        observations = asked or spaces.wants_normalized_observations
        return Normalization(observations, spaces.wants_normalized_rewards)

    def check(self, spaces: "Spaces", env_count: int) -> None:
        from rollyard.agents.rllib.spaces import RLlibSpaces

        RLlibSpaces(spaces)

    def check_machine(self, spaces: "Spaces") -> None:
        self.preload()
        from rollyard.agents.rllib.export import Exporter

        Exporter(self, spaces)

    def preload(self) -> None:
        require_extra("rllib", "agent.kind: rllib", "ray", "torch", "onnx", "onnxruntime")
        import_rllib()

    def misfits(self, source: Self) -> list[str]:
        is_set = None not in (self.normalize_observations, source.normalize_observations)
        keys = ("algorithm", "normalize_observations") if is_set else ("algorithm",)
        found = [key for key in keys if getattr(self, key) != getattr(source, key)]
        is_alike = self.settings.get("model_config") == source.settings.get("model_config")
        return found if is_alike else [*found, "settings"]

    def why_inexact(self) -> str:
        return "RLlib does not repeat its work bit for bit"

    @field_validator("algorithm")
    @classmethod
    def _in_any_case(cls, given: str) -> str:
        known = ("PPO", "APPO", "IMPALA", "DQN", "SAC")
        if given.upper() not in known:
            raise ValueError(f"{given} is not one that Rollyard runs. {suggest(given, known)}")
        return given.upper()

    @classmethod
    def _hint_for(cls, unknown: str) -> str:
        return f"{super()._hint_for(unknown)} RLlib's own keys go below agent.settings."
