"""How long `rollyard report` takes for 100 runs, in a directory and on MinIO.

PATH=$PWD/.tools/minio/bin:$PATH .ci/offline .venv/bin/python -m benchmarks.reports

One real run of ten rounds is copied under 10 learning rates and 10 seeds.
"""

import fnmatch
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import boto3

from benchmarks.running import measure, rollyard
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.records.caches import REPORT_CACHE
from rollyard.tasks.records.manifests import RunManifest
from rollyard.tasks.reports.publishing import publish_run
from rollyard.tasks.runs.lookup import RunIndex
from rollyard.tasks.runs.state import RunState
from tests.support import servers

RECIPES = SEEDS = 10
TURNS = 3
MOST_SECONDS = 10
_UNREAD = ("*.npz", "*.safetensors", "results/*", "tensorboard/*")
"""Not copied, as that would take minutes."""


def copy(files: dict[str, bytes], store: Store, index: int) -> None:
    recipe, seed = divmod(index, SEEDS)
    for key, data in files.items():
        if (
            kind := RunManifest
            if key == RunManifest.filename
            else RunState
            if key.startswith("log/")
            else None
        ):
            record = kind.decode(data, key)
            agent = record.config["agent"] | {"learning_rate": (recipe + 1) / 1e4}
            data = record.but(config=record.config | {"seed": seed, "agent": agent}).encode()
        store.create(f"run-{recipe}-{seed}/{key}", data)


def timed(title: str, uri: str, page: Path) -> float:
    command = rollyard("report", "run-*", "--store", uri, "--out", str(page), "--json")
    turns = [measure(command) for _ in range(TURNS)]
    assert [row["best_seeds"] for row in turns[-1].result["recipes"]] == [SEEDS] * RECIPES
    seconds = sorted(turn.seconds for turn in turns)
    spread, size = f"{seconds[0]:.1f} to {seconds[-1]:.1f}", page.stat().st_size / 1e6
    print(f"{title}: {median(seconds):.1f} s ({spread}), {size:.1f} MB", flush=True)
    return median(seconds)


def is_quick(title: str, files: dict[str, bytes], uri: str, page: Path) -> bool:
    store = open_store(uri)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: copy(files, store, index), range(RECIPES * SEEDS)))
    seconds = timed(title, uri, page)
    runs = RunIndex(store).all()
    for run in runs:
        run.folder.delete(REPORT_CACHE)
    timed(f"{title}, without report.json, as runs of earlier releases are", uri, page)
    start = time.perf_counter()
    publish_run(runs[0])
    print(f"{title}, at the end of a run: {time.perf_counter() - start:.2f} s", flush=True)
    return seconds < MOST_SECONDS


def main(scratch: Path) -> bool:
    ten_rounds = ("cartpole", "evaluate.every=10_000", "rollout.videos=2")
    real = measure(rollyard("run", *ten_rounds, "--store", str(scratch / "real"), "--json"))
    folder = open_store(real.result["uri"])
    keys = [file.key for file in folder.files()]
    unread = {key for pattern in _UNREAD for key in fnmatch.filter(keys, pattern)}
    files = {key: folder.read(key) or b"" for key in keys if key not in unread}
    page = scratch / "report.html"
    in_directory = is_quick("directory", files, str(scratch / "copies"), page)
    server = servers.minio(scratch).start()
    try:
        os.environ["AWS_ENDPOINT_URL"] = server.url
        os.environ["AWS_ACCESS_KEY_ID"] = server.variables["MINIO_ROOT_USER"]
        os.environ["AWS_SECRET_ACCESS_KEY"] = server.variables["MINIO_ROOT_PASSWORD"]
        boto3.client("s3").create_bucket(Bucket="copies")
        return is_quick("MinIO", files, "s3://copies", page) and in_directory
    finally:
        server.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(0 if main(Path(temporary)) else 1)
