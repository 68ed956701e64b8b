"""Gives each request the model or LoRA adapter that it names, and loads that if need be."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

from quickthaw import ApiError, InvalidRequest
from quickthaw.loading import Loader

from .catalog import Catalog, Entry
from .deployment import BuildPermit, Deployment, ServingLoader
from .pool import MemoryLimits, Pool, Reserve
from .settings import read_catalog

if TYPE_CHECKING:
    from quickthaw import Lora, Model

    from .adapters import AdapterDeployment


class Loaded(NamedTuple):
    """Holds what answers a request."""

    loader: Loader
    model: Model
    lora: Lora | None = None


class ServedModels:
    """Serves a catalog. If that has only one model, it starts to load at once and then stays."""

    def __init__(self, catalog: Catalog, permit: BuildPermit = lambda _: None) -> None:
        """`permit` raises to forbid a build."""
        self.catalog, self._permit = catalog, permit
        # A bad setting must fail before a restore starts, and a single model needs none.
        self._limits = (
            MemoryLimits(0, 0, 0)
            if catalog.is_single
            else MemoryLimits.read(catalog.may_have_adapters)
        )
        self._models = Pool(self._limits.models, self._forget_outdated_adapters)
        self._adapters = Pool(self._limits.adapters)
        self.only: Deployment | None = None
        """The deployment of the catalog's `only_model`."""
        if entry := catalog.only_model:
            new_loader = partial(ServingLoader, entry.source, entry.config)
            self.only = Deployment(entry.name, new_loader, permit, self._forget_outdated_adapters)

    @classmethod
    def of(cls, model: str, **options: Any) -> Self:
        """Serves one model, with the keywords of `quickthaw.load`."""
        return cls(read_catalog([model], options=options))

    @contextmanager
    def load(self, entry: Entry, cancelled: threading.Event) -> Iterator[Loaded]:
        """Yields an entry's model, whose weights may still be arriving, and keeps it loaded."""
        with self._use_model(entry.base or entry, cancelled) as base:
            model = base.model(cancelled)
            if not entry.base:
                yield Loaded(base.loader, model)
                return
            with self._use_adapter(entry, base, model, cancelled) as adapter:
                yield Loaded(base.loader, model, adapter.lora(cancelled))

    @contextmanager
    def use(self, entry: Entry, cancelled: threading.Event) -> Iterator[Deployment]:
        """Yields an entry's deployment, without waiting for it to load."""
        with self._use_model(entry.base or entry, cancelled) as base:
            if not entry.base:
                yield base
                return
            with self._use_adapter(entry, base, base.model(cancelled), cancelled) as own:
                yield own

    def peek(self, entry: Entry) -> Deployment | None:
        """Returns the deployment that a request for an entry would wait for now, if any."""
        base = self.only or self._models.peek((entry.base or entry).identity)
        if not (entry.base and base and (model := base.loaded())):
            return base
        return self._adapters.peek((weakref.ref(model), entry.identity))

    def is_warm(self, entry: Entry) -> bool:
        """Says whether all of an entry's weights are in memory. It never waits."""
        needed = map(self.peek, filter(None, (entry.base, entry)))
        return all(each and each.is_whole() for each in needed)

    def is_ready(self) -> bool:
        """Says whether the only model has loaded. Several load on demand, and so are ready."""
        return not self.only or self.only.is_ready()

    def main_task(
        self, name: object, caller: str, deadline: float | None, cancelled: threading.Event
    ) -> str | None:
        """Returns the task that a model is made for, or None if it has not loaded in time."""
        with suppress(ApiError, InvalidRequest, CancelledError):  # the request then meets these
            entry = self.catalog.choose(name, caller)
            with self._use_model(entry.base or entry, cancelled) as deployment:
                return deployment.main_task(deadline, cancelled)
        return None

    def wait_for_reads(self) -> None:
        """Blocks briefly until the only model's first reads have left."""
        if self.only:
            self.only.wait_for_reads()

    def renew(self) -> None:
        """Drops the store's connections and credentials, which a snapshot must not keep."""
        self.catalog.store.renew()
        for each in (*self._deployments(), *self._adapters.deployments()):
            each.check_ref_soon()

    def _deployments(self) -> list[Deployment]:
        return [self.only] if self.only else self._models.deployments()

    @contextmanager
    def _use_model(self, entry: Entry, cancelled: threading.Event) -> Iterator[Deployment]:
        if self.only:
            yield self.only
            return
        from .loaders import PooledDeployment

        def make(reserve: Reserve) -> Deployment:
            on_drop = self._forget_outdated_adapters
            return PooledDeployment(entry, self._limits, reserve, self._permit, on_drop)

        with self._models.use(entry.identity, make, cancelled) as deployment:
            yield deployment

    @contextmanager
    def _use_adapter(
        self, entry: Entry, base: Deployment, model: Model, cancelled: threading.Event
    ) -> Iterator[AdapterDeployment]:
        from .adapters import AdapterDeployment

        make = partial(AdapterDeployment, entry, base.loader, model, permit=self._permit)
        try:
            with self._adapters.use((weakref.ref(model), entry.identity), make, cancelled) as own:
                yield cast(AdapterDeployment, own)
        finally:
            if base.loaded() is not model:  # it may have been replaced before the adapter was added
                self._forget_outdated_adapters()

    def _forget_outdated_adapters(self) -> None:
        """Drops the adapters of unloaded or replaced models, which they would keep in memory."""
        current = [each.loaded() for each in self._deployments()]
        self._adapters.forget(lambda key: key[0]() not in current)
