"""Whatever a config says, our logits are those of transformers, or we refuse it by name."""

import functools
import json
import shutil

import numpy as np
import pytest

import quickthaw
from quickthaw.engine.tracing import trace_model
from quickthaw.plugins.architectures import quickthaw_architectures
from quickthaw.plugins.architectures.activations import _ACTIVATIONS
from quickthaw.plugins.architectures.blocks import Llama
from support import configs, decoders, embedding, error, families, graphs, models, seeing, to_gguf
from support.configs import FULL, SLIDING, TRAINED

TOLERANCE = 1e-4
TEXT, TOWER = "text_config", "vision_config"
# The keys that we may refuse although transformers runs them, with what the message must say.
REFUSALS = {
    "attention_bias": "bias",  # vLLM gives a Mistral biases, and so we look for them
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "hidden_act": "experts take the activation",
    "image_size": "max_image_size",
    "is_causal": "is_causal",
    "is_decoder": "is_decoder",
    "mlp_bias": "bias",
    "pad_token_id": "pad_token_id other than 0",
    "partial_rotary_factor": "partial_rotary_factor",
    "per_layer_config": "per_layer_config",
    "rope_parameters": "rope_parameters has no",
    "rope_theta": "rope_theta is ambiguous",
    "use_bidirectional_attention": "use_bidirectional_attention",
    "vision_feature_layer": "vision_feature_layer",
}
_FACTORS = {"short_factor": [1 + at / 4 for at in range(16)], "long_factor": [9.0] * 16}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, TRAINED: 64}
ROPES = {
    "default": {},
    "linear": {"factor": 3.0},
    "llama3": _LLAMA3,
    "longrope": _FACTORS | {TRAINED: 64},
    "proportional": {"partial_rotary_factor": 0.5},
    "yarn": {"factor": 8.0, TRAINED: 64},
}
ROPE_VALUES = {
    "attention_factor": 1.5,
    "beta_fast": 4.0,
    "beta_slow": 0.1,
    "factor": 2.0,
    "high_freq_factor": 0.5,
    "low_freq_factor": 2.0,
    "mscale": 0.5,
    "mscale_all_dim": 0.7,
    TRAINED: 32,
    "partial_rotary_factor": 0.25,
    "rope_theta": 50.0,
    "truncate": False,
    "type": "linear",
}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return functools.cache(lambda name: configs.Family(name, tmp_path_factory.mktemp("family")))


def faults(family, variants):
    """Return what goes wrong with each config. Its label ends with the key and the new value."""
    found, compared = {}, 0
    for (*label, key, value), config in variants:
        try:
            off = family.error(config)
        except configs.Refused as refusal:
            named = key if value in (None, ...) else REFUSALS.get(key)  # a size must be stated
            if not named or named not in str(refusal):
                found[repr((*label, key, value))] = str(refusal)
            continue
        compared += off is not None
        if off is not None and not off < TOLERANCE:
            found[repr((*label, key, value))] = off
    assert compared >= len(variants) / 3, "transformers runs too few of these configs"
    return found


def test_every_built_in_family_is_among_those_tested():
    families = {name.removesuffix(":mtp") for name in quickthaw_architectures()}  # see test_mtp.py
    assert configs.FAMILIES.keys() | {"whisper"} == families


