import contextlib
from pathlib import Path

import pytest

from tests.support import clusters, servers
from tests.support.sites import Site

ON_KUBERNETES = {
    "test_actor_pools",
    "test_image",
    "test_kubernetes",
    "test_kubernetes_quotas",
    "test_matrix",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """All tests of pools are integration tests.

    A file's tests stay in one process, which has an installation of its own. So do all tests that
    use Kubernetes.
    """
    for item in items:
        if item.path.parent == Path(__file__).parent:
            group = "kubernetes" if item.path.stem in ON_KUBERNETES else item.path.stem
            item.add_marker(pytest.mark.xdist_group(group))
            item.add_marker(pytest.mark.integration)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A failure shows the flow runs and the browser's page, as far as they still answer."""
    report = yield
    if report.failed:
        for fixture, title in (("installation", "Flow runs"), ("ui", "Page")):
            with contextlib.suppress(Exception):
                report.sections.append((title, item.funcargs[fixture].shown()))
    return report


@pytest.fixture(scope="package")
def installation(tmp_path_factory):
    with (
        servers.Postgres().running() as database,
        Site(tmp_path_factory.mktemp("site"), clusters.HOST, database).running() as site,
    ):
        deployments = "deployments=[pipeline, evaluate, rollout, nightly, retrain]"
        site.deploy(deployments, "pools={process: {}, second: {type: process}}")
        for pool in ("rollyard", "process", "second"):
            site.start_worker(pool)
        yield site


@pytest.fixture
def site(installation, monkeypatch):
    site = installation
    site.enter(monkeypatch)
    site.gate.order = "go"
    site.await_workers(*site.workers)
    yield site
    site.gate.order = "go"
    while site.commands:
        with site.commands.pop() as process:
            process.kill()


@pytest.fixture(scope="package")
def kubernetes(installation):
    with clusters.Cluster(installation).running() as cluster:
        yield cluster


@pytest.fixture
def cluster(kubernetes, site):
    return kubernetes


def in_process(site, name, *overrides):
    store = site.folder / "unbroken"
    return site.command("run", *site.corridor(name, *overrides), "--store", store, "--json")[0]


@pytest.fixture(scope="package")
def toy(installation):
    """The corridor's result with the toy agent, from one process and a store of its own."""
    return in_process(installation, "toy", "agent.kind=toy")


@pytest.fixture(scope="package")
def ppo(installation):
    return in_process(installation, "ppo")
