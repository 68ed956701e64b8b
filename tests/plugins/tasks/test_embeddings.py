"""Tests embedding models against transformers and llama.cpp."""

import functools
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quickthaw
from quickthaw import InvalidRequest, QuickthawError
from quickthaw.artifact.origin import Origin
from quickthaw.handlers.sdk import check_architecture
from quickthaw.plugins.build.build import Build
from quickthaw.plugins.build.inputs import Inputs
from support import HELLO, embedding, error, models
from support.embedding import CONTEXT, TEXTS

LONG = "cat, mat. " * 99
each_kind = pytest.mark.parametrize("kind", ["bert", "qwen3"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda kind: embedding.save(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture
def bert(folder, tmp_path):
    """Returns a copy of the BERT checkpoint, which a test may change."""
    return shutil.copytree(folder("bert"), tmp_path / "bert")


@each_kind
@pytest.mark.parametrize("is_gguf", [False, True])
@pytest.mark.parametrize(("backend", "most"), [("torch", 1e-5), ("cpu", 2e-3)])
def test_results_match_transformers(folder, kind, is_gguf, backend, most, tmp_path):
    source = embedding.convert(folder(kind), tmp_path / "m.gguf") if is_gguf else folder(kind)
    model, texts = (
        quickthaw.load(source, quant="none", backend=backend, threads=1),
        [*TEXTS, LONG + "[SEP]", ""],
    )
    together = model.embed(texts, truncate=True)
    assert max(map(error, together, embedding.expected(folder(kind), texts))) < most
    alone = np.stack([model.embed(each, truncate=True) for each in texts])
    assert error(alone, together) <= (0 if backend == "cpu" else most)


@each_kind
def test_the_triton_backend_gives_the_same_results(folder, kind, tmp_path, triton_tolerance):
    texts, converted = TEXTS[::2], embedding.convert(folder(kind), tmp_path / "m.gguf")
    expected = embedding.expected(folder(kind), texts)
    for source, count in ((folder(kind), 2), (converted, 1)):
        model = quickthaw.load(source, quant="none", backend="triton")
        assert error(model.embed(texts[:count]), expected[:count]) < triton_tolerance


def test_word_pieces_are_those_of_llama_cpp(folder, tmp_path):
    if not shutil.which("llama-tokenize"):
        pytest.skip("llama-tokenize is not on PATH")
    path, text = embedding.convert(folder("bert"), tmp_path / "m.gguf"), "\t".join(TEXTS)
    command = ["llama-tokenize", "-m", path, "--ids", "--log-disable", "--stdin"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    ours = quickthaw.load(path).tokenizer.encode(text, add_special_tokens=True)
    assert ours == json.loads(done.stdout)


@each_kind
def test_embedding_architectures_pass_the_conformance_check(folder, kind):
    report = check_architecture.check(str(folder(kind)))
    assert not report.first_failure
    assert {"hidden states", "batched against alone"} <= {each.name for each in report.stages}


@each_kind
def test_the_store_and_an_export_keep_the_pooling(folder, kind, tmp_path, monkeypatch):
    built = quickthaw.load(folder(kind), store=tmp_path / "store")
    vectors = built.embed(TEXTS)
    assert 0 < error(vectors, embedding.expected(folder(kind), TEXTS)) < 0.05
    Build(Inputs(Origin.parse(str(folder(kind)))), None).export(tmp_path / "out", 1)
    monkeypatch.setenv("QUICKTHAW_CACHE", str(tmp_path / "another machine"))
    restored = quickthaw.load(built.artifact, store=tmp_path / "store", wait=False)
    assert restored.cache == "store"
    assert np.array_equal(restored.embed(TEXTS), vectors)
    assert np.array_equal(quickthaw.load(tmp_path / "out").embed(TEXTS), vectors)


@each_kind
def test_threads_and_many_texts_share_a_small_cache(folder, kind):
    model = quickthaw.load(folder(kind), context=40)
    texts = [f"{'cat ' * (index % 9)}{chr(97 + index % 26)}" for index in range(60)]
    with ThreadPoolExecutor(4) as pool:
        shares = list(pool.map(model.embed, [texts[index::4] for index in range(4)]))
    whole = model.embed(texts)
    assert all(np.array_equal(shares[index], whole[index::4]) for index in range(4))


def test_texts_that_are_tokenized_together_give_what_each_gives_alone(bert, monkeypatch):
    settings = {"prompts": {"s2p": "a [SEP] "}}
    folder = embedding.describe(bert, {}, config_sentence_transformers=settings)
    model, batches = quickthaw.load(folder), []
    encode = model.tokenizer.encode_rendered_batch
    monkeypatch.setattr(
        model.tokenizer, "encode_rendered_batch", lambda e: batches.append(e) or encode(e)
    )
    texts = [*TEXTS, "", "[SEP] cat", "\U0001f9ed a", LONG * 20, LONG, "a" + " " * 9000 + "cat"]
    for name, inputs in [(None, [*texts, [5, 6]]), ("s2p", texts)]:
        alone = [model.embed([each], truncate=True, prompt_name=name)[0] for each in inputs]
        assert not batches
        assert np.array_equal(model.embed(inputs * 4, truncate=True, prompt_name=name), alone * 4)
        assert batches
        batches.clear()
    with pytest.raises(InvalidRequest, match="input 20: the text is not valid Unicode"):
        model.embed([LONG] * 20 + ["\udfff", "\ud800"], truncate=True)


def test_each_pooling_mode_gives_its_vector(bert):
    names = ("weightedmean_tokens", "lasttoken", "mean_sqrt_len_tokens", "max_tokens", "cls_token")
    flags = {f"pooling_mode_{name}": True for name in names} | {"pooling_mode_mean_tokens": False}
    embedding.describe(bert, flags, ("Transformer", "Pooling"))
    (rows,) = embedding.hidden_states(bert, TEXTS[:1])
    weights = np.arange(1, len(rows) + 1)
    parts = [rows[0], rows.max(0), rows.sum(0) / len(rows) ** 0.5, weights @ rows / weights.sum()]
    got = quickthaw.load(bert, quant="none").embed(TEXTS[0])
    assert error(got, np.concatenate([*parts, rows[-1]])) < 2e-3


def test_max_seq_length_lower_casing_and_the_default_prompt_apply(folder, tmp_path):
    qwen = embedding.describe(
        shutil.copytree(folder("qwen3"), tmp_path / "qwen"),
        {"pooling_mode_lasttoken": True},
        sentence_bert_config={"max_seq_length": 24, "do_lower_case": True},
        config_sentence_transformers={"prompts": {"q": "Ask: "}, "default_prompt_name": "q"},
    )
    model, seen = quickthaw.load(qwen, quant="none"), [f"ask: {each.lower()}" for each in TEXTS]
    assert model.context == 24
    assert error(model.embed(TEXTS, truncate=True), embedding.expected(qwen, seen, 24)) < 2e-3


def test_only_the_models_own_prompt_has_special_tokens(bert):
    settings = {"prompts": {"s2p": "a [SEP] "}}
    model = quickthaw.load(embedding.describe(bert, {}, config_sentence_transformers=settings))
    ids = model.tokenizer.encode("a [SEP] [ sep ] cat", add_special_tokens=True)
    assert np.array_equal(model.embed("[SEP] cat", prompt_name="s2p"), model.embed(ids))
    with pytest.raises(InvalidRequest, match="not valid Unicode"):
        model.embed("\ud800")
    with pytest.raises(InvalidRequest, match="no prompt named 'query'; use one of s2p"):
        model.embed("a", prompt_name="query")


def test_a_bare_bert_under_old_names_gives_its_mean(bert):
    (rows,) = embedding.hidden_states(bert, TEXTS[:1])

    def age(tensors):
        for name in list(tensors):
            old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[f"bert.{old}"] = tensors.pop(name)

    models.edit_tensors(bert, age)
    (bert / "modules.json").unlink()
    assert error(quickthaw.load(bert, quant="none").embed(TEXTS[0]), rows.mean(0)) < 2e-3


def test_inputs_and_dimensions_are_applied_or_refused(bert):
    model = quickthaw.load(bert)
    whole, ids = model.embed(TEXTS), model.tokenizer.encode(TEXTS[0], add_special_tokens=True)
    assert error(model.embed(TEXTS, dimensions=5), embedding.unit(whole[:, :5])) < 1e-6
    assert np.array_equal(model.embed(np.array(ids)), whole[0])
    assert np.array_equal(model.embed([ids, TEXTS[1]]), whole[:2])
    assert model.embed([]).shape == (0, 64)
    assert np.array_equal(*model.embed([LONG, LONG * 8000], truncate=True))
    assert np.array_equal(*model.embed([[5] * CONTEXT, [5] * CONTEXT + [6]], truncate=True))
    for texts, options, cause in [
        (["a", LONG], {}, "input 1: it has 497 tokens, and the context has 320"),
        (LONG * 8000, {}, "it has over"),
        (" " * 10**7 + "a", {"truncate": True}, "runs of blanks"),
        ([[5] * (CONTEXT + 1)], {}, "321 tokens"),
        ([[]], {}, "empty"),
        ([5, 275], {}, "275 is outside"),
        ([5, "a"], {}, "input 0 is neither"),
        ([None], {}, "input 0 is neither"),
        (b"a", {}, "must be text"),
        ("\ud800", {}, "Unicode"),
        ("a", {"dimensions": 65}, "the model has 64"),
        ("a", {"dimensions": 0}, "positive"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            model.embed(texts, **options)


def test_a_model_either_embeds_or_generates(folder, qwen2):
    for model in map(quickthaw.load, map(folder, ("bert", "qwen3"))):
        for call, prompt in ((model.chat, HELLO), (model.complete, "a"), (model.logits, [1])):
            with pytest.raises(InvalidRequest, match="makes embeddings, and generates no text"):
                call(prompt)
    with pytest.raises(InvalidRequest, match="generates text, and makes no embeddings"):
        quickthaw.load(qwen2).embed("a")


@pytest.mark.parametrize(
    ("files", "config", "name"),
    [
        ({"pooling": {"pooling_mode": "median"}}, {}, "median"),
        ({"pooling": {"pooling_mode_attention": True}}, {}, "pooling_mode_attention"),
        ({"pooling": []}, {}, "malformed"),
        ({"modules": ("Transformer", "Pooling", "Router")}, {}, "models.Router"),
        ({"modules": ("Transformer",)}, {}, "then a Pooling"),
        ({"sentence_bert_config": {"transformer_task": "fill-mask"}}, {}, "fill-mask"),
        ({"sentence_bert_config": {"max_seq_length": -1}}, {}, "max_tokens = -1"),
        ({}, {"position_embedding_type": "relative_key"}, "relative_key"),
        ({}, {"hidden_act": "laplace"}, "laplace"),
        ({}, {"is_decoder": True}, "is_decoder"),
        (
            {},
            {"model_type": "llama", "hidden_act": "silu"},
            "'llama' is not supported for embeddings",
        ),
        ({}, {"model_type": "qwen3", "is_causal": False}, "bidirectional"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(bert, files, config, name):
    embedding.describe(bert, **{"pooling": {}, **files})
    models.edit_json(bert / "config.json", **config)
    with pytest.raises(QuickthawError, match=name):
        quickthaw.load(bert)


def test_a_missing_pooling_and_one_of_a_later_version_are_refused(bert):
    shutil.rmtree(bert / "1_Pooling")
    with pytest.raises(QuickthawError, match=r"1_Pooling/config\.json is in modules\.json but"):
        quickthaw.load(bert)
    (bert / "pooling.json").write_text('{"version": 3}')
    with pytest.raises(QuickthawError, match="version 3"):
        quickthaw.load(bert)


@pytest.mark.parametrize(
    ("kind", "keys", "name"),
    [
        ("bert", {"{}.pooling_type": 4}, "rank"),
        ("bert", {"tokenizer.ggml.model": "rwkv"}, "rwkv"),
        ("bert", {"tokenizer.ggml.seperator_token_id": 999}, "tokenizer cannot be used"),
        ("qwen3", {"{}.attention.causal": False}, "bidirectional"),
    ],
)
def test_a_gguf_that_cannot_be_run_is_refused_by_name(folder, kind, keys, name, tmp_path):
    with pytest.raises(QuickthawError, match=name):
        quickthaw.load(embedding.convert(folder(kind), tmp_path / "m.gguf", keys))
