import pytest

_ON_TENSOR_CORES = ("products.matrix_tiles", "attention.attend", "experts.grouped_tiles")


@pytest.fixture
def assert_fits(tmp_path, monkeypatch):
    from quickthaw.kernels.triton import compiler
    from support import compiling

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def check(variant, architecture):
        kernel = compiler.compiled(variant, architecture)
        binary = compiler.binary_of(kernel, variant)
        assert compiler.spilled_bytes(binary.cubin) == 0, variant
        assert binary.shared_bytes <= compiling.SHARED_BYTES[architecture], variant
        if variant.kernel in _ON_TENSOR_CORES:
            assert "mma" in kernel.asm["ptx"]

    return check
