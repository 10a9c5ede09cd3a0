"""The trainer's side of training with actors: it assigns batches, checks them and joins them."""

import collections
import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from rollyard.core.communicator import ALONE, Communicator
from rollyard.core.errors import LostError, RollyardError, StallError
from rollyard.core.protocols import Arrays, BatchPolicy, Outcome, Pause, Segment, State
from rollyard.envs.collector import joined
from rollyard.envs.portable.runner import Call
from rollyard.envs.spaces import Spaces
from rollyard.infra.redis.streams import Fields, RedisUnavailable, Streams
from rollyard.infra.stores import Store
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.distributed.actors import messages
from rollyard.tasks.distributed.actors.actor_state import (
    ActorState,
    ReceivedBatch,
    actor_states_from,
    blank_state,
    saved_actor_states,
)
from rollyard.tasks.distributed.actors.messages import Assignment, BatchHeader, Hello
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.actor_batch_counts import BatchCounts, Cause
from rollyard.tasks.records.commits import File, sha256

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_MOST_IN_A_ROW = 3
_RETRY_SECONDS = 0.25
_CHECK_SECONDS = 2


class ActorExperience:
    """Gives a trainer its segments from actors, in place of a `Collector`.

    With a `max_lag` of 0, a segment joins a batch of every actor. Otherwise it is one batch.
    `supervise` is called while waiting, to restart whatever has died.
    """

    communicator: Communicator = ALONE
    goal = (math.inf, math.inf)  # a batch cannot stop for it
    weights: Callable[[], Arrays]
    """Gives the trainer's weights. It is set once the trainer has been built."""

    def __init__(
        self,
        config: RunConfig,
        spaces: Spaces,
        streams: Streams,
        policies: "PolicyVersions",
        step: int,
        batch_counts: BatchCounts,
        supervise: Callable[[], None] = lambda: None,
    ) -> None:
        self.count, self.step, self.episodes = config.env.count, step, 0
        self._config, self._spaces, self._streams = config, spaces, streams
        self._policies, self._supervise = policies, supervise
        self._actors = actor_states_from(blank_state(spaces, self.count), config.train.actors.count)
        self._envs_per_actor = self.count // len(self._actors)
        at_once = self._envs_per_actor if config.max_lag else self.count
        self.frames_per_step = at_once * config.env.action_repeat
        self.batch_counts = batch_counts
        self.inexact = ["its actors are asynchronous"] if config.max_lag else []

        self._taken = 0  # segments
        self._calls: list[Call] = []
        self._assignment: Assignment | None = None
        self._outcomes: list[Outcome] = []
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._lags: list[int] = []
        self._timeouts = Timeouts(config, streams)

    def collect(self, policy: BatchPolicy, length: int, pause: Pause) -> Segment | None:
        with self._timing("inside"):
            while not (ready := self._ready()):
                if pause():
                    return None
                self._supervise()
                self._publish(length)
                with self._timeouts.requests():
                    self._assign()
                    with self._timing("wait"):
                        fields = self._streams.receive(_POLL_SECONDS)
                    if fields is not None:
                        self._receive(fields, policy)
            segment = self._take(ready)
            if self._config.max_lag:  # its actor goes on while the trainer learns
                with self._timeouts.requests():
                    self._assign()
            return segment

    def assign(self, tasks: Sequence[int]) -> None:
        raise RollyardError("Actors cannot be given tasks.")

    def call(self, method: str, arguments: Sequence[Any]) -> None:
        """Has each actor call a method of its environments before its next batch."""
        self._calls.append((method, arguments))

    def repeat_calls(self, calls: Sequence[Call], states: Sequence[State]) -> None:
        self._calls = list(calls)

    @property
    def observation(self) -> Arrays:
        """The latest observations of the actors that have delivered a batch."""
        begun = [actor for actor in self._actors if actor.after] or self._actors
        seen: Arrays = joined([actor.state["observation"] for actor in begun], axis=0)
        return seen

    def take_outcomes(self) -> list[Outcome]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def take_metrics(self, seconds: float) -> dict[str, dict[str, float]]:
        """The metrics since the last call, which was `seconds` of training ago."""
        spent, self._seconds = self._seconds, collections.defaultdict(float)
        lags, self._lags = self._lags, []
        times = {name: spent[name] for name in ("collect", "transfer", "wait")}
        counts = self.batch_counts
        return {
            "time": times | {"learn": max(0, seconds - spent["inside"])},
            "actors": {
                **({"policy_lag": fmean(lags), "most_policy_lag": max(lags)} if lags else {}),
                "discarded": sum(counts.discarded.values()),
                "malformed": counts.discarded.get("malformed", 0) + counts.strays,
            },
        }

    def state(self) -> State:
        counts = {"step": self.step, "episodes": self.episodes, "taken": self._taken}
        return saved_actor_states(self._actors) | counts | {"outcomes": self._outcomes}

    def load(self, state: State, on_step: Callable[[], None]) -> set[str]:
        """Each actor brings its episodes back when it is first assigned a batch."""
        self.step, self.episodes = state["step"], state["episodes"]
        self._taken, self._outcomes = state.get("taken", 0), state["outcomes"]
        self._actors = actor_states_from({"calls": len(self._calls)} | state, len(self._actors))
        return set()

    def _publish(self, length: int) -> None:
        """Publishes the policy if it is due. A third of the spare lag saves writes."""
        every = max(1, (self._config.max_lag - len(self._actors)) // 3)
        last = self._assignment
        if not last or last.length != length or self._taken - last.version >= every:
            with self._timing("transfer"):
                in_use = [actor.assignment.policy for actor in self._actors if actor.assignment]
                file = self._policies.publish(self.weights(), in_use)
            self._assignment = Assignment(
                length=length, version=self._taken, policy=file, step=self.step
            )

    def _assign(self) -> None:
        """Gives each idle actor an assignment. One at a time bounds the length of the stream."""
        for actor in self._actors:
            if self._assignment and actor.session and not (actor.assignment or actor.arrival):
                with self._timing("transfer"):
                    made = actor.state.get("calls", 0)
                    body: State = {"calls": self._calls[made:]}
                    if actor.holds != actor.after:
                        body = {"state": actor.state, "calls": self._calls[:made]}
                    numbered = {"number": actor.assignments, "after": actor.after}
                    own = self._assignment.model_copy(update=numbered)
                    self._streams.answer(actor.session, own.fields(array_trees.pack(body)))
                actor.assignment, actor.assignments = own, actor.assignments + 1

    def _receive(self, fields: Fields, policy: BatchPolicy) -> None:
        try:
            head = messages.parse_actor_head(fields)
        except ValueError:
            return self._ignore("is not from an actor")
        if head.actor >= len(self._actors):
            return self._ignore(f"is from actor {head.actor}, which does not exist")
        actor = self._actors[head.actor]
        if isinstance(head, Hello):
            return self._start_session(actor, head)
        seen = self.batch_counts.seen.get(head.sender)
        if seen is None or head.sequence <= seen or (actor.arrival and head == actor.arrival.head):
            return self._ignore("repeats a batch, or names an unknown process")
        self._timeouts.note_work()
        if head.session != actor.session or not actor.assignment:
            return self._discard(head, "late")
        assignment, actor.assignment, actor.holds = actor.assignment, None, head.tag
        if self._taken - head.version > self._config.max_lag:
            actor.stale_in_a_row += 1
            if actor.stale_in_a_row == _MOST_IN_A_ROW:
                logger.warning("Actor %d keeps being too late. Raise max_lag.", head.actor)
            return self._discard(head, "stale")
        try:
            with self._timing("transfer"):
                shape, body = (assignment.length, self._envs_per_actor), fields.get(b"body", b"")
                batch, segment = messages.unpack_batch(body, self._spaces, policy, shape)
            actor.arrival = ReceivedBatch(head, batch, segment)
            actor.malformed_in_a_row = actor.stale_in_a_row = 0
        except ValueError as error:
            problem = f"A batch of actor {head.actor} is malformed: {str(error)[:300]}."
            actor.malformed_in_a_row += 1
            if actor.malformed_in_a_row >= _MOST_IN_A_ROW:
                raise RollyardError(f"{problem} So were the two before it.") from None
            logger.warning("%s It is made again.", problem)
            self._discard(head, "malformed")

    def _start_session(self, actor: ActorState, hello: Hello) -> None:
        """Starts an actor's session, and ends that of an earlier process that may still live."""
        before, actor.session, actor.holds = actor.session, hello.session, hello.holds
        actor.assignment = None
        self.batch_counts = self.batch_counts.but(seen={hello.sender: 0} | self.batch_counts.seen)
        if actor.machine and actor.machine != hello.machine:
            self._note_inexact("an actor came back on another kind of machine")
        actor.machine = hello.machine
        if before and before != hello.session:
            self._streams.end(before)

    def _ready(self) -> list[ActorState]:
        ready = [actor for actor in self._actors if actor.arrival]
        return ready if self._config.max_lag or len(ready) == len(self._actors) else []

    def _take(self, ready: list[ActorState]) -> Segment:
        arrivals = [actor.accept_arrival(self._config.env.replay_limit) for actor in ready]
        for head, batch, _ in arrivals:
            self.batch_counts = self.batch_counts.passing(head.sender, head.sequence, None)
            self.step += batch.frames
            self.episodes += len(batch.outcomes)
            self._outcomes += [Outcome(**outcome) for outcome in batch.outcomes]
            self._lags.append(self._taken - head.version)
            for reason in batch.inexact:
                self._note_inexact(reason)
        self._taken += 1
        self._seconds["collect"] += max(one.batch.collect_seconds for one in arrivals)
        self._seconds["transfer"] += max(one.batch.transfer_seconds for one in arrivals)
        if not self._config.max_lag:
            segment: Segment = joined([one.segment for one in arrivals], axis=1)
            return segment
        [(head, _, segment)] = arrivals
        segment["env_indices"] = np.arange(self._envs_per_actor) + head.actor * self._envs_per_actor
        return segment

    def _discard(self, head: BatchHeader, cause: Cause) -> None:
        """Counts a batch as discarded. The next assignment takes its actor back before it."""
        self.batch_counts = self.batch_counts.passing(head.sender, head.sequence, cause)

    def _ignore(self, what: str) -> None:
        self.batch_counts = self.batch_counts.but(strays=self.batch_counts.strays + 1)
        if (count := self.batch_counts.strays).bit_count() == 1:  # ever more rarely
            logger.warning("A message in Redis %s. It is ignored; %d so far.", what, count)

    def _note_inexact(self, reason: str) -> None:
        if reason not in self.inexact:
            if not self._config.max_lag:
                logger.warning("The run is no longer exact, because %s.", reason)
            self.inexact.append(reason)

    @contextlib.contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._seconds[name] += time.monotonic() - start


class PolicyVersions:
    """Keeps versions of the trainer's policy in the store, for as long as an actor needs them."""

    def __init__(self, run: Store, attempt: str) -> None:
        self._run = run
        self._folder = f"actors/{attempt}"
        self._kept: set[str] = set()

    def publish(self, weights: Arrays, in_use: Iterable[File]) -> File:
        data = array_trees.pack_arrays(weights)
        checksum = sha256(data)
        file = File(path=f"{self._folder}/{checksum}.safetensors", sha256=checksum, size=len(data))
        if file.path not in self._kept:
            self._run.write(file.path, data)
        needed = {file.path, *(other.path for other in in_use)}
        for path in self._kept - needed:
            self._run.delete(path)
        self._kept = needed
        return file


class Timeouts:
    """Limits the trainer's waits for Redis and for its actors. Learning and saving do not count."""

    def __init__(self, config: RunConfig, streams: Streams) -> None:
        self._config = config
        self._streams = streams
        self._outage = self._idle = self._checked = 0.0
        self._heartbeat: bytes | None = None

    def note_work(self) -> None:
        self._idle = self._checked = 0

    @contextlib.contextmanager
    def requests(self) -> Iterator[None]:
        """Wraps a round of requests to Redis. If Redis is unavailable, the rest is skipped."""
        start = time.monotonic()
        try:
            yield
            self._idle += time.monotonic() - start
            self._require_work()
            self._outage = 0
        except RedisUnavailable as error:
            seconds = self._config.outage_seconds
            if not self._outage:
                logger.warning("%s Trying again for %.0f s.", error, seconds)
            time.sleep(_RETRY_SECONDS)
            self._outage += time.monotonic() - start
            if self._outage > seconds + 2 * _RETRY_SECONDS:  # an emptied Redis costs one round
                raise LostError(f"{error} It has been so for outage_seconds.") from None

    def _require_work(self) -> None:
        if self._idle < self._checked + _CHECK_SECONDS:
            return
        self._checked = self._idle
        if (heartbeat := self._streams.work_shown()) != self._heartbeat:
            self._heartbeat = heartbeat
            self.note_work()
        # By then, the trainer or the pool has replaced a stalled actor.
        limit = self._config.stall_seconds + self._config.jobs.start_seconds
        if self._idle > limit:
            raise StallError(
                f"The trainer has waited {limit:g} s (stall_seconds and jobs.start_seconds) for "
                "an actor that does no work. Run the same command again."
            )
