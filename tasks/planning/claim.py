"""Carrying out a plan: creating the run if it is new, and taking its lease as its parent."""

from rollyard.core.errors import Revoked
from rollyard.tasks.dependencies import bundles, env_dependencies, input_files, provenance
from rollyard.tasks.dependencies.secret_files import is_key_file
from rollyard.tasks.planning import resume
from rollyard.tasks.planning.env_check import EnvCheck
from rollyard.tasks.planning.run_plan import RunPlan
from rollyard.tasks.records.commits import commit, write_files
from rollyard.tasks.records.manifests import WEIGHTS, Origin, RunManifest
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
    discoveries = plan.env_check.discoveries if plan.env_check else plan.discoveries
    for found in discoveries.values():
        found.save(run.folder)
    if plan.env_check:
        _create(run, plan, plan.env_check)
    attempt = Attempt.new()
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
        resumed = resume.noting_normalizers(plan.resumed_state(run), kept)
        return state.start(resumed, provenance.release(), jobs, sent).claim(attempt, owner, queued)

    extensions = run.state.extensions
    run.update(take_over)
    if run.state.extensions != extensions:
        resume.warn_of_jumps(run.config, run.state.extensions[-1])
    return RunHandle(run=run.name, uri=run.folder.uri, attempt=attempt.id)


def _keep_inputs(run: Run, plan: RunPlan) -> dict[str, bytes]:
    """Store the input files, and return the named ones, which are sent to the pools."""
    state, envs = plan.resumed_state(run), env_dependencies.environments(plan.config).values()
    # Key files are not inputs. They are added so that the log says why they are not stored.
    keys = input_files.checksums(filter(is_key_file, input_files.named_paths(plan.config)))
    contents = input_files.keep(input_files.storable(state.files | keys, envs), run.folder)
    return {path: data for path, data in contents.items() if path in state.inputs | keys}


def _create(run: Run, plan: RunPlan, check: EnvCheck) -> None:
    """Commit a new run's manifest. If another process does so first, that manifest stands."""
    files, origin = {}, None
    if source := plan.source:
        checksum = source.manifest.files[WEIGHTS].sha256
        origin = Origin(uri=source.folder.uri, weights_sha256=checksum)
        weights = {WEIGHTS: source.arrays(WEIGHTS)}
        files = write_files(run.folder, weights, f"origin/{checksum[:12]}")
    if not check.repeatable:
        env_dependencies.warn_of_randomness(plan.config.env)
    manifest = RunManifest(
        files=files,
        config=plan.config.plain(),
        identity=plan.config.learning_keys(defaults=False),
        spaces=check.spaces.describe(),
        code=plan.code,
        inputs=check.inputs,
        demonstrations=plan.demonstrations.checksums,
        inexact=plan.demonstrations.inexact
        if check.repeatable
        else [env_dependencies.UNREPEATABLE],
        dependencies={key: found.dependencies for key, found in check.discoveries.items()},
        origin=origin,
        packages=provenance.packages(),
        git=provenance.git_commit(),
    )
    commit(run.folder, manifest)
