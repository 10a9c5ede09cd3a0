"""Whether another machine has the input files that a job has.

The working directory is copied to it, but a file at an absolute path is each machine's own.
"""

from collections.abc import Iterable
from pathlib import Path

from rollyard.core.errors import InputError
from rollyard.envs.portable.checksums import checksum


def absolute_files(paths: Iterable[str]) -> dict[str, str]:
    """This machine's checksums of those that it has."""
    absolute = (path for path in paths if path.startswith(("/", "~")))
    return {path: found for path in absolute if (found := checksum(Path(path)))}


def require_same(expected: dict[str, str], found: dict[str, str], where: str = "") -> None:
    """A file that is missing is left for the environment to miss: it may have been sent a copy."""
    if names := [name for name in sorted(found) if found[name] != expected.get(name, found[name])]:
        raise InputError(f"{where}These are not as where the job runs: {', '.join(names)}.")
