"""Records episodes as MP4 videos."""

import contextlib
import functools
import itertools
import logging
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import imageio_ffmpeg
import numpy as np

from rollyard.core.errors import EnvError, InputError
from rollyard.core.protocols import Array, Arrays, Outcome
from rollyard.envs.block_player import Block, BlockPlayer
from rollyard.envs.factory import Factory
from rollyard.envs.player import EpisodeSpec, Player
from rollyard.envs.vec_env import BatchedVecEnv, VecEnv, rendering_env
from rollyard.envs.vec_env.single_instance import OpenedOnDemand

logger = logging.getLogger(__name__)
_LONGEST_VIDEO = 3000  # pictures


class VideoEpisode(NamedTuple):
    """An episode to play again, with a caption for each of its steps or for none."""

    spec: EpisodeSpec
    captions: list[str]
    block: Block | None = None

    @classmethod
    def of(cls, spec: EpisodeSpec, outcome: Outcome, steps: Arrays, block: Block | None) -> Self:
        captions = [f"task {spec.task}, sub-policy {k}" for k in steps.get("subpolicy", ())]
        return cls(spec._replace(max_frames=outcome["frames"]), captions, block)


class VideoRecorder:
    """Renders in a subprocess, because graphics libraries that find no display may abort.

    The subprocess gets ready in the background, from the moment that the recorder is made.
    """

    def __init__(self, factory: Factory, blocks: BlockPlayer | None = None) -> None:
        self._factory, self._config, self._blocks = factory, factory.config, blocks
        self._envs: VecEnv | None = None
        with _warning_on_failure():
            self._envs = rendering_env(factory)

    def record(self, player: Player, episodes: Iterable[VideoEpisode]) -> Iterator[bytes]:
        """Play the episodes again, and yield an MP4 of each, for as long as that works."""
        with _warning_on_failure():
            if self._envs and self._envs.can_render():
                most = _LONGEST_VIDEO * self._config.action_repeat
                for episode in episodes:
                    yield self._video(self._envs, replace(player, max_frames=most), episode)
            elif self._envs:
                logger.info("No video: %s does not render as rgb_array.", self._config.id)

    def close(self) -> None:
        if self._envs:
            self._envs.close()

    def _video(self, envs: VecEnv, player: Player, episode: VideoEpisode) -> bytes:
        spec, captions, block = episode
        if not (block and (blocks := self._blocks)):
            return _record(envs.render, lambda p: list(p.play(envs, [spec])), player, captions)
        OpenedOnDemand.close_any()  # if only one instance is allowed
        with contextlib.closing(BatchedVecEnv(self._factory, block.size, render=True)) as batch:
            render = functools.partial(batch.render, spec.number - block.first)
            return _record(
                render, lambda p: blocks.play_in(batch, p, block, [spec]), player, captions
            )


@contextlib.contextmanager
def _warning_on_failure() -> Iterator[None]:
    try:
        yield
    except (EnvError, InputError, OSError, RuntimeError, ValueError) as error:
        logger.warning("No video: %s", str(error).strip().rpartition("\n")[2])


def _record(
    render: Callable[[], tuple[Array | None, float]],
    play: Callable[[Player], object],
    player: Player,
    texts: list[str],
) -> bytes:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        path = Path(folder, "video.mp4")
        encoder: Generator[None, Array, None] | None = None
        captions = itertools.chain(texts, texts[-1:])
        thread = ThreadPoolExecutor(1, "video")  # encodes a picture while the next is drawn
        sent = thread.submit(lambda: None)

        def add_frame() -> None:
            nonlocal encoder, sent
            player.on_step()
            picture, rate = render()
            if picture is None or picture.shape[2:] not in ((3,), (4,)):
                shape = () if picture is None else picture.shape
                raise ValueError(f"render() gave the shape {shape}, not (H, W, 3).")
            if encoder is None:
                encoder = stack.enter_context(contextlib.closing(_encoder(path, picture, rate)))
                stack.enter_context(thread)
            picture = np.ascontiguousarray(picture[..., :3], np.uint8)
            caption = next(captions, "")
            sent.result()
            sent = thread.submit(encoder.send, _captioned(picture, caption) if caption else picture)

        play(replace(player, on_step=add_frame, record=False, on_crash="fail"))
        add_frame()
        sent.result()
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
