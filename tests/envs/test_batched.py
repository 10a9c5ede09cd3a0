"""Batched simulators, beyond what the contract of every `VecEnv` asks."""

import gc
import sys

import numpy as np
import pytest

from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.core.errors import EnvError, InputError, NonFiniteError
from rollyard.envs.collector import joined
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.player import EpisodeSpec, Player
from rollyard.envs.vec_env import open_vec_env
from rollyard.tasks.records import array_trees
from tests.support.pipelines import PPO, ROOT, collecting, curve

BATCHED = "tests.support.batched"
LADDERS = f"{BATCHED}:Ladders"
CARTPOLE = {"id": "CartPole-v1", "batched": True}


@pytest.fixture(autouse=True)
def in_the_repository(monkeypatch):
    monkeypatch.chdir(ROOT)


def resumed(keys, later=None):
    """Why episodes start anew, and the next segments of a saved collector and a restored one."""
    with collecting(3, **keys) as (saved, collect):
        collect(40)
        state = array_trees.unpack(array_trees.pack(saved.state()))
        with collecting(3, **keys | (later or {})) as (restored, again):
            return restored.load(state, lambda: None), collect(40), again(40)


def test_gymnasiums_cartpole_is_restored_without_a_replay():
    reasons, saved, restored = resumed(CARTPOLE | {"replay_limit": 1})
    assert reasons == set() and saved["terminated"].any() and saved["reward"].all()
    np.testing.assert_equal(restored, saved)


def test_a_registered_simulator_is_given_the_time_limit():
    with collecting(2, **CARTPOLE, time_limit=3) as (_, collect):
        assert collect(7)["first"][:, 0].tolist() == [1, 0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("keys", "later", "reason"),
    [
        ({"replay_limit": 30}, {}, "no get_state and set_state, and has taken too many steps"),
        ({"restore": "reset"}, {}, "env.restore is reset"),
        ({}, {"kwargs": {"limit": 3}}, "did not repeat its steps"),
        ({"kwargs": {"fault": "unseeded"}}, {}, "did not repeat its steps"),
        ({"id": f"{BATCHED}:SavingLadders"}, {"restore": "replay"}, "saved by get_state"),
    ],
)
def test_episodes_that_cannot_be_restored_start_anew_with_a_reason(keys, later, reason):
    [given], _, restored = resumed({"id": LADDERS} | keys, later)
    assert reason in given and restored["first"][0].all()
    assert not restored["observation"]["observation.age"][0].any()


def test_draws_from_numpys_global_generator_are_noticed():
    with collecting(2, id=f"{BATCHED}:SavingLadders", kwargs={"fault": "unseeded"}) as (
        one,
        collect,
    ):
        collect(2)
        assert one.state()["lanes"][0]["draws_unseeded"]


def test_a_wrapper_has_to_change_the_last_observations_too():
    def ages(mode="SAME_STEP", id=LADDERS, **kwargs):
        wrapper = {"id": f"{BATCHED}:Older", "kwargs": kwargs}
        with collecting(2, id=id, kwargs={"mode": mode}, wrappers=wrapper) as (_, collect):
            segment = collect(9)
        return [segment[key]["observation.age"] for key in ("observation", "next_observation")]

    for before, after in (ages(is_thorough=True), ages(by=[0]), ages("NEXT_STEP")):
        np.testing.assert_equal(after, before + 1)
    for name in (LADDERS, f"{BATCHED}:ladders"):
        with pytest.raises(EnvError, match="but not the last ones in info"):
            ages(id=name)


def test_an_on_policy_segment_holds_no_step_of_an_earlier_policy():
    class Constant(RandomPolicy):
        is_on_policy, action = True, 0

        def act(self, observation, state, rng, deterministic):
            return np.full((8, 1), self.action), state

    with collecting(8, id=LADDERS) as (collector, _):
        policy = Constant(collector._envs.spaces)
        for policy.action in (0, 1, 0, 1):
            segment = collector.collect(policy, 16, bool)
            age = segment["observation"]["observation.age"]
            np.testing.assert_equal(segment["reward"], age + 1 + policy.action)
        assert collector.step == 4 * 16 * 8


def test_a_policys_memory_starts_with_each_episode():
    class Counting:
        noted = ("count",)

        def initial_state(self, batch):
            return {"count": np.zeros(batch)}

        def act(self, observation, state, rng, deterministic):
            return np.zeros((3, 1), int), {"count": state["count"] + 1}

    with collecting(3, id=LADDERS) as (collector, _):
        segment = collector.collect(Counting(), 30, bool)
    np.testing.assert_equal(
        segment["notes"]["count"], segment["next_observation"]["observation.age"]
    )


def test_an_environment_that_gets_far_ahead_loses_steps_and_the_gap_is_marked():
    with collecting(2, id=LADDERS, kwargs={"fault": "uneven", "limit": 97}) as (_, collect):
        whole = joined([collect(50) for _ in range(8)], axis=0)
    age, first = whole["observation"]["observation.age"][:, 1], whole["first"][:, 1]
    assert (first & (age > 0)).any() and np.all(first[1:] | (np.diff(age) == 1))


