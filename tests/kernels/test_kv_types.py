"""Tests the int8 KV cache."""

import json

import numpy as np
import pytest

import quickthaw
from quickthaw.graph import nodes
from quickthaw.handlers.sdk import tiny
from quickthaw.kernels.cpu import CpuBackend
from support import cli, error
from support.graphs import LAYOUTS, Attending, EveryOp, start, step, whole

pytestmark = pytest.mark.native

TOKENS = np.random.default_rng(1).integers(0, 40, 75)
INT8 = CpuBackend("int8")


def test_int8_cache_differs_from_float16_only_by_rounding(instruction_set):
    runners = [start(each, EveryOp())[0] for each in (INT8, "cpu")]
    prompt = step(whole(TOKENS))
    assert 1e-4 < error(*(each.run(prompt) for each in runners)) < 0.02
    cache = nodes.caches(runners[0]._graph)[0], nodes.caches(runners[1]._graph)[0]
    found = [r.read_cache(c, prompt.spans[0]) for r, c in zip(runners, cache, strict=True)]
    assert 1e-3 < error(*map(np.array, found)) < 0.01


def test_a_row_does_not_depend_on_its_batch(instruction_set):
    alone, together = (start(INT8, EveryOp(), LAYOUTS["q4_0"])[0] for _ in range(2))
    expected = [alone.run(step(([id], at, [0, 1, 2]))) for at, id in enumerate(TOKENS)]
    np.testing.assert_array_equal(together.run(step(whole(TOKENS))), np.concatenate(expected))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("column", [30, 60], ids=["key", "value"])
def test_rounding_does_not_hide_what_is_not_finite(poison, column):
    runner, x = start(INT8, Attending(1, None))[0], np.ones((1, 72), np.float32)
    x[0, column] = poison
    assert not np.isfinite(runner.run(step(([0], 0, [0]), embeddings=x))).all()


def test_kv_type_is_chosen_by_a_setting(tmp_path, monkeypatch):
    folder = tiny.checkpoint(tmp_path / "model")
    usual = quickthaw.load(folder, backend="cpu").logits([1, 2, 3])
    monkeypatch.setenv("QUICKTHAW_KV_TYPE", "Int8 ")
    assert 0 < error(quickthaw.load(folder, backend="cpu").logits([1, 2, 3]), usual) < 0.05
    pinned = quickthaw.load(folder, backend="cpu", kv_type="float16")
    np.testing.assert_array_equal(pinned.logits([1, 2, 3]), usual)
    for name in ("torch", "triton"):
        with pytest.raises(quickthaw.QuickthawError, match=f"{name} backend chooses its KV"):
            quickthaw.load(folder, backend=name)
    with pytest.raises(quickthaw.InvalidRequest, match="'q4_0'; use auto, float16, int8"):
        quickthaw.load(folder, kv_type="q4_0")


def test_inspect_sizes_the_cache_by_its_type(tmp_path):
    command = ["inspect", tiny.checkpoint(tmp_path / "model"), "--backend=cpu", "--json"]
    reports = (cli(*command, "--kv-type", each).stdout for each in ("float16", "int8"))
    usual, small = (json.loads(each)["memory"]["cache"] for each in reports)
    assert 0.5 < small / usual < 0.6
