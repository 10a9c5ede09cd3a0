"""Faults at random moments: .ci/offline python -m benchmarks.faults [COUNT [SEED]] [NAME...]

The exact agents train side by side. Each trains in three places: on `s3`, on a small `disk`, and on
a `pool` whose worker is on another host. Names choose among the agents and the places. Whenever a
command ends, it is repeated. The seed fixes each agent's faults and the waits before them.
"""

import collections
import contextlib
import functools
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
import httpx
import numpy as np
import psutil

from benchmarks.network_host import SERVERS, NetworkHost, add_servers_address
from benchmarks.proxy import Fault, Proxy
from rollyard.infra.stores import open_store
from rollyard.tasks.config.placement import STEPS
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.run_summary import summarize
from rollyard.tasks.runs.verification import verify
from tests.support import command_server, servers
from tests.support.pipelines import (
    DQN,
    MLSH,
    PPO,
    SAC,
    WORLD,
    command,
    command_variables,
    curve,
    start,
)

SHARED = ["env.wrappers=benchmarks.paced_env:Paced", "steps=4000", "evaluate.every=500"]
SHARED += ["train.checkpoint_seconds=1", "outage_seconds=10"]
SHARED += ["jobs={start_seconds: 300, silence_seconds: 20, retries: 10}"]
SOURCES = {"ppo": PPO, "sac": SAC, "dqn": DQN, "mlsh": MLSH}
SOURCES |= {kind: [*WORLD, f"agent.kind={kind}"] for kind in ("dreamer", "tia", "inverse")}
AGENTS = {kind: [*sources, *SHARED] for kind, sources in SOURCES.items()}
FAULTS = {
    "s3": [
        *("SIGKILL", "SIGKILL", "SIGKILL", "SIGTERM", "S3 restarts", "Prefect restarts"),
        *get_args(Fault) * 3,
    ],
    "disk": ["SIGKILL", "SIGKILL", "SIGTERM", "full disk", "full disk", "PostgreSQL restarts"],
    "pool": [
        *("SIGKILL", "job: SIGKILL", "job: SIGTERM", "worker: SIGKILL", "host: SIGKILL"),
        *["PostgreSQL restarts"] * 2,
        *["delay"] * 3,
        *["cut from the store"] * 4,
        *["cut from the server"] * 3,
    ],
}
"""An agent's faults in each place, in random order. A larger COUNT repeats them."""
HANG_SECONDS = 400
_EXPLAINED = "[Cc]annot use|Prefect's server|has no worker|did not start within"


class Services(contextlib.ExitStack):
    """MinIO, and Prefect on PostgreSQL, which all runs share."""

    def __init__(self, pools: list[str]) -> None:
        super().__init__()
        add_servers_address()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.postgres = self.enter_context(servers.Postgres().running())
        self.minio = servers.minio(self.folder, SERVERS)
        self.prefect = servers.prefect(self.folder, SERVERS, database=self.postgres)
        self.s3_up, self.prefect_up = threading.Lock(), threading.Lock()
        """Each is held during a restart."""
        for server in (self.minio, self.prefect):
            self.callback(server.start().stop)
        os.environ |= self.minio.client_variables | {
            "PREFECT_API_URL": f"{self.prefect.url}/api",
            "PREFECT_HOME": str(self.folder),
            "PREFECT_WORKER_QUERY_SECONDS": "3",
            "TF_XLA_FLAGS": f"--tf_xla_persistent_cache_directory={self.folder}/xla",
        }
        boto3.Session().client("s3").create_bucket(Bucket="faults")
        self.enter_context(command_server.serving(command_variables()))
        settings = ["code=false", "deployments=[]", *(f"pools.{p}.type=process" for p in pools)]
        command("deploy", *settings, "--store", "s3://faults/runs", cwd=self.folder)

    def restart(self, name: str, seconds: float) -> None:
        server = {"S3": self.minio, "Prefect": self.prefect, "PostgreSQL": self.postgres}[name]
        with self.s3_up if name == "S3" else self.prefect_up:
            server.stop()
            time.sleep(seconds)
            server.start()

    def flow_runs(self) -> dict[str, int]:
        """How many Prefect shows in each state that is not final."""
        url = f"{self.prefect.url}/api/flow_runs/count"
        return {
            kind: httpx.post(url, json={"flow_runs": {"state": {"type": {"any_": [kind]}}}}).json()
            for kind in ("SCHEDULED", "PENDING", "RUNNING", "CANCELLING")
        }


