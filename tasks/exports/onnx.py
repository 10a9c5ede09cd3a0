"""Exports a snapshot as an ONNX model, with metadata that says how to feed it without Rollyard."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rollyard.agents.capabilities import forcing
from rollyard.agents.nn.onnx.contract import ACTION, METADATA, NEXT_STATE, STATE, TASK, Exportable
from rollyard.core.errors import InputError, suggest
from rollyard.core.libraries import require_extra
from rollyard.core.protocols import BatchPolicy, MultiTaskPolicy
from rollyard.core.secret_detection import masked
from rollyard.envs.agents import AGENT
from rollyard.envs.joint_policy import JointPolicy
from rollyard.envs.observations import Leaf
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.evaluation.environments import warm_evaluation_envs
from rollyard.tasks.evaluation.standalone import StandaloneEvaluator
from rollyard.tasks.records.commits import Part, Record
from rollyard.tasks.records.manifests import WEIGHTS

if TYPE_CHECKING:
    from onnx import ModelProto

    from rollyard.tasks.exports.per_frame import PerFrame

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
    agents: list[str] = []
    """In a PettingZoo environment, the agents that the model plays, one in each row."""
    agent_id: Port | None = None
    """If there are several: the input that takes each row's index in `agents`."""

    @classmethod
    def of(
        cls,
        model: "ModelProto",
        evaluator: StandaloneEvaluator,
        tasks: list[int],
        per_frame: "PerFrame",
    ) -> Self:
        snapshot, context = evaluator.snapshot.manifest, evaluator.context
        env, spaces = per_frame.remaining(context.config.evaluation_env), per_frame.spaces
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
            spaces=spaces.describe(),
            deterministic=context.config.evaluate.deterministic,
            observations=ports_of(spaces.observed),
            action_masks=ports_of(spaces.outside_masks),
            state=[
                StatePort(**port, next=NEXT_STATE + name.removeprefix(STATE))
                for name, port in ports.items()
                if name.startswith(STATE)
            ],
            task=Port(**ports[TASK]) if TASK in ports else None,
            tasks=tasks,
            action=Port(**ports[ACTION]) if ACTION in ports else None,
            actions=ports_of(spaces.action_leaves),
            agents=list(spaces.shared_by),
            agent_id=Port(**ports[AGENT]) if AGENT in ports else None,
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


def export_onnx(evaluator: StandaloneEvaluator, agent: str | None = None) -> Export:
    """Exports the policy as the evaluator plays it: sampling or not, and with its chosen task.

    Of several agents, it exports the policy of `agent`'s type, for one agent in each row.
    """
    require_onnx()
    import onnx

    from rollyard.tasks.exports.onnx_check import check, real_steps
    from rollyard.tasks.exports.per_frame import PerFrame

    context, config = evaluator.context, evaluator.context.config
    weights = evaluator.snapshot.arrays(WEIGHTS)
    policy = forcing(config.agent, config.rollout.subpolicy).policy(context.spaces, weights)
    tasks = policy.tasks if isinstance(policy, MultiTaskPolicy) else []
    exported, spaces = policy, context.spaces
    if isinstance(policy, JointPolicy):
        exported, spaces = _policy_of_one_type(policy, agent)
    elif agent is not None:
        raise InputError(f"--agent is for several agents, and {config.env.id} has one.")
    if isinstance(policy, MultiTaskPolicy) and config.rollout.task is not None:
        exported, tasks = policy.for_task(config.rollout.task), [config.rollout.task]
    if not isinstance(exported, Exportable):
        raise InputError(
            f"{evaluator.snapshot.folder.uri} cannot be exported: its policy, a "
            f"{type(policy).__name__}, offers no ONNX graph. Play it with evaluate or rollout."
        )

    per_frame = PerFrame.of(config.evaluation_env, spaces)
    model = per_frame.around(exported.graph(config.evaluate.deterministic))
    metadata = OnnxMetadata.of(model, evaluator, tasks, per_frame)
    model.producer_name, model.producer_version = "rollyard", version("rollyard")
    onnx.helper.set_model_props(model, {METADATA: metadata.encode().decode()})
    steps = real_steps(evaluator, policy, tasks, spaces)
    check(model, steps, context, spaces)
    return Export(model.SerializeToString(), metadata, len(steps))


def _policy_of_one_type(joint: JointPolicy, agent: str | None) -> tuple[BatchPolicy, Spaces]:
    found = [(policy, own.spaces) for own, policy in joint.policies if agent in (None, *own.agents)]
    if len(found) == 1:
        return found[0]
    if found:
        firsts = " and ".join(spaces.shared_by[0] for _, spaces in found)
        raise InputError(f"{firsts} each have a model of their own. Choose one with --agent NAME.")
    hint = suggest(str(agent), [name for own, _ in joint.policies for name in own.agents])
    raise InputError(f"--agent: the policy does not play {agent}. {hint}")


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
