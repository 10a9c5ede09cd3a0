"""What travels with a run, and what a pool checks when it arrives."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rollyard import InputError
from rollyard.api.training import plan_run
from rollyard.infra.stores import open_store
from rollyard.tasks.dependencies import bundles, pool_checks
from rollyard.tasks.planning.claim import claim
from rollyard.tasks.runs.run import open_run_handle
from tests.support.pipelines import ROOT


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/support/project", tmp_path / "project")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder
    for name in ("corridor", "physics"):
        sys.modules.pop(name, None)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def planned(*overrides):
    sources = ["corridor.yaml", "agent.kind=toy", *overrides]
    plan = plan_run(sources, None, open_store("my store"), False, False)
    return plan, pool_checks.bundle_for(plan.config, plan.code, plan.store)


@pytest.mark.parametrize("repository", [True, False])
def test_ignored_hidden_and_stored_files_stay_behind(repository):
    left = [
        "a.log",
        "data/big.bin",
        ".env",
        "maps/.aws/credentials",
        "my store/x",
        "runs/y",
        "b.mp4",
    ]
    write(dict.fromkeys([*left, "data/små kart.txt", "vendor/sim.py", "vendor/build.o"], "x"))
    write({".gitignore": "*.log\r\n", "data/.gitignore": "*.bin", "vendor/.gitignore": "*.o"})
    write({".rollyardignore": "\ufeff*.mp4\r\n"})
    Path("settings.env").symlink_to(".env")
    Path("sim.py").symlink_to("vendor/sim.py")
    for folder in ["vendor", *(["."] if repository else [])]:
        subprocess.run(["git", "init", "--quiet", folder], check=True)
    if repository:
        subprocess.run(["git", "add", ".env", "physics.py"], check=True)
    assert bundles.names(planned()[1]) == [
        *("corridor.py", "corridor.yaml", "data/små kart.txt", "maps/short.txt", "physics.py"),
        *("sim.py", "vendor/sim.py"),
    ]


def test_equal_files_give_equal_bytes_and_arrive_as_they_were(project):
    write({"simulate.sh": "#!/bin/sh", "src/inner.py": "VALUE = 7"})
    Path("simulate.sh").chmod(0o700)
    sys.path.append("src")
    first = planned()[1]
    os.utime("physics.py", (0, 0))
    assert planned()[1] == first
    with bundles.working_in(first):
        copy = Path.cwd()
        assert os.access("simulate.sh", os.X_OK) and not os.access("physics.py", os.X_OK)
        assert sys.path[:2] == [str(copy), str(copy / "src")] and copy != project
    assert not copy.exists() and Path.cwd() == project


def test_nothing_travels_for_an_installed_environment():
    plan = plan_run(["cartpole"], None, open_store("runs"), False, False)
    assert pool_checks.bundle_for(plan.config, plan.code, plan.store) is None


@pytest.mark.parametrize("needed", ["physics.py", "maps/short.txt"])
def test_a_needed_file_that_would_stay_behind_is_named(needed):
    write({".gitignore": needed})
    with pytest.raises(InputError, match=f"needs {needed}, which would not reach the pools"):
        planned()


def test_a_named_folder_that_would_stay_behind_is_warned_of(caplog):
    write({".gitignore": "data", "data/a.txt": "1"})
    planned("env.kwargs.gate=null", "evaluate.env.kwargs.gate=data")
    assert "The folder data is empty or ignored" in caplog.text


def test_a_folder_over_the_limit_is_refused_unread():
    write({"videos/big.raw": ""})
    os.truncate("videos/big.raw", 10**12)
    with pytest.raises(InputError, match=r"100 MiB.*largest: videos"):
        planned()


def test_a_pool_refuses_code_or_inputs_that_differ_there(tmp_path):
    layout = tmp_path / "outside.txt"
    layout.write_text("3")
    plan, bundle = planned(f"env.kwargs.layout={layout}")
    run = open_run_handle(claim(plan, bundle))
    assert bundles.bundle_of(run) == bundle
    assert pool_checks.require_same_environment(run, prefills=True) == []
    layout.write_text("4")
    with pytest.raises(InputError, match=r"outside\.txt"):
        pool_checks.require_same_environment(run, prefills=True)
    [doubt] = pool_checks.require_same_environment(run, prefills=False)
    assert "outside.txt" in doubt
    layout.unlink()
    write({"physics.py": "def slip(rng): return 0"})
    with pytest.raises(InputError, match=r"outside\.txt, physics\.py\. Update them there"):
        pool_checks.require_same_environment(run, prefills=False)


def test_a_pool_refuses_another_release():
    pool_checks.require_release(open_run_handle(claim(*planned())).state.release)
    with pytest.raises(InputError, match=r"started with 0\.1\.0"):
        pool_checks.require_release("0.1.0")
