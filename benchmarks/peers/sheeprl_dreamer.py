"""SheepRL's DreamerV1 through its own command, timed over pretraining: ... CLOCK SECONDS k=v..."""

import json
import os
import sys
import time
from typing import Any

from sheeprl.algos.dreamer_v1 import dreamer_v1
from sheeprl.cli import run

clock = getattr(time, sys.argv.pop(1))
seconds, stamps, train = float(sys.argv.pop(1)), [], dreamer_v1.train


def timed(fabric: Any, world: Any, actor: Any, critic: Any, *others: Any) -> None:
    train(fabric, world, actor, critic, *others)
    stamps.append(clock())
    if len(stamps) > 6 and stamps[-1] - stamps[3] > seconds:
        weights = sum(p.numel() for part in (world, actor, critic) for p in part.parameters())
        each = (stamps[-1] - stamps[3]) / (len(stamps) - 4)
        print(json.dumps({"milliseconds": 1000 * each, "weights": weights}), flush=True)
        os._exit(0)


dreamer_v1.train = timed
run()
