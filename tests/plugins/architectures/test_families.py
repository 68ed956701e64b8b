"""Qwen3.5, Gemma 4 and mixtures of experts, against transformers."""

import functools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quickthaw
from quickthaw.artifact.origin import Origin
from quickthaw.contracts.checkpoint import row_count
from quickthaw.handlers.sdk.check_architecture import check
from quickthaw.handlers.sdk.harness import Harness
from quickthaw.plugins.build.build import read_manifest
from quickthaw.plugins.build.inputs import Inputs
from quickthaw.plugins.build.tensors import match_tensors
from support import HELLO, cli, error, families, models, to_gguf
from support.mistral_rs import mistralrs

IDS = np.random.default_rng(0).integers(3, 259, 300).tolist()  # more than one chunk
FEW = {"max_tokens": 8, "ignore_eos": True, "temperature": 0}
each_family = pytest.mark.parametrize("family", families.FAMILIES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda family: families.save(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def expected(folder):
    return functools.cache(lambda family: models.oracle_logits(folder(family), IDS))


def loaded(path):
    inputs = Inputs(Origin.parse(str(path)))
    return inputs.documents, inputs.tensors()


def exact(source, backend="torch"):
    return quickthaw.load(source, quant="none", backend=backend)


@each_family
def test_chunked_prefill_matches_transformers(folder, expected, family):
    assert error(exact(folder(family)).logits(IDS), expected(family)) < 2e-5
    # The cpu's KV cache is float16, so a token in a near tie may choose another expert.
    rows = zip(exact(folder(family), "cpu").logits(IDS), expected(family), strict=True)
    assert np.quantile([error(*pair) for pair in rows], 0.95) < 5e-3


@each_family
@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_batched_decoding_matches_transformers(folder, family, backend):
    model, prompts = exact(folder(family), backend), [IDS[:45], IDS[50:53], IDS[60:130]]
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda ids: model.complete(ids, **FEW).token_ids, prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = models.oracle_logits(folder(family), prompt + answer)
        assert answer == logits[len(prompt) - 1 : -1, : model.tokenizer.size].argmax(1).tolist()


@each_family
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_gguf_conversion_matches_transformers(folder, expected, tmp_path, family, is_fused):
    path = families.to_gguf_file(folder(family), tmp_path / "model.gguf", is_fused)
    logits = exact(path).logits(IDS[:60])
    assert error(logits, expected(family)[:60]) < 2e-5


@each_family
def test_llama_cpp_agrees_with_the_converted_gguf(folder, tmp_path, family):
    """Shows that the tests' converter follows llama.cpp's."""
    path = families.to_gguf_file(folder(family), tmp_path / "model.gguf")
    ids, theirs = to_gguf.llama_cpp_logits(path)
    assert error(exact(path).logits(ids)[-1], theirs) < 0.01


@each_family
def test_quickthaw_check_passes(folder, family):
    assert check(str(folder(family))).first_failure is None


@each_family
def test_the_triton_backend_gives_the_same_result(folder, family, triton_tolerance):
    ids = IDS[5:10]  # among the first five, two experts tie so nearly that bfloat16 swaps them
    graph, tensors = match_tensors(*loaded(folder(family)))
    harness = Harness("triton", graph, tensors)
    rows = [harness.step((ids[:4], 0)), harness.step((ids, 4), (ids[:1], 0))]
    expected = models.oracle_logits(folder(family), ids)
    assert error(np.concatenate(rows), expected[[0, 1, 2, 3, 4, 0]]) < triton_tolerance


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_moe"])
def test_ollamas_conversion_gives_the_same_model(folder, expected, tmp_path, caplog, family):
    def edit(keys, tensors):
        for name in list(tensors):
            own = name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
            tensors[own.replace("ssm_dt.bias", "ssm_dt")] = tensors.pop(name)
        tensors["v.patch_embed.weight"] = np.ones(4, "f4")
        if family == "qwen3_5":
            tensors["mtp.fc.weight"] = np.ones(4, "f4")
            keys |= {"{}.attention.head_count_kv": [0, 2, 0], "{}.full_attention_interval": None}

    path = families.to_gguf_file(folder(family), tmp_path / "blob", edit=edit)
    assert error(exact(path).logits(IDS[:9]), expected(family)[:9]) < 2e-5
    assert "skipping v," in caplog.text


def test_gemma4_unified_matches_transformers(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    copy = models.save(tmp_path / "model", "gemma4_unified_text", head_dim=32, layer_types=kinds)
    assert error(exact(copy).logits(IDS[:9]), models.oracle_logits(copy, IDS[:9])) < 1e-4


def test_experts_are_quantized_in_stacks_and_their_router_is_not(folder, tmp_path):
    cli("build", folder("qwen3_moe"), "--quant", "q4_0", "--out", tmp_path / "out")
    stored = read_manifest(tmp_path / "out/manifest.msgpack").tensors
    assert stored["model.layers.1.mlp.experts.down_proj.weight"][:2] == ((6, 256, 96), "q4_0")
    assert stored["model.layers.1.mlp.gate.weight"].encoding == "f16"
    built = quickthaw.load(folder("qwen3_moe"), quant="q4_0")
    assert error(quickthaw.load(tmp_path / "out").logits(IDS[:9]), built.logits(IDS[:9])) == 0


def as_released(source, target, **changes):
    """Gemma 4, with the names and the config that came before transformers' present ones."""
    text = json.loads((source / "config.json").read_text()) | {"global_head_dim": 64, **changes}
    del text["per_layer_config"]
    config = {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"]}
    shutil.copytree(source, target)
    (target / "config.json").write_text(json.dumps(config | {"text_config": text}))

    def nest(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)

    models.edit_tensors(target, nest)
    return target


def test_gemma4_loads_with_its_released_names_and_config(folder, expected, tmp_path, caplog):
    import torch

    idle = ("model.language_model.layers.4.self_attn.k_proj.weight", "model.audio_tower.weight")
    copy = as_released(folder("gemma4"), tmp_path / "model")
    models.edit_tensors(copy, lambda own: own.update({name: torch.ones(3, 3) for name in idle}))
    assert error(exact(copy).logits(IDS[:50]), expected("gemma4")[:50]) < 2e-5
    assert caplog.text.count("skipping model.audio_tower,") == 1


def test_an_unnormalized_router_and_dense_layers_match_transformers(tmp_path):
    mixed = {"norm_topk_prob": False, "mlp_only_layers": [0]}
    copy = families.save(tmp_path / "model", "qwen3_moe", **mixed)
    assert error(exact(copy, "cpu").logits(IDS[:9]), models.oracle_logits(copy, IDS[:9])) < 2e-3


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("qwen3_moe", {"scoring_func": "sigmoid"}, "router with scoring_func 'sigmoid'"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "7 of 6 experts"),
        ("qwen3_moe", {"moe_intermediate_size": 100}, "no multiple of 16"),
        ("qwen3_5", {"layer_types": ["mamba"] * 3}, "mamba"),
        ("qwen3_5", {"rope_scaling": {"rope_type": "dynamic"}}, "dynamic"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "6 heads do not share"),
        ("gemma4", {"layer_types": ["chunked_attention"] * 5}, "chunked_attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 4}, "layer 1 no cache"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 3}}}, "sliding_window in per_l"),
        ("gemma4_moe", {"rope_parameters": {"sliding_attention": {"rope_type": "new"}}}, "'new'"),
    ],
    ids=str,
)
def test_a_variant_that_cannot_be_run_is_refused_by_name(folder, tmp_path, family, changes, named):
    copy = shutil.copytree(folder(family), tmp_path / "model")
    models.edit_json(copy / "config.json", **changes)
    with pytest.raises(quickthaw.QuickthawError, match=f"config.json.*{named}"):
        quickthaw.load(copy)


def test_a_missing_expert_is_named(folder, tmp_path):
    copy = shutil.copytree(folder("qwen3_moe"), tmp_path / "model")
    models.edit_tensors(copy, lambda own: own.pop("model.layers.1.mlp.experts.2.up_proj.weight"))
    with pytest.raises(quickthaw.QuickthawError, match=r"up_proj\.weight is missing for expert 2"):
        quickthaw.load(copy)


def test_gemma4_quantized_by_mistral_rs_runs(folder, tmp_path):
    source = as_released(folder("gemma4_moe"), tmp_path / "source", num_global_key_value_heads=1)
    (out := tmp_path / "out").mkdir()
    mistralrs(source, "q8_0", kind="MultimodalPlain", write_uqff=str(out / "q8_0.uqff"))
    theirs, original = (match_tensors(*loaded(path))[1] for path in (out, source))
    assert theirs["model.layers.0.experts.up_proj.weight"].encoding == "q8_0"
    for name, tensor in original.items():
        rows = 0, row_count(tensor.shape)
        assert error(theirs[name].values(*rows), tensor.values(*rows)) < 0.007


def test_mistral_rs_opens_our_experts(folder, tmp_path):
    cli("build", folder("qwen3_moe"), "--quant", "q8_0", "--out", out := tmp_path / "out")
    answer = mistralrs(out, messages=HELLO, from_uqff="q8_0-0.uqff")["ids"]
    model = quickthaw.load(out, backend="torch")
    prompt = model.tokenizer.encode(
        "<|im_start|>user\nHello there<|im_end|>\n<|im_start|>assistant\n"
    )
    logits = model.logits(prompt + answer[:-1])[len(prompt) - 1 :]
    assert (logits.max(axis=1) - logits[range(8), answer]).max() < 0.1
