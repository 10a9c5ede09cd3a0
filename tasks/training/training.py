"""A warm trainer with its environments, brought back from a checkpoint and saved to one."""

import collections
import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from rollyard.core.errors import DamagedError, RollyardError
from rollyard.core.protocols import (
    Arrays,
    Illustrates,
    KeepsReplay,
    Outcome,
    PausesInBursts,
    State,
    TakesDemonstrations,
)
from rollyard.envs.collector import take_accesses
from rollyard.envs.vec_env import RESTARTED
from rollyard.envs.vec_env.single_instance import OpenedOnDemand
from rollyard.tasks.dependencies import provenance
from rollyard.tasks.dependencies.change_monitor import Monitor
from rollyard.tasks.dependencies.env_dependencies import UNREPEATABLE
from rollyard.tasks.distributed.actors.trainer_setup import open_actors
from rollyard.tasks.evaluation import action_check
from rollyard.tasks.jobs.context import Replicated
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.records import array_trees, metrics, replay_chunks
from rollyard.tasks.records.commits import Stored, load, write_files
from rollyard.tasks.records.heartbeats import Progress
from rollyard.tasks.records.manifests import (
    EPISODES,
    METRICS,
    PROBE,
    STATE,
    WEIGHTS,
    Checkpoint,
    Chunk,
    Prefill,
)
from rollyard.tasks.records.score_ranges import UNKNOWN_ENV, ScoreRanges, TrainingRanges, env_key
from rollyard.tasks.records.scores import Score
from rollyard.tasks.training.checkpoints import commit_checkpoint
from rollyard.tasks.training.demonstrations import require_room
from rollyard.tasks.training.hook_events import TrainingHooks
from rollyard.tasks.training.rank_trainer import RankTrainer

logger = logging.getLogger(__name__)


