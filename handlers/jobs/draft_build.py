"""Builds the draft model or the MTP head of a deployment's model, as the work of a job."""

import threading
from concurrent.futures import CancelledError, wait
from typing import Any

from quickthaw import QuickthawError, registry

from .. import process
from ..app.models.deployment import DRAFT_LOADER, Deployment

_CANCEL_SECONDS = 0.1


class DraftBuild:
    """Has the members of `Deployment` that `builds.run` uses. It does not load the draft."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._is_abandoned = deployment, False
        self._lease: Any = None

    def ensure_built(self, cancelled: threading.Event) -> None:
        model = self._deployment.loader
        if not model.config.draft:
            raise QuickthawError("the worker has no --draft, and needs that of the function")
        draft = registry.engine_parts[DRAFT_LOADER](model.name, model.config, self._keep)
        building = process.in_background(draft.finder.find)
        while not wait([building], _CANCEL_SECONDS).done:
            if cancelled.is_set():
                raise CancelledError
        building.result()

    def abandon_build(self, reason: Exception) -> None:
        """Releases the build's lease, which a frozen process must not keep."""
        self._is_abandoned = True
        if self._lease:
            self._lease.release()

    def _keep(self, lease: Any) -> None:
        if self._is_abandoned:  # or the build would take a new lease once it has lost this one
            raise CancelledError
        self._lease = lease or self._lease
