"""Dict and Tuple actions, masks from every source, and entries that are left out."""

import contextlib
import json
import runpy
import sys

import numpy as np
import pytest
from gymnasium import spaces as gs

from rollyard.agents.nn.sampling import RandomPolicy, allowed_options
from rollyard.core.errors import EnvError, InputError
from rollyard.core.seeds import generator
from rollyard.envs.actions import Choices, Continuous, Mixed
from rollyard.envs.factory import Factory
from rollyard.envs.portable.mask_sources import MaskReader
from rollyard.envs.portable.nesting import look_up
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import open_vec_env
from tests.support.composite import ACTIONS, BY_PART, MODULE, NESTED
from tests.support.pipelines import ROOT, TOY, config_of


@contextlib.contextmanager
def opened(name, *overrides, version=2):
    config = config_of(*TOY, f"env.id={MODULE}:{name}", *overrides).env
    with open_vec_env(Factory.of(config, version), 2) as envs:
        yield envs


def play(envs, steps=6):
    """The observations of random play, in one episode."""
    policy, rng = RandomPolicy(envs.spaces), generator(0)
    seen = [envs.reset([1, 2])]
    for _ in range(steps):
        chosen, _ = policy.act(seen[-1], {}, rng, False)
        seen.append(envs.step(envs.spaces.actions.to_env(chosen)).observation)
    return seen


def test_an_agent_s_row_holds_the_indices_and_then_the_numbers():
    spaces = Spaces(gs.Discrete(2), NESTED)
    chosen = np.float32([[1, 0, 2, 0, 1, -1, 0.5, 3]])
    rows = spaces.actions.to_env(chosen)
    action = spaces.env_action(rows[0])
    expected = {"speed": [5, 12.5], "arm": ([5, -1], [9]), "gear": 9, "lamps": [0, 1]}
    np.testing.assert_equal(action, expected)
    assert NESTED.contains(action)
    assert spaces.join_actions(spaces.split_actions(rows)).tolist() == rows.tolist()
    np.testing.assert_allclose(spaces.actions.from_env(rows), [[*chosen[0, :-1], 0.9]])
    assert spaces.actions.exist(chosen)
    assert not spaces.actions.exist(chosen + 1) and not spaces.actions.exist(chosen / 2)


def test_parts_of_one_kind_look_like_one_space_to_an_agent():
    kinds = [type(Spaces(gs.Discrete(2), space).actions) for space in ACTIONS.values()]
    assert kinds == [Mixed, Choices, Continuous]


@pytest.mark.parametrize(
    ("name", "setting", "outside"),
    [
        ("Robot", BY_PART, []),
        ("Robot", "can", []),
        (
            "Robot",
            "{arm: [can.arm.0], gear: info.can.gear, lamps: can.lamps}",
            ["action_mask.gear"],
        ),
        ("Robot", "info.can", ["action_mask"]),
        ("MethodRobot", "", ["action_mask"]),
    ],
)
def test_every_source_allows_the_same_options(name, setting, outside):
    with opened(name, f"env.action_mask={setting}") as envs:
        spaces, seen = envs.spaces, play(envs)
    stored = Spaces.from_description(json.loads(json.dumps(spaces.describe())))
    stored.require_same(spaces, "itself")
    assert [leaf.name for leaf in stored.outside_masks] == outside
    for observation in seen[:-1]:
        arm, gear, lamps = (observation[f"observation.can.{k}"] for k in ("arm.0", "gear", "lamps"))
        expected = [
            [[*a[:2], 0], [*a[2:]], [*g], [1, on[0], 0], [1, on[1], 0]]
            for a, g, on in zip(arm, gear, lamps, strict=True)
        ]
        assert allowed_options(stored, observation).tolist() == expected


@pytest.mark.parametrize("place", ["env.parallel=process", f"env.python={sys.executable}"])
def test_subprocesses_take_the_same_actions_and_masks(place, monkeypatch):
    monkeypatch.chdir(ROOT)
    with opened("MethodRobot") as here, opened("MethodRobot", place) as there:
        np.testing.assert_equal(play(there), play(here))
        assert there.outcomes() == here.outcomes()


@pytest.mark.parametrize(
    ("space", "mask", "flags"),
    [
        (gs.MultiBinary(2), [0, 1], [1, 0, 1, 1]),
        (gs.MultiBinary(2), [0, 1, 1, 0], [0, 1, 1, 0]),
        (gs.MultiDiscrete([1, 2]), ([True], np.int8([0, 1])), [1, 0, 1]),
        (gs.Tuple([gs.Discrete(1), gs.Discrete(1)]), [1, 0], [1, 0]),
        (gs.Tuple([gs.Box(0, 1), gs.Discrete(2)]), (None, [0, 1]), [0, 1]),
        (gs.Dict(a=gs.Discrete(2), b=gs.Discrete(2)), {"b": [1, 0]}, [1, 1, 1, 0]),
    ],
)
def test_a_mask_may_be_flat_or_nested(space, mask, flags):
    assert MaskReader(space).read(mask).tolist() == flags
    flat_mask = runpy.run_path(ROOT / "examples/play_onnx.py")["flat_mask"]
    assert flat_mask(space, mask).tolist() == flags


