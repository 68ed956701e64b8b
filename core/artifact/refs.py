"""A ref leads from a model's name and recipe to an artifact, so a cold start needs no source."""

from collections.abc import Iterator
from typing import NamedTuple

from ..errors import NotFound
from ..store import Store
from . import records
from .manifest import is_key

VERSION = 1


class Name(NamedTuple):
    """What the user asked for."""

    model: str
    revision: str | None
    quant: str | None

    @property
    def object_key(self) -> str:
        # Hashed, so that no name can reach outside the folder or past a limit on length.
        # Unset fields are left out, so that adding one does not move the refs already stored.
        given = {field: value for field, value in self._asdict().items() if value is not None}
        return f"refs/{records.digest(given)}"


class Ref(NamedTuple):
    name: Name
    artifact: str
    manifest: str  # its digest


def read(store: Store, name: Name) -> Ref | None:
    try:
        return read_key(store, name.object_key)
    except NotFound:
        return None


def write(store: Store, ref: Ref) -> None:
    store.write(ref.name.object_key, records.pack(VERSION, ref._asdict()))


def keys(store: Store) -> Iterator[str]:
    return (key for key in store.keys("refs") if is_key(key.removeprefix("refs/")))


def read_key(store: Store, key: str) -> Ref:
    record = records.read(VERSION, store, key)
    return records.known(Ref, record | {"name": records.known(Name, record["name"])})
