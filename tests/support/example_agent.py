"""The agent in `examples/`, installed as its users would."""

import shutil
import subprocess
import sys

from tests.support.pipelines import ROOT

SOURCE = ROOT / "examples/linear-agent"


def install(folder):
    """Returns the folder to put on the import path."""
    copy = shutil.copytree(SOURCE, folder / "source")  # a build leaves files beside its source
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline]
    subprocess.run([*pip, "--target", folder / "site", copy], check=True)
    return folder / "site"
