"""What a pool costs: its fixed time, and how busy the trainer stays. Run it on an idle machine.

.ci/with-cluster .venv/bin/python -m benchmarks.pools
"""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from rollyard.infra.stores import open_store
from rollyard.tasks.config.placement import STEPS
from rollyard.tasks.records.metrics import read_rows
from tests.support import clusters
from tests.support.pipelines import ROOT, stored_run
from tests.support.sites import Site

TEN_ROUNDS = ("cartpole", "evaluate.every=10_000")
TURNS = 3
MOST_EXTRA_SECONDS = 25
LEAST_BUSY = 0.9


def timed(site: Site, name: str, *arguments: str) -> tuple[dict[str, Any], float]:
    start = time.perf_counter()
    summary, _ = site.command("run", *TEN_ROUNDS, *arguments, "--name", name, "--json")
    return summary, time.perf_counter() - start


def jobs_of(site: Site, name: str) -> int:
    return sum(flow_run["run_count"] for flow_run in site.flow_runs(name)) - 1


def fixed_cost(site: Site, pools: list[str]) -> bool:
    """Ten rounds. Each turn runs them in process, and then on every pool."""
    extra: dict[str, list[float]] = {pool: [] for pool in pools}
    for turn in range(TURNS):
        here, baseline = timed(site, f"here-{turn}")
        print(f"in process: {baseline:.1f} s", flush=True)
        for pool in pools:
            name = f"{pool}{turn}"
            there, seconds = timed(site, name, *(f"{step}.pool={pool}" for step in STEPS))
            assert there["weights_sha256"] == here["weights_sha256"] and jobs_of(site, name) == 1
            extra[pool].append(seconds - baseline)
            print(f"{pool}: {seconds:.1f} s, one job, the same weights", flush=True)
    for pool, seconds_more in extra.items():
        low, high = min(seconds_more), max(seconds_more)
        print(f"{pool}: {median(seconds_more):.1f} s longer ({low:.1f} to {high:.1f})")
    return all(median(seconds_more) <= MOST_EXTRA_SECONDS for seconds_more in extra.values())


def busy_share(site: Site) -> bool:
    """Five minutes of training, with evaluation on another pool."""
    placed = ("train.pool=process", "evaluate.pool=second", "prefill.pool=process")
    length = ("steps=1e9", "stop.seconds=300", "evaluate.every=200_000")
    summary, command_seconds = timed(site, "busy", *placed, *length)
    run = stored_run(site.store, "busy")
    entries = [run.log.read(slot) for slot in run.log.slots()]
    assert jobs_of(site, "busy") == 2
    began = next(entry.time for entry in entries if entry.jobs[0].attempt)
    ended = next(entry.time for entry in entries if entry.stopped_by)
    job_seconds = (ended - began).total_seconds()

    rows = [row for row in read_rows(open_store(summary["uri"])) if "run/seconds" in row]
    trained = rows[-1]["run/seconds"]
    updates = [b["run/seconds"] - a["run/seconds"] for a, b in zip(rows, rows[1:], strict=False)]  # noqa: RUF007
    print(
        f"{len(run.evaluations())} rounds in one trainer job. It trained for {trained:.0f} s: "
        f"{trained / job_seconds:.1%} of its {job_seconds:.0f} s, and "
        f"{trained / command_seconds:.1%} of the command's {command_seconds:.0f} s.\n"
        f"The first update, which compiles, took {rows[0]['run/seconds']:.2f} s; the later ones "
        f"{median(updates):.3f} s, and at most {max(updates):.2f} s."
    )
    return bool(trained / job_seconds >= LEAST_BUSY)


def main() -> None:
    os.environ["PATH"] += f"{os.pathsep}{ROOT / '.tools/minio/bin'}"
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.environ["PREFECT_HOME"] = folder
        site = stack.enter_context(Site(Path(folder), clusters.HOST).running())
        os.environ |= {name: value for name, value in site.credentials.items() if "AWS" in name}
        site.deploy("pools={process: {}, second: {type: process}}")
        for pool in ("process", "second"):
            site.start_worker(pool)
        site.await_workers("process", "second")
        if clusters.IMAGE:
            stack.enter_context(clusters.Cluster(site).running())
        pools = ["process", *(["kubernetes"] if clusters.IMAGE else [])]
        sys.exit(not all([fixed_cost(site, pools), busy_share(site)]))


if __name__ == "__main__":
    main()
