"""Runs steps on a device, as lists of launches whose arguments are fixed."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from quickthaw import Draw
from quickthaw.contracts.quantization import Floats
from quickthaw.contracts.step import (
    MOST_STATES,
    PAGE_TOKENS,
    Factors,
    Ints,
    Packed,
    Span,
    Step,
    pages_for,
)
from quickthaw.graph import nodes
from quickthaw.graph.ir import BEFORE_LAYERS, Graph, Tower, Value, Weight

from ..cross_attention import Project, Projections
from ..host_ops import HostOp, HostOpRunner, TensorSource
from ..long_steps import is_long, run_in_pieces
from ..steps import check_step, layer_range
from .device_weights import DeviceWeights
from .inputs import shape_for
from .launch import ITEM_BYTES, Call, Launch, Memory
from .loaded import LoadedProgram
from .loader import ProgramLoader
from .program import ProgramBuilder
from .reservation import Reservation
from .storage import Storage, from_device_type, lay_out


class _Work(NamedTuple):
    """Names what a step launches at once: some layers, and perhaps the LM head and sampling."""

    body: LoadedProgram
    layers: range
    head: LoadedProgram | None = None
    draws: bool = False


def _loras_of(step: Step) -> list[Memory | None]:
    """Returns each token's adapter, or nothing if the step has no adapter."""
    if not any(span.lora for span in step.spans):
        return []
    return [cast(Memory | None, span.lora) for span in step.spans for _ in range(span.tokens)]


