"""Tests the triton back end against the reference and times it. Needs no network.

With no GPU the kernels are interpreted: the check still holds, and no speeds are given.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import random_model
import torch

import quickthaw
from quickthaw.handlers.cli.bench import DECODE_TOKENS, PREFILL_TOKENS, measure

SIZES = {"tiny": (256, 512, 2, 512), "0.3b": (2048, 8192, 4, 32768), "1b": (2048, 8192, 16, 32768)}
QUANTS = ["none", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4k", "q5k", "q6k"]


def main() -> int:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="0.3b" if has_gpu else "tiny")
    parser.add_argument("--quant", nargs="+", default=QUANTS)
    arguments = parser.parse_args()
    tolerance = 0.03 if has_gpu else 1e-4  # on a GPU, activations are rounded to bfloat16
    print(torch.cuda.get_device_name() if has_gpu else "no GPU: under Triton's interpreter")

    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["QUICKTHAW_CACHE"] = scratch
        checkpoint = random_model.write(Path(scratch, "model"), *SIZES[arguments.size])
        for quant in arguments.quant:
            reference, model = (
                quickthaw.load(checkpoint, quant=quant, store=f"{scratch}/store", backend=backend)
                for backend in ("torch", "triton")
            )
            ids = list(range(3, 40))
            expected = reference.logits(ids)
            error = max(
                np.linalg.norm(model.logits(ids[:n]) - expected[:n]) / np.linalg.norm(expected[:n])
                for n in (1, len(ids))
            )
            failures += not error < tolerance
            line = f"{quant:5} {'agrees' if error < tolerance else 'DIFFERS'} (error {error:.1e})"
            if has_gpu:
                measure(model, PREFILL_TOKENS, DECODE_TOKENS, seed=0)  # compiles
                prefill, decode = measure(model, PREFILL_TOKENS, DECODE_TOKENS, seed=1)
                line += f"  prefill {prefill:8,.0f} tokens/s  decode {decode:6,.1f} tokens/s"
            print(line, flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main())
