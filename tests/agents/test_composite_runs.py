"""Dict and Tuple actions through the whole pipeline. `Robot` raises on a forbidden action."""

import json
import runpy
import shutil
from pathlib import Path

import minari
import numpy as np
import onnx
import onnxruntime
import pytest

import rollyard
from rollyard.core.seeds import generator
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import open_store
from rollyard.tasks.evaluation.environments import fitting_spaces
from rollyard.tasks.evaluation.standalone import open_evaluator
from rollyard.tasks.exports.minari_dataset import export_minari
from rollyard.tasks.exports.onnx import export_onnx
from rollyard.tasks.exports.saved_rollouts import find_saved_rollout
from rollyard.tasks.planning import scaling_summary
from rollyard.tasks.players.callable_policy import CallablePolicy
from rollyard.tasks.records.imported_episodes import checked_episodes, find_episodes
from rollyard.tasks.records.manifests import WEIGHTS
from rollyard.tasks.runs.lookup import find_snapshot
from tests.support.composite import MODULE, NESTED, MethodRobot, is_allowed
from tests.support.exports import playback_of
from tests.support.pipelines import MLSH, PPO, ROOT, TOY, WORLD, config_of
from tests.support.tables import assert_tables_agree

ROBOT = f"env.id={MODULE}:MethodRobot"
SHORT = ["prefill.steps=20", "steps=250", "evaluate={every: 250, episodes: 1}"]
RUN = [*PPO, "agent.final_learning_rate=", *SHORT, ROBOT, "rollout={episodes: 2, csv: true}"]
SHOP = [f"env.id={MODULE}:Shop", "env.action_mask={order: can_order}"]
STEADY = {"speed": np.float32([5.1, 15]), "arm": ([5, 0], [3]), "gear": 8, "lamps": [0, 1]}


def steady(_observation):
    return STEADY


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return rollyard.run(*RUN, store=tmp_path_factory.mktemp("composite"))


@pytest.fixture
def saved(trained):
    return find_saved_rollout(trained.run, open_store(Path(trained.uri).parent))


def test_a_run_that_resumes_in_mid_episode_ends_with_the_same_weights(trained, store):
    rollyard.run(*RUN, "steps=131", store=store)
    parts = rollyard.run(*RUN, store=store)
    assert parts.exact and parts.weights_sha256 == trained.weights_sha256


def test_a_batched_simulator_takes_them_and_resumes(store, tmp_path):
    sources = [*RUN, f"env.id={MODULE}:robots", "env.action_mask=can"]
    rollyard.run(*sources, "steps=131", store=store)
    parts, whole = (rollyard.run(*sources, store=folder) for folder in (store, tmp_path / "whole"))
    assert parts.exact and parts.weights_sha256 == whole.weights_sha256


def test_a_loaded_policy_repeats_the_rollout_and_needs_its_mask(trained, saved):
    policy, env = rollyard.load_policy(trained.snapshot), MethodRobot()
    seed, steps = next(saved.episodes())
    observation, _ = env.reset(seed=seed)
    assert policy.action_space == NESTED and policy.observation_space == env.observation_space
    for expected in saved.spaces.join_actions(steps):
        action, _ = policy.act(observation, action_mask=env.action_masks())
        np.testing.assert_equal(action, saved.spaces.env_action(expected))
        observation, *_ = env.step(action)
    with pytest.raises(rollyard.InputError, match=r"give the mask from action_masks\(\) as"):
        policy.act(observation)
    with pytest.raises(rollyard.InputError, match="action_mask has 3 entries"):
        policy.act(observation, action_mask=[1, 1, 1])


def test_a_rollout_has_a_column_for_each_part_and_can_prefill(saved):
    _, rows = assert_tables_agree(saved.rollout)
    assert [name for name in rows[0] if name.startswith("action.")] == [
        *("action.speed[0]", "action.speed[1]", "action.arm.0[0]", "action.arm.0[1]"),
        *("action.arm.1[0]", "action.gear", "action.lamps[0]", "action.lamps[1]"),
    ]
    assert {row["action.gear"] for row in rows} <= {"7", "8", "9"}
    folder, (_, steps) = saved.rollout.folder.uri, next(saved.episodes())
    imported = next(checked_episodes(find_episodes(folder), 0, saved.spaces))
    np.testing.assert_array_equal(imported["action"], saved.spaces.join_actions(steps))


