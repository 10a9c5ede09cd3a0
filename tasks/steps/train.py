"""Train: one round, from the newest good checkpoint."""

import math
import time

from rollyard.core.errors import HookError
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.jobs.progress import report
from rollyard.tasks.records.commits import Ref
from rollyard.tasks.records.manifests import Checkpoint
from rollyard.tasks.training.stop_rules import limit_reached, stop_rule
from rollyard.tasks.training.training import Training

_REPORT_SECONDS = 0.25


def train(job: Job, after: Ref) -> Ref:
    """Trains one round, and returns the checkpoint that ends it. `after` only orders the steps."""
    if trained := job.run.state.round_awaiting("train"):  # an earlier attempt did not hand it on
        return job.run.follow(trained.checkpoint, Checkpoint).ref

    training = job.warm(Training)
    config, collector = job.config, training.collector
    if config.train.hooks and (rule := training.before_round()):
        return _stop(job, training, rule)
    end = min((collector.step // config.round_steps + 1) * config.round_steps, config.steps)
    end = min(end, config.stop.at_step or end)
    episodes_due = _episodes_due(config, collector.episodes)
    saved_step, saved_seconds = collector.step, training.seconds
    saved_updates = training.burst_updates

    def pause() -> bool:
        job.beat()
        if job.must_stop():
            return True
        # At least one step or update between checkpoints, however short their interval.
        if collector.step == saved_step:
            return training.burst_updates > saved_updates and time.monotonic() > until
        return (
            collector.step >= end or collector.episodes >= episodes_due or time.monotonic() > until
        )

    while True:
        collector.goal = (end, episodes_due)
        due = saved_seconds + config.train.checkpoint_seconds
        until = time.monotonic() + min(_REPORT_SECONDS, due - training.seconds)
        training.before_advance()
        update_metrics = training.trainer.advance(pause)
        try:
            training.after_advance(update_metrics)
        except HookError:
            if collector.step > saved_step and training.hooks.is_savable:
                training.save(ends_round=collector.step >= end)
            raise
        report(training.progress())
        if training.hooks.stop_reason:
            return training.save(ends_round=True).ref
        limit = limit_reached(config, collector.step, collector.episodes, training.seconds)
        is_over = collector.step >= end or limit
        if collector.step > saved_step and is_over:
            return training.save(ends_round=True).ref
        has_news = (collector.step, training.burst_updates) > (saved_step, saved_updates)
        is_due = training.seconds >= due or collector.episodes >= episodes_due
        if has_news and (is_due or job.must_stop()):
            training.save(ends_round=False)
            saved_step, saved_seconds = collector.step, training.seconds
            saved_updates, has_news = training.burst_updates, False
            episodes_due = _episodes_due(config, collector.episodes)
        if is_over or not has_news:  # a signal is obeyed only when nothing could be saved
            job.tick()


def _stop(job: Job, training: Training, rule: str) -> Ref:
    """Ends training at the newest checkpoint, once that has had its round."""
    assert job.checkpoint
    if not job.checkpoint.manifest.ends_round and not stop_rule(job):
        return training.save(ends_round=True).ref
    job.record(lambda state: state.mark_inexact(*training.hooks.inexact).stop_training(rule))
    return job.checkpoint.ref


def _episodes_due(config: RunConfig, saved: int) -> float:
    """Returns the count of episodes that calls for the next checkpoint."""
    every = config.train.checkpoint_episodes
    next_multiple = (saved // every + 1) * every if every else math.inf
    return min(next_multiple, config.stop.episodes or math.inf)
