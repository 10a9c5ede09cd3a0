"""The results of `evaluate` and `rollout`, as Python returns them and `--json` prints them."""

from collections.abc import Iterator
from typing import Any, Self

from pydantic import ConfigDict

from rollyard.tasks.evaluation.external_players import PlayerSnapshot
from rollyard.tasks.records.commits import Stored
from rollyard.tasks.records.manifests import WEIGHTS, Rollout, Snapshot
from rollyard.tasks.records.scores import Score


class EvaluationSummary(Score):
    """What `rollyard.evaluate` returns: the score, each episode's values, and who played."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    player: str
    """The snapshot's URI, the controller's `module:callable`, or the ONNX file."""
    snapshot: str | None
    """The snapshot's URI. None for a controller or an ONNX file."""
    sha256: str | None
    """The checksum of the weights, the ONNX model or the controller's source code."""
    files: dict[str, str]
    """Checksums of the files that a controller has read."""

    @classmethod
    def of_score(cls, played: Stored[Snapshot], score: Score, **more: Any) -> Self:
        external = played.player if isinstance(played, PlayerSnapshot) else None
        return cls(
            player=external.name if external else played.folder.uri,
            snapshot=None if external else played.folder.uri,
            sha256=played.manifest.files[WEIGHTS].sha256 or None,
            files=external.files() if external else {},
            **dict(score),
            **more,
        )

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        yield "player", self.player
        yield "episodes", len(self.returns)
        yield "mean_return", self.mean_return
        yield "interval", self.interval


class RolloutSummary(EvaluationSummary):
    """What `rollyard.rollout` returns."""

    rollout: str
    """The URI of the folder that holds the episodes."""
    steps: int
    """The frames that were played."""
    videos: list[str]
    """The videos' URIs."""

    @classmethod
    def of_rollout(cls, played: Stored[Snapshot], stored: Stored[Rollout]) -> Self:
        folder, rollout = stored.folder, stored.manifest
        videos = [(folder / path).uri for path in rollout.videos]
        return cls.of_score(
            played, rollout.score, rollout=folder.uri, steps=rollout.frames, videos=videos
        )

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        yield from super().__repr_args__()
        yield "rollout", self.rollout