@pytest.mark.parametrize("name", configs.FAMILIES)
@pytest.mark.parametrize("is_quick", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_each_changed_config_key_matches_transformers_or_is_refused(family, name, is_quick):
    """The slow part has the undeclared keys, nulls, absent keys and each nested text_config."""
    own = family(name)
    changes = [
        change
        for change, is_field in own.changes()
        if (is_field and change[0] != TEXT and _is_quick(name, *change[:2])) == is_quick
    ]
    assert own.error(own.config) < TOLERANCE
    assert not faults(own, [(change, own.changed(change)) for change in changes])


def _is_quick(name, section, key):
    """Llama's variants read its keys as it does. These towers are another's."""
    from transformers import LlamaConfig

    if name in (*decoders.FAMILIES, "granitemoehybrid", "nemotron_h"):
        return key not in LlamaConfig.__dataclass_fields__
    if name in seeing.GEMMA_TEXTS:  # each run encodes an image of many patches
        return key in ("patch_size", "standardize", "use_clipped_linears", "vision_use_head")
    return section != TOWER or name not in ("qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


def _rope_variants(config, kind):
    """Yield the rope in each place and spelling, and then with each of its keys changed."""
    is_by_layer = config["model_type"].startswith("gemma")
    rope, plain = {"rope_type": kind, "rope_theta": 1e3, **ROPES[kind]}, {"rope_theta": 500.0}
    plain["rope_type"] = "default"
    if config["model_type"] == "gemma4_text":
        config = config | {"global_head_dim": 32}

    def placed(rope, sliding=plain):
        return {FULL: rope, SLIDING: sliding} if is_by_layer else rope

    older = {key.removeprefix("rope_"): value for key, value in rope.items() if key != "rope_theta"}
    for spelling in (rope, older, {"rope_type": kind, **ROPES[kind]}):
        for beside in ({}, {"rope_parameters": placed(plain)}, {"rope_theta": 80.0}):
            for value in [spelling, placed(spelling)][: 1 + is_by_layer]:
                yield (beside, "rope_scaling", value), config | beside | {"rope_scaling": value}
    if is_by_layer:
        short = {key: value for key, value in rope.items() if key != TRAINED}
        yield (SLIDING, kind), config | {"rope_parameters": placed(plain, short)}
    for key, other in ROPE_VALUES.items():
        without = {name: value for name, value in rope.items() if name != key}
        yield ("outside", key, other), config | {"rope_parameters": placed(without), key: other}
        for value in (other, None):
            yield (key, value), config | {"rope_parameters": placed(rope | {key: value})}
    yield (TRAINED, 32), config | {"rope_parameters": placed(rope), TRAINED: 32}
    both = rope | {"mscale": 0.5, "mscale_all_dim": 2.0}
    yield ("mscale", "both"), config | {"rope_parameters": placed(both)}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "phi3", "qwen3_5_text", "gemma3_text", "gemma4_text"])
def test_each_rope_key_and_spelling_matches_transformers_or_is_refused(family, name):
    own, variants = family(name), []
    for kind in ("default", "longrope") if name == "phi3" else ROPES:
        variants += _rope_variants(own.config | {"partial_rotary_factor": 1.0}, kind)
    found = faults(own, variants)
    assert not {label: each for label, each in found.items() if "rope_scaling has" not in str(each)}


def _yarn(**more):
    return {"rope_type": "yarn", "rope_theta": 1e3, "factor": 8.0, **more}


_PLAIN = {"rope_type": "default", "rope_theta": 1e3}
_LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3}
_LLAMA3_ROPE = {"rope_type": "llama3", **_LLAMA3}


@pytest.mark.parametrize(
    ("name", "section", "keys"),
    [
        ("llama", None, {"rope_parameters": _yarn(**{TRAINED: 128}), TRAINED: 32}),
        ("llama", None, {"rope_parameters": _yarn(truncate=None)}),
        ("llama", None, {"rope_parameters": _LLAMA3_ROPE | {"low_freq_factor": 8.0}}),
        ("llama", None, {"hidden_act": "gelu", "made_up": {"is_causal": False}}),
        ("phi3", None, {"layer_types": [SLIDING, FULL], "attention_bias": True}),
        ("mistral3", TEXT, {"layer_types": [SLIDING, FULL]}),
        ("lfm2_moe", None, {"intermediate_size": ..., "conv_bias": True}),
        ("qwen3_moe", None, {"layer_types": [SLIDING, FULL]}),
        ("qwen3_5_moe_text", None, {"mlp_only_layers": [0], "num_local_experts": 6}),
        ("gemma3_text", None, {"rope_parameters": {FULL: _PLAIN}, "rope_scaling": _LINEAR}),
        ("gemma3_text", None, {"rope_parameters": {SLIDING: _yarn(truncate=False)}, TRAINED: 32}),
        ("gemma4_text", None, {"rope_scaling": {FULL: _LINEAR, SLIDING: _PLAIN}}),
        ("gemma3", TEXT, {"tie_word_embeddings": False}),
        ("qwen2_vl", None, {"rope_scaling": _LINEAR, "rms_norm_eps": 0.1}),
        ("qwen2_vl", TOWER, {"num_attention_heads": 4}),
        ("qwen2_5_vl", TEXT, {"is_causal": True, "image_token_id": 5}),
        ("qwen3_vl", TEXT, {"use_sliding_window": True, "layer_types": [SLIDING] * 2}),
    ],
    ids=str,
)
def test_undeclared_keys_and_older_spellings_match_transformers(family, name, section, keys):
    own, window = family(name), [(section, "sliding_window", 8)] * ("layer_types" in keys)
    assert own.error(own.changed(*window, *((section, *each) for each in keys.items()))) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "section", "key", "value"),
    [
        ("llama", None, "is_causal", False),
        ("qwen2", None, "per_layer_config", {"1": {"sliding_window": 3}}),
        ("qwen2", None, "rope_parameters", {FULL: _LINEAR}),
        ("gemma3_text", None, "rope_scaling", {"type": "linear", "factor": 8.0}),
        ("gemma3_text", None, "rope_parameters", _LINEAR),
        ("gemma4_text", None, "rope_scaling", _LINEAR),
        ("gemma4", None, "is_causal", False),
        ("gemma4", TEXT, "attention_k_eq_v", "false"),
        ("qwen2_vl", TEXT, "is_causal", False),
        ("idefics3", TOWER, "per_layer_config", {"0": {"layer_norm_eps": 0.1}}),
    ],
    ids=str,
)
def test_an_unsupported_config_key_is_refused_by_name(family, name, section, key, value):
    config = family(name).changed((section, key, value))
    with pytest.raises(quickthaw.QuickthawError, match=f"config.json.*{key}"):
        trace_model({"config.json": json.dumps(config)})


