"""The trainer's and the actors' ends, on a real Redis."""

import contextlib
import json
import pickle
import socket
import threading

import gymnasium as gym
import numpy as np
import pytest

from benchmarks.actors import VECTORS, ready_made
from benchmarks.proxy import Proxy
from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.agents.replay.buffer import Replay
from rollyard.core.errors import InputError, LostError, RollyardError, StallError
from rollyard.envs.collector import Collector
from rollyard.envs.spaces import Spaces
from rollyard.infra.redis.streams import RedisUnavailable, Streams
from rollyard.tasks.distributed.actors.messages import unpack_batch
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.actor_batch_counts import batch_totals
from tests.support import servers
from tests.support.actors import Rig
from tests.support.pipelines import ENVS, TOY, trainer_for
from tests.support.sites import until

SYNC = "train.actors.max_lag=0"


@pytest.fixture(scope="module")
def redis():
    server = servers.Redis().start()
    yield server
    server.stop()


@pytest.fixture
def rig(redis, store):
    return lambda *overrides: Rig(redis.url, store, "agent.keeps_segments=true", *overrides)


@pytest.fixture(scope="module")
def digest(redis, tmp_path_factory):
    """After six undisturbed, synchronous updates."""
    with Rig(redis.url, tmp_path_factory.mktemp("calm"), SYNC) as calm:
        calm.start(0), calm.start(1)
        return calm.learn(6)


def tampering(change, times=1):
    """Streams that change the second batch, and the next `times - 1`."""

    class Tampering(Streams):
        count = 0

        def send(self, session, fields):
            self.count += bool(fields["body"])
            if fields["body"] and 2 <= self.count < 2 + times:
                return change(lambda changed: Streams.send(self, session, changed), fields)
            return super().send(session, fields)

    return Tampering


def edited(edit):
    def change(send, fields):
        edit(body := array_trees.unpack(fields["body"]))
        send(fields | {"body": array_trees.pack(body)})

    return change


def test_one_actor_gives_the_very_segments_of_a_local_collector(rig):
    with trainer_for("agent.keeps_segments=true", base=TOY) as (local, _):
        for _ in range(4):
            local.advance(lambda: False)
    with rig(SYNC, "train.actors.count=1") as one:
        one.start(0)
        one.learn(4)
    assert array_trees.pack(one.trainer.segments) == array_trees.pack(local.segments)
    assert any(segment["first"][1:].any() for segment in local.segments)


@pytest.mark.parametrize(
    "change",
    [
        lambda send, fields: send(fields | {"body": fields["body"][:-9]}),
        lambda send, fields: send(fields | {"body": array_trees.pack([1, 2])}),
        edited(lambda body: body["steps"]["action"].fill(3)),
        edited(lambda body: body["steps"]["reward"].fill(np.inf)),
        edited(lambda body: body["following"]["observation"].fill(np.nan)),
        edited(lambda body: body["steps"].update(first=body["steps"]["first"][1:])),
        edited(lambda body: body["steps"].update(terminated=body["steps"]["reward"])),
        edited(lambda body: body.update(due=[2])),
        edited(lambda body: body.update(memory={})),
    ],
)
def test_a_malformed_batch_is_counted_and_made_again(rig, digest, change):
    with rig(SYNC) as both:
        both.start(0), both.start(1, tampering(change))
        assert both.learn(6) == digest
    assert both.experience.batch_counts.discarded == {"malformed": 1}
    assert both.experience.take_metrics(0)["actors"]["malformed"] == 1


def test_an_actor_that_sends_only_malformed_batches_ends_the_run(rig):
    with rig(SYNC) as both:
        both.start(0), both.start(1, tampering(edited(dict.clear), times=99))
        with pytest.raises(RollyardError, match="A batch of actor 1 is malformed"):
            both.learn(2)


def test_foreign_messages_are_counted_and_never_run(rig, redis, digest, tmp_path):
    class Bomb:
        def __reduce__(self):
            return (tmp_path / "exploded").touch, ()

    ids = {"session": "0" * 12, "sender": "0" * 12}
    strays = [
        {"head": pickle.dumps(Bomb()), "body": pickle.dumps(Bomb())},
        {"neither": "of them"},
        {"head": "[" * 100_000},
        {"head": json.dumps({"kind": "hello", "actor": 2, "holds": None, "machine": {}, **ids})},
        {"head": json.dumps({"kind": "batch", "actor": 0, "sequence": 1, "version": 0, **ids})},
    ]
    bomb = tampering(lambda send, fields: send(fields | {"body": pickle.dumps(Bomb())}))
    with rig(SYNC) as both:
        for fields in strays:
            redis.client.xadd(both.inbox, fields)
        both.start(0), both.start(1, bomb)
        assert both.learn(6) == digest
    assert both.experience.take_metrics(0)["actors"]["malformed"] == len(strays) + 1
    assert not (tmp_path / "exploded").exists()


