"""Gives a tiny Qwen3.5 a multi-token prediction head, made from transformers' modules.

transformers has no such head. This one follows vLLM's qwen3_5_mtp.py and llama.cpp's qwen35.cpp.
"""

import shutil
from copy import deepcopy

import gguf
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from . import families, models

_NEXTN = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


def _head(folder):
    """Returns a model of one layer of attention, with the head's other modules beside that."""
    config = deepcopy(AutoConfig.from_pretrained(folder).get_text_config())
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    head, width = AutoModel.from_config(config).float().eval(), config.hidden_size
    head.fc = torch.nn.Linear(2 * width, width, bias=False)
    head.pre_fc_norm_embedding, head.pre_fc_norm_hidden = deepcopy(head.norm), deepcopy(head.norm)
    del head.embed_tokens
    return head


def add_head(folder):
    """Adds a head that is often right, by letting both it and the model go by the last token."""
    torch.manual_seed(1)
    head = _head(folder)
    for parameter in head.parameters():
        if parameter.ndim == 1:
            parameter.data.normal_(0, 0.1)
    width = len(head.fc.weight)
    head.fc.weight.data += 4 * torch.eye(width, 2 * width)

    def edit(tensors):
        own = {f"mtp.{name}": each for name, each in head.state_dict().items()}
        (embedding,) = (each for name, each in tensors.items() if "embed_tokens" in name)
        (norm,) = (each for name, each in tensors.items() if name.endswith("model.norm.weight"))
        if "lm_head.weight" in tensors:  # tied, such a model would only repeat its last token
            embedding *= 100
            tensors["lm_head.weight"] *= 10
        own["mtp.norm.weight"] += norm
        tensors |= own

    models.edit_tensors(folder, edit)
    return folder


def oracle(folder):
    """Returns a function that gives the head's logits after some tokens and any draft tokens.

    The head sees the model's hidden states from the position `first` on.
    """
    model, head = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), _head(folder)
    stored = load_file(folder / "model.safetensors")
    head.load_state_dict({n[4:]: each for n, each in stored.items() if n.startswith("mtp.")})

    def run(hidden, following):
        embedded = head.pre_fc_norm_embedding(model.model.embed_tokens(torch.tensor([following])))
        both = torch.cat([embedded, head.pre_fc_norm_hidden(hidden)], dim=-1)
        return head(inputs_embeds=head.fc(both), use_cache=False).last_hidden_state[:, -1:]

    @torch.no_grad()
    def logits(tokens, draft=(), first=0):
        hidden = model.model(torch.tensor([tokens[:-1]])).last_hidden_state[:, first:]
        for count in range(len(draft) + 1):
            last = run(hidden, [*tokens[first + 1 :], *draft[:count]])
            hidden = torch.cat([hidden, last], dim=1)
        return model.lm_head(last)[0, 0].numpy()

    return logits


def to_gguf_file(folder, path, scratch):
    """Converts a model as llama.cpp does, which stores the head as one more block."""
    layers = AutoConfig.from_pretrained(folder).num_hidden_layers
    head = {}

    def take_head(tensors):
        head.update({n[4:]: tensors.pop(n).numpy() for n in list(tensors) if n.startswith("mtp.")})

    def edit(keys, tensors):
        keys |= {"{}.block_count": layers + 1, "{}.nextn_predict_layers": 1}
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, layers + 1)
        for name, array in head.items():
            own = _NEXTN.get(name.removesuffix(".weight"))
            in_model = name.replace("layers.0", f"model.layers.{layers}")
            name = (
                f"blk.{layers}.nextn.{own}.weight" if own else names.get_name(in_model, [".weight"])
            )
            tensors[name] = array + 1 if array.ndim == 1 else array

    models.edit_tensors(copy := shutil.copytree(folder, scratch), take_head)
    return families.to_gguf_file(copy, path, edit=edit)
