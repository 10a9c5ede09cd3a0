"""The flows that deployments run. Their parameters are the forms in Prefect's UI."""

import enum
from typing import TYPE_CHECKING, Any

from prefect import flow
from prefect.runtime import flow_run
from prefect.serializers import JSONSerializer

from rollyard.agents.capabilities import preload
from rollyard.core import strict_json
from rollyard.core.errors import InputError
from rollyard.core.libraries import importing
from rollyard.flows.artifacts import show_summary
from rollyard.flows.deployments import flow_runs
from rollyard.flows.deployments.parameters import (
    Keys,
    Line,
    deployed_config,
    lasting_store,
    open_ref,
    parse_keys,
)
from rollyard.flows.deployments.parent import run_as_parent, run_or_group_as_parent
from rollyard.flows.deployments.scheduled_runs import name_and_seed, skip_if_busy
from rollyard.flows.errors_and_cancellation import (
    advising_a_new_flow_run,
    errors_as_states,
    watching_cancel_button,
)
from rollyard.flows.executor import PrefectExecutor
from rollyard.flows.logs import logging_prints
from rollyard.flows.pipeline import run_rounds
from rollyard.flows.server import naming_outages
from rollyard.flows.work_pools.check import Probe, answer_probe
from rollyard.infra.flow_run_states import STEP_FLOW
from rollyard.infra.mpi.launcher import require_launcher
from rollyard.tasks.config.gate import GateSettings
from rollyard.tasks.config.loading import Source, combine, presets, validate, validate_as
from rollyard.tasks.config.merging import expanded
from rollyard.tasks.config.players import PlayCounts
from rollyard.tasks.dependencies import bundles, devices, pool_checks
from rollyard.tasks.distributed.actors.pool_job import run_actor
from rollyard.tasks.evaluation.summaries import EvaluationSummary, RolloutSummary
from rollyard.tasks.jobs.job import open_job
from rollyard.tasks.records.model_registry import Model
from rollyard.tasks.reports import summaries
from rollyard.tasks.runs.run import RunHandle, open_run_handle

if TYPE_CHECKING:
    Preset = enum.StrEnum
else:
    Preset = enum.StrEnum("Preset", {name: name for name in ["none", *presets()]})
NO_PRESET = Preset("none")
_RETRAIN_SECONDS = 3600
_JSON = JSONSerializer(jsonlib=strict_json.__name__)

# Text parameters default to "": the UI would show `str | None` as two tabs, with None chosen.
deployable = flow(name="rollyard", persist_result=True, result_serializer=_JSON)


def _sources(preset: Preset, overrides: Keys) -> list[Source]:
    return [{} if preset == NO_PRESET else str(preset), parse_keys(overrides, "overrides")]


@deployable
@errors_as_states
def pipeline(
    preset: Preset = NO_PRESET,
    overrides: Keys = "",
    name: Line = "",
    store: Line = "",
    code: Line = "",
    config: Line = "",
    fresh: bool = False,
    accept_changes: bool = False,
    trials: int = 0,
) -> Any:
    """Train a policy, keep its best snapshot, and score that on fresh episodes.

    Args:
        preset: The config to start from.
        config: A config file that was deployed with your code. Its keys replace the preset's.
        overrides: Further keys, or a whole config, such as {steps: 50000, train.pool: process}.
            With {sweep.seeds: [0, 1, 2]}, or any other sweep, it runs a group.
        name: The run's name. By default the Run Name, if you typed one, and otherwise made from
            the config. An existing run is resumed.
        store: A directory or s3://bucket/prefix. By default, the worker's ROLLYARD_STORE.
        code: The folder that `rollyard deploy` sent, by its checksum.
        fresh: Start anew, even if the run exists. The old run is kept.
        accept_changes: Resume although the environment's code or files have changed.
        trials: Above 0, search for better settings with this many trials, as `rollyard tune` does.
    """
    opened = lasting_store(store)
    base, changes = _sources(preset, overrides)
    sources = [base, deployed_config(config, opened, code), changes]
    chosen = name or flow_runs.typed_name(flow_runs.current_flow_run())
    return run_or_group_as_parent(
        sources, chosen, opened, code, fresh, accept_changes, trials or None
    )


@deployable
@errors_as_states
def nightly(
    preset: Preset = NO_PRESET,
    overrides: Keys = "",
    prefix: Line = "nightly",
    store: Line = "",
    code: Line = "",
) -> Any:
    """A new run at each firing, named and seeded from its scheduled time. A retry resumes it.

    Args:
        preset: The config to start from.
        overrides: Keys that differ from it.
        prefix: What stands before the time in a run's name.
        store: A directory or s3://bucket/prefix. By default, the worker's ROLLYARD_STORE.
        code: The folder that `rollyard deploy` sent, by its checksum.
    """
    opened = lasting_store(store)
    name, seed = name_and_seed(prefix, flow_run.get_scheduled_start_time())
    sources: list[Source] = [*_sources(preset, overrides), {"seed": seed}]
    with advising_a_new_flow_run():
        return skip_if_busy(opened, prefix, name) or run_as_parent(sources, name, opened, code)


