"""Experience from actors: the trainer's end of the channel."""

import collections
import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean

import numpy as np

from rollyard.core.communicator import ALONE, Communicator
from rollyard.core.errors import LostError, RollyardError, StallError
from rollyard.core.protocols import Arrays, BatchPolicy, Outcome, Pause, Segment, State
from rollyard.envs.rank_collector import joined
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
from rollyard.tasks.distributed.actors.messages import Assignment, Hello, Sent
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.batch_counts import BatchCounts, Cause
from rollyard.tasks.records.commits import File, sha256

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_MOST_IN_A_ROW = 3
_RETRY_SECONDS = 0.25
_ASK_SECONDS = 2


class ActorExperience:
    """With a `max_lag` of 0, a segment joins a batch of every actor. Otherwise it is one batch."""

    communicator: Communicator = ALONE
    goal = (math.inf, math.inf)  # a batch cannot stop for it
    weights: Callable[[], Arrays]
    """The trainer's, once there is one."""

    def __init__(
        self,
        config: RunConfig,
        spaces: Spaces,
        streams: Streams,
        policies: "PolicyVersions",
        step: int,
        ledger: BatchCounts,
        look_after: Callable[[], None] = lambda: None,
    ) -> None:
        self.count, self.step, self.episodes = config.env.count, step, 0
        self._config, self._spaces, self._streams = config, spaces, streams
        self._policies, self._look_after = policies, look_after
        self._posts = actor_states_from(blank_state(spaces, self.count), config.train.actors.count)
        self._lanes = self.count // len(self._posts)
        at_once = self._lanes if config.max_lag else self.count
        self.frames_per_step = at_once * config.env.action_repeat
        self.ledger = ledger
        self.inexact = ["its actors are asynchronous"] if config.max_lag else []

        self._taken = 0  # segments
        self._assignment: Assignment | None = None
        self._outcomes: list[Outcome] = []
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._lags: list[int] = []
        self._patience = Timeouts(config, streams)

    def collect(self, policy: BatchPolicy, length: int, pause: Pause) -> Segment | None:
        with self._timing("inside"):
            while not (ready := self._ready()):
                if pause():
                    return None
                self._look_after()
                self._publish(length)
                with self._patience.asking():
                    self._assign()
                    with self._timing("wait"):
                        fields = self._streams.receive(_POLL_SECONDS)
                    if fields is not None:
                        self._receive(fields, policy)
            segment = self._take(ready)
            if self._config.max_lag:  # its actor goes on while the trainer learns
                with self._patience.asking():
                    self._assign()
            return segment

    def assign(self, tasks: Sequence[int]) -> None:
        raise RollyardError("Actors cannot be given tasks.")

    @property
    def observation(self) -> Arrays:
        """Of the actors that have delivered."""
        begun = [post for post in self._posts if post.after] or self._posts
        seen: Arrays = joined([post.state["observation"] for post in begun], axis=0)
        return seen

    def take_outcomes(self) -> list[Outcome]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def take_metrics(self, seconds: float) -> dict[str, dict[str, float]]:
        """Since the last call, after which training has taken so many seconds."""
        spent, self._seconds = self._seconds, collections.defaultdict(float)
        lags, self._lags = self._lags, []
        times = {name: spent[name] for name in ("collect", "transfer", "wait")}
        return {
            "time": times | {"learn": max(0, seconds - spent["inside"])},
            "actors": {
                **({"policy_lag": fmean(lags), "most_policy_lag": max(lags)} if lags else {}),
                "discarded": sum(self.ledger.discarded.values()),
                "malformed": self.ledger.discarded.get("malformed", 0) + self.ledger.strays,
            },
        }

    def state(self) -> State:
        counts = {"step": self.step, "episodes": self.episodes, "taken": self._taken}
        return saved_actor_states(self._posts) | counts | {"outcomes": self._outcomes}

    def load(self, state: State, on_step: Callable[[], None]) -> set[str]:
        """Each actor brings its episodes back when it is first assigned a batch."""
        self.step, self.episodes = state["step"], state["episodes"]
        self._taken, self._outcomes = state.get("taken", 0), state["outcomes"]
        self._posts = actor_states_from(state, len(self._posts))
        return set()

    def _publish(self, length: int) -> None:
        """A third of the lag that the actors leave over is spent on writing less often."""
        every = max(1, (self._config.max_lag - len(self._posts)) // 3)
        last = self._assignment
        if not last or last.length != length or self._taken - last.version >= every:
            with self._timing("transfer"):
                in_use = [post.assignment.policy for post in self._posts if post.assignment]
                file = self._policies.publish(self.weights(), in_use)
            self._assignment = Assignment(
                length=length, version=self._taken, policy=file, step=self.step
            )

    def _assign(self) -> None:
        """At most one batch of each actor is under way, which bounds the stream."""
        for post in self._posts:
            if self._assignment and post.session and not (post.assignment or post.arrival):
                with self._timing("transfer"):
                    state = b"" if post.holds == post.after else array_trees.pack(post.state)
                    place = {"number": post.assignments, "after": post.after}
                    own = self._assignment.model_copy(update=place)
                    self._streams.answer(post.session, own.fields(state))
                post.assignment, post.assignments = own, post.assignments + 1

    def _receive(self, fields: Fields, policy: BatchPolicy) -> None:
        try:
            head = messages.from_an_actor(fields)
        except ValueError:
            return self._stray("is not from an actor")
        if head.actor >= len(self._posts):
            return self._stray(f"is from actor {head.actor}, which does not exist")
        post = self._posts[head.actor]
        if isinstance(head, Hello):
            return self._welcome(post, head)
        seen = self.ledger.seen.get(head.sender)
        if seen is None or head.sequence <= seen or (post.arrival and head == post.arrival.head):
            return self._stray("repeats a batch, or names an unknown process")
        self._patience.note_work()
        if head.session != post.session or not post.assignment:
            return self._discard(head, "late")
        assignment, post.assignment, post.holds = post.assignment, None, head.tag
        if self._taken - head.version > self._config.max_lag:
            post.stale += 1
            if post.stale == _MOST_IN_A_ROW:
                logger.warning("Actor %d keeps being too late. Raise max_lag.", head.actor)
            return self._discard(head, "stale")
        try:
            with self._timing("transfer"):
                shape, body = (assignment.length, self._lanes), fields.get(b"body", b"")
                post.arrival = ReceivedBatch(
                    head, *messages.unpack_batch(body, self._spaces, policy, shape)
                )
            post.malformed = post.stale = 0
        except ValueError as error:
            problem = f"A batch of actor {head.actor} is malformed: {str(error)[:300]}."
            post.malformed += 1
            if post.malformed >= _MOST_IN_A_ROW:
                raise RollyardError(f"{problem} So were the two before it.") from None
            logger.warning("%s It is made again.", problem)
            self._discard(head, "malformed")

    def _welcome(self, post: ActorState, hello: Hello) -> None:
        """If the process before is alive after all, it finds its session gone."""
        before, post.session, post.holds = post.session, hello.session, hello.holds
        post.assignment = None
        self.ledger = self.ledger.but(seen={hello.sender: 0} | self.ledger.seen)
        if post.machine and post.machine != hello.machine:
            self._note_inexact("an actor came back on another kind of machine")
        post.machine = hello.machine
        if before and before != hello.session:
            self._streams.end(before)

    def _ready(self) -> list[ActorState]:
        ready = [post for post in self._posts if post.arrival]
        return ready if self._config.max_lag or len(ready) == len(self._posts) else []

    def _take(self, ready: list[ActorState]) -> Segment:
        arrivals = [post.arrival for post in ready if post.arrival]
        for post, (head, batch, _) in zip(ready, arrivals, strict=True):
            assert post.arrival
            post.move_past(post.arrival, self._config.env.replay_limit)
            self.ledger = self.ledger.passing(head.sender, head.sequence, None)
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
        segment["lanes"] = head.actor * self._lanes + np.arange(self._lanes)
        return segment

    def _discard(self, head: Sent, cause: Cause) -> None:
        """Its actor's next assignment then takes it back to the last batch that counted."""
        self.ledger = self.ledger.passing(head.sender, head.sequence, cause)

    def _stray(self, what: str) -> None:
        self.ledger = self.ledger.but(strays=self.ledger.strays + 1)
        if (count := self.ledger.strays).bit_count() == 1:  # ever more rarely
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
    """Only time that is spent waiting counts, and not the learning and saving in between."""

    def __init__(self, config: RunConfig, streams: Streams) -> None:
        self._config = config
        self._streams = streams
        self._away = self._idle = self._asked = 0.0
        self._shown: bytes | None = None

    def note_work(self) -> None:
        self._idle = self._asked = 0

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Around a turn of speaking to Redis. If that is away, the rest of the turn is skipped."""
        start = time.monotonic()
        try:
            yield
            self._idle += time.monotonic() - start
            self._require_work()
            self._away = 0
        except RedisUnavailable as error:
            seconds = self._config.outage_seconds
            if not self._away:
                logger.warning("%s Trying again for %.0f s.", error, seconds)
            time.sleep(_RETRY_SECONDS)
            self._away += time.monotonic() - start
            if self._away > seconds + 2 * _RETRY_SECONDS:  # an emptied Redis costs one turn
                raise LostError(f"{error} It has been so for outage_seconds.") from None

    def _require_work(self) -> None:
        if self._idle < self._asked + _ASK_SECONDS:
            return
        self._asked = self._idle
        if (shown := self._streams.work_shown()) != self._shown:
            self._shown = shown
            self.note_work()
        # Whoever looks after a stalled actor has replaced it by then.
        limit = self._config.stall_seconds + self._config.jobs.start_seconds
        if self._idle > limit:
            raise StallError(
                f"The trainer has waited {limit:g} s (stall_seconds and jobs.start_seconds) for "
                "an actor that does no work. Run the same command again."
            )
