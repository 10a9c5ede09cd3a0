"""Recipes against each other, and over all of a study's environments."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from rollyard.tasks.reports.report import Environment, Recipe, Study
from rollyard.tasks.reports.statistics import Estimate, improvement, interquartile_mean, is_better

MOST_COMPARED = 8
Merits: TypeAlias = dict[Recipe, dict[Environment, list[float]]]
"""The best snapshots' scores, signed so that more is better."""


class PairComparison(NamedTuple):
    ours: Recipe
    theirs: Recipe
    probability: Estimate
    """That a run of ours is the better."""
    environments: int
    """How many have scores of both."""
    winner: Recipe | None
    """If the seeds show one."""

    def reversed(self) -> "PairComparison":
        value, interval = self.probability
        chance = Estimate(1 - value, interval and (1 - interval[1], 1 - interval[0]))
        return PairComparison(self.theirs, self.ours, chance, self.environments, self.winner)


class Overall(NamedTuple):
    recipe: Recipe
    scores: list[float]
    """From 0 for the worst to 1 for the best, in each environment, of its runs and random play."""
    estimate: Estimate
    runs: int
    """Also those without a score."""


def pair_comparisons(study: Study) -> list[PairComparison]:
    """Each pair of the leading recipes that has an environment in common."""
    scores = _merits(study)
    pairs = _pairs(study, scores)
    leading = sorted({*itertools.chain(*pairs)}, key=lambda recipe: recipe.rank)[:MOST_COMPARED]
    return [_contest(*pair, scores, len(pairs)) for pair in pairs if {*pair} <= {*leading}]


def winner(study: Study) -> Recipe | None:
    """The recipe that the seeds show to be better than each of the others, if there is one."""
    scores = _merits(study)
    pairs = _pairs(study, scores)
    for recipe in study.recipes[:MOST_COMPARED]:
        own = [pair for pair in pairs if recipe in pair]
        meets_all = 0 < len(own) == len(study.recipes) - 1
        if meets_all and all(_contest(*p, scores, len(pairs)).winner is recipe for p in own):
            return recipe
    return None


def winner_text(study: Study) -> str | None:
    """None if no two recipes can be compared."""
    if best := winner(study):
        return f"The seeds show that {best.label} is the best recipe."
    if _pairs(study, _merits(study)):
        return "The seeds do not show which recipe is the best: the order may be luck."
    return None


def overall(study: Study) -> list[Overall]:
    """Of the recipes that have scores in every one of several environments, best first."""
    if len(study.environments) < 2:
        return []
    scores, found = _merits(study), []
    for recipe, own in scores.items():
        if len(own) == len(study.environments):
            strata = [_normalised(values, _ends(study, place)) for place, values in own.items()]
            runs = sum(len(arm.seeds) for arm in study.arms if arm.recipe is recipe)
            if estimate := interquartile_mean(strata):
                found.append(Overall(recipe, [*itertools.chain(*strata)], estimate, runs))
    return sorted(found, key=lambda row: -row.estimate.value)


def _pairs(study: Study, scores: Merits) -> list[tuple[Recipe, Recipe]]:
    scored = [recipe for recipe in study.recipes if recipe in scores]
    return [(a, b) for a, b in itertools.combinations(scored, 2) if scores[a].keys() & scores[b]]


def _contest(ours: Recipe, theirs: Recipe, scores: Merits, pairs: int) -> PairComparison:
    shared = [place for place in scores[ours] if place in scores[theirs]]

    def strata(recipe: Recipe) -> list[list[float]]:
        return [scores[recipe][place] for place in shared]

    def wins(recipe: Recipe, other: Recipe) -> bool:
        """Even if its seeds that have no score are the worst of all."""
        seeds = [len(arm.seeds) for place in shared for arm in place.arms if arm.recipe is recipe]
        own = [x + [-math.inf] * (n - len(x)) for x, n in zip(strata(recipe), seeds, strict=True)]
        return all(is_better(x, strata(other), pairs) for x in (strata(recipe), own))

    shown = ours if wins(ours, theirs) else theirs if wins(theirs, ours) else None
    return PairComparison(
        ours, theirs, improvement(strata(ours), strata(theirs)), len(shared), shown
    )


def _merits(study: Study) -> Merits:
    merits: Merits = defaultdict(dict)
    for place in study.environments:
        for arm in place.arms:
            if values := arm.best.values.values():
                merits[arm.recipe][place] = [study.measure.sign * value for value in values]
    return dict(merits)


def _ends(study: Study, place: Environment) -> tuple[float, float]:
    values = [value for arm in place.arms for value in arm.best.values.values()]
    baseline = place.baseline(study.measure.metric)
    merits = [study.measure.sign * value for value in [*values, baseline] if value is not None]
    finite = [merit for merit in merits if math.isfinite(merit)] or [0]
    return min(finite), max(finite)


def _normalised(merits: Sequence[float], ends: tuple[float, float]) -> list[float]:
    """An infinite score is at an end of the scale."""
    worst, best = ends

    def scaled(merit: float) -> float:
        if math.isinf(merit):
            return float(merit > 0)
        return (merit - worst) / (best - worst) if best > worst else 0.5

    return list(map(scaled, merits))
