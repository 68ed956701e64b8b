"""Keeps deployments within an amount of memory, by unloading the least recently used."""

import gc
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

from quickthaw import Setting, Unavailable, machine

from ... import process
from ..context import ChildEvent
from .deployment import Deployment

Reserve = Callable[[int], None]
"""Sets the bytes that a deployment takes. It blocks until there is room for them."""

_POLL_SECONDS = 0.05  # since neither a cancellation nor the end of a restore wakes a waiter
_PATIENCE_SECONDS = 5  # how long a load waits before a busy deployment stops taking requests
_NESTED_SECONDS = 60  # how long a nested request waits, since a cycle may pass through two pools
_MODELS_GB = Setting("MODELS_GB", 0.0)
_PROCESS_BYTES = 110 << 20  # for Python and its libraries
_MODELS_SHARE = 0.75  # of the memory; the rest is for requests' bodies and replies
_ADAPTERS_SHARE = 1 / 8  # of the models' memory
_KV_SHARE = 1 / 4  # of the same, for each model's KV cache

_log = logging.getLogger("quickthaw")


class MemoryLimits(NamedTuple):
    """Divides the memory of a deployment that has several models or adapters, in bytes."""

    models: int
    adapters: int
    kv_cache: int  # for each model, unless its --context needs more

    @classmethod
    def read(cls, may_have_adapters: bool) -> Self:
        size = _MODELS_GB.get() * 2**30 or _MODELS_SHARE * machine.memory().size - _PROCESS_BYTES
        adapters = int(_ADAPTERS_SHARE * size) if may_have_adapters else 0
        return cls(int(size) - adapters, adapters, int(_KV_SHARE * size))


@dataclass(eq=False)
class _Slot:
    key: Hashable
    deployment: Deployment | None = None  # None only while it is being made
    size: int = 0
    users: list[threading.Event] = field(default_factory=list)  # each request's `cancelled`

    @property
    def is_busy(self) -> bool:
        """Says whether requests are using it, or its restore still is."""
        return bool(self.users or (self.deployment and self.deployment.is_whole() is False))

    @property
    def has_failed(self) -> bool:
        return bool(self.deployment and self.deployment.is_whole() is None)


class Pool:
    """Holds loaded deployments, and never unloads one that a request is using.

    A load that finds no room waits its turn. If others stay busy for too long, new requests for the
    least recently used one wait too, so that it can be unloaded.

    A request that a route makes with `app.execute` is nested. Its caller cannot end first, so it
    never waits for what its caller is using, nor behind a load that may be waiting for that.
    """

    def __init__(self, size: int, on_unload: Callable[[], None] = lambda: None) -> None:
        self._size, self._on_unload = size, on_unload
        self._changed = threading.Condition()
        self._slots: OrderedDict[Hashable, _Slot] = OrderedDict()  # the least recently used first
        self._waiting: list[_Slot] = []  # those that wait for room, in order
        self._draining: _Slot | None = None  # takes no new requests

    def peek(self, key: Hashable) -> Deployment | None:
        """Returns a deployment that is loaded or loading, without counting that as a use."""
        slot = self._slots.get(key)
        return slot.deployment if slot else None

    def deployments(self) -> list[Deployment]:
        with self._changed:
            return [slot.deployment for slot in self._slots.values() if slot.deployment]

    @contextmanager
    def use(
        self, key: Hashable, make: Callable[[Reserve], Deployment], cancelled: threading.Event
    ) -> Iterator[Deployment]:
        """Yields the deployment with a key, which it makes if need be, and keeps it loaded."""
        with self._changed:
            while (slot := self._slots.get(key)) and slot is self._draining:
                if self._held_by_callers(cancelled):
                    break
                if cancelled.is_set():
                    raise CancelledError
                self._changed.wait(_POLL_SECONDS)
            slot = slot or _Slot(key)
            slot.deployment = slot.deployment or make(partial(self._reserve, slot))
            self._slots[key] = slot
            slot.users.append(cancelled)
            self._slots.move_to_end(key)
        try:
            yield slot.deployment
        finally:
            with self._changed:
                slot.users.remove(cancelled)
                if self._slots.get(key) is slot:
                    self._slots.move_to_end(key)
                self._changed.notify_all()

    def forget(self, is_outdated: Callable[[Any], bool]) -> None:
        """Drops some deployments. Requests that are using one keep it until they end."""
        with self._changed:
            for key in list(filter(is_outdated, self._slots)):
                del self._slots[key]

    def _reserve(self, slot: _Slot, size: int) -> None:
        with self._changed:
            self._waiting.append(slot)
        try:
            since = time.monotonic()
            while self._unload_one_for(slot, size, since):
                self._on_unload()
                gc.collect()  # a model has cycles, and its memory is needed now
                process.trim_heap()
        finally:
            with self._changed:
                if self._next()[0] is slot:
                    self._draining = None
                self._waiting.remove(slot)
                self._changed.notify_all()

    def _unload_one_for(self, slot: _Slot, size: int, since: float) -> bool:
        """Waits to unload a deployment and returns True, or to reserve `size` and returns False."""
        with self._changed:
            while True:
                others = [each for each in self._slots.values() if each is not slot and each.size]
                first, held = self._next()
                is_next, waited = first is slot, time.monotonic() - since
                fits = size + sum(each.size for each in others) <= self._size
                if size <= slot.size or (fits and is_next):
                    break
                kept = [each for each in others if each in held]
                is_hopeless = kept and size + sum(each.size for each in kept) > self._size
                if is_next and held and (is_hopeless or waited > _NESTED_SECONDS):
                    raise _no_room(held)
                others = [each for each in others if each not in self._waiting]
                if is_next and (idle := [each for each in others if not each.is_busy]):
                    self._unload(next((each for each in idle if each.has_failed), idle[0]))
                    return True
                if is_next and not others:  # it is larger than the pool, and so runs alone
                    break
                if not slot.users:  # its requests have gone, and nobody need make room for it
                    self._unload(slot)
                    raise CancelledError
                others = [each for each in others if each not in held]
                if is_next and others and waited > _PATIENCE_SECONDS:
                    self._draining = self._draining if self._draining in others else others[0]
                self._changed.wait(_POLL_SECONDS)
            slot.size = size
            return False

    def _next(self) -> tuple[_Slot, list[_Slot]]:
        """Returns the load whose turn it is, and what the callers of all waiting loads hold."""
        held = {
            each: [slot for user in each.users for slot in self._held_by_callers(user)]
            for each in self._waiting
        }
        first = next(filter(held.get, self._waiting), self._waiting[0])
        return first, [slot for slots in held.values() for slot in slots]

    def _held_by_callers(self, request: threading.Event) -> list[_Slot]:
        """Returns the deployments in use by the requests within which a nested one runs."""
        if not isinstance(request, ChildEvent):
            return []
        own = [slot for slot in self._slots.values() if request.parent in slot.users]
        return own + self._held_by_callers(request.parent)

    def _unload(self, slot: _Slot) -> None:
        if self._slots.get(slot.key) is slot:
            del self._slots[slot.key]
        if slot.deployment and slot.size:
            _log.info("unloaded", extra={"facts": {"model": slot.deployment.name}})
        slot.deployment = None


def _no_room(held: list[_Slot]) -> Unavailable:
    names = ", ".join(sorted({each.deployment.name for each in held if each.deployment}))
    return Unavailable(
        f"a route has called app.execute while it was using {names}, and there is no room for "
        "both; raise QUICKTHAW_MODELS_GB, or have the route read all its results first"
    )
