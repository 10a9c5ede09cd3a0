"""The sections "Scores" and "Probability of improvement": recipes against each other."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from rollyard.tasks.reports.charts import Axis
from rollyard.tasks.reports.report_data import Environment, Recipe, Report
from rollyard.tasks.reports.statistics import Estimate, improvement, interquartile_mean, is_better

MOST_COMPARED = 8
SignedScores: TypeAlias = dict[Recipe, dict[Environment, list[float]]]
"""The best snapshots' scores, signed so that more is better."""


class PairComparison(NamedTuple):
    ours: Recipe
    theirs: Recipe
    probability: Estimate
    """The probability that a run of ours beats one of theirs."""
    environments: int
    """How many environments have scores of both recipes."""
    winner: Recipe | None
    """The better recipe, if the seeds show one."""

    def reversed(self) -> "PairComparison":
        value, interval = self.probability
        probability = Estimate(1 - value, interval and (1 - interval[1], 1 - interval[0]))
        return PairComparison(self.theirs, self.ours, probability, self.environments, self.winner)


class OverallScore(NamedTuple):
    """A recipe's normalised score over all environments."""

    recipe: Recipe
    scores: list[float]
    """Each run's score, from 0 for its environment's worst run or random play to 1 for the best."""
    estimate: Estimate
    runs: int
    """The number of its runs, with or without a score."""


def pair_comparisons(report: Report) -> list[PairComparison]:
    """Compares each pair of the leading recipes that has an environment in common."""
    scores = _signed_scores(report)
    pairs = _pairs(report, scores)
    leading = sorted({*itertools.chain(*pairs)}, key=lambda recipe: recipe.rank)[:MOST_COMPARED]
    return [_compare(*pair, scores, len(pairs)) for pair in pairs if {*pair} <= {*leading}]


def winner(report: Report) -> Recipe | None:
    """The recipe that the seeds show to be better than each of the others, if there is one."""
    scores = _signed_scores(report)
    pairs = _pairs(report, scores)
    for recipe in report.recipes[:MOST_COMPARED]:
        own = [pair for pair in pairs if recipe in pair]
        meets_all = 0 < len(own) == len(report.recipes) - 1
        if meets_all and all(_compare(*p, scores, len(pairs)).winner is recipe for p in own):
            return recipe
    return None


def winner_text(report: Report) -> str | None:
    """A sentence on the winner, or None if no two recipes can be compared."""
    if best := winner(report):
        return f"The seeds show that {best.label} is the best recipe."
    if _pairs(report, _signed_scores(report)):
        return "The seeds do not show which recipe is the best: the order may be luck."
    return None


def overall(report: Report) -> list[OverallScore]:
    """The recipes that have scores in every one of several environments, best first."""
    if len(report.environments) < 2:
        return []
    scores, found = _signed_scores(report), []
    for recipe, own in scores.items():
        if len(own) == len(report.environments):
            strata = [_normalised(values, _score_range(report, env)) for env, values in own.items()]
            runs = sum(len(arm.seeds) for arm in report.arms if arm.recipe is recipe)
            if estimate := interquartile_mean(strata):
                found.append(OverallScore(recipe, [*itertools.chain(*strata)], estimate, runs))
    return sorted(found, key=lambda row: -row.estimate.value)


def score_axis(env: Environment, metric: str) -> Axis:
    """An axis for the seeds' scores, their intervals and random play."""
    samples = [sample for arm in env.arms for sample in (arm.best, arm.last)]
    values = [value for sample in samples for value in sample.values.values()]
    values += [end for s in samples if s.estimate for end in s.estimate.interval or ()]
    return Axis.over([env.baseline(metric), *values], parts=4).padded()


def _pairs(report: Report, scores: SignedScores) -> list[tuple[Recipe, Recipe]]:
    scored = [recipe for recipe in report.recipes if recipe in scores]
    return [(a, b) for a, b in itertools.combinations(scored, 2) if scores[a].keys() & scores[b]]


def _compare(ours: Recipe, theirs: Recipe, scores: SignedScores, pairs: int) -> PairComparison:
    shared = [env for env in scores[ours] if env in scores[theirs]]

    def strata(recipe: Recipe) -> list[list[float]]:
        return [scores[recipe][env] for env in shared]

    def wins(recipe: Recipe, other: Recipe) -> bool:
        """A recipe has to win even if its seeds without a score count as the worst of all."""
        seeds = [len(arm.seeds) for env in shared for arm in env.arms if arm.recipe is recipe]
        own = [x + [-math.inf] * (n - len(x)) for x, n in zip(strata(recipe), seeds, strict=True)]
        return all(is_better(x, strata(other), pairs) for x in (strata(recipe), own))

    shown = ours if wins(ours, theirs) else theirs if wins(theirs, ours) else None
    probability = improvement(strata(ours), strata(theirs))
    return PairComparison(ours, theirs, probability, len(shared), shown)


def _signed_scores(report: Report) -> SignedScores:
    signed: SignedScores = defaultdict(dict)
    for env in report.environments:
        for arm in env.arms:
            if values := arm.best.values.values():
                signed[arm.recipe][env] = [report.objective.sign * value for value in values]
    return dict(signed)


def _score_range(report: Report, env: Environment) -> tuple[float, float]:
    values = [value for arm in env.arms for value in arm.best.values.values()]
    baseline = env.baseline(report.objective.metric)
    signed = [report.objective.sign * value for value in [*values, baseline] if value is not None]
    finite = [score for score in signed if math.isfinite(score)] or [0]
    return min(finite), max(finite)


def _normalised(signed: Sequence[float], ends: tuple[float, float]) -> list[float]:
    """Scales scores from 0 to 1. An infinite score is at an end of the scale."""
    worst, best = ends

    def scaled(score: float) -> float:
        if math.isinf(score):
            return float(score > 0)
        return (score - worst) / (best - worst) if best > worst else 0.5

    return list(map(scaled, signed))
