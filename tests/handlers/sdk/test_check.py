"""The built-in plugins conform, and each check finds a fault that is planted for it."""

import json

import numpy as np
import pytest

from quickthaw import Command, Format, NotFound, PagePolicy, Task, hookimpl, ops, registry
from quickthaw.artifact.origin import Origin
from quickthaw.contracts.quantization import can_write
from quickthaw.discovery import plugin_manager
from quickthaw.handlers.sdk import (
    check_architecture,
    check_format,
    check_hooks,
    check_quantization,
    check_store,
)
from quickthaw.plugins.architectures.gguf import with_halves_apart
from quickthaw.plugins.architectures.qwen2 import Qwen2
from quickthaw.plugins.build.inputs import Inputs
from quickthaw.plugins.stores.folder import FolderStore
from support import cli, models, refusal, servers, to_gguf

WRITABLE = [n for n in registry.quantizations.names() if can_write(registry.quantizations[n])]


@pytest.fixture(scope="module")
def recorded(qwen2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    assert not check_architecture.check(str(qwen2), folder, record=True).first_failure
    return folder


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), *models.VARIANTS])
def test_built_in_architectures_conform(conformance, tmp_path, kind, settings):
    conformance.architecture(models.save(tmp_path, kind, **settings))


@pytest.mark.parametrize("name", WRITABLE)
def test_built_in_encodings_conform(conformance, name):
    conformance.quantization(name)


def test_built_in_formats_conform(conformance, qwen2, tmp_path):
    cli("build", qwen2, "--out", tmp_path / "uqff")
    for sample in (qwen2, tmp_path / "uqff", to_gguf.convert(qwen2, tmp_path / "model.gguf")):
        conformance.format(sample)


def test_built_in_stores_conform(conformance, s3_store, tmp_path):
    conformance.store(s3_store)
    conformance.store(tmp_path / "store")
    assert not [each for each in (tmp_path / "store").rglob("*") if each.is_file()]


def test_built_in_hooks_conform():
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": servers.nowhere(),
        "OTEL_EXPORTER_OTLP_TIMEOUT": "0.1",
    }
    output = cli("check", "hooks", "quickthaw", **variables).stdout
    assert "gets RequestContext" in output
    assert "the sampler standard" in output


def interleaved_rope(x, size, rotary):
    """Rotates neighbouring dimensions, as GPT-J does, and not the two halves."""
    order = np.arange(x.width).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel()
    return ops.rope(ops.custom(lambda rows: rows[:, order], x), rotary, size)


class WrongPairs(Qwen2):
    def attention(self, x, weights, layer):
        *turned, values = self.project(x, weights)
        queries, keys = (interleaved_rope(each, self.head_size, self.rotary) for each in turned)
        mixed = ops.attention(queries, ops.kv_cache(keys, values, self.head_size))
        return ops.linear(mixed, weights.o_proj, self.width)


class WrongActivation(Qwen2):
    def layer(self, x, weights, index):
        self.activate = ops.gelu_tanh if index else ops.silu
        return super().layer(x, weights, index)


class PermutesTwice(Qwen2):
    """Permutes an artifact's tensor, which was already in the right order."""

    def converted(self, name, tensor):
        is_built = tensor.encoding == "q8_0" and "q_proj" in name
        return with_halves_apart(tensor, self.head_size) if is_built else tensor


def with_op(function):
    class Changed(Qwen2):
        def embed(self, tokens, weights):
            return ops.custom(function, super().embed(tokens, weights))

    return Changed


@pytest.mark.parametrize(
    ("architecture", "stage"),
    [
        (WrongPairs, "layer 0 attention, into model.layers.0.self_attn.o_proj"),
        (WrongActivation, "layer 1 product, into model.layers.1.mlp.down_proj"),
        (with_op(lambda x: 1 / 0), "the forward pass"),
        (PermutesTwice, "the UQFF round trip"),
    ],
    ids=range(4),
)
def test_the_first_stage_that_diverges_is_named(offer, qwen2, recorded, architecture, stage):
    offer("architectures", "qwen2", architecture)
    assert check_architecture.check(str(qwen2), recorded).first_failure.name == stage


def test_a_reference_is_replayed_with_neither_transformers_nor_torch(qwen2, recorded, tmp_path):
    (file := tmp_path / "wrong.py").write_text(
        "import sys\nsys.modules.update(torch=None, transformers=None)\n"
        "from quickthaw import hookimpl, ops\n"
        "from quickthaw.plugins.architectures.qwen2 import Qwen2\n"
        "class Wrong(Qwen2):\n"
        "    def rotary_of(self, layer): return ops.Rotary(self.rotary.frequencies[::2])\n"
        "@hookimpl\n"
        "def quickthaw_architectures(): return {'qwen2': Wrong} if 'WRONG' in os.environ else {}\n"
        "import os\n"
    )
    command = ["check", qwen2, "--reference", recorded, "--plugin", file]
    stages = json.loads(cli(*command, "--json").stdout)
    assert [each["verdict"] for each in stages if each["verdict"] != "ok"] == ["skipped"]
    assert (stages[0]["shape"], stages[0]["dtype"]) == ([163, 256], "float32")
    assert "diverges is layer 0 attention" in cli(*command, ok=False, WRONG="").stderr
    assert "needs transformers" in refusal("check", "architecture", qwen2, "--plugin", file)


