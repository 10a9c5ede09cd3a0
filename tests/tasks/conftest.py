import sys

import pytest

from tests.support.projects import Project


@pytest.fixture
def project(tmp_path, store, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield (made := Project(store))
    made.restart_python()
