"""Implements a store in Google Cloud Storage: gs://bucket/prefix. Tags are object generations."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from quickthaw import NotFound, QuickthawError, Store, Unavailable

from .uploads import UPLOAD_SILENCE_SECONDS, is_large

try:
    import google.auth
    import requests
    import urllib3
    from google.api_core import exceptions
    from google.auth.credentials import AnonymousCredentials, Signing
    from google.auth.exceptions import GoogleAuthError, TransportError
    from google.auth.transport.requests import AuthorizedSession, Request
    from google.cloud import storage
except ImportError as error:
    raise QuickthawError("a gs:// store needs Google's client; install quickthaw[gcs]") from error

_ONCE = {"retry": None, "timeout": (5, 10)}  # the caller repeats a call, and counts the attempts
_CHUNK_BYTES = 16 << 20  # the client's default of 100 MiB would hold a whole shard in memory
_CONNECTIONS = 16
_SIGNING_SCOPE = "https://www.googleapis.com/auth/iam"
_TRANSIENT = {408, 429, 499, 500, 502, 503, 504}  # 429 also if an object changes twice in a second
_BROKEN = (
    requests.RequestException,
    urllib3.exceptions.HTTPError,
    TransportError,
    storage.exceptions.DataCorruption,
)


class _PiecewiseAdapter(requests.adapters.HTTPAdapter):  # type: ignore[misc, unused-ignore]
    """Sends a body as a file, so that the time limit holds for each piece and not for the whole."""

    def send(self, request: Any, *arguments: Any, **options: Any) -> Any:
        if request.body and isinstance(request.body, bytes):
            request = request.copy()
            request.body = io.BytesIO(request.body)
        return super().send(request, *arguments, **options)


class GcsStore(Store):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._name, _, prefix = url.partition("://")[2].partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        if not (self._name[:1].isalnum() and self._name[-1].isalnum()):
            raise QuickthawError(f"the store {url} names no bucket; write gs://bucket/prefix")
        self._lock = threading.Lock()
        self._client: Any = None
        self._date = datetime.now(UTC)  # the Date header of the store's latest reply

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        with self._converting_errors("get", key), suppress(exceptions.RequestRangeNotSatisfiable):
            end = None if stop is None else stop - 1
            return self._download(self._blob(key), start=start if start or stop else None, end=end)
        return b""

    def read_tagged(self, key: str) -> tuple[bytes, str]:
        with self._converting_errors("get", key):
            content = self._download(blob := self._blob(key))
            return content, str(blob.generation)

    def read_tagged_range(self, key: str, start: int, stop: int) -> tuple[bytes, str]:
        """Returns a range and the generation that it is from, or "" if it is empty."""
        with self._converting_errors("get", key), suppress(exceptions.RequestRangeNotSatisfiable):
            content = self._download(blob := self._blob(key), start=start, end=stop - 1)
            return content, str(blob.generation)
        return b"", ""

    def tag(self, key: str) -> str | None:
        """Returns the generation of an object of any size, or None if there is no object."""
        with suppress(NotFound), self._converting_errors("get", key):
            (blob := self._blob(key)).reload(**_ONCE)
            return str(blob.generation)
        return None

    def write(self, key: str, content: bytes | Path) -> None:
        with self._converting_errors("create", key):
            self._upload(key, content)

    def write_if(self, key: str, content: bytes | Path, tag: str | None) -> bool:
        with self._converting_errors("create", key), suppress(exceptions.PreconditionFailed):
            self._upload(key, content, if_generation_match=0 if tag is None else int(tag))
            return True
        return False

    def delete(self, key: str) -> None:
        with suppress(NotFound), self._converting_errors("delete", key):
            self._blob(key).delete(**_ONCE)

    def objects(self, folder: str) -> Iterator[tuple[str, int, float]]:
        with self._converting_errors("list", folder):
            prefix = f"{self._prefix}{folder}/"
            for blob in self._connected().list_blobs(self._name, prefix=prefix, **_ONCE):
                age = (self._date - blob.time_created).total_seconds()
                yield blob.name.removeprefix(self._prefix), blob.size, age

    def presign(self, key: str, seconds: int, upload_bytes: int | None = None) -> str | None:
        options: dict[str, Any] = {"version": "v4", "expiration": timedelta(seconds=seconds)}
        if upload_bytes is not None:
            options |= {"method": "PUT", "headers": {"Content-Length": str(upload_bytes)}}
        with self._converting_errors("get", key):
            credentials = options["credentials"] = _credentials(_SIGNING_SCOPE)
            if not hasattr(credentials, "service_account_email"):  # as after a user's login
                return None
            if not isinstance(credentials, Signing):  # Cloud Run's have no key, so IAM signs
                credentials.refresh(Request())
                options["service_account_email"] = credentials.service_account_email
                options["access_token"] = credentials.token
            return str(self._blob(key).generate_signed_url(**options))

    def renew(self) -> None:
        client, self._client = self._client, None
        if client:
            client.close()

    def _download(self, blob: Any, **span: int | None) -> bytes:
        """Downloads a blob without the client's checksum, since quickthaw verifies every byte."""
        return bytes(blob.download_as_bytes(raw_download=True, checksum=None, **span, **_ONCE))

    def _upload(self, key: str, content: bytes | Path, **condition: int) -> None:
        blob = self._blob(key)
        blob.chunk_size = _CHUNK_BYTES
        if isinstance(content, Path):
            upload, size = blob.upload_from_filename, content.stat().st_size
        else:
            upload, size = blob.upload_from_string, len(content)
        upload(content, "application/octet-stream", **condition, **_upload_options(size))

    def _blob(self, key: str) -> Any:
        return self._connected().bucket(self._name).blob(self._prefix + key)

    def _connected(self) -> Any:
        with self._lock:
            if not self._client:
                credentials = _credentials()
                session = AuthorizedSession(credentials)
                for scheme in ("http://", "https://"):
                    session.mount(scheme, _PiecewiseAdapter(pool_maxsize=_CONNECTIONS))
                session.hooks["response"].append(self._note_date)
                self._client = storage.Client(None, credentials, session)
            return self._client

    def _note_date(self, reply: requests.Response, **_: object) -> None:
        if date := reply.headers.get("Date"):
            self._date = parsedate_to_datetime(date)

    @contextmanager
    def _converting_errors(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except exceptions.GoogleAPICallError as error:
            raise self._converted_error(error, action, key) from error
        except _BROKEN as error:
            raise Unavailable(f"cannot reach {self.url}: {error}; check the network") from error
        except GoogleAuthError as error:
            kind = Unavailable if error.retryable else QuickthawError
            raise kind(
                f"no Google credentials for {self.url} ({error}); run `gcloud auth "
                "application-default login`, or give the service an account"
            ) from error

    def _converted_error(self, error: Any, action: str, key: str) -> QuickthawError:
        if error.code == 404:
            if action in ("create", "list") or "bucket does not exist" in error.message:
                return QuickthawError(
                    f"the bucket {self._name} does not exist; create it, or correct the store's URL"
                )
            return NotFound(f"{self.url} has no {key}")
        if error.code in (401, 403):
            grant = f"storage.objects.{action}" + (" and .delete" if action == "create" else "")
            return QuickthawError(f"access to {key} in {self.url} is denied; grant {grant}")
        if error.code in _TRANSIENT:
            return Unavailable(f"{self.url} failed on {key} ({error.code}); try again later")
        return QuickthawError(f"{self.url} refuses a request for {key} ({error}); check its URL")


def _upload_options(size: int) -> dict[str, Any]:
    return {**_ONCE, "timeout": UPLOAD_SILENCE_SECONDS} if is_large(size) else _ONCE


def _credentials(*scopes: str) -> Any:
    if os.environ.get("STORAGE_EMULATOR_HOST"):
        return AnonymousCredentials()
    return google.auth.default([*storage.Client.SCOPE, *scopes])[0]
