"""A walk that a test can slow down or break from outside, in whichever process it runs."""

import os
import time
from pathlib import Path

from tests.support.environments import Meter, Walk


class GatedWalk(Walk):
    """Past a process's first round, training crawls or fails while $GATE/hold or /fail exists."""

    def step(self, action):
        gate = Path(os.environ.get("GATE", "nowhere"))
        if self.training and Meter.steps > 420:
            if (gate / "fail").exists():
                raise ValueError("the gate fell")
            if (gate / "hold").exists():
                (gate / f"held-{os.getpid()}").touch()
                time.sleep(0.5)
        return super().step(action)
