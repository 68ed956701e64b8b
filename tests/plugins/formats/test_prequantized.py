"""Whole checkpoints that another tool quantized, against transformers on the same weights."""

import json
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file

import quickthaw
from support import cli, error, models
from support.quantizers import awq, bnb4, fp8, gptq, quantize

IDS = list(range(3, 27))
ACT_ORDER = {"bits": 4, "group_size": 64, "desc_act": True}


def projections(writer):
    return lambda module: module.endswith("_proj") and writer


def mixed(module):
    """q, k and v differ, one layer stays dense, and the head does not."""
    if "embed" in module or module.endswith("1.mlp.up_proj"):
        return None
    bits = {"k_proj": 8, "v_proj": 3, "o_proj": 2}.get(module.rpartition(".")[2], 4)
    return partial(gptq, bits=bits, sym=bits == 8, act_order=True)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return models.save(folder, "llama", vocab_size=288, hidden_size=128, intermediate_size=192)


def assert_matches(packed, dense, backends=("torch", "cpu")):
    expected = models.oracle_logits(dense, IDS)
    for backend in backends:
        logits = quickthaw.load(packed, backend=backend).logits(IDS)
        assert error(logits, expected) < (0.025 if backend == "cpu" else 1e-5)


def test_mixed_gptq_with_idle_biases_runs_packed_on_every_backend(llama, tmp_path):
    import torch

    dynamic = {".*k_proj": {"bits": 8}, "+:.*v_proj": {"bits": 3}, "+:.*o_proj": {"bits": 2}}
    packed, dense = quantize(llama, tmp_path, ACT_ORDER | {"dynamic": dynamic}, mixed)
    bias = "model.layers.0.mlp.down_proj.bias"
    models.edit_tensors(packed, lambda tensors: tensors.update({bias: torch.zeros(128)}))
    assert_matches(packed, dense, ["torch", "cpu", "triton"])
    models.edit_tensors(packed, lambda tensors: tensors.update({bias: torch.ones(128)}))
    with pytest.raises(quickthaw.QuickthawError, match=f"unexpected tensor {bias}"):
        quickthaw.load(packed)


def test_codes_are_kept_without_any_settings_and_only_a_large_dense_matrix_is_rounded(tmp_path):
    source = models.save(tmp_path / "source", "llama", vocab_size=1 << 15, hidden_size=128)
    writer = partial(gptq, sym=True, act_order=True)
    packed, dense = quantize(
        source,
        tmp_path,
        {},
        lambda name: not name.endswith("up_proj") and projections(writer)(name),
    )

    def encodings(*flags):
        facts = json.loads(
            cli("inspect", cli("build", packed, *flags).stdout.strip(), "--json").stdout
        )
        names = ("lm_head", "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj")
        return [facts["tensors"][f"{name}.weight"]["encoding"] for name in names]

    assert encodings() == ["q8_0", "bf16", "grouped-4-64-sym-f16"]
    assert encodings("--quant", "none") == ["bf16", "bf16", "grouped-4-64-sym-f16"]
    assert_matches(packed, dense, ["cpu"])


@pytest.mark.parametrize(
    ("writer", "settings"),
    [
        (fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        (partial(bnb4, nested=True), {"quant_method": "bitsandbytes"}),
        (bnb4, {}),
    ],
    ids=["fp8", "nf4", "nf4 with no settings"],
)
def test_fp8_and_nf4_checkpoints_match_transformers(llama, tmp_path, writer, settings):
    assert_matches(*quantize(llama, tmp_path, settings, projections(writer)))


def test_old_awq_with_a_tied_head_and_no_embedding_matches_transformers(tmp_path):
    source = models.save(tmp_path / "source", "qwen2", tie_word_embeddings=True)
    packed, dense = quantize(source, tmp_path, None, projections(partial(awq, gemv=True)))
    settings = {"w_bit": 4, "q_group_size": 64, "version": "GEMV"}
    (packed / "quant_config.json").write_text(json.dumps(settings), "utf-8-sig")
    models.edit_tensors(
        packed, lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")})
    )
    assert_matches(packed, dense)


def test_settings_beside_the_config_count_and_enter_the_key(llama, tmp_path):
    writer = partial(gptq, act_order=True, zeros_as="v2")
    packed, dense = quantize(llama, tmp_path, None, projections(writer))
    with pytest.raises(quickthaw.QuickthawError, match=r"no quantize_config\.json"):
        quickthaw.load(packed)
    (beside := packed / "quantize_config.json").write_text(json.dumps(ACT_ORDER))
    as_v1 = quickthaw.load(packed).artifact
    models.edit_json(beside, format="gptq", checkpoint_format="gptq_v2")
    assert quickthaw.load(packed).artifact != as_v1
    assert_matches(packed, dense)
    models.edit_json(packed / "config.json", quantization_config={"format": "gptq"})
    with pytest.raises(quickthaw.QuickthawError, match="format is 'gptq_v2', but another file"):
        quickthaw.load(packed)


@pytest.mark.parametrize("quant", ["none", "q8_0"])
def test_an_export_opens_again_and_cannot_be_misread(llama, tmp_path, quant):
    packed, dense = quantize(llama, tmp_path, ACT_ORDER, projections(partial(gptq, act_order=True)))
    cli("build", packed, "--quant", quant, "--out", out := tmp_path / "out")
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    entries = load_file(out / f"{quant}-0.uqff")
    assert np.all([entries[name] == 200 for name in entries if name.endswith("proj.weight.format")])
    logits = quickthaw.load(out, backend="torch").logits(IDS)
    assert error(logits, models.oracle_logits(dense, IDS)) < (1e-5 if quant == "none" else 0.03)
