"""Becoming a run's parent."""

from rollyard.core.errors import Revoked
from rollyard.envs import input_paths
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies import bundles, env_dependencies, input_files, provenance
from rollyard.tasks.dependencies.env_dependencies import UNREPEATABLE, warn_of_randomness
from rollyard.tasks.planning import observation_scaling, resume
from rollyard.tasks.planning.env_check import EnvCheck
from rollyard.tasks.planning.run_plan import RunPlan
from rollyard.tasks.records.commits import Stored, commit, write_files
from rollyard.tasks.records.manifests import WEIGHTS, Origin, RunManifest, Snapshot
from rollyard.tasks.runs.lease import Attempt, new_id
from rollyard.tasks.runs.run import Run, RunHandle
from rollyard.tasks.runs.state import JobSpec, RunState


def claim(
    plan: RunPlan, bundle: bytes | None = None, owner: str | None = None, queued: bool = False
) -> RunHandle:
    """Create the run if it is new, and take it over from whichever parent had it.

    Jobs that are under way go on if nothing has changed for them. Otherwise they are replaced.
    """
    run = plan.reopened()
    if plan.env_check:
        create(run, plan.config, plan.env_check, plan.code, plan.source)
    attempt = Attempt.new()
    for survey in plan.surveys.values():
        survey.save(run.folder)
    contents = _keep_inputs(run, plan)
    if plan.placements or queued:
        bundle = input_files.sent_with(bundle, plan.config, contents)
    sent = bundles.save(bundle, run.folder, "code") if bundle else None
    jobs = [
        JobSpec(id=new_id(), pool=p.pool, steps=p.steps, actor=p.actor) for p in plan.placements
    ]

    def take_over(state: RunState) -> RunState:
        if owner in state.revoked:  # before any other complaint
            raise Revoked
        kept = plan.spaces.kept_normalizers
        resumed = observation_scaling.noting_normalizers(plan.resumed_state(run), kept)
        return state.start(resumed, provenance.release(), jobs, sent).claim(attempt, owner, queued)

    extensions = run.state.extensions
    run.update(take_over)
    if run.state.extensions != extensions:
        resume.warn_of_jumps(run.config, run.state.extensions[-1])
    return RunHandle(run=run.name, uri=run.folder.uri, attempt=attempt.id)


def _keep_inputs(run: Run, plan: RunPlan) -> dict[str, bytes]:
    """Returns those that travel with the run: the named files, and folders' config files."""
    state, envs = plan.resumed_state(run), env_dependencies.environments(plan.config).values()
    named = [path for env in envs for path in input_paths.named_paths(env)]
    secret = input_files.current(
        filter(input_files.is_credential, named)
    )  # so that the message names them
    contents = input_files.keep(input_files.storable(state.files | secret, envs), run.folder)
    return {path: data for path, data in contents.items() if path in state.inputs | secret}


def create(
    run: Run,
    config: RunConfig,
    trial: EnvCheck,
    code: dict[str, str],
    source: Stored[Snapshot] | None,
) -> None:
    """If another process creates the run at the same moment, the first one's stands."""
    files, origin, inexact = {}, None, []
    if source:
        checksum = source.manifest.files[WEIGHTS].sha256
        origin = Origin(uri=source.folder.uri, weights_sha256=checksum)
        files = write_files(
            run.folder, {WEIGHTS: source.arrays(WEIGHTS)}, f"origin/{checksum[:12]}"
        )
    if not trial.repeatable:
        inexact = [UNREPEATABLE]
        warn_of_randomness(config.env)
    for survey in trial.surveys.values():
        survey.save(run.folder)
    birth = RunManifest(
        files=files,
        config=config.plain(),
        identity=config.learning_keys(defaults=False),
        spaces=trial.spaces.describe(),
        code=code,
        inputs=trial.inputs,
        inexact=inexact,
        dependencies={key: survey.dependencies for key, survey in trial.surveys.items()},
        origin=origin,
        packages=provenance.packages(),
        git=provenance.git_commit(),
    )
    commit(run.folder, birth)
