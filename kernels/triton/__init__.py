"""The `triton` back end: compiled kernels on an NVIDIA GPU, which read the `cpu` back end's image.

Running needs the GPU's driver alone. Triton is needed to compile, and torch not at all.
"""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from quickthaw import Layout, Store
from quickthaw.backend import Backend
from quickthaw.graph import Graph
from quickthaw.settings import Setup
from quickthaw.step import Packed, Runner

from ..cpu import PanelBackend


class TritonBackend(PanelBackend):
    name = "triton"

    def set_up(self, setup: Setup) -> Backend | None:
        """Looks for the driver's device files first, so that no other machine imports more."""
        is_asked_for = setup.is_chosen or setup.devices or setup.kernels
        if self.obstacle() or not ((has_files := _has_device_files()) or is_asked_for):
            return None
        from .discovery import backend_for

        return backend_for(setup, has_files)

    def compiler(self, targets: str) -> Callable[[Store, Graph, Mapping[str, Layout]], str]:
        from . import ahead

        return partial(ahead.publish, ahead.architectures(targets))

    def start(
        self, graph: Graph, weights: Mapping[str, Packed], pages: int, threads: int
    ) -> Runner:
        """All on the first device."""
        backend = self.set_up(Setup(is_chosen=True))
        assert backend
        return backend.start(graph, weights, pages, threads)


def _has_device_files() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/dev/dxg").exists()


BACKEND = TritonBackend()
