"""PettingZoo environments as joint ones: rewards, transitions, seats and mistakes."""

import sys

import numpy as np
import pytest

from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.core.errors import EnvError, InputError
from rollyard.envs.agent_transitions import AgentTransitions
from rollyard.envs.collector import Collector
from rollyard.envs.config import EnvConfig
from rollyard.envs.joint_policy import agent_types
from rollyard.envs.player import EpisodeSpec, Player
from rollyard.envs.portable.seating import Seating, SeatSettings
from rollyard.envs.rendering import warn_of_two_pygames
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import open_vec_env
from rollyard.tasks.config.loading import combine, validate
from rollyard.tasks.players.fixed_players import factory_of
from rollyard.tasks.records import array_trees
from tests.support.games import GAMES

RELAY, DEPOT, TICTACTOE = f"{GAMES}:Relay", f"{GAMES}:Depot", "pettingzoo:classic/tictactoe-v3"
# The agent, what it saw, its reward, what it saw next, and whether it terminated.
RELAY_TRANSITIONS = [
    (0, 0, 1 + 2 + 3, 3, False),
    (0, 3, 4 + 5, 5, False),
    (0, 5, 6 + 7, 7, False),
    (1, 1, 20 + 30 + 40, 4, True),
    (2, 2, 300 + 400, 4, False),
    (2, 4, 500 + 600, 6, False),
    (2, 6, 700, 7, False),
]


def opened(count=1, **keys):
    return open_vec_env(factory_of(EnvConfig(**keys)), count)


def played(seeds=(1,), **keys):
    with opened(2, **keys) as envs:
        player = Player(RandomPolicy(envs.spaces), envs.spaces, False, 100, record=True)
        return list(player.play(envs, map(EpisodeSpec, seeds)))


def transitions(lengths, **keys):
    """Of the first type, for segments of these lengths."""
    with opened(**keys) as envs:
        collector, policy = Collector(envs, 0, 0), RandomPolicy(envs.spaces)
        splitter, found = AgentTransitions(agent_types(envs.spaces)[0]), []
        for length in lengths:
            found.append(splitter.of(collector.collect(policy, length, bool), {}))
            splitter.open = array_trees.unpack(array_trees.pack(splitter.open))
        return [one for one in found if one]


def relay_rows(segments):
    rows = []
    for one in segments:
        seen, following = one["observation"], one["next_observation"]
        assert all((x["state"] == -x["observation"]).all() for x in (seen, following))
        columns = seen["agent"], seen["observation"], one["reward"], following["observation"]
        rows += zip(*(x.ravel().tolist() for x in (*columns, one["terminated"])), strict=True)
    return rows


def test_a_transition_holds_the_rewards_that_gather_between_an_agents_turns():
    [segment] = transitions([7], id=RELAY)
    assert relay_rows([segment]) == RELAY_TRANSITIONS
    assert segment["first"].ravel().tolist() == [1, 0, 0, 1, 1, 0, 0]


@pytest.mark.parametrize("lengths", [[1] * 14, [2, 3, 9], [6, 2, 6], [14]])
def test_no_transition_is_lost_or_changed_where_a_segment_ends(lengths):
    assert sorted(relay_rows(transitions(lengths, id=RELAY))) == sorted(2 * RELAY_TRANSITIONS)


def test_a_return_is_the_mean_per_agent_and_has_the_rewards_from_before_a_first_turn():
    [episode] = played(id=RELAY)
    returns = {"return.a": 28, "return.b": 100, "return.c": 2800, "team_return": 2928}
    assert episode["outcome"]["metrics"] == returns
    assert (episode["outcome"]["reward"], episode["outcome"]["frames"]) == (pytest.approx(976), 7)


def test_a_time_limit_pays_the_waiting_agents_and_terminates_none():
    [episode] = played(id=RELAY, time_limit=3)
    assert episode["outcome"]["metrics"]["team_return"] == 666
    cut = [(0, 0, 6, 3, False), (1, 1, 50, 3, False), (2, 2, 300, 3, False)]
    assert relay_rows(transitions([3], id=RELAY, time_limit=3)) == cut


