"""Removes or explains Kubernetes pods that have not started.

It runs beside the worker, as `python -m rollyard.infra.reaper NAMESPACE`.

Prefect's worker leaves such a pod for five minutes after its flow run is cancelled, and does not
tell why a volume or a container cannot be set up. Some pods wait for a Redis, which this provides.
"""

import logging
import sys
import time
from datetime import UTC
from typing import Any
from uuid import UUID

import kubernetes
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import LogCreate
from prefect.states import Cancelled
from prefect.types import DateTime

from rollyard.infra.flow_run_states import is_cancelled, pages_of
from rollyard.infra.redis import on_kubernetes

logger = logging.getLogger(__name__)
_ROUND_SECONDS = 3
_JOB_LABEL = "app.kubernetes.io/component=rollyard-job"
_UNREPORTED_REASONS = ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")


class Reaper:
    def __init__(self, namespace: str, prefect: SyncPrefectClient) -> None:
        self._namespace = namespace
        self._prefect = prefect
        self._core: Any = kubernetes.client.CoreV1Api()
        self._batch: Any = kubernetes.client.BatchV1Api()
        self._reported: dict[str, str] = {}
        self._refusals: dict[str, str] = {}

    def do_round(self) -> None:
        for task in (self.check_pending_pods, self.provide_redis):
            try:
                task()
            except Exception as error:  # a connection that drops raises errors of many kinds
                logger.warning("Trying again after %s: %s", type(error).__name__, error)
                time.sleep(_ROUND_SECONDS)

    def provide_redis(self) -> None:
        self._refusals = on_kubernetes.provide(self._namespace, _ROUND_SECONDS)

    def check_pending_pods(self) -> None:
        """Deletes the pending pods of cancelled flow runs, and logs why the others wait."""
        pods = self._core.list_namespaced_pod(
            self._namespace,
            label_selector=_JOB_LABEL,
            field_selector="status.phase=Pending",
            _request_timeout=30,
        ).items
        self._reported = {
            pod.metadata.name: self._reported.get(pod.metadata.name, "") for pod in pods
        }
        ids = [UUID(pod.metadata.labels["prefect.io/flow-run-id"]) for pod in pods]
        pages = (self._prefect.read_flow_runs(flow_run_filter=page) for page in pages_of(ids))
        states = {run.id: run.state for page in pages for run in page}
        for pod, flow_run in zip(pods, ids, strict=True):
            if flow_run not in states:  # it may be another server's
                continue
            if is_cancelled(states[flow_run]):
                job = pod.metadata.labels["job-name"]
                self._batch.delete_namespaced_job(
                    job, self._namespace, propagation_policy="Background", _request_timeout=30
                )
                self._prefect.set_flow_run_state(flow_run, Cancelled(message="It never started."))
            else:
                self._explain(pod, flow_run)

    def _explain(self, pod: Any, flow_run: UUID) -> None:
        name = pod.metadata.name
        events = self._core.list_namespaced_event(
            self._namespace,
            field_selector=f"involvedObject.name={name},type=Warning",
            _request_timeout=30,
        ).items
        causes = [event.message for event in events if event.reason in _UNREPORTED_REASONS]
        for container in pod.status.container_statuses or []:
            waiting = container.state.waiting
            if waiting and waiting.reason in ("CreateContainerConfigError", "InvalidImageName"):
                causes.append(waiting.message)
        if refusal := self._refusals.get(pod.metadata.labels.get(on_kubernetes.RUN)):
            causes.append(f"its Redis is refused: {refusal}")
        if causes and causes[-1] != self._reported[name]:
            log = LogCreate(
                name="kubernetes",
                level=logging.WARNING,
                message=f"The pod cannot start: {' '.join(causes[-1].split())}",
                timestamp=DateTime.now(UTC),
                flow_run_id=flow_run,
            )
            self._prefect.create_logs([log])
            self._reported[name] = causes[-1]


def main(namespace: str) -> None:
    kubernetes.config.load_incluster_config()  # type: ignore[no-untyped-call]
    with get_client(sync_client=True) as prefect:
        reaper = Reaper(namespace, prefect)
        while True:
            reaper.do_round()


if __name__ == "__main__":
    main(sys.argv[1])
