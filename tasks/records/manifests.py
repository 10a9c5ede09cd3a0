"""What a run and each of its steps commit. docs/reference/store.md shows where."""

from typing import Any, ClassVar

from rollyard.envs.config import Metrics
from rollyard.tasks.records.batch_counts import BatchCounts
from rollyard.tasks.records.commits import File, Link, Manifest, Part
from rollyard.tasks.records.score_ranges import TrainingRanges
from rollyard.tasks.records.scores import Score

TRAINING, EVALUATION = "env", "evaluate.env"
"""A run's environments. It has the second only if its config sets `evaluate.env`."""
CHANGED = "changed to "
"""Stands before the checksum of a file that changed while the run was live."""


class Dependencies(Part):
    settings: str
    """A checksum of the environment's config."""
    files: dict[str, str] = {}
    """Checksums by path. A path that ends in a slash stands for the names in that folder."""
    unopened: list[str] = []
    """Those that the config names, and that no Python code has been seen to read."""
    outputs: list[str] = []
    """Files that the environment writes, which are no inputs."""
    libraries: dict[str, str] = {}
    variables: dict[str, str] = {}
    """16-bit checksums of the `${env:NAME}` values that are plain settings."""
    cpu: str = ""
    recording: File | None = None
    """Random episodes to replay, below the run's folder. None if they would not repeat."""
    deviation: int | None = None
    """If the live run found that they play differently: a checksum of the first such step."""

    @property
    def checksums(self) -> dict[str, str]:
        """Of the files, as they were last seen."""
        return {path: value.removeprefix(CHANGED) for path, value in self.files.items()}


WEIGHTS = "weights.safetensors"
STATE = "state.safetensors"
PROBE = "probe.safetensors"
METRICS = "metrics.jsonl"
ROWS = "rows.safetensors"
EPISODES = "episodes.safetensors"
RECORDING = "recording.safetensors"


class Origin(Part):
    """The snapshot that a warm start copied."""

    uri: str
    weights_sha256: str


class RunManifest(Manifest):
    """What was true when a run first started. Its only file is a warm start's `WEIGHTS`."""

    filename: ClassVar[str] = "run.json"
    config: dict[str, Any]
    identity: dict[str, Any]
    """The learning keys that were not at their defaults."""
    spaces: dict[str, Any]
    code: dict[str, str]
    inputs: dict[str, str]
    inexact: list[str]
    dependencies: dict[str, Dependencies] = {}
    origin: Origin | None
    packages: dict[str, str]
    git: dict[str, str | bool] | None


class Chunk(Manifest):
    """Consecutive random episodes, in `EPISODES`."""

    episodes: int
    frames: int


class Prefill(Manifest):
    chunks: list[str]
    frames: int
    baseline: Score
    """Of the random episodes that ended."""


class ReplayChunk(Manifest):
    """The rows from `start` up to `stop`, in `ROWS`."""

    start: int
    stop: int
    previous: Link | None


class ReplayTail(Part):
    """A checkpoint's replay has the rows from `start` up to `stop`."""

    start: int
    stop: int
    newest: Link | None


class Checkpoint(Manifest):
    """`WEIGHTS`, `STATE`, the `METRICS` since the checkpoint before, and a `PROBE`."""

    step: int
    episodes: int
    seconds: float
    ends_round: bool
    machine: dict[str, str]
    versions: dict[str, str] = {}
    """Checksums of the environment's libraries and variables, where it was trained."""
    replay: ReplayTail | None = None
    batches: BatchCounts | None = None
    training: TrainingRanges | None = None

    @property
    def weights_sha256(self) -> str:
        return self.files[WEIGHTS].sha256


class Evaluation(Manifest):
    """Perhaps with a `RECORDING`. A meta-learner's has `WEIGHTS` with masters, and a `PROBE`."""

    step: int
    weights_sha256: str
    conditions: str
    """A checksum of the environment and rules of play. Only equal conditions compare."""
    score: Score
    metrics: Metrics = {}
    """`env.metrics` as it then was. Before format 5, it was not recorded."""

    def score_under(self, metrics: Metrics) -> Score:
        """With `missing` filled in, and without the metrics that have since been redefined."""
        columns = dict(self.score.metrics)
        for name in columns.keys() & metrics:
            now = metrics[name]
            then = self.metrics.get(name, now)
            if then.reduce != now.reduce or then.missing not in (None, now.missing):
                del columns[name]
            else:
                columns[name] = [now.missing if value is None else value for value in columns[name]]
        return self.score.but(metrics=columns)


class Snapshot(Manifest):
    """A policy that needs nothing else: `WEIGHTS`, and a `PROBE` of how it acted in training."""

    run: str
    step: int
    config: dict[str, Any]
    spaces: dict[str, Any]
    code: dict[str, str]
    dependencies: Dependencies | None = None
    """Of the environment that scored it, whose episodes are in `RECORDING` if they repeat."""
    score: Score
    training: TrainingRanges | None = None


class Rollout(Manifest):
    """An `episode-N.npz` for each episode, some `video-N.mp4`, and perhaps CSV tables."""

    snapshot: str
    weights_sha256: str
    frames: int
    score: Score
    video_episodes: list[int] = []
    """The episode that each video shows. Before format 4, videos were of the first ones."""

    @property
    def videos(self) -> list[str]:
        return [file.path for file in self.filmed.values()]

    @property
    def filmed(self) -> dict[int, File]:
        """The videos, by their episode's number."""
        videos = [file for name, file in self.files.items() if name.endswith(".mp4")]
        return dict(zip(self.video_episodes or range(len(videos)), videos, strict=True))
