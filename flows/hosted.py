"""What a deployment's flow does on a pool, far from the user's folder and terminal."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefect import states
from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext

from rollyard.core.errors import Cancelled, InputError, Interrupted, Revoked
from rollyard.core.libraries import importing
from rollyard.flows.cancel_button import heeding_the_button
from rollyard.flows.claims import claim_with_pools, require_pools
from rollyard.flows.logs import logging_prints
from rollyard.flows.pipeline import conduct, walk
from rollyard.infra.mpi.launcher import require_launcher
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.config.model import MOST_EPISODES, RunConfig
from rollyard.tasks.config.sources import Source
from rollyard.tasks.job import open_job
from rollyard.tasks.models.config import names_a_model
from rollyard.tasks.models.registry import find_version
from rollyard.tasks.playback import Playback, open_playback
from rollyard.tasks.records.log import Entry
from rollyard.tasks.records.record import sha256
from rollyard.tasks.runs import admission, bundles, shipping
from rollyard.tasks.runs.names import Names, check_name
from rollyard.tasks.runs.requests import requested_config
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.summary import summarize
from rollyard.tasks.runs.tenure import ended_by, take_order

logger = logging.getLogger(__name__)
DEPLOYED_CODE = "_code"
_LEAST = {"episodes": 1, "steps": 1, "videos": 0, "seed": 0}


def job(ticket: shipping.Ticket) -> None:
    """Perform a run's placed steps."""
    run = shipping.run_of(ticket)
    shipping.require_in_sight(run.folder)
    shipping.require_release(run.state.release)
    with (
        bundles.working_in(shipping.bundle_of(run)),
        logging_prints(run.config.env),
        open_job(run, take_order(run, ticket["attempt"])) as job,
        heeding_the_button(job),
    ):
        require_launcher(job.config.rank_keys(job.steps, pooled=True))
        with importing():
            doubts = shipping.require_same_environment(job.run, "prefill" in job.steps)
            if "train" in job.steps and not job.config.ranks("train", pooled=True):
                job.config.agent.preload()
        job.record(lambda state: state.but(inexact=job.inexact_with(*doubts)))
        walk(job)


def run(
    sources: Sequence[Source],
    name: str | None,
    store: Store,
    code: str,
    check: Callable[[RunConfig], None] = lambda _: None,
    finish: Callable[[Run], Any] = lambda done: summarize(done).model_dump(mode="json"),
) -> Any:
    """Be a run's parent. Returns what `finish` does, or the state that has it started again.

    `check` comes before the run and `finish` after it, both among the user's code.
    """
    context = FlowRunContext.get()
    assert context and context.flow_run
    owner = context.flow_run.idempotency_key or str(context.flow_run.id)
    existing = Names(store).newest(check_name(name)) if name else None
    if not existing and not any(sources):
        lack = f"This pool sees no run {name} in {store.uri}. " if name else ""
        raise InputError(f"{lack}Choose a preset, or give env.id, agent.kind and steps.")
    is_ours = existing is not None and existing.state.owner == owner
    try:
        if existing and is_ours and existing.state.status == "queued":
            shipping.require_release(existing.state.release)
        own = shipping.bundle_of(existing) if existing and (is_ours or not code) else None
        bundle = own or deployed_bundle(store, code)
        with bundles.working_in(bundle):
            check(config := requested_config(sources, name, store))
            plan = admission.plan(config, store, name, False, False)
            with get_client(sync_client=True) as client:
                client.set_flow_run_name(context.flow_run.id, plan.run.name)
            return _carry_out(plan, bundle, owner, finish)
    except Exception as error:
        if existing and is_ours:  # or a detached run would stay queued
            existing.update(functools.partial(_unqueued, owner, error))
        raise


def _carry_out(
    plan: admission.Plan, bundle: bytes | None, owner: str, finish: Callable[[Run], Any]
) -> Any:
    for earlier in Names(plan.store).generations(plan.run.name)[:-1]:
        if owner in (earlier.state.owner, *earlier.state.revoked):  # --fresh has come between
            raise Revoked
    if plan.finished:
        logger.info("%s is already complete. Raise steps to extend it.", plan.run.name)
    else:
        require_pools(plan)
        plan.require_launcher()
        if plan.trains_here:
            with importing():
                plan.config.agent.preload()
        try:
            with logging_prints(plan.config.env):
                conduct(claim_with_pools(plan, bundle, owner))
        except Interrupted as error:
            if isinstance(error, Cancelled):
                raise
            return states.AwaitingRetry(message=f"{error} It resumes where it has saved.")
    return finish(plan.reopened())


def _unqueued(owner: str, error: Exception, state: Entry) -> Entry:
    return ended_by(state, error) if (state.owner, state.status) == (owner, "queued") else state


@contextlib.contextmanager
def playback(
    ref: str,
    store: Store,
    overrides: Sequence[str],
    seed: int | None,
    code: str,
    trust: bool,
    imports: Sequence[str],
) -> Iterator[Playback]:
    own = None
    if names_a_model(ref):
        model, version = find_version(ref, store)
        ref, own = model.ref(version), model.bundle(version)
    elif "/" not in ref:
        own = shipping.bundle_of(Names(store).get(ref.partition("@")[0]))
    with (
        bundles.working_in(own or deployed_bundle(store, code)),
        open_playback(ref, store, overrides, seed, trust, imports) as opened,
    ):
        yield opened


def lasting_store(uri: str) -> Store:
    """A job's working directory is thrown away, and a volume may not have been mounted."""
    uri = uri or os.environ.get("ROLLYARD_STORE", "")
    if not uri:
        raise InputError("No store is named. Give `store`, or set ROLLYARD_STORE for the worker.")
    store = open_store(uri)
    is_there = uri.startswith(("/", "~", "file:")) and Path(store.uri).is_dir()
    if not is_there and not store.uri.startswith("s3://"):
        raise InputError(
            f"The store {uri} cannot be seen from this pool. It must be on S3, or be the "
            "absolute path of a directory that exists here."
        )
    return replace(store, patience=30)


def require_ranges(**given: int | None) -> None:
    for key, value in given.items():
        if value is not None and value < _LEAST[key]:
            raise InputError(f"{key}: must be at least {_LEAST[key]}; got {value}.")
    if (given.get("episodes") or 0) > MOST_EPISODES:
        raise InputError(f"episodes: must be at most {MOST_EPISODES:,}.")


def deployed_bundle(store: Store, code: str) -> bytes | None:
    if not code:
        return None
    bundle = (store / DEPLOYED_CODE).read(f"{code}.zip")
    if bundle is None or sha256(bundle) != code:
        raise InputError(
            f"code: {store.uri} has no folder with this checksum. Run `rollyard deploy` with this "
            "store, or clear the parameter."
        )
    return bundle
