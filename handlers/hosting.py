"""Holds the one service of a function's process, which variables alone configure."""

from __future__ import annotations

import functools
import logging
import threading
from typing import TYPE_CHECKING

from quickthaw import ApiError, QuickthawError

from . import process
from .app.models.catalog import Catalog
from .app.models.deployment import Deployment, MissingDraft
from .app.models.served import ServedModels
from .app.models.settings import has_models, read_catalog
from .app.response import Response

if TYPE_CHECKING:
    from .api import Service
    from .jobs.service import JobService

_starting = threading.Lock()


def service() -> Service:
    """Returns the service. The first call starts the restore, and does not wait for it."""
    with _starting:
        return _service()


def jobs() -> JobService:
    """Returns the job service, even with no model set, which sweeps and webhooks do not need."""
    return service().jobs if has_models() else _jobs_without_model()


@functools.cache
def _jobs_without_model() -> JobService:
    from .jobs.service import JobService

    return JobService(None)


@functools.cache
def _service() -> Service:
    models = _models()
    from .api import Service  # while the ref and the manifest are on their way

    return Service(models)


@functools.cache  # cached separately, or with a bad limit every request would start a restore
def _models() -> ServedModels:
    if not has_models():
        raise QuickthawError(
            "QUICKTHAW_MODEL is not set; set it to the model to serve, or set QUICKTHAW_MODELS"
        )
    process.tune_process()
    catalog = read_catalog()
    return ServedModels(catalog, functools.partial(_permit_build, catalog))


def _permit_build(catalog: Catalog, missing: Deployment | MissingDraft) -> None:
    from .jobs import builds
    from .jobs.service import JobService

    builds.permit(JobService(catalog), missing)


def misconfigured(error: QuickthawError) -> Response:
    """Logs why `service` has failed, and returns a 500 that hides the cause from the caller."""
    logging.getLogger("quickthaw").error("the service cannot start", exc_info=error)
    return Response.of_error(
        ApiError(500, "the function is set up wrongly; its log has the cause")
    ).encode()
