"""A store in an S3 bucket, at AWS or at any compatible endpoint."""

import contextlib
import itertools
import os
import ssl
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, BinaryIO

import boto3
import botocore.session
from botocore import exceptions
from botocore.config import Config
from botocore.credentials import ReadOnlyCredentials, RefreshableCredentials
from botocore.parsers import ResponseParserError
from urllib3.exceptions import SSLError
from urllib3.util.ssl_match_hostname import CertificateError

from rollyard.core.errors import InputError, RollyardError, StoreError
from rollyard.infra.stores.store import Listed, Outage, Readable, Retryable, T

_CUT_REPLIES = (
    exceptions.IncompleteReadError,
    exceptions.ResponseStreamingError,
    ResponseParserError,
    SSLError,  # botocore does not wrap it while a body is read
)
_NETWORK_FAULTS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.CredentialRetrievalError,
)
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_TRANSIENT_CODES = {"RequestTimeout", "BadDigest", "IncompleteBody"}
# AWS answers these with 400. Other servers tell an expired token as an unknown key, with 403.
_TOKEN_CODES = {"ExpiredToken", "ExpiredTokenException", "InvalidToken", "TokenRefreshRequired"}
_RENEW = (
    "Renew the credentials, and run the same command again. A long run needs credentials that "
    "renew themselves, such as a role, a credential_process or a file that is rewritten."
)


