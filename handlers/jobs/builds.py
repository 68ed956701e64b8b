"""Runs a model's or a draft's build as a job, if a request ran out of time or may not build."""

import logging
import threading
import time
from concurrent.futures import CancelledError

from quickthaw import ApiError, QuickthawError, Setting, Unavailable

from ..app.models.deployment import Deployment, MissingDraft
from .draft_build import DraftBuild
from .job import BUILD, COMPLETED, FAILED, Job, Outcome
from .service import JobService

DRAFT = "draft"  # marks the body of a job that builds a model's draft

_CALLER = "(builds)"  # no key can have this name
_BUILD_AS_JOB = Setting("BUILD_AS_JOB", False)
_REMEDY = "run `quickthaw build` on a machine that has the time, disk and memory"

_log = logging.getLogger("quickthaw")


def hand_over(jobs: JobService, deployment: Deployment) -> None:
    """Turns the build under way into a job and raises a 503, if this host takes jobs."""
    if jobs.obstacle(may_freeze=True):
        return  # then the build goes on here, whenever this process runs
    _submit(jobs, deployment)
    deployment.abandon_build(_being_built())
    raise _being_built()


def _submit(jobs: JobService, deployment: Deployment | MissingDraft) -> None:
    if (job := _latest(jobs, deployment)) and job.status == COMPLETED:  # but is lost again
        jobs.store.forget(jobs.key(_CALLER, deployment.subject))
    body = {DRAFT: True} if isinstance(deployment, MissingDraft) else {}
    try:
        jobs.submit(_CALLER, BUILD, body, deployment.subject, model=deployment.name)
    except QuickthawError:  # a worker may be forbidden to send; the sweep then queues the job
        if not _latest(jobs, deployment):
            raise


def permit(jobs: JobService, deployment: Deployment | MissingDraft) -> None:
    """Raises if a job is building the model, has failed to build it, or should build it."""
    obstacle = jobs.obstacle(may_freeze=True)
    job = None if obstacle else _latest(jobs, deployment)
    if job and not job.ended:
        raise _being_built()
    if job and job.status == FAILED and job.error:
        _log.error("the build has failed: %s", job.error["message"])
        message = (
            "the model could not be built; the operator must see the log, or run `quickthaw build`"
        )
        raise ApiError(500, message, "build_failed", {"X-Should-Retry": "false"})
    if _BUILD_AS_JOB.get():
        if obstacle:
            raise QuickthawError(f"QUICKTHAW_BUILD_AS_JOB is on, but {obstacle}")
        _submit(jobs, deployment)
        raise _being_built()


def run(
    deployment: Deployment | DraftBuild, deadline: float | None, cancelled: threading.Event
) -> Outcome:
    """Builds the model, as the work of a job."""
    seconds = deadline - time.time() if deadline else threading.TIMEOUT_MAX
    timer = threading.Timer(seconds, cancelled.set)
    timer.daemon = True
    timer.start()
    try:
        deployment.ensure_built(cancelled)
        return Outcome(COMPLETED)
    except CancelledError:
        deployment.abandon_build(stopped := Unavailable("the build was stopped; try again"))
        if not deadline or time.time() < deadline - 0.1:
            raise stopped from None
        cause = f"it takes over the {seconds:.0f} s that a worker has"
    except ApiError as refusal:  # `permit` has refused a load that began before this job
        raise Unavailable(str(refusal)) from None
    except Unavailable:
        raise
    except QuickthawError as error:
        cause = str(error)
    finally:
        timer.cancel()
    _log.error("the build has failed: %s", cause)
    return Outcome.failure("build_failed", f"{cause}; {_REMEDY}")


def _latest(jobs: JobService, deployment: Deployment | MissingDraft) -> Job | None:
    ticket = jobs.store.ticket(jobs.key(_CALLER, deployment.subject))
    return jobs.store.read(ticket.job) if ticket else None


def _being_built() -> ApiError:
    message = "the model is being built; try again"
    return ApiError(503, message, "model_building", {"Retry-After": "30"})
