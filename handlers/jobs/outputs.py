"""Writes a job's result to an object, unless a job for a later version of its input has come."""

import logging
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, cast

from quickthaw import NotFound, QuickthawError, Store, Unavailable, retry
from quickthaw.artifact import records
from quickthaw.artifact.stores import without_retries

from ..app import json_text
from . import streaming
from .job import BATCH, Job, Output
from .store import IdempotencyRecord, JobStore

_LONGEST_PAUSE = 900

_log = logging.getLogger("quickthaw")


def claim(store: JobStore, new: Output, seconds: float) -> tuple[Output, str | None]:
    """Returns the latest claim on an output, and the id of any job that `new` has replaced."""
    replaced = None

    def latest(old: IdempotencyRecord | None) -> IdempotencyRecord:
        nonlocal replaced
        if old and old.expires > time.time() and old.request >= new.version:
            return old
        replaced = old.job if old else None
        return IdempotencyRecord(new.job, new.version, time.time() + seconds)

    ticket = store.change_ticket(_key(new.url), latest)
    return Output(ticket.job, new.url, ticket.request), replaced if ticket.job == new.job else None


def try_publishing(store: JobStore, job: Job, least_pause: float) -> float | None:
    """Writes a job that has ended to its output. If that fails, returns the seconds to wait."""
    assert job.output and job.ended
    try:
        if job.route != BATCH or job.error:  # a batch that has run has written its lines there
            write(store, job, job.output, json_text.encode(job.view()) + b"\n")
    except QuickthawError as error:
        _log.error("the result of %s cannot be written: %s", job.id, str(error))
        if time.time() < job.expires:
            return min(max(least_pause, (time.time() - job.ended) / 10), _LONGEST_PAUSE)
    store.change(job.id, Job.published)
    return None


def write(store: JobStore, job: Job, url: str, content: bytes | Path) -> None:
    """Writes an object for a job, unless the job has lost its claim on it."""
    bucket, key = streaming.in_store(url, store.open_other)
    if not job.input_version:
        bucket.write(key, content)
        return
    # A plugin's store may have only what `Store` asks for, and then needs the content in memory.
    inner = without_retries(bucket)
    writer = cast(_LargeObjects, inner) if hasattr(inner, "tag") else _InMemory(inner)
    for _ in range(records.ATTEMPTS):
        # The tag is read before the claim, so that a later job's write makes the condition false.
        tag = retry(partial(writer.tag, key))
        if (ticket := store.ticket(_key(url))) and ticket.job != job.id:
            return
        if tag and isinstance(content, bytes) and _holds(bucket, key, content):
            return
        if retry(partial(writer.write_if, key, content, tag)):
            return
    raise Unavailable(f"{key} in {bucket.url} keeps changing; try again later")


class _LargeObjects(Protocol):
    """Declares how the built-in stores replace an object of any size, in constant memory."""

    def tag(self, key: str) -> str | None: ...

    def write_if(self, key: str, content: bytes | Path, tag: str | None) -> bool: ...


class _InMemory(NamedTuple):
    """Gives any store the methods of `_LargeObjects`."""

    store: Store

    def tag(self, key: str) -> str | None:
        with suppress(NotFound):
            return self.store.read_tagged(key)[1]
        return None

    def write_if(self, key: str, content: bytes | Path, tag: str | None) -> bool:
        whole = content if isinstance(content, bytes) else content.read_bytes()
        return self.store.write_if(key, whole, tag)


def _holds(bucket: Store, key: str, content: bytes) -> bool:
    with suppress(NotFound):
        return bucket.read(key, 0, len(content) + 1) == content
    return False


def _key(url: str) -> str:
    return records.digest("output", url)
