"""Runs sorted into environments and recipes, and scored."""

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
from rollyard.tasks.records.commits import digest
from rollyard.tasks.records.scores import count_text, mean_of, total_reported
from rollyard.tasks.reports import run_grouping
from rollyard.tasks.reports.run_results import Result, read_results
from rollyard.tasks.reports.statistics import Estimate, interquartile_mean
from rollyard.tasks.runs.run import Run

OVERSHOOT = 1.02
"""A round ends a little past its step, and not equally far in all runs."""


class Measure(NamedTuple):
    metric: str
    goal: Literal["max", "min"]

    @property
    def sign(self) -> int:
        return 1 if self.goal == "max" else -1


_BY_RETURN = Measure("return", "max")


@dataclass(eq=False)
class Recipe:
    label: str
    rank: int = 0

    @property
    def letter(self) -> str:
        lap, place = divmod(self.rank, 26)
        return string.ascii_uppercase[place] + (str(lap + 1) if lap else "")


@dataclass(frozen=True)
class Sample:
    """A value for each run that has one."""

    values: dict[Result, float]

    @functools.cached_property
    def estimate(self) -> Estimate | None:
        return interquartile_mean([list(self.values.values())]) if self.values else None


@dataclass(eq=False)
class Arm:
    """One recipe's runs in one environment."""

    recipe: Recipe
    results: list[Result]
    seeds: list[Result]
    """Those that count: one for each seed."""
    best: Sample
    """The best snapshots' scores in their rollouts."""
    last: Sample
    """The evaluations at the common step."""
    last_steps: dict[Result, int]

    def sample_of(self, metric: str) -> Sample:
        return _scores(self.seeds, metric)

    @property
    def reported(self) -> dict[str, int]:
        """How many of the rollouts' episodes have a value of each metric."""
        return total_reported(filter(None, (result.rollout_score for result in self.seeds)))


@dataclass(eq=False)
class Environment:
    label: str
    arms: list[Arm]
    """Best first."""
    common_step: int | None

    @property
    def results(self) -> list[Result]:
        return [result for arm in self.arms for result in arm.results]

    def baseline(self, metric: str, training: bool = False) -> float | None:
        """Random play is in the training environment, so it may say nothing of evaluations."""
        means = {  # by seed, as the runs of one seed share their random episodes
            result.run.config.seed: mean
            for result in self.results
            if training or run_grouping.is_scored_as_trained(result.run)
            if result.baseline and not result.baseline.is_partial(metric)
            if (mean := result.baseline.mean(metric)) is not None
        }
        return mean_of(list(means.values()))

    def training_count(self, metric: str) -> str:
        """In words, if only some of the episodes behind the training curves reported the metric."""
        counts = [r.training_reported for r in self.results if metric in r.training_reported]
        return count_text({n: sum(own[n] for own in counts) for n in (metric, "return")}, metric)


@dataclass
class Study:
    title: str
    measure: Measure
    environments: list[Environment]
    missing: dict[str, str]
    """Members that never became a run, or cannot be read, with the reason."""
    notes: list[str] = field(default_factory=list)

    @property
    def arms(self) -> list[Arm]:
        return [arm for environment in self.environments for arm in environment.arms]

    @property
    def results(self) -> list[Result]:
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
        return {
            name: run_grouping.shortened(why, 500) for name, why in (reasons | self.missing).items()
        }

    def in_turns(self) -> Iterator[tuple[Arm, Result]]:
        """A run of each arm, then another of each, for what has no room for them all."""
        columns = ([(arm, result) for result in arm.results] for arm in self.arms)
        return filter(None, itertools.chain(*itertools.zip_longest(*columns)))

    def _why_unscored(self, result: Result, arm: Arm) -> str:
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
        return f"Its rollout has no mean {self.measure.metric}."


def study(
    title: str,
    runs: Sequence[Run],
    missing: Mapping[str, str],
    metric: str | None = None,
    goal: Literal["max", "min"] | None = None,
) -> Study:
    """Of each run as it was when its `Run` last read the log."""
    results, unreadable = read_results(list({run.folder.uri: run for run in runs}.values()))
    measure, notes = _measure(results, metric, goal)
    keys = {result: run_grouping.recipe_of(result.run) for result in results}
    recipe_of: dict[Result, Recipe] = {}
    for label, own in _sorted_by(keys, "agent.kind"):
        recipe_of |= dict.fromkeys(own, Recipe(label))
    places = dict(zip(results, run_grouping.environments_of([r.run for r in results]), strict=True))
    environments = [
        _environment(label, own, recipe_of, measure) for label, own in _sorted_by(places, "env.id")
    ]
    _rank(environments)
    return Study(title, measure, environments, {**missing, **unreadable}, notes)


