"""Accesses an S3 bucket through boto3, and converts its failures to quickthaw's errors."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import S3UploadFailedError
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError
from urllib3.exceptions import HTTPError

from quickthaw import NotFound, QuickthawError, Unavailable

from .s3_direct import SILENCE_SECONDS, TRANSIENT_STATUSES, unreachable
from .uploads import UPLOAD_SILENCE_SECONDS, is_large

_CONFIG = Config(
    connect_timeout=SILENCE_SECONDS,
    read_timeout=2 * SILENCE_SECONDS,  # a write is answered only once it is durable
    retries={"mode": "standard", "total_max_attempts": 1},
    max_pool_connections=16,
    tcp_keepalive=True,
    # Many compatible stores reject boto3's default checksums, and we verify every byte anyway.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
# A killed upload leaves its parts behind, to be billed, so a shard goes in one piece.
_TRANSFER = TransferConfig(multipart_threshold=1 << 30, multipart_chunksize=64 << 20)
_BROKEN_EXCHANGE = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    ResponseParserError,
    HTTPError,  # botocore lets TLS's errors through while a body is read
)
_TRANSIENT_CODES = {"ConditionalRequestConflict", "OperationAborted", "RequestTimeout", "SlowDown"}
_BAD_CREDENTIALS = {"ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch"}


class Bucket:
    def __init__(self, store: str, name: str) -> None:
        self._store, self._name = store, name
        self._lock = threading.Lock()
        self._for_uploads: Any = None
        with self._converting_errors("s3:GetObject", ""):
            self._session = boto3.Session()
            self._client = self._new_client(_CONFIG)

    def get(self, key: str, span: str | None) -> tuple[bytes, str]:
        # Without s3:ListBucket, S3 reports a missing object as a refusal.
        with self._converting_errors("s3:GetObject and s3:ListBucket", key):
            try:
                ranged = {"Range": span} if span else {}
                reply = self._client.get_object(Bucket=self._name, Key=key, **ranged)
            except exceptions.ClientError as error:
                if _status(error) == 416:
                    return b"", ""
                raise
            return reply["Body"].read(), reply.get("ETag", "")

    def tag(self, key: str) -> str | None:
        with self._converting_errors("s3:GetObject and s3:ListBucket", key):
            try:
                return str(self._client.head_object(Bucket=self._name, Key=key)["ETag"])
            except exceptions.ClientError as error:
                if _status(error) == 404:
                    return None
                raise

    def put(self, key: str, content: bytes | Path) -> None:
        with self._converting_errors("s3:PutObject", key):
            if isinstance(content, Path):
                client = self._writer(content.stat().st_size)
                client.upload_file(str(content), self._name, key, Config=_TRANSFER)
            else:
                self._writer(len(content)).put_object(Bucket=self._name, Key=key, Body=content)

    def put_if(self, key: str, content: bytes | Path, tag: str | None) -> bool:
        condition = {"IfNoneMatch": "*"} if tag is None else {"IfMatch": tag}
        with self._converting_errors("s3:PutObject", key):
            try:
                if isinstance(content, Path):
                    self._put_file_if(key, content, condition)
                else:
                    client = self._writer(len(content))
                    client.put_object(Bucket=self._name, Key=key, Body=content, **condition)
            except exceptions.ClientError as error:
                if _status(error) == 412 or _code(error) == "NoSuchKey":
                    return False
                raise
        return True

    def delete(self, key: str) -> None:
        with self._converting_errors("s3:DeleteObject", key):
            self._client.delete_object(Bucket=self._name, Key=key)

    def objects(self, prefix: str) -> Iterator[tuple[str, int, float]]:
        with self._converting_errors("s3:ListBucket", prefix):
            listing = self._client.get_paginator("list_objects_v2")
            for page in listing.paginate(Bucket=self._name, Prefix=prefix):
                now = parsedate_to_datetime(page["ResponseMetadata"]["HTTPHeaders"]["date"])
                for item in page.get("Contents", ()):
                    yield item["Key"], item["Size"], (now - item["LastModified"]).total_seconds()

    def presign(self, key: str, seconds: int, upload_bytes: int | None) -> str:
        size = {} if upload_bytes is None else {"ContentLength": upload_bytes}
        fields = {"Bucket": self._name, "Key": key, **size}
        with self._converting_errors("s3:PutObject" if size else "s3:GetObject", key):
            operation = "put_object" if size else "get_object"
            return str(self._signer.generate_presigned_url(operation, fields, seconds))

    def close(self) -> None:
        for client in filter(None, (self._client, self._for_uploads)):
            client.close()

    @cached_property
    def _signer(self) -> Any:
        """Returns a client whose URLs sign an upload's size, and name AWS's regional endpoint.

        The global endpoint redirects for a new bucket, which would break the signature.
        """
        is_aws = self._client.meta.endpoint_url.endswith(".amazonaws.com")
        style: Any = {"addressing_style": "virtual"} if is_aws else None
        with self._lock:
            return self._new_client(_CONFIG.merge(Config(signature_version="s3v4", s3=style)))

    def _put_file_if(self, key: str, path: Path, condition: dict[str, str]) -> None:
        """Uploads a file in one piece or in parts, since boto3's own upload takes no condition."""
        client, place = (
            self._writer(size := path.stat().st_size),
            {"Bucket": self._name, "Key": key},
        )
        with path.open("rb") as file:
            if size < _TRANSFER.multipart_threshold:
                client.put_object(**place, Body=file, **condition)
                return
            place["UploadId"] = client.create_multipart_upload(**place)["UploadId"]
            try:
                parts: list[dict[str, Any]] = []
                while piece := file.read(_TRANSFER.multipart_chunksize):
                    number = len(parts) + 1
                    tag = client.upload_part(**place, PartNumber=number, Body=piece)["ETag"]
                    parts.append({"PartNumber": number, "ETag": tag})
                client.complete_multipart_upload(
                    **place, MultipartUpload={"Parts": parts}, **condition
                )
            except Exception:
                with suppress(Exception):  # the first error says more
                    client.abort_multipart_upload(**place)
                raise

    def _writer(self, size: int) -> Any:
        """Returns the client whose timeouts suit an upload of `size` bytes."""
        if not is_large(size):
            return self._client
        with self._lock:
            if not self._for_uploads:
                seconds = UPLOAD_SILENCE_SECONDS  # urllib3 sends under the limit for connecting
                limits = Config(connect_timeout=seconds, read_timeout=seconds)
                self._for_uploads = self._new_client(_CONFIG.merge(limits))
            return self._for_uploads

    def _new_client(self, config: Config) -> Any:
        region = self._session.region_name or os.environ.get("AWS_REGION")
        return self._session.client("s3", region, config=config)

    @contextmanager
    def _converting_errors(self, permission: str, key: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.ClientError, S3UploadFailedError) as error:
            cause = error.__context__ if isinstance(error, S3UploadFailedError) else error
            raise self._converted_error(cause, permission, key) from error
        except exceptions.NoCredentialsError as error:
            raise QuickthawError(
                f"no AWS credentials for {self._store}; set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            ) from error
        except exceptions.MissingDependencyException as error:  # as for a profile of `aws login`
            raise QuickthawError(
                f"the AWS settings for {self._store} need AWS's C runtime; install botocore[crt]"
            ) from error
        except exceptions.ProfileNotFound as error:
            raise QuickthawError(f"{error}; correct AWS_PROFILE") from error
        except exceptions.ParamValidationError as error:
            raise QuickthawError(f"{self._name!r} cannot name a bucket; correct it") from error
        except _BROKEN_EXCHANGE as error:
            self.close()  # whatever broke one connection has likely broken the rest
            raise unreachable(self._store, error) from error
        except (exceptions.BotoCoreError, ValueError) as error:
            raise QuickthawError(
                f"cannot use {self._store}: {error}; check AWS's settings and AWS_ENDPOINT_URL"
            ) from error

    def _converted_error(self, error: object, permission: str, key: str) -> QuickthawError:
        store, status = self._store, _status(error)
        code = _code(error) or str(status)
        if code == "NoSuchKey":
            return NotFound(f"{store} has no {key}")
        if code == "NoSuchBucket":
            return QuickthawError(
                f"the bucket {self._name} does not exist; create it, or correct the store's URL"
            )
        if code in _BAD_CREDENTIALS:
            return QuickthawError(f"{store} rejects the AWS credentials ({code}); renew them")
        if code == "RequestTimeTooSkewed":
            return QuickthawError(f"this machine's clock is too far from that of {store}; set it")
        if status == 403:
            return QuickthawError(f"access to {key} in {store} is denied; grant {permission}")
        if status == 501:
            return QuickthawError(
                f"{store} does not implement a request for {key}; use a store that has "
                "conditional writes (If-Match and If-None-Match)"
            )
        if status in TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
            return Unavailable(f"{store} failed on {key} ({code}); try again later")
        return QuickthawError(
            f"{store} refuses a request for {key} ({code}); check its URL and AWS_ENDPOINT_URL"
        )


def _code(error: object) -> str:
    return str(getattr(error, "response", {}).get("Error", {}).get("Code", ""))


def _status(error: object) -> int:
    return int(getattr(error, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
