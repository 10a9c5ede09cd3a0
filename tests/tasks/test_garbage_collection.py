import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollyard.infra.stores import open_store
from rollyard.tasks.records.model_registry import MODELS
from rollyard.tasks.runs.garbage_collection import collect
from rollyard.tasks.runs.lookup import RunIndex
from rollyard.tasks.runs.verification import verify
from tests.support.jobs import claimed
from tests.support.pipelines import command, flip_a_bit, stored_run

DEAD = "0123456789ab"
LEFTOVERS = [
    f"checkpoints/000000001300-{DEAD}/weights.safetensors",
    f"checkpoints/000000001300-u000000007-{DEAD}/weights.safetensors",
    f"checkpoints/000000001300-{DEAD}-{DEAD}/weights.safetensors",
    f"code/{'0' * 64}.zip",
    f"log/.{'0' * 32}.part",
    f"prefill/000000000/{DEAD}/episodes.safetensors",
    f"prefill/000000077/{DEAD}/episodes.safetensors",
    f"pulses/{DEAD}.json",
    f"rollouts/000000001300-00000000/{DEAD}/video-00000.mp4",
    "snapshots/000000000900-00000000/policy.onnx",
    "snapshots/000000000900-00000000/weights.safetensors",
]
THE_USERS = ["notes.txt", "checkpoints/mine/weights.safetensors", "code/patch.diff"]


def littered(uri, unbroken):
    store = open_store(uri)
    source = open_store(unbroken.uri)
    for file in source.files():
        store.write(f"{unbroken.run}/{file.key}", source.read(file.key))
    for key in LEFTOVERS + THE_USERS:
        store.write(f"{unbroken.run}/{key}", b"12345")
    return store


def keys(store):
    return {file.key for file in store.files()}


def sweep(store, hours=0, dry_run=False):
    return collect(store, RunIndex(store).all(), hours, dry_run)


def age(folder, seconds):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - seconds,) * 2)


def test_only_what_nothing_refers_to_goes_and_only_when_it_is_old(any_store, unbroken, monkeypatch):
    store = littered(any_store, unbroken)
    store.write(f"_probe-{'a' * 32}", b"12345")
    store.write(f"_code/{'a' * 64}.zip", b"a deployment's")
    doomed = {f"_probe-{'a' * 32}", *(f"{unbroken.run}/{key}" for key in LEFTOVERS)}
    before = keys(store)
    later = time.time() + 3700
    monkeypatch.setattr(
        "rollyard.tasks.runs.garbage_collection.time", SimpleNamespace(time=lambda: later)
    )
    assert sweep(store, hours=2).removed == []
    planned = sweep(store, dry_run=True)
    assert keys(store) == before
    assert {store.key_of(uri) for uri in planned.removed} == doomed
    assert planned.bytes == 5 * len(doomed)
    assert sweep(store) == planned and keys(store) == before - doomed
    assert verify(stored_run(any_store, unbroken.run)).problems == []


def test_what_a_starting_command_may_be_using_stays_for_an_hour(store, unbroken):
    opened = littered(store, unbroken)
    part = f".{'0' * 32}.part"
    in_use = {f"_probe-{'a' * 32}", part, f"{MODELS}/pole/{part}"}
    in_use |= {f"{unbroken.run}/log/{part}", f"{unbroken.run}/code/{'0' * 64}.zip"}
    for key in [*in_use, f"{unbroken.run}/checkpoints/000000001300-{DEAD}/{part}"]:
        opened.write(key, b"12345")
    assert len(sweep(opened).removed) == len(LEFTOVERS) - 1 and in_use <= keys(opened)
    age(store, 3700)
    assert {opened.key_of(uri) for uri in sweep(opened).removed} == in_use


def test_a_running_run_is_left_alone(store, unbroken):
    opened = littered(store, unbroken)
    claimed(store, "steps=2000")
    assert sweep(opened).removed == [] and "running" in sweep(opened).skipped[unbroken.run]
    stored_run(store, unbroken.run).cancel()
    assert sweep(opened).removed == [] and "saving" in sweep(opened).skipped[unbroken.run]


@pytest.mark.parametrize("record", ["log/*.json", "rollouts/*/manifest.json", "prefill/*.json"])
def test_a_run_with_a_damaged_record_is_left_alone(store, unbroken, record):
    opened = littered(store, unbroken)
    flip_a_bit(max(store.glob(f"*/{record}"), key=lambda path: path.name.lstrip(".")))
    assert sweep(opened).removed == [] and "damaged" in sweep(opened).skipped[unbroken.run]


def test_files_whose_manifest_is_lost_stay_while_something_names_their_folder(store, unbroken):
    shutil.copytree(unbroken.uri, store / unbroken.run)
    best = store / unbroken.run / "snapshots" / Path(unbroken.snapshot).name
    for manifest in [best / "manifest.json", *store.glob("*/[cp]*/0*/manifest.json")]:
        manifest.unlink()
    assert sweep(open_store(store)).removed == []


def test_the_command_lists_before_it_removes(store, unbroken):
    littered(store, unbroken)
    age(store, 3700)
    listed, _ = command("gc", "--dry-run", "--older-than", 0, "--store", store)
    assert listed.endswith("Would remove 11 files, 55 bytes.\n")
    removed, _ = command("gc", unbroken.run, "--older-than", 0, "--store", store, "--json")
    assert removed["removed"] == listed.splitlines()[:-1]
    assert not any(Path(path).exists() for path in removed["removed"])
