"""Whole runs in a pod of the cluster's image. `.ci/build-image` makes one from the Dockerfile."""

import imageio_ffmpeg
import numpy as np
import pytest

from rollyard.infra.stores import open_store
from rollyard.tasks.config.placement import STEPS

pytestmark = pytest.mark.slow
IN_A_POD = [f"{step}.pool=kubernetes" for step in STEPS]


def test_the_demo_is_solved(site, cluster):
    summary, _ = site.command("run", "cartpole", *IN_A_POD, "--json")
    assert summary["mean_return"] >= 475 and summary["videos"]


def test_a_control_task_trains_on_pixels_and_is_filmed(site, cluster, tmp_path):
    summary, _ = site.command("run", "dreamer-dmc", "debug", *IN_A_POD, "--json")
    folder, video = open_store(summary["uri"]), tmp_path / "video.mp4"
    video.write_bytes(folder.read(folder.key_of(summary["videos"][0])))
    _, first, *_, last = imageio_ffmpeg.read_frames(video)
    assert np.frombuffer(first, np.uint8).std() > 10 and first != last
