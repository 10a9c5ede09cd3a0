"""Whole runs with actors as processes."""

import itertools
import os
import re
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

import rollyard
from rollyard.core.errors import EnvError, InputError
from rollyard.infra.stores import open_store
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.manifests import STATE, Checkpoint
from rollyard.tasks.records.metrics import read_rows
from tests.support import servers
from tests.support.actors import actors_of
from tests.support.environments import Walk
from tests.support.pipelines import (
    ENVS,
    MLSH,
    PPO,
    TOY,
    WORLD,
    command,
    curve,
    finish,
    start,
    stored_run,
)
from tests.support.sites import is_alive, until

NAMED = "train.actors.redis=${env:TEST_REDIS}"
HELD = [
    *TOY,
    f"env.id={ENVS}:HeldWalk",
    "agent.keeps_segments=true",
    "steps=6000",
    "evaluate.every=3000",
    "train={checkpoint_seconds: 0.5, actors: {count: 2}}",
    "jobs.silence_seconds=10",
]


@pytest.fixture(autouse=True)
def no_process_is_left():
    servers.Redis()  # skips if there is none
    yield
    assert not actors_of(None)


@pytest.fixture
def redis(monkeypatch):
    server = servers.Redis().start()
    monkeypatch.setenv("TEST_REDIS", server.url)
    yield server
    server.stop()


@pytest.mark.integration
def test_two_runs_share_a_redis_and_a_bucket_through_every_fault(redis, bucket, store, tmp_path):
    calm = rollyard.run(*HELD, "train.actors.max_lag=0", store=store)
    hold = tmp_path / "hold"
    hold.touch()
    # They have one name, and differ only in their stores' prefixes.
    lags = {f"{bucket}/sync": 0, f"{bucket}/async": 8}

    def started():
        return [
            start(
                *("run", *HELD, NAMED, f"train.actors.max_lag={lag}", "--name", "twin", "--json"),
                *("--store", uri),
                HOLD_FILE=hold,
            )
            for uri, lag in lags.items()
        ]

    def committed(uri):
        checkpoint = (
            open_store(uri).read("twin/run.json") and stored_run(uri, "twin").newest_checkpoint()
        )
        return checkpoint.batches.committed if checkpoint else 0

    def await_progress():
        for uri, before in [(uri, committed(uri)) for uri in lags]:
            until(lambda u=uri, b=before: committed(u) >= b + 3, "more checkpoints")

    trainers = started()
    try:
        await_progress()
        for number in (signal.SIGKILL, signal.SIGSTOP):
            victims = [actors_of(trainer.pid)[0] for trainer in trainers]
            for victim in victims:
                victim.send_signal(number)
            until(lambda v=victims: not any(is_alive(one.pid) for one in v), "their removal")
            await_progress()
        redis.stop(), redis.start()
        await_progress()
        orphans = [actor for trainer in trainers for actor in actors_of(trainer.pid)]
        for trainer in trainers:
            trainer.kill()
            errors = finish(trainer, -signal.SIGKILL)[1]
            assert "is replaced. It ended: " in errors and "no sign of life" in errors
        until(lambda: not any(is_alive(one.pid) for one in orphans), "the actors to follow")
        left = set(redis.client.keys())
        assert left and all(redis.client.ttl(key) > 0 for key in left)
        hold.unlink()
        trainers = started()
        exact, loose = (finish(trainer)[0] for trainer in trainers)
    finally:
        for trainer in trainers:
            trainer.kill()

    assert exact["exact"] and exact["weights_sha256"] == calm.weights_sha256
    assert curve(exact["uri"]) == curve(calm.uri)
    assert exact["batches"]["committed"] == calm.batches["committed"] == calm.batches["sent"]

    batches = loose["batches"]
    assert loose["inexact_reasons"] == ["its actors are asynchronous"]
    assert batches["sent"] == batches["committed"] + batches["discarded"] and batches["discarded"]
    run = stored_run(f"{bucket}/async", "twin")
    last = run.follow(run.state.checkpoints[-1], Checkpoint)
    segments = array_trees.unpack(last.read(STATE))["trainer"]["segments"]
    assert len(segments) == batches["committed"] == (loose["steps"] - 100) / 32
    assert len({segment["reward"].tobytes() for segment in segments}) == len(segments)
    for env_index in (0, 2):  # each batch goes on exactly where the one before has ended
        own = [segment for segment in segments if segment["env_indices"][0] == env_index]
        for before, after in itertools.pairwise(own):
            ended, began = before["next_observation"]["observation"][-1], after["observation"]
            assert ((ended == began["observation"][0]).all(axis=1) | after["first"][0]).all()

    assert set(redis.client.keys()) <= left
    for uri in lags:
        folder = open_store(uri) / "twin"
        assert not (folder / "actors").files()
        stored = b"".join(folder.read(file.key) for file in folder.files() if ".json" in file.key)
        assert redis.password.encode() not in stored


