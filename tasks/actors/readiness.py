"""What can be known of a run's actors before anything starts."""

import math

from rollyard.core.libraries import require_extra
from rollyard.envs.fingerprint import require_importable
from rollyard.envs.spaces import Spaces
from rollyard.infra.channel.local import require_server
from rollyard.tasks.actors import channel
from rollyard.tasks.config.model import RunConfig


def require_ready(config: RunConfig, spaces: Spaces, code: dict[str, str], is_here: bool) -> None:
    """A trainer that is not here tries Redis itself: it may see one that this machine does not."""
    if not (count := config.train.actors.count):
        return
    require_importable(code, "train.actors", "actors")
    row = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in spaces.leaves)
    channel.require_fit(row * config.agent.steps_per_update() * config.env.count // count)
    if is_here:
        require_extra("redis", "train.actors", "redis")
        if config.train.actors.redis:
            channel.try_named(config)
        else:
            require_server()