def test_action_masks_is_obeyed_unless_it_is_switched_off_or_the_run_is_older():
    with opened("Cards") as envs:
        assert play(envs, 1) and [outcome["reward"] for outcome in envs.outcomes()] == [1, 1]
    with opened("Cards", "env.action_mask={}") as off, opened("Cards", version=1) as older:
        assert (
            off.spaces.describe()["action_mask"] is older.spaces.describe()["action_mask"] is None
        )
    with opened("Cards", "env.action_mask=action_masks()", version=1) as asked:
        assert asked.spaces.mask


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("Shop", "action_mask={ordr: can_order}", "no part ordr. Did you mean order"),
        ("Shop", "action_mask={price: can_order}", "price: a Box of actions cannot be masked"),
        ("Shop", "action_mask={order: cue}", r"cue has 2 entries, but Discrete\(3\) needs 3"),
        ("Shop", "action_mask={order: legal}", "has no legal. .* write info.legal"),
        ("Shop", "action_mask={order: true}", "must be a key, or a key for each masked part"),
        ("Shop", "action_mask=action_masks()", "has no method action_masks"),
        ("Cards", "action_mask={a: b}", "no part a. Give the mask's key alone"),
        ("Robot", "action_mask={arm: can.arm, arm.0: can.arm.0}", "arm.0 has two masks"),
        ("Robot", "action_mask={arm: can}", "can.gear matches no discrete part"),
        ("Mission", "ignore=[]", r"Text at mission .* env.ignore=\[mission, pair.0\]"),
        ("Mission", "ignore=[mision]", "no entry mision. Did you mean mission"),
        ("Mission", "ignore=[mission, pair, x]", "needs at least one entry"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused(name, override, message):
    with pytest.raises(InputError, match=message), opened(name, f"env.{override}") as envs:
        _ = envs.spaces


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("Cards", "kwargs.mask=[1, 1]", r"\(\) has 2 entries, but .* needs 3. .*action_mask={}"),
        ("Cards", "kwargs.mask=[0, -1e9, 0]", "must hold only 0 and 1"),
        ("Cards", "kwargs.mask=[0, 0, 0]", r"seed 1: action_masks\(\) allows no action"),
        ("Robot", "action_mask=info.cn", "info.cn gave no mask"),
        ("Robot", "action_mask=info.kpi", "info.kpi has the part age, which Dict.* lacks"),
    ],
)
def test_a_mask_that_does_not_fit_is_named(name, override, message):
    with pytest.raises(EnvError, match=message), opened(name, f"env.{override}") as envs:
        play(envs)


def test_the_part_that_has_no_option_left_is_named():
    action = gs.Dict(a=gs.MultiDiscrete([2, 3]), b=gs.Discrete(2))
    spaces = Spaces(gs.Dict(can=gs.MultiBinary(2)), action, {"b": "can"})
    with pytest.raises(EnvError, match=r"observation\.can allows no action for b"):
        spaces.read([{"can": [0, 0]}])


def test_a_mask_for_adding_to_logits_is_not_read_upside_down():
    spaces = Spaces(gs.Dict(can=gs.Box(-np.inf, np.inf, (2,))), gs.Discrete(2), "can")
    assert spaces.read([{"can": [0, 1]}])
    with pytest.raises(EnvError, match=r"observation\.can holds -1e\+09\. A mask is 1 for"):
        spaces.read([{"can": [0, -1e9]}])


def test_a_mask_cannot_be_ignored():
    keys = "env={ignore: can_order, action_mask: {order: can_order}}"
    with pytest.raises(InputError, match="can_order is needed"), opened("Shop", keys) as envs:
        _ = envs.spaces


def test_action_masks_may_be_a_property():
    with opened("PropertyCards") as envs:
        assert play(envs, 1) and [outcome["reward"] for outcome in envs.outcomes()] == [2, 2]


def test_dotted_keys_reach_nested_info():
    info = {"a.b": 1, "a": {"b": 2, "c.d": {"e": 0}}}
    assert [look_up(info, key) for key in ("a.b", "a.c.d.e", "a.b.c", "a.x")] == [1, 0, None, None]
    with opened("Robot", "env.action_mask=can", "env.metrics={kpi.age: sum}") as envs:
        play(envs)
        assert [outcome["metrics"] for outcome in envs.outcomes()] == [{"kpi.age": 15}] * 2


def test_ignored_entries_are_left_out_and_the_others_keep_their_names():
    with opened("Mission", "env.ignore=[mission, pair.0]") as envs:
        [first, _] = play(envs, 1)
        assert "Text" not in json.dumps(envs.spaces.describe())
    np.testing.assert_equal(first, {"observation.pair.1": [3, 3], "observation.x": [[1], [1]]})
