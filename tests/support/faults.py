"""The `rollyard` command, with a signal at a chosen moment.

Its arguments are `direct` or `prefect`, the fault, and those of the command.
SIGNAL@step@N signals the process group at the Nth training step of this process.
SIGNAL@TEXT@N does so just before the Nth write to a key that holds TEXT.
"""

import os
import signal
import sys

from rollyard.cli import app
from rollyard.infra.stores.store import Store
from tests.support import direct
from tests.support.environments import Meter


def before_writes(hook, patch=setattr):
    for method in ("write", "create", "delete"):
        patch(Store, method, _calling_first(hook, getattr(Store, method)))


def _calling_first(hook, original):
    def method(store, key, *data):
        hook(f"{store.path}/{key}")
        return original(store, key, *data)

    return method


if __name__ == "__main__":
    skips_prefect = sys.argv.pop(1) == "direct"
    name, where, number = sys.argv.pop(1).split("@")
    seen = []

    def fire():
        os.killpg(0, signal.Signals[name])

    def count(key):
        if where in key:
            seen.append(key)
            if len(seen) == int(number):
                fire()

    if where == "step":
        Meter.hooks[int(number)] = fire
    else:
        before_writes(count)
    direct.main() if skips_prefect else app.main()