@pytest.mark.parametrize("lag", [0, 8])
def test_a_batch_that_arrives_twice_counts_once(rig, digest, lag):
    with rig(f"train.actors.max_lag={lag}") as both:
        twice = tampering(lambda send, fields: [send(fields), send(fields)])
        both.start(0, twice), both.start(1, twice)
        learned = both.learn(6)
        until(lambda: both.learn(1) and both.experience.batch_counts.strays == 2, "both repeats")
    assert len({array_trees.pack(s) for s in both.trainer.segments}) == both.trainer.updates
    assert lag or learned == digest


def test_replies_that_are_lost_change_nothing(rig, digest, monkeypatch):
    """Redis has carried the command out, and its sender does not learn of that."""

    def deafen(client, name, when):
        real, calls = getattr(client, name), []

        def deaf(*arguments, **options):
            result = real(*arguments, **options)
            calls.extend([None] if result else [])
            if result and len(calls) in when:
                raise servers.redis.ConnectionError("reset")
            return result

        monkeypatch.setattr(client, name, deaf)

    def unheard(send, fields):
        send(fields)
        raise RedisUnavailable("reset")

    with rig(SYNC) as both:
        deafen(both.streams._redis, "xadd", {2, 5})
        deafen(both.streams._redis, "xreadgroup", {1, 4, 7})
        both.start(0), both.start(1, tampering(unheard))
        assert both.learn(6) == digest
    assert (both.experience.batch_counts.committed, both.experience.batch_counts.strays) == (12, 0)


def test_fast_actors_wait_and_the_stream_stays_bounded(rig, redis):
    with rig() as both:
        both.start(0), both.start(1)
        until(lambda: both.learn(1) and all(p.after for p in both.experience._actors), "both")
        until(lambda: redis.client.xlen(both.inbox) == 2, "a batch of each")
        waiting = batch_totals(both.folder, both.experience.batch_counts)
    assert waiting.causes["unused"] == 2
    assert (
        batch_totals(both.folder, both.experience.batch_counts) == waiting
    )  # though they have polled on
    assert len((both.folder / "actors/trainer").names()) <= 3


def test_a_slow_actor_holds_nobody_up_and_its_stale_batch_is_made_again(rig):
    has_begun, may_send = threading.Event(), threading.Event()
    slow = tampering(lambda send, fields: [has_begun.set(), may_send.wait(60), send(fields)])
    with rig("train.actors.max_lag=4") as both:
        both.start(0), both.start(1, slow)
        until(lambda: both.learn(1) and has_begun.is_set(), "its second batch")
        both.learn(6)
        may_send.set()
        segments = both.trainer.segments
        until(lambda: both.learn(1) and sum(s["env_indices"][0] == 2 for s in segments) > 2, "more")
    assert both.experience.batch_counts.discarded["stale"] >= 1
    assert 1 <= both.experience.take_metrics(0)["actors"]["most_policy_lag"] <= 4

    replay = Replay({"observation": ((2,), np.float32), "action": ((1,), int)}, 10**5)
    for segment in segments:
        replay.add_segment(segment)
    drawn = replay.sample(np.random.default_rng(0), 500, 12)
    ages = np.rint(30 * drawn["observation"][..., 1])
    assert (np.diff(ages, axis=0) == 1)[~drawn["first"][1:]].all()


def test_an_actor_that_is_slow_to_go_back_is_not_stale_for_that(rig, monkeypatch):
    load, may_finish = Collector.load, threading.Event()

    def slow_load(collector, *arguments):
        assert not collector.communicator.rank or may_finish.wait(60)
        return load(collector, *arguments)

    monkeypatch.setattr(Collector, "load", slow_load)
    with rig("train.actors.max_lag=4") as both:
        both.start(0), both.start(1)
        second = both.experience._actors[1]
        until(lambda: both.learn(1) and second.assignment, "its assignment")
        both.learn(6)
        may_finish.set()
        until(lambda: both.learn(1) and second.after, "its batch")
    assert second.after.endswith("-1")


