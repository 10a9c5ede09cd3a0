"""The command that starts ranks, and the variables that they start with."""

import importlib.util
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

from rollyard.core.errors import InputError
from rollyard.core.gpus import VISIBLE, take_gpus
from rollyard.core.libraries import THREAD_VARIABLES, users_variables

LAUNCHER = "ROLLYARD_MPI_LAUNCHER"
HOSTFILE = "ROLLYARD_MPI_HOSTFILE"
_DEFAULTS = {
    # A rank is one core's worth of work.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    **dict.fromkeys(THREAD_VARIABLES, "1"),
    # A rank that waits leaves its core to others.
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    # Open MPI 4 and 5 would bind rank 0 of every job to core 0, and refuse more ranks than cores.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
_INHERITED = "ROLLYARD_MPI_INHERITED"  # a rank that has it was given the job's variables
_JOBS_GPUS = "ROLLYARD_MPI_GPUS"
# Slurm's comes last, since ranks of mpiexec inherit it from a batch script.
_LOCAL_RANK = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
# Read before a rank can be sent anything. They hold no secrets, so a command line may show them.
_READ_AT_START = re.compile(
    r"PYTHON[A-Z]+|LD_LIBRARY_PATH|LD_PRELOAD|(MPI4PY|MKL|NPY|OMP|OPENBLAS)_\w+"
)
# Where a host or its launcher has set one of these, the job's value is not true there.
_OF_THE_HOST = re.compile(
    r"CUDA_VISIBLE_DEVICES|HOSTNAME|TMPDIR|(OMPI|OPAL|ORTE|PMI|PMIX|PRTE|SLURM|SSH)_\w+"
)
_INSTALL = "Install the mpich extra: pip install '.[mpich]' in Rollyard's folder"


def require_launcher(keys: list[str]) -> None:
    """Refuses the config keys that ask for ranks, if this machine cannot start ranks."""
    try:
        if keys:
            launch_command(1)
    except InputError as error:
        raise InputError(f"{keys[0]}: {error}") from None


def launch_command(ranks: int) -> list[str]:
    """The command, without the program. Raises InputError if ranks cannot start here."""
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
    early = [f"{k}={v}" for k, v in rank_variables().items() if _READ_AT_START.fullmatch(k)]
    early += [f"{_JOBS_GPUS}={os.environ[VISIBLE]}"] if VISIBLE in os.environ else []
    return [str(Path(program).absolute()), *options, "-n", str(ranks), "/usr/bin/env", *early]


def rank_variables() -> dict[str, str]:
    """The ranks' variables. They reach other hosts, so Prefect's are left out."""
    ours = {k: v for k, v in users_variables().items() if not k.startswith("PREFECT_")}
    return _DEFAULTS | ours | {_INHERITED: "1"}


def take_ranks_gpu() -> None:
    """Leaves this rank its own one of the job's GPUs, or of those that a scheduler has given it."""
    if _JOBS_GPUS in os.environ:
        os.environ.setdefault(VISIBLE, os.environ[_JOBS_GPUS])
    take_gpus(next((int(os.environ[name]) for name in _LOCAL_RANK if name in os.environ), 0))


def adopt_variables(variables: dict[str, str]) -> None:
    """Sets the job's variables in a rank that lacks them, as Open MPI's on other hosts do."""
    if _INHERITED not in os.environ:
        os.environ |= variables | {k: v for k, v in os.environ.items() if _OF_THE_HOST.fullmatch(k)}
