"""Defines a backend, which packs weights, fits a model into memory, and starts a runner."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..errors import QuickthawError
from ..graph.ir import Graph
from .checkpoint import Parts
from .quantization import Layout, Planes, Quantization
from .step import MOST_STATES, Packed, Runner
from .store import Store


class Setup(NamedTuple):
    """Holds the user's settings that a backend gets before it sees a model."""

    is_chosen: bool = False  # whether the user named this backend, and not `auto`
    devices: str = ""  # the text of --devices
    topology: str | None = None  # the name of a topology file
    kernels: str | None = None  # the digest of the pinned, precompiled kernels
    store: Store | None = None


class Demand(NamedTuple):
    graph: Graph
    sizes: Mapping[str, int]  # each packed tensor's bytes
    least: int  # the shortest acceptable context, in tokens
    most: int


class Placement(NamedTuple):
    backend: "Backend"  # the backend to start
    tokens: int  # the KV cache's capacity
    spare: int  # bytes of host memory that are left over
    description: str = ""  # tells users the devices, if there was a choice
    state_slots: int = MOST_STATES


class Intake(Protocol):
    """Uploads weights to a device during a restore. The runner uploads any that are left."""

    direct: Collection[str]
    """The matrices to `write`. The host keeps no copy of them, so no weight cache is saved."""

    def write(self, name: str, encoding: Quantization, first_row: int, rows: Parts) -> None: ...

    def copy(self, name: str, weights: Mapping[str, Packed]) -> None:
        """Uploads a tensor that has just been restored."""


class Backend(ABC):
    """Runs graphs on one kind of hardware. Heavy imports wait for `set_up` or `start`."""

    name: str
    packing: str
    """The name and version of the format that `pack` writes, as part of the weight cache's key."""
    overhead: int
    """Bytes of memory that a process needs besides the weights and the KV cache."""
    kv_item_bytes: float
    reads_in_place = True
    """Whether only steps read the weights, so that `start` may run before they are restored."""
    reads_rows_in_place = False
    """Whether a step reads only the `SLAB_ROWS` rows of an embedding around each of its tokens."""

    @abstractmethod
    def obstacle(self) -> str | None:
        """Returns why this backend cannot run here and the remedy, or None if it can run."""

    def set_up(self, setup: Setup) -> "Backend | None":
        """Returns the configured backend, or None to make `auto` skip this one."""
        return self if setup.is_chosen or not self.obstacle() else None

    def with_kv_type(self, name: str) -> "Backend":
        raise QuickthawError(
            f"the {self.name} backend chooses its KV cache's type; leave out --kv-type, or use cpu"
        )

    @abstractmethod
    def place(self, demand: Demand) -> Placement:
        """Fits a model into memory, or raises an error that gives the sizes."""

    def bandwidth(self, threads: int, spare: int) -> float | None:
        """Measures memory bandwidth in bytes a second, using at most `spare` bytes."""
        return None

    def intake(self, graph: Graph, layouts: Mapping[str, Layout]) -> Intake | None:
        return None

    @abstractmethod
    def packed_size(self, layout: Layout, rows: int, columns: int) -> int: ...

    @abstractmethod
    def pack(self, layout: Layout, planes: Planes) -> NDArray[np.uint8]:
        """Packs one slab of rows. A packed matrix is its packed slabs, end to end."""

    def repack(self, encoding: Quantization, parts: Parts, out: NDArray[np.uint8]) -> None:
        """Packs a stored slab into `out`, which is zeroed. Raises ValueError if it does not fit."""
        out[:] = self.pack(encoding.layout, encoding.unpack(parts))

    @abstractmethod
    def start(
        self, graph: Graph, weights: Mapping[str, Packed], pages: int, threads: int
    ) -> Runner:
        """Returns a runner with a KV cache of `pages`, which takes host memory only as it fills."""
