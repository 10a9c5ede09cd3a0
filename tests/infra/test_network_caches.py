"""A directory store that two hosts share. A FUSE mount stands in for an NFS client's caches."""

import shutil
import subprocess
import time

import pytest

from rollyard.infra.stores import open_store
from rollyard.tasks.records.append_log import AppendLog
from rollyard.tasks.records.commits import Record

pytestmark = pytest.mark.integration


@pytest.fixture
def hosts(tmp_path):
    """The store as its server sees it, and through a mount that remembers for an hour."""
    if not shutil.which("bindfs"):
        pytest.skip("bindfs is missing. On Debian: apt-get install bindfs fuse3")
    disk, mount = tmp_path / "disk", tmp_path / "mount"
    disk.mkdir(), mount.mkdir()
    caches = "negative_timeout=3600,attr_timeout=3600,entry_timeout=3600"
    with subprocess.Popen(["bindfs", "-f", "--no-allow-other", "-o", caches, disk, mount]) as fuse:
        try:
            while not mount.is_mount():
                assert fuse.poll() is None
                time.sleep(0.01)
            assert not (mount / "cached").exists()
            (disk / "cached").touch()
            assert not (mount / "cached").exists()
            yield open_store(disk / "store"), open_store(mount / "store")
        finally:
            fuse.terminate()


def test_a_file_shows_at_once_although_it_and_its_folders_were_missing(hosts):
    there, here = hosts
    for key in ("run/pulses/a", "run/pulses/b", "run/log/0"):
        assert here.read(key) is None
        there.write(key, b"data")
        assert here.read(key) == b"data"


def test_a_file_that_is_overwritten_or_removed_shows_as_it_is(hosts):
    there, here = hosts
    for data in (b"short", b"a good deal longer", b"tiny"):
        there.write("pulses/a", data)
        assert here.read("pulses/a") == data
    there.delete("pulses")
    here.write("pulses/b", b"again")
    assert here.read("pulses/a") is None and there.read("pulses/b") == b"again"


def test_listing_and_deleting_miss_nothing(hosts):
    there, here = hosts
    here.write("a/first", b"")
    assert [here.read(key) for key in ("a/b", "a/c/d", "e/f", "g")] == [None] * 4
    for key in ("a/b", "a/c/d", "e/f", "g"):
        there.write(key, b"data")
    assert (here / "a").files() == (there / "a").files()
    assert (here / "e").names() == ["f"]
    here.delete("g")
    assert there.names() == ["a", "e"]


def test_two_hosts_take_turns_in_a_log(hosts):
    logs = [AppendLog(store / "log", Record) for store in hosts]
    for turn in range(6):
        logs[turn % 2].update(Record)
        logs[1].refresh()
        assert logs[1].length == turn + 1
