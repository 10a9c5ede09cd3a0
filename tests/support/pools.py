"""Pools that a site has only for a while, as their workers and nodes keep the cores busy."""

import contextlib
import json

from tests.support.azureml import Azure
from tests.support.ray_cluster import RayCluster
from tests.support.sites import KERNELS

WORKERS_OWN = {
    "PREFECT_CLIENT_CUSTOM_HEADERS": '{"X-Proxy": "proxy-password"}',
    "PREFECT_SERVER_DATABASE_PASSWORD": "database-password",
}


def open_pool(site, azure, name, **variables):
    hidden = {k: v for k, v in site.credentials.items() if k != "AWS_ENDPOINT_URL"}
    hidden["RAY_AUTH_TOKEN"] = "token-of-the-ray-cluster"
    azure.secrets = {key.lower().replace("_", "-"): value for key, value in hidden.items()}
    env = {"AWS_ENDPOINT_URL": site.minio.url, **KERNELS}
    pool = {"type": "azureml", "variables": azure.pool | variables, "env": env}
    site.deploy(f"pools.{name}={json.dumps(pool)}")
    quick = {"PREFECT_WORKER_QUERY_SECONDS": "0.5"}
    site.start_worker(name, **azure.worker_variables, **WORKERS_OWN, **quick)


@contextlib.contextmanager
def azureml_pool(site, folder):
    with Azure(folder).running() as azure:
        open_pool(site, azure, "azureml")
        yield azure
        site.stop_worker("azureml")


@contextlib.contextmanager
def ray_pool(site, folder):
    cluster = RayCluster(folder, site.credentials)
    site.deploy("pools.ray.type=ray", f"pools.ray.variables.address={cluster.url}")
    # Ray's own client would prefer this variable to the pool's address.
    site.start_worker("ray", RAY_AUTH_TOKEN=cluster.token, RAY_ADDRESS="127.0.0.1:1")
    try:
        with cluster.running():
            yield cluster
    finally:
        site.stop_worker("ray")


@contextlib.contextmanager
def mpi_pool(site):
    launcher = "pools.mpi.variables.launcher=mpiexec -genv SITE ours -prepend-rank"
    site.deploy("pools.mpi.type=mpi", launcher)
    site.start_worker("mpi")
    yield
    site.stop_worker("mpi")


@contextlib.contextmanager
def hosts_pool(site, hosts, **variables):
    """An MPI pool whose ranks are on the `Hosts`. `variables` are for its worker."""
    site.deploy("pools.hosts.type=mpi")
    site.start_worker("hosts", **hosts.variables, **variables)
    try:
        site.await_workers("hosts")
        yield
    finally:
        site.stop_worker("hosts")
