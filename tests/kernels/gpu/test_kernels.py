"""Compares the kernels with the reference, in the interpreter or, with --gpu, on a GPU."""

import dataclasses
import gc

import numpy as np
import pytest

from quickthaw import Layout
from support import by_turns, error, graphs
from support.graphs import LAYOUTS, Attending, EveryOp, Fusing, OneMatmul, start, step, whole

pytest.importorskip("triton")

from quickthaw.kernels.triton.launch import Pointer, Rows
from quickthaw.kernels.triton.matmul import Matmul, Matrix
from quickthaw.kernels.triton.self_test.cases import matmul_case
from quickthaw.kernels.triton.self_test.trial import Trial

TOKENS = np.random.default_rng(1).integers(0, 40, 300)
FLOAT32 = 2e-5
BF16_MATMUL = 3.5e-3  # rounding both operands costs 2.4e-3, and truncating them 6.2e-3
DISTINCT = {layout: name for name, layout in LAYOUTS.items()} | {
    Layout(4, 1, zero=8): "a scale for each weight",
    Layout(4, 2, zero=8): "groups within a word",
    Layout(4, 96, offsets=True): "groups of 96",
    Layout(4, 32, zero=5, offsets=True): "a zero and offsets",
}


def assert_matmuls(layout, rows, columns, counts, backend, tolerance):
    """Checks the whole result and its worst element. One token is always multiplied in float32."""
    runner, weights = start(backend, OneMatmul(rows, columns), layout)
    for tokens in (TOKENS[:count] for count in counts):
        expected = weights["table.weight"][tokens].astype("f8") @ weights["matrix.weight"].T
        result = runner.run(step(whole(tokens))) - weights["matrix.bias"]
        allowed = FLOAT32 if len(tokens) == 1 else min(tolerance, BF16_MATMUL)
        assert error(result, expected) < allowed
        assert np.abs(result - expected).max() < 6 * allowed * np.sqrt(np.square(expected).mean())


@pytest.mark.parametrize(
    ("layout", "activation"), by_turns(DISTINCT, ["fp32", "bf16"]), ids=DISTINCT.get
)
def test_matmuls_follow_the_layout(layout, activation, on):
    columns = 70 if layout.dense else 3 * max(32, layout.group, layout.supergroup)
    assert_matmuls(layout, 45, columns, (1, 9), *on(activation))


