"""Runs steps through the C loop."""

from collections.abc import Mapping
from typing import cast

import numpy as np

from quickthaw.graph import Graph, Value, Weight
from quickthaw.layout import Floats
from quickthaw.nodes import KVCache, caches
from quickthaw.step import PAGE_TOKENS, STEP_TOKENS, Packed, Span, Step
from quickthaw.tower import Tower

from ..custom import CustomOps
from . import _native
from .abi import LINE, PANEL, QUERY_TILE, TOKEN_FIELDS, VALUE_ALIGNMENT, Batch, round_up
from .memory import Buffer, Rows
from .program import Program, Tail
from .sequences import Pages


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
        self._pages = pages.count
        self._program = Program(graph, weights, pages)
        self._weights = weights
        self._custom = CustomOps()
        self._engine = _native.start(instruction_set, threads)
        widest = max(weight.shape[-1] for weight in graph.weights.values() if weight.shape[1:])
        head = round_up(max((e.head_size for e in caches(graph)), default=0), VALUE_ALIGNMENT)
        # For two panels as floats, with scales and offsets, or for attention's sums and weights.
        scratch_floats = max(4 * PANEL * widest, QUERY_TILE * (head + pages.count * PAGE_TOKENS))
        self._scratch_bytes = round_up(4 * scratch_floats, LINE)
        self._scratch = Buffer(threads * self._scratch_bytes)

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
        graph, starts, batch = self._graph, self._program.layer_starts, self._batch(step)
        layers = step.layer_range(graph)
        if layers.start == 0:
            self._execute(0, starts[0], batch, step)
        if step.embeddings:
            self._view(graph.carried[layers.start])[step.embeddings.rows] = step.embeddings.values
        first, end = starts[layers.start], starts[layers.stop]
        if layers.stop < graph.layers:
            self._execute(first, end, batch, step)
            return self._view(graph.carried[layers.stop])[step.rows]
        tail = self._program.tail
        if not tail or tail.start < first or (np.diff(step.rows) < 0).any():
            tail = Tail(end, [self._program.buffers[graph.carried[-1]]])
        self._execute(first, tail.start, batch, step)
        if batch.count > 1:
            tables = (*tail.inputs, *self._program.rotations.values())
            for array in (self._tokens, *(each.floats for each in tables)):
                array[: len(step.rows)] = array[step.rows]
        batch.count = len(step.rows)
        self._execute(tail.start, len(self._program.ops), batch, step)
        return self._view(graph.output)[: batch.count].copy()

    def _batch(self, step: Step) -> Batch:
        step.check(self._graph, self._pages)  # the kernels follow these numbers blindly
        count = len(step.tokens)
        tokens = np.empty((count, TOKEN_FIELDS), np.int32)
        tokens[:, 0] = step.tokens
        tables: list[int] = []
        first = 0
        for span in step.spans:
            rows = tokens[first : first + span.tokens]
            rows[:, 1] = span.past + np.arange(span.tokens)
            rows[:, 2:] = span.length, len(tables), span.slot, span.source
            tables += span.pages
            first += span.tokens
        pages = np.array(tables, np.int32)
        self._tokens, self._tables = tokens, pages  # which the batch points at
        for rotary, table in self._program.rotations.items():
            table.floats[:count] = step.rotation(rotary).reshape(count, -1)
        for room, vector in self._program.padded:  # which may have only just arrived
            room[:] = vector
        return Batch(
            tokens.ctypes.data, pages.ctypes.data, self._scratch.address, self._scratch_bytes, count
        )

    def _execute(self, first: int, end: int, batch: Batch, step: Step) -> None:
        """In one call, unless plugins' own ops lie between."""
        for index, node in self._program.calls.items():
            if first <= index < end:
                _native.run(self._engine, self._program.ops, first, index, batch)
                rows = [self._view(each)[: batch.count] for each in node.inputs if each.per_token]
                self._view(node)[: batch.count] = self._custom.run(self, node, step, rows, "numpy")
                first = index + 1
        _native.run(self._engine, self._program.ops, first, end, batch)

    def remembered(self, cache: KVCache, span: Span) -> tuple[Floats, Floats]:
        return self._program.pages.remembered(cache, span)

    def floats(self, weight: Weight) -> Floats:
        if len(weight.shape) == 1:
            return self._weights[weight.name].data.view(np.float32)
        floats, rows = (
            np.empty(weight.shape, np.float32),
            Rows(4 * round_up(weight.shape[1], PANEL)),
        )
        op = self._program.decoder(weight, rows)
        tokens = np.zeros((STEP_TOKENS, TOKEN_FIELDS), np.int32)
        for start in range(0, len(floats), STEP_TOKENS):
            count = min(STEP_TOKENS, len(floats) - start)
            tokens[:, 0] = start + np.arange(STEP_TOKENS)
            batch = Batch(tokens.ctypes.data, 0, self._scratch.address, self._scratch_bytes, count)
            _native.run(self._engine, op, 0, 1, batch)
            floats[start : start + count] = rows.floats[:count, : weight.shape[1]]
        return floats

    def _view(self, value: Value) -> Floats:
        return self._program.buffers[value].floats[:, : value.width]
