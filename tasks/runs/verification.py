"""`rollyard verify`: reading all that a run has committed, and checking its checksums."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rollyard.core.errors import DamagedError
from rollyard.infra.stores import Store
from rollyard.tasks.records import manifests, replay_chunks
from rollyard.tasks.records.commits import File, Manifest, Stored, check_file, find, load
from rollyard.tasks.runs.run import Run

_MOST_PASSES = 8


@dataclass
class Findings:
    """How many files were checked, and the damage that was found."""

    files: int = 0
    problems: list[str] = field(default_factory=list)
    whole: set[tuple[str, File]] = field(default_factory=set, repr=False)
    """Files that have matched their checksums, with their folders' URIs. None is read twice."""

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        self.files += 1
        try:
            yield
        except DamagedError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))

    def check_file(self, folder: Store, file: File) -> None:
        with self.checking():
            if (folder.uri, file) not in self.whole:
                check_file(folder, file)
                self.whole.add((folder.uri, file))

    def check_files(self, stored: Stored[Any] | None) -> None:
        if stored:
            for file in stored.manifest.files.values():
                self.check_file(stored.folder, file)

    def check_folders(self, parent: Store, kind: type[Manifest]) -> None:
        """Check each committed folder. One without a manifest is an upload that was cut short."""
        for name in parent.names():
            with self.checking():
                self.check_files(find(parent / name, kind))


def verify(run: Run) -> Findings:
    """Check a run, which may be live, and so may remove old files while they are read.

    A run stops naming a file before it removes the file. So only a problem that a second pass finds
    again, from the log and the manifests as they are then, is damage.
    """
    permanent = _check_permanent(run)
    seen: list[str] = []
    for _ in range(_MOST_PASSES):
        retained = _check_retained(run, permanent.whole)
        damage = [problem for problem in retained.problems if problem in seen]
        if damage == retained.problems:
            break
        seen = retained.problems
    return Findings(permanent.files + retained.files, [*dict.fromkeys(permanent.problems + damage)])


def _check_permanent(run: Run) -> Findings:
    """Check the files that retention never removes."""
    findings = Findings()
    with findings.checking():
        findings.check_files(run.stored_manifest)
    for slot in range(max(run.log.slots(), default=-1) + 1):
        with findings.checking():
            run.log.read(slot)
    with findings.checking():
        if prefill := find(run.folder / "prefill", manifests.Prefill):
            for chunk in prefill.manifest.chunks:
                with findings.checking():
                    findings.check_files(load(prefill.folder / chunk, manifests.Chunk))
    findings.check_folders(run.folder / "evaluations", manifests.Evaluation)
    findings.check_folders(run.folder / "rollouts", manifests.Rollout)
    for file in (copies := run.folder / manifests.INPUTS_FOLDER).files():
        if found := re.fullmatch(r"([0-9a-f]{64})/[^.].*", file.key):
            findings.check_file(copies, File(path=file.key, sha256=found[1], size=file.size))
    if head := run.log.head:
        recordings = [known.recording for known in head.dependencies.values()]
        for kept in filter(None, [head.bundle, *recordings]):
            findings.check_file(run.folder, kept)
    return findings


def _check_retained(run: Run, whole: set[tuple[str, File]]) -> Findings:
    """Check the checkpoints, replay chunks and snapshots that the run keeps now."""
    findings = Findings(whole=whole)
    run.refresh()
    if head := run.log.head:
        # All manifests before any file, as those are quick to read and lead to the replay.
        checkpoints = {}
        for link in dict.fromkeys([*head.checkpoints, *(r.checkpoint for r in head.rounds)]):
            with findings.checking():
                checkpoints[link] = run.follow(link, manifests.Checkpoint)
        chunks: dict[str, Stored[Any]] = {}
        for link in filter(checkpoints.__contains__, head.checkpoints):
            with findings.checking():
                for chunk in replay_chunks.chunks(run.folder, checkpoints[link].manifest.replay):
                    chunks[chunk.folder.name] = chunk
        for stored in [*checkpoints.values(), *chunks.values()]:
            findings.check_files(stored)
        if head.rollout:
            with findings.checking():
                best = run.follow(head.rollout, manifests.Rollout).manifest.snapshot
                load(run.folder / "snapshots" / best, manifests.Snapshot)
    findings.check_folders(run.folder / "snapshots", manifests.Snapshot)
    return findings
