"""Reading a run while its retention removes old checkpoints and snapshots."""

import shutil
from dataclasses import replace

import pytest

import rollyard
from rollyard.api import training
from rollyard.core.errors import DamagedError
from rollyard.infra.stores import open_store
from rollyard.infra.stores.directory import Directory
from rollyard.tasks.evaluation.policies import Policy
from rollyard.tasks.evaluation.standalone import open_evaluator
from rollyard.tasks.groups import lifecycle
from rollyard.tasks.groups.group import verify_group
from rollyard.tasks.groups.group_plan import plan_group
from rollyard.tasks.planning.claim import claim
from rollyard.tasks.records.manifests import WEIGHTS
from rollyard.tasks.runs.lookup import RunIndex, find_snapshot
from rollyard.tasks.runs.run_summary import summarize
from rollyard.tasks.runs.verification import verify
from tests.support.jobs import work
from tests.support.pipelines import TOY, flip_a_bit

KEEP_LITTLE = ["train.keep=1", "snapshot.keep=1"]


def train(store, steps):
    plan = training.plan_run(
        [*TOY, *KEEP_LITTLE, f"steps={steps}"], "live", open_store(store), False, False
    )
    work(claim(plan))


class Overtaken(Directory):
    """Just before the first read of a key that holds `part`, the run trains for three rounds."""

    def __init__(self, store, part):
        self.store, self.part = store, part

    def scan(self, key, consume):
        if self.part and all(part in key for part in self.part):
            self.part = None
            train(self.store, 2400)
        return super().scan(key, consume)


@pytest.fixture
def overtaken(store, monkeypatch):
    train(store, 400)
    opened = []

    def at(*part):
        opened.append(replace(open_store(store), backend=Overtaken(store, part)))
        return opened[-1]

    yield at
    assert all(one.backend.part is None for one in opened)


MOMENTS = [
    (kind, name) for kind in ("checkpoints/", "snapshots/") for name in ("manifest", WEIGHTS)
]


@pytest.mark.parametrize("moment", MOMENTS, ids="".join)
def test_verify_takes_nothing_that_retention_removes_for_damage(overtaken, moment):
    assert verify(RunIndex(overtaken(*moment)).get("live")).problems == []


@pytest.mark.parametrize("folder", ["checkpoints", "snapshots"])
@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: path.unlink()], ids=["bit", "missing"])
def test_verify_still_finds_damage_in_a_run_that_moves_on(overtaken, store, folder, harm):
    opened, harmed = overtaken("checkpoints/", WEIGHTS), []
    scan = opened.backend.scan

    def then_harm(key, consume):
        result = scan(key, consume)
        if opened.backend.part is None and not harmed:
            harmed.append(max(store.glob(f"live/{folder}/*/{WEIGHTS}")))
            harm(harmed[0])
        return result

    opened.backend.scan = then_harm
    [problem] = verify(RunIndex(opened).get("live")).problems
    assert problem.startswith(f"{harmed[0]} is damaged")


def test_a_summary_shows_the_checkpoint_that_replaced_the_one_it_looked_for(overtaken, caplog):
    assert summarize(RunIndex(overtaken("checkpoints/", "manifest")).get("live")).steps >= 2400
    assert "damaged" not in caplog.text


@pytest.mark.parametrize("name", ["manifest", WEIGHTS])
def test_a_ref_finds_the_snapshot_that_replaced_the_one_it_was_reading(overtaken, store, name):
    [first] = store.glob("live/snapshots/*")
    found = find_snapshot("live@latest", overtaken("snapshots/", name))
    assert not first.exists() and found.manifest.step >= 2400
    Policy(found, None, None)


def test_a_snapshot_plays_on_after_retention_has_removed_it(overtaken, store):
    with open_evaluator("live", open_store(store), [], None, False) as playback:
        before = playback.evaluate(2)
        shutil.rmtree(playback.snapshot.folder.uri)
        assert playback.evaluate(2) == before


def test_a_damaged_snapshot_is_still_refused(overtaken, store):
    flip_a_bit(max(store.glob(f"live/snapshots/*/{WEIGHTS}")))
    with pytest.raises(DamagedError, match="does not match its checksum"):
        rollyard.load_policy("live@latest", store=store)


def test_a_starting_groups_members_are_not_missed_before_they_are_created(store):
    request = training.requested([*TOY, "sweep.seeds=0-1"], "pair", open_store(store))
    plan = plan_group(request, open_store(store), "pair", False, False, False)
    lifecycle.claim(plan, "owner", False)
    assert verify_group(plan.group).problems == []
    plan.group.update(lambda state: state.but(status="failed"))
    assert len(verify_group(plan.group).problems) == 2
