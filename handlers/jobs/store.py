"""Keeps jobs in the store. Each has a record, an input while it is open, and its caller's marks."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from quickthaw import Store, retry
from quickthaw.artifact import conditional, records
from quickthaw.artifact.stores import open_store, without_retries

from ..app.context import is_internal
from . import listing
from .job import BATCH, CHUNK, ID, Job, is_chunk

VERSION = 1
RECORDS = "jobs/records"
KEYS = "jobs/keys"  # idempotency keys
STATE = "jobs/state"  # what routes have saved for their callers
JOBS, BATCHES = "jobs", "batches"  # the kinds that a caller lists
_OPEN = "jobs/open"  # holds each unsettled job's input by queue, which is how the sweep finds it
_TURNS = "jobs/turns"

Fields = TypeVar("Fields", bound=NamedTuple)


class IdempotencyRecord(NamedTuple):
    """Says which job and which request an idempotency key stands for."""

    job: str
    request: str  # a digest
    expires: float


class StateRecord(NamedTuple):
    """Holds what a route has saved."""

    value: bytes  # as JSON
    expires: float


class _PeriodicClaim(NamedTuple):
    taken: float


class JobStore:
    """Reads and writes job records, inputs, idempotency keys and callers' saved state."""

    def __init__(self, store: Store) -> None:
        self.backend, self._is_checked, self._checking = store, False, threading.Lock()
        self.listing = listing.Listing(store)
        self.open_other = lru_cache(8)(open_store)
        """Opens a store for outputs once, since a new client takes longer than a write."""

    def check(self) -> None:
        """Raises unless the store honours conditional writes."""
        with self._checking:  # some stores allow only one write a second to an object
            if not self._is_checked:
                remedy = "upgrade it, or set QUICKTHAW_JOB_STORE"
                conditional.check(self.backend, "jobs/probe", remedy)
                self._is_checked = True

    def read(self, id: str) -> Job | None:
        return self.read_record(Job, f"{RECORDS}/{id}") if ID.fullmatch(id) else None

    def find(self, id: str) -> Job | None:
        """Returns a job that a user may see, which a batch's chunk is not."""
        return None if is_chunk(id) else self.read(id)

    def add(self, job: Job, body: bytes) -> bool:
        """Stores a new job. The input is written first, so that the sweep can find every job."""
        self.open(job, body)
        if _is_listed(job):
            self.listing.add(job.caller, kind_of(job), job.id)
            if not job.ended:
                self.backend.write(_waiting_key(job), b"")
        return self._swap(f"{RECORDS}/{job.id}", None, None, _pack(job))

    def change(self, id: str, change: Callable[[Job], Job]) -> Job | None:
        """Applies a function to a job's record atomically, and returns the new record."""
        return self._change(Job, f"{RECORDS}/{id}", lambda job: job and change(job))

    def waiting_ids(self, caller: str, kind: str, most: int) -> set[str]:
        """Lists a caller's jobs or batches that have not ended, up to `most`."""
        return set(listing.names(self.backend, listing.folder_of(caller, f"waiting-{kind}"), most))

    def stop_counting(self, job: Job) -> None:
        """Takes a job that has ended or been cancelled out of its caller's waiting ones."""
        if _is_listed(job):
            self.backend.delete(_waiting_key(job))

    def open(self, job: Job, body: bytes = b"") -> None:
        """Stores a job's input, which also lists the job as open."""
        content = records.pack(VERSION, {"body": body})
        self.backend.write(_open_key(job.line, job.id), content)

    def body(self, job: Job) -> bytes:
        read = partial(self.backend.read, key := _open_key(job.line, job.id))
        return bytes(records.retry_if_damaged(lambda: _unpack(read(), key))["body"])

    def close(self, line: str, id: str) -> None:
        """Deletes a job's input, so that the job is no longer listed as open."""
        self.backend.delete(_open_key(line, id))
        if (job := self.read(id)) and job.ended and not job.is_settled:  # redelivered meanwhile
            self.open(job)
        elif job and job.ended:
            self.stop_counting(job)

    def delete(self, job: Job) -> None:
        """Deletes a job and its input. A worker that is running it stops."""
        for key in (f"{RECORDS}/{job.id}", _open_key(job.line, job.id)):
            self.backend.delete(key)
        self.stop_counting(job)
        if _is_listed(job):
            self.listing.delete(job.caller, kind_of(job), job.id)
        if job.route == BATCH:
            from .batches.parts import Parts

            Parts(self.backend, job.id).delete()

    def read_record(self, kind: type[Fields], key: str) -> Fields | None:
        return _decode(kind, conditional.read(self.backend, key), key)

    def write_record(self, key: str, fields: NamedTuple) -> None:
        self.backend.write(key, _pack(fields))

    def state(self, key: str) -> StateRecord | None:
        """Returns the saved state under a key, unless it has expired."""
        state = self.read_record(StateRecord, f"{STATE}/{key}")
        return state if state and state.expires > time.time() else None

    def save_state(self, key: str, state: StateRecord) -> None:
        self.write_record(f"{STATE}/{key}", state)

    def delete_state(self, key: str) -> None:
        self.backend.delete(f"{STATE}/{key}")

    def has_any(self, folder: str) -> bool:
        """Says whether a folder has an object, from the first page of its listing alone."""
        return retry(lambda: any(without_retries(self.backend).objects(folder)))

    def has_open_jobs(self, line: str) -> bool:
        return self.has_any(f"{_OPEN}/{line}")

    def open_jobs(self, line: str) -> Iterator[tuple[str, float]]:
        """Yields the id and the age in seconds of each open job of a queue."""
        for key, _, age in self.backend.objects(f"{_OPEN}/{line}"):
            if ID.fullmatch(id := key.rpartition("/")[2]):
                yield id, age

    def ticket(self, key: str) -> IdempotencyRecord | None:
        ticket = self.read_record(IdempotencyRecord, f"{KEYS}/{key}")
        return ticket if ticket and ticket.expires > time.time() else None

    def reserve(self, key: str, new: IdempotencyRecord) -> IdempotencyRecord:
        """Stores a record for an idempotency key, unless it has one. Returns the one in force."""

        def first(old: IdempotencyRecord | None) -> IdempotencyRecord:
            return old if old and old.expires > time.time() else new

        return self.change_ticket(key, first)

    def change_ticket(
        self, key: str, change: Callable[[IdempotencyRecord | None], IdempotencyRecord]
    ) -> IdempotencyRecord:
        ticket = self._change(IdempotencyRecord, f"{KEYS}/{key}", change)
        assert ticket
        return ticket

    def replace_ticket(self, key: str, new: IdempotencyRecord) -> None:
        self.write_record(f"{KEYS}/{key}", new)

    def forget(self, key: str) -> None:
        self.backend.delete(f"{KEYS}/{key}")

    def claim_chore(self, chore: str, seconds: float) -> bool:
        """Returns True for only one of the processes that ask within `seconds`."""
        mine = _PeriodicClaim(time.time())

        def latest(old: _PeriodicClaim | None) -> _PeriodicClaim:
            return old if old and abs(mine.taken - old.taken) < seconds else mine

        return self._change(_PeriodicClaim, f"{_TURNS}/{chore}", latest) == mine

    def _change(
        self, kind: type[Fields], key: str, change: Callable[[Fields | None], Fields | None]
    ) -> Fields | None:
        while True:
            content, tag = conditional.read_tagged(self.backend, key)
            old = _decode(kind, content, key)
            if (new := change(old)) is None or new == old:
                return old
            if self._swap(key, content, tag, _pack(new, content)):
                return new

    def _swap(self, key: str, old: bytes | None, tag: str | None, new: bytes) -> bool:
        """Writes a record with one call, and reads only to learn why a write was refused."""
        store = self.backend
        return store.write_if(key, new, tag) or conditional.swap(store, key, old, new)


