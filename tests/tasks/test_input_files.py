"""The files that an environment is built from are stored with its run, and reach its jobs."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from rollyard import InputError
from rollyard.api.training import plan_run
from rollyard.infra.stores import open_store
from rollyard.tasks.dependencies import bundles, pool_checks
from rollyard.tasks.planning.claim import claim
from rollyard.tasks.runs.run import open_run_handle
from rollyard.tasks.runs.verification import verify
from tests.support.pipelines import TOY, built_env, config_of, flip_a_bit

POOLED = {"train": {"pool": "far"}}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


def write(files):
    for name, text in files.items():
        path = Path(name).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o644)


def claimed(store, paths, *more, accept_changes=False):
    sources = [*TOY, {"env": {"kwargs": {"paths": [str(path) for path in paths]}}}, *more]
    sources += ["env.id=tests.support.readers:Reader"]
    plan = plan_run(sources, "mine", open_store(store), False, accept_changes)
    bundle = pool_checks.bundle_for(plan.config, plan.code, plan.store) if plan.placements else None
    return open_run_handle(claim(plan, bundle))


def stored(store):
    return sorted((path.name, path.read_text()) for path in store.glob("mine/inputs/*/*"))


def test_a_run_without_pools_keeps_each_version_of_its_files(store, tmp_path):
    write({"a.yaml": "one", "../b.bin": "two", "plan/c.yaml": "three", "plan/out.log": "no"})
    paths = ["a.yaml", tmp_path / "b.bin", "plan"]
    assert claimed(store, paths).state.bundle is None
    assert stored(store) == [("a.yaml", "one"), ("b.bin", "two"), ("c.yaml", "three")]

    write({"plan/c.yaml": "four", "plan/result.json": "new"})
    with pytest.raises(InputError, match=r"since it last ran: plan/c.yaml\. Add --fresh"):
        claimed(store, paths)
    run = claimed(store, paths, accept_changes=True)
    assert stored(store)[2:] == [("c.yaml", "four"), ("c.yaml", "three"), ("result.json", "new")]
    assert verify(run).problems == []
    flip_a_bit(next(store.glob("mine/inputs/*/a.yaml")))
    assert "a.yaml is damaged" in verify(run).problems[0]


def test_a_job_that_lacks_files_from_elsewhere_is_given_copies(store, tmp_path):
    write({"../far/a.yaml": "1", "../far/b.yaml": "2", "~/plan/deep/c.yaml": "3", "own.txt": "4"})
    paths = [f"{tmp_path}/far/a.yaml", "../far/b.yaml", "~/plan/", "own.txt", "/"]
    run = claimed(store, paths, POOLED)

    def given():
        return built_env(run.config.env).paths

    with bundles.working_in(bundles.bundle_of(run)):
        assert [a == b for a, b in zip(given(), paths, strict=True)] == [1, 0, 1, 1, 1]
        shutil.rmtree(tmp_path / "far"), shutil.rmtree(tmp_path / "home")
        assert pool_checks.require_same_environment(run, prefills=True) == []
        a, b, plan, own, slash = given()
        assert [Path(path).read_text() for path in (a, b, f"{plan}deep/c.yaml", own)] == [*"1234"]
        assert slash == "/"


def test_credentials_and_large_data_are_never_stored(store, tmp_path, caplog):
    caplog.set_level("INFO", "rollyard")
    names = [".ssh/config", "api_key.txt", "Credentials.json", "a.pem", "local.yaml", "own.yaml"]
    write({f"../far/{name}": "hunter2" for name in [*names, "big.bin", "secrets/a.yaml"]})
    write({"../far/id": "-----BEGIN PRIVATE KEY----- hunter2", "../far/.gitignore": "local.*"})
    write({"../far/keyboard.yaml": "fine", "../far/run/run.json": "hunter2"})
    write({f"../data/{number}.json": "hunter2" for number in range(1001)})
    far = tmp_path / "far"
    (far / "own.yaml").chmod(0o600)
    (far / "link.yaml").symlink_to(".ssh/config")
    os.truncate(far / "big.bin", 16 * 2**20 + 1)
    named = [far / name for name in [*names, "big.bin", "id", "link.yaml"]]
    run = claimed(store, [*named, far, tmp_path / "data"], POOLED)
    assert stored(store) == [("keyboard.yaml", "fine")]
    sent = [Path(name).name for name in bundles.names(bundles.bundle_of(run))]
    assert sent == ["keyboard.yaml", ".rollyard-inputs.json"]
    assert all(f"{path} is not stored" in caplog.text for path in named)


@pytest.mark.parametrize(
    ("path", "more", "message"),
    [
        ("../.hidden", {}, r"needs ../.hidden, which would not reach the pools: it is hidden"),
        ("none", {"env": {"python": "venv/python"}}, "env.python: venv/python is relative"),
    ],
)
def test_what_a_job_could_never_find_is_refused(store, path, more, message):
    write({"../.hidden": "x"})
    config = config_of(*TOY, f"env.kwargs.file={path}", more)
    with pytest.raises(InputError, match=message):
        pool_checks.bundle_for(config, {}, open_store(store))
