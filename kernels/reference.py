"""Implements every op in plain float32 torch. The other backends are tested against this."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import cast

import torch
from torch.nn import functional

from quickthaw.contracts.checkpoint import slabs
from quickthaw.contracts.quantization import Floats
from quickthaw.contracts.step import PAGE_TOKENS, Factors, Packed, Span, Step
from quickthaw.graph import nodes
from quickthaw.graph.ir import BEFORE_LAYERS, Add, Graph, Multiply, Scale, Tower, Value, Weight

from . import reference_attention, reference_mixing
from .host_ops import HostOpRunner, host_ops
from .long_steps import is_long, run_in_pieces
from .matrices import Matrix, as_tensor
from .steps import check_step, layer_range, rope_table, source_slot

_Lora = Mapping[Value, tuple[torch.Tensor, torch.Tensor]]  # each node's A and B


class ReferenceRunner:
    def __init__(
        self, graph: Graph, weights: Mapping[str, Packed], pages: int, device: torch.device
    ) -> None:
        self._graph = graph
        self._pages = pages
        self._device = device
        self._layers = {
            layer: list(members) for layer, members in groupby(graph.nodes[1:], lambda n: n.layer)
        }
        self._matrices = {
            name: Matrix(packed, device) for name, packed in weights.items() if packed.shape[1:]
        }
        self._vectors = {
            name: as_tensor(packed, device).view(torch.float32)
            for name, packed in weights.items()
            if not packed.shape[1:]
        }
        # Each cache is [slot, head, key and then value], and grows as higher pages are used.
        self._caches = {
            cache: torch.zeros(0, cache.heads, cache.token_items // cache.heads, device=device)
            for cache in nodes.caches(graph)
        }
        self._states: dict[tuple[Value, int], torch.Tensor] = {}  # by slot; never changed in place
        self._host_ops = {op.node: op for op in host_ops(graph, "torch")}
        self._host = HostOpRunner(device)

    def load_lora(self, factors: Iterable[Factors]) -> tuple[_Lora, int]:
        tensor = partial(torch.tensor, device=self._device)
        lora = {node: (tensor(a), tensor(b)) for node, a, b in factors}
        return lora, sum(a.nbytes + b.nbytes for a, b in lora.values())

    def matmul(self, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        shape = matrix.rows, matrix.columns
        return torch.cat([x @ matrix.decode(slice(*rows)).T for rows in slabs(shape)], dim=1)

    @torch.inference_mode()
    def run(self, step: Step) -> Floats:
        if is_long(step):
            return run_in_pieces(self.run, step, self._graph)
        graph = self._graph
        check_step(step, graph, self._pages)
        layers = layer_range(step, graph)
        inputs = _StepInputs(step, self._device)
        x = torch.empty(len(step.tokens), graph.carried[layers.start].width, device=self._device)
        if layers.start == 0:
            x = self._run_layer(BEFORE_LAYERS, inputs.tensor(step.tokens), inputs)
        if step.embeddings:
            x[inputs.tensor(step.embeddings.rows)] = inputs.tensor(step.embeddings.values)
        for layer in layers:
            x = self._run_layer(layer, x, inputs)
        if step.hidden_states is not None and layers.stop == graph.layers:
            step.hidden_states.append(x.cpu().numpy())
        x = x[inputs.tensor(step.rows)]
        if layers.stop == graph.layers:
            inputs.keep_wanted_rows()
            x = self._run_layer(graph.layers, x, inputs)
        return x.cpu().numpy()

    @torch.inference_mode()
    def run_stage(
        self, stage: int, given: Mapping[Value, Floats], step: Step
    ) -> dict[Value, Floats]:
        tower = cast(Tower, self._graph)
        check_step(step, tower, self._pages)
        inputs = _StepInputs(step, self._device)
        for cache in self._caches:  # only the next stage reads a cache, so others are freed
            if cache.layer not in (stage, stage - 1):
                self._caches[cache] = self._caches[cache][:0].clone()
        values = self._run_nodes(stage, {v: inputs.tensor(a) for v, a in given.items()}, inputs)
        return {value: values[value].cpu().numpy() for value in tower.leaving(stage)}

    @torch.inference_mode()
    def project(self, layer: int, states: Floats, step: Step) -> None:
        """Caches one layer's keys and values of an encoder's rows."""
        inputs = _StepInputs(step, self._device)
        for node in self._layers[layer]:
            if isinstance(node, nodes.CrossAttention):
                matrices = (self._matrices[each.name] for each in (node.keys, node.values))
                keys, values = (self.matmul(inputs.tensor(states), each) for each in matrices)
                values += self.floats(node.value_bias)
                self._write_cache(node.cache, keys, values, inputs=inputs)

    def _run_layer(self, layer: int, x: torch.Tensor, inputs: "_StepInputs") -> torch.Tensor:
        graph = self._graph
        entering, leaving = [graph.nodes[0], *graph.carried, graph.output][layer + 1 : layer + 3]
        return self._run_nodes(layer, {entering: x}, inputs)[leaving]

    def _run_nodes(
        self, layer: int, values: dict[Value, torch.Tensor], inputs: "_StepInputs"
    ) -> dict[Value, torch.Tensor]:
        for node in (each for each in self._layers.get(layer, ()) if each not in values):
            arguments = [values[value] for value in node.inputs if value.per_token]
            if isinstance(node, nodes.KVCache):
                self._write_cache(node, *arguments, inputs=inputs)
            else:
                values[node] = self._evaluate(node, arguments, inputs)
        return values

    def _evaluate(self, node: Value, x: list[torch.Tensor], inputs: "_StepInputs") -> torch.Tensor:
        if op := self._host_ops.get(node):
            result: torch.Tensor = self._host.run(self, op, inputs.step, x, "torch")
            return result.contiguous()
        match node:
            case nodes.Embedding():
                spans = inputs.step.spans
                places = [at for span in spans for at in range(span.past, span.past + span.tokens)]
                rows = inputs.tensor(places if node.by_position else inputs.step.tokens)
                result = self._matrices[node.weight.name].decode(rows)
                for own, a, b in inputs.factors(node):
                    result[own] += a.T[rows[own]] @ b.T
                return result
            case nodes.LayerNorm():
                weight = self.floats(node.weight)
                bias = self.floats(node.bias) if node.bias else None
                return functional.layer_norm(x[0], weight.shape, weight, bias, node.epsilon)
            case nodes.Linear():
                result = self.matmul(x[0], self._matrices[node.weight.name])
                for own, a, b in inputs.factors(node):
                    result[own] += x[0][own] @ a.T @ b.T
                return result + self._vectors[node.bias.name] if node.bias else result
            case nodes.RmsNorm():
                scales = self.floats(node.weight) + node.shift if node.weight else None
                heads = x[0].reshape(len(x[0]), node.width // node.head_size, node.head_size)
                return functional.rms_norm(heads, [node.head_size], scales, node.epsilon).flatten(1)
            case nodes.Rope():
                return reference_attention.rope(node, x[0], inputs.rotation(node.rotary))
            case nodes.HeadLinear():
                count, _, size = shape = node.weight.shape
                heads = x[0].reshape(-1, count, size)
                matrices = self.floats(node.weight).view(shape)
                return torch.einsum("thi,hoi->tho", heads, matrices).flatten(1)
            case nodes.CrossAttention():
                return torch.cat([self._cross(node, x[0][a], b) for a, b, _ in inputs.spans()])
            case nodes.Attention():
                queries = _joined_by_head(x, node.heads)
                cache, attend = self._caches[node.cache], reference_attention.attention
                return torch.cat(
                    [
                        attend(node, queries[rows], cache[slots], span, self._vectors)
                        for rows, span, slots in inputs.spans()
                    ]
                )
            case nodes.Experts():
                return reference_mixing.experts(node, x[0], x[1], self._matrices, self._vectors)
            case nodes.Recurrent():
                pieces = (([each[rows] for each in x], span) for rows, span, _ in inputs.spans())
                return torch.cat([self._run_recurrent(node, *piece) for piece in pieces])
            case nodes.Slice():
                at = torch.arange(node.width, device=self._device)
                return x[0][:, node.start + at // node.run * node.period + at % node.run]
            case nodes.Join():
                return torch.cat(x, dim=1)
            case nodes.Weighted():
                vector = self.floats(node.weight).repeat(node.width // node.weight.shape[0])
                return x[0] + vector if node.adds else x[0] * vector
            case nodes.Unary():
                return reference_mixing.UNARY[node.kind](x[0], *node.bounds or ())
            case nodes.Gather():
                return x[0][:, self._vectors[node.order.name].long()]
            case Scale():
                return x[0] * node.factor + node.shift
            case Add():
                return x[0] + x[1]
            case Multiply():
                return x[0] * x[1]
        raise TypeError(f"no kernel for {type(node).__name__}")

    def _run_recurrent(
        self, node: nodes.Recurrent, x: list[torch.Tensor], span: Span
    ) -> torch.Tensor:
        state = (
            self._states[node, source_slot(span)]
            if span.past
            else x[0].new_zeros(node.state_floats)
        )
        if isinstance(node, nodes.Convolution):
            weight, bias = self.floats(node.weight), node.bias and self.floats(node.bias)
            result, state = reference_mixing.convolution(node, x[0], weight, bias, state)
        elif isinstance(node, nodes.DeltaRule):
            log_rates, step_bias = self.floats(node.log_rates), self.floats(node.step_bias)
            result, state = reference_mixing.delta_rule(node, x, log_rates, step_bias, state)
        elif isinstance(node, nodes.SelectiveScan):
            vectors = [self.floats(each) for each in (node.log_rates, node.step_bias, node.skips)]
            result, state = reference_mixing.selective_scan(node, x, vectors, state)
        self._states[node, span.slot] = state
        return result

    def floats(self, weight: Weight) -> torch.Tensor:
        if weight.name in self._vectors:
            return self._vectors[weight.name]
        return self._matrices[weight.name].decode(slice(None))

    def read_cache(self, cache: nodes.KVCache, span: Span) -> tuple[torch.Tensor, torch.Tensor]:
        pages = torch.unflatten(self._caches[cache], 0, (-1, PAGE_TOKENS))
        both = pages[list(span.pages)].flatten(0, 1)[: span.past + span.tokens]
        return both[..., : cache.head_size], both[..., cache.head_size :]

    def _write_cache(self, node: nodes.KVCache, *rows: torch.Tensor, inputs: "_StepInputs") -> None:
        cache = self._caches[node]
        needed = PAGE_TOKENS * (1 + max(max(span.pages) for span in inputs.step.spans))
        if needed > len(cache):
            size = min(max(needed, 2 * len(cache)), PAGE_TOKENS * self._pages)
            cache = self._caches[node] = functional.pad(cache, (0,) * 5 + (size - len(cache),))
        fresh = _joined_by_head(rows, node.heads)
        for tokens, span, slots in inputs.spans():
            cache[slots[span.past : span.past + span.tokens]] = fresh[tokens]

    def _cross(self, node: nodes.CrossAttention, queries: torch.Tensor, span: Span) -> torch.Tensor:
        keys, values = self.read_cache(node.cache, Span(node.length, 0, span.encoder_pages))
        return reference_attention.cross_attention(queries, keys, values)


class _StepInputs:
    """Holds a step's inputs as tensors, so that each is copied to the device once."""

    def __init__(self, step: Step, device: torch.device) -> None:
        self.step = step
        self._device = device
        self._rotations: dict[nodes.Rotary, torch.Tensor] = {}
        offsets = torch.arange(PAGE_TOKENS, device=device)
        self._slots = [
            (self.tensor(span.pages)[:, None] * PAGE_TOKENS + offsets).view(-1)
            for span in step.spans
        ]
        self._loras = [cast(_Lora | None, s.lora) for s in step.spans for _ in range(s.tokens)]

    def keep_wanted_rows(self) -> None:
        self._loras = [self._loras[row] for row in self.step.rows]

    def factors(self, node: Value) -> Iterator[tuple[list[int], torch.Tensor, torch.Tensor]]:
        """Yields the rows of each adapter that changes a node, with its A and B there."""
        for lora in {id(each): each for each in self._loras if each and node in each}.values():
            yield [row for row, each in enumerate(self._loras) if each is lora], *lora[node]

    def tensor(self, values: object) -> torch.Tensor:
        return torch.tensor(values, device=self._device)

    def rotation(self, rotary: nodes.Rotary) -> torch.Tensor:
        if rotary not in self._rotations:
            self._rotations[rotary] = self.tensor(rope_table(self.step, rotary))
        return self._rotations[rotary]

    def spans(self) -> Iterator[tuple[slice, Span, torch.Tensor]]:
        """Yields each span's rows in the step, the span, and its whole sequence's cache slots."""
        first = 0
        for span, slots in zip(self.step.spans, self._slots, strict=True):
            yield slice(first, first + span.tokens), span, slots[: span.length]
            first += span.tokens


def _joined_by_head(values: Iterable[torch.Tensor], heads: int) -> torch.Tensor:
    """Returns [token, head, dimension], where each head has its part of each value in turn."""
    return torch.cat([torch.unflatten(each, 1, (heads, -1)) for each in values], dim=2)
