"""The agents in `examples/`, installed as their users would."""

import shutil
import subprocess
import sys

from tests.support.pipelines import ROOT

SOURCE = ROOT / "examples/linear-agent"
KERAS_SOURCE = ROOT / "examples/q-agent"


def install(folder):
    """Returns the folder to put on the import path."""
    # A build leaves files beside its source.
    copies = [shutil.copytree(source, folder / source.name) for source in (SOURCE, KERAS_SOURCE)]
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline]
    subprocess.run([*pip, "--target", folder / "site", *copies], check=True)
    return folder / "site"