@pytest.mark.parametrize(
    ("name", "columns", "tiles"),
    [("q4_0", 2080, "sm_90"), ("q5_1", 352, "default"), ("bf16", 333, "default")],
)
def test_the_shipped_tiles_handle_ragged_shapes(name, columns, tiles, on):
    backend = on("bf16", tiles, processors=6)
    assert_matmuls(LAYOUTS[name], 35, columns, (1,), *backend)
    assert_matmuls(LAYOUTS[name], 131, columns // 3 // 32 * 32, (2, 17, 65), *backend)


def test_a_graph_at_a_freed_graphs_address_gets_weights_of_its_own(on, monkeypatch):
    backend, addresses = on(), []

    def trace_at_a_used_address(*arguments, trace=graphs.trace, **options):
        graph = trace(*arguments, **options)
        gc.collect()
        copies = [dataclasses.replace(graph) for _ in range(20_000)]
        graph = next((each for each in copies if id(each) in addresses), copies[0])
        addresses.append(id(graph))
        return graph

    monkeypatch.setattr(graphs, "trace", trace_at_a_used_address)
    for rows, columns in ((35, 352), (131, 96)):
        assert_matmuls(LAYOUTS["q5_1"], rows, columns, (2,), *backend)


@pytest.mark.parametrize("tokens", [1, 16, 64, 256])
def test_rows_as_long_as_an_8b_models_give_the_same_right_bits(tokens, on, pytestconfig):
    """The columns are not split, so the loop makes all its passes. Only a GPU repeats them."""
    (device,) = on("bf16")[0].devices.values()
    rows, runs, tunings = 48, 1, [device.tuning]
    if pytestconfig.getoption("--gpu"):
        rows, runs, tunings = 16384, 200, [device.tuning, device.tuning.without_pipelining()]
    x, out = (Rows(Pointer("", 0, kind), 0) for kind in ("bf16" if tokens > 1 else "fp32", "fp32"))
    op = Matmul(tokens, x, Matrix(Pointer("", 0, "u8"), None, LAYOUTS["q4_0"], rows, 14336), out)
    faults = [Trial(device, matmul_case(op, each, splits=1)).fault(runs) for each in tunings]
    assert not any(faults), faults


@pytest.mark.parametrize("size", [1e-12, 1e10])
def test_one_token_keeps_its_precision_when_it_is_tiny_or_huge(size, on):
    """Codes are multiplied as subnormals, so their other factor is scaled up a long way."""
    runner, weights = start(on()[0], Unbiased(32, 64), LAYOUTS["q4_0"])
    x = (weights["table.weight"][:1] * size).astype("f4")
    result = runner.run(step(whole([0]), embeddings=x))
    assert error(result, x.astype("f8") @ weights["matrix.weight"].T) < FLOAT32


class Unbiased(OneMatmul):
    bias = False


def test_the_torch_backend_follows_every_layout():
    for layout in DISTINCT:
        columns = 70 if layout.dense else 3 * max(32, layout.group, layout.supergroup)
        assert_matmuls(layout, 300, columns, (1, 70), "torch", FLOAT32)


@pytest.mark.parametrize(
    ("architecture", "activation"),
    [
        (EveryOp(query_heads=6), "bf16"),
        (EveryOp(width=50, head_sizes=(6, 80), query_heads=4), "fp32"),
        (EveryOp(causal=False, query_heads=2), "fp32"),
    ],
    ids=["plain", "odd sizes", "segments"],
)
def test_every_op_matches_the_reference_on_ragged_batches(architecture, activation, on):
    backend, tolerance = on(activation)
    (ours, _), (reference, _) = start(backend, architecture), start("torch", architecture)
    for each in (
        step((TOKENS[:90], 0, [7, 3, 5]), (TOKENS[90:91], 0, [1]), (TOKENS[91:131], 0, [0, 15])),
        step((TOKENS[131:132], 40, [0, 15]), (TOKENS[132:140], 90, [7, 3, 5, 2])),
        step((TOKENS[:1], 98, [7, 3, 5, 2]), (TOKENS[1:2], 1, [1]), (TOKENS[2:3], 41, [0, 15])),
        step((TOKENS[3:4], 99, [7, 3, 5, 2])),
    ):
        assert error(ours.run(each), reference.run(each)) < tolerance


@pytest.mark.parametrize("name", ["q4_0", "table of 8 bits", "bf16"])
def test_fused_norms_and_gates_match_the_reference(name, on):
    ours, reference = (start(each, Fusing(), LAYOUTS[name])[0] for each in (on()[0], "torch"))
    assert error(ours.run(step(whole([7]))), reference.run(step(whole([7])))) < FLOAT32


@pytest.mark.parametrize(("heads", "window"), [(1, None), (17, 140)])
def test_decoding_splits_the_keys_of_the_real_batch(heads, window, on):
    backend, tolerance = on(processors=24)
    ours, reference = (
        start(each, Attending(heads, window), pages=24)[0] for each in (backend, "torch")
    )
    long, short = [9, 2, 4, 0, 7, 20, 21, 22, 23, 1], [3, 5, 6, 8, 10]
    for prompt in ((TOKENS[:256], 0, long), (TOKENS[:127], 0, short)):
        no_logits = dataclasses.replace(step(prompt), rows=np.zeros(0, np.int32))
        ours.run(no_logits), reference.run(no_logits)
    for each in (
        step(([1], 256, long)),  # the last split has only the token's own key
        step(([2], 127, short), ([3], 257, long), ([4], 0, [11])),
        step(([5], 258, long), ([6], 128, short)),
    ):
        assert error(ours.run(each), reference.run(each)) < tolerance
