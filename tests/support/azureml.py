"""A stand-in for AzureML, Key Vault and managed identity on loopback. It really runs its jobs.

The SDKs find it through their own variables for a private cloud, so nothing is patched.
"""

import contextlib
import datetime
import http.server
import ipaddress
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.pipelines import ROOT

WORKSPACE = (
    "/subscriptions/sub/resourceGroups/group"
    "/providers/Microsoft.MachineLearningServices/workspaces/lab"
)
IDENTITY = "the-computes-identity"
SIGNATURE = "sig=opens-the-logs"
HEAD = "127.0.0.2"  # Ray would replace 127.0.0.1 with the machine's outward address
_GRACE_SECONDS = 60


class Job:
    """With a script, it starts no nodes, and takes the next status whenever it is asked."""

    def __init__(self, azure, name, body):
        self.azure, self.name, self.body = azure, name, body
        self.spec = body["properties"]
        self.title = self.spec["displayName"]
        self.script = list(azure.scripts.get(self.title, []))
        self.status, self.error, self.cancels = "NotStarted", None, 0
        self.nodes, self.folder = [], azure.folder / name
        self.folder.mkdir()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self._stop = threading.Event()
        if not self.script:
            self.thread.start()

    def log(self, rank):
        return self.folder / f"std_log_process_{rank}.txt"

    def asked(self):
        self.status = self.script.pop(0) if self.script else self.status
        return self.resource()

    def resource(self):
        studio = {"jobServiceType": "Studio", "endpoint": f"{self.azure.url}/runs/{self.name}"}
        given = {"status": self.status, "services": {"Studio": studio}}
        path = f"{WORKSPACE}/jobs/{self.name}"
        return {"id": path, "name": self.name, "properties": self.spec | given}

    def cancel(self):
        self.cancels += 1
        if self.thread.is_alive():
            self.status = "CancelRequested"
            self._stop.set()
        else:
            self.script = ["CancelRequested", "Canceled"]

    def processes(self):
        """All that its nodes have started, wherever in the tree they are now."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                found += [process] if Path(process.cwd()).is_relative_to(self.folder) else []
        return found

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _run(self):
        """When a node fails, the others get SIGTERM."""
        with socket.create_server((HEAD, 0)) as probe:
            port = probe.getsockname()[1]
        count = self.spec["resources"]["instanceCount"]
        ranks = [rank for rank in range(count) if rank not in self.azure.absent]
        with tempfile.TemporaryDirectory() as short:  # a socket's path has at most 107 bytes
            self.nodes = [self._start(rank, count, port, short) for rank in ranks]
            self.status, deadline = "Running", None
            while None in (codes := [node.poll() for node in self.nodes]):
                if deadline is None and (any(codes) or self._stop.is_set()):
                    deadline = time.monotonic() + _GRACE_SECONDS
                    for node in (node for node in self.nodes if node.poll() is None):
                        os.killpg(node.pid, signal.SIGTERM)
                elif deadline and time.monotonic() > deadline:
                    self.kill()
                time.sleep(0.1)
        self.error = f"Execution failed. The nodes exited with {codes}." if any(codes) else None
        self.status = "Canceled" if self._stop.is_set() else "Failed" if any(codes) else "Completed"

    def _start(self, rank, count, port, ray_folder):
        """It inherits nothing from the tests."""
        home = self.folder / f"node-{rank}"
        (home / "scratch").mkdir(parents=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is in
        command = self.spec["command"]
        for key, given in self.spec["inputs"].items():
            asset = given["uri"].removeprefix(f"{WORKSPACE}/data/").replace("/versions/", ":")
            command = command.replace(f"${{{{inputs.{key}}}}}", str(self.azure.assets[asset]))
        image = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests/support/site"])),
            "HOME": home,
            "TMPDIR": home / "scratch",
            "RAY_TMPDIR": ray_folder,
            "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": 100_000_000,
            "AWS_EC2_METADATA_DISABLED": "true",
            # So Ray looks up no outward route. Only a head can start that way.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": int(rank > 0),
        }
        service = {
            **self.azure.identity_variables("node"),
            "DEFAULT_IDENTITY_CLIENT_ID": IDENTITY,
            "MASTER_ADDR": HEAD,
            "MASTER_PORT": port,
            "WORLD_SIZE": count,
            "NODE_RANK": rank,
            "RANK": rank,
            "LOCAL_RANK": 0,
        }
        variables = image | service | self.spec["environmentVariables"]
        with self.log(rank).open("ab") as log:
            return subprocess.Popen(
                ["bash", "-c", command],
                cwd=home,
                env={name: str(value) for name, value in variables.items()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )


class Azure(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"https://127.0.0.1:{self.server_port}"
        self.certificate = _certify(folder / "azure.pem")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate)
        self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.jobs, self.bodies, self.secrets, self.assets, self.scripts = {}, [], {}, {}, {}
        self.absent = set()
        """The ranks that are never started."""
        self.faults = {}
        """For "METHOD pattern", the statuses to answer with before the request is served."""
        self.pool = {
            "subscription": "sub",
            "resource_group": "group",
            "workspace": "lab",
            "compute": "cluster",
            "image": "registry.example/rl:1",
            "key_vault": self.url,
        }
        self.worker_variables = self.identity_variables("worker") | {
            "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
            "AZUREML_CURRENT_CLOUD": "StandIn",
            "ARM_CLOUD_METADATA_URL": f"{self.url}/metadata/endpoints",
        }

    @contextlib.contextmanager
    def running(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        try:
            yield self
        finally:
            self.reset()
            self.shutdown()
            self.server_close()

    def reset(self):
        for job in self.jobs.values():
            job.kill()
        self.absent, self.faults = set(), {}

    def identity_variables(self, who):
        return {
            "MSI_ENDPOINT": f"{self.url}/identity",
            "MSI_SECRET": who,
            "REQUESTS_CA_BUNDLE": str(self.certificate),
        }

    def titled(self, title):
        return [job for job in list(self.jobs.values()) if job.title == title]


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.bodies += [self.body.decode()] if self.body else []
        self.extra_headers = {}
        status, answer = self.route(f"{self.command} {url.path}")
        if status >= 400 and isinstance(answer, str):
            answer = {"error": {"code": http.HTTPStatus(status).name, "message": answer}}
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        headers = {"Content-Type": "application/json", "Content-Length": len(data)}
        for name, value in (headers | self.extra_headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_PUT = do_POST = do_GET

    def route(self, request):
        for pattern, statuses in self.server.faults.items():
            if statuses and re.fullmatch(pattern, request):
                self.extra_headers = {"Retry-After": "0.1"} if statuses[0] == 429 else {}
                return statuses.pop(0), "The stand-in was told to say so."
        routes = {
            "GET /metadata/endpoints": self.clouds,
            "GET /identity": self.token,
            "GET /secrets/([^/]+)/?": self.secret,
            "GET /discovery": lambda: (200, {"api": self.server.url}),
            r"GET /blobs/([^/]+)/(\d+)": self.blob,
            f"GET {WORKSPACE}": self.workspace,
            f"PUT ({WORKSPACE}/environments/[^/]+/versions/([^/]+))": self.environment,
            f"PUT {WORKSPACE}/jobs/([^/]+)": self.submit,
            f"GET {WORKSPACE}/jobs/([^/]+)": self.job,
            f"POST {WORKSPACE}/jobs/([^/]+)/cancel": self.cancel,
            f"GET /history/v1.0{WORKSPACE}/runs/([^/]+)/details": self.details,
        }
        if WORKSPACE in request and self.headers["Authorization"] != "Bearer token-of-worker":
            return 401, "Who are you?"
        for pattern, serve in routes.items():
            if found := re.fullmatch(pattern, request):
                return serve(*found.groups())
        return 404, f"Nothing answers to {request}."

    def clouds(self):
        url = self.server.url
        login, suffixes = {"loginEndpoint": url}, {"storage": "invalid"}
        cloud = {"name": "StandIn", "portal": url, "resourceManager": url}
        return 200, [cloud | {"authentication": login, "suffixes": suffixes}]

    def token(self):
        who = self.headers["secret"]
        if who == "node" and self.query.get("clientid") != [IDENTITY]:
            return 400, "The compute has no such identity."
        return 200, {"access_token": f"token-of-{who}", "expires_on": int(time.time()) + 3600}

    def secret(self, name):
        url = self.server.url
        if not self.headers["Authorization"]:
            # The client wants the token's audience to be the vault's address less its first label.
            audience = url.replace("127.", "", 1)
            challenge = f'Bearer authorization="{url}/tenant", resource="{audience}"'
            self.extra_headers = {"WWW-Authenticate": challenge}
            return 401, "Who are you?"
        if self.headers["Authorization"] != "Bearer token-of-node":
            return 403, "Only nodes may read secrets."
        if name not in self.server.secrets:
            return 404, "No such secret."
        return 200, {"id": f"{url}/secrets/{name}/1", "value": self.server.secrets[name]}

    def workspace(self):
        properties = {"discoveryUrl": f"{self.server.url}/discovery"}
        return 200, {"id": WORKSPACE, "name": "lab", "location": "here", "properties": properties}

    def environment(self, path, version):
        return 201, json.loads(self.body) | {"id": path, "name": version}

    def submit(self, name):
        body = json.loads(self.body)
        compute = body["properties"]["computeId"]
        if compute != f"{WORKSPACE}/computes/cluster":
            return 400, f"Unknown compute target {compute.rpartition('/')[2]}."
        self.server.jobs[name] = self.server.jobs.get(name) or Job(self.server, name, body)
        return 201, self.server.jobs[name].resource()

    def job(self, name):
        answer = name in self.server.jobs and self.server.jobs[name].asked()
        is_there = answer and answer["properties"]["status"] != "Deleted"
        return (200, answer) if is_there else (404, "No such job.")

    def cancel(self, name):
        self.server.jobs[name].cancel()
        return 200, b""

    def details(self, name):
        job = self.server.jobs[name]
        ranks = [r for r in range(job.spec["resources"]["instanceCount"]) if job.log(r).exists()]
        blobs = f"{self.server.url}/blobs/{name}"
        logs = {f"user_logs/{job.log(r).name}": f"{blobs}/{r}?{SIGNATURE}" for r in ranks}
        error = {"error": {"error": {"code": "UserError", "message": job.error}}}
        details = {"runId": name, "status": job.status, "logFiles": logs}
        return 200, details | (error if job.error else {})

    def blob(self, name, rank):
        if not self.path.endswith(SIGNATURE):
            return 403, "The signature is missing."
        offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        data = self.server.jobs[name].log(rank).read_bytes()[offset:]
        self.extra_headers = {"Content-Type": "text/plain"} if data else {}
        return (206, data) if data else (416, "The range is beyond the end.")


def _certify(path):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "stand-in")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(host, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(certificate.public_bytes(pem) + private)
    return path