def test_minari_holds_nested_actions_and_their_masks(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    export_minari(saved, "robot-v0")
    dataset, (_, steps) = minari.load_dataset("robot-v0"), next(saved.episodes())
    assert dataset.action_space == dataset.recover_environment().action_space == NESTED
    np.testing.assert_equal(dataset[0].actions, saved.spaces.nested_action(steps))
    np.testing.assert_equal(dataset[0].infos, {"action_mask": steps["action_mask"]})


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("agent", [PPO, pytest.param(WORLD, marks=pytest.mark.slow)])
def test_an_onnx_model_has_an_output_for_each_part(tmp_path, agent, deterministic):
    """An export raises unless the model acts as the policy does."""
    with playback_of(tmp_path, *agent, ROBOT, f"evaluate.deterministic={deterministic}") as played:
        export, spaces = export_onnx(played), played.context.spaces
    onnx.checker.check_model(export.model, full_check=True)
    about, env = export.metadata, MethodRobot()
    assert about.action is None and about.actions[1].path == ["arm", 0]
    assert [(port.name, port.shape) for port in about.action_masks] == [("action_mask", [12])]
    one = spaces.read([(env.reset(seed=0)[0], [env.action_masks()])])
    one |= {port.name: np.zeros((1, *port.shape), port.dtype) for port in about.state}
    names = [port.name for port in about.actions]
    session = onnxruntime.InferenceSession(export.model)
    outputs = session.run(names, {name: x.repeat(20, axis=0) for name, x in one.items()})
    for row in zip(*outputs, strict=True):
        action = spaces.nested_action(dict(zip(names, row, strict=True)))
        assert NESTED.contains(action) and is_allowed(action, env.can)


def test_the_example_plays_the_model_as_the_rollout_was_played(trained, saved):
    with open_evaluator(trained.run, saved.run.folder.parent, [], None, False) as evaluator:
        session = onnxruntime.InferenceSession(export_onnx(evaluator).model)
    guide = json.loads(session.get_modelmeta().custom_metadata_map["rollyard"])
    play, score = (
        runpy.run_path(ROOT / "examples/play_onnx.py")["play"],
        saved.rollout.manifest.score,
    )
    returns = [play(session, guide, MethodRobot(), seed) for seed in score.seeds]
    assert returns == pytest.approx(score.returns, rel=1e-4)


def test_a_controller_s_nested_action_reaches_the_environment_unchanged():
    spaces = Spaces(NESTED["gear"], NESTED)
    policy = CallablePolicy(f"{__name__}:steady", spaces)
    chosen, _ = policy.act(spaces.zeros(1), policy.initial_state(1), generator(0), True)
    np.testing.assert_equal(spaces.env_action(spaces.actions.to_env(chosen)[0]), STEADY)


def test_check_names_each_part_with_its_mask():
    config = config_of(*PPO, ROBOT)
    lines = scaling_summary.entry_lines(
        scaling_summary.entries(config.agent, fitting_spaces(config))
    )
    assert "action.gear: a choice of one of 3, masked by action_masks(); scaling: none" in lines
    assert "action.speed: numbers; scaling: -1 to 1 becomes 5 to 15" in lines


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (TOY, "toy cannot take actions that mix"),
        (MLSH, "mlsh cannot take actions that mix"),
        ([*TOY, "agent.kind=rllib"], "rllib cannot take actions that mix"),
        ([*TOY, "agent.kind=rllib", "env.kwargs.action=boxes"], "gives RLlib no Dict or Tuple"),
    ],
)
def test_an_agent_that_cannot_take_them_refuses(agent, message):
    with pytest.raises(rollyard.InputError, match=message):
        fitting_spaces(config_of(*agent, ROBOT))


def test_any_agent_takes_parts_of_one_kind(run):
    env = [f"env.id={MODULE}:Robot", "env.kwargs.action=discrete"]
    masks = "env.action_mask={gear: can.gear, lamps: info.can.lamps}"
    policy = rollyard.load_policy(run(*SHORT, *env, masks).snapshot)
    observation, _ = MethodRobot().reset(seed=0)
    observation["can"]["gear"] = [0, 0, 1]
    action, _ = policy.act(observation, action_mask={"lamps": [0, 0]})
    np.testing.assert_equal(action, {"lamps": [0, 0], "gear": 9})


@pytest.mark.slow
@pytest.mark.parametrize("agent", [PPO, MLSH], ids=["ppo", "mlsh"])
def test_boxes_alone_are_learned_from(agent, store):
    env = [f"env.id={MODULE}:Robot", "env.kwargs={action: boxes, masked: false}"]
    assert rollyard.run(*agent, *SHORT, *env, store=store).exact


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("dreamer", marks=pytest.mark.slow),
        pytest.param("tia", marks=pytest.mark.slow),
        "inverse",
    ],
)
def test_a_world_model_trains_both_kinds_of_part_and_resumes(kind, store):
    sources = [*WORLD, f"agent.kind={kind}", *SHORT, ROBOT]
    whole = rollyard.run(*sources, store=store)
    bias = find_snapshot(whole.run, open_store(store)).arrays(WEIGHTS)["actor.head.out.bias"]
    logits, rest = np.split(bias, [15])
    assert logits[3:9].all() and rest.all() and len(rest) == 6
    shutil.rmtree(store)
    rollyard.run(*sources, "steps=131", store=store)
    assert rollyard.run(*sources, store=store).weights_sha256 == whole.weights_sha256


@pytest.mark.slow
def test_ppo_learns_what_to_order_and_at_which_price(store):
    """`Shop` raises if it is ever given the order that its mask forbids."""
    summary = rollyard.run(*SHOP, "agent.kind=ppo", "steps=20000", "rollout.videos=0", store=store)
    assert summary.mean_return > 9.5
