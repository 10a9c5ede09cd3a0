"""Simulators that allow one instance on the machine, by a lock on the folder LICENCE_FOLDER."""

import fcntl
import os

from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

from tests.support import environments


class Licensed:
    def __init__(self, at_reset=False, is_released=True, is_limited=True, **kwargs):
        super().__init__(**kwargs)
        self._fd, self._is_released, self._is_limited = None, is_released, is_limited
        if not at_reset:
            self._take_licence()

    def reset(self, **keywords):
        self._take_licence()
        return super().reset(**keywords)

    def close(self):
        if self._fd and self._is_released:
            os.close(self._fd)
            self._fd = None

    def _take_licence(self):
        if self._is_limited and not self._fd:
            folder = os.open(os.environ["LICENCE_FOLDER"], os.O_RDONLY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(folder)
                raise RuntimeError("the licence is in use") from None
            self._fd = folder


class Walk(Licensed, environments.Walk):
    pass


class SavingWalk(Licensed, environments.SavingWalk):
    pass


class ForgetfulWalk(Licensed, environments.ForgetfulWalk):
    pass


class CartPoles(Licensed, CartPoleVectorEnv):
    pass


def cart_poles(num_envs, is_limited):
    return CartPoles(num_envs=num_envs, is_limited=is_limited)
