"""Planning a search, one stage at a time: a batch of trials, a rung, or the fresh seeds.

Each stage is a plan for the search's group. It follows from the group's log and the members' runs
alone, so a search that is started again anywhere goes on in the same way.
"""

import functools
import json
import logging
import math
from dataclasses import dataclass, replace
from typing import Any

from rollyard.agents.capabilities import check_agent
from rollyard.core.errors import DamagedError, InputError, Interrupted, RollyardError
from rollyard.core.secret_detection import masked
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store
from rollyard.tasks.config.passwords import refuse_passwords
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies.provenance import differing
from rollyard.tasks.evaluation.environments import fitting_spaces
from rollyard.tasks.groups.group import Group, Member, find_group, groups_of
from rollyard.tasks.groups.group_plan import GroupPlan, free_name, group_to_plan
from rollyard.tasks.groups.search_request import SearchRequest, request_of
from rollyard.tasks.groups.trials import SKIPPED, Search, Trial, rungs_of
from rollyard.tasks.jobs import signals
from rollyard.tasks.planning import run_plan, warm_start
from rollyard.tasks.planning.run_plan import RunPlan
from rollyard.tasks.players.fixed_players import run_with_pins
from rollyard.tasks.records.commits import digest
from rollyard.tasks.records.manifests import Rollout
from rollyard.tasks.runs.lookup import RunIndex, default_name
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.run_summary import summarize

logger = logging.getLogger(__name__)


def plan_search(
    request: SearchRequest,
    store: Store,
    name: str | None,
    fresh: bool,
    accept_changes: bool,
    local: bool,
) -> GroupPlan:
    """Plan the first stage that has work left. Every run so far is checked for changes."""
    if name is None:
        kind = default_name(request.config, {}).rpartition("-")[0]
        name = f"{kind}-search-{digest(request.settings())[:8]}"
    earlier = groups_of(store).generations(free_name(name, RunIndex(store)))
    existing = earlier[-1] if earlier and not fresh else None
    refuse_passwords(request.plain(), existing.state.config if existing else None)
    search = _resumed(existing, request) if existing else _new(request, store)
    group = group_to_plan(store, name, existing, request.config.outage_seconds)
    planner = _StagePlanner(request, group, not existing, local, accept_changes)
    return planner.plan(search, checks_all=True)


def plan_next_stage(group: Group, local: bool) -> GroupPlan | None:
    """Return None if the group is no search, or if one of its runs has yet to be repeated."""
    search, states = group.refresh().search, (run.state for run in group.runs())
    if not search or not all(state.status == "completed" or state.diverged for state in states):
        return None
    if (newest := find_group(group.store, group.name)) and newest.folder.uri != group.folder.uri:
        raise RollyardError(f"--fresh has started another search {group.name}, so this one stops.")
    planner = _StagePlanner(request_of(group.state.config), group, False, local, False)
    return planner.plan(search, checks_all=False)


def _new(request: SearchRequest, store: Store) -> Search:
    config = request.config
    rungs, source = rungs_of(config, request.first_update()), warm_start.warm_source(config, store)
    return Search(
        settings=request.settings(),
        space=request.space(rungs[0]),
        rungs=rungs,
        metric=config.evaluate.metric,
        goal=config.evaluate.goal,
        retest=request.search.retest,
        seeds=_fresh_seeds(request),
        init_from=source.folder.uri if source else None,
        pinned=list(run_with_pins(config, store).env.pinned),
    )


def _resumed(group: Group, request: SearchRequest) -> Search:
    """No fresh seed is dropped, so that a bad one cannot be hidden."""
    if not (search := group.state.search):
        raise InputError(f"{group.name} is a group of seeds or a sweep. Choose another --name.")
    was, now = masked(search.settings), masked(request.settings())
    if keys := differing(was, now):
        changes = (
            f"{k} was {json.dumps(was.get(k))} and is now {json.dumps(now.get(k))}" for k in keys
        )
        raise InputError(
            f"{group.name} is a search with other settings: {'; '.join(changes)}. "
            "Restore them, choose another --name, or add --fresh."
        )
    seeds = max(search.seeds, _fresh_seeds(request), key=len)
    return search.but(retest=request.search.retest, seeds=seeds).skipping(request.search.skip)


def _fresh_seeds(request: SearchRequest) -> list[int]:
    return [(request.config.seed + n + 1) % 2**64 for n in range(request.search.seeds)]


@dataclass(frozen=True)
class _Wanted:
    """A member as the search needs it now."""

    member: Member
    name: str
    config: RunConfig
    run: Run | None

    @property
    def has_diverged(self) -> bool:
        return bool(self.run and self.run.state.diverged)

    @functools.cached_property
    def is_done(self) -> bool:
        if not (run := self.run) or not run.state.rollout:
            return self.has_diverged
        try:
            run.follow(run.state.rollout, Rollout)
        except DamagedError:  # the run makes it again
            return False
        return run.config.stop.at_step == self.config.stop.at_step