@deployable
@errors_as_states
def retrain(
    model: Line = "",
    preset: Preset = NO_PRESET,
    overrides: Keys = "",
    seconds: float | None = None,
    gate: Keys = "",
    store: Line = "",
    code: Line = "",
) -> Any:
    """Train on from a model's production. If the result is better, promote and export it.

    Args:
        model: The model's name. If it has no production, training starts from scratch.
        preset: The config to start from.
        overrides: Keys that differ from it.
        seconds: The budget of training time. By default, the config's stop.seconds, else 3600.
        gate: The gate's keys, such as {margin: 5, limits.crashes.max: 0.01}.
        store: A directory or s3://bucket/prefix. By default, the worker's ROLLYARD_STORE.
        code: The folder that `rollyard deploy` sent, by its checksum.
    """
    sources = _sources(preset, overrides)
    if not model or not any(sources):
        raise InputError(
            "Give a model, with a preset or overrides. For the schedule: "
            "rollyard deploy retrain.model=NAME retrain.config=FILE"
        )
    # It is slow to import, and jobs do without it.
    from rollyard.flows.deployments.retrain import retrain_and_promote

    rules = validate_as(GateSettings, {"gate": expanded(parse_keys(gate, "gate"), "gate")}).gate
    config = combine(sources)
    budget = validate(config).stop.seconds or _RETRAIN_SECONDS if seconds is None else seconds
    opened = Model(lasting_store(store), model)
    with advising_a_new_flow_run():
        return retrain_and_promote(opened, [config, {"stop.seconds": budget}], rules, code)


@deployable
@errors_as_states
def evaluate(
    ref: Line,
    episodes: int | None = None,
    seed: int | None = None,
    overrides: list[Line] = [],  # noqa: B006 (the form shows a default, and nothing changes it)
    store: Line = "",
    code: Line = "",
    trust: bool = False,
    imports: list[Line] = [],  # noqa: B006
) -> Any:
    """Score an existing snapshot.

    Args:
        ref: RUN (its best snapshot), RUN@latest, RUN@STEP, model:NAME@production, or a URI.
            Also a deployed module:callable or ONNX file, with env.id among the overrides.
        episodes: By default, the run's rollout.episodes.
        seed: Draws the episodes. By default, the run's.
        overrides: Changes to the environment, each as env.KEY=VALUE.
        store: A directory or s3://bucket/prefix. By default, the worker's ROLLYARD_STORE.
        code: The folder that `rollyard deploy` sent. A run's own code comes first.
        trust: Play a snapshot from outside the store, or RLlib's checkpoint. That runs its code.
        imports: For RLlib's checkpoint: modules that register what it names.
    """
    validate_as(PlayCounts, {"episodes": episodes, "seed": seed})
    flow_runs.require_first_submission()
    with open_ref(ref, lasting_store(store), overrides, seed, code, trust, imports) as evaluator:
        result = EvaluationSummary.of_score(evaluator.snapshot, evaluator.evaluate(episodes))
    show_summary(summaries.of_score(result, result.player), result.tasks)
    return result.model_dump(mode="json")


@deployable
@errors_as_states
def rollout(
    ref: Line,
    episodes: int | None = None,
    steps: int | None = None,
    videos: int | None = None,
    seed: int | None = None,
    overrides: list[Line] = [],  # noqa: B006
    store: Line = "",
    code: Line = "",
    trust: bool = False,
    imports: list[Line] = [],  # noqa: B006
) -> Any:
    """Play an existing snapshot, saving every step and some videos in the store's `_rollouts`.

    Args:
        ref: RUN (its best snapshot), RUN@latest, RUN@STEP, model:NAME@production, or a URI.
            Also a deployed module:callable or ONNX file, with env.id among the overrides.
        episodes: By default, the run's rollout.episodes.
        steps: Stop after this many frames.
        videos: How many episodes to film.
        seed: Draws the episodes. By default, the run's.
        overrides: Each as env.KEY=VALUE; for MLSH also rollout.task=N or rollout.subpolicy=N.
        store: A directory or s3://bucket/prefix. By default, the worker's ROLLYARD_STORE.
        code: The folder that `rollyard deploy` sent. A run's own code comes first.
        trust: Play a snapshot from outside the store, or RLlib's checkpoint. That runs its code.
        imports: For RLlib's checkpoint: modules that register what it names.
    """
    validate_as(PlayCounts, {"episodes": episodes, "steps": steps, "videos": videos, "seed": seed})
    flow_runs.require_first_submission()
    opened = lasting_store(store)
    with open_ref(ref, opened, overrides, seed, code, trust, imports) as evaluator:
        stored = evaluator.rollout(episodes, steps, videos, None, opened / "_rollouts")
        result = RolloutSummary.of_rollout(evaluator.snapshot, stored)
    show_summary(summaries.of_rollout(stored, result.player))
    return result.model_dump(mode="json")


@flow(name=STEP_FLOW, persist_result=False)
@errors_as_states
def step(ticket: RunHandle | None = None, probe: Probe | None = None) -> None:
    """The steps of a run that are placed on this pool. Only Rollyard itself starts this.

    Args:
        ticket: Which run, and which of its jobs.
        probe: From `rollyard check`, in place of a ticket.
    """
    if probe:
        answer_probe(probe)
    if ticket:
        _run_job(ticket)


def _run_job(handle: RunHandle) -> None:
    """Claims one of a run's jobs, and executes its steps or runs its actor."""
    run = open_run_handle(handle)
    pool_checks.require_in_sight(run.folder)
    pool_checks.require_release(run.state.release)
    with (
        bundles.working_in(bundles.bundle_of(run)),
        logging_prints(run.config),
        open_job(run, run.claim_job(handle["attempt"])) as job,
        watching_cancel_button(job),
    ):
        require_launcher(job.config.rank_keys(job.steps, pooled=True))
        with importing():
            devices.prepare_job(job)
            doubts = pool_checks.require_same_environment(job.run, "prefill" in job.steps)
            if "train" in job.steps and not job.ranks("train"):
                preload(job.config.agent)
        job.record(lambda state: state.mark_inexact(*doubts))
        if job.actor is None:
            with naming_outages():
                executor = PrefectExecutor(job)
            run_rounds(job, executor)
        else:
            run_actor(job, job.actor)