class Training:
    def __init__(self, job: Job) -> None:
        self._job = job
        actors = job.config.train.actors.count
        self._machine = provenance.machine(job.communicator.size, actors)
        self._machine |= provenance.encoder_facts(job.config.agent, job.spaces)
        self._versions = job.warm(Monitor).versions()
        self._rows: list[metrics.Row] = []
        self._returns: collections.deque[float] = collections.deque(maxlen=50)
        self._env_key, self._seen = env_key(job.config.env), TrainingRanges()
        self.seconds = job.checkpoint.manifest.seconds if job.checkpoint else 0.0

        prefill = load(job.run.folder / "prefill", Prefill)
        frames = prefill.manifest.frames
        self._batch_counts = job.checkpoint.manifest.batches if job.checkpoint else None
        self._actors = open_actors(job, frames, self._batch_counts) if actors else None
        self._ranks = Replicated(job, RankTrainer, job.run.name, frames, self._actors)
        self.collector, self.trainer = self._ranks.own.collector, self._ranks.own.trainer
        self._bursting = self.trainer if isinstance(self.trainer, PausesInBursts) else None
        if self._actors:
            self._actors.weights = self.trainer.weights
        self._inexact = [job.config.agent.why_inexact()]
        self.hooks = TrainingHooks(job, frames, self._call_envs)
        if job.checkpoint:
            self._resume(job.checkpoint, prefill)
        else:
            self._start(prefill)
        self._began = self._last_update = (self.collector.step, self.seconds)
        self._has_updated = False
        self._advance_began = 0.0
        self._closed_at: Stored[Checkpoint] | None = None
        """The checkpoint at which `env.single_instance` had the environment closed."""

    @property
    def burst_updates(self) -> int:
        return self._bursting.burst_updates if self._bursting else 0

    def before_round(self) -> str | None:
        """Call this before each round of a run with hooks. Returns why training has to end."""
        self._reopen_envs()
        return self.hooks.before_round()

    def before_advance(self) -> None:
        """Call this before each `trainer.advance`, and `after_advance` after it."""
        self._reopen_envs()
        self._advance_began = time.monotonic()
        self._ranks.start_followers(RankTrainer.follow_advance)

    def after_advance(self, update_metrics: dict[str, float] | None) -> None:
        """Takes what `trainer.advance` has returned: None if it paused before an update."""
        outcomes = [] if update_metrics is None else self.collector.take_outcomes()
        self._ranks.await_followers()
        self.seconds += time.monotonic() - self._advance_began
        if update_metrics is None:
            return
        self._returns.extend(outcome["reward"] for outcome in outcomes)
        self._note_outcomes(outcomes)
        totals = {
            "episodes": self.collector.episodes,
            "seconds": self.seconds,
            "steps_per_second": self._speed_since(self._last_update),
        }
        if dropped := getattr(self.collector, "dropped", 0):
            totals["dropped_episodes"] = dropped
        score = Score.of_outcomes(outcomes, self._job.config.env.metrics)
        groups = metrics.score_groups("episode", score) | {"train": update_metrics, "run": totals}
        if self._actors:
            groups |= self._actors.take_metrics(self.seconds - self._last_update[1])
        self._rows.append(self.hooks.after_update(metrics.row(self.collector.step, **groups)))
        self._last_update = (self.collector.step, self.seconds)
        if not self._has_updated:  # the first update compiles, so it says little of the time left
            self._began, self._has_updated = self._last_update, True

    def progress(self) -> Progress:
        recent = fmean(self._returns) if self._returns else None
        speed = self._speed_since(self._began)
        return Progress("train", self.collector.step, self._job.config.steps, recent, speed)

    def save(self, ends_round: bool) -> Stored[Checkpoint]:
        with self._job.watchdog.saving():
            stored = self._save(ends_round)
        if ends_round and self._job.config.env.single_instance:
            self._closed_at = stored
            OpenedOnDemand.close_any()
        return stored

    def _save(self, ends_round: bool) -> Stored[Checkpoint]:
        job, collector, trainer = self._job, self.collector, self.trainer
        if job.communicator.size > 1 and len(set(self._ranks.call(RankTrainer.weights_sha256))) > 1:
            raise RollyardError(
                f"The ranks' weights differ at step {collector.step:,}. Give every host the same "
                "libraries, and the same kind of CPU."
            )
        state = self._ranks.call(RankTrainer.state)[0]
        state["hooks"] = self.hooks.state()
        accesses = take_accesses(state["experience"])
        if any(env.get("draws_unseeded") for env in state["experience"].get("lanes", ())):
            self._inexact.append(UNREPEATABLE)
        if any(env.get("restarts") for env in state["experience"].get("lanes", ())):
            self._inexact.append(RESTARTED)
        self._note_outcomes(state["experience"].get("outcomes", []))  # ended since the last update
        contents: dict[str, bytes | Arrays] = {
            WEIGHTS: trainer.weights(),
            STATE: array_trees.flattened(state),
            PROBE: action_check.record(trainer.policy(), collector.observation),
            METRICS: metrics.encode_rows(self._rows),
        }
        tail = job.checkpoint.manifest.replay if job.checkpoint else None
        if isinstance(trainer, KeepsReplay):
            beat = job.watchdog.beat
            tail = replay_chunks.save(job.run.folder, job.attempt, trainer.replay, tail, beat)
        folder = job.run.folder / "checkpoints" / f"{collector.step:012d}-{job.attempt}"
        if (last := job.checkpoint) and last.manifest.step == collector.step:
            # A hook has stopped training, or a burst goes on. Either name sorts after the last.
            in_burst = f"{collector.step:012d}-u{self.burst_updates:09d}"
            name = last.folder.name if ends_round else in_burst
            folder = job.run.folder / "checkpoints" / f"{name}-{job.attempt}"
            self._rows[:0] = metrics.decode_rows(last.read(METRICS))
            contents[METRICS] = metrics.encode_rows(self._rows)
        checkpoint = Checkpoint(
            files=write_files(folder, contents),
            step=collector.step,
            episodes=collector.episodes,
            seconds=self.seconds,
            ends_round=ends_round,
            machine=self._machine,
            versions=job.warm(Monitor).versions(accesses),
            replay=tail,
            batches=self._actors.batch_counts if self._actors else self._batch_counts,
            training=self._seen,
        )
        if ends_round and isinstance(trainer, Illustrates):  # first, as a resume would not redraw
            metrics.publish_pictures(job.run.folder, checkpoint.step, trainer.pictures())
        reasons = [
            *self._inexact,
            *self.hooks.inexact,
            *(self._actors.inexact if self._actors else []),
        ]
        inexact = list(filter(None, reasons))
        stored = commit_checkpoint(job, folder, checkpoint, inexact, accesses)
        metrics.publish(job.run.folder, checkpoint.step, self._rows)
        self._rows = []
        return stored

    def _start(self, prefill: Stored[Prefill]) -> None:
        birth = self._job.run.stored_manifest
        if birth.manifest.origin:
            self._ranks.call(RankTrainer.load, birth.arrays(WEIGHTS), None)
        self._note(ScoreRanges.of(self._env_key, prefill.manifest.baseline.columns()))
        remedy = "Nothing is trained yet: add --fresh."
        self._require_room(prefill, remedy)
        for name in prefill.manifest.chunks:
            episodes = self._hand_over(prefill, name, remedy)
            if any("crashed" in episode for episode in episodes):  # others took their place
                self._inexact.append(RESTARTED)
            imported = [e["steps"]["reward"].sum() for e in episodes if "outcome" not in e]
            self._note(ScoreRanges.of(UNKNOWN_ENV, {"return": imported}))
            if name in prefill.manifest.demonstrations:
                self._note_outcomes([e["outcome"] for e in episodes if not e.get("capped", True)])
        self._ranks.call(RankTrainer.imitate)

    def _require_room(self, prefill: Stored[Prefill], remedy: str) -> None:
        with _advising(remedy):
            shown = [load(prefill.folder / name, Chunk) for name in prefill.manifest.demonstrations]
        require_room(self._job.config, self._job.spaces, sum(x.manifest.frames for x in shown))

    def _hand_over(self, prefill: Stored[Prefill], chunk: str, remedy: str) -> list[State]:
        """Give the trainer the episodes of a chunk of the prefill, and return them."""
        with _advising(remedy):
            packed = load(prefill.folder / chunk, Chunk).read(EPISODES)
        episodes: list[State] = array_trees.unpack(packed)
        self._ranks.call(RankTrainer.prefill, episodes, chunk in prefill.manifest.demonstrations)
        return episodes

    def _resume(self, checkpoint: Stored[Checkpoint], prefill: Stored[Prefill]) -> None:
        step, machine = checkpoint.manifest.step, checkpoint.manifest.machine
        logger.info("Resuming from step %s.", f"{step:,}")
        self._seen = checkpoint.manifest.training or TrainingRanges(since_step=step)
        state = array_trees.nested(checkpoint.arrays(STATE))
        weights = checkpoint.arrays(WEIGHTS)
        self._ranks.call(RankTrainer.load, weights, state["trainer"])
        remedy = "Restore it, or add --fresh."
        if isinstance(self.trainer, KeepsReplay):
            tail, job = checkpoint.manifest.replay, self._job
            with _advising(remedy):
                replay_chunks.restore(job.run.folder, self.trainer.replay, tail, job.tick)
        if isinstance(self.trainer, TakesDemonstrations) and self.trainer.keeps_demonstrations:
            self._require_room(prefill, remedy)
            for name in prefill.manifest.demonstrations:
                self._hand_over(prefill, name, remedy)
        self.hooks.load(state.get("hooks"))
        self._restore_episodes(state["experience"])
        changed = sorted(dict(machine.items() ^ self._machine.items()))
        versions = provenance.differing_in_common(checkpoint.manifest.versions, self._versions)
        if changed := list(dict.fromkeys(changed + versions)):
            self._inexact.append(f"it resumed with a change in: {', '.join(changed)}")

    def _call_envs(self, method: str, arguments: Sequence[Any]) -> list[Any] | None:
        by_rank = self._ranks.call(RankTrainer.call_envs, method, arguments)
        return None if by_rank[0] is None else [x for results in by_rank for x in results or []]

    def _reopen_envs(self) -> None:
        if checkpoint := self._closed_at:
            self._closed_at = None
            self._restore_episodes(array_trees.nested(checkpoint.arrays(STATE))["experience"])

    def _restore_episodes(self, experience: State) -> None:
        by_rank = self._ranks.call(RankTrainer.restore_episodes, experience, self.hooks.calls)
        for reason in sorted(set().union(*by_rank) - set(self._inexact)):
            logger.warning("New episodes start, because %s. The run is no longer exact.", reason)
            self._inexact.append(reason)

    def _note_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        if outcomes:
            self._note(ScoreRanges.of(self._env_key, Score.of_outcomes(outcomes).columns()))

    def _note(self, extremes: ScoreRanges) -> None:
        self._seen = self._seen.but(extremes=self._seen.extremes.including(extremes))

    def _speed_since(self, mark: tuple[int, float]) -> float:
        return (self.collector.step - mark[0]) / max(self.seconds - mark[1], 1e-9)


@contextlib.contextmanager
def _advising(remedy: str) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise DamagedError(f"{error} {remedy}") from None
