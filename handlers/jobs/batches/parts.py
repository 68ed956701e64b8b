"""Stores the parts of a batch that is under way: each chunk's lines, and its results so far.

A chunk's results are one object, whose name has their counts. Each save writes a larger one and
then deletes the last, so the largest has all the results so far, each once.
"""

import json
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from typing import IO, NamedTuple, Self

import msgpack

from quickthaw import Store
from quickthaw.artifact import records

from .. import streaming
from ..job import Job, Json, Outcome
from . import batch

VERSION = 1
PARTS = "jobs/batches"

_DELETERS = 16


class Line(NamedTuple):
    """Holds a line's request. The names of its fields are the keys of the stored record."""

    number: int
    custom_id: str = "null"  # as JSON
    path: str = ""
    body: bytes = b""
    model: str | None = None  # the model that it requires, as a job's
    error: tuple[str, str] | None = None  # a code and a message, if it cannot run
    digest: str = ""  # of its text
    earlier: tuple[str, bytes] | None = None  # an earlier run's fingerprint and response
    webhook: str | None = None
    is_ambiguous: bool = False  # several routes claim its body, so `path` depends on its model


class Result(NamedTuple):
    """Holds a line's result. The names of its fields are the keys of the stored record."""

    number: int
    custom_id: str  # as JSON
    response: bytes | None = None  # as JSON
    error: str | None = None  # as JSON
    fingerprint: str | None = None  # set if a later run of the command line may reuse it
    is_reused: bool = False

    @classmethod
    def of(cls, line: Line, id: str, outcome: Outcome, fingerprint: str | None = None) -> Self:
        """Returns the result of a line that has run as the request `id`."""
        if outcome.error:
            return cls.failure(line, **outcome.error)
        fields = b'"status_code": 200, "request_id": "%s", "body": %s' % (
            id.encode(),
            outcome.result,
        )
        return cls(line.number, line.custom_id, b"{%s}" % fields, None, fingerprint)

    @classmethod
    def failure(cls, line: Line, code: str, message: str) -> Self:
        error = {"code": code, "message": f"line {line.number}: {message}", "line": line.number}
        return cls(line.number, line.custom_id, error=json.dumps(error))

    def output(self, id_suffix: str = "") -> bytes:
        """Returns the line of an output file."""
        id = f"batch_req_{self.number}{id_suffix}"
        start = f'{{"id": "{id}", "custom_id": {self.custom_id}, "response": '
        end = f', "error": {self.error or "null"}}}\n'
        return b"".join((start.encode(), self.response or b"null", end.encode()))


class Saved(NamedTuple):
    """Names one save of a chunk's results."""

    chunk: int
    lines: int
    failed: int

    @classmethod
    def parse(cls, name: str) -> Self:
        return cls(*map(int, name.split("-")))

    @property
    def name(self) -> str:
        return "-".join(map(str, self))


class Results:
    """Holds one chunk's results in a temporary file, since replies may be large."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.failed, self.lock = file, 0, threading.Lock()
        self._places: dict[int, tuple[int, int]] = {}  # the start and the size, by line number

    def __len__(self) -> int:
        return len(self._places)

    def add(self, result: Result) -> None:
        content = msgpack.packb(records.pack(VERSION, result._asdict()))
        with self.lock:
            self._places[result.number] = self.file.seek(0, os.SEEK_END), len(content)
            self.file.write(content)
            self.failed += bool(result.error)

    def has(self, number: int) -> bool:
        return number in self._places

    def get(self, number: int) -> Result:
        start, size = self._places[number]
        self.file.seek(start)
        return _result(msgpack.unpackb(self.file.read(size)), self.file.name)

    def numbers(self) -> list[int]:
        return sorted(self._places)


class Parts:
    """Reads and writes the parts of one batch."""

    def __init__(self, store: Store, id: str) -> None:
        self._store = store
        self._lines, self._results = f"{PARTS}/{id}-lines", f"{PARTS}/{id}-results"

    def write_lines(self, chunk: int, lines: Sequence[Line]) -> None:
        content = records.pack(VERSION, {"lines": [each._asdict() for each in lines]})
        self._store.write(f"{self._lines}/{chunk}", content)

    def lines(self, chunk: int) -> list[Line]:
        key = f"{self._lines}/{chunk}"
        record = records.retry_if_damaged(
            lambda: records.unpack(VERSION, self._store.read(key), key)
        )
        return [records.known(Line, each) for each in record["lines"]]

    def saved(self) -> dict[int, Saved]:
        """Returns the largest save of each chunk that has any, by the chunk's index."""
        names = (key.rpartition("/")[2] for key, _, _ in self._store.objects(self._results))
        return {each.chunk: each for each in sorted(map(Saved.parse, names))}

    @contextmanager
    def results(self, saved: Saved | None) -> Iterator[Results]:
        """Yields a copy of the saved results, to which more can be added."""
        with streaming.temporary_file() as file:
            yield records.retry_if_damaged(lambda: self._copy(saved, file))

    def save(self, chunk: int, results: Results) -> Saved:
        """Stores a copy of the results, so that no line waits for the store to add its own."""
        with streaming.temporary_file() as copy:
            with results.lock:
                saved = Saved(chunk, len(results), results.failed)
                results.file.seek(0)
                shutil.copyfileobj(results.file, copy)
            streaming.upload(copy, self._store, f"{self._results}/{saved.name}")
        return saved

    def discard(self, saved: Saved) -> None:
        self._store.delete(f"{self._results}/{saved.name}")

    def delete(self) -> None:
        listed = chain(self._store.objects(self._lines), self._store.objects(self._results))
        with ThreadPoolExecutor(_DELETERS) as pool:
            list(pool.map(self._store.delete, [key for key, _, _ in listed]))

    def _copy(self, saved: Saved | None, file: IO[bytes]) -> Results:
        file.truncate(0)
        results = Results(file)
        if not saved:
            return results
        key = f"{self._results}/{saved.name}"
        damaged = records.Damaged(f"{key} is corrupt", "create the batch again")
        source = streaming.reader(streaming.ranges(self._store, key))
        try:
            for content in msgpack.Unpacker(source, max_buffer_size=0):
                results.add(_result(content, key))
        except (ValueError, records.Damaged):
            raise damaged from None
        if len(results) != saved.lines:
            raise damaged
        return results


def current_view(store: Store, job: Job) -> Json:
    """Returns OpenAI's batch object, with the counts so far."""
    saved = [] if job.ended else Parts(store, job.id).saved().values()
    failed = sum(each.failed for each in saved)
    return batch.view(job, sum(each.lines for each in saved) - failed, failed)


def _result(content: bytes, name: str) -> Result:
    return records.known(Result, records.unpack(VERSION, content, name))
