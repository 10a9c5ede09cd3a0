"""Rollyard's manifests, applied to a real Kubernetes in a namespace of their own."""

import contextlib
import os
import subprocess
import uuid

import pytest
import yaml

from tests.support.pipelines import ROOT
from tests.support.sites import KERNELS, until

IMAGE = os.environ.get("TEST_CLUSTER_IMAGE")
HOST = os.environ.get("TEST_CLUSTER_HOST", "127.0.0.1")
"""The address at which pods reach this machine."""


class Cluster:
    def __init__(self, site):
        if not IMAGE:  # only then is a kubeconfig touched
            pytest.skip("There is no test cluster. `make test-cluster` starts one.")
        from kubernetes import client, config

        self.site, self.namespace = site, f"rollyard-test-{uuid.uuid4().hex[:6]}"
        api = config.new_client_from_config()
        self.core, self.batch = client.CoreV1Api(api), client.BatchV1Api(api)

    @contextlib.contextmanager
    def running(self):
        site = self.site
        site.settings = [self.pool_setting()]
        site.deploy()
        overlay = site.folder / "overlay"
        overlay.mkdir()
        name, _, tag = IMAGE.rpartition(":")
        url = f"PREFECT_API_URL={site.variables['PREFECT_API_URL']}"
        kustomization = {
            "resources": [os.path.relpath(ROOT / "infra/kubernetes", overlay)],
            "namespace": self.namespace,
            "images": [{"name": "rollyard", "newName": name, "newTag": tag}],
            "configMapGenerator": [
                {"name": "rollyard-worker", "behavior": "merge", "literals": [url]}
            ],
            "secretGenerator": [
                {
                    "name": "rollyard",
                    "literals": [f"{name}={value}" for name, value in site.credentials.items()],
                    "options": {"disableNameSuffixHash": True},
                }
            ],
        }
        (overlay / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
        self.kubectl("apply", "--kustomize", overlay)
        try:
            self.kubectl(
                "label", "namespace", self.namespace, "--overwrite",
                "pod-security.kubernetes.io/enforce=restricted",
            )  # fmt: skip
            site.await_workers("kubernetes")
            yield self
        finally:
            logs = self.kubectl("logs", "deployment/rollyard-worker", check=False)
            (site.folder / "worker-kubernetes.log").write_text(logs)
            self.core.delete_namespace(self.namespace)

    def pool_setting(self, more=""):
        variables = f"{{image: '{IMAGE}', namespace: {self.namespace}}}"
        return (
            f"pools.kubernetes={{type: kubernetes, variables: {variables}, env: {KERNELS}, {more}}}"
        )

    @contextlib.contextmanager
    def mounting(self, store):
        """The volume is a path on the node, so this needs a node that is this machine."""
        name = f"volume-{uuid.uuid4().hex[:6]}"
        shared = {"accessModes": ["ReadWriteMany"], "storageClassName": name}
        volume = {**shared, "capacity": {"storage": "1Gi"}, "hostPath": {"path": str(store)}}
        claim = {**shared, "resources": {"requests": {"storage": "1Gi"}}}
        objects = yaml.safe_dump_all(
            {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
            for kind, spec in [("PersistentVolume", volume), ("PersistentVolumeClaim", claim)]
        )
        self.kubectl("apply", "--filename", "-", text=objects)
        try:
            self.site.command("deploy", self.pool_setting(f"claim: {name}"), "--store", store)
            for path in [store, *store.rglob("*")]:
                path.chmod(0o777)  # pods are another user
            yield
        finally:
            self.site.deploy()
            self.kubectl("delete", "--wait=false", "--filename", "-", text=objects)

    def kubectl(self, *arguments, check=True, text=None):
        command = ["kubectl", "--namespace", self.namespace, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, input=text, timeout=200)
        assert not check or done.returncode == 0, done.stderr
        return done.stdout

    def job_pods(self):
        selector = "prefect.io/flow-run-id"
        return self.core.list_namespaced_pod(self.namespace, label_selector=selector).items

    def delete_pod(self, name):
        self.core.delete_namespaced_pod(name, self.namespace)

    def assert_nothing_runs(self):
        def all_over():
            return all(pod.status.phase in ("Succeeded", "Failed") for pod in self.job_pods())

        until(all_over, "the pods to end")
