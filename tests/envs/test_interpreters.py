"""Environments that run in another Python."""

import ast
import contextlib
import os
import shutil
import subprocess
import sys

import imageio_ffmpeg
import numpy as np
import pytest

from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.core.errors import EnvError, InputError
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.fingerprint import code_fingerprint
from rollyard.envs.player import EpisodeSpec, Player
from rollyard.envs.vec_env import open_vec_env
from rollyard.tasks.evaluation.video import VideoEpisode, VideoRecorder
from rollyard.tasks.records import array_trees
from tests.support.interpreters import FOREIGN, bare_python, simulator_python
from tests.support.pipelines import ENVS, ROOT
from tests.support.sites import is_alive, until

FILES = {name: str(FOREIGN / f"{name}.yaml") for name in ("rules", "laydown")}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return str(simulator_python(tmp_path_factory.mktemp("python")))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # and yet it must see none of ours


@contextlib.contextmanager
def env_of(name, **keys):
    config = EnvConfig(id=name if ":" in name or "-" in name else f"{ENVS}:{name}", **keys)
    with open_vec_env(Factory.of(config), 1) as envs:
        yield envs


def play(name, task=None, **keys):
    with env_of(name, **keys) as envs:
        spaces = envs.spaces
        player = Player(RandomPolicy(spaces), spaces, False, 50, True)
        episodes = list(player.play(envs, [EpisodeSpec(4, task), EpisodeSpec(2, task)]))
        return spaces.describe(), envs.time_limit(), episodes


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("Spaced", {"kwargs": {"observation": "nested", "action": "multi"}}),
        ("Spaced", {"kwargs": {"observation": "scalar", "action": "open"}, "parallel": "process"}),
        ("Walk", {"wrappers": f"{ENVS}:Bonus", "metrics": {"left": "sum"}, "action_repeat": 2}),
        ("Targets", {"task": 1}),
        ("Pendulum-v1", {"time_limit": 9}),
    ],
)
def test_it_plays_as_it_would_here(python, name, keys):
    here = play(name, **keys | {"parallel": "none"})
    np.testing.assert_equal(play(name, python=python, **keys), here)


def test_a_simulator_may_print_read_and_put_anything_in_info(python, capfd, monkeypatch):
    monkeypatch.setenv("HOME", os.path.dirname(python))  # noqa: PTH120
    monkeypatch.setenv("NAME", "python")
    *_, episodes = play("netsim:Network", kwargs=FILES, python="~/${env:NAME}", metrics=["down"])
    down = [np.sum(episode["steps"]["observation.up"][-1] == 0) for episode in episodes]
    assert [episode["outcome"]["metrics"]["down"] for episode in episodes] == down != [0, 0]
    assert "The network is up. ''" in capfd.readouterr().out
    with pytest.raises(EnvError, match=r"needs a number in info\['agents'\], not a list"):
        play("netsim:Network", kwargs=FILES, python=python, metrics=["agents"])


def test_a_state_is_the_same_there_as_here_and_restores(python):
    action = np.array([2])
    with (
        env_of("SavingWalk", time_limit=3) as here,
        env_of("SavingWalk", time_limit=3, python=python) as there,
    ):
        here.reset([5]), here.step(action)
        saved = here.state()
        assert there.restore(saved) == [True]
        assert array_trees.pack(there.state()) == array_trees.pack(saved)
        for _ in range(2):
            np.testing.assert_equal(last := there.step(action), here.step(action))
        assert last.truncated[0]


def test_its_source_is_found_and_an_edit_noticed(python, tmp_path):
    (tmp_path / "mine.py").write_text("import netsim, prices\nwrap = print\n")
    factory = Factory.of(EnvConfig(id="netsim:Network", wrappers="mine:wrap", python=python))
    found = []
    for price in (1, 20):
        (tmp_path / "prices.py").write_text(f"PRICE = {price}\n")
        found.append(code_fingerprint(factory))
    assert list(found[0]) == ["mine.py", "netsim.py", "prices.py"]
    assert [name for name in found[0] if found[0][name] != found[1][name]] == ["prices.py"]


