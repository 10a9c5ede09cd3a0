"""Other Pythons, made without a network."""

import importlib.util
import shutil
import venv
from pathlib import Path

from tests.support.pipelines import ROOT

FOREIGN = ROOT / "tests/support/foreign"
_PACKAGES = (
    "cloudpickle",
    "farama_notifications",
    "gymnasium",
    "numpy",
    "typing_extensions",
    "yaml",
)


def bare_python(folder):
    venv.create(folder, symlinks=True)
    return folder / "bin/python"


def simulator_python(folder):
    """It has Gymnasium, PyYAML and `netsim`, and nothing of Rollyard's."""
    python = bare_python(folder)
    [packages] = folder.glob("lib/*/site-packages")
    for name in _PACKAGES:
        origin = Path(importlib.util.find_spec(name).origin)
        origin = origin.parent if origin.name == "__init__.py" else origin
        (packages / origin.name).symlink_to(origin)
    shutil.copy(FOREIGN / "netsim.py", packages)
    return python
