import httpx
import pytest
from prefect import settings

from rollyard.flows import temporary_server


@pytest.fixture(scope="session")
def bare_server():
    """Without services. Not the one that other tests share, since these leave deployments on it."""
    started = temporary_server.start.__wrapped__()
    yield started
    started.process.communicate(b"\n")


@pytest.fixture
def http(bare_server, monkeypatch):
    """A client of that server, which counts as the user's own, and is left without deployments."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    url, password = bare_server.url, bare_server.password
    named = {settings.PREFECT_API_URL: url, settings.PREFECT_API_AUTH_STRING: password}
    with (
        httpx.Client(base_url=url, auth=tuple(password.split(":")), timeout=300) as client,
        settings.temporary_settings(named),
    ):
        yield client
        for kind, key in [("deployments", "id"), ("work_pools", "name")]:
            for found in client.post(f"{kind}/filter").json():
                client.delete(f"{kind}/{found[key]}").raise_for_status()
