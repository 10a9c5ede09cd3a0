"""Noise and video backgrounds for control tasks. An episode's seed decides its background."""

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import imageio_ffmpeg
import numpy as np

from rollyard.core.errors import InputError
from rollyard.core.protocols import Array

_SUFFIXES = (".mp4", ".avi", ".mkv", ".mov", ".webm", ".gif")
_MOST_FRAMES = 1000
_TRIED_AT_FIRST = 8
logging.getLogger("imageio_ffmpeg").addFilter(lambda r: "size for reading" not in r.getMessage())


def noise(rng: np.random.Generator, size: int) -> Iterator[Array]:
    while True:
        yield rng.integers(256, size=(size, size, 3), dtype=np.uint8)


def video(rng: np.random.Generator, size: int, clips: tuple[Path, ...]) -> Iterator[Array]:
    """The grey frames of a random clip, from a random start and in a loop."""
    frames = _frames(clips[rng.integers(len(clips))], size, _MOST_FRAMES)
    return (frames[i % len(frames)] for i in itertools.count(int(rng.integers(len(frames)))))


def clips_in(folder: str, key: str) -> tuple[Path, ...]:
    try:
        return _checked_clips(Path(folder).expanduser().resolve())
    except OSError as error:
        raise InputError(
            f"env.kwargs.{key}: cannot read {error.filename}: {error.strerror}."
        ) from None
    except InputError as error:
        raise InputError(f"env.kwargs.{key}: {error}") from None


def _checked_clips(folder: Path) -> tuple[Path, ...]:
    """Decoding every clip of a large set would take minutes, so only a few are tried."""
    files = (path for path in sorted(folder.iterdir()) if not path.name.startswith("."))
    clips = tuple(path for path in files if path.suffix.lower() in _SUFFIXES)
    if not clips:
        raise InputError(f"{folder} holds no video ({', '.join(_SUFFIXES)}).")
    doubtful = [clip for clip in clips if not clip.stat().st_size or not os.access(clip, os.R_OK)]
    for clip in [*doubtful, *clips[:: -(-len(clips) // _TRIED_AT_FIRST)]]:
        _frames(clip, 8, 1)
    return clips


@functools.lru_cache(maxsize=8)
def _frames(clip: Path, size: int, most: int) -> Array:
    """A clip's first frames in grey, `[time, size, size, 1]`."""
    options = ["-vf", f"scale={size}:{size}", "-frames:v", str(most)]
    try:
        reader = imageio_ffmpeg.read_frames(clip, "gray", output_params=options, bits_per_pixel=8)
        with contextlib.closing(reader):
            next(reader)  # its description
            frames = np.frombuffer(b"".join(reader), np.uint8).reshape(-1, size, size, 1)
    except (OSError, RuntimeError, ValueError):
        frames = np.zeros((0, size, size, 1), np.uint8)
    if not len(frames):
        raise InputError(f"{clip} cannot be read as a video. Remove it.")
    return frames
