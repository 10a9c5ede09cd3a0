"""From a command to a plan for one run. Every cheap check happens here."""

import contextlib
import logging
from dataclasses import dataclass, field, replace

from rollyard.core.libraries import require_extra
from rollyard.envs.fingerprint import require_importable
from rollyard.envs.module_reload import reload_edited
from rollyard.envs.spaces import Spaces
from rollyard.infra.mpi.launcher import require_launcher
from rollyard.infra.stores import Store
from rollyard.tasks.config.passwords import refuse_passwords
from rollyard.tasks.config.placement import STEPS, Placement
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies import devices, env_dependencies
from rollyard.tasks.dependencies.changes_on_resume import ChangeReview, listed, review
from rollyard.tasks.dependencies.env_dependencies import UNREPEATABLE, Discovery
from rollyard.tasks.dependencies.input_files import current_inputs
from rollyard.tasks.dependencies.provenance import env_code, plugged_in_code, training_code
from rollyard.tasks.distributed.actors import redis_connection
from rollyard.tasks.evaluation.environments import fitting_spaces
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.planning import demonstration_check, resume, single_instance, warm_start
from rollyard.tasks.planning.demonstration_check import DemonstrationCheck, check_demonstrations
from rollyard.tasks.planning.env_check import EnvCheck, check_environments
from rollyard.tasks.players.fixed_players import run_with_pins, warn_of_moved_pins
from rollyard.tasks.records.commits import Stored
from rollyard.tasks.records.manifests import Snapshot
from rollyard.tasks.runs.lookup import RunIndex, check_run_name, default_name
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.state import RunState
from rollyard.tasks.training.demonstrations import changed_sources

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunPlan:
    """What a command would do with a run. Planning writes nothing but a probe of the store."""

    store: Store
    run: Run
    config: RunConfig
    spaces: Spaces
    code: dict[str, str]
    accept_changes: bool = False
    env_check: EnvCheck | None = None
    """Only a new run has an environment check, and perhaps a `source` to start warm from."""
    source: Stored[Snapshot] | None = None
    demonstrations: DemonstrationCheck = field(default_factory=DemonstrationCheck)
    finished: bool = False
    local: bool = False
    review: ChangeReview = field(default_factory=ChangeReview)
    discoveries: dict[str, Discovery] = field(default_factory=dict)
    """The new records of those environments of a resumed run that need one."""

    @property
    def action(self) -> str:
        return "start" if self.env_check else "report" if self.finished else "resume"

    @property
    def placements(self) -> list[Placement]:
        return [] if self.local else self.config.placements()

    @property
    def trains_here(self) -> bool:
        """Whether training runs in this process, and not on a pool or on ranks."""
        return trains_in_its_parent(self.config, self.local)

    def require_launcher(self) -> None:
        """Raise InputError if the ranks, actors or sender to MLflow could not start here."""
        self._require_mlflow()
        redis_connection.require_ready(self.config, self.spaces, self.code, self.trains_here)
        keys = self.config.rank_keys(STEPS, pooled=False)
        require_launcher(keys)
        if keys:
            for files in (self.code, *plugged_in_code(self.config).values()):
                require_importable(files, keys[0], "ranks")

    def prepare_process(self) -> None:
        """Set this process's threads, and raise InputError if its steps lack a GPU."""
        self._require_mlflow()  # a detached group's members are first checked here
        if self.trains_here:
            devices.choose_threads(self.config, None if self.env_check else self.run)
        self.require_gpus()

    def require_gpus(self) -> None:
        for step in devices.own_gpu_steps(self.config, STEPS, pooled=False):
            devices.require_gpu(step, self.config.agent)

    def resumed_state(self, run: Run) -> RunState:
        """Return the newest state of `run`, with this plan's changes."""
        state = resume.resumed_state(run, self.config, self.code, self.accept_changes, self.review)
        renewed = {key: own.dependencies for key, own in self.discoveries.items()}
        found = state.dependencies | renewed
        keys = sorted(env_dependencies.environments(self.config).keys() & found.keys())
        repeats = all(own.repeatable for own in self.discoveries.values())
        state = state.track({key: found[key] for key in keys}, training_code(self.config))
        return state.mark_inexact(*self.review.doubts, *([] if repeats else [UNREPEATABLE]))

    def reopened(self) -> Run:
        """Open the run again, in a store that waits out an outage."""
        return self.run.reopened(self.config.outage_seconds)

    def _require_mlflow(self) -> None:
        if self.config.track.mlflow:
            require_extra("mlflow", "track.mlflow", "mlflow")


def trains_in_its_parent(config: RunConfig, local: bool) -> bool:
    is_placed = config.train.pool and not local
    return not is_placed and not config.ranks("train", pooled=False)


