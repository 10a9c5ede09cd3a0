"""The path from the command to a loss is short enough to follow by reading."""

import logging
import sys
import threading
import traceback
from pathlib import Path

import pytest
from typer.testing import CliRunner

import rollyard.flows.pipeline  # noqa: F401  Prefect must set up logging before stderr is replaced
from rollyard.cli.app import app
from tests.support.pipelines import PPO, ROOT

MOST_CALLS = 15
SOURCE = [ROOT / name for name in ("rollyard", "flows", "tasks", "agents", "envs", "infra")]


def own_calls(frame):
    """Returns the project's functions on a stack, outermost first, as `folder/file.py:name`."""
    stack = [(Path(call.filename).resolve(), call.name) for call in traceback.extract_stack(frame)]
    return [
        f"{path.relative_to(ROOT)}:{name}"
        for path, name in stack
        if any(map(path.is_relative_to, SOURCE))
    ]


@pytest.fixture(autouse=True)
def restored_logger():
    """A command takes over the logger for the rest of its process, which other tests share."""
    logger = logging.getLogger("rollyard")
    level, propagate, handlers = logger.level, logger.propagate, logger.handlers
    yield
    logger.setLevel(level)
    logger.propagate, logger.handlers = propagate, handlers


def test_few_calls_lie_between_the_command_and_a_loss(with_prefect, store, monkeypatch):
    from rollyard.agents.ppo import learner, losses, trainer

    actor_loss, stacks = losses.actor_loss, []

    def traced_loss(*arguments):
        # The loss may be traced on a thread for which the main thread waits.
        threads = dict.fromkeys([threading.main_thread().ident, threading.get_ident()])
        stacks.append([call for id_ in threads for call in own_calls(sys._current_frames()[id_])])
        return actor_loss(*arguments)

    monkeypatch.setattr(losses, "actor_loss", traced_loss)
    monkeypatch.setattr(trainer, "learner_for", learner.PPOLearner)  # one that is not yet compiled
    result = CliRunner().invoke(app, ["run", *PPO, "steps=200", "--store", str(store)])
    assert result.exit_code == 0, result.output
    command, *between = max(stacks, key=len)
    assert command == "rollyard/cli/run_commands.py:run"
    assert len(between) <= MOST_CALLS, "\n".join(between)
    assert [call for call in between if call.startswith("tasks/distributed/")] == []
