"""The envelope of all that we store: a msgpack map with a format version and a checksum."""

from typing import Any

import msgpack
from blake3 import blake3

from ..errors import QuickthawError
from ..store import Store

ATTEMPTS = 3
REBUILD = "replace it with `quickthaw build MODEL --force`"


class Damaged(QuickthawError):
    """Stored bytes do not match their hash."""


def digest(*values: object) -> str:
    """A name for some plain data."""
    return blake3(msgpack.packb(values)).hexdigest(16)


def pack(version: int, fields: dict[str, Any]) -> bytes:
    record = {"version": version, **fields}
    return bytes(msgpack.packb(record | {"checksum": digest(record)}))


def unpack(version: int, content: bytes, name: str) -> dict[str, Any]:
    """The fields of a record. Every version of every record keeps this envelope."""
    try:
        record = dict(msgpack.unpackb(content))
        if record.pop("checksum", None) != digest(record):
            raise ValueError("wrong checksum")
    except (ValueError, TypeError) as error:
        raise Damaged(f"{name} is corrupt; {REBUILD}") from error
    if (found := record.pop("version")) != version:
        raise QuickthawError(
            f"{name} has format version {found}, and this release reads {version}; "
            "upgrade quickthaw"
        )
    return record


def read(version: int, store: Store, key: str) -> dict[str, Any]:
    """Fetches again if the record arrives damaged."""
    for _ in range(ATTEMPTS - 1):
        try:
            return unpack(version, store.read(key), key)
        except Damaged:
            continue
    return unpack(version, store.read(key), f"{key} in {store.url}")