class _StagePlanner:
    def __init__(
        self, request: SearchRequest, group: Group, is_new: bool, local: bool, accept_changes: bool
    ) -> None:
        self._request, self._group, self._is_new = request, group, is_new
        self._local, self._accept_changes = local, accept_changes
        self._names = RunIndex(group.store)
        self._spaces: dict[int, Spaces] = {}
        self._folders = set() if is_new else {member.folder for member in group.state.members}

    def plan(self, search: Search, checks_all: bool) -> GroupPlan:
        """Without `checks_all`, one finished run stands for all in the check for changes."""
        search, training = self._next_stage(search)
        kept = (trial for trial in search.trials if trial.failure != SKIPPED)
        wanted = [self._trial(search, trial, trial in training) for trial in kept]
        if search.finalists:
            wanted += self._retests(search)
        usable = [one for one in wanted if not one.has_diverged]
        anchor = next((one for one in usable if one.is_done), None)
        plans: dict[str, RunPlan] = {}
        siblings: dict[str, RunPlan] = {}
        for one in usable:
            if checks_all or one is anchor or not one.is_done:
                recipe = digest([one.member.overrides, one.member.is_trial])
                plans[one.name] = plan = self._plan_run(one, siblings.get(recipe))
                siblings.setdefault(recipe, plan)
        members = [
            one.member.but(folder=plans[one.name].run.folder.name)
            if one.name in plans
            else one.member
            for one in wanted
        ]
        planned = [
            (member, plans[one.name])
            for one, member in zip(wanted, members, strict=True)
            if one.name in plans and (checks_all or not one.is_done)
        ]
        config = self._request.plain()
        return GroupPlan(self._group, self._is_new, config, members, planned, self._local, search)

    def _next_stage(self, search: Search) -> tuple[Search, list[Trial]]:
        """Take in the finished stages. Returns the search, and the trials that train next.

        Halving that has begun ends before more trials are proposed, so none is left between rungs.
        """
        is_halving, total = not search.unscored(), self._request.search.trials
        while True:
            is_halving = is_halving and bool(search.promoted())
            if not is_halving and not search.unscored() and len(search.trials) < total:
                from rollyard.tasks.groups.proposals import next_batch

                check = functools.partial(self._check, search)
                search = search.with_trials(
                    next_batch(search, total, self._request.config.seed, check)
                )
            if not (training := search.unscored() or search.promoted()):
                break
            wanted = [self._trial(search, trial, goes_on=True) for trial in training]
            if not all(one.is_done for one in wanted):
                return search.with_trials([]), training
            pairs = zip(training, wanted, strict=True)
            search = search.with_trials(
                [_scored(t, one.run, search) for t, one in pairs if one.run]
            )
        if all(trial.failure for trial in search.trials):
            raise RollyardError(
                f"No trial has a score. Trial 0: {search.trials[0].failure} Change search.space, "
                "or mend the environment and add --fresh."
            )
        return search.with_finalists(), []

    def _trial(self, search: Search, trial: Trial, goes_on: bool) -> _Wanted:
        rung = len(trial.scores) - (not goes_on and not trial.failure)
        config = self._config(
            search,
            trial.overrides,
            {
                "stop.at_step": search.rungs[rung],
                "rollout": {"episodes": self._request.config.evaluate.episodes},
                **{"rollout.videos": 0, "rollout.csv": False},
            },
        )
        member = Member(folder="", seed=config.seed, overrides=trial.overrides, trial=trial.number)
        return self._wanted(member.but(is_trial=True), f"t{trial.number}", config)

    def _retests(self, search: Search) -> list[_Wanted]:
        wanted = []
        for number in [None, *search.finalists]:
            overrides = {} if number is None else search.trials[number].overrides
            for seed in search.seeds:
                config = self._config(search, overrides, {"seed": seed})
                member = Member(folder="", seed=seed, overrides=overrides, trial=number)
                tag = "untuned" if number is None else f"t{number}"
                wanted.append(self._wanted(member, f"{tag}-s{seed}", config))
        return wanted

    def _wanted(self, member: Member, tag: str, config: RunConfig) -> _Wanted:
        """A run of that name which is not this search's is left as it is, as by `--fresh`."""
        name = f"{self._group.name}-{tag}"
        own = [run for run in self._names.generations(name) if run.folder.name in self._folders]
        run = own[-1] if own and own[-1].name == name else None
        return _Wanted(member.but(folder=run.folder.name) if run else member, name, config, run)

    def _plan_run(self, one: _Wanted, sibling: RunPlan | None) -> RunPlan:
        signals.raise_if_pending()
        store, fresh = self._group.store, not one.run
        try:
            plan = run_plan.plan(one.config, store, one.name, fresh, self._accept_changes, sibling)
        except Interrupted:
            raise
        except RollyardError as error:
            raise type(error)(f"In the search, for {one.member.title}: {error}") from None
        return replace(plan, local=self._local)

    def _config(self, search: Search, *changes: dict[str, Any]) -> RunConfig:
        as_at_first = {"init_from": search.init_from, "env.pinned": search.pinned}
        return self._request.config_with(as_at_first, *changes)

    def _check(self, search: Search, overrides: dict[str, Any]) -> None:
        config = self._config(search, overrides, {"stop.at_step": search.rungs[0]})
        source = warm_start.warm_source(config, self._group.store)
        version = warm_start.spaces_version(source)
        if version not in self._spaces:
            self._spaces[version] = fitting_spaces(self._config(search), version)
        check_agent(config.agent, self._spaces[version], config.env.count)
        warm_start.require_fit(config, self._spaces[version], source)


def _scored(trial: Trial, run: Run, search: Search) -> Trial:
    score = summarize(run).complete_mean(search.metric)
    if score is not None and not math.isnan(score):
        return trial.but(scores=[*trial.scores, score])
    lack = f"Some of its episodes crashed, or did not report {search.metric}."
    return trial.but(failure=(run.state.error or lack).strip().splitlines()[0])
