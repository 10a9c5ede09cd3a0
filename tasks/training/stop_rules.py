"""The rules that end training."""

import math

from rollyard.tasks.config.run_config import RunConfig, Target
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.records.scores import Score


def limit_reached(config: RunConfig, step: int, episodes: int, seconds: float) -> str | None:
    limits = {
        "steps": (step, config.steps),
        "at_step": (step, config.stop.at_step),
        "episodes": (episodes, config.stop.episodes),
        "seconds": (seconds, config.stop.seconds),
    }
    return next((name for name, (used, most) in limits.items() if most and used >= most), None)


def stop_rule(job: Job) -> str | None:
    """The name of the rule that ends training at the newest checkpoint, if one does."""
    if job.checkpoint is None:
        return None
    checkpoint, rules = job.checkpoint.manifest, job.config.stop
    if job.config.waits_for_evaluations and (score := newest_score(job)):
        if rules.target_return is not None and _meets(
            score, "return", Target(min=rules.target_return)
        ):
            return "target_return"
        if rules.metrics and all(_meets(score, *target) for target in rules.metrics.items()):
            return "metrics"
        if rules.patience and _evaluations_since_the_best(job, checkpoint.step) >= rules.patience:
            return "patience"
    return limit_reached(job.config, checkpoint.step, checkpoint.episodes, checkpoint.seconds)


def newest_score(job: Job) -> Score | None:
    """The score of the newest checkpoint, if that has been evaluated."""
    name = job.round_name(job.checkpoint.manifest) if job.checkpoint else None
    return job.run.scores([name]).get(name) if name else None


def _meets(score: Score, metric: str, target: Target) -> bool:
    mean = score.mean(metric)
    return mean is not None and not score.is_partial(metric) and target.is_met_by(mean)


def _evaluations_since_the_best(job: Job, step: int) -> int:
    """Of equal scores, the first is the best. One without a mean is never better."""
    run, rules, conditions = job.run, job.config.evaluate, job.run.conditions()
    metric, goal = ("return", "max") if run.why_chosen_by_return() else (rules.metric, rules.goal)
    by_round: dict[int, str] = {}  # an extended run was also evaluated at its old end
    for name, evaluation in run.evaluations().items():
        if evaluation.conditions == conditions and evaluation.step <= step:
            number = evaluation.step // job.config.round_steps
            if number or evaluation.step == step:
                by_round.setdefault(-1 if evaluation.step == step else number, name)
    names = list(by_round.values())
    means = [score.mean(metric) for score in run.scores(names).values()]
    merits = [-math.inf if x is None else x if goal == "max" else -x for x in means]
    return len(merits) - 1 - merits.index(max(merits))
