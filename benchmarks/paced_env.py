"""A wrapper that makes a tiny run last long enough to be hit by faults."""

import os
import time
from pathlib import Path
from typing import Any

import gymnasium as gym


class Paced(gym.Wrapper[Any, Any, Any, Any]):
    """Slow for as long as the file that PACE names exists."""

    def step(self, action: Any) -> Any:
        if Path(os.environ.get("PACE", "/none")).exists():
            time.sleep(0.02)
        return self.env.step(action)
