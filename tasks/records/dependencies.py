"""What an environment's results depend on, besides its config and the code that this names."""

from rollyard.tasks.records.record import File, Part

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
