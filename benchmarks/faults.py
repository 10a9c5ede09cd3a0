"""Faults at random moments: .ci/offline python -m benchmarks.faults [COUNT [SEED]] [AGENT...]

PPO, SAC, DQN, Dreamer and MLSH, or those that are named, train side by side, on S3 and on a small
disk in turn. Whenever a command ends, it is repeated. The seed fixes each agent's faults and the
waits before them.
"""

import collections
import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, get_args

import boto3
import gymnasium as gym
import numpy as np

from benchmarks.proxy import Fault, Proxy
from rollyard.infra.stores import open_store
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.run_summary import summarize
from rollyard.tasks.runs.verification import verify
from tests.support import servers
from tests.support.pipelines import DQN, MLSH, PPO, SAC, WORLD, command, curve, start

SHARED = ["env.wrappers=benchmarks.faults:Paced", "steps=24_000", "evaluate.every=1000"]
SHARED += ["train.checkpoint_seconds=0.3", "outage_seconds=10"]
SOURCES = {"ppo": PPO, "sac": SAC, "dqn": DQN, "dreamer": WORLD, "mlsh": MLSH}
AGENTS = {kind: [*sources, *SHARED] for kind, sources in SOURCES.items()}
ANYWHERE = ["SIGKILL", "SIGKILL", "SIGTERM", "Prefect restarts"]
FAULTS = {
    "s3": [*ANYWHERE, *get_args(Fault), "S3 restarts"],
    "disk": [*ANYWHERE, *["full disk"] * 2],
}
HANG_SECONDS = 400


class Paced(gym.Wrapper[Any, Any, Any, Any]):
    """Slow enough to be hit, for as long as the file that PACE names exists."""

    def step(self, action: Any) -> Any:
        time.sleep(0.002 if Path(os.environ.get("PACE", "/none")).exists() else 0)
        return self.env.step(action)


class Yard(contextlib.ExitStack):
    """The servers that all runs share."""

    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.minio, self.prefect = servers.minio(self.folder), servers.prefect(self.folder)
        self.steady = threading.Lock()
        """Held while a server restarts, and while the store is inspected."""
        for server in (self.minio, self.prefect):
            self.callback(server.start().stop)
        os.environ |= {
            "AWS_ENDPOINT_URL": self.minio.url,
            "AWS_ACCESS_KEY_ID": self.minio.variables["MINIO_ROOT_USER"],
            "AWS_SECRET_ACCESS_KEY": self.minio.variables["MINIO_ROOT_PASSWORD"],
            "PREFECT_API_URL": f"{self.prefect.url}/api",
            "PREFECT_HOME": str(self.folder),
        }
        boto3.Session().client("s3").create_bucket(Bucket="faults")

    def small_disk(self, name: str) -> Path:
        """Under .ci/offline, no other process sees it."""
        (disk := self.folder / name).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], check=True)
        self.callback(subprocess.run, ["umount", disk], check=True)
        return disk


