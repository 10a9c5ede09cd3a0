"""What a report says: its runs, grouped by environment and recipe, scored and ranked."""

import functools
import itertools
import string
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, NamedTuple

from rollyard.core.errors import InputError, suggest
from rollyard.envs.config import BUILT_IN_METRICS
from rollyard.tasks.groups.group import Group
from rollyard.tasks.groups.search_summary import SearchSummary, summarize_search
from rollyard.tasks.records.scores import count_text, mean_of, total_reported
from rollyard.tasks.reports import run_grouping
from rollyard.tasks.reports.formatting import shortened
from rollyard.tasks.reports.run_results import RunResult, read_results
from rollyard.tasks.reports.statistics import Estimate, interquartile_mean
from rollyard.tasks.runs.run import Run

OVERSHOOT = 1.02
"""A round ends a little past its step, and not equally far in all runs."""


class Objective(NamedTuple):
    """The metric that ranks the recipes, and whether more or less of it is better."""

    metric: str
    goal: Literal["max", "min"]

    @property
    def sign(self) -> int:
        return 1 if self.goal == "max" else -1


_BY_RETURN = Objective("return", "max")


@dataclass(eq=False)
class Recipe:
    """What runs share that differ only in their seed, in whichever environment."""

    label: str
    rank: int = 0

    @property
    def letter(self) -> str:
        lap, index = divmod(self.rank, 26)
        return string.ascii_uppercase[index] + (str(lap + 1) if lap else "")


@dataclass(frozen=True)
class SeedScores:
    """One score for each seed that has it, and their interquartile mean."""

    values: dict[RunResult, float]

    @functools.cached_property
    def estimate(self) -> Estimate | None:
        return interquartile_mean([list(self.values.values())]) if self.values else None


@dataclass(eq=False)
class Arm:
    """An arm of the experiment: one recipe's runs in one environment."""

    recipe: Recipe
    results: list[RunResult]
    seeds: list[RunResult]
    """The runs that count in the statistics: one for each seed."""
    best: SeedScores
    """The best snapshots' scores in their rollouts."""
    last: SeedScores
    """The evaluations at the common step."""
    last_steps: dict[RunResult, int]

    def scores_of(self, metric: str) -> SeedScores:
        return _scores(self.seeds, metric)

    @property
    def reported(self) -> dict[str, int]:
        """How many of the rollouts' episodes have a value of each metric."""
        return total_reported(filter(None, (result.rollout_score for result in self.seeds)))


@dataclass(eq=False)
class Environment:
    """The runs whose scores are comparable, since one environment evaluated them."""

    label: str
    arms: list[Arm]
    """The best arm comes first."""
    common_step: int | None
    """The step at which the last snapshots are compared."""

    @property
    def results(self) -> list[RunResult]:
        return [result for arm in self.arms for result in arm.results]

    def baseline(self, metric: str, training: bool = False) -> float | None:
        """The score of random play. It is of the training environment, and may not apply."""
        means = {  # by seed, as the runs of one seed share their random episodes
            result.run.config.seed: mean
            for result in self.results
            if training or run_grouping.is_scored_as_trained(result.run)
            if result.baseline and not result.baseline.is_partial(metric)
            if (mean := result.baseline.mean(metric)) is not None
        }
        return mean_of(list(means.values()))

    def training_count(self, metric: str) -> str:
        """How many training episodes reported the metric, in words. It is empty if all did."""
        counts = [r.training_reported for r in self.results if metric in r.training_reported]
        return count_text({n: sum(own[n] for own in counts) for n in (metric, "return")}, metric)