def test_a_reference_may_have_only_ids_and_logits(conformance, qwen2, tmp_path):
    ids = list(range(9, 20))
    np.save(tmp_path / "input_ids.npy", [ids])
    np.save(tmp_path / "logits.npy", logits := models.oracle_logits(qwen2, ids)[None])
    conformance.architecture(qwen2, tmp_path)
    np.save(tmp_path / "logits.npy", logits[:, 1:])
    with pytest.raises(pytest.fail.Exception, match="diverges is logits: the shape should be"):
        conformance.architecture(qwen2, tmp_path)


def spoiled(**methods):
    good = registry.quantizations["q8_0"]
    return type(
        "Spoiled", (type(good),), methods | {"__init__": lambda s: vars(s).update(vars(good))}
    )


@pytest.mark.parametrize(
    "stage",
    ["round trip", "bias", "odd shapes", "odd values", "calibrated", "torch against decode"],
)
def test_a_faulty_encoding_fails_the_right_stage(offer, stage):
    good = registry.quantizations["q8_0"]
    methods = {
        "round trip": {"encode": lambda _, w: good.encode(w[:, ::-1].copy())},
        "bias": {"encode": lambda _, w: good.encode(w + 2e-4)},
        "odd shapes": {"encode": lambda _, w: good.encode(w * np.float32(1 + 1e-3 * (len(w) > 9)))},
        "odd values": {"encode": lambda _, w: good.encode(w if w.any() else w + 1)},
        "calibrated": {"encode_calibrated": lambda _, w, s: good.encode(w * np.float32(1.01))},
        "torch against decode": {
            "unpack": lambda _, p: (planes := good.unpack(p))._replace(codes=planes.codes ^ 1),
            "decode": lambda _, p: good.decode(p),
        },
    }[stage]
    offer("quantizations", "spoiled", spoiled(**methods))
    assert check_quantization.check("spoiled").first_failure.name == stage


def test_code_fields_that_miss_the_codes_fail_the_check(offer):
    (encoding := spoiled()()).code_fields = ((0, 8, 32),)
    offer("quantizations", "spoiled", encoding)
    assert check_quantization.check("spoiled").first_failure.name == "cpu against decode"


def test_a_format_that_misses_a_truncation_fails(offer, checkpoint):
    class Forgiving(Format):
        def open(self, snapshot):
            return whole if "config.json" in snapshot.files else None

    whole = Inputs(Origin.parse(str(checkpoint))).checkpoint
    offer("formats", "forgiving", Forgiving)
    failure = check_format.check(str(checkpoint)).first_failure
    assert (failure.name, failure.detail) == (
        "a file that is cut by a little",
        "it is read as if it were whole",
    )


def unconditional(self, key, content, tag):
    self.write(key, content)
    return True


def unlocked(self, key, content, tag):
    if is_current := self.tag(key) == tag:
        self.write(key, content)
    return is_current


def short(self, key, start=0, stop=None):
    return FolderStore.read(self, key, start, stop)[: 1 << 20]


def empty_if_absent(self, key, start=0, stop=None):
    try:
        return FolderStore.read(self, key, start, stop)
    except NotFound:
        return b""


@pytest.mark.parametrize(
    ("methods", "stage"),
    [
        ({"write_if": unconditional}, "conditional writes"),
        ({"write_if": unlocked}, "racing writers"),
        ({"read": short}, "whole objects and ranges"),
        ({"read": empty_if_absent}, "what is absent"),
    ],
)
def test_a_faulty_store_fails_the_right_stage(offer, tmp_path, methods, stage):
    def start(self, url):
        FolderStore.__init__(self, str(tmp_path))

    offer("stores", "faulty", type("Faulty", (FolderStore,), methods | {"__init__": start}))
    assert check_store.check("faulty://").first_failure.name == stage


class RepeatsAFlag(Command):
    def add_arguments(self, parser):
        parser.add_argument("--json")

    def run(self, arguments):
        pass


class OnePage(PagePolicy):
    def reserve(self, table, length):
        table[:] = [0] * -(-length // self.page_tokens)
        return True

    def release(self, table, tokens, scope):
        pass


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("around_prefill", lambda self, context: (yield), "gives a generator"),
        ("on_token", lambda self, token: token + 1, "which is ignored"),
        ("on_finish", lambda self, context: context.absent, "AttributeError"),
        ("page_policies", lambda self: {"mine": OnePage}, "answers differently"),
        ("samplers", lambda self: {"mine": dict}, "is no Sampler"),
        ("tasks", lambda self: {"mine": Task}, "it lacks run"),
        ("routes", lambda self: {"GET /mine": dict}, "is no Route"),
        ("triggers", lambda self: {"mine": dict}, "is no EventTrigger"),
        ("quant_methods", lambda self: {"mine": dict}, "is no QuantMethod"),
        ("commands", lambda self: {"mine": dict}, "is no Command"),
        ("commands", lambda self: {"mine": RepeatsAFlag}, "conflicting option string: --json"),
    ],
)
def test_a_faulty_hook_is_reported(plugin, name, function, message):
    plugin(type("Faulty", (), {f"quickthaw_{name}": hookimpl(function)})())
    plugin_manager().named("Faulty")
    assert message in check_hooks.check("Faulty").first_failure.detail
