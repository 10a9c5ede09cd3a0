"""`rollyard gc`: removing the files that nothing refers to. Only Rollyard's own are touched."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta

from rollyard.core.errors import DamagedError, InputError
from rollyard.infra.stores import Listed, Store
from rollyard.tasks.records import manifests, replay_chunks
from rollyard.tasks.records.commits import Manifest, find, now
from rollyard.tasks.records.model_registry import MODELS
from rollyard.tasks.runs.run import Run

_PART = re.compile(r"(.*/)?\.[0-9a-f]{32}\.part")
_PROBE = re.compile(r"_probe-[0-9a-f]{32}")
# Only a run's jobs write in these folders, and its log says whether any is alive. Elsewhere a
# command may write before any log names it, so only a file's age shows that its writer has died.
_WRITTEN_BY_JOBS = re.compile(
    "(checkpoints|evaluations|metrics|prefill|pulses|replay|rollouts|snapshots)/"
)
_STARTING_HOURS = 1
_TAG = r"\d{12}-[0-9a-f]{8}"
_ATTEMPT = "[0-9a-f]{12}"
# For each kind of file that can be left over: its path, with the folder whose manifest may name it.
_DISPOSABLE = re.compile(
    rf"(checkpoints/\d{{12}}(?:-u\d{{9}})?(?:-{_ATTEMPT})+)/\w+\.(?:safetensors|jsonl|json)"
    rf"|(prefill/(?:imported-)?\d{{9}})/{_ATTEMPT}/episodes\.safetensors"
    rf"|(snapshots/{_TAG})/\w+\.(?:safetensors|onnx)"
    rf"|(evaluations/{_TAG})/{_ATTEMPT}/\w+\.safetensors"
    rf"|(rollouts/{_TAG})/{_ATTEMPT}/(?:episode-\d+\.npz|video-\d+\.mp4)"
    rf"|(rollouts/{_TAG})/{_ATTEMPT}/(?:episodes|steps(?:-\d+)?)\.csv"
    rf"|(replay/\d{{12}}-{_ATTEMPT})/\w+\.(?:safetensors|json)"
    rf"|(code)/[0-9a-f]{{64}}\.zip"
    rf"|(pulses)/{_ATTEMPT}\.json"
)
_KINDS: dict[str, type[Manifest]] = {
    "prefill": manifests.Chunk,
    "evaluations": manifests.Evaluation,
    "snapshots": manifests.Snapshot,
    "rollouts": manifests.Rollout,
}


@dataclass
class Collected:
    """What a garbage collection has removed and skipped."""

    removed: list[str] = field(default_factory=list)
    """The URIs of the removed files or, in a dry run, of those that would be removed."""
    bytes: int = 0
    skipped: dict[str, str] = field(default_factory=dict)
    """Runs that were left alone, with the reason."""


def collect(store: Store, runs: list[Run], hours: float, dry_run: bool) -> Collected:
    """Remove unreferenced files older than `hours`. A starting command's stay for an hour."""
    collected, started = Collected(), time.time()

    def remove(folder: Store, file: Listed, is_by_a_job: bool = False) -> None:
        if started - file.time >= 3600 * (hours if is_by_a_job else max(hours, _STARTING_HOURS)):
            if not dry_run:
                folder.delete(file.key)
            collected.removed.append(f"{folder.uri.rstrip('/')}/{file.key}")
            collected.bytes += file.size

    for file in store.files(recursive=False):
        if _PROBE.fullmatch(file.key) or _PART.fullmatch(file.key):
            remove(store, file)
    # A promotion may be about to commit any other file there, however old.
    for file in (store / MODELS).files():
        if _PART.fullmatch(file.key):
            remove(store / MODELS, file)
    for file in (store / manifests.PLAYED_BY_COMMANDS).files():
        remove(store / manifests.PLAYED_BY_COMMANDS, file)
    skipped = collected.skipped
    for run in runs:
        try:
            state = run.state
            if run.log.slots():
                run.log.read(max(run.log.slots()))  # a damaged head may have named more
            if state.is_live:
                skipped[run.name] = f"It is {state.status}. If it has died, cancel it first."
                continue
            is_recent = now() - state.time < timedelta(hours=1) and state.status != "completed"
            if is_recent and any(attempt.may_be_alive() for attempt in state.attempts):
                skipped[run.name] = "It has ended, but a job may still be saving."
                continue
            for file in list(_unreferenced(run)):
                run.refresh()
                if run.state is not state and run.log.head:
                    skipped[run.name] = "It has just been resumed."
                    break
                remove(run.folder, file, is_by_a_job=bool(_WRITTEN_BY_JOBS.match(file.key)))
        except (DamagedError, InputError) as error:
            skipped[run.name] = str(error)
    return collected


def _unreferenced(run: Run) -> Iterator[Listed]:
    state, files = run.state, run.folder.files()
    links = [*state.checkpoints, *(round_.checkpoint for round_ in state.rounds), state.rollout]
    folders = {link.path for link in links if link}
    if prefill := find(run.folder / "prefill", manifests.Prefill):
        folders |= {f"prefill/{chunk}" for chunk in prefill.manifest.chunks}
    if (run.folder / "replay").names():
        for link in state.checkpoints:
            tail = run.follow(link, manifests.Checkpoint).manifest.replay
            folders |= {run.link(chunk).path for chunk in replay_chunks.chunks(run.folder, tail)}
    kept = {state.bundle.path} if state.bundle else set()
    committed = set()
    for file in files:
        folder, _, name = file.key.rpartition("/")
        kind = _KINDS.get(folder.partition("/")[0]) if folder.count("/") == 1 else None
        if kind and name == kind.filename and (stored := find(run.folder / folder, kind)):
            committed.add(folder)
            kept |= {f"{folder}/{named.path}" for named in stored.manifest.files.values()}
            if isinstance(stored.manifest, manifests.Rollout):
                folders.add(f"snapshots/{stored.manifest.snapshot}")
    # A manifest decides for its folder. If one is named but missing, the whole folder is kept.
    if (run.folder / manifests.PLAYED_FOLDER / "rollout").files():  # a rerun goes on from these
        folders |= {f"rollouts/{name}" for name in (run.folder / "rollouts").names()}
    whole_folders = folders - committed
    for file in files:
        if found := _DISPOSABLE.fullmatch(file.key):
            if file.key not in kept and found[found.lastindex or 0] not in whole_folders:
                yield file
        elif _PART.fullmatch(file.key):
            yield file
