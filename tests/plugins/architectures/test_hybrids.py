"""The Mamba-2 hybrids, against transformers and llama.cpp. test_decoders.py has more."""

import functools
import json
import math
import shutil

import numpy as np
import pytest

import quickthaw
from quickthaw.artifact.origin import Origin
from quickthaw.engine.tracing import trace_model
from quickthaw.plugins.build.importance import match_importance
from quickthaw.plugins.build.inputs import Inputs
from quickthaw.plugins.build.tensors import match_tensors
from support import adapters, error, hybrids, imatrices, models, to_gguf

IDS = np.random.default_rng(0).integers(3, 259, 40).tolist()
each_family = pytest.mark.parametrize("variant", ["granite", "nemotron"])
each_variant = pytest.mark.parametrize("variant", hybrids.VARIANTS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda variant: hybrids.save(tmp_path_factory.mktemp("model"), variant))


@pytest.fixture(scope="module")
def expected(folder):
    return functools.cache(lambda variant: models.oracle_logits(folder(variant), IDS))


def exact(source, backend="torch", **options):
    return quickthaw.load(source, quant="none", backend=backend, **options)


@each_variant
def test_safetensors_and_gguf_match_transformers_and_llama_cpp(folder, expected, tmp_path, variant):
    assert error(exact(folder(variant), "cpu").logits(IDS), expected(variant)) < 2e-3
    model = exact(path := hybrids.to_gguf_file(folder(variant), variant, tmp_path / "model.gguf"))
    assert error(model.logits(IDS), expected(variant)) < 2e-5
    ids, theirs = to_gguf.llama_cpp_logits(path)
    assert error(model.logits(ids)[-1], theirs) < 0.01


def test_a_ggufs_multi_token_prediction_layer_is_left_out(folder, expected, tmp_path):
    def edit(keys, tensors):
        keys |= {"{}.block_count": 5, "{}.nextn_predict_layers": 1}
        keys["{}.feed_forward_length"].append(32)
        keys["{}.attention.head_count_kv"].append(1)
        tensors["blk.4.nextn.enorm.weight"] = tensors["blk.4.attn_norm.weight"] = np.ones(64, "f4")

    path = hybrids.to_gguf_file(folder("nemotron"), "nemotron", tmp_path / "model.gguf", edit)
    assert error(exact(path).logits(IDS), expected("nemotron")) < 2e-5


@pytest.mark.parametrize(
    ("variant", "keys"),
    [
        ("granite", {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}),
        ("granite", {"time_step_limit": [0.9, 1.4], "mamba_d_head": "auto"}),
        ("nemotron", {"layers_block_type": ..., "hybrid_override_pattern": "M*EM"}),
        ("nemotron", {"mamba_dt_limit": [0.01, math.inf], "n_groups": 8, "mamba_n_groups": 2}),
    ],
    ids=str,
)
def test_the_keys_of_released_configs_match_transformers(folder, tmp_path, variant, keys):
    models.edit_json(
        shutil.copytree(folder(variant), own := tmp_path / "m") / "config.json", **keys
    )
    assert error(exact(own, "cpu").logits(IDS), models.oracle_logits(own, IDS)) < 2e-3


@pytest.mark.parametrize(
    ("variant", "key", "value"),
    [
        ("granite", "layer_types", ["mamba", "sliding_attention"]),
        ("granite", "time_step_limit", [1.0, 0.5]),
        ("granite", "time_step_limit", 3),
        ("nemotron", "layers_block_type", ["mamba", "conv"]),
    ],
    ids=str,
)
def test_an_unsupported_key_is_refused_by_name(folder, tmp_path, variant, key, value):
    own = shutil.copytree(folder(variant), tmp_path / "model")
    models.edit_json(own / "config.json", **{key: value})
    with pytest.raises(quickthaw.QuickthawError, match=f"config.json: {key}"):
        quickthaw.load(own)


@pytest.mark.parametrize(
    ("variant", "modules"),
    [
        ("dense granite", ["in_proj", "q_proj", "input_linear", "output_linear"]),
        ("dense nemotron", ["in_proj", "o_proj", "up_proj"]),
    ],
)
def test_an_adapter_is_merged_or_applied_for_each_request(folder, tmp_path, variant, modules):
    tuned = adapters.train(folder(variant), adapter := tmp_path / "lora", target_modules=modules)
    assert error(exact(folder(variant), adapter=adapter).logits(adapters.IDS), tuned) < 1e-4
    model = exact(folder(variant), "cpu")
    assert error(model.logits(adapters.IDS, lora=model.load_lora(adapter)), tuned) < 2e-3


@each_family
def test_a_cached_or_stored_prefix_changes_no_answer(folder, tmp_path, variant):
    system = {"role": "system", "content": "Answer in French, and be brief. " * 4}
    chat, options = [system, {"role": "user", "content": "Hi"}], {"max_tokens": 6, "temperature": 0}
    (prefix := tmp_path / "prefix.json").write_text(json.dumps({"messages": [system]}))
    model = quickthaw.load(folder(variant), backend="cpu")
    fresh, again = (model.chat(chat, **options) for _ in range(2))
    stored = quickthaw.load(folder(variant), backend="cpu", prefix=prefix).chat(chat, **options)
    assert fresh.token_ids == again.token_ids == stored.token_ids
    assert fresh.cached_tokens == 0 < min(again.cached_tokens, stored.cached_tokens)


@each_family
def test_an_exported_artifact_opens_again(command, folder, expected, tmp_path, variant):
    command("build", folder(variant), "--quant", "q8_0", "--out", tmp_path / "out")
    rows = zip(quickthaw.load(tmp_path / "out").logits(IDS), expected(variant), strict=True)
    assert np.median([error(*pair) for pair in rows]) < 0.05


@pytest.mark.parametrize(
    ("variant", "modules", "ours"),
    [
        ("granite", ["ssm_in", "ffn_gate_shexp"], ["mamba.in_proj", "mlp.gate_up_proj"]),
        ("dense granite", ["ssm_in", "ffn_gate", "ffn_up"], ["mamba.in_proj", "mlp.gate_up_proj"]),
        ("nemotron", ["ssm_in"], ["mixer.in_proj"]),
    ],
)
def test_llama_cpps_importance_matrix_fits(folder, tmp_path, variant, modules, ours):
    entries = {f"blk.0.{each}.weight": np.ones(64) for each in modules}
    file = imatrices.write(tmp_path / "imatrix.gguf", entries)
    inputs = Inputs(Origin.parse(str(folder(variant)), amendments={"imatrix": str(file)}))
    matched = match_tensors(inputs.documents, inputs.tensors())
    architecture = trace_model(inputs.documents)[0]
    found = match_importance(inputs.overrides["imatrix"], architecture, *matched)
    assert sorted(found) == [f"model.layers.0.{each}.weight" for each in ours]
