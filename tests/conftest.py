import gc
import inspect
import os
import sys
import tempfile

import pytest

import rollyard
from rollyard.flows import foreground, temporary_server
from tests.support import command_server, direct, servers, shortcuts
from tests.support.environments import Meter
from tests.support.pipelines import TOY, command_variables

RUN_IN_PREFECT = foreground.run_in_foreground


def pytest_configure(config):
    """Keep the developer's own servers, stores and credentials out of reach.

    Single runs use the direct executor, except in tests that ask for `with_prefect`.
    """
    for name in list(os.environ):
        if name.startswith(("PREFECT_API_", "PREFECT_PROFILE", "AWS_", "ROLLYARD_")):
            del os.environ[name]
    home = tempfile.TemporaryDirectory(prefix="rollyard-tests-")
    config.add_cleanup(home.cleanup)
    os.environ |= {
        "PREFECT_HOME": home.name,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "OPENBLAS_THREAD_TIMEOUT": "4",  # idle threads would spin on the other worker's core
    }
    # Many tests compile the same update. Workers and commands inherit this cache.
    os.environ.setdefault("TF_XLA_FLAGS", f"--tf_xla_persistent_cache_directory={home.name}/xla")
    foreground.run_in_foreground = direct.run_in_foreground
    shortcuts.skip_fsync()
    shortcuts.read_numpy_once()
    shortcuts.index_modules()
    gc.set_threshold(20_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's quick tests stay in one process, where they share fixtures and compiled updates."""
    for item in items:
        if not (item.get_closest_marker("xdist_group") or item.get_closest_marker("integration")):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI allows no skips: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def forked_commands():
    with command_server.serving(command_variables()):
        yield


@pytest.fixture(autouse=True)
def meter():
    Meter.steps, Meter.hooks = 0, {}
    return Meter


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    server = servers.minio(tmp_path_factory.mktemp("minio")).start()
    yield server
    server.stop()


@pytest.fixture
def bucket(minio, monkeypatch):
    """The URI of a prefix in a new bucket."""
    return minio.new_bucket(monkeypatch)


@pytest.fixture(scope="session")
def tls_minio(tmp_path_factory):
    server = servers.minio(tmp_path_factory.mktemp("tls-minio"), tls=True).start()
    yield server
    server.stop()


@pytest.fixture
def tls_bucket(tls_minio, monkeypatch):
    """As `bucket`, over HTTPS."""
    return tls_minio.new_bucket(monkeypatch)


@pytest.fixture(params=["directory", "s3"])
def any_store(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "s3" else str(tmp_path / "store")


@pytest.fixture(autouse=True)
def own_events_worker():
    """Prefect's worker keeps to the first server that it meets, which may be another test's."""
    yield
    if module := sys.modules.get("prefect.events.worker"):
        waiting = module.EventsWorker.drain_all(timeout=0)
        if inspect.iscoroutine(waiting):
            waiting.close()  # under Playwright's event loop; the workers have been told to stop


@pytest.fixture
def with_prefect(monkeypatch):
    """Makes runs in this process Prefect flows, as they are for users."""
    monkeypatch.setattr(foreground, "run_in_foreground", RUN_IN_PREFECT)


@pytest.fixture
def shared_server(monkeypatch):
    """Lets commands use this process's temporary Prefect server, in place of starting one each."""
    server = temporary_server.start()
    monkeypatch.setenv(direct.SHARED_SERVER, f"{server.url} {server.password}")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def run(store):
    """The toy pipeline, with overrides."""
    return lambda *overrides, **options: rollyard.run(
        *TOY, *overrides, **{"store": store, **options}
    )


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The toy pipeline's result, from a store of its own. Do not change it."""
    steps, hooks, Meter.hooks = Meter.steps, Meter.hooks, {}
    summary = rollyard.run(*TOY, store=tmp_path_factory.mktemp("unbroken"))
    Meter.steps, Meter.hooks = steps, hooks
    return summary
