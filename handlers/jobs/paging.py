"""Makes the pages of OpenAI's lists, whose cursor is the id of the last item that was seen."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from quickthaw import InvalidRequest

from .job import ID, Json

_READERS = 8


def page(
    ids: Callable[[str | None, bool], Iterable[str]],
    view: Callable[[str], Json | None],
    query: Mapping[str, str],
    usual: int = 20,
    most: int = 100,
) -> Json:
    """Returns the page that `limit`, `after` and `order` ask for. `view` gives None to skip an id.

    `ids` takes the cursor and whether to descend, and gives the ids as `in_order` does.
    """
    limit, after = query.get("limit", str(usual)), query.get("after")
    if not (limit.isdecimal() and len(limit) < 10 and 1 <= int(limit) <= most):
        raise InvalidRequest(f"limit must be a whole number from 1 to {most:,}; correct it")
    if (order := query.get("order", "desc")) not in ("asc", "desc"):
        raise InvalidRequest('order must be "asc" or "desc"; correct it')
    if after and not ID.fullmatch(after.replace("-", "_")):
        raise InvalidRequest("after must be the last id of the page before; correct it")
    remaining = iter(ids(after, order == "desc"))
    found: list[Json] = []
    with ThreadPoolExecutor(_READERS) as pool:
        while some := list(islice(remaining, int(limit) + 1 - len(found))):
            found += filter(None, pool.map(view, some))
    data = found[: int(limit)]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    ends = {"first_id": first, "last_id": last, "has_more": len(found) > len(data)}
    return {"object": "list", "data": data, **ends}


def in_order(ids: Iterable[str], after: str | None, descending: bool) -> list[str]:
    """Sorts ids, and returns those that follow the cursor.

    An id begins with its time, so the cursor still works after its item has been deleted.
    """
    ordered = sorted({*ids, after} if after else ids, key=time_of, reverse=descending)
    return ordered[ordered.index(after) + 1 :] if after else ordered


def time_of(id: str) -> str:
    """Returns a text by which ids sort in the order of their making."""
    return id[-32:]
