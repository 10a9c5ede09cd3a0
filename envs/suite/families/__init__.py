"""Families of tasks, from Meta Learning Shared Hierarchies (Frans et al., 2017).

A family has a `task_count`, and takes its task from `reset(options={"task": k})`.
"""

import gymnasium as gym

_FAMILIES = {
    "MovementBandits-v0": ("bandits:MovementBandits", 50),
    "Fourrooms-v0": ("fourrooms:Fourrooms", 100),
}


def register() -> None:
    """Make them known to Gymnasium, except under an id that someone else has taken."""
    for name, (entry_point, limit) in _FAMILIES.items():
        if name not in gym.registry:
            gym.register(name, f"{__name__}.{entry_point}", max_episode_steps=limit)