def new_id(prefix: str) -> str:
    """Returns an id that begins with the time in microseconds, so that ids sort by age."""
    return f"{prefix}_{id_time(time.time())}{os.urandom(10).hex()[1:]}"


def id_time(seconds: float) -> str:
    """Returns the digits with which an id of that time begins."""
    return f"{int(seconds * 1e6):013x}"


def kind_of(job: Job) -> str:
    return BATCHES if job.route == BATCH else JOBS


def _is_listed(job: Job) -> bool:
    return job.route != CHUNK and not is_internal(job.caller)


def _waiting_key(job: Job) -> str:
    return f"{listing.folder_of(job.caller, f'waiting-{kind_of(job)}')}/{job.id}"


def _decode(kind: type[Fields], content: bytes | None, key: str) -> Fields | None:
    return None if content is None else records.known(kind, _unpack(content, key))


def _open_key(line: str, id: str) -> str:
    return f"{_OPEN}/{line}/{id}"


def _pack(fields: NamedTuple, old: bytes | None = None) -> bytes:
    """Encodes a record, and keeps any fields of the `old` one that a later release has added."""
    others = {k: v for k, v in _unpack(old, "").items() if k != "checksum"} if old else {}
    return conditional.pack(VERSION, others | fields._asdict())


def _unpack(content: bytes, key: str) -> dict[str, Any]:
    try:
        return records.unpack(VERSION, content, key)
    except records.Damaged as error:
        raise records.Damaged(error.fault, "delete it, and submit the job again") from None
