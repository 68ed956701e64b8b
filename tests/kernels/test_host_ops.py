"""A new op runs on every backend from its numpy definition, until a kernel takes over."""

from dataclasses import dataclass

import numpy as np
import pytest

from quickthaw import machine, ops, registry
from quickthaw.contracts.backend import Demand
from quickthaw.engine.tracing import trace
from quickthaw.graph import nodes
from quickthaw.graph.ir import Value, Weight
from quickthaw.kernels import host_ops
from support.graphs import DENSE, LAYOUTS, OneLayer, start, step, whole

WIDTH, TOKENS = 32, [3, 1, 4, 1, 5]
every_backend = pytest.mark.parametrize("backend", ["cpu", "torch", "triton"])


@dataclass(eq=False, repr=False)
class LeakyRelu(Value):
    slope: float

    def definition(self, x):
        return np.where(x > 0, x, self.slope * x)


@dataclass(eq=False, repr=False)
class MeanOfLinears(Value):
    stack: Weight  # [count, outputs, inputs]
    bias: Weight | None

    def definition(self, x, *, stack, bias=0):
        return x @ stack.mean(0).T + bias


@dataclass(eq=False, repr=False)
class CumulativeSum(nodes.Recurrent):
    def definition(self, state, x):
        sums = state + x.cumsum(0)
        state[:] = sums[-1]
        return sums


@dataclass(eq=False, repr=False)
class LastKeyTimesCosine(Value):
    rotary: ops.Rotary

    def definition(self, x, keys, values, cos, sin):
        return (keys[-len(x) :, 0] + values[0, 0]) * cos


def mean_of_linears(x, module, bias=True):
    stack = ops._need(module.weight, 3, WIDTH, WIDTH)
    return MeanOfLinears((x,), WIDTH, stack, ops._need(module.bias, WIDTH) if bias else None)


def run(backend, layer, layout=DENSE):
    """Returns the runner of a one-layer model, the layer's input for `TOKENS`, and the weights."""
    runner, weights = start(backend, OneLayer(layer, WIDTH), layout)
    return runner, weights["table.weight"][TOKENS], weights


def assert_close(ours, expected, tolerance=1e-5):
    np.testing.assert_allclose(ours, expected, atol=tolerance)


@every_backend
def test_new_op_runs_from_its_definition_between_kernels(backend):
    def layer(x, weights):
        return ops.linear(LeakyRelu((x * 2.0,), WIDTH, slope=0.1), weights, WIDTH)

    runner, x, weights = run(backend, layer)
    expected = np.maximum(2 * x, 0.2 * x) @ weights["layers.0.weight"].T
    assert_close(runner.run(step(whole(TOKENS))), expected)


@every_backend
@pytest.mark.parametrize("bias", [False, True])
def test_new_op_gets_its_quantized_weights_as_floats(backend, bias):
    runner, x, weights = run(backend, lambda x, w: mean_of_linears(x, w, bias), LAYOUTS["q4_0"])
    matrices = np.split(weights["layers.0.weight"], 3)
    expected = sum(x @ each.T for each in matrices) / 3 + weights.get("layers.0.bias", 0)
    assert_close(runner.run(step(whole(TOKENS))), expected)


@every_backend
def test_new_recurrent_op_keeps_a_state_for_each_sequence(backend):
    runner, x, _ = run(backend, lambda x, _: CumulativeSum((x,), WIDTH, state_floats=WIDTH))
    first = runner.run(step((TOKENS[:2], 0, [0]), (TOKENS[4:], 0, [1])))
    rest = runner.run(step((TOKENS[2:], 2, [0])))
    assert_close(np.vstack([first[:2], rest]), x.cumsum(0))
    assert_close(first[2], x[4])


@every_backend
def test_new_op_reads_the_kv_cache_and_the_rope_table(backend):
    def layer(x, _):
        cache = ops.kv_cache(x, x * 3.0, WIDTH)
        return LastKeyTimesCosine((x, cache), WIDTH, ops.Rotary((0.5,)))

    runner, x, _ = run(backend, layer)
    runner.run(step((TOKENS[:4], 0, [0])))
    last = runner.run(step((TOKENS[4:], 4, [0])))
    assert_close(last[0], (x[4] + 3 * x[0]) * np.cos(4 * 0.5), 2e-3)  # the cache may be float16


@every_backend
def test_a_kernel_takes_over_from_the_definition_only_on_its_backend(backend, monkeypatch):
    calls, definition = [], nodes.Weighted.definition

    def counted(node, x, *, weight):
        calls.append(len(x))
        return definition(node, x, weight=weight)

    def result():
        runner, *_ = run(backend, lambda x, weights: ops.weighted(x, weights.weight, 8))
        return runner.run(step(whole(TOKENS)))

    monkeypatch.setattr(nodes.Weighted, "definition", counted)
    by_kernel = result()
    assert calls == []
    others = set(host_ops.KERNELS[nodes.Weighted]) - {backend}
    monkeypatch.setitem(host_ops.KERNELS, nodes.Weighted, others)
    assert_close(result(), by_kernel)
    assert calls == [len(TOKENS)]


def test_float_weights_count_as_memory_only_without_a_kernel(monkeypatch):
    def layer(x, weights):
        return CumulativeSum((mean_of_linears(x, weights),), WIDTH, state_floats=WIDTH)

    graph = trace(OneLayer(layer, WIDTH))
    demand, cpu = Demand(graph, dict.fromkeys(graph.weights, 0), 1, 1), registry.backends["cpu"]
    monkeypatch.setattr(machine, "memory", lambda: machine.Memory(1 << 30, "this machine"))
    without_kernels = cpu.place(demand).spare
    for node in (MeanOfLinears, CumulativeSum):
        monkeypatch.setitem(host_ops.KERNELS, node, ["cpu"])
    floats = 3 * WIDTH * WIDTH + WIDTH
    assert cpu.place(demand).spare - without_kernels == 4 * floats
