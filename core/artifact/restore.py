"""Restores an artifact: parallel ranged reads, verified, and packed for a back end on arrival."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from .. import registry
from ..checkpoint import Parts
from ..errors import NotFound
from ..parallel import ordered_map
from ..step import Backend
from ..store import Store
from ..weights import slabs
from . import records
from .manifest import Manifest, object_key

_CONNECTIONS = 6


class _Range(NamedTuple):
    file: str
    start: int
    stop: int


def fetch_documents(store: Store, manifest: Manifest) -> dict[str, str]:
    ranges = [_Range(name, 0, manifest.files[name].size) for name in manifest.documents]
    contents = _fetch(store, manifest, ranges)
    return {name: bytes(c).decode() for name, c in zip(manifest.documents, contents, strict=True)}


def fetch_packed(
    store: Store, manifest: Manifest, backend: Backend, threads: int
) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    """Every tensor's packed slabs, in the order of use."""
    tensors = manifest.tensors
    encodings = {
        name: registry.quantizations[name] for name in {each.encoding for each in tensors.values()}
    }
    jobs = [(name, *rows) for name, entry in tensors.items() for rows in slabs(entry.shape)]
    ranges = [
        _Range(part.file, part.offset + start * part.row_bytes, part.offset + stop * part.row_bytes)
        for name, start, stop in jobs
        for part in tensors[name].parts.values()
    ]

    def arrivals() -> Iterator[tuple[str, Parts]]:
        contents = _fetch(store, manifest, ranges)
        for name, _, _ in jobs:
            parts = tensors[name].parts
            yield name, {
                key: np.frombuffer(content, part.dtype).reshape(-1, part.columns)
                for (key, part), content in zip(
                    parts.items(), islice(contents, len(parts)), strict=True
                )
            }  # fmt: skip

    def pack(arrival: tuple[str, Parts]) -> tuple[str, NDArray[np.uint8]]:
        name, parts = arrival
        encoding = encodings[tensors[name].encoding]
        if len(tensors[name].shape) == 1:
            return name, encoding.decode(parts).view(np.uint8)
        return name, backend.pack(encoding.layout, encoding.unpack(parts))

    return ordered_map(pack, arrivals(), threads, ahead=4 * threads)


def _fetch(
    store: Store, manifest: Manifest, ranges: Sequence[_Range]
) -> Iterator[bytes | memoryview]:
    """The bytes of each range. A chunk is read once, and dropped after its last use."""
    size = manifest.chunk_bytes
    needs = [
        [(file, index) for index in range(start // size, -(-stop // size))]
        for file, start, stop in ranges
    ]
    uses = Counter(chunk for chunks in needs for chunk in chunks)
    downloads = ordered_map(
        lambda chunk: _fetch_chunk(store, manifest, *chunk), list(uses), _CONNECTIONS, _CONNECTIONS
    )
    held: dict[tuple[str, int], memoryview] = {}
    with closing(downloads):
        for (_, start, stop), chunks in zip(ranges, needs, strict=True):
            pieces = []
            for chunk in chunks:
                if chunk not in held:  # `uses` keeps the order in which chunks are first needed
                    held[chunk] = memoryview(next(downloads))
                base = chunk[1] * size
                pieces.append(held[chunk][max(start - base, 0) : stop - base])
                uses[chunk] -= 1
                if not uses[chunk]:
                    del held[chunk]
            yield pieces[0] if len(pieces) == 1 else b"".join(pieces)


def _fetch_chunk(store: Store, manifest: Manifest, file: str, index: int) -> bytes:
    key = object_key(manifest.key, file)
    start = index * manifest.chunk_bytes
    stop = min(start + manifest.chunk_bytes, manifest.files[file].size)
    for _ in range(records.ATTEMPTS):
        try:
            content = store.read(key, start, stop)
        except NotFound as error:
            raise records.Damaged(
                f"{key} is missing from {store.url}; {records.REBUILD}"
            ) from error
        if blake3(content).digest() == manifest.files[file].chunks[index]:
            return content
    fault = "truncated" if len(content) < stop - start else "corrupt"
    raise records.Damaged(
        f"{key} in {store.url} is {fault}: bytes {start} to {stop} failed their hash "
        f"{records.ATTEMPTS} times; {records.REBUILD}"
    )
