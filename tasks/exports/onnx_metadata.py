"""What an exported model says of itself, so that it can be fed without Rollyard."""

from typing import TYPE_CHECKING, Any, Self

from rollyard.agents.nn.onnx.contract import ACTION, NEXT_STATE, STATE, TASK
from rollyard.core.credentials import masked
from rollyard.tasks.evaluation.environments import warm_evaluation_envs
from rollyard.tasks.evaluation.standalone import StandaloneEvaluator
from rollyard.tasks.records.manifests import WEIGHTS
from rollyard.tasks.records.record import Part, Record

if TYPE_CHECKING:
    from onnx import ModelProto

KEY = "rollyard"
"""In the model's metadata."""
_ENV = {"id", "kwargs", "wrappers", "action_repeat", "time_limit"}


class Port(Part):
    """An input or an output. Its shape leaves out the batch."""

    name: str
    dtype: str
    shape: list[int]


class ObservationPort(Port):
    path: list[str | int]
    """The keys that lead to it through Dicts and Tuples."""


class StatePort(Port):
    """Zeros at an episode's start, and from then on what the output `next` held."""

    next: str


class OnnxMetadata(Record):
    run: str
    step: int
    agent: str
    weights_sha256: str
    mean_return: float | None
    """The snapshot's, when its run evaluated it."""
    env: dict[str, Any]
    """With `${env:NAME}` as it is written, and any password masked."""
    max_frames: int
    spaces: dict[str, Any]
    deterministic: bool
    observations: list[ObservationPort]
    state: list[StatePort]
    task: Port | None
    tasks: list[int]
    """Those that a meta-learner has a master for."""
    action: Port

    @classmethod
    def of(cls, model: "ModelProto", playback: StandaloneEvaluator, tasks: list[int]) -> Self:
        snapshot, context = playback.snapshot.manifest, playback.context
        ports = {x.name: _port(x) for x in (*model.graph.input, *model.graph.output)}
        return cls(
            time=snapshot.time,  # so that a snapshot always gives the same bytes
            run=snapshot.run,
            step=snapshot.step,
            agent=context.config.agent.kind,
            weights_sha256=snapshot.files[WEIGHTS].sha256,
            mean_return=snapshot.score.mean_return,
            env=masked(context.config.evaluation_env.model_dump(mode="json", include=_ENV)),
            max_frames=context.warm(warm_evaluation_envs).max_frames,
            spaces=context.spaces.describe(),
            deterministic=context.config.evaluate.deterministic,
            observations=[
                ObservationPort(**ports[leaf.name], path=list(leaf.path))
                for leaf in context.spaces.leaves
            ],
            state=[
                StatePort(**port, next=NEXT_STATE + name.removeprefix(STATE))
                for name, port in ports.items()
                if name.startswith(STATE)
            ],
            task=Port(**ports[TASK]) if TASK in ports else None,
            tasks=tasks,
            action=Port(**ports[ACTION]),
        )


def _port(declared: Any) -> dict[str, Any]:
    from onnx.helper import tensor_dtype_to_np_dtype

    tensor = declared.type.tensor_type
    return {
        "name": declared.name,
        "dtype": tensor_dtype_to_np_dtype(tensor.elem_type).name,
        "shape": [axis.dim_value for axis in tensor.shape.dim[1:]],
    }
