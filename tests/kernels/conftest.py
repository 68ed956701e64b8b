import functools
import importlib.util
import subprocess
import sysconfig

import pytest

from quickthaw.kernels import cpu
from quickthaw.kernels.cpu import _native, runner
from support import ROOT


@functools.cache
def emulated(name, folder):
    """The same C, with SIMDe standing in for an instruction set that this CPU lacks."""
    if subprocess.run(
        ["cc", "-E", "-"], input=b"#include <simde/simde-common.h>", capture_output=True
    ).returncode:
        pytest.skip("SIMDe's headers are not installed")
    library, others = folder / f"{name}.so", set(cpu.INSTRUCTION_SETS) - {name}
    native = ["-mavx2", "-mfma", "-mf16c"] if _native.supports("avx2") else []
    subprocess.run(
        [
            *("cc", "-shared", "-fPIC", "-O1", "-pthread", "-ffp-contract=off", "-Wno-psabi"),
            *("-include", ROOT / "tests/kernels/through_simde.h", *native),
            *(f"-I{sysconfig.get_path('include')}", "-o", library),
            *(f"-Drun_{other}=run_{name}" for other in others),
            *(c for c in (ROOT / "kernels/cpu/c").glob("*.c") if c.stem not in others),
        ],
        check=True,
    )
    spec = importlib.util.spec_from_file_location("_native", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


# SIMDe stands in for x86 alone. test_arm64.py has NEON on other machines.
@pytest.fixture(params=[e for e in cpu.INSTRUCTION_SETS if e != "neon" or _native.supports(e)])
def instruction_set(request, monkeypatch, tmp_path_factory):
    """Forces each path in turn."""
    monkeypatch.setenv("QUICKTHAW_CPU", request.param)
    if not _native.supports(request.param):
        kernels = emulated(request.param, tmp_path_factory.getbasetemp())
        for module in (cpu, runner):
            monkeypatch.setattr(module, "_native", kernels)
    assert cpu.instruction_set() == request.param
