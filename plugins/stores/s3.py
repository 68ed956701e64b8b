"""A store in S3, or in anything that speaks its protocol: s3://bucket/prefix."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, cast

import boto3
from boto3.exceptions import S3UploadFailedError
from botocore import exceptions
from botocore.config import Config

from quickthaw import NotFound, QuickthawError, Store

_CONFIG = Config(
    connect_timeout=10,
    read_timeout=30,
    retries={"mode": "standard", "total_max_attempts": 4},
    tcp_keepalive=True,
    # Many compatible stores reject boto3's default checksums, and we verify every byte anyway.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_BODY_ATTEMPTS = 3
_BROKEN_BODY = (
    exceptions.IncompleteReadError,
    exceptions.ReadTimeoutError,
    exceptions.ResponseStreamingError,
)
_BAD_CREDENTIALS = {"ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch"}


class S3Store(Store):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._bucket, _, prefix = url.partition("://")[2].partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        if not self._bucket:
            raise QuickthawError(f"the store {url} names no bucket; write s3://bucket/prefix")
        with self._explained("s3:GetObject", ""):
            self._client = boto3.Session().client("s3", config=_CONFIG)

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        request = {"Bucket": self._bucket, "Key": self._prefix + key}
        if start or stop is not None:
            request["Range"] = f"bytes={start}-{'' if stop is None else stop - 1}"
        with self._explained("s3:GetObject and s3:ListBucket", key):
            for _ in range(_BODY_ATTEMPTS - 1):
                body = self._open(request)
                with suppress(*_BROKEN_BODY):  # boto3 retries a request, but not its body
                    return body.read()
            return self._open(request).read()

    def write(self, key: str, content: bytes | Path) -> None:
        with self._explained("s3:PutObject", key):
            if isinstance(content, Path):
                self._client.upload_file(str(content), self._bucket, self._prefix + key)
            else:
                self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=content)

    def keys(self, prefix: str) -> Iterator[str]:
        with self._explained("s3:ListBucket", prefix):
            listing = self._client.get_paginator("list_objects_v2")
            for page in listing.paginate(Bucket=self._bucket, Prefix=f"{self._prefix}{prefix}/"):
                for item in page.get("Contents", ()):
                    yield item["Key"].removeprefix(self._prefix)

    def _open(self, request: dict[str, str]) -> BinaryIO:
        try:
            return cast(BinaryIO, self._client.get_object(**request)["Body"])
        except exceptions.ClientError as error:
            if _code(error) == "InvalidRange":
                return BytesIO()
            raise

    @contextmanager
    def _explained(self, permission: str, key: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.ClientError, S3UploadFailedError) as error:
            cause = error.__context__ if isinstance(error, S3UploadFailedError) else error
            raise self._refusal(_code(cause) or str(error), permission, key) from error
        except exceptions.NoCredentialsError as error:
            raise QuickthawError(
                f"no AWS credentials for {self.url}; set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            ) from error
        except exceptions.ProfileNotFound as error:
            raise QuickthawError(f"{error}; correct AWS_PROFILE") from error
        except exceptions.ParamValidationError as error:
            raise QuickthawError(f"{self._bucket!r} cannot name a bucket; correct it") from error
        except (exceptions.BotoCoreError, ValueError) as error:
            raise QuickthawError(
                f"cannot reach {self.url}: {error}; check the network and AWS_ENDPOINT_URL"
            ) from error

    def _refusal(self, code: str, permission: str, key: str) -> QuickthawError:
        if code == "NoSuchKey":
            return NotFound(f"{self.url} has no {key}")
        if code == "NoSuchBucket":
            return QuickthawError(
                f"the bucket {self._bucket} does not exist; create it, or correct the store's URL"
            )
        if code in _BAD_CREDENTIALS:
            return QuickthawError(f"{self.url} rejects the AWS credentials ({code}); renew them")
        if code in ("AccessDenied", "403"):
            return QuickthawError(f"access to {key} in {self.url} is denied; grant {permission}")
        return QuickthawError(f"{self.url} failed on {key} ({code}); try again later")


def _code(error: object) -> str:
    return str(getattr(error, "response", {}).get("Error", {}).get("Code", ""))