def test_the_context_ends_where_any_layers_longrope_would_change(family):
    ropes = {FULL: _PLAIN, SLIDING: _PLAIN | {"rope_type": "longrope", **ROPES["longrope"]}}
    for name in ("gemma3_text", "gemma4_text"):
        config = family(name).config | {"rope_parameters": ropes}
        assert trace_model({"config.json": json.dumps(config)})[0].context_length == 64


_PROCESSOR = [
    {"do_normalize": False},
    {"do_rescale": False, "image_mean": 128.0, "image_std": 64.0},
    {"do_resize": False},
    {"image_mean": ..., "image_std": ...},
    {"rescale_factor": 0.01, "resample": 0, "do_normalize": None, "do_pad": False},
]
_OF_QWEN = [
    {"min_pixels": 60_000, "max_pixels": 30_000},
    {"max_pixels": ..., "size": {"shortest_edge": 3136, "longest_edge": 10_000}},
    {"max_pixels": ..., "longest_edge": 10_000},
    {"do_resize": False, "max_pixels": 10_000},
]
_OF_IDEFICS = [{"do_image_splitting": False}, {"size": {"longest_edge": 100}}]


@pytest.mark.parametrize(("name", "more"), [("qwen3_vl", _OF_QWEN), ("idefics3", _OF_IDEFICS)])
def test_image_processor_keys_match_transformers(tmp_path, name, more):
    own, path = configs.Family(name, tmp_path), tmp_path / "preprocessor_config.json"
    original = path.read_text()
    for keys in _PROCESSOR + more:
        models.edit_json(path, **keys)
        assert own.error(own.config) < TOLERANCE, keys
        path.write_text(original)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen2_vl", "merge_size", 1),
        ("qwen2_vl", "size", 224),
        ("idefics3", "size", {"height": 64, "width": 64}),
        ("idefics3", "size", {"longest_edge": 8192}),
    ],
    ids=str,
)
def test_an_unsupported_image_processor_key_is_refused_by_name(family, name, key, value):
    documents = {"config.json": family(name).config, "preprocessor_config.json": {key: value}}
    with pytest.raises(quickthaw.QuickthawError, match=f"processor's {key}"):
        trace_model({file: json.dumps(each) for file, each in documents.items()})


@pytest.mark.parametrize("name", _ACTIVATIONS)
def test_each_activation_is_what_transformers_means_by_its_name(name):
    import torch
    from transformers.activations import ACT2FN

    x = np.linspace(-12, 12, 64, dtype="f4")[None]
    runner, _ = graphs.start("cpu", graphs.OneLayer(lambda x, _: _ACTIVATIONS[name](x), 64))
    ours = runner.run(graphs.step(graphs.whole([0]), embeddings=x))
    np.testing.assert_allclose(ours, ACT2FN[name](torch.tensor(x)), 1e-5, 2e-6)


@pytest.mark.parametrize("name", ["gelu", "relu2", "quick_gelu"])
def test_other_activations_match_transformers_on_the_cpu(tmp_path, name):
    folder = models.save(tmp_path / "model", "phi3", hidden_act=name)
    ours = quickthaw.load(folder, quant="none", backend="cpu").logits(configs.IDS)
    assert error(ours, models.oracle_logits(folder, configs.IDS)) < 2e-3


def test_weights_other_than_those_that_the_config_names_are_refused(checkpoint):
    shutil.copy(checkpoint / "model.safetensors", checkpoint / "tuned.safetensors")
    models.edit_json(checkpoint / "config.json", transformers_weights="tuned.safetensors")
    with pytest.raises(quickthaw.QuickthawError, match="transformers_weights"):
        quickthaw.load(checkpoint)
    named = quickthaw.load(checkpoint / "tuned.safetensors").logits(configs.IDS)
    (checkpoint / "model.safetensors").unlink()
    assert error(quickthaw.load(checkpoint).logits(configs.IDS), named) == 0


