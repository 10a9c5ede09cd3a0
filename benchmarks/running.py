"""Running whole commands, and measuring them from outside."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil


@dataclass(frozen=True)
class Measured:
    output: str
    seconds: float
    peak_megabytes: float
    """Resident memory, added up over the command and its subprocesses."""

    @property
    def result(self) -> Any:
        return json.loads(self.output.splitlines()[-1])


def measure(command: Sequence[str | Path], *, memory: bool = False, status: int = 0) -> Measured:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen(command, stdout=output, stderr=errors)
        while memory and process.poll() is None:
            peak = max(peak, _resident(process.pid))
            time.sleep(0.1)
        ended_with, seconds = process.wait(), time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if ended_with != status:
            sys.exit(f"{' '.join(map(str, command))} ended with {ended_with}:\n{errors.read()}")
        return Measured(output.read(), seconds, peak / 1e6)


def rollyard(*arguments: str) -> list[str]:
    return [str(Path(sys.executable).with_name("rollyard")), *arguments]


def rollyard_run(*arguments: str, memory: bool = False) -> tuple[Measured, list[dict[str, float]]]:
    """A run in a store of its own, and the rows of its training curve."""
    with tempfile.TemporaryDirectory() as store:
        measured = measure(rollyard("run", *arguments, "--store", store, "--json"), memory=memory)
        return measured, training_rows(store)


def training_rows(store: str) -> list[dict[str, float]]:
    files = sorted(Path(store).glob("*/metrics/*[0-9].jsonl"))
    return [json.loads(row) for file in files for row in file.read_text().splitlines()]


def _resident(pid: int) -> int:
    """A fork that is about to become another program has only its parent's pages, once more."""
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        total, command = parent.memory_info().rss, parent.cmdline()
        for child in parent.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += child.memory_info().rss if child.cmdline() != command else 0
    return total