def test_fixed_players_moves_are_no_steps_and_their_returns_are_not_scored():
    keys = {"id": RELAY, "players": {"a": "random"}}
    [episode] = played(**keys)
    assert (episode["outcome"]["reward"], episode["outcome"]["frames"]) == (1450, 4)
    others = [(agent - 1, *rest) for agent, *rest in RELAY_TRANSITIONS if agent]
    assert relay_rows(transitions([4], **keys)) == others


def test_an_episode_ends_when_the_policys_agents_have_left():
    [episode] = played(id=RELAY, players={"a": "random", "c": "random"})
    assert (episode["outcome"]["reward"], episode["outcome"]["frames"]) == (100, 1)
    assert episode["steps"]["terminated"].tolist() == [True]


def test_an_agent_that_leaves_early_terminates_and_one_that_joins_starts_late():
    [segment] = transitions([6], id=DEPOT)
    agent, action = segment["observation"]["agent"].ravel(), segment["action"].ravel()
    assert agent.tolist() == [0] * 6 + [1] * 3 + [2] * 4
    assert np.flatnonzero(segment["first"]).tolist() == [0, 6, 9]
    assert np.flatnonzero(segment["terminated"]).tolist() == [8]
    assert segment["reward"].ravel().tolist() == (action == agent).tolist()
    assert segment["observation"]["state"][:, 0, 1].tolist() == [*range(6), 0, 1, 2, 2, 3, 4, 5]


def test_controllers_are_told_their_agent_and_keep_a_state_for_one_episode():
    players = {"truck_*": f"{GAMES}:highest_allowed", "truck_1": f"{GAMES}:own_number"}
    keys = {"id": DEPOT, "players": players}
    with opened(**keys) as envs:
        assert envs.spaces.agents.fixed == ["truck_0", "truck_1", "truck_2"]
    assert played(**keys)[0]["outcome"]["metrics"].keys() == {"team_return", "return.crane"}
    sides = {"id": DEPOT, "sides": ["crane", "truck_*"], "players": {"truck_[02]": "random"}}
    assert played(**sides)[0]["outcome"]["metrics"].keys() >= {"return.crane", "return.truck_1"}


def test_a_mask_is_found_in_the_info_of_an_agent_that_moves_later():
    with opened(id=f"{GAMES}:MaskedRelay") as envs:
        assert envs.spaces.action_mask["c"] == "info.action_mask"


def test_an_info_key_is_the_mean_over_agents_or_one_agents_own():
    metrics = {"number": "max", "truck_1.number": "sum"}
    found = played(id=DEPOT, metrics=metrics)[0]["outcome"]["metrics"]
    assert (found["number"], found["truck_1.number"]) == (1, 3)


def test_the_seed_decides_the_side_whoever_the_opponent_is():
    def sides(opponents):
        episodes = played(range(16), id=TICTACTOE, opponents=opponents)
        for outcome in (episode["outcome"] for episode in episodes):
            won, lost = outcome["metrics"]["games_won"], outcome["metrics"]["games_lost"]
            assert outcome["reward"] == won - lost
        return ["return.player_1" in episode["outcome"]["metrics"] for episode in episodes]

    first = sides("random")
    assert first == sides([f"{GAMES}:blocking", "random"]) and 4 < sum(first) < 12


def test_a_name_wins_over_a_pattern_and_an_override_over_both():
    seats = SeatSettings({"a": "named", "a*": "wide", "[ab]": "other"}, (), (), True, {})
    assert Seating(list("abc"), seats).fixed == {"a": "named", "b": "other"}
    keys = [f"env.id={DEPOT}", "agent.kind=ppo", "steps=1e4", "env.players={truck_0: x, crane: x}"]
    config = validate(combine([*keys, "evaluate.env.players.truck_*=random"]))
    assert config.evaluation_env.players == {"crane": "x", "truck_*": "random"}


