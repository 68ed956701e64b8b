"""`quickthaw bench` measures speed through the real engine, with its sampler and detokenizer."""

import json
import math
import random
import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Protocol, runtime_checkable

from quickthaw import Command, Completion, InvalidRequest, Model, TaskContext, defaults, load
from quickthaw.contracts.generation import Options
from quickthaw.graph.ir import Value
from quickthaw.graph.nodes import Experts, HeadLinear, KVCache, Linear, keeps_state

from .load_flags import ALL_OPTIONS
from .one_request import draft_warnings_last
from .passages import EvaluationText
from .recordings import add_audio_flag, bench_recording, recording_for

PREFILL_TOKENS = 512
DECODE_TOKENS = 64
BATCH_TOKENS = 2048  # of the texts that a model embeds, classifies or reranks at once
_SINGLE_TEXTS = 9
_QUERY = "Why does ice float?"
_PROMPTS = (_QUERY, "Write a story about a lighthouse.", "Write binary search in Python.")


@runtime_checkable
class _HasPeak(Protocol):
    def peak(self) -> float: ...


class BenchCommand(Command):
    summary = "measure prefill and decode, texts a second, or transcription"
    load_options = ALL_OPTIONS

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--repeat", type=int, default=3, metavar="N", help="for the median; default: 3"
        )
        add_audio_flag(parser)

    def run(self, arguments: Namespace) -> None:
        if arguments.repeat < 1:
            raise InvalidRequest(f"--repeat must be at least 1, not {arguments.repeat}")
        with draft_warnings_last():
            model = load(arguments.model, **arguments.load_options)
            model.wait_for_draft()  # a draft that cannot be used must not pass for a slow one
        if audio := recording_for(model.runtime.architecture, arguments):
            bench_recording(model, audio, arguments)
            return
        if model.runtime.architecture.embeds:
            _bench_texts(model, arguments)
            return
        prompt, decoded = (
            min(PREFILL_TOKENS, model.context - 1),
            min(DECODE_TOKENS, model.context - 2),
        )
        if decoded < 1:
            raise InvalidRequest("the context is too short to measure anything; raise --context")
        model.complete([0], max_tokens=1)  # brings the weights into memory
        rounds = [measure(model, prompt, decoded, seed) for seed in range(arguments.repeat)]
        prefill, decode = map(statistics.median, zip(*rounds, strict=True))
        bandwidth = model.runtime.bandwidth()
        sizes = {name: each.data.size for name, each in model.runtime.tensors.items()}
        token_bytes = _matrices_size(model.runtime.graph.nodes, sizes)
        share = bandwidth and decode * token_bytes / bandwidth
        peak, peak_share = _peak_and_share(model, prefill)
        has_draft = model.runtime.scheduler.speculator.draft_model
        draft = _measure_draft(model, decoded, arguments.repeat) if has_draft else None
        if arguments.json:
            speeds = {"prefill": prefill, "decode": decode}
            limits = {"bandwidth": bandwidth, "bandwidth_share": share}
            limits |= {"peak": peak, "peak_share": peak_share}
            sizes = {"prefill_tokens": prompt, "decode_tokens": decoded}
            facts = {**speeds, **limits, **sizes, "artifact": model.artifact}
            print(json.dumps(facts | ({"draft": draft} if draft else {})))
            return
        print(f"prefill {prefill:9,.1f} tokens/s  ({prompt} tokens at once)")
        print(f"decode  {decode:9,.1f} tokens/s  ({decoded} tokens, one at a time)")
        if draft:
            print(
                f"draft   {draft['decode']:9,.1f} tokens/s  ({draft['speedup']:.2f} times the "
                f"speed without; {draft['accepted']} of {draft['drafted']} draft tokens accepted)"
            )
        if bandwidth:
            print(
                f"memory  {bandwidth / 1e9:9,.1f} GB/s      "
                f"(decode reads weights at {share:.0%} of it)"
            )
        if peak:
            print(
                f"int8    {peak / 1e9:9,.1f} GMAC/s    "
                f"(prefill multiplies at {peak_share:.0%} of it)"
            )


def measure(model: Model, prompt: int, decoded: int, seed: int) -> tuple[float, float]:
    """Returns the speeds of prefill and decode, in tokens a second.

    Each prompt starts differently from the one before, so that prefix caching reuses nothing.
    """
    ids = [1, *random.Random(seed).choices(range(model.tokenizer.size), k=prompt - 1)]
    prefill = model.complete(ids, max_tokens=1, temperature=0)
    # Such an answer repeats itself, so speculative decoding would inflate the speed.
    decode = model.complete(
        [0], max_tokens=decoded + 1, temperature=0, ignore_eos=True, speculate=False
    )
    return prompt / prefill.timings["prefill"], decoded / decode.timings["decode"]


