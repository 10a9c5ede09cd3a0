"""Times an RLlib algorithm's updates, and counts one module's gradient steps."""

import json
import time
from typing import Any


def print_timing(algorithm: Any, module: str, warm_up: int, updates: int) -> None:
    optimizer = algorithm.learner_group._learner.get_optimizer(module)

    def train(count: int) -> tuple[int, int]:
        """Environment steps and gradient steps so far."""
        results = [algorithm.train() for _ in range(count)]
        taken = max(int(state["step"]) for state in optimizer.state.values())
        return int(results[-1]["num_env_steps_sampled_lifetime"]), taken

    before = train(warm_up)
    start = time.perf_counter()
    after = train(updates)
    seconds = time.perf_counter() - start
    steps, taken = after[0] - before[0], after[1] - before[1]
    print(json.dumps({"steps": steps, "seconds": seconds, "gradient_steps": taken}))