class TritonRunner:
    """Runs some of a graph's layers on one device.

    With `captures`, a decode step's launches become one CUDA graph the second time that they run.
    With `shared`, it uses another runner's KV cache.
    """

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Packed],
        pages: int,
        resident: DeviceWeights,
        reservation: Reservation,
        captures: bool = False,
        shared: tuple[Storage, Memory] | None = None,
        state_slots: int = MOST_STATES,
    ) -> None:
        self._graph, self._weights, self._pages = graph, weights, pages
        self._state_slots = state_slots
        self._resident, self._device = resident, resident.device
        if not shared:
            storage = lay_out(graph, resident.places, pages, self._device.activation, state_slots)
            shared = storage, self._device.allocate(storage.size)
        (self._storage, self._state), self._reservation = shared, reservation
        self._builder = builder = ProgramBuilder(graph, self._storage, self._device.activation)
        regions = {"weights": resident.memory.address, "state": self._state.address}
        self._programs = ProgramLoader(builder, resident, reservation, regions, captures)
        self._head_layer = range(graph.layers, graph.layers + 1)
        self._done_before: set[_Work] = set()
        self._cuda_graphs: dict[_Work, Call] = {}
        self._host = HostOpRunner()

    def projector(self) -> Project:
        """Returns the function that writes cross-attention's keys and values to the KV cache."""
        projections = Projections.of(self._graph)
        shared = self._storage.shared(projections.caches), self._state
        own = self._weights, self._pages, self._resident, self._reservation
        return projections.on(TritonRunner(projections.tower, *own, shared=shared))

    def load_lora(self, factors: Iterable[Factors]) -> tuple[Memory, int]:
        from .device_lora import upload

        self._device.check_process()
        self._programs.prepare_for_lora()
        return upload(factors, self._builder.lora, self._device)

    def run(self, step: Step) -> Floats:
        if is_long(step):
            return run_in_pieces(self.run, step, self._graph)
        graph, (work, tiles) = self._graph, self._begin_layers(step)
        if (stop := work.layers.stop) < graph.layers:
            self._execute(work, step, tiles)
            rows, width = self._storage.carried[graph.carried[stop]], graph.carried[stop].width
            return work.body.read(rows, len(step.tokens), width)[step.rows]
        if not len(step.rows):
            self._execute(work, step, tiles)
            self._read_hidden_states(work, step)
            return np.empty((0, graph.output.width), np.float32)
        head = self._begin_head(step, ())
        self._execute(work._replace(head=head), step, tiles)
        self._read_hidden_states(work, step)
        logits = head.program.places[graph.layers][graph.output]
        return head.read(logits, len(step.rows), graph.output.width)

    def draw(self, step: Step, draws: Sequence[Draw]) -> Ints:
        # All inputs are written first, since a copy would wait for the launches before it.
        (work, tiles), head = self._begin_layers(step), self._begin_head(step, draws)
        self._execute(work._replace(head=head, draws=True), step, tiles)
        self._read_hidden_states(work, step)
        tokens = np.empty(len(draws), np.int32)
        self._device.read(head.address(head.program.drawn), tokens)
        return tokens

    def run_stage(
        self, stage: int, given: Mapping[Value, Floats], step: Step
    ) -> dict[Value, Floats]:
        (body, tiles), count = self._begin(step), len(step.tokens)
        places = body.program.places[stage]
        for value, rows in given.items():
            body.write(places[value], rows)
        self._execute(_Work(body, range(stage, stage + 1)), step, tiles)
        leaving = cast(Tower, self._graph).leaving(stage)
        return {value: body.read(places[value], count, value.width) for value in leaving}

    def _read_hidden_states(self, work: _Work, step: Step) -> None:
        if step.hidden_states is not None:
            last = self._graph.carried[-1]
            rows = self._storage.carried[last]
            step.hidden_states.append(work.body.read(rows, len(step.tokens), last.width))

    def _begin(self, step: Step) -> tuple[LoadedProgram, int]:
        """Uploads a step's inputs. Returns its program, and its number of attention tiles."""
        self._device.check_process()  # before any lock, which a forked child may find taken
        # The kernels do not check indices.
        check_step(step, self._graph, self._pages, slots=self._state_slots)
        decodes = len(step.spans) == len(step.tokens) and not isinstance(self._graph, Tower)
        decodes &= not any(span.image for span in step.spans)
        shape, loras = shape_for(len(step.tokens), decodes), _loras_of(step)
        body = self._programs.get(shape, is_head=False, has_lora=bool(loras))
        content, tiles = body.program.inputs.of_layers(step)
        body.write_inputs(content)
        if loras:
            body.write_loras(loras)
        return body, tiles

    def _begin_layers(self, step: Step) -> tuple[_Work, int]:
        """Uploads a step's inputs and embeddings. Returns the remaining work and tile count."""
        (body, tiles), count = self._begin(step), len(step.tokens)
        layers = layer_range(step, self._graph)
        if not step.embeddings:
            return _Work(body, range(BEFORE_LAYERS, layers.stop)), tiles
        value = self._graph.carried[layers.start]
        rows, hidden = self._storage.carried[value], np.empty((count, value.width), np.float32)
        if layers.start == 0:
            self._execute(_Work(body, range(BEFORE_LAYERS, 0)), step, tiles)
            hidden = body.read(rows, count, value.width)
        hidden[step.embeddings.rows] = step.embeddings.values
        body.write(rows, hidden)
        return _Work(body, layers), tiles

    def _begin_head(self, step: Step, draws: Sequence[Draw]) -> LoadedProgram:
        shape, loras = shape_for(len(step.rows), decodes=True), _loras_of(step)
        head = self._programs.get(shape, is_head=True, has_lora=bool(loras))
        head.write_inputs(head.program.inputs.of_head(step.rows, draws))
        if loras:
            head.write_loras(loras[row] for row in step.rows)
        return head

    def _execute(self, work: _Work, step: Step, tiles: int) -> None:
        parts = [(work.body, work.layers, len(step.tokens))]
        if work.head:
            parts.append((work.head, self._head_layer, len(step.rows)))
        by_layer = self._resident.places.by_layer
        names = (name for _, layers, _ in parts for layer in layers for name in by_layer[layer])
        self._resident.copy(names, self._weights)
        if all(loaded.may_capture for loaded, _, _ in parts):
            if work in self._done_before:
                self._cuda_graph(work)(tiles)
                return
            self._done_before.add(work)  # capturing now would delay the first token
        for loaded, layers, count in parts:
            for each in loaded.calls(layers):
                if isinstance(each, HostOp):
                    self._run_host_op(each, loaded, step, count)
                else:
                    each(tiles)
        if work.head and work.draws:
            work.head.drawing(tiles)

    def _cuda_graph(self, work: _Work) -> Call:
        if work not in self._cuda_graphs:
            body, layers, head, draws = work
            launches, regions = [*body.work(layers)], body.regions
            if head:
                launches += [*head.work(self._head_layer), *(head.program.drawing if draws else ())]
                regions = regions | head.regions
            tiles = body.program.shape.tokens
            ours = cast(list[Launch], launches)
            self._cuda_graphs[work] = self._device.capture(ours, regions, tiles)
        return self._cuda_graphs[work]

    def _run_host_op(self, op: HostOp, loaded: LoadedProgram, step: Step, count: int) -> None:
        places = loaded.program.places[op.node.layer]
        rows = [loaded.read(places[v], count, v.width) for v in op.node.inputs if v.per_token]
        loaded.write(places[op.node], self._host.run(self, op, step, rows, "numpy"))

    def floats(self, weight: Weight) -> Floats:
        return cast(Floats, self._on_host.floats(weight))

    @cached_property
    def _on_host(self) -> TensorSource:
        from .. import cpu

        return cast(TensorSource, cpu.BACKEND.start(self._graph, self._weights, pages=1, threads=1))

    def read_cache(self, cache: nodes.KVCache, span: Span) -> tuple[Floats, Floats]:
        start, count = self._storage.caches[cache], span.past + span.tokens
        shape = pages_for(count), PAGE_TOKENS, cache.token_items
        pages: NDArray[Any] = np.empty(shape, f"u{ITEM_BYTES[start.type]}")
        for page, content in zip(span.pages, pages, strict=False):
            self._device.read(self._state.address + start.plus(page * content.size).offset, content)
        floats = from_device_type(pages).reshape(-1, cache.token_items)[:count]
        keys, values = np.split(floats, [cache.width], axis=1)
        return keys.reshape(count, cache.heads, -1), values.reshape(count, cache.heads, -1)
