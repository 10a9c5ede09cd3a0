"""S3 as it is met outside a laptop: over TLS, with tokens that expire, and with broken replies."""

import contextlib
import dataclasses
import io
import json
import select
import socket
import socketserver
import threading
from datetime import UTC, datetime, timedelta

import boto3
import pytest
from botocore.awsrequest import AWSResponse
from urllib3 import HTTPResponse

from rollyard.core.errors import InputError
from rollyard.infra.stores import open_store
from rollyard.infra.stores.store import Outage
from tests.support import servers


def on(store, event, handler):
    store.backend._s3.meta.events.register(event, handler)


def answer(store, operation, status, body, times):
    """Has the next requests answered as given, in the server's place."""
    replies = [AWSResponse("", status, {}, raw(body)) for _ in range(times)]
    on(store, f"before-send.s3.{operation}", lambda **_: replies.pop() if replies else None)


def raw(body):
    return HTTPResponse(io.BytesIO(body.encode()), preload_content=False)


def error(code):
    return f"<Error><Code>{code}</Code><Message>As AWS says it.</Message></Error>"


def test_bodies_go_over_tls_as_they_are(tls_bucket):
    store, sent = open_store(tls_bucket), []
    on(store, "before-send.s3", lambda request, **_: sent.append(str(request.headers).lower()))
    data = bytes(range(256)) * 36_000  # two parts
    store.probe()
    store.write("large", data)
    assert store.read("large") == data
    assert not [headers for headers in sent if "aws-chunked" in headers or "checksum" in headers]


