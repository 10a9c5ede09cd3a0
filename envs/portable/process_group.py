"""How a simulator's process, which leads a process group, lives and ends with its parent."""

import fcntl
import os
import signal
import sys
import threading
from pathlib import Path

from . import forks


def follow_parent() -> None:
    forks.supervise()
    ignore_sigterm()
    forks.dump_stacks_on(signal.SIGUSR1)
    # Standard input closes when the parent dies. The simulator gets an empty one instead.
    descriptor = os.dup(0)
    threading.Thread(target=_end_with, args=[descriptor], daemon=True).start()
    if sys.platform == "linux":  # the kernel acts even if native code keeps that thread waiting
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)


def ignore_sigterm() -> None:
    """Schedulers signal every process of a job, but only the parent knows when it has saved."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # SIG_IGN would pass on to programs it starts


def end_group() -> None:
    """Take along whatever the simulator started."""
    os.killpg(0, signal.SIGKILL)


def _end_with(descriptor: int) -> None:
    os.read(descriptor, 1)
    end_group()
