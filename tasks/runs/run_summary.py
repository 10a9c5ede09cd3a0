"""`RunSummary`: a run's status and result, as commands and the Python API return them."""

import logging
from datetime import datetime
from typing import Any

from rollyard.core import display
from rollyard.core.errors import DamagedError, InputError
from rollyard.core.summary import Summary
from rollyard.infra.stores import Store, at_once
from rollyard.tasks.records.actor_batch_counts import batch_totals
from rollyard.tasks.records.caches import SUMMARY_CACHE, read_cache
from rollyard.tasks.records.commits import Record, find
from rollyard.tasks.records.manifests import Prefill, Rollout
from rollyard.tasks.records.scores import crash_text, mean_texts
from rollyard.tasks.runs.lookup import RunIndex
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)
LIST_COLUMNS = ["run", "status", "steps", "return", "env", "agent", "updated"]


class RunSummary(Summary):
    """What `rollyard.run` returns, and what `run --json` and `show --json` print."""

    run: str
    """The run's name."""
    uri: str
    """The run's folder in the store."""
    status: str
    """`queued`, `running`, `interrupted`, `cancelled`, `failed` or `completed`."""
    updated: datetime
    """The time of the run's last commit."""
    env: str
    """`env.id`."""
    agent: str
    """`agent.kind`."""
    steps: int = 0
    """The newest checkpoint's step."""
    target_steps: int
    """The config's `steps`."""
    episodes: int = 0
    """Training episodes up to the newest checkpoint."""
    stopped_by: str | None
    """The rule that ended training: `steps`, a key of `stop`, or `hook: REASON`."""
    exact: bool
    """Whether an unbroken run would have given the same weights, as far as can be told."""
    inexact_reasons: list[str]
    """The reasons why the run is not exact."""
    weights_sha256: str | None = None
    """The checksum of the newest checkpoint's weights file."""
    snapshot: str | None = None
    """The best snapshot's URI."""
    baseline_return: float | None = None
    """The mean return of the random episodes that ended during prefill."""
    mean_return: float | None = None
    """The rollout's mean return."""
    interval: tuple[float, float] | None = None
    """The 95% interval of that mean."""
    metrics: dict[str, float] = {}
    """The rollout's means of return, length and the keys in `env.metrics`."""
    reported: dict[str, int] = {}
    """How many episodes each of those means is of. Every episode has a `return`."""
    crashed: int = 0
    """The rollout's episodes that kept crashing the simulator. With any, there are no means."""
    rollout: str | None = None
    """The rollout's URI."""
    videos: list[str] = []
    """The URIs of the rollout's videos."""
    batches: dict[str, Any] | None = None
    """With actors: `sent`, `committed`, `discarded`, the `causes` of that, and `strays`."""
    error: str | None
    """What ended the last attempt, if it did not complete."""

    def complete_mean(self, metric: str) -> float | None:
        """The rollout's mean of a metric, if every episode has reported it."""
        is_complete = self.reported.get(metric) == self.reported.get("return")
        return self.metrics.get(metric) if is_complete else None

    def moved_to(self, run: Run) -> "RunSummary":
        """The same summary for a run that has since been copied, or renamed by `--fresh`."""

        def moved(uri: str | None) -> str | None:
            return uri and run.folder.uri + uri.removeprefix(self.uri)

        uris = {key: moved(getattr(self, key)) for key in ("uri", "snapshot", "rollout")}
        return self.model_copy(
            update={"run": run.name, "videos": [*map(moved, self.videos)], **uris}
        )

    def _repr_html_(self) -> str:
        return display.html_facts(facts(self))


def facts(run: RunSummary) -> list[tuple[str, str | None]]:
    """Return a summary's texts with their labels, for a terminal or a notebook."""
    exact = "yes" if run.exact else "no: " + "; ".join(run.inexact_reasons)
    cause = "a " if (run.stopped_by or "").startswith("hook") else "stop."
    rule = f", stopped by {cause}{run.stopped_by}" if run.stopped_by not in (None, "steps") else ""
    baseline = "" if run.baseline_return is None else f"; random play {run.baseline_return:.5g}"
    score = None if run.mean_return is None else display.mean(run.mean_return, run.interval)
    if run.crashed:
        score = f"unknown ({crash_text(run.crashed, run.reported['return'])})"
    return [
        ("run", run.run),
        ("status", f"{run.status} at step {run.steps:,} of {run.target_steps:,}{rule}"),
        ("error", run.error),
        ("exact", exact),
        ("batches", _batches(**run.batches) if run.batches else None),
        ("weights", run.weights_sha256),
        ("snapshot", run.snapshot),
        ("return", score and score + baseline),
        *(item for item in mean_texts(run.metrics, run.reported).items() if item[0] != "return"),
        *(("video", video) for video in run.videos),
    ]


