"""A user's folder, with an environment whose reward is any expression."""

import signal
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import rollyard
from rollyard.api import training
from rollyard.infra.stores import open_store
from rollyard.tasks.planning.claim import claim
from rollyard.tasks.runs.run_summary import summarize
from tests.support.environments import Meter
from tests.support.jobs import work

SHOP = [
    "env={id: 'shop:Shop', count: 2}",
    "agent.kind=toy",
    "prefill.steps=20",
    "steps=300",
    "evaluate={every: 100, episodes: 3}",
    "rollout={episodes: 3, videos: 0}",
]
_MODULE = """\
import importlib, os, random, subprocess
from pathlib import Path
import numpy as np
from tests.support.environments import Walk
{top}

class Shop(Walk):
    def __init__(self, **given):
        super().__init__(length=10)
        self.given = given
        {build}

    def reset(self, **keywords):
        {reset}
        return super().reset(**keywords)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        {step}
        return observation, reward + float({bonus}), *rest
"""


class Project:
    """Its runs leave Prefect out, which makes them quick."""

    def __init__(self, store):
        self.store = store
        self._outsider = ThreadPoolExecutor(1)

    def write(self, files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(textwrap.dedent(text))

    def shop(self, bonus="0", top="", build="", reset="", step=""):
        parts = {"bonus": bonus, "top": top, "build": build, "reset": reset, "step": step}
        Path("shop.py").write_text(_MODULE.format(**parts))

    def run(self, *overrides, name="mine", fresh=False, accept_changes=False):
        store = open_store(self.store)
        plan = training.plan_run([*SHOP, *overrides], name, store, fresh, accept_changes)
        if not plan.finished:
            work(claim(plan))
        return summarize(plan.reopened())

    def at_step(self, step, action):
        """In a thread that the environment has not started, so that the action is not its own."""
        self._outsider.submit(int).result()

        def hook():
            self._outsider.submit(action).result()

        Meter.hooks[Meter.steps + step] = hook

    def interrupt(self, *overrides, at=180):
        Meter.hooks[Meter.steps + at] = lambda: signal.raise_signal(signal.SIGTERM)
        with pytest.raises(rollyard.Interrupted):
            self.run(*overrides)

    def restart_python(self):
        for name, module in list(sys.modules.items()):
            path = getattr(module, "__dict__", {}).get("__file__") or "/"
            if Path(path).is_relative_to(self.store.parent):
                del sys.modules[name]
