"""Reads a batch file, and turns each of its lines into a request or into that line's error."""

import io
import json
import math
import re
import sqlite3
import string
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import lru_cache
from itertools import count
from typing import Any

from quickthaw import ApiError, InvalidRequest
from quickthaw.artifact.records import digest

from ...app import json_text, limits
from ...app.routing import RouteTable, Target
from .. import streaming
from ..service import JobService
from .batch import COMMAND_LINE
from .parts import Line

MOST_LINES = 1_000_000  # unless the command line runs the batch

_LINES_PER_REQUEST = 4  # at most, since blank ones take time too
_BOM = "\ufeff"  # files that were joined have one at the start of each part
_OTHER_FILES = {
    "\x1f\udc8b|PK\x03\x04": "is compressed; unpack it",
    r"\s*(\[\s*(\{|$)|\{\s*$)": "is one JSON value, and not JSONL; put each request on one line",
}


class BadFile(InvalidRequest):
    """The whole file is unusable, as was found at a `line`."""

    def __init__(self, fault: str, line: int | None = None) -> None:
        super().__init__(f"the file {fault}")
        self.line = line


def read(
    jobs: JobService, caller: str, content: Iterator[bytes], endpoint: str | None
) -> Iterator[Line]:
    """Yields the lines that are not blank. Without an `endpoint`, each may have its own route."""
    with closing(sqlite3.connect("")) as seen:  # a temporary database spills to disk
        parser = _Parser(jobs, caller, endpoint, seen)
        most = math.inf if caller == COMMAND_LINE else MOST_LINES
        for lines, (number, text) in enumerate(texts(content, _LINES_PER_REQUEST * most), 1):
            if lines > most:
                raise BadFile(f"has over {MOST_LINES:,} requests; split it", number)
            yield parser.parse(number, text)


def texts(content: Iterator[bytes], most: float = math.inf) -> Iterator[tuple[int, bytes]]:
    """Yields the number and the UTF-8 of each line that is not blank. An overlong one is cut."""
    file, is_first = streaming.reader(content), True
    encoding = json.detect_encoding(file.peek(4)[:4])
    # Bytes that are not UTF-8 pass through, so that only their own line fails.
    decoded = io.TextIOWrapper(file, encoding, "surrogateescape")
    for number in count(1):
        try:
            text = piece = decoded.readline(limits.BODY_BYTES + 8)
            while piece and not piece.endswith("\n"):
                piece = decoded.readline(limits.BODY_BYTES)
        except UnicodeError:
            fault = f"is broken {encoding.upper()} after line {number - 1}; save it as UTF-8"
            raise BadFile(fault, number) from None
        if not text:
            break
        if number > most:
            raise BadFile(f"has over {most:,} lines; split it, or remove the blank ones", number)
        if text := text.lstrip(_BOM).strip(string.whitespace):
            for pattern, fault in _OTHER_FILES.items() if is_first else ():
                if re.match(pattern, text):
                    raise BadFile(fault, number)
            is_first = False
            yield number, text.encode(errors="surrogateescape")
    if is_first:
        raise BadFile("has no lines; check it")


class _Parser:
    """Checks what a line has besides its request, which is left to the worker."""

    def __init__(
        self, jobs: JobService, caller: str, endpoint: str | None, seen: sqlite3.Connection
    ) -> None:
        self._jobs, self._caller, self._endpoint, self._seen = jobs, caller, endpoint, seen
        self._routes = RouteTable()
        self._route = lru_cache(self._routes.task_route)
        seen.execute("CREATE TABLE ids (digest TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")

    def parse(self, number: int, text: bytes) -> Line:
        line = Line(number, digest=digest(text))
        try:
            if len(text) > limits.BODY_BYTES:
                raise limits.too_large()
            fields = json_text.parse_object(text, "the line")
            line = line._replace(custom_id=self._custom_id(fields, number))
            return self._with_request(line, fields)
        except (InvalidRequest, ApiError) as error:
            code = error.code if isinstance(error, ApiError) else None
            return line._replace(error=(code or "invalid_request", str(error)))

    def _custom_id(self, fields: Mapping[str, Any], number: int) -> str:
        """Returns the id as JSON. The command line's output is in order, and so needs no ids."""
        given = fields.get("custom_id")
        text = json.dumps(given)
        if self._caller == COMMAND_LINE:
            return text
        if given is None:
            raise ApiError(400, 'the line has no "custom_id"; give it one', "missing_custom_id")
        key = digest(text)
        if not self._seen.execute(
            "INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, number)
        ).rowcount:
            (first,) = self._seen.execute("SELECT line FROM ids WHERE digest = ?", [key]).fetchone()
            message = f"line {first} has the custom_id {text:.100} too; give each line its own"
            raise ApiError(400, message, "duplicate_custom_id")
        return text

    def _with_request(self, line: Line, fields: Mapping[str, Any]) -> Line:
        if not isinstance(body := fields.get("body"), dict):
            raise InvalidRequest('the line has no "body"; put the request there')
        if body.get("stream"):
            raise InvalidRequest("a batch cannot stream; leave out stream")
        if (webhook := body.get("webhook")) is not None and self._caller != COMMAND_LINE:
            raise InvalidRequest("a line cannot have a webhook; give the batch one")
        url = fields.get("url") or self._endpoint
        asked: list[object] = []  # this process may have no model, so the worker asks again
        if not (
            target := Target(str(url), body) if url else self._routes.target(body, asked.append)
        ):
            raise InvalidRequest('the line has no "url", and its body is for no route; give one')
        if self._endpoint and target.path.rstrip("/") != self._endpoint.rstrip("/"):
            message = f"the line's url is not the batch's endpoint, {self._endpoint}; correct it"
            raise ApiError(400, message, "mismatched_endpoint")
        match, _ = self._route(str(fields.get("method") or "POST").upper(), target.path)
        if webhook is not None:  # refuses what a job would
            self._jobs.prepare(self._caller, match.path, body, None, "job")
        # Without a required model, a worker of one model would answer for them all.
        catalog = self._jobs.catalog
        model = catalog.choose(body.get("model"), self._caller).name if catalog else None
        text = json.dumps(body | match.parameters, ensure_ascii=False)
        content = text.encode(errors="surrogatepass")
        line = line._replace(path=match.path, is_ambiguous=bool(asked))
        return line._replace(body=content, model=model, webhook=webhook)