def columns(run: RunSummary) -> list[str]:
    """Return a run's status, steps and return, for a row of a table."""
    return [run.status, f"{run.steps:,}", display.number(run.mean_return)]


def list_row(run: RunSummary) -> list[str]:
    return [run.run, *columns(run), run.env, run.agent, display.time(run.updated)]


def _batches(sent: int, committed: int, discarded: int, causes: dict[str, int], strays: int) -> str:
    why = ", ".join(f"{count:,} {cause}" for cause, count in causes.items())
    text = f"{sent:,} sent = {committed:,} committed + {discarded:,} discarded"
    return text + (f" ({why})" if why else "") + (f"; {strays:,} stray messages" if strays else "")


class CachedSummary(Record):
    """A completed run's summary. `Run.update` deletes it, so it holds without a look at the log."""

    summary: RunSummary


def summarize(run: Run) -> RunSummary:
    state = run.state
    on_time = ["it stopped on wall time"] if state.stopped_by == "seconds" else []
    inexact = state.inexact + on_time
    summary = RunSummary(
        run=run.name,
        uri=run.folder.uri,
        status="interrupted" if state.was_killed else state.status,
        updated=state.time,
        env=state.config["env"]["id"],
        agent=state.config["agent"]["kind"],
        target_steps=state.config["steps"],
        stopped_by=state.stopped_by,
        exact=not inexact,
        inexact_reasons=inexact,
        error=state.error,
    )
    for part in (_training, _baseline, _result):
        try:
            summary = summary.model_copy(update=part(run))
        except DamagedError as error:
            logger.warning("%s", error)
    return summary


def summarize_all(runs: list[Run]) -> list[RunSummary]:
    """Summarise runs, newest last. One that cannot be read is left out, with a warning."""

    def readable(run: Run) -> RunSummary | None:
        try:
            return summarize(run)
        except (DamagedError, InputError) as error:
            logger.warning("%s", error)
            return None

    return sorted(filter(None, at_once(readable, runs)), key=lambda summary: summary.updated)


def summarize_store(store: Store) -> list[RunSummary]:
    """Summarise all of a store's runs, newest last. A completed one costs one request."""
    index = RunIndex(store)
    folders = index.folders()
    caches = at_once(lambda folder: read_cache(folder, SUMMARY_CACHE, CachedSummary), folders)
    cached = {folder.name: cache for folder, cache in zip(folders, caches, strict=True) if cache}
    runs = index.all(known=cached)
    summaries = [c.summary.moved_to(run) for run in runs if (c := cached.get(run.folder.name))]
    summaries += summarize_all([run for run in runs if run.folder.name not in cached])
    return sorted(summaries, key=lambda summary: summary.updated)


def cache_summary(run: Run, summary: RunSummary) -> None:
    """Store the summary of the completed state that `run` last read."""
    state = run.state
    run.folder.write(SUMMARY_CACHE, CachedSummary(summary=summary).encode())
    if run.refresh() is not state:  # it has been resumed meanwhile
        run.folder.delete(SUMMARY_CACHE)


def _training(run: Run) -> dict[str, object]:
    if not (newest := run.newest_checkpoint()):
        return {}
    return {
        "steps": newest.step,
        "episodes": newest.episodes,
        "weights_sha256": newest.weights_sha256,
        "batches": newest.batches and batch_totals(run.folder, newest.batches).model_dump(),
    }


def _baseline(run: Run) -> dict[str, object]:
    prefill = find(run.folder / "prefill", Prefill)
    return {"baseline_return": prefill.manifest.baseline.mean_return} if prefill else {}


def _result(run: Run) -> dict[str, object]:
    snapshots = run.folder / "snapshots"
    if not run.state.rollout:
        return {"snapshot": next(((snapshots / name).uri for name in run.ranking()), None)}
    stored = run.follow(run.state.rollout, Rollout)
    rollout = stored.manifest
    return {
        "snapshot": (snapshots / rollout.snapshot).uri,
        "mean_return": rollout.score.mean_return,
        "interval": rollout.score.interval,
        "metrics": rollout.score.means(),
        "reported": rollout.score.reported,
        "crashed": len(rollout.score.crashed),
        "rollout": stored.folder.uri,
        "videos": [(stored.folder / path).uri for path in rollout.videos],
    }
