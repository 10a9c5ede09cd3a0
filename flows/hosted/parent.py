"""Being a run's parent."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from rollyard.core.errors import InputError, Revoked
from rollyard.core.libraries import importing
from rollyard.flows.executor import PrefectExecutor
from rollyard.flows.flow_run_states import rescheduled_by_a_signal
from rollyard.flows.hosted import current_flow_run
from rollyard.flows.hosted.context import deployed_bundle
from rollyard.flows.logs import logging_prints
from rollyard.flows.pipeline import open_parent_job, run_rounds
from rollyard.flows.placement.claims import claim_with_pools, require_pools
from rollyard.infra.stores import Store
from rollyard.tasks.config.loading import Source
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies import bundles, pool_checks
from rollyard.tasks.groups.request import requested_config
from rollyard.tasks.jobs import signals
from rollyard.tasks.planning import run_plan
from rollyard.tasks.runs.lookup import RunIndex, check_name
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.run_summary import summarize
from rollyard.tasks.runs.state import RunState

logger = logging.getLogger(__name__)


def run(
    sources: Sequence[Source],
    name: str | None,
    store: Store,
    code: str,
    check: Callable[[RunConfig], None] = lambda _: None,
    finish: Callable[[Run], Any] = lambda done: summarize(done).model_dump(mode="json"),
) -> Any:
    """`check` comes before the run and `finish` after it, both among the user's code."""
    owner = current_flow_run.owner()
    existing = RunIndex(store).newest(check_name(name)) if name else None
    if not existing and not any(sources):
        lack = f"This pool sees no run {name} in {store.uri}. " if name else ""
        raise InputError(f"{lack}Choose a preset, or give env.id, agent.kind and steps.")
    is_ours = existing is not None and existing.state.owner == owner
    try:
        if existing and is_ours and existing.state.status == "queued":
            pool_checks.require_release(existing.state.release)
        own = bundles.bundle_of(existing) if existing and (is_ours or not code) else None
        bundle = own or deployed_bundle(store, code)
        with bundles.working_in(bundle):
            with rescheduled_by_a_signal():
                check(config := requested_config(sources, name, store))
                plan = run_plan.plan(config, store, name, False, False)
                current_flow_run.rename(plan.run.name)
                _carry_out(plan, bundle, owner)
            return finish(plan.reopened())
    except Exception as error:
        if existing and is_ours:  # or a detached run would stay queued
            existing.update(functools.partial(_unqueued, owner, error))
        raise


def _carry_out(plan: run_plan.RunPlan, bundle: bytes | None, owner: str) -> None:
    for earlier in RunIndex(plan.store).generations(plan.run.name)[:-1]:
        if owner in (earlier.state.owner, *earlier.state.revoked):  # --fresh has come between
            raise Revoked
    if plan.finished:
        logger.info("%s is already complete. Raise steps to extend it.", plan.run.name)
        return
    require_pools(plan)
    plan.require_launcher()
    if plan.trains_here:
        with importing():
            plan.config.agent.preload()
    signals.raise_if_pending()
    with logging_prints(plan.config), open_parent_job(claim_with_pools(plan, bundle, owner)) as job:
        run_rounds(job, PrefectExecutor(job))


def _unqueued(owner: str, error: Exception, state: RunState) -> RunState:
    return state.end(error) if (state.owner, state.status) == (owner, "queued") else state
