"""The manifests that a run and its steps commit. docs/reference/store.md shows their paths."""

from typing import Any, ClassVar

from rollyard.envs.config import Metrics
from rollyard.tasks.records.actor_batch_counts import BatchCounts
from rollyard.tasks.records.commits import File, Link, Manifest, Part
from rollyard.tasks.records.score_ranges import TrainingRanges
from rollyard.tasks.records.scores import Score

WEIGHTS = "weights.safetensors"
STATE = "state.safetensors"
PROBE = "probe.safetensors"
METRICS = "metrics.jsonl"
ROWS = "rows.safetensors"
EPISODES = "episodes.safetensors"
RECORDING = "recording.safetensors"
REPORT_FILE = "report.html"
INPUTS_FOLDER = "inputs"
PLAYED_FOLDER = "played"
PLAYED_BY_COMMANDS = "_played"

TRAINING, EVALUATION = "env", "evaluate.env"
"""The keys of a run's environments. The second exists only if the config sets it."""
CHANGED = "changed to "
"""The prefix of the checksum of a file that changed while the run was live."""


class Dependencies(Part):
    """What an environment's results depend on, besides its config and its source code."""

    settings: str
    """A checksum of the environment's config."""
    files: dict[str, str] = {}
    """Checksums by path. A path that ends in a slash stands for the names in that folder."""
    unopened: list[str] = []
    """The files that the config names, and that no Python code has been seen to read."""
    outputs: list[str] = []
    """The files that the environment writes. They are not inputs."""
    libraries: dict[str, str] = {}
    """Checksums of the installed libraries that the environment has imported."""
    variables: dict[str, str] = {}
    """16-bit checksums of the `${env:NAME}` values that are plain settings."""
    cpu: str = ""
    recording: File | None = None
    """The file of random episodes to replay. None if they would not repeat."""
    deviation: int | None = None
    """If a replay differed during the run, a checksum of the first step that did."""

    @property
    def checksums(self) -> dict[str, str]:
        """The files' checksums, as they were last seen."""
        return {path: value.removeprefix(CHANGED) for path, value in self.files.items()}

    @property
    def changed_while_live(self) -> set[str]:
        """The files that changed while the run was live."""
        return {path for path, value in self.files.items() if value.startswith(CHANGED)}


class Origin(Part):
    """The snapshot that a warm start copied."""

    uri: str
    weights_sha256: str


class RunManifest(Manifest):
    """The facts at a run's first start. Its only file is a warm start's `WEIGHTS`."""

    filename: ClassVar[str] = "run.json"
    config: dict[str, Any]
    identity: dict[str, Any]
    """The learning keys that were not at their defaults."""
    spaces: dict[str, Any]
    code: dict[str, str]
    inputs: dict[str, str]
    demonstrations: dict[str, str] = {}
    """Checksums of `prefill.episodes`, `prefill.policy`, and the files that a controller reads."""
    inexact: list[str]
    dependencies: dict[str, Dependencies] = {}
    origin: Origin | None
    packages: dict[str, str]
    git: dict[str, str | bool] | None


class Chunk(Manifest):
    """Consecutive episodes of a prefill, or of a step that is unfinished, in `EPISODES`."""

    episodes: int
    frames: int


class Prefill(Manifest):
    """A finished prefill, which names the folders of its chunks."""

    chunks: list[str]
    demonstrations: list[str] = []
    """The chunks that were imported, or played by `prefill.policy`."""
    frames: int
    baseline: Score
    """The score of the random episodes that ended."""


class ReplayChunk(Manifest):
    """A replay buffer's rows from `start` up to `stop`, in the file `ROWS`."""

    start: int
    stop: int
    previous: Link | None


class ReplayTail(Part):
    """The rows that a checkpoint's replay buffer holds, and the newest chunk of them."""

    start: int
    stop: int
    newest: Link | None


class Checkpoint(Manifest):
    """A checkpoint: `WEIGHTS`, `STATE`, the `METRICS` since the one before, and a `PROBE`."""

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
    """One round's score, perhaps with a `RECORDING` of its episodes.

    A meta-learner's also has `WEIGHTS` with its adapted masters, and a `PROBE`.
    """

    step: int
    weights_sha256: str
    conditions: str
    """A checksum of the environment and the settings. Scores compare only if it is equal."""
    score: Score
    metrics: Metrics = {}
    """`env.metrics` at the time of the evaluation. Before format 5, it was not recorded."""

    def score_under(self, metrics: Metrics) -> Score:
        """Return the score with `missing` filled in, less the metrics that were redefined."""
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
    """A self-contained policy: `WEIGHTS`, and a `PROBE` of how it acted in training."""

    run: str
    step: int
    config: dict[str, Any]
    spaces: dict[str, Any]
    code: dict[str, str]
    dependencies: Dependencies | None = None
    """The scoring environment's dependencies. Its repeatable episodes are in `RECORDING`."""
    score: Score
    training: TrainingRanges | None = None


class Rollout(Manifest):
    """A rollout: an `episode-N.npz` for each episode, some `video-N.mp4`, and perhaps CSV files."""

    snapshot: str
    weights_sha256: str
    frames: int
    score: Score
    video_episodes: list[int] = []
    """The episode that each video shows. Before format 4, videos were of the first ones."""
    played_alone: int | None = None
    """If a batched simulator played blocks: how many episodes came before the first block."""

    @property
    def own_seeds(self) -> list[int]:
        """The seeds of the first episodes, as far as a seed and the actions repeat each."""
        return self.score.seeds[: self.played_alone]

    @property
    def videos(self) -> list[str]:
        return [file.path for file in self.filmed.values()]

    @property
    def filmed(self) -> dict[int, File]:
        """The videos, by their episode's number."""
        videos = [file for name, file in self.files.items() if name.endswith(".mp4")]
        return dict(zip(self.video_episodes or range(len(videos)), videos, strict=True))
