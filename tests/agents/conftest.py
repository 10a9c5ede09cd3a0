import pytest

from rollyard.agents import config as registry
from tests.support import example_agent


@pytest.fixture(scope="session")
def installed_example(tmp_path_factory):
    return example_agent.install(tmp_path_factory.mktemp("example"))


@pytest.fixture
def example(installed_example, monkeypatch):
    """For one test, this process finds the example's entry point."""
    monkeypatch.syspath_prepend(installed_example)
    registry._registered.cache_clear()
    yield
    registry._registered.cache_clear()
