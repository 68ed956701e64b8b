"""Fits a model's context and KV cache to the memory at hand, or refuses it with the numbers."""

import math
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from typing import NamedTuple

from . import nodes, weights
from .backend import Backend, Demand, Placement
from .errors import InvalidRequest, QuickthawError
from .graph import Graph, Kernel
from .step import MOST_STATES, PAGE_TOKENS

_LEAST_CONTEXT = 256
_CACHED_CONTEXTS = 8  # so many full sequences can be open before one must give up its pages


class Fit(NamedTuple):
    graph: Graph
    context: int
    pages: int
    placement: Placement
    embeds: bool


def fit(
    documents: Mapping[str, str],
    tensors: Collection[str],
    sizes: Mapping[str, int] | int,
    backend: Backend,
    context: int | None,
    kernels: Mapping[str, Kernel] = {},
) -> Fit:
    """`sizes` are each tensor's bytes or, before a build, a guess at their sum."""
    architecture, graph = weights.describe(documents, tensors, kernels)
    longest = architecture.context_length
    if context is not None and context not in range(2, longest + 1):
        raise InvalidRequest(
            f"the model's context is {longest} tokens, not {context!r}; set --context within it"
        )
    if isinstance(sizes, int):
        counts = {name: math.prod(shape) for name, shape in graph.weights.values()}
        each = sizes / sum(counts.values())
        sizes = {name: round(count * each) for name, count in counts.items()}
    least, most = context or min(longest, _LEAST_CONTEXT), context or longest
    placement = backend.place(Demand(graph, sizes, _for_custom_ops(graph), least, most))
    context = min(most, placement.tokens)
    # Sequences beyond the first get at most half of what is spare.
    cached = max(context, min(_CACHED_CONTEXTS * context, placement.tokens // 2))
    return Fit(graph, context, -(-cached // PAGE_TOKENS), placement, architecture.embeds)


def _for_custom_ops(graph: Graph) -> int:
    """Bytes: their weights as floats, and their sequences' states."""
    ops = [node for node in graph.nodes if isinstance(node, nodes.Custom)]
    for op in ops:
        if op.library == "torch" and not find_spec("torch"):
            raise QuickthawError(f"the op {op.name} is written in torch; install quickthaw[torch]")
    floats = {each for op in ops for each in op.arguments if isinstance(each, nodes.Parameter)}
    states = MOST_STATES * nodes.custom_state_bytes(graph)
    return states + sum(4 * math.prod(each.shape) for each in floats)
