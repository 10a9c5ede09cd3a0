"""All that an agent in another package needs. docs/guides/extending.md describes it.

Importing this module loads neither Keras nor ONNX.
"""

from rollyard.agents.capabilities import (
    Adapts,
    ChecksMachine,
    GivesEstimates,
    HasSchedules,
    LearnsFromActors,
    LearnsFromDemonstrations,
    Normalization,
    Normalizes,
    Preloads,
    StepsOwnEnvs,
    TakesEncoder,
    TakesMixedActions,
    TrainsOnRanks,
    TrainsSeveralAgents,
    Tunable,
    UsesGoals,
)
from rollyard.agents.config import AgentConfig
from rollyard.agents.evaluator import Evaluated, EvaluationContext, Evaluator
from rollyard.agents.nn.encoders import encode
from rollyard.agents.nn.features import Features
from rollyard.agents.nn.layers import Layers
from rollyard.agents.nn.network import Network, trace_policy, why_keras_is_inexact
from rollyard.agents.nn.onnx.contract import Exportable
from rollyard.agents.nn.sampling import allowed_options, choose, head_shape
from rollyard.agents.nn.user_encoder import UserEncoder
from rollyard.agents.replay.buffer import Replay, episode_rows, row_layout
from rollyard.core.errors import InputError
from rollyard.core.protocols import (
    Arrays,
    BatchPolicy,
    Estimates,
    Experience,
    Illustrates,
    KeepsReplay,
    MultiTaskPolicy,
    Pause,
    PausesInBursts,
    RelabelsGoals,
    Segment,
    State,
    TakesDemonstrations,
    Trainer,
)
from rollyard.core.seeds import generator
from rollyard.envs.agent_transitions import AgentTransitions
from rollyard.envs.joint_policy import JointPolicy, agent_types, of_type
from rollyard.envs.spaces import Spaces

__all__ = [
    "Adapts",
    "AgentConfig",
    "AgentTransitions",
    "Arrays",
    "BatchPolicy",
    "ChecksMachine",
    "Estimates",
    "Evaluated",
    "EvaluationContext",
    "Evaluator",
    "Experience",
    "Exportable",
    "Features",
    "GivesEstimates",
    "HasSchedules",
    "Illustrates",
    "InputError",
    "JointPolicy",
    "KeepsReplay",
    "Layers",
    "LearnsFromActors",
    "LearnsFromDemonstrations",
    "MultiTaskPolicy",
    "Network",
    "Normalization",
    "Normalizes",
    "Pause",
    "PausesInBursts",
    "Preloads",
    "RelabelsGoals",
    "Replay",
    "Segment",
    "Spaces",
    "State",
    "StepsOwnEnvs",
    "TakesDemonstrations",
    "TakesEncoder",
    "TakesMixedActions",
    "Trainer",
    "TrainsOnRanks",
    "TrainsSeveralAgents",
    "Tunable",
    "UserEncoder",
    "UsesGoals",
    "agent_types",
    "allowed_options",
    "choose",
    "encode",
    "episode_rows",
    "generator",
    "head_shape",
    "of_type",
    "row_layout",
    "trace_policy",
    "why_keras_is_inexact",
]
