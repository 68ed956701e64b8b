"""Without a GPU, the kernel runs under Triton's interpreter and is compiled for real cards."""

import subprocess
import sys

import numpy as np
import pytest

from support import ROOT, error
from support.graphs import LAYOUTS, OneProduct, start, step, whole

triton = pytest.importorskip("triton")
torch = pytest.importorskip("torch")

TOLERANCE = 1e-2 if torch.cuda.is_available() else 1e-5  # a GPU rounds activations to bfloat16


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_products_follow_the_layout(backend, layout):
    columns = 70 if layout.dense else 3 * max(32, layout.group, layout.supergroup)
    runner, weights = start(backend, OneProduct(rows=300, columns=columns), layout)
    for tokens in ([7], np.arange(70) % 40):
        expected = weights["table.weight"][tokens] @ weights["matrix.weight"].T
        products = runner.run(step(whole(tokens))) - weights["matrix.bias"]
        assert error(products, expected) < max(TOLERANCE, 2e-5)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("name", "tokens"), [("q4_0", 1), ("q5k", 100), ("bf16", 1)])
def test_the_kernel_compiles_for_tensor_cores(name, tokens, capability, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from quickthaw.kernels.triton import product

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    matrix = start("torch", OneProduct(64, 256), LAYOUTS[name])[0]._matrices["matrix.weight"]
    x, out = torch.zeros(tokens, 256, dtype=torch.bfloat16), torch.zeros(tokens, 64)
    arguments = product.arguments(x, out, matrix, product.gpu_tiles(tokens))
    constants = {key: value for key, value in arguments.items() if key.isupper()}
    types = {k: "constexpr" if k in constants else mangle_type(v) for k, v in arguments.items()}
    source = triton.compiler.ASTSource(product.kernel(interpreted=False), types, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert "mma" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]


def test_the_gpu_script_checks_and_times_a_model():
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--size", "tiny", "--quant", "q4k"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "q4k" in output
    assert "agrees" in output
