"""Runs steps through the C loop."""

from collections.abc import Iterable, Mapping
from typing import cast

import numpy as np
from numpy.typing import NDArray

from quickthaw import QuickthawError
from quickthaw.contracts.checkpoint import row_count
from quickthaw.contracts.quantization import Floats
from quickthaw.contracts.step import PAGE_TOKENS, STEP_TOKENS, Factors, Packed, Span, Step
from quickthaw.graph.ir import Graph, Tower, Value, Weight
from quickthaw.graph.nodes import Attention, HeadLinear, KVCache

from ..host_ops import HostOpRunner
from ..long_steps import is_long, run_in_pieces
from ..steps import check_step, image_start, layer_range, rope_table, source_slot
from . import _native
from .abi import CONSTANTS, LINE, PANEL, Batch, Token, round_up
from .lora import BatchLoras, CpuLora
from .memory import Buffer, Rows
from .program import Program, Tail
from .sequences import Pages

_TOKEN = np.dtype(Token)
_THREAD_TOKENS = 128  # of an encoder's step; more would overflow a core's own cache
# Stored prefixes are tied to this. Raise it if the KV cache's or the state's bytes change at all.
_ARITHMETIC = 1


class CpuRunner:
    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Packed],
        pages: Pages,
        threads: int,
        instruction_set: str,
    ) -> None:
        self._graph = graph
        self._pages, self.kv_type = pages.count, pages.kv_type
        # The other instruction sets all have a fused multiply-add, and round alike.
        self.arithmetic = f"{'portable' if instruction_set == 'portable' else 'fma'}{_ARITHMETIC}"
        self._program = Program(graph, weights, pages)
        self._weights, self.most_tokens = weights, self._program.tokens
        self.step_tokens = min(max(STEP_TOKENS, threads * _THREAD_TOKENS), self.most_tokens)
        self._host = HostOpRunner()
        self._engine = _native.start(instruction_set, threads)
        self._instruction_set, self._threads = instruction_set, threads
        self._scratch_bytes = round_up(4 * _scratch_floats(graph, pages.count * PAGE_TOKENS), LINE)
        self._scratch = Buffer(threads * self._scratch_bytes)
        self._loras = BatchLoras(max(1, *(op.matrix_count for op in self._program.ops)))

    def load_lora(self, factors: Iterable[Factors]) -> tuple[CpuLora, int]:
        lora = CpuLora(factors, self._program.lora_indices, self._weights)
        return lora, lora.size

    def run_stage(
        self, stage: int, given: Mapping[Value, Floats], step: Step
    ) -> dict[Value, Floats]:
        batch, starts = self._batch(step), self._program.layer_starts
        for value, rows in given.items():
            self._view(value)[: batch.count] = rows
        self._execute(starts[stage], starts[stage + 1], batch, step)
        leaving = cast(Tower, self._graph).leaving(stage)
        return {value: self._view(value)[: batch.count] for value in leaving}

    def run(self, step: Step) -> Floats:
        if is_long(step):
            return run_in_pieces(self.run, step, self._graph)
        graph, starts, batch = self._graph, self._program.layer_starts, self._batch(step)
        layers = layer_range(step, graph)
        if layers.start == 0:
            self._execute(0, starts[0], batch, step)
        if step.embeddings:
            self._view(graph.carried[layers.start])[step.embeddings.rows] = step.embeddings.values
        first, end = starts[layers.start], starts[layers.stop]
        if layers.stop < graph.layers:
            self._execute(first, end, batch, step)
            return self._view(graph.carried[layers.stop])[step.rows]
        if step.hidden_states is not None:
            self._execute(first, end, batch, step)
            step.hidden_states.append(self._view(graph.carried[-1])[: batch.count].copy())
            first = end
        tail = self._program.tail
        if not tail or tail.start < first or (np.diff(step.rows) < 0).any():
            tail = Tail(end, [self._program.buffers[graph.carried[-1]]])
        return self._finish(first, tail, batch, step)

    def encode(self, given: Floats, step: Step) -> Floats:
        batch, tail = self._batch(step), self._program.tail
        assert tail, "an encoder has a KV cache"
        self._view(self._graph.nodes[1])[: batch.count] = given
        if len(step.rows) < batch.count:
            return self._finish(0, tail, batch, step)
        self._execute(0, len(self._program.ops), batch, step)
        return self._view(self._graph.output)[: batch.count].copy()

    def _finish(self, first: int, tail: Tail, batch: Batch, step: Step) -> Floats:
        """Runs the ops from `first` on, and returns the wanted rows. Only those enter the tail."""
        self._execute(first, tail.start, batch, step)
        if batch.count > 1:
            tables = (*tail.inputs, *self._program.rotations.values())
            for array in (self._tokens, *(each.floats for each in tables)):
                array[: len(step.rows)] = array[step.rows]
        batch.count = len(step.rows)
        self._execute(tail.start, len(self._program.ops), batch, step)
        return self._view(self._graph.output)[: batch.count].copy()

    def _batch(self, step: Step) -> Batch:
        # The kernels do not check indices.
        check_step(step, self._graph, self._pages, self.most_tokens)
        count = len(step.tokens)
        tokens = np.empty(count, _TOKEN)
        tokens["id"] = step.tokens
        tables: list[int] = []
        first = 0
        for span in step.spans:
            rows = tokens[first : first + span.tokens]
            rows["index"] = span.past + np.arange(span.tokens)
            rows["length"], rows["table"] = span.length, len(tables)
            rows["image"] = image_start(span)
            rows["slot"], rows["source"] = span.slot, source_slot(span)
            tables += span.pages
            if span.encoder_pages:
                rows["encoder_table"] = len(tables)
                tables += span.encoder_pages
            first += span.tokens
        pages = np.array(tables, np.int32)
        self._tokens, self._tables = tokens, pages  # keeps alive what the batch points to
        for rotary, table in self._program.rotations.items():
            table.floats[:count] = rope_table(step, rotary).reshape(count, -1)
        # A vector may have been restored since the last step.
        for room, vector in self._program.padded:
            room[:] = vector
        batch = Batch(
            tokens=tokens.ctypes.data,
            pages=pages.ctypes.data,
            scratch=self._scratch.address,
            scratch_bytes=self._scratch_bytes,
            count=count,
        )
        if any(span.lora for span in step.spans):
            self._loras.add_to(batch, tokens, step.spans)
        return batch

    def _execute(self, first: int, end: int, batch: Batch, step: Step) -> None:
        """Runs a range of ops, with one call into C for each stretch between host ops."""
        for index, op in self._program.calls.items():
            if first <= index < end:
                _native.run(self._engine, self._program.ops, first, index, batch)
                inputs = (each for each in op.node.inputs if each.per_token)
                rows = [self._view(each)[: batch.count] for each in inputs]
                self._view(op.node)[: batch.count] = self._host.run(self, op, step, rows, "numpy")
                first = index + 1
        _native.run(self._engine, self._program.ops, first, end, batch)

    def read_cache(self, cache: KVCache, span: Span) -> tuple[Floats, Floats]:
        return self._program.pages.read_cache(cache, span)

    def page(self, index: int) -> NDArray[np.uint8]:
        """Returns a writable view of one page of the KV cache, with all its layers."""
        return self._program.pages.page(index)

    def state(self, slot: int) -> NDArray[np.uint8]:
        """Returns a writable view of one slot of recurrent state, with all its layers."""
        for op in self._program.calls.values():
            if op.state is not None:
                raise QuickthawError(
                    f"the op {op.name} keeps a state that cannot be stored; leave out --prefix"
                )
        return self._program.slots.state(slot)

    def floats(self, weight: Weight) -> Floats:
        if len(weight.shape) == 1:
            return self._weights[weight.name].data.view(np.float32)
        columns = weight.shape[-1]
        floats = np.empty((row_count(weight.shape), columns), np.float32)
        rows, tokens = Rows(4 * round_up(columns, PANEL)), np.zeros(STEP_TOKENS, _TOKEN)
        op = self._program.decoder(weight, rows)
        batch = Batch(
            tokens=tokens.ctypes.data,
            scratch=self._scratch.address,
            scratch_bytes=self._scratch_bytes,
        )
        for start in range(0, len(floats), STEP_TOKENS):
            batch.count = min(STEP_TOKENS, len(floats) - start)
            tokens["id"] = start + np.arange(STEP_TOKENS)
            _native.run(self._engine, op, 0, 1, batch)
            floats[start : start + batch.count] = rows.floats[: batch.count, :columns]
        return floats

    def peak(self) -> float:
        """Measures the most int8 multiply-adds a second that this runner's threads can do."""
        from . import limits

        return limits.peak(self._instruction_set, self._threads)

    def _view(self, value: Value) -> Floats:
        return self._program.buffers[value].floats[:, : value.width]


def _scratch_floats(graph: Graph, tokens: int) -> int:
    """Returns the most scratch that a thread needs for any op, if the KV cache has `tokens`."""
    widest = max(weight.shape[-1] for weight in graph.weights.values() if weight.shape[1:])
    panels = 4 * PANEL * widest  # two dequantized panels with their factors
    needs = [panels]
    for node in graph.nodes:
        if isinstance(node, HeadLinear):  # copies its input, as floats and quantized
            needs.append(panels + 2 * CONSTANTS.TOKEN_GROUP * node.weight.shape[-1])
        elif isinstance(node, Attention):  # holds a tile's queries, sums and scores
            sizes = node.cache.head_size, node.cache.value_size
            key, value = (round_up(size, CONSTANTS.VALUE_ALIGNMENT) for size in sizes)
            queries = CONSTANTS.WIDE_QUERY_TILE if node.inputs[2:] else CONSTANTS.QUERY_TILE
            needs.append(CONSTANTS.WIDE_QUERY_TILE * (key + 2 * value) + queries * tokens)
    return max(needs)