@pytest.mark.integration
def test_its_own_redis_is_started_again_and_ends_with_a_killed_trainer(store, tmp_path):
    (hold := tmp_path / "hold").touch()
    arguments = ["run", *HELD, "train.actors.logs=true", "--store", store, "--name", "own"]
    trainer = start(*arguments, HOLD_FILE=hold)

    def server():
        children = psutil.Process(trainer.pid).children()
        return next((c for c in children if c.name() == "redis-server" and is_alive(c.pid)), None)

    def checkpoints():
        return {path.name for path in store.glob("own/checkpoints/*")}

    try:
        until(checkpoints, "a checkpoint")
        (first := server()).kill()
        second = until(lambda: server() not in (None, first) and server(), "another server")
        before = checkpoints()
        until(lambda: len(checkpoints() - before) > 1, "more checkpoints")
    finally:
        trainer.kill()
    assert re.search(r"\[actor 1\] Sent batch \d", finish(trainer, -signal.SIGKILL)[1])
    until(lambda: not is_alive(second.pid), "the server to follow")


def test_ppo_with_one_actor_ends_where_it_does_alone_and_shows_its_times(store):
    config = [*PPO, f"env.id={ENVS}:Lamp", "agent.memory=gru"]  # its states travel as notes
    steps = f"steps={100 + 10 * 64}"
    alone = rollyard.run(*config, steps, store=store, name="alone")
    summary = rollyard.run(*config, steps, "train.actors.count=1", store=store, name="served")
    assert summary.weights_sha256 == alone.weights_sha256 and summary.exact
    rows = [row for row in read_rows(open_store(summary.uri)) if "run/episodes" in row]
    for row in rows:
        assert all(row[f"time/{name}"] > 0 for name in ("collect", "transfer", "wait", "learn"))
    assert [row["actors/policy_lag"] for row in rows] == [0] * 10


def test_dreamer_keeps_its_ratio_of_updates_with_asynchronous_actors(store):
    summary = rollyard.run(*WORLD, "train.actors={count: 2, max_lag: 5}", store=store)
    rows = [row for row in read_rows(open_store(summary.uri)) if "actors/policy_lag" in row]
    assert [row["train/updates"] for row in rows] == [2 + (row["step"] - 100) // 32 for row in rows]
    assert 1 <= max(row["actors/most_policy_lag"] for row in rows) <= 5
    assert len(rows) > 10 and not summary.exact


def test_a_run_goes_on_with_more_actors_or_none(run, store):
    seeds = []
    for steps, count in [(300, 0), (600, 2), (900, 4), (1200, 0)]:
        actors = f"train.actors={{count: {count}, max_lag: 0}}"
        summary = run(f"steps={steps}", actors, "agent.keeps_segments=true")
    assert (
        summary.steps == 1200 and "it resumed with a change in: actors" in summary.inexact_reasons
    )
    stored = stored_run(store, summary.run)
    last = stored.follow(stored.state.checkpoints[-1], Checkpoint)
    for segment in array_trees.unpack(last.read(STATE))["trainer"]["segments"]:
        seeds += segment["observation"]["observation"][segment["first"]][:, 0].tolist()
    assert len(np.unique(seeds)) == len(seeds) > 40
    assert summary.batches["committed"] == 5 * 2 + 5 * 4


def test_an_environment_that_raises_in_an_actor_ends_the_run_with_its_seed(run):
    with pytest.raises(EnvError, match=r"(?s)Actor \d: .*seed \d+.*cannot reach the sea"):
        faulty = f"env={{id: '{ENVS}:Faulty', kwargs: {{fault: raise, secret: the sea}}}}"
        run(faulty, "prefill.steps=0", "train.actors.count=2")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("die", "exit code 7"), pytest.param("hang", "no progress", marks=pytest.mark.integration)],
)
def test_an_actor_that_is_lost_again_and_again_ends_the_run(run, fault, cause):
    faulty = f"env={{id: '{ENVS}:Faulty', kwargs: {{fault: {fault}}}}}"
    more = ["prefill.steps=0", "agent.n_steps=32", "jobs.retries=1", "stall_seconds=8"]
    with pytest.raises(rollyard.RollyardError, match=f"lost 2 times in a row.*{cause}"):
        run(faulty, "train.actors.count=1", *more)


