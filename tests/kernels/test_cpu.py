import os
from pathlib import Path

import numpy as np
import pytest

from quickthaw import QuickthawError, ops, registry
from quickthaw.kernels import cpu
from quickthaw.kernels.cpu import _native, limits, packing
from quickthaw.kernels.cpu.abi import Kind
from support import error
from support.graphs import (
    CPU_LAYOUTS,
    LAYOUTS,
    EveryOp,
    OneLayer,
    OneMatmul,
    start,
    step,
    whole,
)
from support.servers import wait_until

pytestmark = pytest.mark.native

TOKENS = np.random.default_rng(1).integers(0, 40, 200)
each_layout = pytest.mark.parametrize("layout", CPU_LAYOUTS.values(), ids=CPU_LAYOUTS)


def rounded_to_int8(x):
    blocks = x.reshape(len(x), -1, 32)
    scales = np.abs(blocks).max(axis=2, keepdims=True) / 127
    return (np.rint(blocks / scales) * scales).reshape(x.shape)


def uses_integers(layout):
    fits = len(layout.table) <= 16 and all(2 * e % 1 == 0 and e < 128 for e in layout.table)
    return not layout.dense and fits and layout.group % 16 == 0


@each_layout
@pytest.mark.parametrize("tokens", [1, 2, 71])
def test_matmul_is_exact_except_for_quantized_activations(instruction_set, layout, tokens):
    runner, weights = start("cpu", OneMatmul(rows=170, columns=512), layout)
    x = np.random.default_rng(tokens).normal(size=(tokens, 512)).astype(np.float32)
    seen = rounded_to_int8(x) if uses_integers(layout) else x
    results = runner.run(step(whole(TOKENS[:tokens]), embeddings=x)) - weights["matrix.bias"]
    assert error(results, seen @ weights["matrix.weight"].T) < 2e-5


@each_layout
def test_matmul_does_not_depend_on_the_tile_size(instruction_set, layout):
    runner, _ = start("cpu", OneMatmul(rows=170, columns=256), layout)
    x = np.random.default_rng(0).normal(size=(19, 256)).astype(np.float32)
    *fewer, most = (runner.run(step(whole(TOKENS[:n]), embeddings=x[:n])) for n in range(1, 20))
    for rows in fewer:
        np.testing.assert_array_equal(rows, most[: len(rows)])


@pytest.mark.parametrize(
    "layout", ["q4_0", "q8_0", "q4_1", "q2k", "q4k", "q6k", "iq4_nl", "7 bits"]
)
def test_long_rows_give_the_same_bits_in_tiles_and_in_streams(instruction_set, layout):
    """Tiles take such rows in several parts, of unequal sizes."""
    runner, _ = start("cpu", OneMatmul(rows=40, columns=2816), LAYOUTS[layout])
    x = np.random.default_rng(0).normal(size=(20, 2816)).astype(np.float32)
    few = [runner.run(step(whole(TOKENS[:5]), embeddings=each)) for each in np.split(x, 4)]
    many = runner.run(step(whole(TOKENS[:20]), embeddings=x))
    np.testing.assert_array_equal(many, np.concatenate(few))


def multiplied(x, matrix, layout):
    return (rounded_to_int8(x) if uses_integers(layout) else x) @ matrix.T


@pytest.mark.parametrize(
    "names",
    [
        ("iq4_nl", "q5_0", "q6k"),
        ("nvfp4", "5 bits, groups of 16", "f16"),
        ("q4_1", "mxfp4", "q4_0"),
    ],
)
def test_unlike_layouts_in_one_matmul_share_the_rounding_of_their_input(instruction_set, names):
    def layer(x, weights):
        return ops.join(*(ops.linear(x, weights[name], 32) for name in "qkv"))

    layouts = {f"layers.0.{n}.weight": LAYOUTS[each] for n, each in zip("qkv", names, strict=True)}
    model = OneLayer(layer, 256)
    runner, weights = start("cpu", model, lambda name: layouts.get(name, LAYOUTS["f32"]))
    assert [op.kind for op in runner._program.ops].count(Kind.QUANTIZE) == 1
    for tokens in (TOKENS[:1], TOKENS[:30]):
        x = weights["table.weight"][tokens]
        expected = [multiplied(x, weights[name], layout) for name, layout in layouts.items()]
        assert error(runner.run(step(whole(tokens))), np.hstack(expected)) < 2e-5


def test_every_fp8_code_is_decoded(instruction_set):
    layout = registry.quantizations["grouped-8-32-e4m3-f32"].layout
    assert packing.describe(layout, 256, 32).is_e4m3

    def a_code_for_each_row(planes):
        codes = np.arange(len(planes.codes), dtype=np.uint8)[:, None].repeat(32, axis=1)
        return planes._replace(codes=codes, scales=np.ones_like(planes.scales))

    runner, weights = start("cpu", OneMatmul(256, 32), layout, edit=a_code_for_each_row)
    expected = np.float32(layout.table) + weights["matrix.bias"]
    for tokens in (1, 2):
        x = np.eye(tokens, 32, dtype=np.float32)
        rows = runner.run(step(whole(TOKENS[:tokens]), embeddings=x))
        np.testing.assert_array_equal(rows, [expected] * tokens)


