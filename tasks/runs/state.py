"""A run's state, as its log stores it, and every transition of that state.

A transition is a method that returns the next state. `Run.update` commits one, and applies it
again if another process has committed first. No other module sets a field.
"""

from collections.abc import Collection, Sequence
from typing import Any, Self

from rollyard.core.errors import NonFiniteError, RollyardError, may_pass
from rollyard.tasks.config.placement import STEPS, Step
from rollyard.tasks.records.commits import File, Link, Part
from rollyard.tasks.records.manifests import Dependencies, RunManifest
from rollyard.tasks.runs.lease import NOBODY, Attempt, LeasedState, ending_text, new_id


class JobSpec(Part):
    """A job that is asked of a pool. Only the first process to claim it may work on it."""

    id: str
    pool: str
    steps: list[Step]
    actor: int | None = None
    """The index of the actor that the job runs, in place of any steps."""
    flow_run: str | None = None
    attempt: Attempt | None = None
    failures: int = 0
    """How many jobs in a row were lost before this one, if none has committed anything since."""

    @property
    def role(self) -> str:
        return "+".join(self.steps) or f"actor {self.actor}"

    @property
    def title(self) -> str:
        return f"The {self.role} job on {self.pool}"


class Round(Part):
    """A checkpoint that ended a round of training, and has no snapshot yet."""

    checkpoint: Link
    awaits: Step = "train"
    result: str | None = None
    """The key, in `results/`, of the previous step's result."""


class Extension(Part):
    """A change of `steps` on resuming."""

    at_step: int
    old_steps: int
    new_steps: int


