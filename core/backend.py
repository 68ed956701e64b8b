"""What loading asks of a back end: how it packs weights, where they fit, and a runner."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from . import machine, nodes
from .checkpoint import Parts
from .errors import QuickthawError
from .graph import Graph
from .layout import Layout, Planes, Quantization
from .step import MOST_STATES, Packed, Runner
from .store import Store

if TYPE_CHECKING:
    from .settings import Setup


class Demand(NamedTuple):
    graph: Graph
    sizes: Mapping[str, int]  # of the packed tensors, in bytes
    host_bytes: int  # for plugins' ops
    least: int  # tokens of context, without which the model is refused
    most: int


class Placement(NamedTuple):
    backend: "Backend"  # the one to start
    tokens: int  # the most that the KV cache can hold
    spare: int  # bytes of the host's memory
    description: str = ""  # for users, where there was a choice
    state_slots: int = MOST_STATES


class Intake(Protocol):
    """Takes weights to a device while they arrive. A runner copies whatever it still lacks."""

    direct: Collection[str]
    """Matrices to `write`. They are left out of the image, which then cannot be kept."""

    def write(self, name: str, encoding: Quantization, first_row: int, rows: Parts) -> None: ...

    def copy(self, name: str, weights: Mapping[str, Packed]) -> None:
        """This one has arrived."""


class Backend(ABC):
    """Cheap to import: whatever is heavy waits for `set_up` or `start`."""

    name: str
    packing: str
    """Names the output of `pack`, version included, in the keys of images."""
    overhead: int
    """Bytes of memory that a process needs besides the weights and the KV cache."""
    kv_item_bytes: float
    reads_in_place = True
    """Whether a weight is read only by a step that uses it, so `start` may come before it does."""

    @abstractmethod
    def obstacle(self) -> str | None:
        """Why this back end cannot run here, and the remedy."""

    def set_up(self, setup: "Setup") -> "Backend | None":
        """The back end to use. None makes `auto` pass this one over."""
        return self if setup.is_chosen or not self.obstacle() else None

    def with_kv_type(self, name: str) -> "Backend":
        raise QuickthawError(
            f"the {self.name} back end chooses its KV cache's type; leave out --kv-type, or use cpu"
        )

    def memory(self) -> machine.Memory:
        return machine.memory()

    def place(self, demand: Demand) -> Placement:
        """Refuses, with the numbers, what does not fit."""
        limit, overhead, least = self.memory(), self.overhead + demand.host_bytes, demand.least
        overhead += (state := nodes.recurrent_bytes(demand.graph.nodes))
        weights = sum(demand.sizes.values())
        token = round(2 * self.kv_item_bytes * sum(e.width for e in nodes.caches(demand.graph)))
        if (needed := weights + overhead + least * token) > limit.size:
            raise QuickthawError(
                f"the model needs {megabytes(needed)} of memory ({megabytes(weights)} of weights, "
                f"{megabytes(least * token)} for {least} tokens of context, {megabytes(overhead)} "
                f"to run), but {limit.owner} has {megabytes(limit.size)}; give it more memory, or "
                "choose a smaller --quant or --context"
            )
        spare = limit.size - weights - overhead
        # Further states get at most half of what the least context leaves.
        further = min(
            MOST_STATES - 1, (limit.size - needed) // 2 // state if state else MOST_STATES
        )
        spare -= further * state
        return Placement(self, spare // max(1, token), spare, state_slots=1 + further)

    def bandwidth(self, threads: int, spare: int) -> float | None:
        """Measures the bytes a second at which it could read weights, in `spare` bytes."""
        return None

    def intake(self, graph: Graph, layouts: Mapping[str, Layout]) -> Intake | None:
        return None

    def compiler(self, targets: str) -> Callable[[Store, Graph, Mapping[str, Layout]], str]:
        """A call that compiles a model's kernels into a store, and gives the digest to pin."""
        raise QuickthawError(f"the {self.name} back end has nothing to compile")

    @abstractmethod
    def packed_size(self, layout: Layout, rows: int, columns: int) -> int: ...

    @abstractmethod
    def pack(self, layout: Layout, planes: Planes) -> NDArray[np.uint8]:
        """One slab of rows. A packed matrix is its packed slabs, end to end."""

    @abstractmethod
    def start(
        self, graph: Graph, weights: Mapping[str, Packed], pages: int, threads: int
    ) -> Runner:
        """`pages` bounds the KV cache. In the host's memory, it is taken only as it fills."""


def megabytes(size: int) -> str:
    return f"{math.ceil(size / 2**20):,} MB"  # as Lambda and container runtimes count them
