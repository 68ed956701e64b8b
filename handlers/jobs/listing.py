"""Lists a caller's jobs or batches in order, from an empty object that marks each.

A store lists a folder only from its start. So the marks are in a folder for each period of 268 s,
each period has a mark of its own, and a page lists only the periods that it shows.
"""

import heapq
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from quickthaw import Store, retry
from quickthaw.artifact.records import digest
from quickthaw.artifact.stores import without_retries

from .paging import in_order, time_of

CALLERS = "jobs/callers"

_PERIODS, _BY_TIME = "-periods", "-by-time"  # these follow a kind, in the name of a folder
_PERIOD_DIGITS = 6  # of the 13 that give an id's time
_FEW = 500  # so many marks come with one call to the store


class Listing:
    """Writes and lists the marks. A kind is `jobs` or `batches`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._mark_once = lru_cache(1024)(lambda key: store.write_if(key, b"", None))

    def add(self, caller: str, kind: str, id: str) -> None:
        self._mark_once(f"{folder_of(caller, kind)}{_PERIODS}/{_period(id)}")
        self._store.write(_key(caller, kind, id), b"")

    def delete(self, caller: str, kind: str, id: str) -> None:
        self._store.delete(_key(caller, kind, id))

    def ids(self, caller: str, kind: str, after: str | None, descending: bool) -> Iterator[str]:
        """Yields the ids that follow `after`. Some may be of jobs that have gone."""
        folder = folder_of(caller, kind)
        # A mark may also be directly in the kind's folder, where earlier code put it.
        unfiled = in_order(names(self._store, folder), after, descending)
        filed = self._filed(folder, after, descending)
        return heapq.merge(unfiled, filed, key=time_of, reverse=descending)

    def _filed(self, folder: str, after: str | None, descending: bool) -> Iterator[str]:
        if len(first := names(self._store, folder + _BY_TIME, _FEW)) < _FEW:
            yield from in_order(first, after, descending)
            return
        for period in sorted(names(self._store, folder + _PERIODS), reverse=descending):
            if not after or (period <= _period(after) if descending else period >= _period(after)):
                own = names(self._store, f"{folder}{_BY_TIME}/{period}")
                yield from in_order(own, after, descending)


def folder_of(caller: str, kind: str) -> str:
    return f"{CALLERS}/{digest(caller)}/{kind}"


def names(store: Store, folder: str, most: int | None = None) -> list[str]:
    """Lists the last parts of the keys below a folder, up to `most`."""
    listed = retry(lambda: list(islice(without_retries(store).objects(folder), most)))
    return [key.rpartition("/")[2] for key, _, _ in listed]


def is_period_in_use(store: Store, key: str) -> bool:
    """Says whether a key is the mark of a period that has a job's mark."""
    folder, is_period, period = key.rpartition(f"{_PERIODS}/")
    return bool(is_period and names(store, f"{folder}{_BY_TIME}/{period}", 1))


def _key(caller: str, kind: str, id: str) -> str:
    return f"{folder_of(caller, kind)}{_BY_TIME}/{_period(id)}/{id}"


def _period(id: str) -> str:
    return time_of(id)[:_PERIOD_DIGITS]