class Victim:
    """One run, and the command that is working on it."""

    def __init__(self, yard: Yard, agent: str, name: str, disk: Path | None) -> None:
        self.yard, self.name, self.disk = yard, name, disk
        self.proxy, self.pace = Proxy(yard.minio.port), yard.folder / f"{name}.pace"
        self.pace.touch()
        self.store = str(disk or "s3://faults/runs")
        self.arguments = ["run", *AGENTS[agent], "--name", name, "--store", self.store]
        self.step, self.entries, self.resumes = 0, 0, 0
        self.is_complete = False
        self._start()

    @property
    def run(self) -> Run:
        return Run(self.name, open_store(self.store) / self.name)

    def wait(self, is_over: Callable[[], bool]) -> None:
        moved = time.monotonic()
        while not (self.is_complete or is_over()):
            time.sleep(0.2)
            if self.process.poll() is not None:
                self._after_an_end()
            if self._observe():
                moved = time.monotonic()
            assert time.monotonic() < moved + HANG_SECONDS, f"{self.name} hangs: {self.said[-20:]}"

    def suffer(self, fault: str, seconds: float) -> None:
        if fault.startswith("SIG"):
            os.killpg(self.process.pid, signal.Signals[fault])
            self.process.wait(HANG_SECONDS)
        elif fault.endswith("restarts"):
            server = self.yard.minio if fault.startswith("S3") else self.yard.prefect
            with self.yard.steady:
                server.stop()
                time.sleep(seconds)
                server.start()
        elif self.disk:
            with contextlib.suppress(OSError), (self.disk / "ballast").open("wb", 0) as ballast:
                until = time.monotonic() + seconds
                while time.monotonic() < until:
                    with contextlib.suppress(OSError):
                        ballast.write(bytes(2**26))
                    time.sleep(0.05)
            (self.disk / "ballast").unlink()
        else:
            spoiled, self.proxy.fault = self.proxy.spoiled, fault
            self.wait(lambda: self.proxy.spoiled > spoiled)
            time.sleep(seconds)
            self.proxy.fault = None

    def _observe(self) -> bool:
        """Whether it has committed anything. What it had must still be there."""
        with self.yard.steady:
            run = self.run
            entries, links = len(run.log.slots()), run.log.head.checkpoints if run.log.head else []
        step = int(links[-1].path.partition("/")[2][:12]) if links else 0
        assert step >= self.step and entries >= self.entries, f"{self.name} has lost commits"
        self.step, has_moved, self.entries = step, step > self.step, entries
        return has_moved

    def _after_an_end(self) -> None:
        self._reader.join()
        self._observe()
        said, status = "".join(self.said), self.process.returncode
        assert status in (0, 1, 2, 143, -9, -15) and "Traceback" not in said, said
        assert status not in (1, 2) or re.search("[Cc]annot use|Prefect's server", said), said
        if "train " in said and self.began_at:
            resumed = re.search(r"Resuming from step ([\d,]+)", said)
            assert resumed and int(resumed[1].replace(",", "")) >= self.began_at, said
            self.resumes += 1
        with self.yard.steady:
            assert not (self.entries and (problems := verify(self.run).problems)), problems
        self.is_complete = status == 0
        if not self.is_complete:
            self._start()

    def _start(self) -> None:
        self.began_at, self.said = self.step, []
        self.process = start(*self.arguments, AWS_ENDPOINT_URL=self.proxy.url, PACE=self.pace)
        self._reader = threading.Thread(target=self.said.extend, args=[self.process.stderr])
        self._reader.start()


def campaign(yard: Yard, agent: str, count: int, seed: int, unbroken: Any) -> Iterator[str]:
    """Yields each fault, and each run's end."""
    rng, disk = np.random.default_rng([seed, *agent.encode()]), yard.small_disk(agent)
    left = {"s3": count - count // 3, "disk": count // 3}
    for number, place in zip(itertools.count(), itertools.cycle(left)):
        if not any(left.values()):
            return
        if not left[place]:
            continue
        draws = rng.spawn(1)[0]
        victim = Victim(yard, agent, f"{agent}-{number}", disk if place == "disk" else None)
        while left[place]:
            fault, seconds = str(draws.choice(FAULTS[place])), min(15, draws.exponential(4))
            if draws.random() > 0.15:  # the others may also fall into a command's start
                victim.wait(lambda v=victim, before=victim.step: v.step > before)
            moment = time.monotonic() + draws.uniform(0, 3)
            victim.wait(lambda moment=moment: time.monotonic() > moment)
            if victim.is_complete or victim.process.poll() == 0:
                break
            print(f"{victim.name}, at step {victim.step}: {fault}", flush=True)
            victim.suffer(fault, seconds)
            left[place] -= 1
            yield fault
        victim.pace.unlink()
        victim.wait(lambda: False)
        with yard.steady:
            summary = summarize(victim.run)
            assert summary.exact and summary.weights_sha256 == unbroken["weights_sha256"], summary
            assert summary.mean_return == unbroken["mean_return"]
            assert curve(summary.uri) == curve(unbroken["uri"])
        yield from ["runs that ended as the unbroken one", *["resumes"] * victim.resumes]


def main(agents: list[str], count: int = 100, seed: int = 0) -> None:
    with Yard() as yard, ThreadPoolExecutor(len(agents)) as threads:

        def unbroken(agent: str) -> Any:
            return command("run", *AGENTS[agent], "--store", yard.folder / "calm", "--json")[0]

        def suffered(agent: str, share: int, calm: Any) -> list[str]:
            try:
                return list(campaign(yard, agent, share, seed, calm))
            except Exception:
                traceback.print_exc()  # at once, as the others go on
                raise

        shares = map(len, np.array_split(range(count), len(agents)))
        events = threads.map(suffered, agents, shares, list(threads.map(unbroken, agents)))
        for event, times in sorted(collections.Counter(itertools.chain(*events)).items()):
            print(f"{times:4} {event}")


if __name__ == "__main__":
    named = [word for word in sys.argv[1:] if word in AGENTS]
    main(named or list(AGENTS), *(int(word) for word in sys.argv[1:] if word not in AGENTS))
