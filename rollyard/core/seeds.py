"""Every random stream derives from a run's seed, a purpose and counters."""

import enum
import hashlib

import numpy as np


class Purpose(enum.IntEnum):
    """What an episode is played for. Episodes of two purposes never share a seed."""

    TRAIN = 0
    EVALUATE = 1
    ROLLOUT = 2
    GATE = 3


def derive(seed: int, *path: str | int) -> int:
    """Return a seed of 31 bits, which fits the narrowest generators that simulators use."""
    return _hash(seed, *path) % 2**31


def generator(seed: int, *path: str | int) -> np.random.Generator:
    return np.random.default_rng(_hash(seed, *path))


def episode_seed(seed: int, purpose: Purpose, *counters: str | int) -> int:
    """Return a seed whose two lowest bits are the purpose, so that no two purposes share one."""
    return derive(seed, purpose.name, *counters) & ~0b11 | purpose


def purpose_of(seed: int) -> Purpose:
    return Purpose(seed & 0b11)


def _hash(*parts: str | int) -> int:
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest())
