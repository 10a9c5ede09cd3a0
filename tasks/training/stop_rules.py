"""The rules that end training."""

from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.jobs.job import Job


def limit_reached(config: RunConfig, step: int, episodes: int, seconds: float) -> str | None:
    limits = {
        "steps": (step, config.steps),
        "episodes": (episodes, config.stop.episodes),
        "seconds": (seconds, config.stop.seconds),
    }
    return next((name for name, (used, most) in limits.items() if most and used >= most), None)


def stop_rule(job: Job) -> str | None:
    """The name of the rule that ends training at the newest checkpoint, if one does."""
    if job.checkpoint is None:
        return None
    checkpoint, target = job.checkpoint.manifest, job.config.stop.target_return
    if target is not None:
        name = job.round_name(checkpoint)
        evaluation = job.run.evaluations([name]).get(name)
        mean = evaluation.score.mean_return if evaluation else None
        if mean is not None and mean >= target:
            return "target_return"
    return limit_reached(job.config, checkpoint.step, checkpoint.episodes, checkpoint.seconds)
