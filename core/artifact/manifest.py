"""The manifest lists an artifact's files and tensors. Written last, it makes the artifact exist."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ..store import Store
from . import records

VERSION = 1
FILE_NAME = "manifest.msgpack"
CHUNK_BYTES = 4 << 20


class File(NamedTuple):
    size: int
    chunks: Sequence[bytes]  # BLAKE3 of each `chunk_bytes`


class Part(NamedTuple):
    """Where one array of a tensor's `Parts` lies, row after row."""

    file: str
    offset: int
    dtype: str
    columns: int

    @property
    def row_bytes(self) -> int:
        return self.columns * np.dtype(self.dtype).itemsize


class Entry(NamedTuple):
    shape: tuple[int, ...]
    encoding: str
    parts: Mapping[str, Part]


@dataclass(frozen=True)
class Manifest:
    key: str
    source: str
    recipe: Mapping[str, Any]
    chunk_bytes: int
    files: Mapping[str, File]
    documents: Sequence[str]  # the files that are text
    tensors: Mapping[str, Entry]  # in the order of use

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        files = {name: File(*file) for name, file in fields["files"].items()}
        tensors = {
            name: Entry(tuple(shape), encoding, {key: Part(*part) for key, part in parts.items()})
            for name, (shape, encoding, parts) in fields["tensors"].items()
        }
        return replace(cls(**fields), files=files, tensors=tensors)

    @classmethod
    def read(cls, store: Store, key: str) -> Self:
        return cls.from_fields(records.read(VERSION, store, object_key(key, FILE_NAME)))

    def pack(self) -> bytes:
        return records.pack(VERSION, vars(self))

    @property
    def digest(self) -> str:
        return records.digest(vars(self))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


def object_key(artifact: str, file: str) -> str:
    return f"artifacts/{artifact}/{file}"