@pytest.mark.parametrize("env", ["mpe2:mpe/simple_spread-v4", f"{GAMES}:DrawingDepot"])
def test_a_later_episode_is_restored_exactly(env):
    with opened(id=env) as envs, opened(id=env) as others:
        whole, resumed = Collector(envs, 0, 0), Collector(others, 0, 0)
        policy = RandomPolicy(envs.spaces)
        whole.collect(policy, 27, bool)
        assert not resumed.load(array_trees.unpack(array_trees.pack(whole.state())), bool)
        ours, theirs = (array_trees.pack(x.collect(policy, 3, bool)) for x in (whole, resumed))
    assert ours == theirs


KINDS = {
    "thread": {"parallel": "thread"},
    "process": {"parallel": "process", "players": {"crane": f"{GAMES}:SpeedingUp"}},
    "interpreter": {"python": sys.executable},
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_kind_of_vec_env_plays_the_same_episodes(kind):
    serial = played((1, 2, 3), id=DEPOT, players=kind.get("players"))
    assert array_trees.pack(played((1, 2, 3), id=DEPOT, **kind)) == array_trees.pack(serial)


def test_agents_of_equal_spaces_have_one_type_and_keys_speak_of_one_agent():
    with opened(id=DEPOT, ignore=["weight", "state()"]) as envs:
        spaces = Spaces.from_description(envs.spaces.describe())
    trucks, crane = agent_types(spaces)
    assert (trucks.agents, crane.agents) == (["truck_0", "truck_1", "truck_2"], ["crane"])
    leaves = [leaf.name for leaf in trucks.spaces.leaves]
    assert leaves == ["observation.load", "action_mask", "agent"] and not spaces.agents.state_size
    assert (trucks.columns.tolist(), crane.columns.tolist()) == ([[0], [2], [3]], [[1, 4]])


def broken(mistake):
    return {"id": f"{GAMES}:broken", "kwargs": {"mistake": mistake}}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (broken("no_possible_agents"), "Depot has no possible_agents"),
        (broken("old_reset"), "reset must return `observations, infos`"),
        (broken("stranger"), "x is in `agents`, but was given no observation"),
        (broken("growing_state"), r"state\(\) has 4 numbers, and had 3.*env.ignore"),
        (broken("late_mask"), "truck_0 has an action_mask in its info, which is only used if"),
        (broken("undeclared_mask"), "crane's observation has an action_mask, but its"),
        ({"id": f"{GAMES}:AbruptRelay"}, "a left `agents` without having been told"),
        ({"id": "pettingzoo:classic/tictactoe-v99"}, "Available version: v3"),
        (broken("reward"), r"the reward of truck_0 is \[1, 2\]"),
        ({"id": DEPOT, "players": {"truk_0": "random"}}, "no agent truk_0. Did you mean truck_0"),
        ({"id": DEPOT, "players": {"*": "random"}}, "every agent has a fixed player"),
        ({"id": DEPOT, "players": {"crane": f"{GAMES}:SpeedingUp", "truck_0": "os:getcwd"}}, "os:"),
        ({"id": DEPOT, "sides": ["truck_*", ["crane", "truck_1"]]}, "truck_1 is on both sides"),
        ({"id": DEPOT, "action_mask": "info.mask"}, "no agent has both info.mask"),
        ({"id": DEPOT, "action_repeat": 2}, "env.action_repeat is for one agent"),
        ({"id": RELAY, "opponents": "random"}, "do not show two sides"),
        ({"id": "CartPole-v1", "opponents": "random"}, "env.opponents is for PettingZoo"),
        ({"id": "classic/tictactoe-v3"}, "Write env.id=pettingzoo:classic/tictactoe-v3"),
    ],
)
def test_a_mistake_is_named(keys, message):
    with pytest.raises((InputError, EnvError), match=message):
        played(**keys)


def test_all_extras_bring_one_pygame_and_a_second_is_named(tmp_path, monkeypatch, caplog):
    warn_of_two_pygames.__wrapped__()
    assert not caplog.text
    (tmp_path / "pygame-2.6.1.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    warn_of_two_pygames.__wrapped__()
    assert "pygame and pygame-ce are both installed" in caplog.text
