"""The envelope of all that we store: a msgpack map with a format version and a checksum."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import msgpack
from blake3 import blake3

from ..errors import QuickthawError
from ..store import Store

Fields = TypeVar("Fields", bound=NamedTuple)

ATTEMPTS = 3
REBUILD = "run `quickthaw build MODEL --quant QUANT --force`, with the values that `ls` shows"


class Damaged(QuickthawError):
    """Stored bytes do not match their hash."""


def digest(*values: object) -> str:
    """A name for some plain data."""
    return blake3(msgpack.packb(values)).hexdigest(16)


def pack(version: int, fields: Mapping[str, Any]) -> bytes:
    """Named tuples are stored as maps, so that a later release can add fields to them."""
    record = _plain({"version": version, **fields})
    return bytes(msgpack.packb(record | {"checksum": digest(record)}))


def unpack(version: int, content: bytes, name: str) -> dict[str, Any]:
    """Every version of every record keeps this envelope."""
    try:
        record = dict(msgpack.unpackb(content))
        if record.get("checksum") != digest({k: v for k, v in record.items() if k != "checksum"}):
            raise ValueError("wrong checksum")
    except (ValueError, TypeError) as error:
        raise Damaged(f"{name} is corrupt; {REBUILD}") from error
    if record["version"] != version:
        raise QuickthawError(
            f"{name} has format version {record['version']}, and this release reads {version}; "
            "upgrade quickthaw"
        )
    return record


def known(kind: type[Fields], fields: Mapping[str, Any]) -> Fields:
    """Ignores unknown fields: one that a reader must not ignore comes with a new version."""
    return kind._make(fields[name] for name in kind._fields)


def read(version: int, store: Store, key: str) -> dict[str, Any]:
    """Fetches again if the record arrives damaged."""
    for _ in range(ATTEMPTS - 1):
        try:
            return unpack(version, store.read(key), key)
        except Damaged:
            continue
    return unpack(version, store.read(key), f"{key} in {store.url}")


def _plain(value: Any) -> Any:
    value = value._asdict() if hasattr(value, "_asdict") else value
    return {key: _plain(item) for key, item in value.items()} if type(value) is dict else value
