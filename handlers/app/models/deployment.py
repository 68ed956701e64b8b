"""Holds one served model or adapter, which loads in the background and follows its ref."""

from __future__ import annotations

import gc
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from quickthaw import NotFound, QuickthawError, Setting, machine
from quickthaw.artifact.finder import Permit
from quickthaw.artifact.manifest import Manifest
from quickthaw.loading import Loader

from ... import process

if TYPE_CHECKING:
    from quickthaw import Model

DRAFT_LOADER = "draft-loader"  # the engine part that gives the loader of a model's draft
LOOKUP_SECONDS = 1  # how long a request waits for the ref; a later request uses a slow answer
_CANCEL_SECONDS = 0.1
_HEAD_START_SECONDS = 1  # the longest that slow imports wait for the first ranged read
REFRESH_SECONDS = Setting("REFRESH_SECONDS", 60.0)

_log = logging.getLogger("quickthaw")


class _Lease(Protocol):
    def release(self) -> None: ...


class MissingDraft(NamedTuple):
    """Stands in for a deployment, when `permit` is asked about building its model's draft."""

    name: str  # the deployment's
    subject: str  # the draft's


class ServingLoader(Loader):
    """Loads a model for a server, where work that is put off would stall other requests."""

    def start(self, manifest: Manifest) -> Model:
        model = super().start(manifest)
        cast(Any, model.tokenizer).parse_now()
        return model


