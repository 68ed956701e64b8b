"""Makes one attempt at a job under a lease, from claiming the job to recording how it ended."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial

from quickthaw import ApiError, NotFound, QuickthawError, Unavailable
from quickthaw.artifact.records import Damaged
from quickthaw.contracts.store import jittered

from ..app.application import App
from ..app.call import without_cause
from ..app.context import CallContext
from . import builds
from .draft_build import DraftBuild
from .failures import needs_another_worker
from .job import BATCH, BUILD, CHUNK, COMPLETED, INCOMPLETE, Job, Outcome
from .service import JobService

_RENEWALS = 4  # how often a lease is renewed within its length
_LONGEST_PAUSE, _MOST_DOUBLINGS = 900, 8

_log = logging.getLogger("quickthaw")


class Attempt:
    def __init__(
        self,
        jobs: JobService,
        app: App,
        id: str,
        deadline: float | None,
        on_last_line: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_last_line` is called when a chunk of a batch begins its last line."""
        self.id, self.holder = id, os.urandom(8).hex()
        self.cancelled = threading.Event()
        """Setting this stops the work, and requeues the job unless its caller has cancelled it."""
        self._app, self._jobs, self._deadline = app, jobs, deadline
        self._has_run, self._on_last_line = threading.Event(), on_last_line

    def make(self, is_over: Callable[[], bool]) -> Job | None:
        """Claims and runs the job, and retries writing its outcome until `is_over()` is true."""
        ending: Callable[[Job], Job] = partial(Job.released, holder=self.holder)
        with suppress(Unavailable):  # the claim may have been written, so it is released below
            job = self._jobs.store.change(self.id, self._claimed)
            if not job or job.holder != self.holder:
                return job
            threading.Thread(target=self._keep_renewing, daemon=True).start()
            try:
                ending = self._run(job, is_over)
            finally:
                self._has_run.set()
        while True:
            try:
                return self._jobs.store.change(self.id, ending)
            except Unavailable:
                if is_over():
                    raise
                time.sleep(jittered(1))

    def _claimed(self, job: Job) -> Job:
        return job.claimed(self.holder, time.time(), self._jobs.lease_seconds)

    def _keep_renewing(self) -> None:
        def renewed(job: Job) -> Job:
            return job.renewed(self.holder, time.time() + self._jobs.lease_seconds)

        while not self._has_run.wait(self._jobs.lease_seconds / _RENEWALS):
            with suppress(QuickthawError):
                job = self._jobs.store.change(self.id, renewed)
                if not job or job.holder != self.holder:
                    return self.cancelled.set()

    def _run(self, job: Job, is_over: Callable[[], bool]) -> Callable[[Job], Job]:
        """Runs the job, and returns the change to its record that ends the attempt."""
        special = {BUILD: self._build, BATCH: self._end_batch, CHUNK: self._answer_chunk}
        try:
            outcome = special.get(job.route, self._answer)(job)
        except (Unavailable, MemoryError):
            waited = time.time() - job.created
            pause = min(max(self._jobs.lease_seconds / 4, waited / 10), _LONGEST_PAUSE)
            due = 0 if is_over() else time.time() + pause
            return partial(Job.released, holder=self.holder, due=due)
        except Exception as error:
            pause = self._jobs.lease_seconds / 4 * 2 ** min(len(job.spent), _MOST_DOUBLINGS)
            number, due = len(job.spent) + 1, time.time() + pause
            message = "attempt %d at %s has failed, and it waits %.0f s"
            _log.error(message, number, job.id, pause, exc_info=error)
            return partial(Job.released, holder=self.holder, due=due, is_spent=True)
        if not outcome:  # a chunk has lines left
            return partial(Job.released, holder=self.holder)
        return lambda latest: latest.answered(self.holder, outcome, time.time())

    def _answer(self, job: Job) -> Outcome:
        """Runs the job's request. Raises `Unavailable` if a later attempt may succeed."""
        try:
            body = self._jobs.store.body(job)
        except (NotFound, Damaged):
            return Outcome.failure("input_lost", "its input is gone or damaged; submit it again")
        context = CallContext(
            id=job.id,
            deadline=self._deadline,
            caller=job.caller,
            may_freeze=bool(self._deadline),
            is_job=True,
            model=job.model,
            cancelled=self.cancelled,
        )
        response = self._app.execute(job.route, body, context)
        model = response.entry.name if response.entry else None
        if not (error := response.error):
            if response.incomplete == "deadline" and not response.has_results:
                raise QuickthawError("the deadline came before its first token; raise the timeout")
            status = INCOMPLETE if response.incomplete else COMPLETED
            return Outcome(status, response.encode().body, cut_by=response.incomplete, model=model)
        if needs_another_worker(error, job.model, self._app):
            raise Unavailable(str(error))
        if error.code == "model_not_loaded" and len(job.spent) + 1 >= job.most_attempts:
            return Outcome.failure(error.code, without_cause(error.code, job.id))
        if error.status >= 500:
            raise QuickthawError(str(error))
        return Outcome.failure(error.code or "invalid_request", str(error))._replace(model=model)

    def _build(self, job: Job) -> Outcome:
        models = self._app.models
        try:
            entry = models.catalog.choose(job.model, job.caller, is_required=bool(job.model))
            is_draft = builds.DRAFT in json.loads(self._jobs.store.body(job))
            with models.use(entry, self.cancelled) as deployment:
                subject = DraftBuild(deployment) if is_draft else deployment
                return builds.run(subject, self._deadline, self.cancelled)
        except (ApiError, CancelledError) as error:  # as when an adapter's base is not yet built
            raise Unavailable(f"the build cannot begin: {error}") from None

    def _answer_chunk(self, job: Job) -> Outcome | None:
        from .batches.chunk import ChunkRun

        return ChunkRun(
            self._jobs, self._app, job, self._deadline, self.cancelled, self._on_last_line
        ).run()

    def _end_batch(self, job: Job) -> Outcome:
        from .batches import ending

        return ending.finish(self._jobs, job)
