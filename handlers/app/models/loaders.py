"""Loads one of several models, within the memory that its pool gives it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from quickthaw import NotFound, machine
from quickthaw.artifact import refs
from quickthaw.artifact.finder import Finder, Permit
from quickthaw.artifact.manifest import Manifest

from .catalog import Entry
from .deployment import BuildPermit, Deployment, ServingLoader, check_fits
from .pool import MemoryLimits, Reserve

if TYPE_CHECKING:
    from quickthaw import Model, Store
    from quickthaw.contracts.backend import Backend, Demand, Placement

_BYTES_PER_MODEL = 16 << 20  # for its activations and Python's objects
_BYTES_PER_CHARACTER = 20  # of its documents, which become the tokenizer and the grammars' tables
_DRAFT_BYTES = 64 << 20  # a draft model gets these, and half the size of its model's weights


class PooledDeployment(Deployment):
    """Holds one of several models, and tells their pool how much memory it takes."""

    def __init__(
        self,
        entry: Entry,
        limits: MemoryLimits,
        reserve: Reserve,
        permit: BuildPermit,
        on_drop: Callable[[], None],
    ) -> None:
        self._limits, self._reserve = limits, reserve
        self._size = self._old_size = 0  # the second is of a model that is being replaced
        super().__init__(
            entry.name, partial(_PooledLoader, entry, limits, self._count), permit, on_drop
        )

    def _count(self, size: int) -> None:
        self._reserve(self._old_size + size)
        self._size = size

    def _has_room_beside(self, manifest: Manifest) -> bool:
        both = self._size + max(self._size, manifest.size)
        return both <= self._limits.models and super()._has_room_beside(manifest)

    def _load_beside(self, manifest: Manifest) -> None:
        self._old_size = self._size
        try:
            super()._load_beside(manifest)
        except BaseException:
            self._size = self._old_size
            raise
        finally:
            self._old_size = 0
            self._reserve(self._size)


class _PooledLoader(ServingLoader):
    """Loads a model with a limited KV cache, and reserves its memory first."""

    def __init__(
        self, entry: Entry, limits: MemoryLimits, reserve: Reserve, permit: Permit
    ) -> None:
        self._entry, self._limits, self._reserve = entry, limits, reserve
        super().__init__(entry.source, entry.config, permit)
        self._limited = _LimitedBackend(self.backend, limits.kv_cache)
        self.backend = lambda: cast("Backend", self._limited)  # type: ignore[assignment]

    def _finder(self, model: str, permit: Permit) -> Finder:
        ref = self._entry.ref
        return _ref_finder(self.store, ref) if ref else super()._finder(model, permit)

    def start(self, manifest: Manifest) -> Model:
        if manifest.size > self._limits.models:  # all others would be unloaded, perhaps in vain
            check_fits(self, manifest)
        # The exact size needs the model's config, which the first reads must not wait for.
        self._reserve(manifest.size + _BYTES_PER_MODEL)
        model = super().start(manifest)
        runtime = model.runtime
        documents = _BYTES_PER_CHARACTER * sum(map(len, runtime.documents.values()))
        images = runtime.spare_bytes // 2 if runtime.vision_encoder else 0
        size = self._limited.size(runtime.pages) + documents + images + _BYTES_PER_MODEL
        if draft := runtime.scheduler.speculator.draft_model:
            # Its size is unknown until it loads, and by then the pool may be full.
            draft.memory = min(manifest.size // 2 + _DRAFT_BYTES, self._limits.models - size)
            size += max(0, draft.memory)
        self._reserve(size)
        return model


def _ref_finder(store: Store, name: refs.Name) -> Finder:
    """Returns a finder that follows a ref, and knows no source to download or to build from."""

    def look() -> Manifest:
        if not (ref := refs.read(store, name)):
            raise NotFound(f"{store.url} has no {name}; build or promote it")
        return refs.follow(store, ref)

    return Finder(name.digest, look)


class _LimitedBackend:
    """Wraps a backend to limit the KV cache, for which it would otherwise use all spare memory."""

    def __init__(self, backend: Callable[[], Backend], kv_bytes: int) -> None:
        self._backend, self._kv_bytes = backend, kv_bytes
        self._fixed_bytes = self._token_bytes = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend(), name)

    def place(self, demand: Demand) -> Placement:
        from quickthaw.graph.nodes import caches

        backend = self._backend()
        placement = backend.place(demand)
        items = sum(each.token_items for each in caches(demand.graph))
        self._token_bytes = max(1, round(backend.kv_item_bytes * items))
        # What the placement does not leave spare is the weights and any recurrent state.
        taken = machine.memory().size - placement.spare - backend.overhead
        self._fixed_bytes = max(taken, sum(demand.sizes.values()))
        tokens = min(placement.tokens, max(demand.least, self._kv_bytes // self._token_bytes))
        return placement._replace(tokens=tokens, spare=min(placement.spare, self._kv_bytes))

    def size(self, pages: int) -> int:
        """Returns the bytes of the model that was placed last, once its KV cache is full."""
        from quickthaw.contracts.step import PAGE_TOKENS

        return self._fixed_bytes + pages * PAGE_TOKENS * self._token_bytes