def test_a_third_party_subclass_refuses_a_key_unless_it_implements_it(family):
    class Outsider(Llama):
        pass

    config = family("llama").config | {"is_causal": False, "per_layer_config": {"0": {"own": 1}}}
    with pytest.raises(ValueError, match="is_causal"):
        Outsider(config)
    Outsider.fixed, Outsider.reads_per_layer_config = {"is_causal": True}, True
    assert Outsider(config).layers == 2


def test_a_stored_artifacts_config_is_interpreted_at_load(tmp_path, monkeypatch):
    """An artifact has its config as it came, so one that was misread needs no new build."""
    store, stored = str(tmp_path / "store"), {}
    for key, value in (("hidden_act", "gelu_pytorch_tanh"), ("is_causal", False)):
        folder = models.save(tmp_path / key, "phi3", **{key: value})
        with monkeypatch.context() as lenient:
            lenient.setattr("quickthaw.plugins.architectures.llama.check_decoder", _accept)
            lenient.setattr("quickthaw.plugins.architectures.llama.activation_of", _silu)
            stored[key] = quickthaw.load(folder, quant="none", store=store).artifact
    ours = quickthaw.load(stored["hidden_act"], store=store, backend="torch").logits(configs.IDS)
    assert error(ours, models.oracle_logits(tmp_path / "hidden_act", configs.IDS)) < TOLERANCE
    with pytest.raises(quickthaw.QuickthawError, match="is_causal"):
        quickthaw.load(stored["is_causal"], store=store)


def _accept(*arguments, **settings):
    return None


def _silu(*arguments):
    return quickthaw.ops.silu


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.causal", False),
        ("embedding_length_out", 64),
        ("expert_group_count", 2),
        ("rope.dimension_sections", [8, 8, 8, 8]),
    ],
)
def test_an_unsupported_gguf_key_is_refused(tmp_path, key, value):
    def edit(keys, tensors):
        keys[f"{{}}.{key}"] = value

    folder = families.save(tmp_path / "model", "qwen3_moe")
    with pytest.raises(quickthaw.QuickthawError, match=key):
        quickthaw.load(families.to_gguf_file(folder, tmp_path / "m.gguf", edit=edit))


def test_a_causal_bert_and_a_scaled_longrope_in_gguf_are_refused(tmp_path):
    bert, keys = embedding.save(tmp_path / "bert", "bert"), {"{}.attention.causal": True}
    with pytest.raises(quickthaw.QuickthawError, match=r"attention\.causal"):
        quickthaw.load(embedding.convert(bert, tmp_path / "bert.gguf", keys))
    phi = models.save(tmp_path / "phi", "phi3", **models.VARIANTS[3][1])
    with pytest.raises(quickthaw.QuickthawError, match=r"rope\.scaling\.factor"):
        quickthaw.load(to_gguf.convert(phi, tmp_path / "phi.gguf", {"{}.rope.scaling.factor": 2.0}))


def test_gemma3_reads_a_list_of_sliding_layers_from_gguf(tmp_path):
    settings = {"layer_types": [FULL, SLIDING], "sliding_window": 8, "head_dim": 256}
    folder = models.save(tmp_path / "model", "gemma3_text", **settings)
    keys = {"{}.attention.sliding_window_pattern": [False, True]}
    path = to_gguf.convert(folder, tmp_path / "m.gguf", keys)
    ours = quickthaw.load(path, quant="none", backend="torch").logits(configs.IDS)
    assert error(ours, models.oracle_logits(folder, configs.IDS)) < TOLERANCE


def test_an_mmprojs_activation_and_window_size_are_read(tmp_path):
    folder = seeing.save(tmp_path / "model", "qwen2_5_vl")
    tower = json.loads((folder / "config.json").read_text())[TOWER]
    tower |= {"hidden_act": "gelu_pytorch_tanh", "window_size": 56}
    models.edit_json(folder / "config.json", vision_config=tower)
    keys = {"clip.use_gelu": True, "clip.vision.window_size": 56}
    path = seeing.to_gguf_files(folder, tmp_path, more=keys)
    ours = quickthaw.load(path, quant="none", backend="torch").logits(configs.CHAT)
    assert error(ours, seeing.oracle(folder, configs.CHAT, 1)[0]) < TOLERANCE
