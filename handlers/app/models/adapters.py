"""Holds a served LoRA adapter, which is built, loaded and replaced as a model is."""

from __future__ import annotations

from functools import partial
from threading import Event
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from quickthaw.artifact import refs
from quickthaw.artifact.finder import Finder, Permit
from quickthaw.artifact.manifest import Manifest
from quickthaw.loading import Loader

from .catalog import Entry
from .deployment import BuildPermit, Deployment
from .pool import Reserve

if TYPE_CHECKING:
    from quickthaw import Lora, Model


class AdapterDeployment(Deployment):
    """Loads an adapter for one loaded model. A listed one is replaced when its ref moves."""

    def __init__(
        self,
        entry: Entry,
        base: Loader,
        model: Model,
        reserve: Reserve,
        permit: BuildPermit,
    ) -> None:
        new_loader: Any = partial(_AdapterLoader, entry, base, model, reserve)
        super().__init__(entry.name, new_loader, permit)

    def lora(self, cancelled: Event) -> Lora:
        return cast(_LoadedAdapter, self.model(cancelled)).lora

    def _has_room_beside(self, manifest: Manifest) -> bool:
        return True  # since its loader waits for room


class _LoadedAdapter(NamedTuple):
    """Gives an adapter the members of `Model` that `Deployment` uses."""

    lora: Lora
    artifact: str
    digest: str

    def wait(self, seconds: float | None = None) -> bool:
        return True


class _AdapterLoader:
    """Gives an adapter's loader the members of `Loader` that `Deployment` uses."""

    def __init__(
        self, entry: Entry, base: Loader, model: Model, reserve: Reserve, permit: Permit
    ) -> None:
        self._model, self._reserve, self.has_begun = model, reserve, Event()
        self._loader = base.lora(entry.source, permit)
        if ref := entry.adapter_ref:
            self._loader.finder = Finder(ref.name.digest, partial(refs.follow, base.store, ref))
        self.finder = self._loader.finder

    def start(self, manifest: Manifest) -> _LoadedAdapter:
        self._reserve(manifest.size)
        lora = self._loader.start(self._model, manifest)
        self._reserve(lora.size)
        return _LoadedAdapter(lora, lora.artifact, lora.digest)
