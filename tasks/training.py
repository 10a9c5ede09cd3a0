"""A warm trainer with its environments, brought back from a checkpoint and saved to one."""

import collections
import logging
import time
from statistics import fmean

from rollyard.core.errors import DamagedError
from rollyard.core.protocols import Illustrates, KeepsReplay, Pause
from rollyard.envs.collector import Collector
from rollyard.envs.factory import Factory
from rollyard.envs.lanes import open_lanes
from rollyard.envs.requests import ask_each
from rollyard.tasks import probes
from rollyard.tasks.checkpoints import commit_checkpoint
from rollyard.tasks.job import Job
from rollyard.tasks.progress import Progress
from rollyard.tasks.records import metrics, pictures, replays, trees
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
from rollyard.tasks.records.record import Stored, load, write_files
from rollyard.tasks.runs import provenance

logger = logging.getLogger(__name__)


class Training:
    def __init__(self, job: Job) -> None:
        config = job.config
        self._job = job
        self._machine = provenance.machine()
        self._inexact = [config.agent.why_inexact()]
        self._rows: list[metrics.Row] = []
        self._returns: collections.deque[float] = collections.deque(maxlen=50)
        self.seconds = job.checkpoint.manifest.seconds if job.checkpoint else 0.0

        prefill = load(job.run.folder / "prefill", Prefill)
        factory = Factory.of(config.env)
        lanes = job.resources.enter_context(
            open_lanes(factory, config.env.count, job.watchdog.beat)
        )
        for spaces in ask_each(lanes, "spaces"):
            spaces.require_same(job.spaces, f"the run {job.run.name}")
        self.collector = Collector(
            lanes, config.env, job.spaces, config.seed, prefill.manifest.frames
        )
        self._trainer = config.agent.trainer(job.spaces, self.collector, config.seed, config.steps)
        if job.checkpoint:
            self._resume(job.checkpoint)
        else:
            self._start(prefill)
        self._began = self._last_update = (self.collector.step, self.seconds)

    def advance(self, pause: Pause) -> None:
        start = time.monotonic()
        learned = self._trainer.advance(pause)
        self.seconds += time.monotonic() - start
        if learned is not None:
            outcomes = self.collector.take_outcomes()
            self._returns.extend(outcome["reward"] for outcome in outcomes)
            totals = {
                "episodes": self.collector.episodes,
                "seconds": self.seconds,
                "steps_per_second": self._speed_since(self._last_update),
            }
            episode = metrics.episode_means(outcomes)
            self._rows.append(
                metrics.row(self.collector.step, episode=episode, train=learned, run=totals)
            )
            self._last_update = (self.collector.step, self.seconds)

    def progress(self) -> Progress:
        recent = fmean(self._returns) if self._returns else None
        speed = self._speed_since(self._began)
        return Progress("train", self.collector.step, self._job.config.steps, recent, speed)

    def save(self, ends_round: bool) -> Stored[Checkpoint]:
        with self._job.watchdog.saving():
            return self._save(ends_round)

    def _save(self, ends_round: bool) -> Stored[Checkpoint]:
        job, collector, trainer = self._job, self.collector, self._trainer
        state = {"trainer": trainer.state(), "experience": collector.state()}
        contents = {
            WEIGHTS: trees.pack_arrays(trainer.weights()),
            STATE: trees.pack(state),
            PROBE: probes.record(trainer.policy(), collector.observation),
            METRICS: metrics.encode_rows(self._rows),
        }
        tail = job.checkpoint.manifest.replay if job.checkpoint else None
        if isinstance(trainer, KeepsReplay):
            tail = replays.save(
                job.run.folder, job.attempt, trainer.replay, tail, job.watchdog.beat
            )
        folder = job.run.folder / "checkpoints" / f"{collector.step:012d}-{job.attempt}"
        checkpoint = Checkpoint(
            files=write_files(folder, contents),
            step=collector.step,
            episodes=collector.episodes,
            seconds=self.seconds,
            ends_round=ends_round,
            machine=self._machine,
            replay=tail,
        )
        if ends_round and isinstance(trainer, Illustrates):  # first, as a resume would not redraw
            pictures.publish(job.run.folder, checkpoint.step, trainer.pictures())
        stored = commit_checkpoint(job, folder, checkpoint, job.inexact_with(*self._inexact))
        metrics.publish(job.run.folder, checkpoint.step, self._rows)
        self._rows = []
        return stored

    def _start(self, prefill: Stored[Prefill]) -> None:
        birth = self._job.run.birth
        if birth.manifest.origin:
            self._trainer.load(trees.unpack_arrays(birth.read(WEIGHTS)), None)
        for name in prefill.manifest.chunks:
            try:
                episodes = trees.unpack(load(prefill.folder / name, Chunk).read(EPISODES))
            except DamagedError as error:
                raise DamagedError(f"{error} Nothing is trained yet: add --fresh.") from None
            for episode in episodes:
                self._trainer.prefill(episode["steps"])
                self._job.tick()

    def _resume(self, checkpoint: Stored[Checkpoint]) -> None:
        step, machine = checkpoint.manifest.step, checkpoint.manifest.machine
        logger.info("Resuming from step %s.", f"{step:,}")
        state = trees.unpack(checkpoint.read(STATE))
        self._trainer.load(trees.unpack_arrays(checkpoint.read(WEIGHTS)), state["trainer"])
        if isinstance(self._trainer, KeepsReplay):
            tail, job = checkpoint.manifest.replay, self._job
            try:
                replays.restore(job.run.folder, self._trainer.replay, tail, job.tick)
            except DamagedError as error:
                raise DamagedError(f"{error} Restore it, or add --fresh.") from None
        reasons = sorted(self.collector.load(state["experience"], self._job.tick))
        for reason in reasons:
            logger.warning("New episodes start, because %s. The run is no longer exact.", reason)
        if changed := sorted(dict(machine.items() ^ self._machine.items())):
            reasons.append(f"it resumed with a change in: {', '.join(changed)}")
        self._inexact += reasons

    def _speed_since(self, mark: tuple[int, float]) -> float:
        return (self.collector.step - mark[0]) / max(self.seconds - mark[1], 1e-9)
