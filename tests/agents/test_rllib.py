"""RLlib's algorithms through the pipeline, on a real Ray."""

import contextlib
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces as gs
from safetensors.numpy import load_file

import rollyard
from rollyard.agents.capabilities import Workers
from rollyard.agents.nn.outliers import Outliers
from rollyard.agents.rllib.startup import import_rllib, ray_running
from rollyard.core.seeds import generator
from rollyard.envs.spaces import Spaces
from tests.support.environments import Spaced
from tests.support.hosts import Priced
from tests.support.pipelines import ENVS, TOY, config_of, curve

pytestmark = pytest.mark.xdist_group("rllib")
SMALL = "agent.settings.model_config={fcnet_hiddens: [8]}"
RLLIB = [*TOY, "agent={kind: rllib, normalize_observations: true}", SMALL, "env.count=2"]
BRIEF = "min_time_s_per_iteration: 0, min_sample_timesteps_per_iteration: 100"
OFF_POLICY = (
    f"{{{BRIEF}, num_steps_sampled_before_learning_starts: 80, rollout_fragment_length: 10}}"
)
SETTINGS = {
    "PPO": "{train_batch_size_per_learner: 100, minibatch_size: 50, num_epochs: 1}",
    "DQN": OFF_POLICY,
    "SAC": OFF_POLICY,
    "APPO": f"{{{BRIEF}, train_batch_size_per_learner: 100}}",
    "IMPALA": f"{{{BRIEF}, train_batch_size_per_learner: 100}}",
}


def sources(algorithm, *overrides):
    settings = f"agent.settings={SETTINGS[algorithm]}"
    return [*RLLIB, f"agent.algorithm={algorithm}", settings, *overrides]


@pytest.fixture(scope="module")
def ray():
    import_rllib()
    import torch

    torch.set_num_threads(1)  # its threads spin, which starves a second test process
    with ray_running(8):
        yield


@contextlib.contextmanager
def trainer_of(config, spaces, env_runners=0):
    runners = config.agent.own_experience(config.env, spaces, 0, Workers(env_runners, 0, 0))
    with contextlib.closing(config.agent.trainer(spaces, runners, 0, config.steps)) as trainer:
        yield trainer


def spaced(algorithm, observation, action):
    env, kwargs = Spaced(observation, action), {"observation": observation, "action": action}
    config = config_of(*sources(algorithm, f"env.id={ENVS}:Spaced", f"env.kwargs={kwargs}"))
    return config, Spaces(env.observation_space, env.action_space)


def own_action(trainer, observation):
    """Through the connectors and the module with which RLlib's env runner acts."""
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    runner = trainer.algorithm.env_runner
    runner._env_to_module.connectors[0]._update_stats = False
    episode = SingleAgentEpisode(observations=[observation], len_lookback_buffer=0)
    shared = {
        "rl_module": runner.module,
        "episodes": [episode],
        "explore": False,
        "shared_data": {},
    }
    out = runner.module.forward_inference(runner._env_to_module(batch={}, **shared))
    return np.reshape(runner._module_to_env(batch=out, **shared)["actions"], (1, -1))


@pytest.mark.parametrize(
    ("algorithm", "observation", "action"),
    [
        ("PPO", "multi", "multi"),
        ("PPO", "matrix", "open"),
        ("PPO", "scalar", "whole"),
        ("DQN", "discrete", "discrete"),
        ("SAC", "vector", "box"),
    ],
)
def test_the_graph_acts_as_the_algorithm_does(ray, algorithm, observation, action):
    from rollyard.agents.rllib.spaces import RLlibSpaces

    config, spaces = spaced(algorithm, observation, action)
    spaces.observation.seed(0)
    seen = spaces.read([spaces.observation.sample() for _ in range(30)])
    with trainer_of(config, spaces) as trainer:
        assert all(trainer.advance(lambda: False) for _ in range(2))
        weights = trainer.weights()
        own = np.concatenate([own_action(trainer, row) for row in RLlibSpaces(spaces)(seen)])
    [found] = onnxruntime.InferenceSession(weights["policy.onnx"].tobytes()).run(None, seen)
    np.testing.assert_allclose(found, spaces.actions.to_env(own), atol=1e-4)
    assert weights["observation.num_pushes"] > 200 and found.dtype == spaces.action.dtype
    drawn, _ = trainer.policy().act(seen, {}, generator(0), deterministic=False)
    assert np.allclose(spaces.actions.to_env(drawn), found) == (algorithm == "DQN")


