"""What a repeated command may change about an existing run."""

import json
import logging

from rollyard.agents.capabilities import HasSchedules
from rollyard.core.credentials import masked
from rollyard.core.errors import DamagedError, InputError
from rollyard.tasks.config.merging import expanded, merged
from rollyard.tasks.config.passwords import differs_only_in_passwords, refuse_passwords
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies.changes_on_resume import Review, listed
from rollyard.tasks.dependencies.input_files import current_inputs
from rollyard.tasks.dependencies.provenance import differing
from rollyard.tasks.records.manifests import Checkpoint, Rollout
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.state import Extension, RunState

logger = logging.getLogger(__name__)


def resumed_state(
    run: Run, asked: RunConfig, code: dict[str, str], accept_changes: bool, review: Review
) -> RunState:
    """The run's state with what the command changes; InputError if it may not change that."""
    state, stored = run.state, run.config
    step = checkpoint.step if (checkpoint := run.newest_checkpoint()) else 0
    config = resumed_config(run, asked)
    if state.status == "completed" and config.steps < stored.steps and config.steps <= step:
        config = config.model_copy(update={"steps": stored.steps})
    inputs = current_inputs(run, review.outputs)

    sources = differing(state.code | state.inputs, code | inputs)
    edited = review.named(sources)
    if edited and not accept_changes:
        subject = (
            "agent" if set(edited) <= state.agent_code.keys() - state.code.keys() else "environment"
        )
        raise InputError(
            f"The {subject} of {run.name} has changed since it last ran: {listed(edited)}. "
            "Add --fresh to start anew (the old run is kept), "
            f"or --accept-changes to go on with the changed {subject}."
        )
    state = state.resume(config.plain(), code, inputs)
    if names := edited or review.upgrades:
        state = state.mark_inexact(f"{listed(names)} changed at step {step:,}")
        if names != sources:  # other checksums of code and inputs already set the scores apart
            state = state.outdate_scores()
    if config.steps != stored.steps:
        state = state.extend(
            Extension(at_step=step, old_steps=stored.steps, new_steps=config.steps)
        )
    return state


def has_nothing_to_do(run: Run, resumed: RunState) -> bool:
    state = run.state
    if not resumed.differs_only_in_config(state) or not state.rollout:
        return False
    if RunConfig.model_validate(resumed.config).unplaced() != run.config.unplaced():
        return False
    try:
        run.follow(state.checkpoints[-1], Checkpoint).verify()
        run.follow(state.rollout, Rollout)
    except DamagedError:
        return False
    return True


def warn_of_jumps(config: RunConfig, extension: Extension) -> None:
    if not isinstance(config.agent, HasSchedules):
        return
    before = config.agent.schedules(extension.at_step / extension.old_steps)
    after = config.agent.schedules(extension.at_step / extension.new_steps)
    for name in differing(before, after):
        logger.warning(
            "Schedules span `steps`, so agent.%s jumps from %.3g to %.3g.",
            *(name, before[name], after[name]),
        )


def resumed_config(run: Run, asked: RunConfig) -> RunConfig:
    """InputError if the command changes what affects learning."""
    refuse_passwords(asked.plain(), run.state.config)
    old, new = run.config.learning_keys(), asked.learning_keys()
    if old == new or differs_only_in_passwords(old, new):
        return asked
    if asked.learning_keys(defaults=False) == run.manifest.identity:
        # The command is the same, and only a release's defaults have moved: the run keeps its own.
        return RunConfig.model_validate(merged(asked.plain(), expanded(old, run.name)))
    was, now = masked(old), masked(new)
    differences = "; ".join(
        f"{key} was {json.dumps(was.get(key))} and is now {json.dumps(now.get(key))}"
        for key in differing(old, new)
    )
    raise InputError(
        f"{run.name} exists with other settings that affect learning: {differences}. "
        "Restore them, choose another --name, or add --fresh."
    )