class Victim(contextlib.ExitStack):
    """One run on S3, and the command that is working on it."""

    def __init__(self, services: Services, agent: str, number: int) -> None:
        super().__init__()
        self.services, self.agent, self.name = services, agent, f"{agent}-{number}"
        self.proxy = Proxy(services.minio.port, SERVERS)
        self.callback(self.proxy.shutdown)
        self.pace = services.folder / f"{self.name}.pace"
        self.pace.touch()
        self.store, self.placement = "s3://faults/runs", list[str]()
        self.step, self.entries, self.resumes = 0, 0, 0
        self.is_complete, self.sessions = False, set[int]()
        self.callback(lambda: [process.kill() for process in self.leftovers()])

    @property
    def run(self) -> Run:
        return Run(self.name, open_store(self.store) / self.name)

    def start(self) -> None:
        arguments = [*AGENTS[self.agent], *self.placement, "--name", self.name]
        variables = {"AWS_ENDPOINT_URL": self.proxy.url, "PACE": self.pace}
        with self.services.prefect_up, self.services.s3_up:  # or it would only fail again
            options = {"cwd": self.services.folder, "prefect": True, **variables}
            self.process = start("run", *arguments, "--store", self.store, **options)
        self.began_at, self.said = self.step, list[str]()
        self.sessions.add(self.process.pid)
        self._reader = threading.Thread(target=self.said.extend, args=[self.process.stderr])
        self._reader.start()

    def wait(self, is_over: Callable[[], bool]) -> None:
        moved = time.monotonic()
        while not (self.is_complete or is_over()):
            time.sleep(1)
            self._repeat_what_has_ended()
            if self._observe():
                moved = time.monotonic()
            assert time.monotonic() < moved + HANG_SECONDS, f"It hangs: {''.join(self.said[-20:])}"

    def suffer(self, fault: str, seconds: float) -> bool:
        """Returns False if there was nothing to hit."""
        if self.process.poll() is not None:
            return False
        if fault.startswith("SIG"):
            os.killpg(self.process.pid, signal.Signals[fault])
            return bool(self.process.wait(HANG_SECONDS))
        if fault.endswith("restarts"):
            self.services.restart(fault.split()[0], seconds)
            return True
        return self._suffer_here(fault, seconds)

    def leftovers(self) -> list[psutil.Process]:
        """The processes of its commands that are still there."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                is_ours = os.getsid(process.pid) in self.sessions
                found += [process] if is_ours and process.status() != "zombie" else []
        return found

    def finish(self, unbroken: Any) -> None:
        self.pace.unlink()
        self.wait(lambda: False)
        with self.services.s3_up:
            summary = summarize(self.run)
            assert summary.exact and summary.weights_sha256 == unbroken["weights_sha256"], summary
            assert summary.mean_return == unbroken["mean_return"]
            assert curve(summary.uri) == curve(unbroken["uri"])
        deadline = time.monotonic() + HANG_SECONDS
        while left := self.leftovers():
            assert time.monotonic() < deadline, f"Left running: {[one.cmdline() for one in left]}"
            time.sleep(1)

    def _suffer_here(self, fault: str, seconds: float) -> bool:
        spoiled, self.proxy.fault = self.proxy.spoiled, fault
        self.wait(lambda: self.proxy.spoiled > spoiled)
        time.sleep(seconds)
        self.proxy.fault = None
        return self.proxy.spoiled > spoiled

    def _observe(self) -> bool:
        """Whether it has committed anything. What it had must still be there."""
        with self.services.s3_up:
            run = self.run
            entries, links = len(run.log.slots()), run.log.head.checkpoints if run.log.head else []
        step = int(links[-1].path.partition("/")[2][:12]) if links else 0
        assert step >= self.step and entries >= self.entries, "It has lost commits."
        self.step, has_moved, self.entries = step, step > self.step, entries
        return has_moved

    def _repeat_what_has_ended(self) -> None:
        if self.process.poll() is None:
            return
        self._reader.join()
        self._observe()
        said, status = "".join(self.said), self.process.returncode
        assert status in (0, 1, 2, 143, -9, -15) and "Traceback" not in said, said
        error = ("\n" + said).rpartition("\nError: ")[2]
        assert status not in (1, 2) or re.search(_EXPLAINED, error), said
        resumed = [int(n.replace(",", "")) for n in re.findall(r"ming from step ([\d,]+)", said)]
        if "train " in said and self.began_at and not self.placement:
            assert resumed and resumed[0] >= self.began_at, said
        self.resumes += len(resumed)
        with self.services.s3_up:
            assert not (self.entries and (problems := verify(self.run).problems)), problems
        self.is_complete = status == 0
        if not self.is_complete:
            self.start()


class OnDisk(Victim):
    """Its store is a small file system, which no process outside .ci/offline sees."""

    def __init__(self, services: Services, agent: str, number: int) -> None:
        super().__init__(services, agent, number)
        (disk := services.folder / self.name).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", disk], check=True)
        self.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
        self.store = str(disk)

    def _suffer_here(self, fault: str, seconds: float) -> bool:
        path, until = Path(self.store, "ballast"), time.monotonic() + seconds
        with contextlib.suppress(OSError), path.open("wb", 0) as ballast:
            while time.monotonic() < until:
                with contextlib.suppress(OSError):
                    ballast.write(bytes(2**25))
                time.sleep(0.1)
        path.unlink()
        return True


class OnPool(Victim):
    """Its training, or every step, is a job on a host of its own. A dead worker is restarted."""

    def __init__(self, services: Services, agent: str, number: int) -> None:
        super().__init__(services, agent, number)
        index = list(AGENTS).index(agent)
        self.placement = [f"{step}.pool={agent}" for step in (STEPS if index % 2 else ["train"])]
        self.host = self.enter_context(NetworkHost(10 * number + index, services.folder))
        self._start_worker()

    def start(self) -> None:
        url = f"{self.services.prefect.url}/api/work_pools/{self.agent}"
        while not self.sessions:  # before the first command
            self._restart_dead_worker()
            with contextlib.suppress(httpx.HTTPError, ValueError):
                if httpx.get(url).json().get("status") == "READY":
                    break
            time.sleep(2)
        super().start()

    def leftovers(self) -> list[psutil.Process]:
        return super().leftovers() + self._jobs()

    def _jobs(self) -> list[psutil.Process]:
        return [process for process in self.host.processes() if process.pid != self.worker.pid]

    def _suffer_here(self, fault: str, seconds: float) -> bool:
        if not (jobs := self._jobs()):
            return False
        if fault == "delay":
            with self.host.delayed(200):
                time.sleep(2 * seconds)
        elif fault.startswith("cut"):  # some outlast jobs.silence_seconds
            server = self.services.minio if "store" in fault else self.services.prefect
            with self.host.cut_from(server.port) as dropped:
                self.wait(lambda: dropped() > 0)
                time.sleep(3 * seconds)
                return dropped() > 0
        else:
            whom, name = fault.split(": ")
            hit = {"job": jobs, "worker": [self.worker], "host": [self.worker, *jobs]}[whom]
            for process in hit:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.Signals[name])
        return True

    def _repeat_what_has_ended(self) -> None:
        self._restart_dead_worker()
        super()._repeat_what_has_ended()

    def _restart_dead_worker(self) -> None:
        if self.worker.poll() is not None:
            self._start_worker()

    def _start_worker(self) -> None:
        folder, prefect = self.services.folder, Path(sys.executable).with_name("prefect")
        with self.services.prefect_up, (folder / f"{self.name}.log").open("ab") as log:
            self.worker = subprocess.Popen(
                [*self.host.entering, prefect, "worker", "start", "--pool", self.agent],
                env=command_variables(PACE=self.pace),
                cwd=folder,
                stdout=log,
                stderr=log,
            )


PLACES = {"s3": Victim, "disk": OnDisk, "pool": OnPool}


def deal(count: int, places: list[str], rng: np.random.Generator) -> dict[str, list[str]]:
    """Returns an agent's faults by place."""
    deck = [(place, fault) for place in places for fault in FAULTS[place]]
    order = itertools.chain.from_iterable(rng.permutation(len(deck)) for _ in itertools.count())
    dealt: dict[str, list[str]] = {}
    for index in itertools.islice(order, count):
        dealt.setdefault(deck[index][0], []).append(deck[index][1])
    return dealt


