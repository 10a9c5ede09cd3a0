"""A snapshot as an ONNX model that has been seen to act as the snapshot does."""

import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from rollyard.agents.nn.onnx.contract import Exportable
from rollyard.core.errors import InputError
from rollyard.core.libraries import require_extra
from rollyard.core.protocols import MetaPolicy
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.evaluation.policies import policy_from
from rollyard.tasks.evaluation.standalone import StandaloneEvaluator
from rollyard.tasks.exports.onnx_metadata import KEY, OnnxMetadata
from rollyard.tasks.records.manifests import WEIGHTS


@dataclass(frozen=True)
class Export:
    model: bytes
    guide: OnnxMetadata
    """Also in the model's metadata."""
    steps: int
    """On how many real steps it was compared with the snapshot."""


def require_onnx() -> None:
    require_extra("onnx", "An ONNX export", "onnx", "onnxruntime")


def export_onnx(playback: StandaloneEvaluator) -> Export:
    """It samples if the playback does, and keeps to its `rollout.task` or `rollout.subpolicy`."""
    require_onnx()
    import onnx

    from rollyard.tasks.exports.onnx_check import check, real_steps

    context, config = playback.context, playback.context.config
    weights = playback.snapshot.arrays(WEIGHTS)
    policy = policy_from(config, context.spaces, weights, config.rollout.subpolicy)
    tasks = policy.tasks if isinstance(policy, MetaPolicy) else []
    if isinstance(policy, MetaPolicy) and config.rollout.task is not None:
        tasks = [config.rollout.task]
        exported = policy.for_task(config.rollout.task)
    else:
        exported = policy
    if not isinstance(exported, Exportable):
        raise InputError(
            f"{playback.snapshot.folder.uri} cannot be exported: its policy, a "
            f"{type(policy).__name__}, offers no ONNX graph. Play it with evaluate or rollout."
        )

    model = exported.graph(config.evaluate.deterministic)
    guide = OnnxMetadata.of(model, playback, tasks)
    model.producer_name, model.producer_version = "rollyard", version("rollyard")
    onnx.helper.set_model_props(model, {KEY: guide.encode().decode()})
    steps = real_steps(playback, policy, tasks)
    check(model, steps, context)
    return Export(model.SerializeToString(), guide, len(steps))


def destination(file: str) -> tuple[Store, str]:
    """The folder and the name of a path or an S3 URI that a model could be written to."""
    target = open_store(file or ".")
    is_local = target.uri.startswith("/")
    if file.endswith("/") or not target.name or (is_local and not _is_writable(Path(target.uri))):
        raise InputError(
            f"--onnx: cannot write a file at {file!r}. Name one in a folder that you may write to, "
            "such as policy.onnx."
        )
    return target.parent, target.name


def _is_writable(path: Path) -> bool:
    """A file is replaced by a rename in its folder, which is made if it is missing."""
    try:
        folder = next(parent for parent in path.parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()
        return path.is_file() or not path.exists()
    except OSError:
        return False