class RunState(LeasedState):
    """One entry of a run's log."""

    code: dict[str, str]
    """Checksums of the environment's source files."""
    inputs: dict[str, str]
    """Checksums of the files that the config names."""
    inexact: list[str]
    """Why the weights may differ from those of an uninterrupted run."""
    dependencies: dict[str, Dependencies] = {}
    """The record of each environment. A run from before format 5 gains it on resuming."""
    agent_code: dict[str, str] = {}
    """Checksums of the agent's source, as far as that is not Rollyard's."""
    changes: int = 0
    """How often a dependency has changed, so that earlier scores no longer compare."""
    checkpoints: list[Link] = []
    """The checkpoints that are kept, oldest first."""
    extensions: list[Extension] = []
    rollout: Link | None = None
    stopped_by: str | None = None
    """The rule that has ended training."""
    diverged: bool = False
    """Whether the last attempt failed on a number that was not finite."""
    jobs: list[JobSpec] = []
    trainer: str | None = None
    """The attempt that actors on a pool work for, once it has reached Redis."""
    rounds: list[Round] = []
    latest: str | None = None
    """The key, in `results/`, of the newest snapshot's reference or else the prefill's."""
    bundle: File | None = None
    """The user's code, as it was sent to pools."""
    release: str | None = None
    """The parent's release of Rollyard, which the jobs must match."""

    # Queries

    @property
    def outputs(self) -> set[str]:
        """The files that the environments write."""
        return {path for known in self.dependencies.values() for path in known.outputs}

    @property
    def files(self) -> dict[str, str]:
        """The checksums of all input files."""
        found = dict(self.inputs)
        for known in self.dependencies.values():
            found |= known.checksums
        outputs = self.outputs
        return {path: checksum for path, checksum in found.items() if path not in outputs}

    @property
    def attempts(self) -> list[Attempt]:
        return [self.attempt, *(job.attempt for job in self.jobs if job.attempt)]

    @property
    def parent_steps(self) -> list[Step]:
        """The steps that no job on a pool has."""
        return [step for step in STEPS if all(step not in job.steps for job in self.jobs)]

    @property
    def unstarted(self) -> list[str]:
        """Flow runs that are submitted, and have not claimed their work."""
        waiting = (job.flow_run for job in self.jobs if not job.attempt)
        return list(filter(None, [self.queued_as, *waiting]))

    @property
    def oldest_step(self) -> int:
        """The step of the oldest checkpoint that a resume could fall back to."""
        paths = [link.path for link in [*self.checkpoints, *(r.checkpoint for r in self.rounds)]]
        return int(min(paths).removeprefix("checkpoints/").partition("-")[0]) if paths else 0

    @property
    def awaits_evaluation(self) -> bool:
        return any(round_.awaits != "snapshot" for round_ in self.rounds)

    @property
    def was_killed(self) -> bool:
        """Whether the run is recorded as live, although its processes have died."""
        if self.status == "queued" and not self.queued_as:  # it waits for its group's parent
            return not self.attempt.process_may_exist()
        return self.status == "running" and not any(a.may_be_alive() for a in self.attempts)

    def differs_only_in_config(self, other: Self) -> bool:
        return self.but(config=other.config) == other

    def round_awaiting(self, step: Step) -> Round | None:
        """Return the oldest round that waits for this step."""
        return next((round_ for round_ in self.rounds if round_.awaits == step), None)

    def job_of(self, attempt: str) -> JobSpec | None:
        """Return the job that an attempt has claimed. The parent has none."""
        return next((job for job in self.jobs if job.attempt and job.attempt.id == attempt), None)

    def has_work(self, steps: Sequence[Step]) -> bool:
        """Whether one of these steps has work ahead."""
        training = self.stopped_by is None
        ahead: dict[Step, bool] = {
            "prefill": self.latest is None,
            "train": training,
            "evaluate": training or self.awaits_evaluation,
            "snapshot": training or bool(self.rounds),
            "rollout": self.status != "completed",
        }
        return any(ahead[step] for step in steps)

    def is_due(self, job: JobSpec) -> bool:
        """Whether a job should be running. One that only rolls out waits for training to end."""
        if job.actor is not None:
            return self.trainer is not None and self.has_work(["train"])
        return self.has_work(job.steps) and (job.steps != ["rollout"] or bool(self.stopped_by))

    # Starting and resuming

    @classmethod
    def before_first_claim(cls, manifest: RunManifest) -> Self:
        """Return the state of a run that has been created, and has no log entry yet."""
        keys = {"time", "config", "code", "inputs", "inexact", "dependencies"}
        return cls(status="interrupted", attempt=NOBODY, **manifest.model_dump(include=keys))

    def resume(self, config: dict[str, Any], code: dict[str, str], inputs: dict[str, str]) -> Self:
        """Replace the config, and the checksums of the code and the input files."""
        return self.but(config=config, code=code, inputs=inputs)

    def extend(self, extension: Extension) -> Self:
        return self.but(extensions=[*self.extensions, extension])

    def track(self, dependencies: dict[str, Dependencies], agent_code: dict[str, str]) -> Self:
        """Replace the record of what the environments and the agent depend on."""
        return self.but(dependencies=dependencies, agent_code=agent_code)

    def start(self, resumed: Self, release: str, jobs: list[JobSpec], bundle: File | None) -> Self:
        """Move to the `resumed` state. Live jobs go on if nothing has changed for them."""
        state = resumed.but(release=release)
        if self.is_live and jobs and self.jobs and state == self:
            return state
        # Results hold absolute URIs, and may be lost. So finished steps record theirs again.
        return state.but(
            jobs=jobs,
            bundle=bundle,
            rounds=[Round(checkpoint=round_.checkpoint) for round_ in state.rounds],
            bad_input=False,
            diverged=False,
            **dict.fromkeys(["latest", "rollout", "stopped_by", "error", "trainer"]),
        )

    def requeue(self, owner: str, parent: Attempt) -> Self:
        """Make an unfinished member of the owner's group wait for the group's new parent."""
        if self.owner != owner or owner in self.revoked or self.status == "completed":
            return self
        if self.diverged:  # as it would again
            return self
        return self.claim(parent, owner, queued=True).but(error=None)

    def end(self, error: BaseException, message: str | None = None) -> Self:
        ended = super().end(error, message)
        return ended.but(diverged=isinstance(error, NonFiniteError)) if self.is_live else ended

    def abandon(self, owner: str, error: BaseException) -> Self:
        """End a member with its group's error, unless it has ended or has a new owner."""
        return self.end(error) if self.owner == owner else self

    # Jobs on pools

    def submit_job(self, job: JobSpec, flow_run: str | None) -> Self:
        return self._with_job(job, flow_run=flow_run)

    def claim_job(self, job_id: str, attempt: Attempt) -> Self:
        """Give the job to the attempt, unless it is claimed already or no longer needed."""
        job = next((job for job in self.jobs if job.id == job_id and not job.attempt), None)
        return self._with_job(job, attempt=attempt) if job and self.is_live else self

    def reset_failures(self, attempt: str) -> Self:
        """Give a job all its retries back, as it has committed something."""
        job = self.job_of(attempt)
        return self._with_job(job, failures=0) if job else self

    def replace_job(self, job: JobSpec, retries: int, cause: str) -> Self:
        """Ask for a new job in place of a lost one, or fail if its retries are used up."""
        if job not in self.jobs or not self.is_live or not self.is_due(job):
            return self  # the job has moved on since it was found lost
        if job.failures >= retries:
            times = f" {job.failures + 1} times in a row" if job.failures else ""
            return self.end(RollyardError(f"{job.title} was lost{times} (jobs.retries). {cause}"))
        return self._with_job(
            job, id=new_id(), flow_run=None, attempt=None, failures=job.failures + 1
        )

    def leave(self, attempt: str, error: BaseException | None) -> Self:
        """Record that an attempt has left. A job's error ends the run, unless a retry may help."""
        job, reason = self.job_of(attempt), ending_text(error)
        if not (job and job.attempt):
            return super().leave(attempt, error)
        state = self._with_job(job, attempt=job.attempt.but(ending=reason))
        if error is None or may_pass(error):
            return state
        return state.end(error, f"{job.title} failed: {reason}")

    def announce_trainer(self, attempt: str) -> Self:
        return self.but(trainer=attempt)

    def _with_job(self, job: JobSpec, /, **changes: Any) -> Self:
        return self.but(jobs=[own.but(**changes) if own.id == job.id else own for own in self.jobs])

    # The steps

    def add_checkpoint(self, checkpoint: Link, ends_round: bool, keep: int) -> Self:
        ended = [Round(checkpoint=checkpoint)] if ends_round else []
        return self.but(
            checkpoints=[*self.checkpoints, checkpoint][-keep:], rounds=[*self.rounds, *ended]
        )

    def recover(self, checkpoints: list[Link], whole: list[Link], needs_round: bool) -> Self:
        """Fall back to these checkpoints, and drop the rounds whose checkpoint is not `whole`."""
        rounds = [round_ for round_ in self.rounds if round_.checkpoint in whole]
        if needs_round and all(round_.checkpoint != checkpoints[-1] for round_ in rounds):
            rounds.append(Round(checkpoint=checkpoints[-1]))
        return self.but(checkpoints=checkpoints, rounds=rounds)

    def finish_prefill(self, result_key: str) -> Self:
        return self.but(latest=result_key)

    def advance_round(self, input_key: str | None, next_step: Step, result_key: str) -> Self:
        """Hand the oldest round that holds `input_key` on to the next step."""
        done = next((r for r in self.rounds if r.result == input_key), None)
        if done is None:  # a new trainer has found its checkpoint damaged
            return self
        moved = done.but(awaits=next_step, result=result_key)
        return self.but(rounds=[moved if r is done else r for r in self.rounds])

    def finish_round(self, input_key: str, result_key: str) -> Self:
        """Drop the round that holds `input_key`, now that it has a snapshot."""
        rounds = [round_ for round_ in self.rounds if round_.result != input_key]
        return self if rounds == self.rounds else self.but(rounds=rounds, latest=result_key)

    def stop_training(self, rule: str) -> Self:
        return self.but(stopped_by=rule)

    def complete(self, rollout: Link) -> Self:
        """Complete the run, unless it was cancelled meanwhile."""
        return self.but(status="completed", rollout=rollout) if self.is_live else self

    # Changes to what the run depends on

    def mark_inexact(self, *reasons: str) -> Self:
        return self.but(inexact=list(dict.fromkeys([*self.inexact, *reasons])))

    def outdate_scores(self) -> Self:
        """Record that the environment has changed, so that earlier scores no longer compare."""
        return self.but(changes=self.changes + 1)

    def update_dependencies(self, env_key: str, dependencies: Dependencies) -> Self:
        return self.but(dependencies=self.dependencies | {env_key: dependencies})

    def drop_inputs(self, paths: Collection[str]) -> Self:
        """Stop tracking named files that have turned out to be outputs."""
        return self.but(inputs={p: c for p, c in self.inputs.items() if p not in paths})
