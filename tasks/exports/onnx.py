"""Exports a snapshot as an ONNX model, with metadata that says how to feed it without Rollyard."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rollyard.agents.capabilities import forcing
from rollyard.agents.nn.onnx.contract import ACTION, NEXT_STATE, STATE, TASK, Exportable
from rollyard.core.errors import InputError
from rollyard.core.libraries import require_extra
from rollyard.core.protocols import MultiTaskPolicy
from rollyard.core.secret_detection import masked
from rollyard.envs.observations import Leaf
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.evaluation.environments import warm_evaluation_envs
from rollyard.tasks.evaluation.standalone import StandaloneEvaluator
from rollyard.tasks.records.commits import Part, Record
from rollyard.tasks.records.manifests import WEIGHTS

if TYPE_CHECKING:
    from onnx import ModelProto

    from rollyard.tasks.exports.per_frame import PerFrame

KEY = "rollyard"
"""The key of `OnnxMetadata` among the model's metadata."""
_ENV = {"id", "kwargs", "wrappers", "action_repeat", "time_limit"}


class Port(Part):
    """An input or an output of the model. Its shape leaves out the batch."""

    name: str
    dtype: str
    shape: list[int]


class LeafPort(Port):
    path: list[str | int]
    """The keys that lead to this entry through Dicts and Tuples."""


class StatePort(Port):
    """A recurrent input: zeros at an episode's start, and then the last value of output `next`."""

    next: str


class OnnxMetadata(Record):
    run: str
    step: int
    agent: str
    weights_sha256: str
    mean_return: float | None
    """The snapshot's mean return when its run evaluated it."""
    env: dict[str, Any]
    """What is left for the caller of the env config, with `${env:NAME}` as it is written, and any
    password masked."""
    frame_stack: int = 1
    action_repeat: int = 1
    """Those that the model applies itself."""
    max_frames: int
    spaces: dict[str, Any]
    deterministic: bool
    observations: list[LeafPort]
    action_masks: list[LeafPort] = []
    """The masks that are outside the observation. A path leads to the masked part of the action."""
    state: list[StatePort]
    task: Port | None
    tasks: list[int]
    """The tasks that a meta-learner has a master for."""
    action: Port | None
    """None for a Dict or Tuple."""
    actions: list[LeafPort] = []
    """Each leaf of the action."""

    @classmethod
    def of(
        cls,
        model: "ModelProto",
        evaluator: StandaloneEvaluator,
        tasks: list[int],
        per_frame: "PerFrame",
    ) -> Self:
        snapshot, context = evaluator.snapshot.manifest, evaluator.context
        env = per_frame.remaining(context.config.evaluation_env)
        ports = {x.name: _port(x) for x in (*model.graph.input, *model.graph.output)}

        def ports_of(leaves: Sequence[Leaf]) -> list[LeafPort]:
            return [LeafPort(**ports[leaf.name], path=list(leaf.path)) for leaf in leaves]

        return cls(
            time=snapshot.time,  # so that a snapshot always gives the same bytes
            run=snapshot.run,
            step=snapshot.step,
            agent=context.config.agent.kind,
            weights_sha256=snapshot.files[WEIGHTS].sha256,
            mean_return=snapshot.score.mean_return,
            env=masked(env.model_dump(mode="json", include=_ENV)),
            frame_stack=per_frame.stack_size,
            action_repeat=per_frame.action_repeat,
            max_frames=context.warm(warm_evaluation_envs).max_frames,
            spaces=context.spaces.describe(),
            deterministic=context.config.evaluate.deterministic,
            observations=ports_of(context.spaces.observed),
            action_masks=ports_of(context.spaces.outside_masks),
            state=[
                StatePort(**port, next=NEXT_STATE + name.removeprefix(STATE))
                for name, port in ports.items()
                if name.startswith(STATE)
            ],
            task=Port(**ports[TASK]) if TASK in ports else None,
            tasks=tasks,
            action=Port(**ports[ACTION]) if ACTION in ports else None,
            actions=ports_of(context.spaces.action_leaves),
        )


def _port(declared: Any) -> dict[str, Any]:
    from rollyard.agents.nn.onnx.subgraphs import shape_and_type

    shape, dtype = shape_and_type(declared)
    return {"name": declared.name, "dtype": dtype.name, "shape": list(shape)}


@dataclass(frozen=True)
class Export:
    """A serialised model that has been checked against its snapshot."""

    model: bytes
    metadata: OnnxMetadata
    steps: int
    """On how many real steps it was compared with the snapshot."""


def require_onnx() -> None:
    require_extra("onnx", "An ONNX export", "onnx", "onnxruntime")


def export_onnx(evaluator: StandaloneEvaluator) -> Export:
    """Exports the policy as the evaluator plays it: sampling or not, and with its chosen task."""
    require_onnx()
    import onnx

    from rollyard.tasks.exports.onnx_check import check, real_steps
    from rollyard.tasks.exports.per_frame import PerFrame

    context, config = evaluator.context, evaluator.context.config
    weights = evaluator.snapshot.arrays(WEIGHTS)
    policy = forcing(config.agent, config.rollout.subpolicy).policy(context.spaces, weights)
    tasks = policy.tasks if isinstance(policy, MultiTaskPolicy) else []
    exported = policy
    if isinstance(policy, MultiTaskPolicy) and config.rollout.task is not None:
        exported, tasks = policy.for_task(config.rollout.task), [config.rollout.task]
    if not isinstance(exported, Exportable):
        raise InputError(
            f"{evaluator.snapshot.folder.uri} cannot be exported: its policy, a "
            f"{type(policy).__name__}, offers no ONNX graph. Play it with evaluate or rollout."
        )

    per_frame = PerFrame.of(config.evaluation_env, context.spaces)
    model = per_frame.around(exported.graph(config.evaluate.deterministic))
    metadata = OnnxMetadata.of(model, evaluator, tasks, per_frame)
    model.producer_name, model.producer_version = "rollyard", version("rollyard")
    onnx.helper.set_model_props(model, {KEY: metadata.encode().decode()})
    steps = real_steps(evaluator, policy, tasks)
    check(model, steps, context)
    return Export(model.SerializeToString(), metadata, len(steps))


def destination(file: str) -> Store:
    """Opens a path or an S3 URI, and refuses one that a model could not be written to."""
    target = open_store(file or ".")
    is_local = target.uri.startswith("/")
    if file.endswith("/") or not target.name or (is_local and not _is_writable(Path(target.uri))):
        raise InputError(
            f"--onnx: cannot write a file at {file!r}. Name one in a folder that you may write to, "
            "such as policy.onnx."
        )
    return target


def _is_writable(path: Path) -> bool:
    """A file is replaced by a rename in its folder, which is made if it is missing."""
    try:
        folder = next(parent for parent in path.parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()
        return path.is_file() or not path.exists()
    except OSError:
        return False
