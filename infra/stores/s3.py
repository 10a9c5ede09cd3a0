"""A store in an S3 bucket, at AWS or at any compatible endpoint."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import boto3
from botocore import exceptions
from botocore.config import Config

from rollyard.core.errors import InputError, RollyardError, StoreError
from rollyard.infra.stores.store import Listed, Outage, Readable, T

# Short limits: `Store` does the waiting, and tells the user about it.
_CLIENT = Config(
    connect_timeout=5, read_timeout=30, retries={"mode": "standard", "total_max_attempts": 2}
)
_NETWORK_FAULTS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    exceptions.CredentialRetrievalError,
)
# 409 is S3's answer to two conditional writes in flight; it asks for the request again.
_TRANSIENT_STATUSES = {408, 409, 429, 500, 502, 503, 504}
_TRANSIENT_CODES = {"RequestTimeout", "BadDigest", "IncompleteBody"}


class Bucket:
    def __init__(self, name: str) -> None:
        self.root = f"s3://{name}/"
        self._name = name
        try:
            self._s3 = boto3.Session().client("s3", config=_CLIENT)
        except (exceptions.BotoCoreError, ValueError) as error:
            raise InputError(
                f"Cannot use {self.root}: {error}. Check the AWS_* variables."
            ) from None

    def scan(self, key: str, consume: Callable[[Readable], T]) -> T | None:
        with self._explained(key):
            try:
                body = self._s3.get_object(Bucket=self._name, Key=key)["Body"]
            except self._s3.exceptions.NoSuchKey:
                return None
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

    def names(self, folder: str) -> list[str]:
        prefix = f"{folder}/" if folder else ""
        with self._explained(folder):
            found = {key.removeprefix(prefix).rstrip("/") for key in self._list(prefix, "/")}
        return list(found - {""})  # consoles mark a folder with an object of the folder's name

    def files(self, folder: str, recursive: bool) -> list[Listed]:
        prefix = f"{folder}/" if folder else ""
        with self._explained(folder):
            return [
                Listed(item["Key"][len(prefix) :], item["Size"], item["LastModified"].timestamp())
                for page in self._pages(prefix, "" if recursive else "/")
                for item in page.get("Contents", [])
                if not item["Key"].endswith("/")
            ]

    def delete(self, key: str) -> None:
        with self._explained(key):
            for one in [*self._list(f"{key}/", ""), key]:
                self._s3.delete_object(Bucket=self._name, Key=one)

    def _pages(self, prefix: str, delimiter: str) -> Iterable[Any]:
        paginator = self._s3.get_paginator("list_objects_v2")
        return paginator.paginate(Bucket=self._name, Prefix=prefix, Delimiter=delimiter)

    def _list(self, prefix: str, delimiter: str) -> Iterator[str]:
        for page in self._pages(prefix, delimiter):
            yield from (item["Key"] for item in page.get("Contents", []))
            yield from (item["Prefix"] for item in page.get("CommonPrefixes", []))

    @contextlib.contextmanager
    def _explained(self, key: str) -> Iterator[None]:
        where = f"Cannot use {self.root}{key}"
        try:
            yield
        except exceptions.ClientError as error:
            raise self._refusal(where, error) from error
        except _NETWORK_FAULTS as error:
            endpoint = self._s3.meta.endpoint_url
            raise Outage(f"{where}: no answer from {endpoint} ({type(error).__name__}).") from error
        except exceptions.BotoCoreError as error:
            raise InputError(f"{where}: {error}. Check the URI and the AWS_* variables.") from error

    def _refusal(self, where: str, error: exceptions.ClientError) -> RollyardError:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        code = error.response["Error"].get("Code", "")
        message = f"{where}: {error.response['Error'].get('Message', '').rstrip('.')} ({code})."
        if code == "NoSuchBucket":
            return InputError(
                f"The bucket {self._name} does not exist. Create it, or name another."
            )
        if status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
            return Outage(message)
        if status in (401, 403):
            return InputError(f"{message} Check the AWS_* variables and the bucket's policy.")
        if status == 501:
            return InputError(f"{message} The server must support conditional writes.")
        return StoreError(message)
