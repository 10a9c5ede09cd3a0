"""An environment that remembers the paths which it was given."""

from tests.support.environments import Walk


class Reader(Walk):
    def __init__(self, paths):
        super().__init__()
        self.paths = paths