class Bucket:
    def __init__(self, name: str) -> None:
        self.root = f"s3://{name}/"
        self._name = name
        self._connect()

    def _connect(self) -> None:
        # By default boto3 sends bodies over HTTPS as `aws-chunked`, with a trailing checksum, which
        # some servers refuse or store as it comes. Manifests hold the files' checksums anyway.
        checksums: Any = os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
        config = Config(
            # Short limits: `Store` does the waiting, and tells the user about it.
            connect_timeout=5,
            read_timeout=30,
            retries={"mode": "standard", "total_max_attempts": 2},
            request_checksum_calculation=checksums,
            response_checksum_validation="when_required",
            user_agent="Rollyard",  # boto3 would build its own twice for every request
        )
        # Parsing a reply's times is slow too, and only `files` needs them.
        core = botocore.session.get_session()
        core.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        try:
            session = boto3.Session(botocore_session=core)
            self._s3, self._session = session.client("s3", config=config), session
        except (exceptions.BotoCoreError, ValueError) as error:
            raise InputError(
                f"Cannot use {self.root}: {error}. Check the AWS_* variables."
            ) from None

    def scan(self, key: str, consume: Callable[[Readable], T]) -> T | None:
        with self._explained(key):
            try:
                body = self._s3.get_object(Bucket=self._name, Key=key)["Body"]
            except exceptions.ClientError as error:
                if error.response["Error"].get("Code") == "NoSuchKey":
                    return None
                raise
            with contextlib.closing(body):
                return consume(body)

    def write(self, key: str, source: BinaryIO) -> None:
        with self._explained(key):
            self._s3.upload_fileobj(source, self._name, key)

    def create(self, key: str, data: bytes) -> bool:
        with self._explained(key):
            try:
                self._s3.put_object(Bucket=self._name, Key=key, Body=data, IfNoneMatch="*")
            except exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] == 412:
                    return False
                raise
            return True

    def names(self, folder: str, after: str = "", limit: int | None = None) -> list[str]:
        prefix = f"{folder}/" if folder else ""
        part: dict[str, Any] = {"StartAfter": prefix + after} if after else {}
        part |= {"PaginationConfig": {"PageSize": limit}} if limit else {}
        with self._explained(folder):
            found = (
                key.removeprefix(prefix).rstrip("/") for key in self._list(prefix, "/", **part)
            )
            # Consoles mark a folder with an object of the folder's name.
            return list(set(itertools.islice(filter(None, found), limit)))

    def files(self, folder: str, recursive: bool) -> list[Listed]:
        prefix = f"{folder}/" if folder else ""
        with self._explained(folder):
            return [
                Listed(item["Key"][len(prefix) :], item["Size"], _seconds(item["LastModified"]))
                for page in self._pages(prefix, "" if recursive else "/")
                for item in page.get("Contents", [])
                if not item["Key"].endswith("/")
            ]

    def delete(self, key: str) -> None:
        with self._explained(key):
            for one in [*self._list(f"{key}/", ""), key]:
                self._s3.delete_object(Bucket=self._name, Key=one)

    def signed_url(self, key: str, media_type: str, seconds: int) -> str:
        # For a URL, boto3 would choose version 2 of the signature, which new buckets refuse.
        signer = self._session.client("s3", config=Config(signature_version="s3v4"))
        request = {"Bucket": self._name, "Key": key, "ResponseContentType": media_type}
        with self._explained(key):
            return signer.generate_presigned_url("get_object", request, ExpiresIn=seconds)

    def _pages(self, prefix: str, delimiter: str, **part: Any) -> Iterator[Any]:
        paginator = self._s3.get_paginator("list_objects_v2")
        for page in paginator.paginate(
            Bucket=self._name, Prefix=prefix, Delimiter=delimiter, **part
        ):
            if page.keys() == {"ResponseMetadata"}:  # botocore takes a lost body for an empty one
                raise ResponseParserError
            yield page

    def _list(self, prefix: str, delimiter: str, **part: Any) -> Iterator[str]:
        for page in self._pages(prefix, delimiter, **part):
            yield from (item["Key"] for item in page.get("Contents", []))
            yield from (item["Prefix"] for item in page.get("CommonPrefixes", []))

    @contextlib.contextmanager
    def _explained(self, key: str) -> Iterator[None]:
        where = f"Cannot use {self.root}{key}"
        session, endpoint = self._session, self._s3.meta.endpoint_url
        try:
            yield
        except exceptions.ClientError as error:
            raise self._refusal(where, error, session) from error
        except _CUT_REPLIES as error:
            raise Retryable(f"{where}: the reply from {endpoint} was cut short.") from error
        except _NETWORK_FAULTS as error:
            if advice := _tls_advice(error):
                raise InputError(f"{where}: no TLS connection to {endpoint}. {advice}") from error
            raise Outage(f"{where}: no answer from {endpoint} ({type(error).__name__}).") from error
        except exceptions.BotoCoreError as error:
            raise InputError(f"{where}: {error}. Check the URI and the AWS_* variables.") from error
        except RuntimeError as error:  # botocore has no class for this
            if "credentials are still expired" not in str(error):
                raise
            raise InputError(f"{where}: the credentials have expired. {_RENEW}") from error

    def _refusal(
        self, where: str, error: exceptions.ClientError, session: boto3.Session
    ) -> RollyardError:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        code = error.response["Error"].get("Code", "")
        message = f"{where}: {error.response['Error'].get('Message', '').rstrip('.')} ({code})."
        if code == "NoSuchBucket":
            return InputError(
                f"The bucket {self._name} does not exist. Create it, or name another."
            )
        if status == 409:  # S3's answer to two conditional writes in flight
            return Retryable(message)
        if status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
            return Outage(message)
        if status in (401, 403) or code in _TOKEN_CODES:
            refused = _fixed_keys(session)
            if refused and _fixed_keys(boto3.Session()) not in (None, refused):
                self._connect()  # their file has been rewritten
                return Retryable(message)
            if code in _TOKEN_CODES:
                return InputError(f"{message} {_RENEW}")
            expired = f" The session token may have expired. {_RENEW}"
            advice = expired if refused and refused.token else ""
            return InputError(
                f"{message} Check the AWS_* variables and the bucket's policy.{advice}"
            )
        if status == 501:
            return InputError(f"{message} The server must support conditional writes.")
        return StoreError(message)


def _seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


def _fixed_keys(session: boto3.Session) -> ReadOnlyCredentials | None:
    """The session's credentials, unless they are of a kind that boto3 itself renews."""
    with contextlib.suppress(exceptions.BotoCoreError):
        found = session.get_credentials()
        if found and not isinstance(found, RefreshableCredentials):
            return found.get_frozen_credentials()
    return None


def _tls_advice(error: exceptions.BotoCoreError) -> str | None:
    """What to change, if a TLS connection has failed for a reason that waiting cannot cure."""
    if not isinstance(error, exceptions.SSLError):
        return None
    cause = error.kwargs["error"].args[0]
    if isinstance(cause, ssl.SSLCertVerificationError | CertificateError):
        fault = str(getattr(cause, "verify_message", cause)).rstrip(".")
        return (
            f"Its certificate is not trusted: {fault}. For a private certificate authority, set "
            "AWS_CA_BUNDLE to the file with its certificate."
        )
    reason = getattr(cause, "reason", None)
    if isinstance(cause, FileNotFoundError) or reason == "NO_CERTIFICATE_OR_CRL_FOUND":
        return "AWS_CA_BUNDLE must name a file of PEM certificates."
    if reason == "WRONG_VERSION_NUMBER":
        return "It does not speak TLS. Check the scheme and the port in AWS_ENDPOINT_URL."
    return None
