"""An adapter that cannot be applied as it was trained is refused by name."""

import pytest
import torch
from safetensors.torch import load, save_file

import quickthaw
from quickthaw import InvalidRequest, Kernel, QuickthawError, hookimpl
from support import models
from support.adapters import IDS

Q = "base_model.model.model.layers.0.self_attn.q_proj"


def edit_factors(folder, changes):
    """Changes tensors of an adapter. A value of None removes its tensor."""
    file = folder / "adapter_model.safetensors"
    tensors = load(file.read_bytes()) | changes
    save_file({name: each for name, each in tensors.items() if each is not None}, file)


def pair(module, inputs=256, outputs=256):
    shapes = {"A": (4, inputs), "B": (outputs, 4)}
    return {f"base_model.model.{module}.lora_{k}.weight": torch.ones(v) for k, v in shapes.items()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (pair("model.layers.2.mlp.up_proj"), r"layers\.2\.mlp\.up_proj, which the model lacks"),
        (pair("lm_head", outputs=288), r"lm_head make \[288, 256\], and not \[275, 256\]"),
        (pair("model.embed_tokens", 256, 275), "embed_tokens, which --lora cannot adapt"),
        (pair("model.layers.0.mlp.experts.0.up_proj"), "leaves the experts as they are"),
        ({f"{Q}.lora_B.weight": None}, r"no pair of float matrices for .*q_proj"),
        ({f"{Q}.lora_B.weight": torch.ones(256, 5)}, "no pair of float matrices"),
        ({f"{Q}.lora_B.weight": torch.ones(256, 4, dtype=torch.int8)}, "B.weight I8"),
        ({f"{Q}.lora_B.weight": torch.full((256, 4), torch.nan)}, "q_proj.lora_B .* non-finite"),
        ({f"{Q}.lora_B.bias": torch.ones(256)}, "which is a bias.*--adapter"),
        ({f"{Q}.base_layer.bias": torch.ones(256)}, "which is a bias"),
        ({"base_model.model.model.norm.weight": torch.ones(256)}, "modules_to_save.*--adapter"),
    ],
)
def test_tensors_that_do_not_fit(qwen2, adapter, changes, message):
    edit_factors(adapter, changes)
    with pytest.raises(QuickthawError, match=message):
        quickthaw.load(qwen2).load_lora(adapter)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora = True"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices, but no rows"),
        ({"r": 8}, "has rank 4, not 8"),
        ({"lora_alpha": float("inf")}, "alpha"),
    ],
)
def test_settings_that_do_not_fit(qwen2, adapter, settings, message):
    models.edit_json(adapter / "adapter_config.json", **settings)
    with pytest.raises(QuickthawError, match=message):
        quickthaw.load(qwen2).load_lora(adapter)


@pytest.mark.parametrize(
    ("ids", "width", "message"),
    [
        ([275], 256, "adds the token 275 to a vocabulary of 275; .*--adapter"),
        (list(range(257)), 256, "257 trained tokens, and --lora takes 256; .*--adapter"),
        ([3], 64, "not rows of the model's"),
    ],
)
def test_trained_tokens_that_do_not_fit(qwen2, adapter, ids, width, message):
    name = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"
    edit_factors(adapter, {name: torch.ones(len(ids), width)})
    models.edit_json(adapter / "adapter_config.json", trainable_token_indices=ids)
    with pytest.raises(QuickthawError, match=message):
        quickthaw.load(qwen2).load_lora(adapter)


@pytest.mark.parametrize("quant", ["none", "q4_0"])
def test_a_saved_copy_of_the_head_must_be_the_bases(qwen2, adapter, quant):
    model = quickthaw.load(qwen2, quant=quant)
    head = load((qwen2 / "model.safetensors").read_bytes())["lm_head.weight"]
    name = "base_model.model.lm_head.base_layer.weight"
    edit_factors(adapter, pair("lm_head", outputs=275) | {name: head})
    assert model.load_lora(adapter).size
    head[[270, 271]] = head.mean(0)  # as trainers initialize new tokens
    edit_factors(adapter, {name: head})
    with pytest.raises(QuickthawError, match=r"differs from the model's in 2 tokens; .*--adapter"):
        model.load_lora(adapter)


def test_the_tokenizer_saved_with_an_adapter_must_agree_with_the_models(qwen2, adapter):
    from transformers import PreTrainedTokenizerFast

    model = quickthaw.load(qwen2)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(qwen2)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(adapter)
    assert model.load_lora(adapter).size

    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(QuickthawError, match=r"another chat template; .* --chat-template"):
        model.load_lora(adapter)
    template = adapter / "chat_template.jinja"
    assert quickthaw.load(qwen2, chat_template=template).load_lora(adapter).size

    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(adapter)
    with pytest.raises(QuickthawError, match=r"ends answers with '<\|endoftext\|>'"):
        model.load_lora(adapter)

    tokenizer.add_tokens(["<sql>"])
    tokenizer.save_pretrained(adapter)
    with pytest.raises(QuickthawError, match=r"added token '<sql>'; .* --tokenizer"):
        model.load_lora(adapter)
    assert quickthaw.load(qwen2, tokenizer=adapter).load_lora(adapter).size


def test_a_plugins_kernel_for_linear_cannot_apply_one(qwen2, adapter, plugin):
    class Plain(Kernel):
        op = "linear"

        def __call__(self, x, weight, bias=None):
            return x @ weight.T + (0 if bias is None else bias)

        @hookimpl
        def quickthaw_kernels(self):
            return {"plain": self}

    plugin(Plain())
    with pytest.raises(QuickthawError, match=r"_proj, which the plugin's op .* reads"):
        quickthaw.load(qwen2, use={"kernel": "plain"}).load_lora(adapter)


def test_a_backend_without_adapters_says_so(qwen2, adapter, monkeypatch):
    model = quickthaw.load(qwen2, backend="cpu")
    monkeypatch.setattr(model.runtime, "runner", object())
    with pytest.raises(QuickthawError, match="the cpu backend cannot apply"):
        model.load_lora(adapter)


def test_one_that_outgrows_the_memory_is_not_downloaded(qwen2, adapter, monkeypatch):
    model = quickthaw.load(qwen2)
    monkeypatch.setattr(model.runtime, "spare_bytes", 1000)
    monkeypatch.setattr("quickthaw.plugins.lora.restore.Download", pytest.fail)
    with pytest.raises(QuickthawError, match="give it more memory"):
        model.load_lora(adapter)


def test_only_the_models_own_loaded_adapter_is_taken(qwen2, adapter):
    model, other = quickthaw.load(qwen2), quickthaw.load(qwen2)
    for lora in (other.load_lora(adapter), str(adapter), ""):
        with pytest.raises(InvalidRequest, match="not from this model's load_lora"):
            model.complete(IDS, lora=lora)
    with pytest.raises(InvalidRequest, match="lora"):
        list(model.run("generate", {"prompts": [IDS], "options": {"lora": str(adapter)}}))
