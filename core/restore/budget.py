"""Fits a model's context and KV cache to the memory at hand, or refuses it with the numbers."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from .. import registry
from ..contracts.architecture import Architecture
from ..contracts.backend import Backend, Demand, Placement
from ..contracts.step import pages_for
from ..engine.tracing import main_task, trace_model
from ..errors import InvalidRequest
from ..graph.ir import Graph, Kernel

_LEAST_CONTEXT = 256
_CACHED_CONTEXTS = 8  # so many full sequences can be open before one must give up its pages


class Fit(NamedTuple):
    graph: Graph
    context: int
    pages: int
    placement: Placement
    architecture: Architecture


def fit(
    documents: Mapping[str, str],
    tensors: Collection[str],
    sizes: Mapping[str, int] | int,
    backend: Backend,
    context: int | None,
    kernels: Mapping[str, Kernel] = {},
) -> Fit:
    """Chooses the context length, the KV cache's size and the devices for a model.

    `sizes` are each tensor's bytes or, before a build, an estimate of their sum.
    """
    architecture, graph = trace_model(documents, tensors, kernels)
    longest = architecture.context_length
    if context and getattr(context, "is_shared", False):  # one value for several models
        context = longest if architecture.transcribes else min(context, longest)
    if context is not None and context not in range(2, longest + 1):
        raise InvalidRequest(
            f"the model's context is {longest} tokens, not {context!r}; set --context within it"
        )
    if isinstance(sizes, int):
        counts = {name: math.prod(shape) for name, shape in graph.weights.values()}
        each = sizes / sum(counts.values())
        sizes = {name: round(count * each) for name, count in counts.items()}
    least, most = context or min(longest, _LEAST_CONTEXT), context or longest
    placement = backend.place(Demand(graph, sizes, least, most))
    task = registry.tasks[main_task(architecture)]
    task.check_model(documents)
    context = min(context or task.default_context(documents) or most, most, placement.tokens)
    # Sequences beyond the first get at most half of what is spare.
    cached = max(context, min(_CACHED_CONTEXTS * context, placement.tokens // 2))
    return Fit(graph, context, pages_for(cached), placement, architecture)
