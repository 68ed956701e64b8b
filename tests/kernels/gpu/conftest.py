import functools
import json
import os

import pytest

from quickthaw.contracts.backend import Setup
from support import ROOT, models

_ON_TENSOR_CORES = (
    "matmul.matmul",
    "attention.prefill",
    "attention.decode",
    "experts.grouped_tiles",
    "lora.shrink",
    "lora.expand",
)
# These are for several ops in a row. test_kernels.py holds a matmul alone more tightly.
_TOLERANCES = {"fp32": 2e-5, "bf16": 1.2e-2}


@pytest.fixture
def on(pytestconfig, monkeypatch, request):
    """Returns a function that gives the triton backend, and the error that it is allowed.

    It runs on Triton's interpreter for fp32, on the simulated driver for bf16, and under --gpu on
    a real GPU with that card's own tiles.
    """
    from quickthaw.kernels.triton import binaries, driver
    from quickthaw.kernels.triton.backend import DeviceBackend
    from quickthaw.kernels.triton.gpu import Gpu
    from quickthaw.kernels.triton.interpreter import Interpreter
    from support import cuda

    def choose(activation="fp32", tiles="interpreter", processors=1):
        if pytestconfig.getoption("--gpu"):
            cuda.skip_self_tests(monkeypatch)
            # Compiling is most of the time, and a run that is cut off should not lose it.
            monkeypatch.setattr(binaries, "_cache", lambda: ROOT / "build/gpu/cache/kernels")
            device = Gpu(driver.cards()[0])
        elif activation == "bf16" or pytestconfig.getoption("--simulated-gpu"):
            request.getfixturevalue("simulate")(90, tiles=tiles, processors=processors)
            device = Gpu(driver.cards()[0])
        else:
            device = Interpreter(tiles, processors)
        return DeviceBackend({"cuda:0": device}, Setup()), _TOLERANCES[device.activation]

    return choose


@pytest.fixture(scope="session")
def triton_cache(tmp_path_factory):
    """Returns one folder for all workers, since several tests look at the same kernel."""
    folder = tmp_path_factory.getbasetemp()
    return (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "triton"


@pytest.fixture
def compiles_once(triton_cache, monkeypatch):
    from quickthaw.kernels.triton import sass

    monkeypatch.setenv("TRITON_CACHE_DIR", str(triton_cache))
    monkeypatch.setattr(sass, "dump", _cached(sass.dump))


@functools.cache
def _cached(function):
    """Returns the same caching wrapper to every test."""
    return functools.cache(function)


@pytest.fixture
def assert_fits(compiles_once):
    from quickthaw.kernels.triton import compiler, sass
    from support import compiling

    def check(variant, architecture):
        kernel = compiler.compiled(variant, architecture)
        binary = compiler.binary_of(kernel, variant)
        assert sass.spilled_bytes(binary.cubin) == 0, variant
        assert binary.shared_bytes <= compiling.SHARED_BYTES[architecture], variant
        if variant.kernel in _ON_TENSOR_CORES:
            assert "mma" in kernel.asm["ptx"]

    return check


def _save(folder, **shape):
    shape |= {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    return models.save(folder, "qwen2", num_key_value_heads=1, initializer_range=0.2, **shape)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return _save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def flat(tmp_path_factory):
    """Returns a model with one layer, for tests that interpret many steps."""
    return _save(tmp_path_factory.mktemp("flat"), num_hidden_layers=1)


@pytest.fixture
def build(tiny, capsys, monkeypatch):
    """Returns a function that runs `quickthaw build` on `tiny`, and gives its kernels' digest."""
    from quickthaw.handlers import cli

    def run(*flags):
        monkeypatch.setattr("quickthaw.handlers.process.tune_process", lambda: None)
        monkeypatch.setattr("signal.signal", lambda *_: None)
        assert not cli.main(["build", str(tiny), "--json", *map(str, flags)])
        return json.loads(capsys.readouterr().out)["kernels"]

    return run
