"""Tracking's keys, and what needs no server."""

import importlib.util
import logging
import shutil

import pytest

import rollyard
from rollyard.core.errors import InputError
from rollyard.infra.stores import open_store
from rollyard.tasks.config.merging import merged
from rollyard.tasks.evaluation import standalone
from rollyard.tasks.records import metrics
from rollyard.tasks.runs.lookup import default_name, find_snapshot
from rollyard.tasks.tracking import sender
from rollyard.tasks.tracking.entries import valid_key
from tests.support.pipelines import ROOT, TOY, config_of

URL = "track.mlflow=http://127.0.0.1:5000"


def test_tracking_is_no_part_of_a_runs_name():
    tracked = config_of(*TOY, URL, "track.experiment=other")
    assert default_name(tracked, {}) == default_name(config_of(*TOY), {})


def test_an_address_from_the_browser_names_its_server():
    config = config_of(*TOY, {"track": {"mlflow": "https://example.org/mlflow/#/experiments/1"}})
    assert config.track.mlflow == "https://example.org/mlflow"


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("http://ann:hunter2@127.0.0.1", "MLFLOW_TRACKING_PASSWORD"),
        ("http://ann:hunter2#x@127.0.0.1", "MLFLOW_TRACKING_PASSWORD"),
        ("http://127.0.0.1/?t=hunter2", "MLFLOW_TRACKING_TOKEN"),
        ("localhost:5000", "must be a server's URL"),
        ("sqlite:///mlflow.db", "must be a server's URL"),
    ],
)
def test_a_wrong_url_is_refused_and_not_quoted(url, complaint, run, store):
    for attempt in (
        lambda: run({"track": {"mlflow": url}}),
        lambda: rollyard.track("any", mlflow=url, store=store),
    ):
        with pytest.raises(InputError, match=complaint) as caught:
            attempt()
        assert "hunter2" not in str(caught.value)


def test_a_missing_extra_is_refused_before_a_run_is_made(run, store, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "mlflow" else find(n))
    with pytest.raises(InputError, match="Install the mlflow extra"):
        run(URL)
    with pytest.raises(InputError, match="Install the mlflow extra"):
        rollyard.run_group(*TOY, URL, seeds=[0, 1], store=store)
    assert open_store(store).names() == []


def test_a_run_without_a_server_needs_one_named(unbroken):
    with pytest.raises(InputError, match="--mlflow URL"):
        rollyard.track(unbroken.run, store=open_store(unbroken.uri).parent.uri)


def test_hardware_is_not_played_for_an_onnx_file(store, monkeypatch, caplog):
    shutil.copytree(ROOT / "tests/fixtures/format-4", store)
    snapshot = find_snapshot("ppo", open_store(store))
    config = merged(snapshot.manifest.config, {"env": {"restore": "reset"}})
    snapshot.folder.write("manifest.json", snapshot.manifest.but(config=config).encode())
    monkeypatch.setattr(standalone, "open_evaluator", lambda *_: pytest.fail("It was played."))
    with caplog.at_level(logging.INFO, "rollyard"):
        assert sender._exported(snapshot.folder.uri, open_store(store)) is None
    assert "env.restore=reset" in caplog.text


def test_keys_that_mlflow_refuses_are_changed_and_stay_distinct():
    assert valid_key("episode/kpi.revenue: é") == "episode/kpi.revenue: é"
    names = ["a/x[0]", "a/x(0)", "a/x_0_", "a//b", "a/../b", "a/", "é" * 300, "é" * 301]
    keys = [valid_key(name) for name in names]
    assert len(set(keys)) == len(names) and max(len(key.encode()) for key in keys) <= 250


def test_a_row_that_is_published_again_keeps_its_time_unless_its_values_differ(store):
    folder, first = open_store(store), {"step": 1, "time": 5.25, "evaluation/return": 1.0}
    for row in (first, first | {"time": 6.0}):
        metrics.publish(folder, 1, [row])
    assert metrics.read_rows(folder) == [first]
    metrics.publish(folder, 1, [other := first | {"time": 7.0, "evaluation/return": 2.0}])
    assert metrics.read_rows(folder) == [other]