def _measure(
    results: Sequence[Result], metric: str | None, goal: Literal["max", "min"] | None
) -> tuple[Measure, list[str]]:
    """By default, what chose the runs' best snapshots. Never one whose means do not compare."""
    rules = [result.run.config.evaluate for result in results]
    named_by_runs = {Measure(own.metric, own.goal) for own in rules}
    if metric is None:
        metrics = {measure.metric for measure in named_by_runs}
        metric = metrics.pop() if len(metrics) == 1 else "return"
    else:
        named = (name for r in results for name in [*r.metrics, r.run.config.evaluate.metric])
        if metric not in (known := dict.fromkeys([*BUILT_IN_METRICS, *named])):
            raise InputError(f"--metric: no run has measured {metric}. {suggest(metric, known)}")
    goals = {measure.goal for measure in named_by_runs if measure.metric == metric}
    measure, notes = Measure(metric, goal or (goals.pop() if len(goals) == 1 else "max")), []
    if reason := _why_incomparable(results, metric):
        measure = _BY_RETURN
        notes.append(reason)
    chosen = {_chosen_by(result) for result in results}
    if not chosen <= {measure}:
        used = " or ".join(sorted(f"{own.goal} {own.metric}" for own in chosen))
        ranked = f"{measure.goal} {measure.metric}"
        notes.append(f"Best snapshots were chosen by {used}. This page ranks by {ranked}.")
    return measure, notes


def _why_incomparable(results: Sequence[Result], metric: str) -> str | None:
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


def _chosen_by(result: Result) -> Measure:
    rules = result.run.config.evaluate
    is_partial = any(e.score.is_partial(rules.metric) for e in result.evaluations.values())
    if is_partial and result.run.why_chosen_by_return():
        return _BY_RETURN
    return Measure(rules.metric, rules.goal)


def _sorted_by(
    keys: Mapping[Result, run_grouping.Keys], first: str
) -> list[tuple[str, list[Result]]]:
    """The runs that have equal keys, under a label."""
    groups = defaultdict(list)
    for result, own in keys.items():
        groups[digest(own)].append(result)
    labels = run_grouping.labels([keys[group[0]] for group in groups.values()], first)
    return list(zip(labels, groups.values(), strict=True))


def _environment(
    label: str, results: Sequence[Result], recipe_of: Mapping[Result, Recipe], measure: Measure
) -> Environment:
    groups = defaultdict(list)
    for result in results:
        groups[recipe_of[result]].append(result)
    step = _common_step(results, measure.metric)
    arms = [_arm(recipe, own, measure.metric, step) for recipe, own in groups.items()]

    def merit(arm: Arm) -> list[tuple[bool, float]]:
        estimates = (arm.best.estimate, arm.last.estimate)
        return [(True, measure.sign * e.value) if e else (False, 0) for e in estimates]

    return Environment(label, sorted(arms, key=merit, reverse=True), step)


def _common_step(results: Sequence[Result], metric: str) -> int | None:
    """Where the shortest completed run ended. One that failed early would drag all back."""
    ends = {result: int(curve[-1][0]) for result in results if (curve := result.curve(metric))}
    completed = [end for result, end in ends.items() if result.is_complete]
    return min(completed or ends.values(), default=None)


def _arm(recipe: Recipe, results: list[Result], metric: str, step: int | None) -> Arm:
    def worth(result: Result) -> tuple[object, ...]:
        return result.score(metric) is not None, result.summary.steps, result.summary.updated

    results = sorted(results, key=lambda result: (result.run.config.seed, result.name))
    chosen = {result.run.config.seed: result for result in sorted(results, key=worth)}
    seeds = [result for result in results if result in chosen.values()]
    points = {r: point for r in seeds if step and (point := _at(r, metric, step))}
    last = Sample({result: value for result, (_, value) in points.items()})
    steps = {result: int(at) for result, (at, _) in points.items()}
    return Arm(recipe, results, seeds, _scores(seeds, metric), last, steps)


def _at(result: Result, metric: str, step: int) -> tuple[float, float] | None:
    """The last evaluation by that step, of a run that has come so far."""
    curve = result.curve(metric)
    if not curve or curve[-1][0] * OVERSHOOT < step:
        return None
    in_time = (point for point in curve if point[0] <= step * OVERSHOOT)
    return min(in_time, key=lambda point: abs(point[0] - step), default=None)


def _scores(results: Iterable[Result], metric: str) -> Sample:
    return Sample({r: score for r in results if (score := r.score(metric)) is not None})


def _rank(environments: Sequence[Environment]) -> None:
    """By a recipe's mean place. That gives it its letter and its colour."""
    places = defaultdict(list)
    for environment in environments:
        for place, arm in enumerate(environment.arms):
            places[arm.recipe].append(place)
    for rank, recipe in enumerate(sorted(places, key=lambda recipe: fmean(places[recipe]))):
        recipe.rank = rank
