"""Recipes against each other, and over all of a study's environments."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rollyard.tasks.reports.statistics import Estimate, improvement, interquartile_mean
from rollyard.tasks.reports.study import Environment, Recipe, Study

MOST_COMPARED = 8


class Contest(NamedTuple):
    ours: Recipe
    theirs: Recipe
    probability: Estimate
    """That a run of ours is the better."""
    environments: int
    """How many have scores of both."""

    def reversed(self) -> "Contest":
        value, interval = self.probability
        chance = Estimate(1 - value, interval and (1 - interval[1], 1 - interval[0]))
        return Contest(self.theirs, self.ours, chance, self.environments)


class Overall(NamedTuple):
    recipe: Recipe
    scores: list[float]
    """From 0 for the worst to 1 for the best, in each environment, of its runs and random play."""
    estimate: Estimate
    runs: int
    """Also those without a score."""


def contests(study: Study) -> list[Contest]:
    """Each pair of the leading recipes that has an environment in common."""
    scores = _merits(study)
    scored = [recipe for recipe in study.recipes if recipe in scores]
    rivals = [a for a in scored if any(scores[a].keys() & scores[b] for b in scored if b is not a)]
    found = []
    for ours, theirs in itertools.combinations(rivals[:MOST_COMPARED], 2):
        if shared := [place for place in scores[ours] if place in scores[theirs]]:
            x, y = ([scores[recipe][place] for place in shared] for recipe in (ours, theirs))
            found.append(Contest(ours, theirs, improvement(x, y), len(shared)))
    return found


def overall(study: Study) -> list[Overall]:
    """Of the recipes that have scores in every one of several environments, best first."""
    if len(study.environments) < 2:
        return []
    scores, found = _merits(study), []
    for recipe, own in scores.items():
        if len(own) == len(study.environments):
            strata = [_normalised(values, _ends(study, place)) for place, values in own.items()]
            pooled, estimate = [*itertools.chain(*strata)], interquartile_mean(strata)
            runs = sum(len(arm.seeds) for arm in study.arms if arm.recipe is recipe)
            found.append(Overall(recipe, pooled, estimate, runs))
    return sorted(found, key=lambda row: -row.estimate.value)


def _merits(study: Study) -> dict[Recipe, dict[Environment, list[float]]]:
    """The best snapshots' scores, signed so that more is better."""
    merits: dict[Recipe, dict[Environment, list[float]]] = defaultdict(dict)
    for place in study.environments:
        for arm in place.arms:
            if values := arm.best.values.values():
                merits[arm.recipe][place] = [study.measure.sign * value for value in values]
    return dict(merits)


def _ends(study: Study, place: Environment) -> tuple[float, float]:
    values = [value for arm in place.arms for value in arm.best.values.values()]
    baseline = place.baseline(study.measure.metric)
    merits = [study.measure.sign * value for value in [*values, baseline] if value is not None]
    return min(merits), max(merits)


def _normalised(merits: Sequence[float], ends: tuple[float, float]) -> list[float]:
    worst, best = ends
    return [(merit - worst) / (best - worst) if best > worst else 0.5 for merit in merits]