@dataclass
class Report:
    title: str
    objective: Objective
    environments: list[Environment]
    missing: dict[str, str]
    """Members that never became a run, or cannot be read, with the reason."""
    notes: list[str] = field(default_factory=list)
    search: SearchSummary | None = None

    @property
    def arms(self) -> list[Arm]:
        return [arm for environment in self.environments for arm in environment.arms]

    @property
    def results(self) -> list[RunResult]:
        return [result for arm in self.arms for result in arm.results]

    @property
    def recipes(self) -> list[Recipe]:
        return sorted({arm.recipe for arm in self.arms}, key=lambda recipe: recipe.rank)

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for result in self.results for name in result.metrics))

    def unscored(self) -> dict[str, str]:
        """By name, each member that has no part in the best snapshots' statistics, and why."""
        reasons = {
            result.name: self._why_unscored(result, arm)
            for arm in self.arms
            for result in arm.results
            if result not in arm.best.values
        }
        return {name: shortened(why, 500) for name, why in (reasons | self.missing).items()}

    def interleaved_runs(self) -> Iterator[tuple[Arm, RunResult]]:
        """A run of each arm, then another of each, for a section that cannot show them all."""
        columns = ([(arm, result) for result in arm.results] for arm in self.arms)
        return filter(None, itertools.chain(*itertools.zip_longest(*columns)))

    def _why_unscored(self, result: RunResult, arm: Arm) -> str:
        summary, seed = result.summary, result.run.config.seed
        if not result.is_complete:
            cause = (summary.error or "").strip().rpartition("\n")[2]
            where = f"at step {summary.steps:,} of {summary.target_steps:,}"
            return f"{summary.status.capitalize()} {where}. {cause}".strip()
        if result not in arm.seeds:
            twin = next(other for other in arm.seeds if other.run.config.seed == seed)
            return f"It repeats seed {seed} of {twin.name}, so it is no further evidence."
        if not result.rollout:
            return "Its rollout is damaged."
        return f"Its rollout has no mean {self.objective.metric}."


def build_report(
    title: str,
    runs: Sequence[Run],
    missing: Mapping[str, str],
    metric: str | None = None,
    goal: Literal["max", "min"] | None = None,
) -> Report:
    """Reads and scores each run, as it was when its `Run` last read the log."""
    results, unreadable = read_results(list({run.folder.uri: run for run in runs}.values()))
    objective, notes = _objective(results, metric, goal)
    recipe_of: dict[RunResult, Recipe] = {}
    for label, own in run_grouping.by_recipe(results):
        recipe_of |= dict.fromkeys(own, Recipe(label))
    environments = [
        _environment(label, own, recipe_of, objective)
        for label, own in run_grouping.by_environment(results)
    ]
    _rank(environments)
    return Report(title, objective, environments, {**missing, **unreadable}, notes)


def run_report(run: Run) -> Report:
    return build_report(run.name, [run], {})


def group_report(
    group: Group, metric: str | None = None, goal: Literal["max", "min"] | None = None
) -> Report:
    report = build_report(group.name, group.compared_runs(), group.missing(), metric, goal)
    report.search = summarize_search(group) if group.state.search else None
    return report


def _objective(
    results: Sequence[RunResult], metric: str | None, goal: Literal["max", "min"] | None
) -> tuple[Objective, list[str]]:
    """The objective to rank by, and notes on that choice.

    By default it is the one that chose the runs' best snapshots. A metric whose means are not
    comparable gives way to the return.
    """
    rules = [result.run.config.evaluate for result in results]
    named_by_runs = {Objective(own.metric, own.goal) for own in rules}
    if metric is None:
        metrics = {objective.metric for objective in named_by_runs}
        metric = metrics.pop() if len(metrics) == 1 else "return"
    else:
        named = (name for r in results for name in [*r.metrics, r.run.config.evaluate.metric])
        if metric not in (known := dict.fromkeys([*BUILT_IN_METRICS, *named])):
            raise InputError(f"--metric: no run has measured {metric}. {suggest(metric, known)}")
    goals = {objective.goal for objective in named_by_runs if objective.metric == metric}
    objective, notes = Objective(metric, goal or (goals.pop() if len(goals) == 1 else "max")), []
    if reason := _why_incomparable(results, metric):
        objective = _BY_RETURN
        notes.append(reason)
    chosen = {_chosen_by(result) for result in results}
    if not chosen <= {objective}:
        used = " or ".join(sorted(f"{own.goal} {own.metric}" for own in chosen))
        ranked = f"{objective.goal} {objective.metric}"
        notes.append(f"Best snapshots were chosen by {used}. This page ranks by {ranked}.")
    return objective, notes