def test_a_redis_that_takes_no_batch_is_named_and_needs_no_special_rights(store):
    server = servers.Redis().start()
    rights = ["on", ">plain", "~rollyard:*", "+@all", "-@dangerous"]
    server.client.execute_command("ACL SETUSER", "plain", *rights)
    server.client.config_set("proto-max-bulk-len", 2**20)
    url = f"redis://plain:plain@127.0.0.1:{server.port}"
    try:
        with Rig(url, store, "train.actors.count=1", "agent.n_steps=12_000") as one:
            one.streams.try_out()
            failure = one.start(0)
            one.trainer.advance(failure.done)
    finally:
        server.stop()
    assert "none of 3 batches of 1.5 MB" in str(failure.exception())


@pytest.fixture
def start_redis(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start(*options):
            server = servers.Redis("--dir", tmp_path_factory.mktemp("redis"), *options).start()
            stack.callback(server.stop)
            return server

        yield start


@pytest.mark.integration
def test_a_failover_changes_nothing(start_redis, store, digest):
    replicating = ["--masterauth", servers.Redis.password, "--repl-diskless-sync-delay", 0]
    old = start_redis(*replicating)
    new = start_redis(*replicating, "--replicaof", "127.0.0.1", old.port)
    until(lambda: new.client.info()["master_link_status"] == "up", "the replica")
    with pytest.raises(RedisUnavailable, match="is a replica"):
        Streams(new.url, "any").try_out()

    endpoint = Proxy(old.port)  # like a name in DNS, it leaves open connections where they are
    url = old.url.replace(str(old.port), str(endpoint.server_address[1]))
    with contextlib.ExitStack() as stack:
        stack.enter_context(endpoint)
        stack.callback(endpoint.shutdown)  # after the rig, which clears its streams through it
        rig = stack.enter_context(Rig(url, store, SYNC, "outage_seconds=60"))
        rig.start(0), rig.start(1)
        rig.learn(2)
        new.client.replicaof("NO", "ONE")
        rig.learn(1)  # the new primary never hears of this
        endpoint.store = ("127.0.0.1", new.port)
        old.client.replicaof("127.0.0.1", new.port)
        assert rig.learn(3) == digest


@pytest.mark.integration
def test_any_node_of_a_cluster_serves(start_redis, store, digest):
    def node():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            bus = probe.getsockname()[1]
        return start_redis("--cluster-enabled", "yes", "--cluster-port", bus), bus

    (named, _), (owner, bus) = node(), node()
    owner.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    named.client.execute_command("CLUSTER", "MEET", "127.0.0.1", owner.port, bus)
    for one in (named, owner):
        until(lambda c=one.client: b"state:ok" in c.execute_command("CLUSTER", "INFO"), "a cluster")
    with Rig(named.url, store, SYNC, "outage_seconds=60") as rig:
        rig.streams.try_out()
        rig.start(0), rig.start(1)
        assert rig.learn(6) == digest


def test_a_redis_that_is_too_old_is_named_without_its_password(start_redis):
    server = start_redis("--rename-command", "HELLO", "")  # as in Redis 5
    with pytest.raises(InputError, match=r"too old\. It has to be 6\.2") as caught:
        Streams(server.url, "any").try_out()
    assert server.password not in str(caught.value)


def test_an_episode_that_cannot_be_brought_back_is_reported(rig):
    with rig(SYNC, f"env.id={ENVS}:SeedlessWalk") as both:
        both.start(0), both.start(1, tampering(edited(dict.clear)))
        both.learn(3)
    assert "did not repeat an episode" in str(both.experience.inexact)


def test_no_wait_is_endless(rig, store):
    with rig(SYNC, "stall_seconds=0.2", "jobs.start_seconds=0.2") as half:
        half.start(0)
        with pytest.raises(StallError, match="for an actor that does no work"):
            half.learn(1)
    server = servers.Redis().start()
    orphan = Rig(server.url, store, "outage_seconds=0.2")
    server.stop()
    with pytest.raises(LostError, match=f"Redis at 127.0.0.1:{server.port} .* outage_seconds"):
        orphan.learn(1)


def test_the_batch_that_the_benchmark_sends_passes_the_trainers_checks():
    spaces = Spaces(VECTORS, gym.spaces.Box(-1, 1, (6,)))
    _, segment = unpack_batch(ready_made(VECTORS, 4, 2), spaces, RandomPolicy(spaces), (4, 2))
    assert segment["reward"].shape == (4, 2)
