"""Keeps each caller's files in the job store: the inputs and the outputs of batches."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Annotated, Literal, NamedTuple, TypedDict

from msgspec import Meta

from quickthaw import ApiError, NotFound, Setting
from quickthaw.artifact.records import digest
from quickthaw.artifact.stores import without_retries

from . import streaming
from .job import Json
from .store import JobStore, new_id

FILES = "jobs/files"

_ID = re.compile("file-[0-9a-f]{32}")
_CONTENT = ".jsonl"  # follows the key of a file's record
_RESERVED = ".reserved-"  # follows that key too, and comes before a number of bytes
_URL_SECONDS = 3600  # for which a presigned URL works
_RESERVED_SECONDS = 2 * _URL_SECONDS  # an upload has only to begin while its URL works
_MOST_FILES = 10_000  # of one caller
_FILE_MB = Setting("FILE_MB", 512.0, least=0.001)
_CALLER_FILES_GB = Setting("CALLER_FILES_GB", 20.0)


class Expiry(TypedDict):
    anchor: Literal["created_at"]
    seconds: Annotated[int, Meta(ge=3600, le=30 * 24 * 3600)]


class File(NamedTuple):
    """A file's record. The names of its fields are the keys of the stored record."""

    id: str
    filename: str
    purpose: str
    size: int
    created: float
    expires: float
    is_pending: bool = False  # whether its content has still to come through a presigned URL

    def view(self) -> Json:
        return {
            "id": self.id,
            "object": "file",
            "bytes": self.size,
            "created_at": int(self.created),
            "expires_at": int(self.expires),
            "filename": self.filename,
            "purpose": self.purpose,
            "status": "pending" if self.is_pending else "processed",
        }


def new_file(filename: str, purpose: str, size: int, seconds: float) -> File:
    now = time.time()
    return File(new_id("file").replace("_", "-"), filename, purpose, size, now, now + seconds)


def check_size(size: int) -> None:
    if size > _FILE_MB.get() * 2**20:
        cause = f"the file is over {_FILE_MB.get():g} MB"
        raise ApiError(413, f"{cause}; split it, or raise QUICKTHAW_FILE_MB", "file_too_large")


class Files:
    """Stores, finds and deletes one caller's files."""

    def __init__(self, store: JobStore, caller: str) -> None:
        self._store, self._folder = store, f"{FILES}/{digest(caller)}"

    def check_room(self, size: int) -> None:
        """Refuses one more file if that would put the caller over its limits."""
        check_size(size)
        _check_quota([*self._sizes(), size])

    def add(self, file: File, content: IO[bytes]) -> None:
        """Stores a file, whose content is in a `temporary_file`, whatever the limits are."""
        streaming.upload(content, self._store.backend, self._key(file.id) + _CONTENT)
        self._store.write_record(self._key(file.id), file)

    def add_if_room(self, file: File, content: IO[bytes]) -> None:
        """Does `add`, or refuses a file that would put the caller over its limits."""
        with self._reserving(file) as reservation:
            self.add(file, content)
        self._store.backend.delete(reservation)

    def expect(self, file: File) -> str:
        """Stores a file's record, and returns the URL to which its content must be PUT.

        The reservation stays even if the file is deleted, since nothing can withdraw the URL.
        """
        with self._reserving(file):
            url = self.url(file, "PUT")
            self._store.write_record(self._key(file.id), file)
        return url

    def url(self, file: File, method: str) -> str:
        """Returns a presigned URL of a file's content."""
        backend, key = without_retries(self._store.backend), self._key(file.id) + _CONTENT
        if not (url := backend.presign(key, _URL_SECONDS, file.size if method == "PUT" else None)):
            message = "this server's store has no presigned URLs; use a server that streams files"
            raise ApiError(400, message, "cannot_presign")
        return url

    def ids(self) -> list[str]:
        listed = self._store.backend.objects(self._folder)
        return list(filter(_ID.fullmatch, (key.rpartition("/")[2] for key, _, _ in listed)))

    def get(self, id: str) -> File | None:
        file = self._store.read_record(File, self._key(id)) if _ID.fullmatch(id) else None
        if not file or file.expires < time.time():
            return None
        return file._replace(is_pending=not self._has_arrived(file)) if file.is_pending else file

    def find(self, id: str) -> File:
        if not (file := self.get(id)):
            message = "you have no such file; check its id, and that it has not expired"
            raise ApiError(404, message, "file_not_found")
        return file

    def content(self, file: File) -> Iterator[bytes]:
        if file.is_pending:
            message = f"the file has no content yet; PUT its {file.size:,} bytes to its upload_url"
            raise ApiError(400, message, "file_pending")
        return streaming.ranges(self._store.backend, self._key(file.id) + _CONTENT)

    def delete(self, id: str) -> None:
        self._store.backend.delete(self._key(id))
        self._store.backend.delete(self._key(id) + _CONTENT)

    @contextmanager
    def _reserving(self, file: File) -> Iterator[str]:
        """Reserves a file's bytes, and yields the reservation's key. An error cancels it.

        It is written before the files are counted, so that uploads at the same time see each other.
        """
        check_size(file.size)
        self._store.backend.write(key := f"{self._key(file.id)}{_RESERVED}{file.size}", b"")
        try:
            _check_quota(self._sizes())
            yield key
        except Exception:
            self._store.backend.delete(key)
            raise

    def _sizes(self) -> list[int]:
        """Returns the bytes of each file that has a record, content or a reservation."""
        sizes: dict[str, int] = {}
        for key, size, age in self._store.backend.objects(self._folder):
            file, _, reserved = key.removesuffix(_CONTENT).partition(_RESERVED)
            if not reserved or age <= _RESERVED_SECONDS:
                held = size if key.endswith(_CONTENT) else int(reserved or 0)
                sizes[file] = max(held, sizes.get(file, 0))
        return list(sizes.values())

    def _has_arrived(self, file: File) -> bool:
        """Says whether the content is there, with exactly the size that was declared."""
        key = self._key(file.id) + _CONTENT
        try:
            return len(self._store.backend.read(key, file.size - 1, file.size + 1)) == 1
        except NotFound:
            return False

    def _key(self, id: str) -> str:
        return f"{self._folder}/{id}"


def delete_if_expired(store: JobStore, key: str, age: float) -> None:
    """Deletes an old reservation, or a record or content if the record has expired or is gone."""
    if _RESERVED in key:
        has_expired = age > _RESERVED_SECONDS
    else:
        file = store.read_record(File, key.removesuffix(_CONTENT))
        has_expired = not file or file.expires < time.time()
    if has_expired:
        store.backend.delete(key)


def _check_quota(sizes: Sequence[int]) -> None:
    gigabytes = _CALLER_FILES_GB.get()
    if len(sizes) > _MOST_FILES or sum(sizes) > gigabytes * 2**30:
        raise ApiError(
            400,
            f"one caller may keep {_MOST_FILES:,} files, and {gigabytes:g} GB of them, and an "
            f"upload_url counts for {_RESERVED_SECONDS // 3600} hours even if its file is deleted; "
            "delete some, wait, or raise QUICKTHAW_CALLER_FILES_GB",
            "file_quota_exceeded",
        )
