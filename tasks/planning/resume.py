"""Resuming: what a repeated command may change about a run, and how that is recorded."""

import json
import logging
from collections.abc import Sequence

from rollyard.agents.capabilities import HasSchedules
from rollyard.core.errors import DamagedError, InputError
from rollyard.core.secret_detection import masked
from rollyard.envs.portable.normalizers import REWARD
from rollyard.envs.spaces import Spaces
from rollyard.tasks.config.merging import expanded, merged
from rollyard.tasks.config.passwords import differs_only_in_passwords, refuse_passwords
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies import env_dependencies
from rollyard.tasks.dependencies.changes_on_resume import ChangeReview, is_handed_over, listed
from rollyard.tasks.dependencies.input_files import current_inputs
from rollyard.tasks.dependencies.provenance import differing, plugged_in_code
from rollyard.tasks.records.manifests import Checkpoint, Rollout
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.state import Extension, RunState

logger = logging.getLogger(__name__)


def resumed_config(run: Run, asked: RunConfig) -> RunConfig:
    """Return the config to resume with. Raises InputError if a learning key has changed."""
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


def resumed_state(
    run: Run, asked: RunConfig, code: dict[str, str], accept_changes: bool, review: ChangeReview
) -> RunState:
    """Return the run's state with the command's changes. Raises InputError for a refused one."""
    state, stored = run.state, run.config
    step = checkpoint.step if (checkpoint := run.newest_checkpoint()) else 0
    config = resumed_config(run, asked)
    if state.status == "completed" and config.steps < stored.steps and config.steps <= step:
        config = config.model_copy(update={"steps": stored.steps})
    inputs = current_inputs(run, review.outputs)

    sources = differing(state.code | state.inputs, code | inputs)
    edited = review.to_accept(sources)
    if edited and not accept_changes:
        agents_own = state.agent_code.keys() - state.code.keys()
        subject = "agent" if set(edited) <= agents_own else "environment"
        for key, files in plugged_in_code(config).items():
            if subject == "agent" and set(edited) <= files.keys():
                subject = {"train.hooks": "hook", "agent.encoder": "encoder"}[key]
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
        extension = Extension(at_step=step, old_steps=stored.steps, new_steps=config.steps)
        state = state.extend(extension)
    return state


def has_nothing_to_do(run: Run, resumed: RunState) -> bool:
    """Whether the run is complete and whole, and the command changes at most its placement."""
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


def rediscover(
    run: Run, resumed: RunState, config: RunConfig, spaces: Spaces, changes: ChangeReview
) -> dict[str, env_dependencies.Discovery]:
    """Record anew each environment that has changed, or of which the run has no record."""
    state, discoveries = run.state, {}
    # Not by `inexact`, which names a second change of the same files at one step only once.
    was, now = ((own.code, own.inputs, own.changes) for own in (state, resumed))
    has_changed = changes.doubts or was != now
    is_new = is_handed_over(run)
    for key, env in env_dependencies.environments(config).items():
        known = state.dependencies.get(key)
        is_recorded = known and known.settings == env_dependencies.settings_of(env)
        if has_changed or is_new or not is_recorded:
            named = env_dependencies.renewed(known, env, changes.outputs)
            discoveries[key] = env_dependencies.discover(config, key, spaces, named)
    return discoveries


def noting_normalizers(state: RunState, kept: Sequence[str]) -> RunState:
    """Mark a run as inexact if it keeps wrappers that normalise observations or rewards.

    Its evaluations so far hold normalised returns, which do not compare with the later ones.
    """
    reason = "the statistics of its normalising wrappers are in no checkpoint"
    if not kept or reason in state.inexact:
        return state
    state = state.mark_inexact(reason)
    return state.outdate_scores() if REWARD in kept else state


def warn_of_jumps(config: RunConfig, extension: Extension) -> None:
    """Warn of each schedule whose value jumps because `steps` has changed."""
    if not isinstance(config.agent, HasSchedules):
        return
    before = config.agent.schedules(extension.at_step / extension.old_steps)
    after = config.agent.schedules(extension.at_step / extension.new_steps)
    for name in differing(before, after):
        logger.warning(
            "Schedules span `steps`, so agent.%s jumps from %.3g to %.3g.",
            *(name, before[name], after[name]),
        )
