"""`quickthaw bench`: speeds through the real engine, sampler and detokenizer included."""

import json
import random
import statistics
from argparse import Namespace

from quickthaw import InvalidRequest, Model
from quickthaw.model import engine_of

from .run import load

PREFILL_TOKENS = 512
DECODE_TOKENS = 64


def bench(arguments: Namespace) -> None:
    if arguments.repeat < 1:
        raise InvalidRequest(f"--repeat must be at least 1, not {arguments.repeat}")
    model = load(arguments)
    model.wait()
    prompt, decoded = min(PREFILL_TOKENS, model.context - 1), min(DECODE_TOKENS, model.context - 2)
    if decoded < 1:
        raise InvalidRequest("the context is too short to measure anything; raise --context")
    model.complete([0], max_tokens=1)  # brings the weights into memory
    rounds = [measure(model, prompt, decoded, seed) for seed in range(arguments.repeat)]
    prefill, decode = map(statistics.median, zip(*rounds, strict=True))
    bandwidth = engine_of(model).bandwidth()
    share = bandwidth and decode * engine_of(model).token_bytes() / bandwidth
    if arguments.json:
        speeds = {"prefill": prefill, "decode": decode}
        memory = {"bandwidth": bandwidth, "bandwidth_share": share}
        sizes = {"prefill_tokens": prompt, "decode_tokens": decoded}
        print(json.dumps({**speeds, **memory, **sizes, "artifact": model.artifact}))
        return
    print(f"prefill {prefill:9,.1f} tokens/s  ({prompt} tokens at once)")
    print(f"decode  {decode:9,.1f} tokens/s  ({decoded} tokens, one at a time)")
    if bandwidth:
        print(
            f"memory  {bandwidth / 1e9:9,.1f} GB/s      (decode reads weights at {share:.0%} of it)"
        )


def measure(model: Model, prompt: int, decoded: int, seed: int) -> tuple[float, float]:
    """Tokens a second. Each prompt starts unlike the one before, so that none is cached."""
    ids = [1, *random.Random(seed).choices(range(model.tokenizer.size), k=prompt - 1)]
    prefill = model.complete(ids, max_tokens=1, temperature=0)
    # Such an answer repeats itself, so drafts would flatter it.
    decode = model.complete(
        [0], max_tokens=decoded + 1, temperature=0, ignore_eos=True, speculate=False
    )
    return prompt / prefill.timings["prefill"], decoded / decode.timings["decode"]
