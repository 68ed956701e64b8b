"""Each part of the engine, replaced by a plugin's."""

import json
import math
from typing import ClassVar

import numpy as np
import pytest
import torch

import quickthaw
from quickthaw import (
    Architecture,
    InvalidRequest,
    Kernel,
    LogitsProcessor,
    PagePolicy,
    Preprocessor,
    QuickthawError,
    Sampler,
    ToolParser,
    hookimpl,
    ops,
)
from quickthaw.handlers.sdk import tiny
from quickthaw.plugins.decoding.prefix_caching import SharedPrefixes
from support import HELLO, error, graphs, refusal, scripted

TOOLS = [{"type": "function", "function": {"name": "f"}}]
FEW = {"max_tokens": 4, "ignore_eos": True}


def attention(queries, keys, values, scale, window):
    count, (length, heads, size) = len(queries), keys.shape
    queries = queries.reshape(count, heads, -1, size)
    scores = np.einsum("thgd,shd->hgts", queries, keys) * scale
    distances = np.arange(length - count, length)[:, None] - np.arange(length)
    scores = np.where((distances >= 0) & (distances < (window or length)), scores, -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hgts,shd->thgd", shares / shares.sum(-1, keepdims=True), values).reshape(
        count, -1
    )


def rms_norm(x, weight, epsilon, shift):
    heads = x.reshape(len(x), -1, len(weight))
    return torch.nn.functional.rms_norm(heads, weight.shape, weight + shift, epsilon).flatten(1)


def rope(x, cos, sin, head_size):
    half, cos, sin = cos.shape[1], cos[:, None], sin[:, None]
    a, b, rest = np.split(x.reshape(len(x), -1, head_size), [half, 2 * half], -1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1).reshape(x.shape)


def layer_norm(x, weight, bias=None, *, epsilon):
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, epsilon)


KERNELS = {
    "attention": ("numpy", attention),
    "embedding": ("numpy", lambda ids, table: table[ids]),
    "gelu_tanh": ("torch", lambda x: torch.nn.functional.gelu(x, approximate="tanh")),
    "layer_norm": ("torch", layer_norm),
    "linear": ("numpy", lambda x, weight, bias=0: x @ weight.T + bias),
    "rms_norm": ("torch", rms_norm),
    "rope": ("numpy", rope),
    "silu": ("torch", torch.nn.functional.silu),
}


class Calling(Kernel):
    def __init__(self, op, backends=("cpu", "torch")):
        self.op, self.backends, self.calls = op, backends, 0
        self.library, self.function = KERNELS[op]

    def __call__(self, *arguments, **settings):
        self.calls += 1
        return self.function(*arguments, **settings)


class Worst(Sampler):
    def __call__(self, logits):
        return self.options.get("seed") or int(logits[: self.choices].argmin())


class Only(LogitsProcessor):
    def __init__(self, prompt, tokenizer, text="a"):
        self.ids = tokenizer.encode(text)

    def __call__(self, answer, logits):
        return np.where(np.arange(len(logits)) == self.ids[len(answer) % len(self.ids)], 0, -np.inf)


class Shout(Preprocessor):
    def __call__(self, prompt):
        return self.tokenizer.encode(prompt[-1]["content"].upper())


class Leaky(PagePolicy):
    taken = 0

    def reserve(self, table, length):
        lacking = math.ceil(length / self.page_tokens) - len(table)
        if self.taken + lacking > 2:
            return False
        table += range(self.taken, self.taken + lacking)
        self.taken += lacking
        return True

    def release(self, table, tokens, scope):
        pass


class Bang(ToolParser):
    """`!name`."""

    text = ""

    def push(self, text, is_last):
        self.text += text
        if is_last and self.text.removeprefix("!") in self.functions:
            return [("call", self.text[1:]), ("arguments", "{}")]
        return [("text", self.text)] * is_last

    def grammar(self):
        return "start: " + " | ".join(json.dumps(f"!{name}") for name in self.functions)


def running_sum(total, x):
    sums = total + x.cumsum(0)
    total[:] = sums[-1]
    return np.tanh(sums)