@pytest.mark.parametrize(("algorithm", "action"), [("SAC", "box"), ("PPO", "discrete")])
def test_a_resume_has_the_optimiser_filter_counters_and_replay(ray, algorithm, action):
    from rollyard.agents.rllib.trainer import _learner_values

    def held(trainer):
        algorithm = trainer.algorithm
        learner, replay = algorithm.learner_group._learner, algorithm.local_replay_buffer
        return {
            "optimiser": learner.get_state()["optimizer"],
            "learner": _learner_values(config.agent.algorithm, learner),
            "weights": trainer.weights(),
            "counters": (algorithm.iteration, algorithm.env_runner.num_env_steps_sampled_lifetime),
            "replay": replay and [episode.get_rewards() for episode in replay.episodes],
        }

    config, spaces = spaced(algorithm, "vector", action)
    with trainer_of(config, spaces) as first, trainer_of(config, spaces) as second:
        fresh = held(first)
        for _ in range(3):
            first.advance(lambda: False)
        second.load(first.weights(), first.state())
        np.testing.assert_equal(held(second), held(first))
        assert held(second)["learner"] != fresh["learner"] and held(second)["counters"][0] == 3
        assert second.advance(lambda: False)


@pytest.mark.parametrize(
    ("algorithm", "name"), [("APPO", "_last_update_ts_by_mid"), ("DQN", "last_update_ts_by_mid")]
)
def test_a_learners_value_is_restored_and_never_left_out_in_silence(ray, algorithm, name):
    from rollyard.agents.rllib import observation_filter

    with trainer_of(*spaced(algorithm, "vector", "discrete")) as trainer:
        learner = trainer.algorithm.learner_group._learner
        getattr(learner, name)["default_policy"] = 77
        state, seen = trainer.state(), observation_filter.statistics_of(trainer.algorithm)
        getattr(learner, name).clear()
        trainer.load(observation_filter.as_weights(seen), state)
        assert getattr(learner, name) == {"default_policy": 77}
        delattr(learner, name)
        with pytest.raises(rollyard.RollyardError, match=f"{algorithm} learner has no {name}"):
            trainer.state()


@pytest.mark.parametrize(
    ("algorithm", "resources"),
    [
        ("DQN", "{}"),
        pytest.param("IMPALA", "{}", marks=pytest.mark.slow),
        pytest.param("APPO", "{}", marks=pytest.mark.slow),
        pytest.param("APPO", "{env_runners: 1}", marks=pytest.mark.slow),
        pytest.param("PPO", "{env_runners: 2, learners: 1}", marks=pytest.mark.slow),
    ],
)
def test_it_trains_resumes_and_starts_another_warm(ray, store, algorithm, resources):
    config = sources(algorithm, f"train.resources={resources}", "evaluate.every=600")
    first = rollyard.run(*config, "steps=600", store=store, name="first")
    longer = rollyard.run(*config, f"steps={first.steps + 300}", store=store, name="first")
    assert longer.steps > first.steps and longer.weights_sha256 != first.weights_sha256
    assert longer.inexact_reasons == ["RLlib does not repeat its work bit for bit"]
    rows = curve(longer.uri)
    assert rows[-1]["run/episodes"] == longer.episodes > first.episodes > 5
    assert any("train/total_loss" in row for row in rows) and longer.baseline_return is not None

    warm = rollyard.run(*config, "init_from=first@latest", "steps=101", store=store)
    seen = load_file(f"{warm.snapshot}/weights.safetensors")["observation.num_pushes"]
    assert seen > warm.steps + 400


