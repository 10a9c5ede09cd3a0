"""The result of `export`, as Python returns it and `--json` prints it."""

from pydantic import ConfigDict, Field

from rollyard.tasks.exports.onnx import OnnxMetadata
from rollyard.tasks.records.commits import Part


class ExportSummary(Part):
    """What `rollyard.export` returns. The fields of a format that was not asked for are None."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    snapshot: str | None = None
    """The URI of the snapshot that was exported as ONNX."""
    onnx: str | None = None
    """The URI of the ONNX file."""
    checked_steps: int | None = None
    """On how many real steps the ONNX model was compared with the snapshot."""
    metadata: OnnxMetadata | None = Field(default=None, repr=False)
    """The model's inputs, outputs and environment, which the file also holds."""
    rollout: str | None = None
    """The URI of the rollout that was exported to Minari."""
    dataset: str | None = None
    """The Minari dataset's id."""
    path: str | None = None
    """The dataset's folder."""
    episodes: int | None = None
    """The dataset's episodes."""
    steps: int | None = None
    """The dataset's steps."""
