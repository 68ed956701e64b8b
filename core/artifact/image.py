"""An image is an artifact packed for a back end: verified when written, then simply mapped.

The file is the tensors, each aligned; the documents; an index record; and that record's length.
"""

import mmap
import os
import shutil
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .. import machine, registry
from ..errors import QuickthawError, writing_to
from ..layout import Layout
from ..step import Backend, Packed
from . import records
from .manifest import Manifest
from .scratch import scratch_folder

VERSION = 1
_ALIGNMENT = 64
_LENGTH_BYTES = 8
_DEFAULT_LIMIT_GB = 20


@dataclass(frozen=True)
class Image:
    artifact: str
    documents: Mapping[str, str]
    tensors: Mapping[str, Packed]
    weights: NDArray[np.uint8]  # what the tensors are views of

    def page_in(self) -> None:
        """Touch every page from another core, while this one parses the tokenizer."""
        threading.Thread(target=self.weights[:: mmap.PAGESIZE].max, daemon=True).start()


def expected_size(manifest: Manifest, backend: Backend) -> int:
    layouts = _layouts(manifest)
    return sum(
        backend.packed_size(layouts[encoding], *shape) if len(shape) > 1 else 4 * shape[0]
        for shape, encoding, _ in manifest.tensors.values()
    )


def find(manifest_digest: str, backend: Backend) -> Image | None:
    """None unless a whole image is there: whatever else is there gets replaced."""
    path = _path(manifest_digest, backend)
    try:
        image = _map(path)
    except (OSError, ValueError, QuickthawError):
        return None
    with suppress(OSError):  # the cache may be read-only
        os.utime(path)  # eviction takes the least recently used
    return image


def write(
    manifest: Manifest,
    backend: Backend,
    documents: Mapping[str, str],
    slabs: Iterable[tuple[str, NDArray[np.uint8]]],
) -> Image:
    path = _path(manifest.digest, backend)
    with writing_to(path.parent), scratch_folder(path.parent) as scratch:
        _make_room(path.parent, expected_size(manifest, backend))
        # Plain writes, since a full disk under a writable mapping would be a SIGBUS.
        with (scratch / "image").open("wb") as file:
            tensors = {}
            for name, run in groupby(slabs, key=lambda slab: slab[0]):
                file.write(bytes(-file.tell() % _ALIGNMENT))
                start = file.tell()
                file.writelines(data.data for _, data in run)
                shape, encoding, _ = manifest.tensors[name]
                tensors[name] = (encoding, shape, start, file.tell())
            texts = {
                name: (file.tell(), file.tell() + file.write(text.encode()))
                for name, text in documents.items()
            }
            index = records.pack(
                VERSION,
                {
                    "artifact": manifest.key,
                    "documents": texts,
                    "layouts": {name: asdict(each) for name, each in _layouts(manifest).items()},
                    "tensors": tensors,
                    "index_at": file.tell(),
                },
            )
            file.write(index + len(index).to_bytes(_LENGTH_BYTES, "little"))
            file.flush()
            os.fsync(file.fileno())
        image = _map(scratch / "image")  # before another process can evict it
        (scratch / "image").replace(path)
    return image


def _path(manifest_digest: str, backend: Backend) -> Path:
    name = f"{manifest_digest}-{backend.packing}-v{VERSION}.image"
    return machine.cache_folder() / "images" / name


def _layouts(manifest: Manifest) -> dict[str, Layout]:
    encodings = sorted({entry.encoding for entry in manifest.tensors.values()})
    return {name: registry.quantizations[name].layout for name in encodings}


def _map(path: Path) -> Image:
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    end = len(mapped) - _LENGTH_BYTES
    start = max(0, end - int.from_bytes(mapped[end:], "little"))
    if start == 0:
        raise ValueError("truncated")
    index = records.unpack(VERSION, mapped[start:end], path.name)
    if index["index_at"] != start:
        raise ValueError("bytes were added or lost")
    layouts = {
        name: Layout(**fields | {"table": tuple(fields["table"])})
        for name, fields in index["layouts"].items()
    }
    data = np.frombuffer(mapped, np.uint8)
    tensors = {
        name: Packed(layouts[encoding], tuple(shape), data[first:last])
        for name, (encoding, shape, first, last) in index["tensors"].items()
    }
    texts = {name: str(data[a:b].data, "utf-8") for name, (a, b) in index["documents"].items()}
    weights = data[: max(last for *_, last in index["tensors"].values())]
    return Image(index["artifact"], texts, tensors, weights)


def _make_room(folder: Path, needed: int) -> None:
    """Evict until a new image fits the limit and the disk. Running models keep their mappings."""
    setting = os.environ.get("QUICKTHAW_IMAGES_GB") or str(_DEFAULT_LIMIT_GB)
    try:
        limit = float(setting) * 1e9
    except ValueError:
        raise QuickthawError(f"QUICKTHAW_IMAGES_GB is {setting!r}; set it to a number") from None
    images = {}
    for path in folder.glob("*.image"):
        with suppress(FileNotFoundError):
            images[path] = path.stat()
    used = sum(status.st_size for status in images.values())
    limit = min(limit, used + shutil.disk_usage(folder).free)
    for path in sorted(images, key=lambda path: images[path].st_mtime):
        if used + needed > limit:
            path.unlink(missing_ok=True)
            used -= images[path].st_size