def filtered(connector, rows):
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    episodes = [SingleAgentEpisode(observations=[row]) for row in rows]
    connector(rl_module=None, batch={}, episodes=episodes)
    return [episode.get_observations(-1) for episode in episodes]


def test_the_filter_ends_each_step_as_rllibs_own_does():
    import_rllib()
    from ray.rllib.connectors import env_to_module

    from rollyard.agents.rllib.observation_filter import MeanStdFilter

    ours, theirs = MeanStdFilter(), env_to_module.MeanStdFilter()
    ours.input_observation_space = theirs.input_observation_space = Spaced().observation_space
    data = np.random.default_rng(0).normal(500, 2, (30, 8, 3)).astype("f")
    data[-1, -1] = 1e6  # which is clipped
    for rows in data:
        got, expected = filtered(ours, rows)[-1], filtered(theirs, rows)[-1]
        np.testing.assert_allclose(got, expected, 1e-4, strict=True)
    assert got.tolist() == [10] * 3


@pytest.mark.parametrize("step", [0, 30])
def test_an_outlier_leaves_the_filter_usable_and_is_reported(step, caplog, monkeypatch):
    import_rllib()
    from rollyard.agents.rllib import observation_filter

    monkeypatch.setattr(observation_filter, "_outliers", Outliers())
    ours, data = (
        observation_filter.MeanStdFilter(),
        generator(0).normal(size=(60, 4, 3)).astype("f"),
    )
    ours.input_observation_space = gs.Box(-np.inf, np.inf, (3,))
    data[step, 0, 1] = 1e9
    for rows in data:
        filtered(ours, rows)
    assert ours._filters[None].running_stats.std.max() < 1.5 and "was 1e+09" in caplog.text


def test_by_default_the_filter_is_on_for_floats_and_off_for_bytes():
    agent = config_of(*TOY, "agent={kind: rllib}").agent
    boxes = [gs.Box(0, 9, (3,)), gs.Box(0, 9, (8, 8, 3)), gs.Box(0, 9, (8, 8, 3), np.uint8)]
    found = [agent.normalization(Spaces(box, gs.Discrete(2))).observations for box in boxes]
    assert found == [True, True, False]
    sac = agent.model_copy(update={"algorithm": "SAC"})
    found = [sac.normalization(Spaces(box, gs.Discrete(2))).observations for box in boxes]
    assert found == [False, True, False]


def test_the_filters_of_several_runners_merge_to_the_statistics_of_all_they_saw():
    import_rllib()
    from rollyard.agents.rllib.observation_filter import MeanStdFilter

    central, *runners = filters = [MeanStdFilter() for _ in range(3)]
    for one in filters:
        one.input_observation_space = Spaced().observation_space
    data = np.random.default_rng(0).normal(500, 2, (5, 2, 40, 3)).astype("f")
    for iteration in data:
        for runner, rows in zip(runners, iteration, strict=True):
            runner.set_state(central.get_state())
            for step in np.split(rows, [1, 9, 9]):
                filtered(runner, step)
        central.merge_states([runner.get_state() for runner in runners])
    whole, rows = central._filters[None].running_stats, data.reshape(-1, 3)
    assert whole.num_pushes == 400
    np.testing.assert_allclose([whole.mean, whole.std], [rows.mean(0), rows.std(0, ddof=1)], 1e-3)


def test_every_episode_is_counted_once_however_few_end_in_an_iteration(ray, store):
    env = "env={count: 1, time_limit: 140, kwargs: {length: null}}"
    summary = rollyard.run(*sources("PPO"), env, "steps=600", store=store)
    assert [row["run/episodes"] for row in curve(summary.uri)] == [0, 1, 2, 2, 3]


