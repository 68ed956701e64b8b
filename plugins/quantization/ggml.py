"""GGML's block types. A row is a run of blocks, whose fields are the records declared below."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quickthaw import Layout, Parts, Planes, Quantization, QuickthawError

Bytes = NDArray[np.uint8]


class _Ggml(Quantization):
    def __init__(
        self, name: str, layout: Layout, promoted: str, fallback: str, **fields: str
    ) -> None:
        self._name = name  # as the gguf package spells it
        self._record = np.dtype(list(fields.items()))
        self.layout = layout
        self.block = layout.supergroup or layout.group
        self.promoted, self.fallback = promoted, fallback

    def decode(self, parts: Parts) -> NDArray[np.float32]:
        import gguf

        weights = gguf.dequantize(parts["weight"], gguf.GGMLQuantizationType[self._name])
        return np.asarray(weights, np.float32)

    def encode(self, weights: NDArray[np.float32]) -> Parts:
        try:
            from . import _encoders
        except ImportError as error:
            raise QuickthawError(
                "quickthaw was installed without its C code, so it cannot quantize; install a C "
                "compiler and Python's headers, then reinstall it, or use --quant none"
            ) from error
        rows, columns = weights.shape
        blocks = np.empty((rows, columns // self.block * self._record.itemsize), np.uint8)
        _encoders.encode(self._name, np.ascontiguousarray(weights, np.float32).data, blocks.data)
        return {"weight": blocks}

    def _blocks(self, parts: Parts) -> NDArray[Any]:
        return parts["weight"].view(self._record)


class _Flat(_Ggml):
    """32 weights with one scale, and perhaps one offset."""

    def unpack(self, parts: Parts) -> Planes:
        blocks = self._blocks(parts)
        if self.layout.bits == 8:
            codes = _bytes(blocks["codes"]) ^ np.uint8(0x80)  # they are stored signed
        else:
            codes = _split(blocks["codes"], bits=4, run=16)
        if self.layout.bits == 5:
            codes |= np.unpackbits(_bytes(blocks["high"]), axis=1, bitorder="little") * np.uint8(16)
        return Planes(codes, blocks["scale"], blocks["offset"] if self.layout.offsets else None)


class _AffineK(_Ggml):
    """8 groups of 32, whose 6-bit scales and minimums are scaled by the block's."""

    def unpack(self, parts: Parts) -> Planes:
        blocks = self._blocks(parts)
        codes = _split(blocks["codes"], bits=4, run=32)
        if self.layout.bits == 5:
            codes |= _split(blocks["high"], bits=1, run=32) * np.uint8(16)
        # Groups 0-3 have a byte for each number. Groups 4-7 take their low four bits from the
        # last four bytes, and their high two from the top of the others.
        words = _bytes(blocks["groups"]).view(np.uint32).reshape(-1, 3).T
        scales, minimums = (
            np.stack([own & 0x3F3F3F3F, low & 0x0F0F0F0F | own >> 2 & 0x30303030], axis=1)
            .view(np.int8)
            .reshape(len(blocks), -1)
            for own, low in ((words[0], words[2]), (words[1], words[2] >> 4))
        )
        return Planes(codes, scales, -minimums, blocks["scale"], blocks["minimum"])


class _SymmetricK(_Ggml):
    """16 groups of 16, whose int8 scales are scaled by the block's."""

    def unpack(self, parts: Parts) -> Planes:
        blocks = self._blocks(parts)
        codes = _split(blocks["codes"], bits=4, run=64)
        codes |= _split(blocks["high"], bits=2, run=32) * np.uint8(16)
        return Planes(codes, _bytes(blocks["groups"]).view(np.int8), super_scales=blocks["scale"])


def _bytes(field: NDArray[Any]) -> Bytes:
    """One opaque field of every block, as [rows, bytes]."""
    return np.ascontiguousarray(field).view(np.uint8)


def _split(field: NDArray[Any], bits: int, run: int) -> Bytes:
    """Each `run` bytes hold several runs of codes: the first in their lowest bits, and so on."""
    # numpy is slow over short axes, so this shifts whole arrays and moves runs as single items.
    words = _bytes(field).view(np.uint64)
    mask = np.uint64(0x0101010101010101 * (2**bits - 1))
    runs = [(words >> np.uint64(shift) & mask).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(runs, axis=2).reshape(len(field), -1).view(np.uint8)


# After the layout: UQFF's promotion, and the nearest type of no lower precision for odd widths.
Q4_0 = _Flat("Q4_0", Layout(4, 32, zero=8), "q6k", "bf16", scale="f2", codes="V16")
Q4_1 = _Flat(
    "Q4_1", Layout(4, 32, offsets=True), "q6k", "bf16", scale="f2", offset="f2", codes="V16"
)
Q5_0 = _Flat("Q5_0", Layout(5, 32, zero=16), "q8_0", "bf16", scale="f2", high="V4", codes="V16")
Q5_1 = _Flat(
    "Q5_1", Layout(5, 32, offsets=True), "q8_0", "bf16",
    scale="f2", offset="f2", high="V4", codes="V16",
)  # fmt: skip
Q8_0 = _Flat("Q8_0", Layout(8, 32, zero=128), "q8_0", "bf16", scale="f2", codes="V32")
Q4K = _AffineK(
    "Q4_K", Layout(4, 32, offsets=True, supergroup=256), "q6k", "q4_1",
    scale="f2", minimum="f2", groups="V12", codes="V128",
)  # fmt: skip
Q5K = _AffineK(
    "Q5_K", Layout(5, 32, offsets=True, supergroup=256), "q8_0", "q5_1",
    scale="f2", minimum="f2", groups="V12", high="V32", codes="V128",
)  # fmt: skip
Q6K = _SymmetricK(
    "Q6_K", Layout(6, 16, zero=32, supergroup=256), "q8_0", "q8_0",
    codes="V128", high="V64", groups="V16", scale="f2",
)  # fmt: skip
