"""From a command to a run that this process holds. Every cheap check happens here."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import TypedDict

from rollyard.core.errors import SupersededError
from rollyard.envs.factory import Factory
from rollyard.envs.fingerprint import code_fingerprint
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store
from rollyard.tasks.config.model import RunConfig
from rollyard.tasks.records.log import Attempt
from rollyard.tasks.records.manifests import Snapshot
from rollyard.tasks.records.record import Stored
from rollyard.tasks.runs import resumption
from rollyard.tasks.runs.creation import create, warm_source
from rollyard.tasks.runs.names import Names, check_name, default_name
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.trial import Trial, fitting_spaces, try_out

logger = logging.getLogger(__name__)


class Ticket(TypedDict):
    """All that a flow needs to work on a run. The rest is in the store."""

    run: str
    uri: str
    attempt: str


@dataclass(frozen=True)
class Plan:
    """What a command would do. Making one writes nothing but a probe."""

    run: Run
    config: RunConfig
    spaces: Spaces
    code: dict[str, str]
    accept_changes: bool = False
    trial: Trial | None = None
    """Only a new run has a trial, and perhaps a source to start warm from."""
    source: Stored[Snapshot] | None = None
    finished: bool = False

    def reopened(self) -> Run:
        """The run as it is now, in a store that waits out an outage."""
        return Run(self.run.name, replace(self.run.folder, patience=self.config.outage_seconds))


def plan(
    config: RunConfig, store: Store, name: str | None, fresh: bool, accept_changes: bool
) -> Plan:
    """Raises InputError for whatever would stop the run and can be known now."""
    if name is not None:
        check_name(name)
    code = code_fingerprint(Factory.of(config.env))
    if config.evaluate.env:
        code |= code_fingerprint(Factory.of(config.evaluation_env))
    names = Names(store)
    existing = names.newest(name) if name else _same_config(names, config, fresh)

    if existing and not fresh:
        spaces = Spaces.from_description(existing.birth.manifest.spaces)
        resumed = resumption.resumed_state(existing, config, code, accept_changes)
        finished = resumption.has_nothing_to_do(existing, resumed)
        if not finished:
            fitting_spaces(config).require_same(spaces, f"the run {existing.name}")
            store.probe()
        return Plan(existing, config, spaces, code, accept_changes, finished=finished)

    trial = try_out(config)
    source = warm_source(config, trial.spaces, store)
    store.probe()
    name = name or (existing.name if existing else default_name(config, trial.inputs))
    run = names.next_generation(name) if existing else names.first_generation(name)
    return Plan(run, config, trial.spaces, code, trial=trial, source=source)


def claim(plan: Plan) -> Ticket:
    """Create the run if it is new, and take it over from whichever attempt had it."""
    if plan.trial:
        create(plan.reopened(), plan.config, plan.trial, plan.code, plan.source)
    attempt = Attempt.new()
    started: dict[str, Any] = {"status": "running", "attempt": attempt}
    cleared = dict.fromkeys(["rollout", "stopped_by", "error"])
    for _ in range(100):
        run = plan.reopened()
        before = run.state
        state = resumption.resumed_state(run, plan.config, plan.code, plan.accept_changes)
        try:
            run.log.append(state.model_copy(update=started | cleared))
        except SupersededError:  # the attempt that is being replaced has just committed
            continue
        if state.extensions != before.extensions:
            resumption.warn_of_jumps(run.config, state.extensions[-1])
        return Ticket(run=run.name, uri=run.folder.uri, attempt=attempt.id)
    raise SupersededError(f"Cannot take {plan.run.name} over: another process keeps committing.")


def _same_config(names: Names, config: RunConfig, fresh: bool) -> Run | None:
    """The run that this config started before, if the files that it read are as they were.

    Its name cannot simply be computed: a file that the arguments name may by now be one that
    the environment wrote. An unfinished run is meant even if its files have changed, so that the
    change is reported, and its work is not silently abandoned.
    """
    runs = list(filter(None, map(names.newest, names.starting_with(default_name(config, {})))))
    for run in runs:
        if resumption.current_inputs(run) == run.state.inputs:
            return run
    unfinished = [run for run in runs if run.state.status != "completed" and not fresh]
    return max(unfinished, key=lambda run: run.state.time, default=None)
