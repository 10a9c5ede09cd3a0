"""An environment's mistake is named, with its line and what to write instead."""

import sys
from pathlib import Path

import numpy as np
import pytest

from rollyard import RollyardError
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.vec_env import open_vec_env
from tests.support import mistaken
from tests.support.pipelines import TOY, command

MODULE = mistaken.__name__
WRAPPED = {
    "time_limit": 9,
    "wrappers": [
        "gymnasium.wrappers:FlattenObservation",
        "gymnasium.wrappers:RecordEpisodeStatistics",
    ],
}


def failure(name, kwargs, **keys):
    config = EnvConfig(id=f"{MODULE}:{name}", kwargs=kwargs, **keys)
    with pytest.raises(RollyardError) as caught, open_vec_env(Factory.of(config), 1) as envs:
        envs.reset([0])
        envs.step(np.zeros(1, int))
    return str(caught.value)


def place(comment):
    lines = Path(mistaken.__file__).read_text().splitlines()
    [number] = [n for n, line in enumerate(lines, 1) if line.endswith(f"  # {comment}")]
    return f"({mistaken.__file__}, line {number})"


@pytest.mark.parametrize("keys", [{}, WRAPPED], ids=["bare", "wrapped"])
@pytest.mark.parametrize(
    ("name", "kwargs", "advice", "comment"),
    [
        ("FourValues", {}, "old Gym. Return `observation, reward, terminated, trunc", "four"),
        ("InfoTooEarly", {}, "a dict as terminated or truncated", "info fourth"),
        ("asserts", {}, "AssertionError: assert not Sound", "bare"),
        ("NoReturn", {}, "step must return five values", "no return"),
        ("NoSeed", {}, "def reset(self, *, seed=None, options=None)", "no seed"),
        ("NoInfo", {"size": 2}, "return observation, {}", "no info"),
        ("NoInfo", {"size": 3}, "return observation, {}", "no info"),
        ("Sound", {"reward": [1, 2]}, "the reward is a list. Return one number", "values"),
        ("Sound", {"reward": None}, "the reward is None. Return one number", "values"),
        ("Sound", {"terminated": [False, True]}, "shape (2,). Return one bool", "values"),
        ("Computed", {}, "the reward is an array of the shape (2,)", "computed"),
        ("with_a_gradient", {}, "Return `reward.item()`", "values"),
        ("NoActions", {}, "NoActions has no action_space", "no space"),
        ("CountedActions", {}, "has an int as its action_space", "a count"),
        ("OldSpace", {}, "from gymnasium import spaces", "old"),
        ("OldEnv", {}, "import gymnasium as gym", "old class"),
        ("imports_gym", {}, "import gymnasium as gym", "import"),
        ("Parses", {}, "call `parse_args([])`", "parses"),
        ("Parses", {"in_reset": True}, "call `parse_args([])`", "parses"),
    ],
)
def test_a_mistake_is_named_at_its_line(name, kwargs, advice, comment, keys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["rollyard", "run", "mine.yaml"])
    monkeypatch.setitem(sys.modules, "gym", None)
    message = failure(name, kwargs, **keys)
    assert advice in message and place(comment) in message and "Traceback" not in message


def test_a_wrapper_for_old_gym_is_blamed_and_not_the_environment():
    message = failure("Sound", {}, wrappers=[f"{MODULE}:OldWrapper"])
    assert f"as in old Gym {place('takes four')}" in message and place("values") not in message


def test_a_mistake_of_a_batched_simulator_is_named_too():
    message = failure("OldBatch", {})
    assert "as in old Gym" in message and place("four in a batch") in message


def test_a_mistake_is_named_from_another_interpreter():
    assert place("four") in failure("FourValues", {}, python=sys.executable)


def test_an_observation_with_a_gradient_is_the_environments_error():
    message = failure("SeesATensor", {})
    assert "observation does not fit" in message and "detach()" in message


def test_any_other_error_keeps_its_traceback():
    message = failure("OwnFault", {})
    assert "first, second, third = reward" in message and "Gym" not in message


def test_check_plays_a_long_episode_to_its_end(store):
    _, errors = command("check", *TOY, f"env.id={MODULE}:PastTheEnd", "--store", store, status=1)
    assert "is 3000, which is outside Discrete(3000)" in " ".join(errors.split())
