"""The back end on the devices at hand: it plans, and then starts a runner for each part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from quickthaw import QuickthawError, machine, nodes, settings
from quickthaw.backend import Demand, Intake, Placement, megabytes
from quickthaw.graph import Graph
from quickthaw.layout import Layout
from quickthaw.settings import Setup
from quickthaw.step import Packed, Runner
from quickthaw.tower import Tower

from .. import cpu, placement
from ..placement import CPU, Part, Planner, Room
from ..split import joined
from . import experts
from .gpu import Gpu
from .inputs import SHAPES
from .intake import DeviceIntake
from .launch import Device
from .program import capping
from .resident import Resident
from .runner import TritonRunner
from .storage import WeightPlaces

_DRIVER_BYTES = 256 << 20  # for code, graphs, page tables and the rounding of allocations
_TOWER_PATCHES = 1 << 15  # that a tower's cache has room for


@dataclass(eq=False)
class OnDevices(cpu.PanelBackend):
    name = "triton"

    devices: Mapping[str, Device]
    setup: Setup
    parts: Sequence[Part] = ()  # until it is placed, all goes to the first device
    _residents: dict[tuple[int, Part], Resident] = field(default_factory=dict, init=False)

    def place(self, demand: Demand) -> Placement:
        wishes = placement.parse(self.setup.devices or self.setup.topology())
        several = settings.switch("SEVERAL_GPUS")
        first, named = next(iter(self.devices)), {each.device for each in wishes}
        overhead = _DRIVER_BYTES + _scratch_bytes(demand.graph)
        gpus = [  # asking for a GPU's free memory makes a context there, which is slow
            _room(name, device, overhead, is_asked=several or name in {first, *named})
            for name, device in self.devices.items()
        ]
        memory, weights = machine.memory(), sum(demand.sizes.values())
        host = Room(CPU, memory.owner, memory.size, self.overhead + demand.host_bytes)
        if weights > settings.image_bytes() and not settings.switch("PINNED_RESTORE"):
            host = host._replace(overhead=host.overhead + weights, has_weights=True)
            if host.overhead > host.free:
                raise QuickthawError(
                    f"with no image on disk, the host must hold the model's {megabytes(weights)} "
                    f"too, but {memory.owner} has {megabytes(memory.size)}; give it more memory, "
                    "raise QUICKTHAW_IMAGES_GB, or set QUICKTHAW_PINNED_RESTORE=on"
                )
        planner = Planner(demand, gpus, host)
        parts, tokens = planner.plan(wishes, several)
        for each in self.devices.values():
            if isinstance(each, Gpu):
                each.pinned_bundle()  # so that a wrong pin is refused before the download
        spare = memory.size - planner.host_bytes(parts)
        return Placement(replace(self, parts=parts), tokens, spare, planner.describe(parts))

    def intake(self, graph: Graph, layouts: Mapping[str, Layout]) -> Intake:
        residents = [self._resident(graph, layouts, p) for p in self.parts if p.device != CPU]
        direct: set[str] = set()
        if settings.switch("PINNED_RESTORE"):
            on_gpus = (each for each in residents if isinstance(each.device, Gpu))
            matrices = {n for each in on_gpus for n in each.lacking if graph.weights[n].shape[1:]}
            direct = matrices - self._on_host(graph)
        return DeviceIntake(graph, residents, direct)

    def start(
        self, graph: Graph, weights: Mapping[str, Packed], pages: int, threads: int
    ) -> Runner:
        parts = self.parts or [Part(next(iter(self.devices)), range(graph.layers))]
        if isinstance(graph, Tower):
            parts = [Part(parts[-1].device, range(graph.layers))]
        layouts = {name: each.layout for name, each in weights.items()}
        runners: list[tuple[range, Runner]] = []
        for part in parts:
            runner: Runner
            if part.device == CPU:
                runner = cpu.BACKEND.start(graph, weights, pages, threads)
            else:
                resident = self._resident(graph, layouts, part)
                runner = TritonRunner(
                    graph, weights, pages, resident, settings.switch("CUDA_GRAPHS")
                )
            runners.append((part.layers, runner))
        return joined(graph, runners)

    def _resident(self, graph: Graph, layouts: Mapping[str, Layout], part: Part) -> Resident:
        """Kept, since a tower is started again whenever an image needs more pages."""
        if (key := (id(graph), part)) not in self._residents:
            places = WeightPlaces(graph, layouts, part.layers)
            self._residents[key] = Resident(self.devices[part.device], places)
        return self._residents[key]

    def _on_host(self, graph: Graph) -> set[str]:
        ops = (node for node in graph.nodes if isinstance(node, nodes.Custom))
        names = {
            p.weight.name for op in ops for p in op.arguments if isinstance(p, nodes.Parameter)
        }
        for part in (each for each in self.parts if each.device == CPU):
            names = names.union(*placement.weights_by_layer(graph, part.layers).values())
        return names.union(graph.tower.weights if graph.tower else ())


def _room(name: str, device: Device, overhead: int, is_asked: bool) -> Room:
    if isinstance(device, Gpu):
        return Room(name, device.card.model, device.free_bytes() if is_asked else 0, overhead)
    return Room(
        name, "no GPU, but Triton's very slow interpreter", machine.memory().size, overhead, 4
    )


def _scratch_bytes(graph: Graph) -> int:
    """Generously: each shape's program holds the values of one layer, and of the head."""
    widths, mixing = [0] * (graph.layers + 2), [0] * (graph.layers + 2)
    for node in set(graph.nodes) - capping(graph):
        widths[node.layer] += node.width
        if isinstance(node, nodes.Experts):
            mixing[node.layer] += experts.scratch_items(node)
    head, tokens = widths.pop(graph.layers), sum(shape.tokens for shape in SHAPES)
    size = 4 * tokens * (2 * max(widths) + head + mixing.pop(graph.layers) + max(mixing))
    if graph.tower:
        widest = max((cache.width for cache in nodes.caches(graph.tower)), default=0)
        size += _scratch_bytes(graph.tower) + _TOWER_PATCHES * 2 * widest * 2
    return size
