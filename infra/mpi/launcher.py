"""The command that starts ranks, and the variables that they start with."""

import importlib.util
import os
import shlex
import shutil
import sys
from pathlib import Path

from rollyard.core.errors import InputError

LAUNCHER = "ROLLYARD_MPI_LAUNCHER"
HOSTFILE = "ROLLYARD_MPI_HOSTFILE"
_DEFAULTS = {
    # A rank is one core's worth of work.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
}
_INSTALL = "Install the mpich extra: pip install '.[mpich]' in Rollyard's folder"


def require_launcher(keys: list[str]) -> None:
    """Refuses the config keys that ask for ranks, if this machine cannot start ranks."""
    try:
        if keys:
            launch_command(1)
    except InputError as error:
        raise InputError(f"{keys[0]}: {error}") from None


def launch_command(ranks: int) -> list[str]:
    """The launcher's command, without the program. Raises InputError if ranks cannot start here."""
    try:
        name, *options = shlex.split(os.environ.get(LAUNCHER, "")) or ["mpiexec"]
    except ValueError as error:
        raise InputError(f"{LAUNCHER} is not a command: {error}.") from None
    # An environment that is not activated has its programs beside its Python.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if not (program := shutil.which(os.path.expanduser(name), path=path)):  # noqa: PTH111
        raise InputError(
            f"Ranks are started by {name}, which is not found here. {_INSTALL}, or name your "
            f"site's launcher in {LAUNCHER}."
        )
    if not importlib.util.find_spec("mpi4py"):
        raise InputError(f"Ranks need mpi4py. {_INSTALL}, or '.[mpi]' for your site's own MPI.")
    if named := os.environ.get(HOSTFILE):
        hostfile = Path(named).expanduser().absolute()
        if not hostfile.is_file():
            raise InputError(f"The host file {hostfile} ({HOSTFILE}) is not found here.")
        options += ["-machinefile", str(hostfile)]  # as MPICH, Open MPI and Intel MPI all take it
    return [str(Path(program).absolute()), *options, "-n", str(ranks)]


def rank_variables() -> dict[str, str]:
    """The ranks' variables. Launchers copy them to other hosts, so Prefect's are left out."""
    return _DEFAULTS | {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
