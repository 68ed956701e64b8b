"""Implements a store in S3 or a compatible service: s3://bucket/prefix."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from quickthaw import QuickthawError, Store

from .s3_direct import DirectClient
from .uploads import is_large

if TYPE_CHECKING:
    from .s3_boto import Bucket


class S3Store(Store):
    """Uses a `DirectClient` where it can, to avoid boto3's import, and else boto3."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._name, _, prefix = url.partition("://")[2].partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        if not self._name:
            raise QuickthawError(f"the store {url} names no bucket; write s3://bucket/prefix")
        self._lock = threading.Lock()
        self._boto: Bucket | None = None
        self._direct = DirectClient.from_environment(url, self._name)

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        is_whole = not start and stop is None
        span = None if is_whole else f"bytes={start}-{'' if stop is None else stop - 1}"
        return bytes(self._get(key, span)[0])

    def read_view(self, key: str, start: int, stop: int) -> bytes | memoryview:
        return self._get(key, f"bytes={start}-{stop - 1}")[0]

    def read_tagged(self, key: str) -> tuple[bytes, str]:
        content, tag = self._get(key, None)
        return bytes(content), tag

    def read_tagged_range(self, key: str, start: int, stop: int) -> tuple[bytes, str]:
        """Returns a range and the ETag of the version that it is from, or "" if it is empty."""
        content, tag = self._get(key, f"bytes={start}-{stop - 1}")
        return bytes(content), tag

    def tag(self, key: str) -> str | None:
        """Returns the ETag of an object of any size, or None if there is no object."""
        return self._bucket().tag(self._prefix + key)

    def write(self, key: str, content: bytes | Path) -> None:
        # A reply waits for its stored response, even on a cold start.
        direct, key = self._direct, self._prefix + key
        if (
            direct
            and isinstance(content, bytes)
            and not is_large(len(content))
            and direct.put(key, content)
        ):
            return
        self._bucket().put(key, content)

    def write_if(self, key: str, content: bytes | Path, tag: str | None) -> bool:
        return self._bucket().put_if(self._prefix + key, content, tag)

    def delete(self, key: str) -> None:
        self._bucket().delete(self._prefix + key)

    def objects(self, folder: str) -> Iterator[tuple[str, int, float]]:
        for key, size, age in self._bucket().objects(f"{self._prefix}{folder}/"):
            yield key.removeprefix(self._prefix), size, age

    def presign(self, key: str, seconds: int, upload_bytes: int | None = None) -> str:
        return self._bucket().presign(self._prefix + key, seconds, upload_bytes)

    def renew(self) -> None:
        for client in (self._direct, self._boto):
            if client:
                client.close()
        self._direct, self._boto = DirectClient.from_environment(self.url, self._name), None

    def _get(self, key: str, span: str | None) -> tuple[bytes | memoryview, str]:
        if direct := self._direct:
            if reply := direct.get(self._prefix + key, span):
                return reply
            self._direct = None
            direct.close()
        return self._bucket().get(self._prefix + key, span)

    def _bucket(self) -> "Bucket":
        with self._lock:
            from .s3_boto import Bucket

            self._boto = self._boto or Bucket(self.url, self._name)
            return self._boto
