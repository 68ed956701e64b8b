"""Copies a LoRA adapter to a device."""

import gc
import threading
from collections.abc import Iterable
from typing import cast

from quickthaw import QuickthawError
from quickthaw.contracts.step import Factors
from quickthaw.graph.nodes import Embedding, Linear

from ..host_backend import megabytes
from ..steps import check_factors
from .gpu import Gpu
from .launch import Device, Memory
from .lora import MOST_RANK, LoraLayout, packed_adapter, packed_factor
from .reservation import unreserved_bytes

_DRIVER_BYTES = 128 << 20  # left free, for the code, CUDA graphs and self-tests of later steps
_ALLOCATING = threading.Lock()  # keeps two adapters from counting on the same free memory


def upload(factors: Iterable[Factors], layout: LoraLayout, device: Device) -> tuple[Memory, int]:
    """Returns the allocation that holds an adapter, and its size."""
    packed = {}
    for each in factors:
        check_factors(*each)
        _check_rank(each)
        a, b = (packed_factor(values, device.activation) for values in (each.a, each.b.T))
        packed[layout.indices[each.node]] = a, b
    content = packed_adapter(packed, layout.columns)
    with _ALLOCATING:
        if isinstance(device, Gpu):
            _check_room(device, content.size)
        memory = device.allocate(content.size)
    device.write(memory.address, content)
    return memory, content.size


def _check_rank(factors: Factors) -> None:
    if (rank := len(factors.a)) > MOST_RANK:
        weight = cast(Linear | Embedding, factors.node).weight
        raise QuickthawError(
            f"the adapter has rank {rank} for {weight.name}, and the triton backend takes at "
            f"most {MOST_RANK}; merge it into its base with --adapter"
        )


def _check_room(gpu: Gpu, size: int) -> None:
    if size + _DRIVER_BYTES > unreserved_bytes(gpu):
        gc.collect()  # a cycle may hold a model or an adapter that has been dropped
    if size > (room := unreserved_bytes(gpu) - _DRIVER_BYTES):
        spare = max(room, 0) >> 20 << 20  # rounded down, as the size is rounded up
        raise QuickthawError(
            f"the adapter needs {megabytes(size)} on cuda:{gpu.card.ordinal}, which has "
            f"{megabytes(spare)} to spare; keep fewer adapters or models loaded, or choose "
            "a smaller --quant or --context"
        )
