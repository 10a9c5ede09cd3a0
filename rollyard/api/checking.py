"""Before a run: the presets, and trying a config."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

from rollyard.api.notebook import inline_progress
from rollyard.api.training import Location, plan_any
from rollyard.core.secret_detection import masked
from rollyard.core.summary import Summary
from rollyard.infra.stores import open_store
from rollyard.tasks.config import loading
from rollyard.tasks.config.loading import Source

if TYPE_CHECKING:
    from rollyard.tasks.groups.group_plan import GroupPlan
    from rollyard.tasks.planning.env_check import EnvCheck
    from rollyard.tasks.planning.run_plan import RunPlan


class RunCheck(Summary):
    """What `rollyard.check` has found of a run, and what `check --json` prints."""

    run: str
    uri: str
    would: str
    """What `run` would do: `start`, `resume`, or `report` the finished run's result."""
    observation_space: str
    action_space: str
    repeatable: bool | None
    """Whether the environment plays alike from one seed. None for a group's existing member."""
    jobs: list[dict[str, Any]]
    """The `pool` and the `steps` of each job that would leave this process."""
    entries: list[dict[str, str]]
    """How each entry of the observation, the action and the reward is read and scaled."""
    config: dict[str, Any]
    """Every key, with defaults."""

    @classmethod
    def of(cls, plan: "RunPlan", env_check: "EnvCheck | None") -> Self:
        from rollyard.tasks.planning import scaling_summary

        return cls.model_validate(
            {
                "run": plan.run.name,
                "uri": plan.run.folder.uri,
                "would": plan.action,
                "observation_space": str(plan.spaces.observation),
                "action_space": str(plan.spaces.action),
                "repeatable": env_check and env_check.repeatable,
                "jobs": [
                    {"pool": job.pool, "steps": job.steps or [f"actor {job.actor}"]}
                    for job in plan.placements
                ],
                "entries": scaling_summary.entries(plan.config.agent, plan.spaces),
                "config": masked(plan.config.plain()),
            }
        )


class GroupCheck(Summary):
    """What `rollyard.check` has found of a group."""

    group: str
    uri: str
    runs: list[RunCheck]


def presets() -> dict[str, str]:
    """Return the description of each config that ships with Rollyard, by its name."""
    return {name: loading.preset_description(path) for name, path in loading.presets().items()}


def check(
    *config: Source,
    seeds: Iterable[int] | str | None = None,
    name: str | None = None,
    store: Location | None = None,
    local: bool = False,
) -> RunCheck | GroupCheck:
    """Try the environment, the agent, the store and the pools, as `rollyard check` does.

    The arguments are those of `run` and `run_group`. With seeds or a sweep, it checks the group.

    Raises:
        InputError: For whatever is known to stop the run.
    """
    with inline_progress():
        plan = plan_any(config, name, seeds, open_store(store), False, False, local)

        from rollyard.tasks.groups.group_plan import GroupPlan

        if not isinstance(plan, GroupPlan):
            return RunCheck.of(plan, try_run(plan))
        try_group(plan)
        runs = [RunCheck.of(own, own.env_check) for _, own in plan.members]
        return GroupCheck(group=plan.group.name, uri=plan.group.folder.uri, runs=runs)


def try_run(plan: "RunPlan") -> "EnvCheck":
    from rollyard.tasks.planning.env_check import check_environments, play_to_an_end

    plan.require_launcher()
    plan.prepare_process()
    env_check = plan.env_check or check_environments(plan.config, plan.spaces.version)
    play_to_an_end(plan.config, plan.spaces)
    _warn_if_random(plan, env_check)
    _try_pools([plan])
    return env_check


def try_group(plan: "GroupPlan") -> None:
    from rollyard.tasks.dependencies.env_dependencies import environments
    from rollyard.tasks.dependencies.main_definitions import pickled_definitions
    from rollyard.tasks.planning.env_check import play_to_an_end

    plan.require_startable()
    plans = [member_plan for _, member_plan in plan.members]
    pickled_definitions(one.config for one in plan.samples.values())
    for one in {repr(environments(one.config)): one for one in plans}.values():
        play_to_an_end(one.config, one.spaces)
        _warn_if_random(one, one.env_check)
    _try_pools(plans)


def _warn_if_random(plan: "RunPlan", env_check: "EnvCheck | None") -> None:
    from rollyard.tasks.dependencies.env_dependencies import warn_of_randomness

    if env_check and not env_check.repeatable:
        warn_of_randomness(plan.config.env)


def _try_pools(plans: list["RunPlan"]) -> None:
    """Tries each distinct placement once. Plans without pools do not load Prefect."""
    for plan in {repr(plan.placements): plan for plan in plans if plan.placements}.values():
        from rollyard.flows.work_pools.check import try_pools

        try_pools(plan)
