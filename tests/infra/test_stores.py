"""The contract of every store, and what is particular to each."""

import dataclasses
import errno
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import ConnectionClosedError

from rollyard.core.errors import InputError, StoreError
from rollyard.infra.stores import at_once, open_store


def test_files_are_written_listed_read_and_deleted(any_store):
    store = open_store(any_store)
    assert store.names() == [] and store.read("a/b") is None
    for key in ("a/b", "a/c/d", "ab", "sp ace+é%20"):
        store.write(key, key.encode())
    store.write("a/b", b"newer")
    assert store.names() == ["a", "ab", "sp ace+é%20"]
    assert (store / "a").names() == ["b", "c"]
    assert (store / "a").read("b") == b"newer"
    assert all(abs(file.time - time.time()) < 1500 for file in store.files())
    store.delete("a")
    store.delete("never")
    assert store.names() == ["ab", "sp ace+é%20"]


def test_one_of_many_racing_creators_wins(any_store):
    store = open_store(any_store)
    with ThreadPoolExecutor(8) as pool:
        for key in map(str, range(10)):
            won = list(pool.map(store.create, [key] * 8, [bytes([n]) for n in range(8)]))
            assert won.count(True) == 1
            assert store.read(key) == bytes([won.index(True)])


def test_a_long_listing_is_whole(any_store):
    store, names = open_store(any_store), [f"{n:04d}" for n in range(1005)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: store.write(name, b""), names))
    assert store.names() == names


def test_readers_work_side_by_side_and_start_no_readers_of_their_own():
    together = threading.Barrier(3, timeout=60)

    def read(item):
        together.wait()
        return item, set(at_once(lambda _: threading.get_ident(), "abc")) == {threading.get_ident()}

    assert at_once(read, "xyz") == [("x", True), ("y", True), ("z", True)]
    assert at_once(lambda _: at_once(read, "xyz"), ["alone"]) == [at_once(read, "xyz")]


def test_a_file_of_several_parts_comes_back_whole(any_store):
    data = bytes(range(256)) * 80_000
    open_store(any_store).write("large", data)
    assert open_store(any_store).read("large") == data


@pytest.mark.parametrize("key", ["../x", "a/../../x", "/etc/x", "", "a//b", "a\0"])
def test_no_key_leaves_the_store(store, key):
    with pytest.raises(InputError, match="does not stay inside"):
        open_store(store).read(key)


def test_a_probe_leaves_nothing(any_store):
    open_store(any_store).probe()
    assert open_store(any_store).names() == []


@pytest.fixture
def on_s3_event(bucket):
    return open_store(bucket).backend._s3.meta.events.register


def test_a_server_that_ignores_conditions_is_refused(bucket, on_s3_event):
    def strip(request, **_):
        del request.headers["If-None-Match"]

    on_s3_event("before-sign.s3.PutObject", strip)
    with pytest.raises(InputError, match="ignores If-None-Match"):
        open_store(bucket).probe()


def test_a_write_whose_reply_was_lost_still_counts_as_ours(bucket, on_s3_event):
    replies = []

    def lose_the_first(http_response, **_):
        replies.append(http_response.status_code)
        if len(replies) == 1:
            raise ConnectionClosedError(endpoint_url="lost")

    on_s3_event("after-call.s3.PutObject", lose_the_first)
    assert dataclasses.replace(open_store(bucket), patience=30).create("slot", b"ours")
    assert replies == [200, 412]


def test_a_missing_bucket_is_named(bucket):
    with pytest.raises(InputError, match="bucket absent does not exist"):
        open_store("s3://absent/runs").names()


def test_wrong_credentials_are_bad_input(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InputError, match="SignatureDoesNotMatch"):
        open_store(bucket).names()


def test_a_server_that_is_down_is_named(bucket, minio):
    minio.stop()
    try:
        with pytest.raises(StoreError, match=f"no answer from {minio.url}"):
            open_store(bucket).names()
    finally:
        minio.start()


@pytest.mark.parametrize("uri", ["gs://bucket/x", "s3://", "s3://key:hunter2@bucket/x"])
def test_other_uris_are_refused_without_repeating_secrets(uri):
    with pytest.raises(InputError, match="s3://bucket/prefix") as caught:
        open_store(uri)
    assert "hunter2" not in str(caught.value)


def test_a_file_is_not_a_store(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="must be a directory"):
        open_store(tmp_path / "file").probe()


@pytest.mark.parametrize("code", [errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS])
def test_a_file_system_without_hard_links_is_refused_with_what_to_use(store, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(InputError, match=r"hard link .* s3://bucket/prefix, or use a disk"):
        open_store(store).probe()
    assert not list(store.iterdir())


def test_the_store_is_the_argument_then_the_variable_then_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert open_store().uri == str(tmp_path / "runs")
    monkeypatch.setenv("ROLLYARD_STORE", "elsewhere")
    assert open_store().uri == str(tmp_path / "elsewhere")
    assert open_store((tmp_path / "a b").as_uri()).uri == str(tmp_path / "a b")
