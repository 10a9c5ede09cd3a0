"""What has to hold for any input, tried on many. The same ones are drawn in every run."""

import json
import tempfile
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces as gs
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from rollyard.agents.replay.buffer import Replay
from rollyard.envs.actions import Continuous
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import open_store
from rollyard.infra.stores.directory import Directory
from rollyard.infra.stores.store import Outage
from rollyard.tasks.config.loading import combine
from rollyard.tasks.records import replay_chunks
from rollyard.tasks.records.append_log import AppendLog
from rollyard.tasks.runs.lease import Attempt
from rollyard.tasks.runs.state import RunState

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Config merging

KEYS = st.sampled_from(["a", "b", "c"])
LEAVES = st.one_of(
    st.integers(),
    st.booleans(),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text("ab 1:#-,[]{}=é", max_size=5),
    st.lists(st.integers(), max_size=2),
)
TREES = st.dictionaries(
    KEYS, st.recursive(LEAVES, lambda tree: st.dictionaries(KEYS, tree, min_size=1), max_leaves=5)
)


def leaves_of(tree, path=()):
    if not isinstance(tree, dict):
        return {path: tree}
    return {p: v for key in tree for p, v in leaves_of(tree[key], (*path, key)).items()}


@given(TREES, TREES)
def test_the_later_config_wins_and_the_earlier_keeps_all_else(first, second):
    before, later = json.dumps([first, second]), leaves_of(second)

    def is_overlaid(path):
        return any(path[: len(other)] == other[: len(path)] for other in later)

    kept = {path: value for path, value in leaves_of(first).items() if not is_overlaid(path)}
    assert leaves_of(combine([first, second])) == kept | later
    assert json.dumps([first, second]) == before


@given(TREES, TREES)
def test_overrides_dotted_keys_and_sections_say_the_same(base, tree):
    dotted = {".".join(path): value for path, value in leaves_of(tree).items()}
    typed = [f"{key}={json.dumps(value)}" for key, value in dotted.items()]
    assert combine([base, tree]) == combine([base, dotted]) == combine([*typed, base])


# The commit protocol


class Flaky(Directory):
    """Its next create fails once: before it has any effect, or after."""

    fault = None

    def create(self, key, data):
        fault, self.fault = self.fault, None
        created = fault != "before" and super().create(key, data)
        if fault:
            raise Outage("No answer.")
        return created


class Writers(RuleBasedStateMachine):
    """Three of them count up in one log, each from what it last read. They may die."""

    def __init__(self):
        super().__init__()
        self.folder, self.backend = tempfile.TemporaryDirectory(), Flaky()
        self.store = replace(open_store(self.folder.name), backend=self.backend)
        self.logs = [AppendLog(self.store, RunState) for _ in range(3)]
        self.acknowledged, self.tries = [], 0

    @rule(writer=st.integers(0, 2))
    def catch_up(self, writer):
        self.logs[writer].refresh()

    @rule(
        writer=st.integers(0, 2),
        fault=st.sampled_from([None, "before", "after"]),
        dies=st.booleans(),
    )
    def append(self, writer, fault, dies):
        log, self.backend.fault, self.tries = self.logs[writer], fault, self.tries + 1
        history = [*(log.head.inexact if log.head else []), str(self.tries)]
        shared = {"config": {}, "code": {}, "inputs": {}, "attempt": Attempt.new()}
        log.folder = replace(self.store, patience=0 if dies else 1e-3, on_wait=lambda: None)
        try:
            if log.append(RunState(status="running", inexact=history, **shared)):
                self.acknowledged.append(history[-1])
            else:
                assert history[-1] not in AppendLog(self.store, RunState).head.inexact
        except Outage:
            self.logs[writer] = AppendLog(self.store, RunState)

    @invariant()
    def one_history_holds_all_that_was_acknowledged(self):
        log = AppendLog(self.store, RunState)
        history = log.head.inexact if log.head else []
        assert [log.read(slot).inexact for slot in log.slots()] == [
            history[: slot + 1] for slot in range(len(history))
        ]
        assert [one for one in history if one in self.acknowledged] == self.acknowledged

    def teardown(self):
        self.folder.cleanup()


TestTheLog = Writers.TestCase
TestTheLog.settings = settings(max_examples=15, stateful_step_count=15)

# Replay

LAYOUT = {"observation": ((2,), np.dtype(int)), "action": ((1,), np.dtype(int))}


