"""Playing a snapshot and keeping every step."""

import contextlib
import io
from statistics import fmean

import numpy as np

from rollyard.core.protocols import Arrays, Episode
from rollyard.core.seeds import Purpose
from rollyard.infra.stores import Store
from rollyard.tasks.arena import Arena, episode_seeds
from rollyard.tasks.policies import policy_of
from rollyard.tasks.progress import Progress, report
from rollyard.tasks.records.manifests import WEIGHTS, Rollout, Snapshot
from rollyard.tasks.records.record import File, Stored, commit, write_files
from rollyard.tasks.video import Camera


def roll_out(
    arena: Arena,
    snapshot: Stored[Snapshot],
    folder: Store,
    *,
    seed: int,
    episodes: int | None,
    frames: int | None = None,
    videos: int,
    below: str = "",
) -> Stored[Rollout]:
    """Stops at `episodes` or at `frames`, whichever comes first. One episode is held at a time."""
    player = arena.player(policy_of(snapshot), record=True)
    seeds = episode_seeds(seed, Purpose.ROLLOUT, episodes)
    if frames:
        games = player.play_for(arena.lanes[0], seeds, frames)
    else:
        games = player.play(arena.lanes, seeds)
    files: dict[str, File] = {}
    played: list[Episode] = []
    total = 0
    with (
        contextlib.closing(Camera(arena.factory)) if videos else contextlib.nullcontext() as camera
    ):
        for episode in games:
            name = f"episode-{len(played):05d}.npz"
            files |= write_files(folder, {name: _npz(episode.pop("steps"))}, below)
            played.append(episode)
            total += episode["outcome"]["frames"]
            recent = fmean(episode["outcome"]["reward"] for episode in played[-100:])
            done, goal = (len(played), episodes) if episodes else (total, frames or 0)
            report(Progress("rollout", done, goal, recent))

        filmed = [episode["outcome"] for episode in played[:videos]]
        for index, video in enumerate(camera.film(player, filmed) if camera else []):
            files |= write_files(folder, {f"video-{index:05d}.mp4": video}, below)

    if played[-1]["capped"] and played[-1]["outcome"]["frames"] < arena.max_frames:
        played.pop()  # cut short by `frames`: its steps are kept, but it has no return
    rollout = Rollout(
        files=files,
        snapshot=snapshot.folder.name,
        weights_sha256=snapshot.manifest.files[WEIGHTS].sha256,
        frames=total,
        score=arena.scored(played),
    )
    return commit(folder, rollout)


def _npz(arrays: Arrays) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()