class Recurrent(Architecture):
    """With no attention at all."""

    context_length = 512

    def __init__(self, config):
        self.function = running_sum if not config.get("is_wrong") else lambda _, x: x[:, :1]

    def text(self, weights, tokens):
        x = ops.embedding(tokens, weights.table, 257, 64)
        for layer in ops.layers(weights.layers, 2):
            x = x + ops.custom(self.function, ops.linear(x, layer.mix, 64), state=(64,))
        return ops.linear(
            ops.custom(np.multiply, x, ops.tensor(weights.gain, 1, 64)), weights.head, 257
        )


class Parts:
    kernels: ClassVar = {}

    @hookimpl
    def quickthaw_architectures(self):
        return {"recurrent": Recurrent}

    @hookimpl
    def quickthaw_kernels(self):
        return {"cpu-only": Calling("silu", ["cpu"]), **self.kernels}

    @hookimpl
    def quickthaw_samplers(self):
        return {"worst": Worst}

    @hookimpl
    def quickthaw_logits_processors(self):
        return {"only": Only}

    @hookimpl
    def quickthaw_preprocessors(self):
        return {"shout": Shout}

    @hookimpl
    def quickthaw_page_policies(self):
        return {"leaky": Leaky}

    @hookimpl
    def quickthaw_tool_parsers(self):
        return {"bang": Bang}


@pytest.fixture(autouse=True)
def parts(plugin):
    plugin(parts := Parts())
    return parts


def test_the_cases_cover_every_op_that_can_be_replaced():
    assert set(KERNELS) == set(ops.REPLACEABLE)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("op", KERNELS)
def test_a_kernel_gives_what_the_backends_own_does(backend, op):
    def logits(**kernels):
        runner, _ = graphs.start(backend, graphs.EveryOp(), kernels=kernels)
        first = runner.run(graphs.step((list(range(40)), 0, [3, 1]), ([5, 6], 0, [2])))
        return np.concatenate([first, runner.run(graphs.step(([7], 2, [2]), ([8], 40, [3, 1])))])

    assert error(logits(**{op: (kernel := Calling(op))}), logits()) < 2e-3
    assert kernel.calls


@pytest.mark.parametrize("op", ["attention", "linear"])
def test_kernels_of_plugins_run_between_tritons(op):
    def logits(backend, **kernels):
        runner, _ = graphs.start(backend, graphs.EveryOp(query_heads=2), kernels=kernels)
        return runner.run(graphs.step((list(range(40)), 0, [3, 1]), ([5, 6], 0, [2])))

    assert error(logits("triton", **{op: (kernel := Calling(op))}), logits("torch")) < 2e-3
    assert kernel.calls


def test_a_kernel_is_chosen_by_name_for_its_backends(qwen2, parts):
    parts.kernels = {"mine": (kernel := Calling("linear"))}
    ours = quickthaw.load(qwen2, quant="q4_0", use={"kernel": ["mine", "cpu-only"]}).logits(HELLO)
    assert error(ours, quickthaw.load(qwen2, quant="q4_0", backend="torch").logits(HELLO)) < 2e-3
    assert kernel.calls
    with pytest.raises(InvalidRequest, match="is not for torch"):
        quickthaw.load(qwen2, backend="torch", use={"kernel": "cpu-only"})


