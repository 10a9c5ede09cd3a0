"""The `tune` command, with members that are real processes."""

import os
import signal

import pytest

import rollyard
from rollyard.flows import foreground
from rollyard.infra.stores import open_store
from rollyard.tasks.groups.group import find_group
from tests.support import direct
from tests.support.pipelines import SEARCH, command, start
from tests.support.sites import until

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("shared_server")]
MOMENTS = {
    "the first trials": lambda search: search.trials,
    "the second rung": lambda search: search.trials[0].scores or search.trials[0].failure,
    "the fresh seeds": lambda search: search.is_retesting,
}


def is_training(store, has_reached):
    group = find_group(open_store(store), "s")
    has_come = group and has_reached(group.state.search)
    return has_come and any(run.state.status == "running" for run in group.runs())


@pytest.mark.parametrize(
    ("any_store", "trials", "concurrency"),
    [
        ("s3", 4, 2),
        pytest.param("directory", 11, 3, marks=pytest.mark.slow),
        pytest.param("directory", 4, 1, marks=pytest.mark.slow),
    ],
    indirect=["any_store"],
)
def test_a_search_that_is_killed_three_times_ends_as_the_unbroken_one(
    any_store, trials, concurrency, tmp_path, monkeypatch
):
    monkeypatch.setattr(foreground, "run_group_in_foreground", direct.run_group_in_foreground)
    sources = [*SEARCH, "search.seeds=1", f"search.concurrency={concurrency}"]
    unbroken = rollyard.tune(*sources, trials=trials, name="s", store=tmp_path / "unbroken")
    arguments = ["tune", *sources, "--trials", trials, "--name", "s", "--store", any_store]
    for moment, has_reached in MOMENTS.items():
        with start(*arguments) as process:
            try:
                until(lambda has_reached=has_reached: is_training(any_store, has_reached), moment)
            finally:
                os.killpg(process.pid, signal.SIGKILL)
    ended, _ = command(*arguments, "--json")
    expected = unbroken.model_dump(mode="json", exclude={"uri", "report"})
    assert {key: ended[key] for key in expected} == expected and ended["status"] == "completed"
    assert any(trial["failure"] for trial in ended["trials"])
    assert unbroken.verdict() in command("show", "s", "--store", any_store)[0]