def test_a_wrong_address_or_password_is_named_before_anything_starts(
    redis, run, store, monkeypatch
):
    place = f"127.0.0.1:{redis.port}"
    for url in (f"redis://:not-that@{place}", f"redis://{place}"):
        monkeypatch.setenv("TEST_REDIS", url)
        with pytest.raises(InputError, match=f"{place} refuses this user or password") as refusal:
            run("train.actors.count=2", NAMED)
        assert "not-that" not in str(refusal.value)
    for url in (f"redis://:not/that@{place}", f"{redis.url}?ssl=1", f"{redis.url}?protocol=2"):
        monkeypatch.setenv("TEST_REDIS", url)
        with pytest.raises(InputError, match="must be a URL such as"):
            run("train.actors.count=2", NAMED)
    redis.stop()
    arguments = [*TOY, "train.actors.count=2", NAMED, "--store", store]
    _, errors = command("check", *arguments, status=2, TEST_REDIS=redis.url)
    assert f"train.actors.redis: Redis at {place}" in errors and "refused" in errors
    assert redis.password not in errors and not list(store.glob("*"))


@pytest.mark.parametrize(
    ("sources", "reason"),
    [
        ([*TOY, "train.actors.count=3"], r"cannot share env.count \(4\) evenly"),
        ([*TOY, "train.actors.count=257"], "train.actors.count"),
        ([*TOY, "train.actors=2"], "Write train.actors.count=2"),
        ([*TOY, "train.actors=2", "train.actors.logs=true"], "count: is required"),
        ([*TOY, "train.actors.pool=gpu"], "count: is required"),
        ([*TOY, "train.actors={count: 4, max_lag: 3}"], "at least count"),
        ([*TOY, "train.actors.redis=redis://:hunter2@host"], "holds a password"),
        ([*TOY, "train.actors.redis=localhost:6379"], "must start with redis://"),
        ([*TOY, "train={actors: {count: 2}, resources: {ranks: 2}}"], "cannot stand beside"),
        ([*PPO, "train.actors={count: 2, max_lag: 4}"], "must be 0"),
        ([*PPO, "train.actors.count=1", "agent.n_steps=20_000_000"], "640 MB"),
        ([*MLSH, "train.actors.count=2"], "mlsh cannot learn from actors"),
    ],
)
def test_settings_that_cannot_work_are_refused(sources, reason, store):
    with pytest.raises(InputError, match=reason) as refusal:
        rollyard.run(*sources, store=store)
    assert "hunter2" not in str(refusal.value)


def test_a_missing_server_is_named(run, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(InputError, match="Install redis-server"):
        run("train.actors.count=2")


def reading(folder):
    Path(folder, "demand.csv").read_text()
    return Walk()


def test_a_variable_in_a_path_that_an_actor_reads_is_not_stored(run, store, tmp_path, monkeypatch):
    (tmp_path / "hunter2xyzzy").mkdir()
    (tmp_path / "hunter2xyzzy/demand.csv").write_text("1")
    monkeypatch.setenv("DATA_TOKEN", str(tmp_path / "hunter2xyzzy"))
    env = "env.id=tests.tasks.test_actors:reading", "env.kwargs.folder=${env:DATA_TOKEN}"
    run(*env, "steps=200", "train.actors.count=1")
    assert not [x for x in store.rglob("*") if x.is_file() and b"hunter2xyzzy" in x.read_bytes()]
