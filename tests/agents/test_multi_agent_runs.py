"""PPO with several agents, through the whole pipeline. `Depot` raises on a forbidden action."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pettingzoo
import pytest

import rollyard
from rollyard import InputError
from rollyard.agents.nn.user_encoder import UserEncoder
from rollyard.agents.ppo.self_play import LEARNS
from rollyard.envs.portable.joint_env import ACTING
from rollyard.infra.stores import open_store
from rollyard.tasks.dependencies import provenance
from rollyard.tasks.evaluation.environments import fitting_spaces
from rollyard.tasks.groups.request import requested_config
from rollyard.tasks.groups.search_plan import plan_search
from rollyard.tasks.groups.search_request import requested_search
from rollyard.tasks.planning import run_plan
from rollyard.tasks.records.model_registry import Model
from rollyard.tasks.registry import retraining
from rollyard.tasks.tracking import sender
from tests.support.games import DEPOT, GAMES, SELF_PLAY, TICTACTOE, Depot
from tests.support.gate_policies import gate_of
from tests.support.pipelines import command, config_of, curve, trainer_for

LEARNING = [
    *DEPOT,
    "agent={learning_rate: 0.02, gamma: 0.5}",
    "steps=1500",
    "evaluate.every=1500",
    "rollout={episodes: 2, videos: 1, csv: true}",
]
REMEMBERING = [*SELF_PLAY, "agent={memory: gru, memory_size: 4, sequence_length: 4}"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("games")


@pytest.fixture(scope="module")
def depot(home):
    return rollyard.run(*LEARNING, name="depot", store=home)


@pytest.fixture(scope="module")
def game(home):
    return rollyard.run(*REMEMBERING, name="game", store=home)


def test_agents_that_share_a_policy_learn_what_their_ids_ask_for(depot):
    returns = [depot.metrics[f"return.truck_{number}"] for number in range(3)]
    assert returns == [6, 3, 4] and depot.metrics["return.crane"] > 4
    assert depot.mean_return == pytest.approx(depot.metrics["team_return"] / 4)
    assert depot.exact and Path(depot.videos[0]).stat().st_size
    [table] = Path(depot.uri).glob("rollouts/*/*/episodes.csv")
    assert "return.truck_2" in table.read_text()


def test_the_critic_sees_the_state():
    def explained(*keys):
        settings = "env.kwargs.bonus=5", "agent={learning_rate: 0.02, gamma: 0}"
        with trainer_for(*settings, *keys, base=DEPOT) as (trainer, _):
            return [trainer.advance(bool) for _ in range(8)][-1]["explained_variance.truck_0"]

    assert explained() > 0.8 > 0.1 > explained("env.ignore=[state()]")


def test_a_loaded_policy_takes_and_gives_dicts_by_agent(depot):
    policy, env, state = rollyard.load_policy(depot.snapshot), Depot(), None
    [first, _] = sorted(Path(depot.uri).glob("rollouts/*/*/episode-*"))
    seed = rollyard.evaluate(depot.snapshot, episodes=1, trust=True).seeds[0]
    observations, infos = env.reset(seed)
    for speed in np.load(first)["action.crane.speed"]:
        masks = {agent: infos[agent].get("action_mask") for agent in env.agents}
        actions, state = policy.act({x: observations[x] for x in env.agents}, state, masks)
        assert actions["crane"]["speed"] == speed
        observations, *_, infos = env.step(actions)
    assert not env.agents
    for given, message in [
        ({"truck_0": 1}, "give the mask"),
        ({"crain": 1}, "mean crane"),
        (1, ""),
    ]:
        with pytest.raises(InputError, match=f"Cannot act.*{message}"):
            policy.act(given)


def test_each_type_has_an_onnx_model_which_plays_its_seats_as_the_snapshot_does(depot, tmp_path):
    def export(agent):
        path = tmp_path / f"{agent}.onnx"
        rollyard.export("depot", onnx=path, agent=agent, store=Path(depot.uri).parent)
        return path

    with pytest.raises(InputError, match="truck_0 and crane each have a model"):
        export(None)
    trucks, crane = export("truck_1"), export("crane")
    given = {
        "observation.load": np.zeros((3, 2), "f"),
        "observation.weight": np.full((3, 1), 0.5, "f"),
    }
    given |= {"action_mask": np.ones((3, 3), bool), "agent": np.arange(3)}
    assert onnxruntime.InferenceSession(trucks).run(None, given)[0].tolist() == [0, 1, 2]
    keys = [f"env.id={GAMES}:Depot"]
    score = rollyard.evaluate(trucks, *keys, f"env.players.crane={crane}", episodes=2)
    assert score.means()["team_return"] == 13
    score = rollyard.evaluate(crane, *keys, f"env.players.truck_*={trucks}", episodes=2)
    assert score.mean_return == pytest.approx(depot.metrics["return.crane"], abs=1e-4)
    with pytest.raises(InputError, match="was trained for crane, and not truck_0"):
        rollyard.evaluate(crane, *keys)


@pytest.mark.parametrize(
    "keys",
    [
        [f"env.players.crane={GAMES}:SpeedingUp", "env.players.truck_1=random"],
        [f"env.id={GAMES}:SavingDepot"],
    ],
    ids=["fixed players", "set_state"],
)
def test_a_run_that_resumes_in_mid_episode_ends_with_the_same_weights(keys, store, tmp_path):
    rollyard.run(*DEPOT, *keys, "steps=131", store=store)
    parts, whole = (rollyard.run(*DEPOT, *keys, store=one) for one in (store, tmp_path / "whole"))
    assert parts.exact and parts.weights_sha256 == whole.weights_sha256


@pytest.mark.integration
def test_a_killed_self_play_run_ends_on_the_unbroken_hash(game, store):
    arguments = ("run", *REMEMBERING, "train.checkpoint_episodes=7", "--store", store, "--json")
    command(*arguments, fault="SIGKILL@state.safetensors@6", status=-9)
    result, errors = command(*arguments)
    assert "Resuming from step" in errors and result["exact"]
    assert result["weights_sha256"] == game.weights_sha256
    assert curve(result["uri"]) == curve(game.uri)


def test_self_play_resumes_with_its_pool_and_its_open_transitions(game, store):
    rollyard.run(*REMEMBERING, "steps=290", store=store)
    parts = rollyard.run(*REMEMBERING, store=store)
    assert parts.exact and parts.weights_sha256 == game.weights_sha256


def test_self_play_learns_only_from_the_present_policys_seats_and_keeps_its_first_copy():
    with trainer_for(base=SELF_PLAY) as (trainer, collector):
        first, collect, segments = trainer.weights(), collector.collect, []
        collector.collect = lambda *given: segments.append(collect(*given)) or segments[-1]
        for _ in range(6):
            trainer.advance(bool)
        copies = trainer.state()["pool"]["copies"]
        acted = sum((x["observation"][ACTING] & x["notes"][LEARNS]).sum() for x in segments)
        is_open = len(trainer.state()["open_transitions"][0]["action"])
        assert trainer.weights()["type_0.observation.count"] == acted - is_open < 6 * 64
    assert len(copies) == 3 and all(np.array_equal(first[key], copies[0][key]) for key in first)
    seats = {tuple(row) for x in segments for row in x["notes"][LEARNS].reshape(-1, 2).tolist()}
    assert seats == {(True, True), (True, False), (False, True)}


def test_with_memory_the_ratio_is_1_before_the_first_gradient_step():
    still = "agent={learning_rate: 1e-30, normalize_observations: false}"
    with trainer_for(still, base=REMEMBERING) as (trainer, _):
        weights = trainer.weights()
        trainer.load({k: 100 * x if "action" in k else x for k, x in weights.items()}, None)
        assert [trainer.advance(bool)["approx_kl"] for _ in range(3)] == pytest.approx(
            [0] * 3, abs=1e-6
        )


def test_self_play_is_scored_against_a_random_player_from_both_seats(game, home):
    score = rollyard.evaluate("game", episodes=20, store=home)
    assert score.reported["return.player_1"] + score.reported["return.player_2"] == 20
    assert 0 < score.reported["return.player_1"] < 20 and any(score.returns)
    assert set(rollyard.evaluate("game", "env.opponents=[]", episodes=2, store=home).returns) == {0}


def test_a_loaded_policy_and_its_export_take_turns_with_their_memory(game, home, tmp_path):
    rollyard.export("game", onnx=tmp_path / "game.onnx", store=home)
    keys = ["env.id=pettingzoo:classic/tictactoe-v3", f"env.opponents={GAMES}:first_free"]
    exported = rollyard.evaluate(tmp_path / "game.onnx", *keys, episodes=4)
    assert exported.lengths == rollyard.evaluate("game", keys[1], episodes=4, store=home).lengths

    policy, state, moves = rollyard.load_policy("game", store=home), None, 0
    env = pettingzoo.make("aec", "classic/tictactoe-v3")
    env.reset()
    while not any(env.terminations.values()):
        agent = env.agent_selection
        actions, state = policy.act({agent: env.observe(agent)}, state)
        env.step(actions.pop(agent))
        moves += 1 + len(actions)
    assert rollyard.evaluate("game", "env.opponents=[]", episodes=1, store=home).lengths == [moves]


def test_the_gate_has_the_candidate_play_production_from_both_seats(game, home, store):
    shutil.copytree(home / "game", store / "game")
    assert rollyard.promote("game", model="ttt", store=store).verdict == "promote"
    gate = "gate={episodes: 20, max_episodes: 20}"
    found = rollyard.compare(f"{GAMES}:blocking", "model:ttt", gate, store=store)
    ours, theirs = found.candidate.metrics, found.incumbent.metrics
    assert ours["return.player_1"] == -theirs["return.player_2"] in (-1, 0, 1)
    assert ours["return.player_2"] == -theirs["return.player_1"] in (-1, 0, 1)

    players = f"{GAMES}:blocking", f"{GAMES}:first_free"
    env = "gate.env={id: 'pettingzoo:classic/tictactoe-v3', opponents: random}"
    found = rollyard.compare(*players, gate, env, store=store)
    assert (found.verdict, found.difference) == ("promote", 2)


def test_a_snapshot_as_a_fixed_player_stays_the_one_of_the_first_start(game, home, store, caplog):
    shutil.copytree(home / "game", store / "game")
    keys = [*TICTACTOE, "env.opponents=game@latest"]
    whole = rollyard.run(*keys, name="whole", store=store)
    rollyard.run(*keys, "steps=131", name="parts", store=store)
    rollyard.run("steps=600", name="game", store=store)
    parts = rollyard.run(*keys, name="parts", store=store)
    assert parts.exact and parts.weights_sha256 == whole.weights_sha256
    assert "plays with what game@latest meant at its start" in caplog.text
    for fresh, step in [(False, 400), (True, 600)]:
        stored = requested_config([], "parts", open_store(store))
        config = run_plan.plan(stored, open_store(store), "parts", fresh, False).config
        assert f"{step}-" in dict(config.env.pinned)["game@latest"]
    store = store.rename(store.with_name("moved"))
    assert rollyard.evaluate("parts", episodes=1, store=store).returns
    shutil.rmtree(next(store.glob("game/snapshots/*400-*")))
    with pytest.raises(InputError, match="The fixed player game@latest was the snapshot at"):
        rollyard.evaluate("parts", episodes=1, store=store)
    assert rollyard.evaluate("parts", "env.opponents=game@latest", episodes=1, store=store).returns


def test_searches_schedules_and_models_pin_their_fixed_players(game, home, store):
    shutil.copytree(home / "game", store / "game")
    keys, opened = [*TICTACTOE, "env.opponents=game"], open_store(store)
    request = requested_search([*keys, "steps=4000"], None, opened, trials=2)
    plan = plan_search(request, opened, None, False, False, True)
    assert list(dict(plan.search.pinned)) == ["game"]

    model = Model(opened, "ttt")
    retraining.require_fit(config_of(*keys), model, gate_of("env.opponents=game@latest"))
    rollyard.promote("game", "gate.env.opponents=game", model="ttt", store=store)
    assert list(dict(Model.existing(opened, "ttt").env["pinned"])) == ["game"]


def test_a_policy_of_one_type_is_exported_unasked(game, depot, home, store):
    shutil.copytree(home / "depot", store / "depot")
    assert sender._exported(game.snapshot, open_store(home))
    rollyard.promote("depot", "gate.episodes=10", model="depot", store=store)
    model = Model.existing(open_store(store), "depot")
    assert retraining.export(model, model.production) is None


def test_an_encoder_is_only_given_one_agents_space(monkeypatch):
    given = []
    monkeypatch.setattr(UserEncoder, "built", lambda name, own: given.append(own.shared_by))
    config = config_of(*DEPOT, "agent.encoder=nets:encoder")
    provenance.encoder_facts(config.agent, fitting_spaces(config))
    assert given == [["truck_0", "truck_1", "truck_2"], ["crane"]]


def test_a_policy_is_not_played_in_a_seat_that_it_never_learned(store):
    rollyard.run(*DEPOT, "steps=100", "env.players.crane=random", name="trucks", store=store)
    with pytest.raises(InputError, match="cannot play crane, which had a fixed player"):
        rollyard.load_policy("trucks", store=store).act({"crane": 1})
    with pytest.raises(InputError, match="crane had a fixed player in the training of trucks"):
        rollyard.check(*DEPOT, "env.players.crane=trucks", store=store)
    with pytest.raises(InputError, match="in which crane had a fixed player"):
        rollyard.check(*DEPOT, "init_from=trucks", store=store)
    with pytest.raises(InputError, match="a Minari dataset holds one agent"):
        rollyard.export("trucks", minari="depot/trucks-v0", store=store)


def test_the_state_has_to_fit_for_learning_and_not_for_playing(depot, home, tmp_path):
    stateless = "env.ignore=[state()]"
    with pytest.raises(InputError, match=r"0 numbers of its state\(\) are used, where 2 were"):
        rollyard.check(*DEPOT, stateless, "init_from=depot", store=home)
    played = rollyard.rollout("depot", stateless, videos=0, out=tmp_path / "out", store=home)
    assert played.mean_return == depot.mean_return


@pytest.mark.parametrize(("game", "warns"), [("tag", True), ("speaker_listener", False)])
def test_check_warns_of_sides_that_may_compete(game, warns, store, caplog):
    rollyard.check(*DEPOT, f"env.id=mpe2:mpe/simple_{game}", store=store)
    assert ("do not rise together" in caplog.text) == warns


def test_self_play_is_another_run_than_the_same_game_without_it(store):
    keys = [*TICTACTOE, "evaluate.env.opponents=random"]
    runs = [rollyard.check(*keys, f"agent.self_play={x}", store=store) for x in ("true", "false")]
    assert runs[0].run != runs[1].run


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (TICTACTOE, "zero-sum game.*agent.self_play=true"),
        ([*DEPOT, f"env.id={GAMES}:Split"], "constant-sum game"),
        ([*SELF_PLAY, "env.opponents=random"], "write evaluate.env.opponents"),
        ([*SELF_PLAY, "train.actors.count=2"], "train.actors: are not sent self-play's"),
        ([*SELF_PLAY, "env.id=CartPole-v1"], "is for PettingZoo|needs a PettingZoo"),
        ([*SELF_PLAY, f"env.id={GAMES}:Relay"], "do not show two sides"),
        ([f"env.id={GAMES}:Relay", "agent.kind=dqn", "steps=1e4"], "dqn learns for a single"),
        ([*DEPOT, "env.players.crane=nobody"], "A fixed player is a REF.*no run nobody"),
        ([*DEPOT, "agent.imitate=5", f"prefill.policy={GAMES}:own_number"], "of one agent"),
    ],
)
def test_check_refuses_what_cannot_work(keys, message, store):
    with pytest.raises(InputError, match=message):
        rollyard.check(*keys, store=store)


class Bonus:
    def after_update(self, run):
        run.call_envs("set_bonus", run.step / 100)


@pytest.mark.slow
def test_a_hook_reaches_the_environments_and_a_search_ends(store, tmp_path):
    keys = [*DEPOT, f"train.hooks={__name__}:Bonus", "env.players.crane=random"]
    rollyard.run(*keys, "steps=131", store=store)
    parts, whole = (rollyard.run(*keys, store=one) for one in (store, tmp_path / "whole"))
    assert parts.exact and parts.weights_sha256 == whole.weights_sha256
    search = "search={trials: 2, retest: 1, seeds: 2, space: {agent.ent_coef: [0, 0.1]}}"
    assert rollyard.tune(*SELF_PLAY, search, store=store).best_return is not None


@pytest.mark.integration
@pytest.mark.parametrize(
    "placement",
    [pytest.param("train.resources.ranks=2", marks=pytest.mark.slow), "train.actors.count=2"],
)
def test_ranks_and_actors_share_the_collecting_and_resume_exactly(placement, store, tmp_path):
    rollyard.run(*DEPOT, placement, "steps=148", store=store)
    parts, whole = (rollyard.run(*DEPOT, placement, store=x) for x in (store, tmp_path / "whole"))
    assert parts.exact and parts.weights_sha256 == whole.weights_sha256