@each_layout
def test_embedding_decodes_rows(instruction_set, layout):
    runner, weights = start("cpu", OneMatmul(rows=16, columns=256), layout)
    rows = runner.run(step(whole(np.arange(40)), layers=range(0)))
    assert error(rows, weights["table.weight"]) < 1e-6


@each_layout
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("highest", [True, False])
def test_extreme_codes_do_not_overflow_the_16_bit_sums(instruction_set, layout, sign, highest):
    def extreme(planes):
        code = (2**layout.bits - 1) * highest
        return planes if layout.dense else planes._replace(codes=np.full_like(planes.codes, code))

    runner, weights = start("cpu", OneMatmul(rows=16, columns=256), layout, edit=extreme)
    for tokens in (1, 7, 17, 24):
        x = np.full((tokens, 256), sign, np.float32)
        expected = x @ weights["matrix.weight"].T + weights["matrix.bias"]
        assert error(runner.run(step(whole(TOKENS[:tokens]), embeddings=x)), expected) < 1e-5


@pytest.mark.parametrize("layout", ["q4_0", "q8_0", "q5k", "q6k", "bf16", "table", "iq4_nl"])
def test_a_row_does_not_depend_on_its_batch_or_the_threads(instruction_set, layout):
    alone, _ = start("cpu", EveryOp(), LAYOUTS[layout], threads=1)
    expected = [alone.run(step(([id], at, [0, 1, 2]))) for at, id in enumerate(TOKENS[:75])]

    crowded, _ = start("cpu", EveryOp(), LAYOUTS[layout], threads=3)
    pages = [9, 2, 5]
    first = crowded.run(step((TOKENS[100:103], 0, [0]), (TOKENS[:68], 0, pages)))[3:]
    second = crowded.run(step((TOKENS[68:75], 68, pages), (TOKENS[103:104], 3, [0])))[:7]
    np.testing.assert_array_equal(np.concatenate([first, second]), np.concatenate(expected))


@pytest.mark.parametrize("layout", ["q4_0", "q8_0", "f16"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_rounding_does_not_hide_non_finite_activations(instruction_set, layout, poison):
    runner, _ = start("cpu", OneMatmul(rows=16, columns=64), LAYOUTS[layout])
    x = np.ones((2, 64), np.float32)
    x[1, 37] = poison
    finite = np.isfinite(runner.run(step(whole([0, 1]), embeddings=x)))
    assert finite[0].all()
    assert not finite[1].any()


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs /proc")
def test_the_instruction_sets_are_those_that_the_system_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx2": {"avx2", "fma"}, "avx512": {"avx512bw", "avx512vl"}, "neon": {"asimddp"}}
    needs["avx512vnni"] = needs["avx512"] | {"avx512_vnni"}
    assert {n: _native.supports(n) for n in needs} == {n: needs[n] <= flags for n in needs}
    assert "amx_int8" in flags or not _native.supports("amx")  # it needs a recent compiler too


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("QUICKTHAW_CPU", "vax")
    with pytest.raises(QuickthawError, match=r"QUICKTHAW_CPU is 'vax'.*portable"):
        start("cpu", OneMatmul(16, 32))


def test_many_threads_on_few_cores_finish_every_task():
    runner, _ = start("cpu", EveryOp(), LAYOUTS["q4_0"], threads=9)
    expected = runner.run(step(whole(TOKENS[:2])))
    for _ in range(200):
        np.testing.assert_array_equal(runner.run(step(whole(TOKENS[:2]))), expected)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs /proc")
def test_idle_workers_sleep_and_end_with_their_runner():
    def states():
        tasks = Path("/proc/self/task").iterdir()
        return {task.name: (task / "stat").read_text().rsplit(") ")[1][0] for task in tasks}

    before = states()
    runner, _ = start("cpu", EveryOp(), LAYOUTS["q4_0"], threads=4)
    runner.run(step(whole(TOKENS[:9])))
    workers = states().keys() - before.keys()
    assert len(workers) == 3
    wait_until(lambda: all(states()[worker] == "S" for worker in workers))
    del runner
    wait_until(lambda: not workers & states().keys())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_run():
    runner, _ = start("cpu", EveryOp(), LAYOUTS["q4_0"])
    expected = runner.run(step(whole(TOKENS[:9])))
    if (child := os.fork()) == 0:
        os._exit(int(not np.array_equal(runner.run(step(whole(TOKENS[:9]))), expected)))
    assert os.waitpid(child, 0)[1] == 0


def test_each_instruction_set_has_a_peak(instruction_set, monkeypatch):
    monkeypatch.setattr(limits, "_native", cpu._native)
    monkeypatch.setattr(limits, "_PEAK_TASKS", 2)
    runner, _ = start("cpu", OneMatmul(16, 32), threads=1)
    assert 0 < runner.peak() < 2e12  # more than any core does, unless the loop is optimized away


def test_bandwidth_is_measured_only_for_the_cpu_and_within_what_is_spare():
    assert registry.backends["cpu"].bandwidth(2, spare=250 << 20) > 0
    assert registry.backends["cpu"].bandwidth(2, spare=200 << 20) is None
    assert registry.backends["triton"].bandwidth(2, spare=1 << 30) is None