def _measure_draft(model: Model, decoded: int, repeat: int) -> dict[str, float]:
    """Times greedy answers to a few questions, with and without speculative decoding."""

    def answer(prompt: str, speculate: bool) -> Completion:
        options: Options = {"max_tokens": decoded + 1, "temperature": 0, "ignore_eos": True}
        options["speculate"] = speculate
        with suppress(InvalidRequest):  # a base model has no chat template
            return model.chat([{"role": "user", "content": prompt}], **options)
        return model.complete(prompt, **options)

    def speed(speculate: bool) -> float:
        answers = [answer(prompt, speculate) for prompt in _PROMPTS]
        tokens = sum(len(each.token_ids) - 1 for each in answers)
        if not tokens:
            raise InvalidRequest("the context is too short to measure a draft; raise --context")
        return tokens / sum(each.timings["decode"] for each in answers)

    rounds = [(speed(False), speed(True)) for _ in range(repeat)]
    plain, drafting = map(statistics.median, zip(*rounds, strict=True))
    model.wait_for_draft()  # it may have failed meanwhile
    counts = model.runtime.scheduler.speculator
    tokens = {"drafted": counts.drafted // repeat, "accepted": counts.accepted // repeat}
    return {"decode": drafting, "speedup": drafting / plain, **tokens}


def _bench_texts(model: Model, arguments: Namespace) -> None:
    """Measures a model that embeds, classifies or reranks, on sentences of mixed lengths."""
    texts, _ = EvaluationText(None, BATCH_TOKENS).sentences(model.tokenizer)
    head = model.runtime.architecture.classifier
    task = defaults.EMBED if not head else defaults.CLASSIFY if head.labels[1:] else defaults.RERANK
    _, tokens = _timed(model, task, texts)  # brings the weights into memory
    batch = statistics.median(_timed(model, task, texts)[0] for _ in range(arguments.repeat))
    singles = texts[:_SINGLE_TEXTS] * arguments.repeat
    latency = statistics.median(_timed(model, task, [text])[0] for text in singles)
    if arguments.json:
        speeds = {"texts_per_second": len(texts) / batch, "tokens_per_second": tokens / batch}
        sizes = {"task": task, "texts": len(texts), "tokens": tokens}
        print(json.dumps({**speeds, "latency": latency, **sizes, "artifact": model.artifact}))
        return
    print(f"{task:8} {len(texts) / batch:9,.1f} texts/s   ({len(texts)} texts at once)")
    print(f"{'':8} {tokens / batch:9,.1f} tokens/s  ({tokens:,} tokens)")
    print(f"one text {latency * 1e3:9,.1f} ms")


def _timed(model: Model, task: str, texts: Sequence[str]) -> tuple[float, int]:
    """Returns one request's seconds and tokens. Its cache salt keeps prefix caching out of it."""
    request = {"query": _QUERY, "documents": texts} if task == defaults.RERANK else {"input": texts}
    context, start = TaskContext(cache_salt=str(time.time_ns())), time.perf_counter()
    list(model.run(task, {**request, "truncate": True}, context))
    return time.perf_counter() - start, context.prompt_tokens


def _peak_and_share(model: Model, prefill: float) -> tuple[float, float] | tuple[None, None]:
    """Returns the CPU's int8 multiply-adds a second, and the share that quantized matrices use."""
    runtime = model.runtime
    nodes, tensors = runtime.graph.nodes, runtime.tensors.items()
    # Only a prompt's last token goes beyond the last op that later tokens depend on.
    keeping = (at for at, n in enumerate(nodes) if isinstance(n, KVCache) or keeps_state(n))
    end = max(keeping, default=len(nodes))
    sizes = {name: 0 if each.layout.dense else math.prod(each.shape) for name, each in tensors}
    products = _matrices_size(nodes[:end], sizes)
    if not products or not isinstance(runtime.runner, _HasPeak):
        return None, None
    peak = runtime.runner.peak()
    return peak, prefill * products / peak


def _matrices_size(nodes: Sequence[Value], sizes: Mapping[str, int]) -> int:
    """Sums the sizes of the matrices that the nodes multiply one token by."""
    total = sum(sizes[n.weight.name] for n in nodes if isinstance(n, Linear | HeadLinear))
    for node in (each for each in nodes if isinstance(each, Experts)):
        stacks = sum(sizes[each.name] for each in node.matrices)
        total += stacks // node.up.shape[0] * node.chosen
    return total