def plan(
    config: RunConfig,
    store: Store,
    name: str | None,
    fresh: bool,
    accept_changes: bool,
    sibling: RunPlan | None = None,
) -> RunPlan:
    """Plan to start or resume a run. Raises InputError for all that is known to stop it.

    A `sibling` is a plan for another seed of this config. Its checks are not repeated.
    """
    if name is not None:
        check_run_name(name, store)
    code = sibling.code if sibling else _load_code(config)
    names = RunIndex(store)
    existing = names.newest(name) if name else _same_config(names, config, fresh)
    config = _with_pins(config, store, None if fresh else existing, sibling)
    if existing and not fresh:
        config = single_instance.with_finding(config, existing.config.env.single_instance)
        single_instance.require_fit(config)
        demonstration_check.require_unchanged(existing, accept_changes)
        return _plan_resume(existing, config, store, code, accept_changes, sibling)

    refuse_passwords(config.plain())
    if sibling and sibling.env_check:
        env_check, source, demonstrations = (
            sibling.env_check,
            sibling.source,
            sibling.demonstrations,
        )
    else:
        demonstration_check.require_use(config)
        source = warm_start.warm_source(config, store)
        env_check = check_environments(config, warm_start.spaces_version(source))
        warm_start.require_fit(config, env_check.spaces, source)
        demonstrations = check_demonstrations(config, env_check, store)
        store.probe()
    config = single_instance.with_finding(config, env_check.is_single_instance)
    inputs = env_check.inputs | demonstrations.checksums
    name = name or (existing.name if existing else default_name(config, inputs))
    run = names.next_generation(name) if existing else names.first_generation(name)
    new = RunPlan(store, run, config, env_check.spaces, code)
    return replace(new, env_check=env_check, source=source, demonstrations=demonstrations)


def replan(run: Run, store: Store) -> RunPlan:
    """Plan to resume a run with the config that it has stored."""
    return _plan_resume(run, run.config, store, _load_code(run.config), False, None)


def _plan_resume(
    run: Run,
    config: RunConfig,
    store: Store,
    code: dict[str, str],
    accept_changes: bool,
    sibling: RunPlan | None,
) -> RunPlan:
    spaces = Spaces.from_description(run.manifest.spaces)
    resumed_config = resume.resumed_config(run, config)
    reviewed = sibling.review if sibling else ChangeReview()
    changes = review(run, resumed_config, spaces, accept_changes, reviewed)
    resumed = resume.resumed_state(run, config, code, accept_changes, changes)
    plan = RunPlan(store, run, config, spaces, code, accept_changes, review=changes)
    warm_start.warn_of_a_moved_source(run, store)
    if resumed.config["steps"] != config.steps and (checkpoint := run.newest_checkpoint()):
        logger.warning("%s has already trained for %s steps.", run.name, f"{checkpoint.step:,}")
    if resume.has_nothing_to_do(run, resumed):
        return replace(plan, finished=True)
    sibling = None if sibling and sibling.finished else sibling
    found = sibling.spaces if sibling else fitting_spaces(config, spaces.version)
    found.require_same_for_learning(spaces, f"the run {run.name}")
    plan = replace(plan, spaces=replace(spaces, kept_normalizers=found.kept_normalizers))
    if not sibling:
        store.probe()
    if changes.upgrades:
        logger.warning("Changed: %s. Earlier scores no longer count.", listed(changes.upgrades))
    discoveries = resume.rediscover(run, resumed, resumed_config, spaces, changes)
    return replace(plan, discoveries=discoveries)


def _with_pins(
    config: RunConfig, store: Store, run: Run | None, sibling: RunPlan | None
) -> RunConfig:
    """A REF among the fixed players keeps the meaning that it had at the run's first start."""
    earlier = run or sibling
    pins = dict(earlier.config.env.pinned if earlier else ()) | dict(config.env.pinned)
    env = config.env.model_copy(update={"pinned": tuple(pins.items())})
    config = run_with_pins(config.model_copy(update={"env": env}), store)
    if run:
        warn_of_moved_pins(run.name, config.env, store)
    return config


def _load_code(config: RunConfig) -> dict[str, str]:
    """Reload the environment's edited modules, and return the checksums of its source."""
    for env in env_dependencies.environments(config).values():
        reload_edited(env)
    training_code(config)  # refuses an edited one before a run is made
    has_own_python = config.evaluation_env.python or config.env.python
    watchdog = Watchdog(config.stall_seconds, "Starting env.python")
    with watchdog if has_own_python else contextlib.nullcontext():
        return env_code(config)


def _same_config(names: RunIndex, config: RunConfig, fresh: bool) -> Run | None:
    """Find the run that this config started before, on the same input files.

    Its name cannot simply be computed: a file that the arguments name may by now be one that the
    environment wrote. An unfinished run is meant even if its files have changed, so that the change
    is reported, and its work is not silently abandoned.
    """
    runs = list(filter(None, map(names.newest, names.starting_with(default_name(config, {})))))
    for run in runs:
        if current_inputs(run) == run.state.inputs and not changed_sources(run):
            return run
    unfinished = [run for run in runs if run.state.status != "completed" and not fresh]
    return max(unfinished, key=lambda run: run.state.time, default=None)
