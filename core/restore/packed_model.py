"""Lays out an artifact as a backend reads it, which is also the weight cache's format.

The tensors come first, each aligned, and then the documents. The manifest fixes every offset, so a
backend can point at weights that are still to come.
"""

import math
from dataclasses import asdict

import numpy as np
from numpy.typing import NDArray

from .. import registry
from ..artifact import records
from ..artifact.manifest import Manifest
from ..contracts.backend import Backend
from ..contracts.checkpoint import Parts
from ..contracts.step import Packed
from ..errors import QuickthawError

VERSION = 1
_ALIGNMENT = 64

Bytes = NDArray[np.uint8]


class PackedModel:
    def __init__(self, manifest: Manifest, backend: Backend) -> None:
        self.manifest, self.backend = manifest, backend
        names = sorted({tensor.encoding for tensor in manifest.tensors.values()})
        self.encodings = {name: registry.quantizations[name] for name in names}
        layouts = [(each.revision, asdict(each.layout)) for each in self.encodings.values()]
        self.name = f"{manifest.digest}-{records.digest(VERSION, backend.packing, layouts)}.image"

        self.size = 0
        self.tensor_places = {
            name: self._place(self.packed_size(name, math.prod(shape[:-1])))
            for name, (shape, _, _) in manifest.tensors.items()
        }
        self.sizes = {name: at.stop - at.start for name, at in self.tensor_places.items()}
        self.layouts = {n: self.encodings[t.encoding].layout for n, t in manifest.tensors.items()}
        self.document_places = {n: self._place(manifest.files[n].size) for n in manifest.documents}

    def packed_size(self, tensor: str, rows: int) -> int:
        shape, encoding, _ = self.manifest.tensors[tensor]
        if len(shape) == 1:
            return rows * 4 * shape[0]
        return self.backend.packed_size(self.encodings[encoding].layout, rows, shape[-1])

    def place_of(self, tensor: str, rows: tuple[int, int]) -> slice:
        first = self.tensor_places[tensor].start
        return slice(*(first + self.packed_size(tensor, count) for count in rows))

    def pack(self, tensor: str, parts: Parts, out: Bytes) -> None:
        """Packs some of a tensor's stored rows into zeroed memory."""
        shape, encoding, _ = self.manifest.tensors[tensor]
        try:
            if len(shape) == 1:
                out[:] = self.encodings[encoding].decode(parts).reshape(-1).view(np.uint8)
            else:
                self.backend.repack(self.encodings[encoding], parts, out)
        except ValueError as error:
            raise QuickthawError(
                f"the quantization {encoding} gives {tensor} another size than it "
                f"had when it was built ({error}); reinstall its plugin"
            ) from error

    def tensors(self, content: Bytes) -> dict[str, Packed]:
        return {
            name: Packed(self.layouts[name], shape, content[self.tensor_places[name]])
            for name, (shape, _, _) in self.manifest.tensors.items()
        }

    def _place(self, size: int) -> slice:
        start = self.size + -self.size % _ALIGNMENT
        self.size = start + size
        return slice(start, self.size)
