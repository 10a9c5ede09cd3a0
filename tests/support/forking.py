"""Environments that start child processes."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym
import numpy as np


class Idle(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frame = 0
        self.begin()
        return np.zeros(1, np.float32), {}

    def begin(self):
        pass

    def step(self, action):
        self.frame += 1
        return np.zeros(1, np.float32), 1.0, self.frame == 50, False, {}


def status_of_a_fork(work, number=None):
    """The signal is sent at once, often before the child has run its first instruction."""
    if not (pid := os.fork()):
        work()
        os._exit(99)
    if number:
        os.kill(pid, number)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class Signalling(Idle):
    """Raises unless its children end as they would in a plain Python."""

    def begin(self):
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            assert status_of_a_fork(lambda: time.sleep(3), number) == -number, number
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[3])
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM

        def report_sigint():
            os._exit(getattr(signal.getsignal(signal.SIGINT), "__module__", "") == "_signal")

        assert status_of_a_fork(report_sigint) != 0 or signal.getsignal(2) == signal.SIG_IGN


class Exiting(Idle):
    def begin(self):
        assert status_of_a_fork(lambda: sys.exit(7)) == 7


def sleep_through_sigterm():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)


class Littering(Idle):
    """Leaves children of several kinds running, once in each process. Then it may go wrong."""

    pool = None

    def __init__(self, then="go on"):
        self.then = then
        if not Littering.pool:
            multiprocessing.get_context("fork").Process(target=sleep_through_sigterm).start()
            multiprocessing.get_context("spawn").Process(target=time.sleep, args=[600]).start()
            if not os.fork():
                sleep_through_sigterm()
                os._exit(0)
            Littering.pool = ProcessPoolExecutor(1)

    def step(self, action):
        if self.then == "raise":
            raise RuntimeError("the solver diverged")
        if self.then == "stall":
            self.pool.submit(time.sleep, 600).result()
        return super().step(action)


class Threaded(Idle):
    def __init__(self):
        threading.Thread(target=time.sleep, args=[600], name="reader").start()


class Stopped(Idle):
    """As when Ctrl-C reaches both the run and the simulator that it talks to."""

    armed = False

    def step(self, action):
        if Stopped.armed:
            signal.raise_signal(signal.SIGINT)
            raise EOFError
        return super().step(action)
