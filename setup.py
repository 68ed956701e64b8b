"""The C extensions. Everything else about packaging is in pyproject.toml."""

import os
from pathlib import Path

from setuptools import Extension, setup

# Without contraction the compiler cannot round one loop differently from another, so encoded
# bytes are the same on every machine and a row's logits are the same in every batch.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"]


def extension(name: str, folder: str) -> Extension:
    return Extension(
        name,
        sources=sorted(map(str, Path(folder).glob("*.c"))),
        depends=sorted(map(str, Path(folder).glob("*.h"))),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        extra_compile_args=FLAGS,
        extra_link_args=["-pthread"],
        # With no compiler the package still installs, and says what to do when C is needed.
        optional=not os.environ.get("QUICKTHAW_REQUIRE_C"),
    )


setup(
    ext_modules=[
        extension("quickthaw.kernels.cpu._native", "kernels/cpu/c"),
        extension("quickthaw.plugins.quantization._encoders", "plugins/quantization/c"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
