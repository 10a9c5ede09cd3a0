"""Planning a group: a checked plan for each member. None starts unless all pass."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
from gymnasium.envs.registration import EnvSpec

from rollyard.core.errors import InputError, Interrupted, RollyardError
from rollyard.envs.factory import Factory
from rollyard.infra.stores import Store
from rollyard.tasks.config.json_values import json_values
from rollyard.tasks.config.passwords import refuse_passwords
from rollyard.tasks.groups.group import Group, Member, groups_of
from rollyard.tasks.groups.request import GroupRequest, label, require_within_limit
from rollyard.tasks.groups.trials import Search
from rollyard.tasks.planning import run_plan
from rollyard.tasks.planning.run_plan import RunPlan
from rollyard.tasks.records.commits import digest
from rollyard.tasks.runs.lookup import RunIndex, check_name, default_name

logger = logging.getLogger(__name__)
_LONGEST_NAME = 90  # bytes, which leaves room for a member's tag and seed


@dataclass(frozen=True)
class GroupPlan:
    """What a command would do with a group. Planning writes nothing but probes of the store."""

    group: Group
    is_new: bool
    config: dict[str, Any]
    listed: list[Member]
    members: list[tuple[Member, RunPlan]]
    """Those of the listed members that were planned. A search leaves out some that have ended."""
    local: bool
    search: Search | None = None

    @property
    def pending(self) -> list[tuple[Member, RunPlan]]:
        return [(member, plan) for member, plan in self.members if not plan.finished]

    @property
    def samples(self) -> dict[str, RunPlan]:
        """One pending member of each recipe, by label. A check of one seed holds for all."""
        return {label(member.overrides): plan for member, plan in reversed(self.pending)}

    def require_startable(self) -> None:
        """Raise InputError if the members cannot start as new processes on this machine."""
        for plan in self.samples.values():
            plan.require_launcher()
            plan.require_gpus()

    def registrations(self) -> bytes:
        """Pickle the members' Gymnasium registrations, which only this process may know."""
        configs = [plan.config for plan in self.samples.values()]
        envs = [env for config in configs for env in (config.env, config.evaluation_env)]
        builders = [Factory.of(env).builder for env in envs if ":" not in env.id]
        specs = {b.maker.id: b.maker for b in builders if b and isinstance(b.maker, EnvSpec)}
        try:
            return bytes(cloudpickle.dumps(specs))
        except Exception as error:
            raise InputError(
                f"env.id: its registration cannot be sent to the members ({error}). Register it "
                "in a module, and name it as module:id."
            ) from None


def plan_group(
    request: GroupRequest,
    store: Store,
    name: str | None,
    fresh: bool,
    accept_changes: bool,
    local: bool,
) -> GroupPlan:
    names, groups = RunIndex(store), groups_of(store)
    default_names = [
        default_name(recipe.config.model_copy(update={"seed": 0}), {}) for recipe in request.recipes
    ]
    # Recipes that differ only in housekeeping, such as `steps`, would have one default name.
    has_own_names = name is not None or len(set(default_names)) < len(default_names)
    name = free_name(name, names) if name is not None else _default_name(request, default_names)
    earlier = groups.generations(name)
    existing = earlier.pop() if earlier and not fresh else None
    if existing and existing.state.search:
        raise InputError(f"{name} is a search. Resume it with `tune`, or choose another --name.")
    seeds = _seeds(request, existing)
    require_within_limit(len(request.recipes), len(seeds))
    sweep = request.sweep.model_dump(exclude_defaults=True) | {"seeds": seeds}
    given = json_values({**request.base, "sweep": sweep})
    refuse_passwords(given, existing.state.config if existing else None)
    retired = {member.folder for group in earlier for member in group.state.members}
    retired -= {member.folder for member in existing.state.members} if existing else set()

    members: list[tuple[Member, RunPlan]] = []
    for recipe in request.recipes:
        tag = f"-{digest(recipe.overrides)[:6]}" if recipe.overrides else ""
        sibling = None
        for seed in seeds:
            config = recipe.config.model_copy(update={"seed": seed})
            own = f"{name}{tag}-s{seed}" if has_own_names else None
            known = [own] if own else names.starting_with(default_name(config, {}))
            folders = {run.folder.name for run in map(names.newest, known) if run}
            is_fresh = fresh or bool(folders and folders <= retired)
            try:
                plan = run_plan.plan(config, store, own, is_fresh, accept_changes, sibling)
            except Interrupted:
                raise
            except RollyardError as error:
                if not recipe.overrides:
                    raise
                where = label(recipe.overrides)
                raise type(error)(f"In the sweep, with {where}: {error}") from None
            sibling = plan if plan.env_check or not sibling or sibling.finished else sibling
            member = Member(folder=plan.run.folder.name, seed=seed, overrides=recipe.overrides)
            members.append((member, replace(plan, local=local)))

    listed = [member for member, _ in members]
    if existing:
        _warn_of_leavers(existing, listed)
    group = group_to_plan(store, name, existing, request.recipes[0].config.outage_seconds)
    return GroupPlan(group, not existing, given, listed, members, local)


def group_to_plan(store: Store, name: str, existing: Group | None, patience: float) -> Group:
    """Return the existing group or the name's next one, in a store that waits out an outage."""
    groups = groups_of(store)
    new = groups.next_generation if groups.newest(name) else groups.first_generation
    folder = replace((existing or new(name)).folder, patience=patience)
    return Group(replace(store, patience=patience), name, folder)


def free_name(name: str, names: RunIndex) -> str:
    if len(check_name(name).encode()) > _LONGEST_NAME:
        raise InputError(f"{name} is too long for a group. Use up to {_LONGEST_NAME} letters.")
    if names.newest(name):
        raise InputError(f"{name} is the name of a single run. Choose another --name.")
    return name


def _default_name(request: GroupRequest, default_names: list[str]) -> str:
    """Derive a name as for a run, but the same for any seeds."""
    kinds = {name.rpartition("-s0-")[0] for name in default_names}
    hashed = sorted(default_names)
    if len(set(default_names)) < len(default_names):
        hashed += sorted(digest(recipe.overrides) for recipe in request.recipes)
    word = "sweep" if len(default_names) > 1 else "seeds"
    return f"{kinds.pop() if len(kinds) == 1 else 'mixed'}-{word}-{digest(hashed)[:8]}"


def _seeds(request: GroupRequest, existing: Group | None) -> list[int]:
    """Return the old seeds and the new. None is dropped, so that a bad seed cannot be hidden."""
    seeds = {member.seed for member in existing.state.members} if existing else set()
    if not request.sweep.seeds and (not seeds or "seed" in request.base):
        seeds.add(request.recipes[0].config.seed)
    return sorted({*seeds, *request.sweep.seeds})


def _warn_of_leavers(group: Group, members: list[Member]) -> None:
    staying = {member.folder for member in members}
    if leaving := [old.folder for old in group.state.members if old.folder not in staying]:
        logger.warning(
            "These runs are not in this sweep, and so leave %s. They stay in the store: %s.",
            *(group.name, ", ".join(leaving)),
        )
