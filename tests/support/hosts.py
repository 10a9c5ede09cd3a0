"""An environment whose input file may differ between machines."""

from pathlib import Path

from tests.support.forking import Idle


class Priced(Idle):
    def __init__(self, path):
        self.price = float(Path(path).read_text())

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.price, *rest