def test_a_snapshot_acts_without_ray_or_torch(ray, store):
    summary = rollyard.run(*sources("PPO"), "steps=300", store=store)
    code = (
        "import rollyard, sys; "
        f"print(rollyard.load_policy({summary.snapshot!r}).act([0.5, 0.1], None)[0], *sys.modules)"
    )
    action, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"ray", "torch"} & set(modules)
    session = onnxruntime.InferenceSession(f"{summary.snapshot}/policy.onnx")
    assert session.run(None, {"observation": np.float32([[0.5, 0.1]])})[0] == [int(action)]


@pytest.mark.parametrize("env_runners", [0, pytest.param(1, marks=pytest.mark.integration)])
def test_an_environments_error_ends_the_run_with_its_seed(ray, store, env_runners):
    faulty = [f"env.id={ENVS}:Faulty", "env.kwargs.fault=raise", "prefill.steps=4"]
    with pytest.raises(rollyard.RollyardError, match=r"(?s)with seed \d+.*cannot reach"):
        rollyard.run(
            *sources("PPO"), *faulty, f"train.resources.env_runners={env_runners}", store=store
        )


@pytest.mark.integration
def test_an_env_runner_with_another_input_file_refuses(ray, tmp_path):
    (table := tmp_path / "table.txt").write_text("1")
    env = ["env.id=tests.support.hosts:Priced", f"env.kwargs.path={table}"]
    config = config_of(*sources("PPO", *env))
    spaces = Spaces(Priced.observation_space, Priced.action_space)
    with trainer_of(config, spaces, env_runners=1) as trainer:
        table.write_text("2")
        with pytest.raises(rollyard.RollyardError, match=f"On the Ray node .*job runs: {table}"):
            _ = trainer.algorithm


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["agent.algorithm=PP0"], "agent.algorithm: PP0 is not one .* Did you mean PPO"),
        (["agent.settings.gama=0.9"], "agent.settings.gama: PPO has no such .* mean gamma"),
        (["agent.settings.model_config.fcnet_hidden=[4]"], "Did you mean fcnet_hiddens"),
        (["agent.settings.num_env_runners=2"], "Use train.resources.env_runners"),
        (["agent.settings.minibatch_size=9999"], "agent.settings: .*minibatch_size"),
        (["agent.settings.model_config.use_lstm=true"], "recurrent module cannot be exported"),
        (["agent.lr=0.1"], "RLlib's own keys go below agent.settings"),
        (["agent={algorithm: DQN}", "env.id=Pendulum-v1"], "DQN"),
        (["train.resources.env_runners=3"], r"3 env runners cannot share env.count \(2\)"),
        (["train.resources.ranks=2"], "RLlib runs on Ray"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_stored(store, overrides, message):
    with pytest.raises(rollyard.InputError, match=message):
        rollyard.run(*RLLIB, *overrides, store=store)
    assert not list(store.glob("*/log"))


def test_another_agent_takes_no_env_runners():
    with pytest.raises(rollyard.InputError, match=r"train\.resources\.learners: is for training"):
        config_of("cartpole", "train.resources.learners=1")


def test_missing_torch_is_named(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(rollyard.InputError, match=r"needs torch\. Install the rllib extra"):
        rollyard.run(*RLLIB, store=store)


@pytest.mark.slow
def test_seeds_train_side_by_side(store):
    group = rollyard.run_group(*sources("SAC", "steps=400"), seeds=range(2), store=store)
    assert [run.status for run in group.runs] == ["completed", "completed"]
    assert len({run.weights_sha256 for run in group.runs}) == 2


@pytest.mark.integration
def test_the_sac_preset_s_critics_tell_states_apart(ray, store):
    brief = ("steps=2500", "evaluate.episodes=1", "rollout={episodes: 1, videos: 0}")
    run = rollyard.run("rllib-pendulum", *brief, store=store)
    *_, last = (row for row in curve(run.uri) if "train/qf_max" in row)
    assert last["train/qf_max"] - last["train/qf_min"] > 10
