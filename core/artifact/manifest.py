"""The manifest lists an artifact's files and tensors. Written last, it makes the artifact exist."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from blake3 import blake3

from ..errors import NotFound
from ..store import Store
from . import records

VERSION = 1
FILE_NAME = "manifest.msgpack"
CHUNK_BYTES = 4 << 20


class File(NamedTuple):
    size: int
    chunks: Sequence[bytes]  # BLAKE3 of each `chunk_bytes`

    @classmethod
    def of(cls, path: Path, chunk_bytes: int) -> Self:
        with path.open("rb") as file:
            chunks = iter(lambda: file.read(chunk_bytes), b"")
            return cls(path.stat().st_size, [blake3(chunk).digest() for chunk in chunks])


class Place(NamedTuple):
    """Where one array of a tensor's `Parts` lies, row after row."""

    file: str
    offset: int
    dtype: str
    columns: int

    @property
    def row_bytes(self) -> int:
        return self.columns * np.dtype(self.dtype).itemsize


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    encoding: str
    parts: Mapping[str, Place]


class Manifest(NamedTuple):
    key: str
    source: str
    recipe: Mapping[str, Any]
    chunk_bytes: int
    files: Mapping[str, File]
    documents: Sequence[str]  # the files that are text
    tensors: Mapping[str, StoredTensor]  # in the order of use
    digest: str  # of the record as it is stored, with any fields that this release ignores

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Manifest":
        files = {name: records.known(File, file) for name, file in record["files"].items()}
        tensors = {
            name: StoredTensor(
                tuple(tensor["shape"]),
                tensor["encoding"],
                {part: records.known(Place, place) for part, place in tensor["parts"].items()},
            )
            for name, tensor in record["tensors"].items()
        }
        parsed = {"files": files, "tensors": tensors, "digest": record["checksum"]}
        return records.known(Manifest, {**record, **parsed})

    @classmethod
    def from_file(cls, path: Path) -> "Manifest":
        return cls.from_record(records.unpack(VERSION, path.read_bytes(), str(path)))

    @classmethod
    def read(cls, store: Store, key: str) -> "Manifest":
        try:
            return cls.from_record(records.read(VERSION, store, object_key(key, FILE_NAME)))
        except NotFound:
            raise NotFound(
                f"{store.url} has no artifact {key}; `quickthaw ls` lists those that it has"
            ) from None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


def is_key(name: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{32}", name))


def object_key(artifact: str, file: str) -> str:
    return f"artifacts/{artifact}/{file}"
