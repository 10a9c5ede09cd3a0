"""When a run's hooks are called, so that a resumed run calls them as an unbroken one does."""

from rollyard.core.protocols import State
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.records import metrics
from rollyard.tasks.records.commits import digest
from rollyard.tasks.training.hooks import CallEnvs, Hooks
from rollyard.tasks.training.stop_rules import newest_score, stop_rule


class TrainingHooks(Hooks):
    def __init__(self, job: Job, first_step: int, call_envs: CallEnvs) -> None:
        super().__init__(job.config.train.hooks, call_envs)
        self._job = job
        self._evaluated_at = first_step
        self._unseen: metrics.Row | None = None  # the row of an update after which a hook raised

    def after_update(self, row: metrics.Row) -> metrics.Row:
        """Returns the row with what the hooks have recorded."""
        if not self.has("after_update"):
            return row
        self._unseen = row
        row = row | self.call("after_update", row)
        self._unseen = None
        return row

    def before_round(self) -> str | None:
        """Calls the hooks that are due at the newest checkpoint. Returns why to stop, if at all."""
        job = self._job
        if job.checkpoint is None:
            return None
        step, every = job.checkpoint.manifest.step, job.config.round_steps
        if self._unseen:
            metrics.publish(job.run.folder, step, [self.after_update(self._unseen)], "_update")
        rule = self.stop_reason or stop_rule(job)
        # A run that is extended was also evaluated at its old end, and an unbroken one is not.
        is_due = rule or step // every > self._evaluated_at // every
        if is_due and (score := newest_score(job)):
            row = metrics.row(step, **metrics.score_groups("evaluation", score))
            if recorded := self.call("after_evaluation", row):
                metrics.publish(job.run.folder, step, [metrics.row(step) | recorded], "_hooks")
            self._evaluated_at = step
        return rule or self.stop_reason

    def state(self) -> State:
        own = {"evaluated_at": self._evaluated_at, "unseen": self._unseen, "rules": self._rules()}
        return super().state() | own

    def load(self, state: State | None) -> None:
        """An earlier release saved none."""
        if state:
            super().load(state)
            self._evaluated_at, self._unseen = state["evaluated_at"], state["unseen"]
            if state["rules"] != self._rules():
                self._note_inexact("its hooks follow evaluations, whose settings have changed")

    def _rules(self) -> str | None:
        job = self._job
        if not self.has("after_evaluation"):
            return None
        return digest([job.config.round_steps, job.config.evaluate.episodes, job.run.conditions()])