def _why_incomparable(results: Sequence[RunResult], metric: str) -> str | None:
    scores = (score for result in results for score in result.scores if metric in score.metrics)
    if count := count_text(total_reported(scores), metric):
        return (
            f"Evaluations and rollouts reported {metric} {count}, so return ranks in its place. "
            f"Say what its absence means, as in env.metrics.{metric}.missing=0, and run again."
        )
    definitions: dict[tuple[str, str], set[object]] = defaultdict(set)
    for env in (result.run.config.evaluation_env for result in results):
        for key, value in env.metrics.get(metric, ()):
            definitions[env.id, key] |= {value} - {None}
    if keys := [key for (_, key), values in definitions.items() if len(values) > 1]:
        return f"The runs differ in env.metrics.{metric}.{keys[0]}, so return ranks in its place."
    return None


def _chosen_by(result: RunResult) -> Objective:
    rules = result.run.config.evaluate
    is_partial = any(e.score.is_partial(rules.metric) for e in result.evaluations.values())
    if is_partial and result.run.why_chosen_by_return():
        return _BY_RETURN
    return Objective(rules.metric, rules.goal)


def _environment(
    label: str,
    results: Sequence[RunResult],
    recipe_of: Mapping[RunResult, Recipe],
    objective: Objective,
) -> Environment:
    groups = defaultdict(list)
    for result in results:
        groups[recipe_of[result]].append(result)
    step = _common_step(results, objective.metric)
    arms = [_arm(recipe, own, objective.metric, step) for recipe, own in groups.items()]

    def sort_key(arm: Arm) -> list[tuple[bool, float]]:
        estimates = (arm.best.estimate, arm.last.estimate)
        return [(True, objective.sign * e.value) if e else (False, 0) for e in estimates]

    return Environment(label, sorted(arms, key=sort_key, reverse=True), step)


def _common_step(results: Sequence[RunResult], metric: str) -> int | None:
    """The step where the shortest completed run ended. Runs that failed early do not count."""
    ends = {result: int(curve[-1][0]) for result in results if (curve := result.curve(metric))}
    completed = [end for result, end in ends.items() if result.is_complete]
    return min(completed or ends.values(), default=None)


def _arm(recipe: Recipe, results: list[RunResult], metric: str, step: int | None) -> Arm:
    def preference(result: RunResult) -> tuple[object, ...]:
        return result.score(metric) is not None, result.summary.steps, result.summary.updated

    results = sorted(results, key=lambda result: (result.run.config.seed, result.name))
    chosen = {result.run.config.seed: result for result in sorted(results, key=preference)}
    seeds = [result for result in results if result in chosen.values()]
    points = {r: point for r in seeds if step and (point := _evaluation_at(r, metric, step))}
    last = SeedScores({result: value for result, (_, value) in points.items()})
    steps = {result: int(at) for result, (at, _) in points.items()}
    return Arm(recipe, results, seeds, _scores(seeds, metric), last, steps)


def _evaluation_at(result: RunResult, metric: str, step: int) -> tuple[float, float] | None:
    """The evaluation nearest to the step and not far past it, if the run has come that far."""
    curve = result.curve(metric)
    if not curve or curve[-1][0] * OVERSHOOT < step:
        return None
    in_time = (point for point in curve if point[0] <= step * OVERSHOOT)
    return min(in_time, key=lambda point: abs(point[0] - step), default=None)


def _scores(results: Iterable[RunResult], metric: str) -> SeedScores:
    return SeedScores({r: score for r in results if (score := r.score(metric)) is not None})


def _rank(environments: Sequence[Environment]) -> None:
    """Ranks each recipe by its mean position, which gives it its letter and its colour."""
    positions = defaultdict(list)
    for environment in environments:
        for position, arm in enumerate(environment.arms):
            positions[arm.recipe].append(position)
    for rank, recipe in enumerate(sorted(positions, key=lambda own: fmean(positions[own]))):
        recipe.rank = rank