def test_it_is_filmed(python, tmp_path):
    with env_of("Walk") as envs:
        spaces = envs.spaces
    factory = Factory.of(EnvConfig(id=f"{ENVS}:Walk", kwargs={"length": 4}, python=python))
    with contextlib.closing(VideoRecorder(factory)) as recorder:
        [video] = recorder.record(
            Player(RandomPolicy(spaces), spaces, False, 50), [VideoEpisode(EpisodeSpec(1), [])]
        )
    (tmp_path / "video.mp4").write_bytes(video)
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "video.mp4")[0] == 5


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)raised in .* with seed 4:.*environments.py.*cannot reach \$\{env:TOKEN\}"),
        ("die", r"with seed 4: The subprocess of .*Faulty ended: exit code 7\.$"),
    ],
)
def test_an_error_or_a_crash_is_reported_with_its_seed(python, monkeypatch, fault, message):
    monkeypatch.setenv("TOKEN", "hunter2")
    with pytest.raises(EnvError, match=message):
        play(
            "Faulty",
            kwargs={"fault": fault, "secret": "${env:TOKEN}"},
            python=python,
            max_restarts=0,
        )


@pytest.mark.parametrize(
    "ending",
    ["envs.close()", "envs.set_tasks([1]); envs.reset([0])"],
)
def test_nothing_that_it_started_is_left_behind(python, ending):
    """With a task, the simulator hangs in native code, and its parent is killed."""
    config = EnvConfig(id="netsim:Network", kwargs=FILES | {"helper": True}, python=python)
    script = (
        "import os, psutil; from rollyard.envs.factory import EnvConfig, Factory\n"
        "from rollyard.envs.vec_env import single_env\n"
        f"envs = single_env(Factory.of(EnvConfig(**{config.model_dump()})))\n"
        "print(*(child.pid for child in psutil.Process().children(True)), flush=True)\n"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script + ending], stdout=subprocess.PIPE
    ) as parent:
        pids = next(line.split() for line in parent.stdout if line[:1].isdigit())
    assert len(pids) == 2
    until(lambda: not any(is_alive(int(pid)) for pid in pids), "the end of the simulator", 60)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/no/python", "/no/python is not a program on this machine"),
        ("{}", "is a folder. Add /bin/python"),
        ("{}/bin/python", "cannot import Gymnasium .ModuleNotFoundError.*Install gymnasium"),
        (shutil.which("false"), r"ended at once \(exit code 1\). Name a Python"),
    ],
)
def test_an_unfit_interpreter_is_refused(run, store, tmp_path, path, message):
    bare_python(tmp_path / "bare")
    with pytest.raises(InputError, match=f"env.python: .*{message}"):
        run(f"env.python={path.format(tmp_path / 'bare')}")
    assert not store.exists()


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("netsim:Netwerk", {}, "netsim has no Netwerk. Did you mean Network"),
        ("netsim:Network", FILES | {"rules": "none.yaml"}, "cannot build.*none.yaml"),
        ("Spaced", {"observation": "text"}, "space Text at name is not supported"),
        ("UnsavableWalk", {}, "A state holds a object, which cannot be saved"),
    ],
)
def test_an_unfit_environment_is_refused(python, name, kwargs, message):
    with (
        pytest.raises(InputError, match=message),
        env_of(name, kwargs=kwargs, python=python) as envs,
    ):
        envs.spaces, envs.state()


def test_what_is_loaded_there_is_written_for_python_3_9():
    core = [
        ROOT / f"rollyard/core/{name}.py"
        for name in ("child_process", "errors", "secret_detection")
    ]
    for path in [*(ROOT / "envs/portable").glob("*.py"), *core]:
        tree = ast.parse(path.read_text(), feature_version=(3, 9))
        if "from __future__ import annotations" not in path.read_text():
            hints = [
                getattr(n, key, None) for n in ast.walk(tree) for key in ("annotation", "returns")
            ]
            assert not [hint for hint in hints if hint and "|" in ast.unparse(hint)], path
