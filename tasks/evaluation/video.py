"""Records episodes as MP4 videos."""

import contextlib
import itertools
import logging
import tempfile
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import imageio_ffmpeg
import numpy as np

from rollyard.core.errors import EnvError, InputError
from rollyard.core.protocols import Array, Arrays, Outcome
from rollyard.envs.factory import Factory
from rollyard.envs.player import EpisodeSpec, Player
from rollyard.envs.vec_env import VecEnv, rendering_env

logger = logging.getLogger(__name__)
_LONGEST_VIDEO = 3000  # pictures


class VideoEpisode(NamedTuple):
    """An episode to play again, with a caption for each of its steps or for none."""

    spec: EpisodeSpec
    captions: list[str]

    @classmethod
    def of(cls, outcome: Outcome, steps: Arrays) -> Self:
        task = int(steps["task"]) if "task" in steps else None
        captions = [f"task {task}, sub-policy {k}" for k in steps.get("subpolicy", ())]
        return cls(EpisodeSpec(outcome["seed"], task, outcome["frames"]), captions)


class VideoRecorder:
    """Renders in a subprocess, because graphics libraries that find no display may abort.

    The subprocess gets ready in the background, from the moment that the recorder is made.
    """

    def __init__(self, factory: Factory) -> None:
        self._config = factory.config
        self._envs: VecEnv | None = None
        with _warning_on_failure():
            self._envs = rendering_env(factory)

    def record(self, player: Player, episodes: Iterable[VideoEpisode]) -> Iterator[bytes]:
        """Play the episodes again, and yield an MP4 of each, for as long as that works."""
        with _warning_on_failure():
            if self._envs and self._envs.can_render():
                most = _LONGEST_VIDEO * self._config.action_repeat
                for episode in episodes:
                    yield _record(self._envs, replace(player, max_frames=most), episode)
            elif self._envs:
                logger.info("No video: %s does not render as rgb_array.", self._config.id)

    def close(self) -> None:
        if self._envs:
            self._envs.close()


@contextlib.contextmanager
def _warning_on_failure() -> Iterator[None]:
    try:
        yield
    except (EnvError, InputError, OSError, RuntimeError, ValueError) as error:
        logger.warning("No video: %s", str(error).strip().rpartition("\n")[2])


def _record(envs: VecEnv, player: Player, episode: VideoEpisode) -> bytes:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        path = Path(folder, "video.mp4")
        encoder: Generator[None, Array, None] | None = None
        captions = itertools.chain(episode.captions, episode.captions[-1:])

        def add_frame() -> None:
            nonlocal encoder
            player.on_step()
            picture, rate = envs.render()
            if picture is None or picture.shape[2:] not in ((3,), (4,)):
                shape = () if picture is None else picture.shape
                raise ValueError(f"render() gave the shape {shape}, not (H, W, 3).")
            if encoder is None:
                encoder = stack.enter_context(contextlib.closing(_encoder(path, picture, rate)))
            picture = np.ascontiguousarray(picture[..., :3], np.uint8)
            caption = next(captions, "")
            encoder.send(_captioned(picture, caption) if caption else picture)

        list(replace(player, on_step=add_frame, record=False).play(envs, [episode.spec]))
        add_frame()
        stack.close()
        return path.read_bytes()


def _captioned(picture: Array, caption: str) -> Array:
    from PIL import Image, ImageDraw

    image, size = Image.fromarray(picture), max(8, picture.shape[1] // 20)
    style: dict[str, Any] = {"font_size": size, "stroke_width": 2, "stroke_fill": "black"}
    ImageDraw.Draw(image).text((size // 2, size // 4), caption, "white", **style)
    return np.asarray(image)


def _encoder(path: Path, picture: Array, rate: float) -> Generator[None, Array, None]:
    encoder: Generator[None, Array, None] = imageio_ffmpeg.write_frames(
        str(path),
        picture.shape[1::-1],
        fps=rate,
        codec="libx264",
        macro_block_size=1,
        ffmpeg_log_level="error",
        # H.264 needs sides of even length.
        output_params=["-preset", "ultrafast", "-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"],
    )
    next(encoder)
    return encoder
