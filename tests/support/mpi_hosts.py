"""Two hosts for MPI's ranks: network namespaces on a bridge, reached by a stand-in for ssh."""

import contextlib
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

_SET_UP = """
ip link set lo up
ip link set wire up
ip address add {address}/24 dev wire
hostname {name}
mount -t sysfs none /sys # where MPI looks for devices
mount -t tmpfs none /dev/shm
"""
# As after a login, a command gets none of the caller's variables, and a few of the host's own.
_SSH = """#!/bin/sh
[ "$1" = -x ] && shift
host=$(cat {folder}/$1)
shift
exec nsenter --all --target $host env -i PATH=/usr/sbin:/usr/bin HOME=/ TZ=UTC sh -c "$*"
"""


def open_mpi():
    """The variables that choose Open MPI over the MPICH that is installed beside Python."""
    if not shutil.which("mpiexec.openmpi"):
        pytest.skip("Open MPI is missing. On Debian: apt-get install openmpi-bin")
    return {
        "ROLLYARD_MPI_LAUNCHER": "mpiexec.openmpi --allow-run-as-root",
        "MPI4PY_LIBMPI": "libmpi.so.40",
    }


@dataclass(frozen=True)
class Hosts:
    variables: dict[str, str]
    """For the job or its worker. With them, rank 0 starts on `near`, and rank 1 on `far`."""
    address: str
    """This machine's, on the bridge. The store has to listen there, for rank 0."""
    private: Path
    """A folder that `near` shares with this machine. On `far`, it is another, empty one."""

    def run_on(self, name, command):
        subprocess.run([self.private.with_name("ssh"), name, command], check=True)


@contextlib.contextmanager
def two_hosts(folder, library="openmpi"):
    """Starts `near` and `far`, for `openmpi` or `mpich`. All that runs on them ends with them."""
    if os.geteuid() != 0 or _shell("ip route show default"):
        pytest.skip("This adds a bridge to the network, so it only runs under .ci/offline.")
    variables = open_mpi() if library == "openmpi" else {}
    private, ssh, hostfile = folder / "private", folder / "ssh", folder / "hostfile"
    private.mkdir(parents=True)
    ssh.write_text(_SSH.format(folder=folder))
    ssh.chmod(0o755)
    with contextlib.ExitStack() as stack:
        bridge, network = stack.enter_context(_bridge())
        addresses = {"near": f"{network}.2", "far": f"{network}.3"}
        if library == "openmpi":
            options = f"--mca plm_rsh_agent {ssh} --mca plm_rsh_no_tree_spawn 1"
            variables["ROLLYARD_MPI_LAUNCHER"] += f" {options} --map-by node"
            variables["OMPI_MCA_oob_tcp_if_include"] = f"{network}.0/24"
        else:
            options = f"-launcher ssh -launcher-exec {ssh} -localhost {network}.1"
            variables["ROLLYARD_MPI_LAUNCHER"] = f"mpiexec {options}"
        hostfile.write_text("".join(f"{address}\n" for address in addresses.values()))
        hosts = Hosts(variables | {"ROLLYARD_MPI_HOSTFILE": str(hostfile)}, f"{network}.1", private)
        for name, address in addresses.items():
            pid, wire = stack.enter_context(_namespaces()), f"{bridge}-{name}"
            for alias in (name, address):
                (folder / alias).write_text(str(pid))
            _shell(f"ip link add {wire} up master {bridge} type veth peer name wire netns {pid}")
            stack.callback(_shell, f"ip link delete {wire}")
            hosts.run_on(name, "set -e" + _SET_UP.format(address=address, name=name))
        hosts.run_on("far", f"mount -t tmpfs none {private}")
        yield hosts


@contextlib.contextmanager
def _bridge():
    """Its name, and the first three numbers of its addresses. Tests in parallel each get one."""
    for number in range(256):
        bridge, network = f"mpi{number}", f"10.77.{number}"
        with contextlib.suppress(subprocess.CalledProcessError):
            _shell(f"ip link add {bridge} up address 02:77:00:00:00:{number:02x} type bridge")
            break
    try:
        _shell(f"ip address add {network}.1/24 dev {bridge}")
        yield bridge, network
    finally:
        _shell(f"ip link delete {bridge}")


@contextlib.contextmanager
def _namespaces():
    """The id of a host's first process, which lives until its input closes."""
    command = ["unshare", "--net", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]
    first = ["bash", "-c", "echo; cat; exit"]  # a shell reaps orphans
    with subprocess.Popen(command + first, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        host.stdout.readline()
        yield psutil.Process(host.pid).children()[0].pid


def _shell(command):
    return subprocess.run(command.split(), check=True, capture_output=True).stdout
