"""How actors on a pool find the Redis that their trainer has started."""

import os
import shlex
import subprocess
import sys

import pytest

from tests.support.mpi_hosts import two_hosts
from tests.support.pipelines import ROOT

TRAINER = """
import contextlib, socket, subprocess, sys
from rollyard.infra.redis.local import LocalRedis
from rollyard.infra.stores import open_store
from rollyard.tasks.distributed.actors import redis_connection as connection
socket.sethostname("a-pod-that-no-dns-knows")
with contextlib.closing(LocalRedis(True)) as server:
    connection.publish_address(open_store(sys.argv[1]), "trainer", server)
    url = f"redis://:{server.password}@127.0.0.1:{server.port}"
    connection.require_answer(connection.open_streams(url, "run", "trainer"), 60)
    subprocess.run(sys.argv[2:], check=True)
"""
ACTOR = """
import sys
from rollyard.infra.stores import open_store
from rollyard.tasks.distributed.actors import redis_connection as connection
url = connection.published_url(open_store(sys.argv[1]), "trainer")
streams = connection.open_streams(url, "run", "trainer")
streams.try_out()
print(streams.address)
"""


@pytest.mark.integration
def test_a_trainer_whose_host_name_does_not_resolve_is_reached_by_its_address(tmp_path, store):
    with two_hosts(tmp_path / "hosts", "mpich") as hosts:
        acting = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-c", ACTOR, str(store)]
        actor = [tmp_path / "hosts/ssh", "far", shlex.join(acting)]
        done = subprocess.run(
            ["unshare", "--uts", sys.executable, "-c", TRAINER, store, *actor],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
    assert done.stdout.startswith(f"{hosts.address}:"), done.stderr