def test_a_faulty_sampler_fails_only_its_own_answer(qwen2, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_USE", " sampler = worst ,")
    model = quickthaw.load(qwen2)
    worst = model.logits([5])[0, : model.tokenizer.size].argmin()
    assert model.complete([5], max_tokens=1).token_ids == [worst]
    with pytest.raises(QuickthawError, match="chose 9999"):
        model.complete([5], seed=9999)


def test_a_logits_processor_for_one_request_or_for_all(qwen2):
    usual, always = quickthaw.load(qwen2), quickthaw.load(qwen2, use={"logits_processor": "only"})
    asked = {"logits_processors": {"only": {"text": "xy"}}}
    assert usual.chat(HELLO, **FEW, **asked).text == "xyxy"
    with pytest.raises(InvalidRequest, match="always on"):
        always.chat(HELLO, **asked)
    assert usual.chat(HELLO, **FEW).text != always.chat(HELLO, **FEW).text == "aaaa"
    for options, message in [
        ({"logits_processors": {"onyl": None}}, "use only"),
        ({"logits_processors": {"only": {"txet": 1}}}, "txet"),
        ({"logits_processors": ["only"]}, "must map"),
        (asked | {"choice": ["z"]}, "leave no token"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            usual.chat(HELLO, **options)


def test_a_preprocessor_changes_every_prompt(qwen2):
    ours = quickthaw.load(qwen2, use={"preprocessor": "shout"}).logits(HELLO)
    assert np.array_equal(ours, quickthaw.load(qwen2).logits("HELLO THERE"))


def test_a_page_policy_that_loses_its_pages_is_blamed_and_nothing_hangs(qwen2):
    model = quickthaw.load(qwen2, use={"page_policy": "leaky"})
    assert model.complete([5] * 40, **FEW).token_ids
    with pytest.raises(QuickthawError, match="page policy"):
        model.complete([5], **FEW)


def test_a_page_policys_error_fails_only_its_own_sequence(qwen2, monkeypatch):
    model = quickthaw.load(qwen2)
    next(bystander := model.stream([5], logit_bias={35: 100}, max_tokens=40))
    monkeypatch.setattr(SharedPrefixes, "release", lambda _, __, tokens, ___: 1 / (tokens[0] - 6))
    model.complete([6], max_tokens=1)
    assert bystander.finish().text == "A" * 40


def test_a_kernel_is_never_called_with_no_rows(qwen2, parts):
    parts.kernels = {"mine": Calling("rms_norm")}
    assert quickthaw.load(qwen2, use={"kernel": "mine"}).complete([5] * 400, **FEW).token_ids


def test_a_plugins_tool_parser_is_used(qwen2, monkeypatch):
    model = quickthaw.load(qwen2, use={"tool_parser": "bang"})
    call = {"name": "f", "arguments": "{}"}
    assert model.chat(HELLO, tools=TOOLS, tool_choice="required").tool_calls[0]["function"] == call
    scripted.say(monkeypatch, model, "!f")
    assert model.chat(HELLO, tools=TOOLS).finish_reason == "tool_calls"
    assert model.chat(HELLO).text == "!f"


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("sampler=absent", "use one of standard"),
        ("sampelr=standard", "cannot be chosen"),
        ("standard", "KIND=NAME"),
        ("sampler=standard,sampler=standard", "choose one"),
    ],
)
def test_an_invalid_use_option_is_refused(typed, message):
    assert message in refusal("run", "./absent", "Hi", "--use", typed)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_state_follows_its_sequence_through_chunks_evictions_and_repeats(
    tmp_path, monkeypatch, backend
):
    monkeypatch.setattr("quickthaw.restore.budget._CACHED_CONTEXTS", 1)
    monkeypatch.setattr("quickthaw.kernels.host_backend.MOST_STATES", 2)
    folder = tiny.checkpoint(tmp_path / "model", {"model_type": "recurrent"})
    model = quickthaw.load(folder, quant="none", backend=backend)
    prompts = [[7] * length for length in (300, 270, 40, 40)]
    streams = [model.stream(each, max_tokens=20, ignore_eos=True) for each in prompts]
    for _ in range(20):
        for stream in streams:
            next(stream, None)
    for prompt, stream in zip(prompts, streams, strict=True):
        answer = stream.finish().token_ids
        assert model.logits(prompt + answer)[len(prompt) - 1 : -1].argmax(1).tolist() == answer


def test_an_op_that_gives_the_wrong_shape_is_named(tmp_path):
    folder = tiny.checkpoint(tmp_path / "model", {"model_type": "recurrent", "is_wrong": True})
    with pytest.raises(QuickthawError, match=r"<lambda> gives the shape \[2, 1\] where \[2, 64\]"):
        quickthaw.load(folder).logits([1, 2])
