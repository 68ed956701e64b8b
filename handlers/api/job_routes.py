"""Answers the routes of jobs and batches."""

import time
from collections.abc import Callable
from functools import partial

from quickthaw import ApiError

from ..app import json_text
from ..app.application import App
from ..app.call import Call
from ..app.response import Response
from ..app.routing import Match
from ..jobs import paging, submission
from ..jobs.job import BATCH, Job, Json
from ..jobs.service import JobService
from ..jobs.store import BATCHES, JOBS
from . import endpoints
from .request import Request


def answer_job(jobs: JobService, call: Call, match: Match) -> Response:
    if match.name == endpoints.JOBS:
        # A page of results could be too large, and each can be fetched.
        return _list(jobs, call, JOBS, lambda job: _view(job._replace(result=None)))
    job = jobs.find(call.caller.name, match.parameters["id"])
    if match.name == endpoints.DELETE_JOB:
        jobs.store.delete(job)
        return Response.of({"id": job.id, "object": "job", "deleted": True})
    if match.name == endpoints.REDELIVER:
        job = jobs.redeliver(job)
    elif match.name == endpoints.CANCEL_JOB:
        job = jobs.cancel(job)
    return Response.of(_view(job))


def answer_batch(
    app: App, jobs: JobService, call: Call, match: Match, request: Request
) -> Response:
    from ..jobs.batches import creation
    from ..jobs.batches.parts import current_view

    caller = call.caller.name
    if match.name == endpoints.BATCHES:
        return _list(jobs, call, BATCHES, lambda each: current_view(jobs.store.backend, each))
    if match.name == endpoints.CREATE_BATCH:
        jobs.check_host(request.may_freeze)
        key = submission.idempotency_key("batch", request.headers.get("idempotency-key", ""))
        length = request.headers.get("content-length", "")
        with app.limits.admit(caller, request.read_body, length) as content:
            fields = json_text.parse_object(content)
            batch = creation.from_file(jobs, caller, fields, key, request.deadline)
    else:
        batch = jobs.find(caller, match.parameters["id"], "batch")
        if batch.route != BATCH:
            raise ApiError(404, "that is a job, not a batch; use /v1/jobs", "job_not_found")
        if match.name == endpoints.CANCEL_BATCH:
            batch = jobs.cancel(batch)
    return Response.of(current_view(jobs.store.backend, batch))


def check_may_list(call: Call) -> None:
    """Refuses a caller that stands for many users, whom only their ids keep apart."""
    if call.caller.cache_salt is None:
        cause = f"the caller {call.caller.name} stands for many users, and so cannot list"
        raise ApiError(403, f"{cause}; keep your ids, or use an API key", "cannot_list")


def _list(jobs: JobService, call: Call, kind: str, view: Callable[[Job], Json]) -> Response:
    def found(id: str) -> Json | None:
        job = jobs.store.read(id)
        return view(job) if job and not job.has_expired(time.time()) else None

    check_may_list(call)
    ids = partial(jobs.store.listing.ids, call.caller.name, kind)
    return Response.of(paging.page(ids, found, call.context.query))


def _view(job: Job) -> Json:
    return job.view() | {"webhook": job.delivery_view()}
