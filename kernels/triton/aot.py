"""Compiles a model's kernels ahead of time (AOT), on a machine that needs no GPU."""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import product

from quickthaw import InvalidRequest, QuickthawError, Store
from quickthaw.contracts.quantization import Layout
from quickthaw.graph.ir import Graph, Tower

from ..cross_attention import Projections, cross_attentions
from . import binaries, tuning
from .gpu import OLDEST, Gpu
from .inputs import HEAD_SHAPES, SHAPES
from .launch import ALIGNMENT, Variant
from .program import ProgramBuilder
from .repack import repack_launch
from .storage import WeightOffsets, lay_out

ARCHITECTURES = (80, 86, 87, 89, 90, 100, 103, 120, 121)
# This is more than any card has, so that each matmul is split if any card would split it.
_PROCESSORS = 1024


def architectures(typed: str) -> list[int]:
    """Parses a list of GPU architectures. `sm_89`, `sm89`, `89` and `8.9` mean the same."""
    found = []
    for word in typed.lower().replace(",", " ").split() or [typed]:
        digits = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)a?", word, re.ASCII)
        number = int(digits[1] + digits[2]) if digits else 0
        if number not in ARCHITECTURES:
            older = "; older GPUs run on the torch backend" if 0 < number < OLDEST else ""
            known = ", ".join(f"sm_{each}" for each in ARCHITECTURES)
            raise InvalidRequest(f"cannot compile for {word!r:.40}; use {known}{older}")
        found.append(number)
    if not binaries.has_triton():
        raise QuickthawError("--gpu needs Triton to compile; install quickthaw[gpu]")
    return found


def variants(
    graph: Graph, layouts: Mapping[str, Layout], tuned_for: str, takes_lora: bool = True
) -> Iterator[Variant]:
    """Yields every kernel variant that a model can launch, with any adapters or with none."""
    places = WeightOffsets(graph, layouts, range(graph.layers))
    storage = lay_out(graph, places, 1, Gpu.activation)
    builder = ProgramBuilder(graph, storage, Gpu.activation)
    tiles = tuning.named(tuned_for, _PROCESSORS)
    if isinstance(graph, Tower):
        programs = [(shape, False) for shape in SHAPES if not shape.decodes]
    else:
        programs = [(shape, False) for shape in SHAPES] + [(shape, True) for shape in HEAD_SHAPES]
    yield repack_launch(1, ALIGNMENT, ALIGNMENT).variant
    for (shape, is_head), has_lora in product(programs, {False, takes_lora}):
        program = builder.program(shape, is_head, tiles, has_lora)
        yield from (each.variant for each in program.launches)
    if cross_attentions(graph):
        tower, caches = Projections.of(graph)
        builder = ProgramBuilder(tower, storage.shared(caches), Gpu.activation)
        for shape in (each for each in SHAPES if not each.decodes):
            yield from (each.variant for each in builder.program(shape, False, tiles).launches)
    if graph.tower:
        yield from variants(graph.tower, layouts, tuned_for, takes_lora=False)


def publish(
    targets: Collection[int], store: Store, graph: Graph, layouts: Mapping[str, Layout]
) -> str:
    return binaries.publish(store, {n: variants(graph, layouts, f"sm_{n}") for n in targets})


def check(store: Store, digest: str, graph: Graph, layouts: Mapping[str, Layout]) -> list[str]:
    """Returns the pinned architectures, after checking that each has all the model's kernels."""
    names = list(binaries.architectures_in(store, digest))
    for name in names:
        bundle = binaries.fetch(store, digest, int(name.removeprefix("sm_")))
        if any(binaries.key_of(each) not in bundle for each in variants(graph, layouts, name)):
            raise QuickthawError(
                f"the pinned kernels for {name} are for another model, --quant or release; run "
                f"`quickthaw build` on this model with --gpu {','.join(names)}, and pin its digest"
            )
    return names
