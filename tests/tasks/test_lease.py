"""The append-only log, and the lease that runs and groups keep in it."""

import pytest

from rollyard.core.errors import (
    Cancelled,
    DamagedError,
    InputError,
    Interrupted,
    Revoked,
    SupersededError,
)
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.groups.group import Group, GroupState
from rollyard.tasks.records.append_log import AppendLog, slot_key
from rollyard.tasks.runs.lease import Attempt
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.state import RunState


@pytest.fixture(params=["run", "group"])
def reopen(request, store):
    """Opens a run or a group that the owner `first` holds, as another process would."""
    root = open_store(store)
    shared = {"status": "running", "attempt": Attempt.new(), "config": {}, "owner": "first"}
    if request.param == "run":
        state = RunState(code={}, inputs={}, inexact=[], **shared)
    else:
        state = GroupState(members=[], **shared)
    AppendLog(root / "log", type(state)).append(state)
    return lambda: Run("it", root) if request.param == "run" else Group(root, "it", root)


def test_a_transition_is_applied_again_after_another_process_has_committed(reopen):
    ours, seen = reopen(), []

    def note_flow_run(state):
        seen.append(state.status)
        reopen().cancel()
        return state.queue_as("flow run", state.attempt.id)

    ours.update(note_flow_run)
    assert seen == ["running", "cancelled"]
    assert (reopen().state.status, reopen().state.queued_as) == ("cancelled", "flow run")


def test_a_replaced_holder_can_neither_commit_nor_come_back(reopen):
    old, successor = reopen(), Attempt.new()
    attempt = old.state.attempt
    reopen().update(lambda state: state.claim(successor, "second"))
    with pytest.raises(SupersededError, match="has taken it over"):
        old.update_as(attempt.id, lambda state: state.cancel())
    with pytest.raises(Revoked):
        old.update(lambda state: state.claim(attempt, "first"))
    assert (reopen().state.status, reopen().state.attempt) == ("running", successor)


def test_the_first_ending_stands(reopen):
    held = reopen()
    held.release(held.state.attempt.id, InputError("A key is wrong."))
    held.cancel()
    with pytest.raises(InputError, match="A key is wrong"):
        reopen().require_going_on(held.state.attempt.id)


def test_a_cancel_bars_an_interrupted_owner_that_prefect_would_start_again(reopen):
    held = reopen()
    held.release(held.state.attempt.id, Interrupted(15))
    held.cancel()
    assert held.await_stop(0) == [] and held.state.revoked == ["first"]
    with pytest.raises(Cancelled):
        held.require_going_on(held.state.attempt.id)


def test_a_damaged_newest_entry_is_skipped_unless_the_log_is_strict(reopen):
    held = reopen()
    held.cancel()
    held.log.folder.write(slot_key(1), b"{}")
    assert reopen().state.status == "running" and reopen().log.length == 2
    with pytest.raises(DamagedError, match=r"00000001\.json"):
        AppendLog(held.log.folder, type(held.state), strict=True)


def test_refreshes_that_overlap_leave_no_gap_in_the_log(reopen, monkeypatch):
    """A group's watcher is polled once more while its thread may still wait for a slow store."""
    ours, read = reopen(), Store.read
    attempt = ours.state.attempt.id
    reopen().update(lambda state: state.queue_as("flow run", attempt))

    def read_during_another_refresh(store, key):
        monkeypatch.setattr(Store, "read", read)
        data = read(store, key)
        ours.refresh()
        return data

    monkeypatch.setattr(Store, "read", read_during_another_refresh)
    ours.cancel()
    assert ours.log.slots() == [0, 1, 2]