@st.composite
def segments(draw):
    """An observation is its environment, and a number that goes up by one within an episode."""
    count = draw(st.integers(1, 3))
    clocks, made = np.zeros(count, int), []
    for _ in range(draw(st.integers(1, 8))):
        envs = np.array(sorted(draw(st.sets(st.integers(0, count - 1), min_size=1))))
        rows = []
        for _ in range(draw(st.integers(1, 4))):
            first = np.array([draw(st.integers(0, 4)) == 0 for _ in envs]) | (clocks[envs] == 0)
            clocks[envs] += 1 + 10 * first
            rows.append((first, np.stack([envs, clocks[envs]], axis=1)))
        first, after = map(np.array, zip(*rows, strict=True))
        made.append(
            {
                "observation": {"observation": after - [0, 1]},
                "next_observation": {"observation": after},
                "action": after[..., 1:],
                "reward": after[..., 1],
                "first": first,
                "terminated": np.zeros_like(first),
                "env_indices": envs,
            }
        )
    return made


@given(segments(), st.integers(1, 40), st.integers(1, 6))
def test_a_sequence_never_crosses_episodes_or_environments_unmarked(made, capacity, length):
    replay = Replay(LAYOUT, capacity)
    for segment in made:
        replay.add_segment(segment)
    rows = replay.sample(np.random.default_rng(0), 50, length)
    goes_on = ~rows["first"]
    assert (np.diff(rows["observation"], axis=0)[goes_on[1:]] == [0, 1]).all()
    assert (rows["reward"] == rows["observation"][..., 1])[goes_on].all()
    assert len(replay.span) == min(capacity, sum((1 + s["first"]).sum() for s in made))


@settings(max_examples=15)
@given(segments(), st.integers(1, 40), st.sets(st.integers(0, 7)))
def test_a_replay_saved_at_any_moments_comes_back_the_same(made, capacity, moments):
    replay, copy, tail = Replay(LAYOUT, capacity), Replay(LAYOUT, capacity), None
    with tempfile.TemporaryDirectory() as folder:
        run = open_store(folder)
        for index, segment in enumerate(made):
            replay.add_segment(segment)
            if index in moments or segment is made[-1]:
                tail = replay_chunks.save(run, "attempt", replay, tail, lambda: None)
                replay_chunks.remove_before(run, tail.start)
        copy.load(replay.state())
        replay_chunks.restore(run, copy, tail, lambda: None)
    np.testing.assert_equal(*(r.sample(np.random.default_rng(0), 50, 4) for r in (replay, copy)))


# Spaces

SHAPES = st.lists(st.integers(1, 3), max_size=2).map(tuple)


@st.composite
def boxes(draw):
    dtype = draw(st.sampled_from([np.float32, np.float64, np.int32, np.uint8]))
    low = draw(st.integers(0 if dtype is np.uint8 else -100, 100))
    bounds = [low, low + draw(st.integers(0, 100))]
    if dtype in (np.float32, np.float64):
        bounds = [draw(st.sampled_from([b / 7, far])) for b, far in zip(bounds, [-np.inf, np.inf])]  # noqa: B905
    return gs.Box(*map(dtype, bounds), draw(SHAPES), dtype)


PARTS = st.lists(st.tuples(st.integers(1, 5), st.integers(-3, 3)), min_size=1, max_size=3)
FLAT = st.one_of(
    boxes(),
    st.builds(gs.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    PARTS.map(np.transpose).map(lambda parts: gs.MultiDiscrete(parts[0], start=parts[1])),
    st.builds(gs.MultiBinary, st.integers(1, 4)),
)
NESTED = st.recursive(
    FLAT,
    lambda inner: (
        st.dictionaries(KEYS, inner, min_size=1).map(gs.Dict)
        | st.lists(inner, min_size=1, max_size=2).map(gs.Tuple)
    ),
    max_leaves=4,
)


@given(NESTED, FLAT)
def test_spaces_survive_the_store_and_read_their_own_samples(observation, action):
    stored = json.loads(json.dumps(Spaces(observation, action).describe()))
    spaces = Spaces.from_description(stored)
    assert (spaces.observation, spaces.action) == (observation, action)
    observation.seed(0)
    samples = [observation.sample() for _ in range(3)]
    batch = spaces.read(samples)
    for leaf in spaces.leaves:
        for row, sample in zip(batch[leaf.name], samples, strict=True):
            for key in leaf.path:
                sample = sample[key]
            np.testing.assert_array_equal(row, sample)


@given(FLAT, st.floats(-1e6, 1e6))
def test_any_choice_is_a_legal_action_and_any_legal_action_can_be_chosen(space, amount):
    actions = Spaces(gs.Discrete(2), space).actions
    space.seed(0)
    wanted = np.array([space.sample() for _ in range(5)])
    assert actions.to_env(actions.from_env(wanted)) == pytest.approx(wanted, rel=1e-5, abs=1e-5)
    if isinstance(actions, Continuous):
        assert np.asarray(actions.to_env(np.full((1, actions.size), amount))[0]) in space
