"""An actor, which steps its share of the environments and sends a batch for each assignment."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from safetensors import SafetensorError

from rollyard.agents.capabilities import LearnsFromActors
from rollyard.core.communicator import Communicator
from rollyard.core.errors import DamagedError, RollyardError
from rollyard.core.protocols import BatchPolicy
from rollyard.envs.collector import Collector
from rollyard.envs.vec_env import open_vec_env
from rollyard.infra.redis.streams import RedisDataLost, RedisUnavailable, Streams
from rollyard.infra.stores import Store
from rollyard.tasks.dependencies import provenance
from rollyard.tasks.distributed.actors import messages, redis_connection
from rollyard.tasks.distributed.actors.messages import Assignment, BatchHeader, Hello
from rollyard.tasks.jobs.context import StepContext
from rollyard.tasks.players.fixed_players import factory_of
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.actor_batch_counts import write_sent_count
from rollyard.tasks.records.commits import read_file
from rollyard.tasks.runs.lease import new_id

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.5
_MOST_REFUSALS = 3


class Actor:
    def __init__(self, context: StepContext, run: Store, index: int) -> None:
        self._context = context
        self._run = run
        self._communicator = Communicator(index, context.config.train.actors.count)
        self._sender = new_id()
        self._sent = 0
        self._calls = 0  # of the hooks, in these environments
        self._holds: str | None = None  # as in `Hello`
        self._environments = context.resources.enter_context(contextlib.ExitStack())
        self._collector = self._new_collector()
        self._policy: tuple[Assignment, BatchPolicy] | None = None
        self._inexact: set[str] = set()
        self._refusals = 0  # batches in a row that Redis has not taken
        self._last_assignment = -1  # in this session
        self._last_heartbeat = 0.0

    def serve(self, streams: Streams, on_answer: Callable[[bool], bool]) -> None:
        """Serves one session, which ends when Redis is unavailable or `on_answer` returns False.

        `on_answer` is called after each wait, and is told whether an assignment has come.
        """
        session = new_id()
        entry, self._last_assignment = streams.open_session(session), -1
        try:
            self._send_hello(streams, session)
            while True:
                self._context.tick()
                answer = streams.next_answer(session, entry, _POLL_SECONDS)
                if not on_answer(answer is not None):
                    return
                if answer:
                    entry, fields = answer
                    self._execute(streams, session, fields)
        finally:
            with contextlib.suppress(RedisUnavailable):
                streams.end(session)

    def _send_hello(self, streams: Streams, session: str) -> None:
        facts = provenance.machine()
        hello = Hello(
            actor=self._communicator.rank,
            session=session,
            sender=self._sender,
            holds=self._holds,
            machine={key: facts[key] for key in ("CPU", "numpy")},
        )
        streams.send(session, hello.fields())

    def _execute(self, streams: Streams, session: str, fields: dict[bytes, bytes]) -> None:
        def pause() -> bool:
            self._context.tick()
            if time.monotonic() > self._last_heartbeat + 1:
                self._last_heartbeat = time.monotonic()
                streams.show_work()
            return False

        start = time.monotonic()
        with _restarting_if_unreadable():
            assignment = Assignment.model_validate_json(fields.get(b"head", b""))
            given = array_trees.unpack(fields[b"body"]) if fields.get(b"body") else {}
        state, calls = given.get("state"), given.get("calls", [])
        if assignment.number == self._last_assignment:
            return
        self._last_assignment = assignment.number
        if state:
            if self._holds is not None:  # used environments may have kept state from later steps
                self._collector = self._new_collector()
            self._collector.envs.repeat_calls(calls, state["lanes"])
            self._calls = len(calls)
            self._inexact, self._holds = self._collector.load(state, pause), assignment.after
            self._send_hello(streams, session)
            return
        with _restarting_if_unreadable():
            policy = self._policy_for(assignment)
        fetched = time.monotonic()
        collector, before = self._collector, self._collector.step
        for call in calls:
            collector.envs.call(*call)
        self._calls += len(calls)
        segment = collector.collect(policy, assignment.length, pause)
        assert segment
        after = collector.state()
        body = messages.pack_batch(
            segment,
            frames=collector.step - before,
            outcomes=collector.take_outcomes(),
            **{key: after[key] for key in ("started", "due", "memory", "lanes")},
            calls=self._calls,
            inexact=sorted(self._inexact),
            collect_seconds=time.monotonic() - fetched,
            transfer_seconds=fetched - start,
        )
        self._send(streams, session, assignment, body)
        if self._context.config.train.actors.logs:  # or they would only fill Prefect's database
            logger.info("Sent batch %d, from policy %d.", self._sent, assignment.version)

    def _send(self, streams: Streams, session: str, assignment: Assignment, body: bytes) -> None:
        redis_connection.require_fit(len(body))
        self._sent += 1
        head = BatchHeader(
            actor=self._communicator.rank,
            session=session,
            sender=self._sender,
            sequence=self._sent,
            version=assignment.version,
        )
        self._holds = head.tag
        if self._context.config.max_lag:
            write_sent_count(self._run, self._sender, self._sent)
        try:
            streams.send(session, head.fields(body))
        except RedisUnavailable as error:
            self._refusals += 1
            if self._refusals == _MOST_REFUSALS:
                raise RollyardError(
                    f"Redis has taken none of {_MOST_REFUSALS} batches of {len(body) / 1e6:.1f} MB "
                    f"in a row. {error}"
                ) from None
            raise
        self._refusals = 0

    def _policy_for(self, assignment: Assignment) -> BatchPolicy:
        held = self._policy and (self._policy[0].policy, self._policy[0].step)
        if not self._policy or held != (assignment.policy, assignment.step):
            weights = array_trees.unpack_arrays(read_file(self._run, assignment.policy))
            agent = self._context.config.agent
            assert isinstance(agent, LearnsFromActors)
            explorer = agent.explorer(self._context.spaces, weights, assignment.step)
            self._policy = (assignment, explorer)
        return self._policy[1]

    def _new_collector(self) -> Collector:
        context, env = self._context, self._context.config.env
        self._environments.close()
        count = len(self._communicator.share(env.count))
        factory = factory_of(env, context.spaces.version).for_learning()
        envs = self._environments.enter_context(open_vec_env(factory, count, context.beat))
        envs.require_spaces(context.spaces, "the run")
        return Collector(envs, context.config.seed, 0, self._communicator)


@contextlib.contextmanager
def _restarting_if_unreadable() -> Iterator[None]:
    try:
        yield
    except (DamagedError, ValueError, LookupError, SafetensorError) as error:
        logger.warning("An assignment cannot be read, so it asks anew: %s", str(error)[:300])
        raise RedisDataLost("Its assignments cannot be read.") from None
