"""Runs one part, in a process of its own: python part.py RESULTS [--rehearse] PART"""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from context import MISSED, ROOT, WORK, Context

NEEDED = "triton", "torch", "transformers", "pytest", "pytest-xdist", "hypothesis"
LONG_ROWS = "as_long_as_an_8b"
KERNELS = "tests/kernels/gpu"
TESTS = {
    "long-rows": ["-k", LONG_ROWS, KERNELS],
    "kernels": ["-k", f"test_kernels and not {LONG_ROWS}", KERNELS],
    "more-kernels": ["-k", "not test_kernels", KERNELS],
    "families": [
        "--slow",
        *(  # only these files, since others import packages that may be lacking
            str(file.relative_to(ROOT))
            for file in sorted((ROOT / "tests/plugins").rglob("test_*.py"))
            if "triton_tolerance" in file.read_text()
        ),
    ],
}


def main(results: str, *arguments: str) -> int:
    if lacking := [each for each in NEEDED if not find_spec(each.removeprefix("pytest-"))]:
        sys.exit(f"this needs a GPU or --rehearse, and {', '.join(lacking)}; install them")
    *flags, name = arguments
    if name in TESTS:
        return run_tests(TESTS[name], is_rehearsal=bool(flags))
    context = set_up(Path(results), is_rehearsal=bool(flags))
    if name == "card":
        print(describe_card())
    elif name in ("models", "8b", "start"):
        import models

        {"models": models.check, "8b": models.time_8b, "start": models.time_start}[name](context)
    else:
        import matmuls

        tokens = name.partition("-")[2]
        if tokens:
            matmuls.tune(context, int(tokens))
        else:
            matmuls.compare(context)
    return MISSED if context.has_missed else 0


def set_up(results: Path, is_rehearsal: bool) -> Context:
    """Makes this process use the tuning so far, and a cache that later parts find again."""
    from quickthaw.kernels.triton import tuning

    for name in [each for each in os.environ if each.startswith("QUICKTHAW_")]:
        del os.environ[name]
    os.environ["QUICKTHAW_CACHE"] = str(results / "cache" if is_rehearsal else WORK / "cache")
    if not (tuned := results / "tuning.json").exists():
        shutil.copy(tuning.FILE, tuned)
    tuning.FILE = tuned
    if not is_rehearsal:
        return Context(results)
    import rehearsal

    return rehearsal.install(results)


def describe_card() -> str:
    from quickthaw import QuickthawError
    from quickthaw.kernels.triton import driver

    try:
        card = driver.cards()[0]
    except (QuickthawError, IndexError):
        sys.exit("no NVIDIA GPU was found; check nvidia-smi, or use --rehearse")
    cuda = "{}.{}".format(*driver.version())
    return f"{card.model}, sm_{card.architecture}, CUDA {cuda}, Triton {version('triton')}"


def run_tests(selection: list[str], is_rehearsal: bool) -> int:
    from quickthaw import machine

    options = [
        "--simulated-gpu" if is_rehearsal else "--gpu",
        "-m",
        "gpu",
        "--no-skips",
        "--tb=short",
    ]
    options += ["--quiet", "-p", "no:cacheprovider", f"--numprocesses={min(machine.cores(), 12)}"]
    command = [sys.executable, "-P", "-m", "pytest", *options, *selection]
    return int(subprocess.call(command, cwd=ROOT) != 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