class Deployment:
    """Loads a model in the background, and replaces it when its ref moves.

    All but the first load happens during requests, since a host may freeze between them.
    """

    def __init__(
        self,
        name: str,
        new_loader: Callable[[Permit], Loader],
        permit: BuildPermit,
        on_drop: Callable[[], None] = lambda: None,
    ) -> None:
        """Starts to load. `permit` raises to forbid a build.

        `on_drop` is called when a model is being replaced, to release whatever else refers to it.
        """
        self.name, self._permit, self._must_build = name, permit, False
        self._on_drop = on_drop
        self.loader = new_loader(self._on_miss)
        self.is_building = False  # also true while waiting for another process's build
        self._lease: _Lease | None = None
        self._wanted = object()  # identifies the latest load, so that an abandoned one stops
        self._interval = REFRESH_SECONDS.get()
        self._lock, self._started = threading.Lock(), time.monotonic()
        self._checked_at = time.time()
        self._lookup: Future[Manifest] | None = None
        self._model: Future[Model] = process.in_background(self._load)
        has_begun = self.loader.has_begun  # a load that fails has no reads to wait for
        self._model.add_done_callback(lambda _: has_begun.set())

    @property
    def subject(self) -> str:
        return self.loader.finder.subject

    def model(self, cancelled: threading.Event | None = None) -> Model:
        """Returns the model, whose weights may still be arriving. Retries a failed load."""
        self._maintain(may_follow=True)
        while not wait([loading := self._model], _CANCEL_SECONDS).done:
            if cancelled and cancelled.is_set():
                raise CancelledError
        return loading.result()

    def ensure_built(self, cancelled: threading.Event) -> None:
        """Waits until the store has the artifact, and builds it without asking `permit`."""
        self._must_build = True
        try:
            with self._lock:
                if self._model.done() and not self._is_stored():
                    self._reload()  # this process still has what the store has lost
            self.model(cancelled)
        finally:
            self._must_build = False

    def _is_stored(self) -> bool:
        with suppress(NotFound):
            return bool(self.loader.finder.look())
        return False

    def abandon_build(self, reason: Exception) -> None:
        """Fails the load and releases the build's lease, which a frozen process must not keep."""
        with self._lock:
            if not self._model.done():
                self._wanted, self._model, self.is_building = None, Future(), False
                self._model.set_exception(reason)
                if self._lease:
                    self._lease.release()

    def first(self) -> Model:
        """Waits for the load that is under way, and never starts another."""
        return self._model.result()

    def loaded(self) -> Model | None:
        """Returns the model that answers requests now, or None. It never waits."""
        is_loaded = (loading := self._model).done() and not loading.exception()
        return loading.result() if is_loaded else None

    def main_task(self, deadline: float | None, cancelled: threading.Event) -> str | None:
        """Returns the task that the model is made for, or None if it has not loaded in time."""
        self._maintain(may_follow=False)
        while not wait([loading := self._model], _CANCEL_SECONDS).done:
            if cancelled.is_set() or (deadline and time.time() >= deadline):
                return None
        if loading.exception():
            return None
        from quickthaw.engine.tracing import main_task

        return main_task(loading.result().runtime.architecture)

    def wait_for_reads(self) -> None:
        """Blocks briefly until the first ranged reads have left, so that no import delays them."""
        self.loader.has_begun.wait(self._started + _HEAD_START_SECONDS - time.monotonic())

    def is_ready(self) -> bool:
        """Says whether all the weights have arrived. It never waits."""
        self._maintain(may_follow=False)
        return self.is_whole() or False

    def check_ref_soon(self) -> None:
        """Makes the next request check the ref, as it must after a snapshot."""
        self._checked_at, self._lookup = 0, None

    def _maintain(self, may_follow: bool) -> None:
        """Retries a failed load or follows the ref, unless another request is doing so."""
        if self._lock.acquire(blocking=False):
            try:
                if self.is_whole() is None:
                    self._reload()
                elif may_follow and self._model.done():
                    self._follow()
            finally:
                self._lock.release()

    def is_whole(self) -> bool | None:
        """Says whether all the weights have arrived, or returns None if the load has failed."""
        try:
            return (loading := self._model).done() and loading.result().wait(0)
        except Exception:
            return None

    def _load(self) -> Model:
        self._wanted = mine = object()
        self.is_building = False
        manifest = self.loader.finder.find()
        if self._wanted is not mine:
            raise CancelledError
        self._checked_at, self.is_building = time.time(), False
        return self._start(manifest)

    def _start(self, manifest: Manifest) -> Model:
        model, name, permit = self.loader.start(manifest), self.name, self._permit
        is_model = isinstance(self.loader, ServingLoader)  # and no adapter
        if is_model and (draft := model.runtime.scheduler.speculator.draft_model):
            draft.permit = lambda subject: permit(MissingDraft(name, subject))
        return model

    def _on_miss(self, lease: Any) -> None:
        self.loader.has_begun.set()  # no reads will leave for a long time
        if not self._must_build:
            self._permit(self)
        self._lease, self.is_building = lease or self._lease, True

    def _reload(self) -> None:
        self._model = Future()
        self._on_drop()
        gc.collect()  # a failure's traceback holds the weights in a cycle
        self._model = process.in_background(self._load)

    def _follow(self) -> None:
        """Polls the ref at intervals, and switches to its artifact if that has changed."""
        # This uses the wall clock, since a monotonic one may stand still during a freeze.
        if not self._lookup and abs(time.time() - self._checked_at) >= self._interval:
            self._checked_at = time.time()
            self._lookup = process.in_background(self.loader.finder.look)
            wait([self._lookup], LOOKUP_SECONDS)
        if not self._lookup or not self._lookup.done():
            return
        look, self._lookup = self._lookup, None
        try:
            if self._is_running(look.result()):
                return
            self._change_to(self.loader.finder.look())  # the first answer may be hours old
        except QuickthawError as error:
            _log.warning("%s stays at %s: %s", self.name, self._model.result().artifact, str(error))
        gc.collect()

    def _is_running(self, manifest: Manifest) -> bool:
        return manifest.digest == self._model.result().digest

    def _change_to(self, manifest: Manifest) -> None:
        """Switches models. If both fit in memory, the old one serves until the new is loaded."""
        if self._is_running(manifest):
            return
        if not self._has_room_beside(manifest):
            check_fits(self.loader, manifest)
            return self._reload()
        self._load_beside(manifest)
        self._on_drop()

    def _load_beside(self, manifest: Manifest) -> None:
        successor = self._start(manifest)
        successor.wait()
        self._model = Future()
        self._model.set_result(successor)

    def _has_room_beside(self, manifest: Manifest) -> bool:
        return process.resident_bytes() + manifest.size <= 0.75 * machine.memory().size


BuildPermit = Callable[[Deployment | MissingDraft], None]
"""Raises to forbid a build."""


def check_fits(loader: Loader, manifest: Manifest) -> None:
    """Refuses an artifact that this process could not run, without reading its weights."""
    from quickthaw.restore.download import Download
    from quickthaw.restore.packed_model import PackedModel

    manifest.check_plugins()
    documents = Download(loader.store, manifest, weights=False).documents()
    loader.check_size(documents, PackedModel(manifest, loader.backend()).sizes)