def test_a_mask_in_the_observation_is_obeyed_across_reset_steps():
    with collecting(3, id=f"{BATCHED}:MaskedLadders", action_mask="can") as (_, collect):
        segment = collect(30)
    np.testing.assert_equal(
        segment["action"][..., 0], segment["observation"]["observation.age"] % 2
    )


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"kwargs": {"fault": "undeclared"}}, InputError, r"Set its metadata\['autoreset_mode'\]"),
        ({"kwargs": {"num_envs": 2}}, InputError, "remove num_envs, and set env.count"),
        ({"time_limit": 3}, InputError, "env.time_limit: .* only it can end an episode"),
        ({"action_repeat": 2}, InputError, "env.action_repeat: "),
        ({"id": f"{BATCHED}:always_four"}, InputError, "given num_envs=2, but .* num_envs=4"),
        ({"id": f"{BATCHED}:without_a_count"}, InputError, "a parameter num_envs"),
        ({"action_mask": "info.can"}, InputError, "cannot give its masks by info.can"),
        ({"id": f"{BATCHED}:normalized_inside"}, InputError, "has a NormalizeReward"),
        ({"id": f"{BATCHED}:Ladder", "batched": True}, InputError, "cannot build .* num_envs=2"),
        (
            CARTPOLE | {"wrappers": "gymnasium.wrappers.vector:NormalizeObservation"},
            InputError,
            "has a NormalizeObservation",
        ),
        ({"wrappers": "gymnasium.wrappers:ClipAction"}, InputError, "ClipAction to a VectorEnv"),
        ({"kwargs": {"mode": "DISABLED", "fault": "ignores-mask"}}, EnvError, "outside the mask"),
        ({"kwargs": {"mode": "SAME_STEP", "fault": "no-final"}}, EnvError, "in info..final_obs"),
        ({"kwargs": {"fault": "nan"}}, NonFiniteError, "step 1 .*: the reward of environment 1"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(keys, error, message):
    with (
        pytest.raises(error, match=message),
        collecting(2, **{"id": LADDERS} | keys) as (_, collect),
    ):
        collect(30)


def test_the_lines_of_python_in_a_step_do_not_grow_with_the_batch():
    def lines(count):
        counted = []

        def trace(frame, *_):
            if not frame.f_globals.get("__name__", "").startswith("rollyard."):
                return None
            counted.append(1)
            return trace

        with collecting(count, **CARTPOLE) as (_, collect):
            collect(1)
            before = sys.gettrace()
            gc.collect()  # or what earlier tests left would be finalised while lines are counted
            sys.settrace(trace)
            try:
                collect(4)  # no episode ends so soon
            finally:
                sys.settrace(before)
        return len(counted)

    lines(2)
    assert lines(2) == lines(500)


def test_a_run_that_stops_and_goes_on_ends_as_one_that_does_not(run, tmp_path):
    keys = [f"env.id={LADDERS}", "env.metrics=[age]"]
    whole = run(*keys, store=tmp_path / "whole")
    run(*keys, "steps=800")
    parts = run(*keys)
    assert whole.exact and parts.exact and whole.weights_sha256 == parts.weights_sha256
    assert curve(whole.uri) == curve(parts.uri) != []


@pytest.mark.slow
def test_ppo_learns_the_batched_cartpole(run):
    agent = "agent={n_steps: 32, batch_size: 512, n_epochs: 4, net_arch: [64, 64]}"
    env = "env={id: CartPole-v1, batched: true, count: 64}"
    rate = "agent.learning_rate=1e-3"
    summary = run(*PPO, env, agent, rate, "steps=300_000", "evaluate.every=100_000")
    assert summary.exact and summary.mean_return == 500


@pytest.mark.slow  # envpool takes 740 MB, so CI does not install it
@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("wrappers", [[], "gymnasium.wrappers.vector:RecordEpisodeStatistics"])
def test_envpool_is_seeded_restored_and_never_learned_from_as_it_resets(wrappers):
    pytest.importorskip("envpool")
    keys = {"id": f"{BATCHED}:pool", "kwargs": {"max_episode_steps": 25}, "wrappers": wrappers}
    reasons, saved, restored = resumed(keys)
    assert reasons == set() and saved["reward"].all() and saved["terminated"].any()
    np.testing.assert_equal(restored, saved)
    seen, following = saved["observation"]["observation"], saved["next_observation"]["observation"]
    np.testing.assert_allclose(following[..., 0], seen[..., 0] + 0.02 * seen[..., 1], atol=1e-6)
    assert np.all(np.abs(seen[saved["first"]]) <= 0.05)

    direct = EnvConfig(id="envpool:make_gymnasium", kwargs={"task_id": "CartPole-v1"})
    with open_vec_env(Factory.of(direct), 1) as envs:
        player = Player(RandomPolicy(envs.spaces), envs.spaces, False, 9, True)
        played = player.play(envs, map(EpisodeSpec, [1, 2, 1]))
        one, two, again = (episode["steps"]["observation"][0].tolist() for episode in played)
    assert one == again != two