def inflict(victim: Victim, faults: list[str], rng: np.random.Generator) -> Iterator[str]:
    """Takes faults off the list and yields them, until it is empty or the run is complete."""
    while faults:
        seconds = float(np.clip(rng.exponential(4), 0.5, 15))
        if rng.random() > 0.15:  # the others may also fall into a command's start
            victim.wait(lambda before=victim.step: victim.step > before)
        moment = time.monotonic() + rng.uniform(0, 2)
        victim.wait(lambda moment=moment: time.monotonic() > moment)
        time.sleep(rng.uniform(0, 1))
        if victim.is_complete:
            return
        if victim.suffer(faults[-1], seconds):
            print(
                f"{time.strftime('%X')} {victim.name}, step {victim.step}: {faults[-1]}", flush=True
            )
            yield faults.pop()


def campaign(
    services: Services, places: list[str], seed: int, agent: str, count: int
) -> Iterator[str]:
    """Yields each fault, and each run's end."""
    arguments = [*AGENTS[agent], "--store", services.folder / "unbroken", "--json"]
    unbroken, _ = command("run", *arguments, cwd=services.folder, prefect=True)
    rng, numbers = np.random.default_rng([seed, *agent.encode()]), itertools.count()
    for place, faults in deal(count, places, rng).items():
        for number in numbers:
            try:
                with PLACES[place](services, agent, number) as victim:
                    victim.start()
                    yield from (f"{place}: {one}" for one in inflict(victim, faults, rng))
                    victim.finish(unbroken)
                print(f"{time.strftime('%X')} {victim.name} has ended as it should.", flush=True)
                yield from ["runs that ended as the unbroken one", *["resumes"] * victim.resumes]
            except Exception:
                print(f"{agent}-{number} has failed: {traceback.format_exc()}", flush=True)
                faults[-1:] = []  # so that a lasting failure ends the campaign too
                yield "FAILED runs"
            if not faults:
                break


def main(agents: list[str], places: list[str], count: int = 308, seed: int = 0) -> None:
    with Services(agents) as services, ThreadPoolExecutor(len(agents)) as threads:
        shares = map(len, np.array_split(range(count), len(agents)))
        campaigns = map(functools.partial(campaign, services, places, seed), agents, shares)
        events = collections.Counter(itertools.chain(*threads.map(list, campaigns)))
        for event, times in sorted(events.items()):
            print(f"{times:4} {event}")
        print(f"Flow runs that Prefect does not show as ended yet: {services.flow_runs()}")
    sys.exit("FAILED runs" in events)


if __name__ == "__main__":
    chosen = (
        [name for name in sys.argv if name in names] or [*names] for names in (AGENTS, PLACES)
    )
    main(*chosen, *map(int, filter(str.isdecimal, sys.argv)))
