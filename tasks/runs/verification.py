"""Reading all that a run has committed, and comparing it with its checksums."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rollyard.core.errors import DamagedError
from rollyard.tasks.records import manifests, replays
from rollyard.tasks.records.record import File, Manifest, Stored, check_file, find, load
from rollyard.tasks.runs import inputs
from rollyard.tasks.runs.run import Run

_FOLDERS: dict[str, type[Manifest]] = {
    "evaluations": manifests.Evaluation,
    "snapshots": manifests.Snapshot,
    "rollouts": manifests.Rollout,
}


@dataclass
class Findings:
    files: int = 0
    problems: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        self.files += 1
        try:
            yield
        except DamagedError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))

    def check_files(self, stored: Stored[Any] | None) -> None:
        if stored:
            for file in stored.manifest.files.values():
                with self.checking():
                    check_file(stored.folder, file)


def verify(run: Run) -> Findings:
    """A folder without a manifest is an upload that was cut short, and no fault."""
    findings = Findings()
    with findings.checking():
        findings.check_files(run.birth)
    for slot in range(max(run.log.slots(), default=-1) + 1):
        with findings.checking():
            run.log.read(slot)
    with findings.checking():
        if prefill := find(run.folder / "prefill", manifests.Prefill):
            for chunk in prefill.manifest.chunks:
                with findings.checking():
                    findings.check_files(load(prefill.folder / chunk, manifests.Chunk))
    for folder, kind in _FOLDERS.items():
        for name in (run.folder / folder).names():
            with findings.checking():
                findings.check_files(find(run.folder / folder / name, kind))
    for file in (copies := run.folder / inputs.FOLDER).files():
        if found := re.fullmatch(r"([0-9a-f]{64})/[^.].*", file.key):
            with findings.checking():
                check_file(copies, File(path=file.key, sha256=found[1], size=file.size))
    if head := run.log.head:
        recordings = [known.recording for known in head.dependencies.values()]
        for kept in filter(None, [head.bundle, *recordings]):
            with findings.checking():
                check_file(run.folder, kept)
        for link in dict.fromkeys([*(r.checkpoint for r in head.rounds), *head.checkpoints]):
            with findings.checking():
                findings.check_files(run.follow(link, manifests.Checkpoint))
        chunks: dict[str, Stored[Any]] = {}
        for link in head.checkpoints:
            with findings.checking():
                tail = run.follow(link, manifests.Checkpoint).manifest.replay
                chunks |= {chunk.folder.name: chunk for chunk in replays.chunks(run.folder, tail)}
        for stored in chunks.values():
            findings.check_files(stored)
        if head.rollout:
            with findings.checking():
                best = run.follow(head.rollout, manifests.Rollout).manifest.snapshot
                load(run.folder / "snapshots" / best, manifests.Snapshot)
    return findings
