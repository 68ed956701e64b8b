"""Tests the sequence-classification heads of encoders and decoders against transformers."""

import json

import pytest

import quickthaw
from quickthaw.engine.tracing import trace_model
from quickthaw.handlers.sdk import check_architecture
from support import configs, encoders, error

_ENCODERS = ("bert", "distilbert", "modernbert", "mpnet", "nomic_bert", "roberta", "xlm-roberta")
_DECODERS = ("llama", "qwen3", "gemma3_text", "qwen3_5_text")
_MORE_DECODERS = (
    "glm4",
    "ministral3",
    "mistral",
    "mixtral",
    "olmo3",
    "phi3",
    "qwen2",
    "qwen3_moe",
    "smollm3",
)
_MEAN = {"classifier_pooling": "mean", "classifier_bias": True, "norm_bias": True}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        *((each, {}) for each in _ENCODERS + _DECODERS),
        ("modernbert", _MEAN),
        *(pytest.param(each, {}, marks=pytest.mark.slow) for each in _MORE_DECODERS),
    ],
)
def test_a_classifiers_logits_match_transformers(family, keys, tmp_path):
    network = encoders.save(tmp_path, family, **configs.FAMILIES[family], **keys, num_labels=3)
    expected = encoders.their_logits(network)
    for backend, most in (("torch", 1e-4), ("cpu", 4e-3)):
        model = quickthaw.load(tmp_path, quant="none", backend=backend, threads=1, wait=False)
        assert error(encoders.our_logits(model), expected) < most
    with pytest.raises(quickthaw.InvalidRequest, match="makes no embeddings"):
        model.embed("a")


@pytest.mark.parametrize("family", ["mpnet", pytest.param("nomic_bert", marks=pytest.mark.slow)])
def test_the_triton_backend_gives_the_same_logits(family, tmp_path, triton_tolerance):
    keys = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    network = encoders.save(tmp_path, family, **configs.FAMILIES[family] | keys)
    sequences = [encoders.SEQUENCES[-1][:140]]  # longer than the reach of MPNet's position bias
    got = encoders.our_logits(quickthaw.load(tmp_path, quant="none", backend="triton"), sequences)
    assert error(got, encoders.their_logits(network, sequences)) < triton_tolerance


@pytest.mark.parametrize("family", _ENCODERS)
def test_a_masked_lm_embeds_without_its_head(family, tmp_path):
    import torch

    network = encoders.save(tmp_path, family, "AutoModelForMaskedLM", **configs.FAMILIES[family])
    ids, model = encoders.SEQUENCES[2], quickthaw.load(tmp_path, quant="none", threads=1)
    expected = network.base_model(torch.tensor([ids])).last_hidden_state[0].mean(0).numpy()
    assert error(model.embed(ids), expected) < 4e-3


def test_a_model_whose_positions_skip_padding_passes_the_conformance_check(tmp_path):
    encoders.save(tmp_path, "mpnet", **configs.FAMILIES["mpnet"])
    assert not check_architecture.check(str(tmp_path)).first_failure


def _classifier(model_type, **keys):
    config = {"model_type": model_type, "architectures": ["AnyForSequenceClassification"]}
    return trace_model({"config.json": json.dumps(encoders.SHAPE | config | keys)})[0].classifier


_SIGMOID = "torch.nn.modules.activation.Sigmoid"
_TWO = ["LABEL_0", "LABEL_1"]


@pytest.mark.parametrize("model_type", ["bert", "llama"])
@pytest.mark.parametrize(
    ("keys", "labels", "activation"),
    [
        ({}, _TWO, "softmax"),
        ({"id2label": {"1": "good", "0": "bad"}}, ["bad", "good"], "softmax"),
        ({"num_labels": 1}, ["LABEL_0"], "sigmoid"),
        ({"num_labels": 1, "problem_type": "regression"}, ["LABEL_0"], "identity"),
        ({"problem_type": "multi_label_classification"}, _TWO, "sigmoid"),
        ({"sentence_transformers": {"activation_fn": _SIGMOID}}, _TWO, "sigmoid"),
        ({"sbert_ce_default_activation_function": _SIGMOID}, _TWO, "sigmoid"),
    ],
)
def test_the_config_gives_the_labels_and_the_activation(model_type, keys, labels, activation):
    assert _classifier(model_type, **keys)[:2] == (labels, activation)


@pytest.mark.parametrize("model_type", ["bert", "llama"])
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ({"problem_type": "ranking"}, "problem_type is 'ranking'"),
        ({"id2label": {"1": "a", "2": "b"}}, "keys of id2label"),
        ({"num_labels": 10**9}, "num_labels"),
    ],
)
def test_a_head_that_cannot_be_run_is_refused_by_name(model_type, keys, cause):
    with pytest.raises(quickthaw.QuickthawError, match=cause):
        _classifier(model_type, **keys)
