"""Shares a fixed amount of memory among the threads that work on images."""

import threading
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager

_CANCEL_SECONDS = 0.1


class MemoryPool:
    """Admits reservations in the order of their arrival, while their bytes fit `capacity`.

    The fraction `express_share` of the capacity is set aside for reservations that overtake the
    queue because they fit into it. The queue never waits for those, so a large one cannot starve.
    """

    def __init__(self, capacity: int, express_share: float = 0) -> None:
        self.capacity, self._express_share = capacity, express_share
        self._in_order: dict[object, int] = {}  # the bytes that each owner holds
        self._express: dict[object, int] = {}
        self._users: Counter[object] = Counter()
        self._waiting: deque[object] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def reserve(
        self, size: int, cancelled: threading.Event | None, owner: object = None
    ) -> Iterator[None]:
        """Waits for `size` bytes, and holds them until the block ends.

        A reservation that is larger than the pool waits until all that came before it have ended.
        Reservations with the same `owner` share their bytes. A request that was made by one that
        holds memory is admitted at once, since that one cannot end first.
        """
        owner = object() if owner is None else owner
        with self._changed:
            if owner not in self._users and self._is_nested(owner):
                self._in_order[owner] = size
            elif owner not in self._users:
                self._admit(owner, size, cancelled)
            self._users[owner] += 1
        try:
            yield
        finally:
            with self._changed:
                self._users[owner] -= 1
                if not self._users[owner]:
                    del self._users[owner]
                    self._in_order.pop(owner, None)
                    self._express.pop(owner, None)
                self._changed.notify_all()

    def _is_nested(self, owner: object) -> bool:
        """Says whether an owner's `parent`, as a server's events have one, holds memory."""
        parent = getattr(owner, "parent", None)
        return parent is not None and (parent in self._users or self._is_nested(parent))

    def _admit(self, owner: object, size: int, cancelled: threading.Event | None) -> None:
        """Waits until either part of the pool has room, and records the reservation there."""
        express_capacity = int(self.capacity * self._express_share)

        def is_next() -> bool:
            fits = sum(self._in_order.values()) + size <= self.capacity - express_capacity
            return self._waiting[0] is ticket and (fits or not self._in_order)

        def may_overtake() -> bool:
            return sum(self._express.values()) + size <= express_capacity

        ticket = object()
        self._waiting.append(ticket)
        try:
            while not self._changed.wait_for(lambda: is_next() or may_overtake(), _CANCEL_SECONDS):
                if cancelled and cancelled.is_set():
                    raise CancelledError
            holders = self._in_order if is_next() else self._express
            holders[owner] = size
        finally:
            self._waiting.remove(ticket)
            self._changed.notify_all()
