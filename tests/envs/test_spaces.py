import json

import numpy as np
import pytest
from gymnasium import spaces as gs

from rollyard.core.errors import EnvError, NonFiniteError
from rollyard.envs.spaces import Spaces
from tests.support.environments import ACTIONS, OBSERVATIONS


@pytest.mark.parametrize("space", [*OBSERVATIONS.values(), *ACTIONS.values()], ids=str)
def test_a_space_survives_strict_json(space):
    text = json.dumps(Spaces(space, gs.Discrete(2)).describe(), allow_nan=False)
    rebuilt = Spaces.from_description(json.loads(text))
    assert rebuilt.observation == space and len(text) < 1000
    assert json.dumps(rebuilt.describe()) == text


def test_leaves_are_named_by_path_in_the_space_s_order():
    names = [leaf.name for leaf in Spaces(OBSERVATIONS["nested"], gs.Discrete(2)).leaves]
    assert names[:3] == ["observation.z.0", "observation.z.1.b", "observation.grey"]


@pytest.mark.parametrize(
    ("name", "chosen", "expected"),
    [
        ("box", [-1, 0.5, 0.3, 7], [[0, 4.5], [2, 50]]),
        ("scalar", [0.25], 0.5),
        ("open", [30, -5, -1], [30, 10, -6]),
        ("whole", [-0.85, 0.75], [-2, 6]),
        ("discrete", [2], 7),
        ("multi", [0, 3], [[-1, 6]]),
        ("binary", [1, 0, 1], [1, 0, 1]),
    ],
)
def test_actions_reach_the_environment_in_its_own_terms(name, chosen, expected):
    [action] = Spaces(gs.Discrete(2), ACTIONS[name]).actions.to_env(np.array([chosen]))
    assert action.tolist() == expected and action.dtype == ACTIONS[name].dtype


def test_the_largest_float_is_no_bound_to_scale_by():
    largest = np.finfo(np.float32).max
    actions = Spaces(gs.Discrete(2), gs.Box(-largest, largest, (1,))).actions
    assert actions.to_env(np.array([[0.5]])) == 0.5


@pytest.mark.parametrize(
    ("space", "value", "error", "message"),
    [
        (gs.Discrete(3, start=1), 0, EnvError, "outside Discrete"),
        (gs.Discrete(3), float("nan"), NonFiniteError, "observation is nan"),
        (gs.Box(0, 255, (2,), np.uint8), [1, np.inf], NonFiniteError, r"observation\[1\] is inf"),
        (gs.Box(0, 1, (2, 3)), np.zeros((3, 2)), EnvError, "its shape is"),
        (gs.Dict(a=gs.Discrete(2)), {"b": 1}, EnvError, "observation.a does not fit"),
        (gs.Box(0, 255, (1,), np.uint8), [0.9], EnvError, "0.9 is not a value of uint8"),
        (gs.Discrete(2), None, EnvError, "does not fit"),
    ],
)
def test_an_observation_that_does_not_fit_is_named(space, value, error, message):
    with pytest.raises(error, match=message):
        Spaces(space, gs.Discrete(2)).read([value])


def test_a_mask_must_allow_something_unless_the_episode_is_over():
    spaces = Spaces(gs.Dict(mask=gs.MultiBinary(2)), gs.Discrete(2), "mask")
    seen = [{"mask": [1, 0]}, {"mask": [0, 0]}]
    assert spaces.read(seen, ended=[1])["observation.mask"].tolist() == [[1, 0], [0, 0]]
    with pytest.raises(EnvError, match="allows no action"):
        spaces.read(seen, ended=[0])
