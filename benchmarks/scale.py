"""The usual size beside ten times that, on MinIO: .ci/offline python -m benchmarks.scale [PART]...

The parts are rounds, extend, runs, checkpoint and replay.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3

from benchmarks.proxy import Proxy
from benchmarks.running import Measured, measure, rollyard
from rollyard.infra.stores import open_store
from tests.support import servers
from tests.support.pipelines import ROOT, TOY, WORLD

BRIEF = ["evaluate.episodes=1", "rollout.episodes=1", "env.time_limit=4"]
TURNS = 3
Command = Callable[..., Measured]


def rounds(command: Command) -> None:
    for count in (100, 1000):
        command(f"{count:,} rounds", "run", *_of_rounds(count), "--name", f"rounds-{count}")
        for words in (["show"], ["verify"], ["evaluate", "--episodes=1"], ["gc"]):
            command(f"  {words[0]}", *words, f"rounds-{count}")


def extend(command: Command) -> None:
    """To save time, the earlier rounds run on a disk and without Prefect, and are copied."""
    with tempfile.TemporaryDirectory() as folder:
        for count in (100, 1000):
            arguments = [*_of_rounds(count), "--name", f"extend-{count}", "--store", folder]
            measure([sys.executable, "-m", "tests.support.direct", "run", *arguments])
        source = open_store(folder)
        _fill("store", {file.key: source.read(file.key) or b"" for file in source.files()})
    for more in range(1, TURNS + 1):
        short, long = (
            command(f"One more after {n:,}", "run", *_of_rounds(n + more), "--name", f"extend-{n}")
            for n in (100, 1000)
        )
        print(f"  {long.seconds / short.seconds:.2f} times as long")


def _of_rounds(count: int) -> list[str]:
    return [*TOY, *BRIEF, "evaluate.every=64", f"steps={64 * count}"]


def _fill(prefix: str, files: dict[str, bytes]) -> None:
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(open_store(f"s3://scale/{prefix}").create, files, files.values()))


def runs(command: Command) -> None:
    for count in (100, 1000):
        store = open_store(f"s3://scale/runs-{count}")
        config = [*TOY, *BRIEF, "steps=400", "--store", store.uri]
        measure(rollyard("run", *config, "--name", "run-0"))
        files = {f.key: (store / "run-0").read(f.key) or b"" for f in (store / "run-0").files()}
        _fill(store.name, {f"run-{n}/{key}": files[key] for n in range(1, count) for key in files})
        for _ in range(TURNS):
            command(f"list {count:,} runs", "list", "--store", store.uri)
        command("  show one", "show", "run-7", "--store", store.uri)
        command("  run another", "run", *config)


def checkpoint(command: Command) -> None:
    for megabytes in (100, 1000):
        config = [*TOY, *BRIEF, f"agent.ballast={megabytes * 10**6}", "--name", f"mb-{megabytes}"]
        command(f"A checkpoint of {megabytes:,} MB", "run", *config, "steps=300")
        command("  resume", "run", *config, "steps=380")
        command("  verify", "verify", f"mb-{megabytes}")


def replay(command: Command) -> None:
    for steps in (10**5, 10**6):
        config = [*WORLD, *BRIEF, "env={count: 64, time_limit: 100}", "--name", f"replay-{steps}"]
        config += ["agent={replay_capacity: 2_000_000, train_every: 12_800, train_steps: 1}"]
        config += ["evaluate.every=100_000"]
        command(f"A replay of {steps:,} steps", "run", *config, f"steps={steps}")
        command("  resume", "run", *config, f"steps={steps + 12_800}")


def main(parts: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        minio = servers.minio(Path(folder)).start()
        proxy = Proxy(minio.port)
        os.environ |= {
            **minio.client_variables,
            "AWS_ENDPOINT_URL": proxy.url,
            "ROLLYARD_STORE": "s3://scale/store",
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests/support/site"])),
        }
        boto3.Session().client("s3").create_bucket(Bucket="scale")

        def command(title: str, *arguments: str) -> Measured:
            proxy.requests = proxy.bytes = 0
            before = sum(os.times()[2:4])
            done = measure(rollyard(*arguments), memory=True)
            print(
                f"{title:32}{done.seconds:7.1f} s{sum(os.times()[2:4]) - before:7.1f} s of CPU"
                f"{done.peak_megabytes:7,.0f} MB"
                f"{proxy.requests:8,} requests{proxy.bytes / 1e6:9,.1f} MB moved",
                flush=True,
            )
            return done

        try:
            for part in (rounds, extend, runs, checkpoint, replay):
                if part.__name__ in parts or not parts:
                    part(command)
        finally:
            minio.stop()


if __name__ == "__main__":
    main(sys.argv[1:])