def test_a_bucket_that_demands_checksums_can_be_sent_them(tls_bucket, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    store, sent = open_store(tls_bucket), []
    on(store, "before-send.s3", lambda request, **_: sent.append(str(request.headers).lower()))
    assert store.create("key", b"data") and "checksum" in sent[0]


def test_a_server_that_stores_other_bytes_is_refused(bucket):
    def frame(params, **_):
        body = params["Body"]
        params["Body"] = b"5\r\n" + (body if isinstance(body, bytes) else body.read())

    store = open_store(bucket)
    on(store, "provide-client-params.s3.PutObject", frame)
    with pytest.raises(InputError, match="does not return the bytes"):
        store.probe()
    assert store.names() == []


class Relay(socketserver.BaseRequestHandler):
    """Passes bytes on, and applies each of the server's `faults` to one long reply."""

    def handle(self):
        received, faults = 0, self.server.faults
        with contextlib.suppress(OSError), socket.create_connection(self.server.target) as far:
            ends = [self.request, far]
            while data := (source := select.select(ends, [], [])[0][0]).recv(4096):
                received += len(data) * (source is far)
                if received > 100_000 and faults:
                    self.request.sendall(faults.pop()(data))
                    break
                ends[source is self.request].sendall(data)


def test_a_tls_connection_that_breaks_in_a_body_is_made_again(tls_bucket, tls_minio, monkeypatch):
    data = bytes(range(256)) * 4000
    open_store(tls_bucket).write("file", data)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads, relay.target = True, ("127.0.0.1", tls_minio.port)
        relay.faults = [lambda piece: piece[:-3], lambda piece: bytes(50_000)]
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{relay.server_address[1]}")
        try:
            assert open_store(tls_bucket).read("file") == data and not relay.faults
        finally:
            relay.shutdown()


@pytest.mark.parametrize("body", ["", "<ListBucketResult><Name>"])
def test_a_listing_that_is_cut_short_is_asked_for_again(bucket, body):
    store = open_store(bucket)
    store.write("file", b"")
    answer(store, "ListObjectsV2", 200, body, times=1)
    assert store.names() == ["file"]


def test_a_conflict_is_repeated_without_patience_but_not_for_ever(bucket, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    store = open_store(bucket)
    answer(store, "PutObject", 409, error("ConditionalRequestConflict"), times=3)
    assert store.create("slot", b"ours") and store.read("slot") == b"ours"
    answer(store, "PutObject", 409, error("ConditionalRequestConflict"), times=100)
    with pytest.raises(Outage, match="ConditionalRequestConflict"):
        store.create("next", b"ours")


@pytest.mark.parametrize("fault", ["authority", "host", "no bundle", "empty bundle"])
def test_a_certificate_that_fails_is_named_and_not_waited_out(
    tls_bucket, tls_minio, monkeypatch, tmp_path, fault
):
    (tmp_path / "empty").write_text("no certificate")
    other = servers.self_signed(tmp_path / "other", "127.0.0.1")
    variable, value, message = {
        "authority": ("AWS_CA_BUNDLE", other, "not trusted: self.signed.*AWS_CA_BUNDLE"),
        "host": ("AWS_ENDPOINT_URL", f"https://localhost:{tls_minio.port}", "trusted.*localhost"),
        "no bundle": ("AWS_CA_BUNDLE", tmp_path / "absent", "must name a file"),
        "empty bundle": ("AWS_CA_BUNDLE", tmp_path / "empty", "must name a file"),
    }[fault]
    monkeypatch.setenv(variable, str(value))
    with pytest.raises(InputError, match=message):
        dataclasses.replace(open_store(tls_bucket), patience=20).names()


def test_a_server_without_tls_is_named(bucket, minio, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{minio.port}")
    with pytest.raises(InputError, match="does not speak TLS"):
        open_store(bucket).names()


def test_an_expired_token_is_named_as_one(bucket, monkeypatch):
    store = open_store(bucket)
    answer(store, "ListObjectsV2", 400, error("ExpiredToken"), times=1)
    with pytest.raises(InputError, match=r"ExpiredToken.*Renew the credentials"):
        store.names()
    monkeypatch.setenv("AWS_SESSION_TOKEN", "forgotten")
    with pytest.raises(InputError, match="token may have expired"):
        open_store(bucket).names()
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", "2020-01-01T00:00:00Z")
    with pytest.raises(InputError, match="credentials have expired"):
        open_store(bucket).names()


@pytest.fixture
def token(tls_bucket, monkeypatch):
    """Temporary credentials from MinIO's STS. The variables no longer hold any."""
    sts = boto3.Session().client("sts", region_name="us-east-1")
    role = sts.assume_role(RoleArn="arn:minio:iam:::role/any", RoleSessionName="test")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return role["Credentials"]


def test_a_credentials_file_that_was_rewritten_is_read_again(
    tls_bucket, token, monkeypatch, tmp_path
):
    def save(key):
        (tmp_path / "credentials").write_text(
            f"[default]\naws_access_key_id={key}\naws_secret_access_key={token['SecretAccessKey']}\n"
            f"aws_session_token={token['SessionToken']}\n"
        )

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    save("FORGOTTEN")
    store = open_store(tls_bucket)
    with pytest.raises(InputError, match="token may have expired"):
        store.write("file", b"data")
    save(token["AccessKeyId"])
    store.write("file", b"data")
    assert store.read("file") == b"data"


def test_a_profile_that_assumes_a_role_works(tls_bucket, tls_minio, token, monkeypatch, tmp_path):
    keys = [f"{k.lower()}={v}" for k, v in tls_minio.client_variables.items() if "KEY" in k]
    role = ["role_arn=arn:minio:iam:::role/any", "source_profile=own", "region=us-east-1"]
    (tmp_path / "config").write_text("\n".join(["[default]", *role, "[profile own]", *keys]))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    store, sent = open_store(tls_bucket), []
    on(store, "before-send.s3", lambda request, **_: sent.append(request.headers))
    assert store.create("file", b"data") and "X-Amz-Security-Token" in sent[0]


def test_a_credential_process_is_asked_again_before_its_token_expires(
    tls_bucket, token, monkeypatch, tmp_path
):
    def issue(minutes, **changes):
        expiry = {"Expiration": (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()}
        (tmp_path / "token").write_text(json.dumps(token | expiry | changes | {"Version": 1}))

    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path}/token\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    issue(9, AccessKeyId="FORGOTTEN")
    store = open_store(tls_bucket)
    issue(60)
    assert store.create("file", b"data")
