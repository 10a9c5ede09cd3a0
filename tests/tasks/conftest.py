import sys

import pytest

from tests.support.jobs import PlainTasks
from tests.support.projects import Project


@pytest.fixture
def project(tmp_path, store, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("rollyard.flows.pipeline.Tasks", PlainTasks)
    yield (made := Project(store))
    made.restart_python()
