"""The control suite, really rendered."""

import ctypes.util

import imageio_ffmpeg
import numpy as np
import pytest

from rollyard import InputError
from rollyard.envs.config import EnvConfig
from rollyard.envs.rendering import require_renderer
from tests.support.pipelines import built_env

TRAINING, TESTING = 8, 9  # seeds, by their lowest bits


def make(name, **kwargs):
    return built_env(EnvConfig(id=name, kwargs=kwargs))


def clip(path, levels):
    path.parent.mkdir(exist_ok=True)
    writer = imageio_ffmpeg.write_frames(str(path), (32, 32), quality=10)
    next(writer)
    for level in levels:
        writer.send(np.full((32, 32, 3), level, np.uint8))
    writer.close()
    return str(path.parent)


def pictures(env, seed, steps=2):
    first = env.reset(seed=seed)[0]
    later = [env.step(np.ones(env.action_space.shape))[0] for _ in range(steps)]
    return np.array([seen["image"] for seen in [first, *later]])


@pytest.mark.parametrize("name", ["ball_in_cup_catch", "cup_catch", "finger_turn_easy_none"])
def test_names_may_hold_underscores_and_states_fit_their_space(name):
    env = make(f"dmc_{name}", observation="state")
    seen = env.reset(seed=1)[0]
    assert seen in env.observation_space and "image" not in seen
    np.testing.assert_equal(env.reset(seed=1)[0], seen)
    assert not np.array_equal(env.reset(seed=2)[0]["position"], seen["position"])


def test_a_time_limit_truncates():
    env = make("dmc_cartpole_balance", observation="state")
    env.reset(seed=0)
    flags = [env.step(np.zeros(1))[2:4] for _ in range(1000)]
    assert flags == [(False, False)] * 999 + [(False, True)]


def test_video_replaces_only_the_background_and_follows_the_seed(tmp_path):
    train = clip(tmp_path / "train/a.MP4", range(10, 100, 10))
    test = clip(tmp_path / "test/b.mp4", [240] * 3)
    env = make("dmc_walker_walk_driving", video_dir_train=train, video_dir_test=test, image_size=32)
    plain = pictures(make("dmc_walker_walk", image_size=32), TRAINING)
    seen = pictures(env, TRAINING)
    sky = seen[:, 0, 0, 0].astype(int)
    assert sky.max() < 100 and set(np.round(np.diff(sky), -1)) <= {10, -80}
    # This floor is blue, and stays.
    assert (seen[:, -2:] == plain[:, -2:]).all() and plain[0, -1, 0].argmax() == 2
    assert pictures(env, TESTING)[:, 0, 0].min() > 230
    assert (pictures(env, TRAINING) == seen).all()
    assert len({pictures(env, seed, 0)[0, 0, 0, 0] for seed in range(0, 40, 4)}) > 3


def test_noise_is_new_in_every_frame_and_spares_the_body():
    seen = pictures(make("dmc_cartpole_balance_noise"), TRAINING)
    plain = pictures(make("dmc_cartpole_balance"), TRAINING)
    assert (seen[0] != seen[1]).mean() > 0.8
    assert 0.01 < (seen == plain).all(axis=-1).mean() < 0.2


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (None, "cannot read"),
        ({"notes.txt": b"x"}, "holds no video"),
        ({"a.mp4": b"x"}, "a.mp4 cannot"),
    ],
)
def test_a_useless_video_folder_is_named(tmp_path, files, message):
    good, bad = clip(tmp_path / "good/a.mp4", [1]), tmp_path / "bad"
    for name, data in (files or {}).items():
        bad.mkdir()
        (bad / name).write_bytes(data)
    with pytest.raises(InputError, match=f"video_dir_test: .*{message}"):
        make("dmc_walker_walk_video", video_dir_train=good, video_dir_test=str(bad))


def test_a_background_that_would_not_show_is_refused():
    with pytest.raises(InputError, match="must end in _video"):
        make("dmc_walker_walk", video_dir="clips")
    with pytest.raises(InputError, match="a state has no background"):
        make("dmc_walker_walk_noise", observation="state")


def test_a_mistyped_task_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean dmc_walker_walk"):
        make("dmc_walker_wlak_noise")


@pytest.mark.parametrize(
    ("chosen", "message"), [("", "libEGL or libOSMesa"), ("osmesa", "libosmesa6")]
)
def test_a_missing_graphics_library_is_named(monkeypatch, chosen, message):
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.setenv("MUJOCO_GL", chosen)
    with pytest.raises(InputError, match=message):
        require_renderer()
