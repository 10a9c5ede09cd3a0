"""XLA's compiled code is kept where only its owner can change it, and the next run finds it."""

import os
import subprocess
import sys
import tempfile

import pytest

from rollyard.core import keras_import
from rollyard.core.keras_import import xla_cache

ONE_UPDATE = """
import os, sys
from rollyard.core.keras_import import import_quietly, skip_optional_packages
skip_optional_packages()
import_quietly("keras")
print("TF_XLA_FLAGS" in os.environ, "scipy.signal" in sys.modules)
from benchmarks.bare import bare
with bare("cartpole", "prefill.steps=0", "agent={n_steps: 8, batch_size: 16}") as run:
    run.trainer.advance(lambda: False)
    print(sum(weight.sum() for weight in run.trainer.weights().values()))
import scipy.signal
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


@pytest.mark.integration
def test_a_second_process_compiles_nothing_and_ends_with_the_same_weights(tmp_path, pytestconfig):
    (folder := tmp_path / "with space").mkdir()
    variables = {k: v for k, v in os.environ.items() if k != "TF_XLA_FLAGS"} | {"TMPDIR": folder}

    def update():
        command = [sys.executable, "-c", ONE_UPDATE]
        output = subprocess.check_output(command, env=variables, cwd=pytestconfig.rootpath)
        return output.split(), {file: file.stat().st_ino for file in folder.rglob("*.pb")}

    output, files = update()
    assert output[:2] == [b"False", b"False"]
    assert files
    assert update() == (output, files)


def test_a_folder_that_others_could_write_to_is_not_used(temporary):
    root = xla_cache().parent
    assert root.stat().st_mode & 0o777 == 0o700
    root.chmod(0o770)
    assert xla_cache() is None
    root.chmod(0o700)
    root.symlink_to(root.rename(temporary / "elsewhere"))
    assert xla_cache() is None


def test_other_threads_have_a_folder_of_their_own(temporary, monkeypatch):
    usual = xla_cache()
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "3")
    assert xla_cache() != usual


def test_only_the_newest_code_is_kept(temporary, monkeypatch):
    monkeypatch.setattr(keras_import, "_MOST_CACHED", 2)
    (folder := xla_cache()).mkdir()
    for age, name in enumerate("bcad"):
        (file := folder / f"{name}.pb").touch()
        os.utime(file, (100 - age, 100 - age))
    xla_cache()
    assert sorted(file.stem for file in folder.iterdir()) == ["b", "c"]
