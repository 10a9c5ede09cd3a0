import numpy as np
import pytest
from gymnasium import spaces as gs

from rollyard.agents.nn.features import Features
from rollyard.envs.spaces import Spaces


def features_of(space):
    return Features(Spaces(space, gs.Discrete(2)))


def test_discrete_values_are_one_hot_from_their_start():
    space = gs.Tuple(
        [gs.Discrete(3, start=-1), gs.MultiDiscrete([2, 2], start=[5, 0]), gs.Box(0, 9, ())]
    )
    batch = Spaces(space, gs.Discrete(2)).read([(1, [5, 1], 7)])
    assert features_of(space).vector(batch).tolist() == [[0, 0, 1, 1, 0, 0, 1, 7]]


@pytest.mark.parametrize(
    ("shape", "pixel", "expected"),
    [
        ((10, 12), (4, 5), (10, 12, 1)),
        ((10, 12, 3), (4, 5, 0), (10, 12, 3)),
        ((3, 10, 12), (0, 4, 5), (10, 12, 3)),
        ((9, 9, 20), (4, 5, 0), (9, 9, 20)),
        ((2, 10, 12, 3), (0, 4, 5, 0), (10, 12, 6)),
    ],
)
def test_images_of_any_layout_keep_their_geometry(shape, pixel, expected):
    image = np.zeros((1, *shape), np.uint8)
    image[0][pixel] = 1
    [picture] = (
        features_of(gs.Box(0, 255, shape, np.uint8)).pictures({"observation": image}).values()
    )
    assert picture.shape[1:] == expected and np.argwhere(picture).tolist() == [[0, 4, 5, 0]]


@pytest.mark.parametrize("space", [gs.Box(0, 1, (3, 3, 2)), gs.Box(-np.inf, np.inf, (9, 9, 9))])
def test_small_or_unbounded_arrays_are_vectors(space):
    assert (features_of(space).images, features_of(space).size) == ((), np.prod(space.shape))
