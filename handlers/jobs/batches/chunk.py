"""Answers the lines of one chunk, as many at once as the engine batches."""

import json
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, wait
from contextlib import suppress
from functools import partial

from quickthaw import ApiError, QuickthawError, Unavailable
from quickthaw.artifact.records import digest

from ...app.application import App
from ...app.call import without_cause
from ...app.context import CallContext, ChildEvent
from ...app.response import Response
from ...process import in_background
from ..failures import needs_another_worker, with_retries
from ..fingerprints import fingerprint
from ..job import ATTEMPTS, CANCELLED, COMPLETED, INCOMPLETE, Job, Outcome
from ..service import JobService
from ..store import id_time
from .batch import COMMAND_LINE, chunk_index, early_status
from .parts import Line, Parts, Result, Results, Saved

LINES_AT_ONCE = 64  # the most sequences in one of the scheduler's steps

_LOST_ATTEMPTS = ATTEMPTS - 1  # after which the first line that has no result fails
_LINES_AFTER_TIMEOUT = 8
_SAVES = 4  # how often new results are saved within the length of a lease
_ID_PREFIXES = {"/v1/responses": "resp"}


class ChunkRun:
    """Makes one attempt at a chunk, from the results that earlier attempts have saved."""

    def __init__(
        self,
        jobs: JobService,
        app: App,
        job: Job,
        deadline: float | None,
        cancelled: threading.Event,
        on_last_line: Callable[[], None],
    ) -> None:
        """`on_last_line` is called when the last line begins, so that the next chunk can come."""
        self._jobs, self._app, self._job, self._deadline = jobs, app, job, deadline
        self._stopping, self._on_last_line = ChildEvent(cancelled), on_last_line
        self._parts, self._index = Parts(jobs.store.backend, job.batch), chunk_index(job.id)
        self._saved = Saved.parse(job.progress) if job.progress else None
        self._has_left_lines = False  # for another worker, or until an outage is over

    def run(self) -> Outcome | None:
        """Returns the chunk's outcome, or None if it has lines left for its next attempt."""
        if self._is_batch_over():
            return Outcome(CANCELLED)
        lines = self._parts.lines(self._index)
        with self._parts.results(self._saved) as results:
            before, left = len(results), [each for each in lines if not results.has(each.number)]
            try:
                if len(self._job.spent) < 2:
                    self._answer_together(left, results, self._on_last_line)
                else:
                    self._answer_one_by_one(left[:LINES_AT_ONCE], results)
            finally:
                self._stopping.set()
            if len(results) == len(lines):
                return Outcome(COMPLETED)
            if self._has_left_lines and not self._is_late():
                raise Unavailable("this worker cannot answer some of the lines now")
            if len(results) == before and self._is_late():
                raise QuickthawError("the deadline came before any line's end; raise the timeout")
            return None

    def _answer_one_by_one(self, lines: Sequence[Line], results: Results) -> None:
        """Finds a line that kills workers or outlasts their deadline, so that it fails alone."""
        if lines and len(self._job.spent) >= _LOST_ATTEMPTS:
            cause = f"its worker died, failed or ran out of time {_LOST_ATTEMPTS} times"
            error = ("worker_lost", f"{cause}; the workers' logs have the cause")
            lines = [lines[0]._replace(error=error), *lines[1:]]
        for line in lines:
            self._answer_together([line], results, lambda: None)

    def _answer_together(
        self, lines: Sequence[Line], results: Results, on_last_line: Callable[[], None]
    ) -> None:
        waiting = deque(lines)

        def answer_in_turn() -> None:
            while not (self._stopping.is_set() or self._is_late()):
                try:
                    line = waiting.popleft()
                except IndexError:
                    return
                if line is lines[-1]:
                    on_last_line()
                if result := self._answer(line):
                    results.add(result)

        # Long answers that share the cores with so many others may all miss the deadline.
        most = _LINES_AFTER_TIMEOUT if self._deadline and self._job.spent else LINES_AT_ONCE
        threads = [in_background(answer_in_turn) for _ in lines[:most]]
        while wait(threads, self._jobs.lease_seconds / _SAVES).not_done:
            with suppress(Unavailable):  # the lines go on, and the next save has them all
                self._save(results)
                if self._is_batch_over():
                    self._stopping.set()
        self._save(results)
        for each in threads:
            each.result()

    def _save(self, results: Results) -> None:
        if len(results) == (self._saved.lines if self._saved else 0):
            return
        saved, holder = self._parts.save(self._index, results), self._job.holder
        change = partial(Job.advanced, holder=holder, progress=saved.name)
        if not (job := self._jobs.store.change(self._job.id, change)) or job.holder != holder:
            return self._stopping.set()
        older, self._saved = self._saved, saved
        if older:
            self._parts.discard(older)

    def _answer(self, line: Line) -> Result | None:
        """Returns a line's result, or None if it must run again later."""
        if line.error:
            return Result.failure(line, *line.error)
        if line.earlier and line.earlier[0] == self._fingerprint(line):
            hashed, response = line.earlier
            return Result(line.number, line.custom_id, response, None, hashed, is_reused=True)

        def execute() -> Response:
            nonlocal line
            line = self._routed(line)  # anew for each try, since the model may have failed to load
            return self._execute(line, self._id(line))

        reply, id = with_retries(execute), self._id(line)
        if not (outcome := self._outcome(line, id, reply)):
            return None
        if line.webhook and (earlier := self._announce(line, id, outcome)):
            return Result.of(line, id, earlier)
        loaded = reply.loaded if self._job.caller == COMMAND_LINE and not outcome.error else None
        return Result.of(line, id, outcome, fingerprint(loaded) if loaded else None)

    def _outcome(self, line: Line, id: str, reply: Response) -> Outcome | None:
        if reply.incomplete == "deadline" or (reply.error and self._is_late()):
            return None
        if not (error := reply.error):
            status = INCOMPLETE if reply.incomplete else COMPLETED
            return Outcome(status, reply.encode().body, cut_by=reply.incomplete)
        if needs_another_worker(error, line.model, self._app):
            self._has_left_lines |= error.status != 499
            return None
        if error.status < 500:
            return Outcome.failure(error.code or "invalid_request", str(error))
        message = str(error) if self._job.caller == COMMAND_LINE else without_cause(error.code, id)
        return Outcome.failure(error.code or "server_error", message)

    def _announce(self, line: Line, id: str, outcome: Outcome) -> Outcome | None:
        """Queues a line's own webhook, by storing the line as a job that has ended.

        If an earlier attempt has done so, this returns its outcome, which the webhook carries.
        """
        jobs, chunk, now = self._jobs, self._job, time.time()
        metadata = json.dumps(json.loads(line.body).get("metadata") or {}).encode()
        job = Job(id, chunk.caller, chunk.line, line.path, now, jobs.lifetime, line.webhook)
        job = job._replace(metadata=metadata, model=line.model).finished(outcome, now)
        earlier = None if jobs.store.add(job, b"") else jobs.store.read(id)
        jobs.enqueue(job)
        return Outcome(earlier.status, earlier.result, earlier.error) if earlier else None

    def _id(self, line: Line) -> str:
        """Returns an id that is the same in every attempt, and sorts by age as a job's does."""
        start = id_time(self._job.created + line.number / 1e6)
        rest = digest(self._job.id, line.number)[len(start) :]
        return f"{_ID_PREFIXES.get(line.path, 'req')}_{start}{rest}"

    def _routed(self, line: Line) -> Line:
        """Returns the line with the route for its model, if its body alone does not say which."""
        target = line.is_ambiguous and self._app.target(json.loads(line.body), self._context(line))
        return line._replace(path=target.path) if target else line

    def _execute(self, line: Line, id: str) -> Response:
        return self._app.execute(line.path, line.body, self._context(line, id))

    def _context(self, line: Line, id: str | None = None) -> CallContext:
        return CallContext(
            id=id,
            deadline=self._deadline,
            caller=self._job.caller,
            may_freeze=bool(self._deadline),
            can_stream=False,
            is_job=True,
            batch=self._job.batch,
            model=line.model,
            cancelled=ChildEvent(self._stopping),
        )

    def _fingerprint(self, line: Line) -> str | None:
        """Returns the fingerprint of the model that would answer a line here, if that loads."""
        models = self._app.models
        with suppress(QuickthawError, ApiError, CancelledError):
            name = line.model or json.loads(line.body).get("model")
            entry = models.catalog.choose(name, self._job.caller, is_required=bool(line.model))
            # With `_stopping` itself, the pool would take the other lines for nested requests.
            with models.load(entry, ChildEvent(self._stopping)) as loaded:
                return fingerprint(loaded)
        return None

    def _is_batch_over(self) -> bool:
        batch = self._jobs.store.read(self._job.batch)
        return not batch or bool(batch.ended or early_status(batch))

    def _is_late(self) -> bool:
        return time.time() >= (self._deadline or math.inf)
