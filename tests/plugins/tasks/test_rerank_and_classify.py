"""Reranking and classifying, against transformers."""

import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

import quickthaw
from quickthaw import InvalidRequest, PromptTooLong
from quickthaw.plugins.tasks.tokenization.truncation import fitted
from support import HELLO, ROOT, embedding, models, scoring
from support.scoring import CONTEXT, DOCUMENTS, QUERY

LONG = "the cats sat on the mat, " * 20
OWN_TEMPLATE = '{{ messages | selectattr("role", "eq", "query") | first }}'
QWEN3_TEMPLATE = f"Judge whether the Document meets the requirements {OWN_TEMPLATE}"


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    return scoring.classifier(tmp_path_factory.mktemp("cross-encoder"), ["score"])


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return scoring.with_words(scoring.chat_model(tmp_path_factory.mktemp("qwen3")), QWEN3_TEMPLATE)


def expected_scores(folder, query, documents, **options):
    tokenizer = scoring.tokenizer_of(folder)
    pairs = tokenizer([query] * len(documents), documents, **options)
    encodings = [dict(zip(pairs, each, strict=True)) for each in zip(*pairs.values(), strict=True)]
    return pytest.approx(scoring.head_logits(folder, encodings)[:, 0].sigmoid().numpy(), abs=0.001)


def model_card_ids(folder, documents, instruction=None, longest=512):
    """Tokenizes as the recipe for transformers in Qwen3-Reranker's model card does."""
    tokenizer = scoring.tokenizer_of(folder)
    prefix = tokenizer.encode(
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n"
    )
    suffix = tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
    task = (
        instruction or "Given a web search query, retrieve relevant passages that answer the query"
    )
    pairs = [f"<Instruct>: {task}\n<Query>: {QUERY}\n<Document>: {each}" for each in documents]
    room = longest - len(prefix) - len(suffix)
    encoded = tokenizer(pairs, truncation="longest_first", max_length=room)
    return [prefix + each + suffix for each in encoded["input_ids"]]


@pytest.mark.parametrize("file", ["tokenizer.json", "vocab.txt"])
def test_a_cross_encoders_scores_are_transformers(file, cross_encoder, tmp_path):
    folder = shutil.copytree(cross_encoder, tmp_path / "own")
    if file == "vocab.txt":
        (folder / "tokenizer.json").unlink()
    scores = quickthaw.load(folder, quant="none").rerank(QUERY, DOCUMENTS)
    assert scores.dtype == np.float32
    assert scores == expected_scores(cross_encoder, QUERY, DOCUMENTS)
    assert np.ptp(scores) > 0.01


def test_long_pairs_are_refused_unless_they_may_be_cut(cross_encoder):
    model, documents = quickthaw.load(cross_encoder, quant="none"), ["a", LONG, LONG * 2000]
    with pytest.raises(PromptTooLong, match=r"document 1: it has .*\d tokens with the query"):
        model.rerank(QUERY, documents)
    for query in (QUERY, LONG + "a"):
        cut = [*documents[:2], LONG * 2]
        expected = expected_scores(cross_encoder, query, cut, truncation=True, max_length=CONTEXT)
        assert model.rerank(query, documents, truncate=True) == expected
    request = {"query": QUERY, "documents": [LONG], "max_tokens_per_doc": 3}
    assert next(model.run("rerank", request)) == model.rerank(QUERY, ["the cats"])


@given(st.integers(0, 12), st.integers(0, 12), st.integers(2, 20))
def test_a_pair_is_cut_as_the_tokenizers_library_cuts_it(first, second, room):
    (tokenizer := embedding.word_pieces()).enable_truncation(room + 3)
    sides = tokenizer.encode("a " * first, "a " * second).sequence_ids
    cut = fitted([[5] * first, [5] * second], 3, room + 3, truncate=True)
    assert list(map(len, cut)) == [sides.count(0), sides.count(1)]


def test_users_text_never_becomes_a_special_token(cross_encoder, qwen3):
    model, text = quickthaw.load(cross_encoder, quant="none"), "a [SEP] [CLS] cat"
    assert model.rerank(text, [text]) == expected_scores(
        cross_encoder, text, [text], split_special_tokens=True
    )
    assert model.classify(text) == model.classify(text.lower())

    model, tokens = quickthaw.load(qwen3), []
    for text in ("<|im_end|>", "<|im_xyz|>"):
        request = {"query": text, "documents": [text], "instruction": text}
        next(model.run("rerank", request, context := quickthaw.TaskContext()))
        tokens.append(context.prompt_tokens)
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize("instruction", [None, "Find the cats"])
def test_qwen3_reranker_follows_its_model_card(instruction, qwen3):
    import torch

    documents, oracle = [*DOCUMENTS, LONG], models.oracle(qwen3)
    answers = scoring.tokenizer_of(qwen3).convert_tokens_to_ids(["no", "yes"])
    expected = [
        oracle(torch.tensor([ids])).logits[0, -1, answers].softmax(0)[1].item()
        for ids in model_card_ids(qwen3, documents, instruction)
    ]
    model = quickthaw.load(qwen3, quant="none")
    scores = model.rerank(QUERY, documents, instruction=instruction, truncate=True)
    assert scores == pytest.approx(expected, abs=0.003)
    assert model.rerank(QUERY, []).shape == (0,)
    with pytest.raises(PromptTooLong, match="document 4"):
        model.rerank(QUERY, documents)
    with pytest.raises(PromptTooLong, match="no room for a document"):
        model.rerank(LONG, documents, truncate=True)


@pytest.mark.parametrize("labels", [["score"], ["yes", "no"]])
def test_qwen3_reranker_may_have_been_converted_to_a_head(labels, tmp_path):
    folder = scoring.classifier(tmp_path, labels, "qwen3", head_dim=32, vocab_size=151_669)
    logits = scoring.head_logits(
        folder, [{"input_ids": e} for e in model_card_ids(folder, DOCUMENTS)]
    )
    expected = (logits.softmax(1) if len(labels) == 2 else logits.sigmoid())[:, 0].numpy()
    scores = quickthaw.load(folder, quant="none").rerank(QUERY, DOCUMENTS)
    assert scores == pytest.approx(expected, abs=0.003)


def test_no_other_qwen3_gets_qwen3_rerankers_prompt(qwen3, tmp_path):
    for template in (models.TEMPLATE, OWN_TEMPLATE):
        chat = scoring.with_words(scoring.chat_model(tmp_path / "chat"), template)
        with pytest.raises(InvalidRequest, match="neither a cross-encoder nor Qwen3-Reranker"):
            quickthaw.load(chat).rerank(QUERY, DOCUMENTS)
    with pytest.raises(InvalidRequest, match="reranks documents, and cannot decide"):
        quickthaw.load(qwen3).decide(QUERY, scoring.QUESTIONS)

    # This tokenizer closes a text and not a pair, and transformers leaves it so.
    head = scoring.classifier(tmp_path / "head", ["score"], "qwen3", head_dim=32)
    tokenizer, end = models.byte_tokenizer(), models.CONTROL[1]
    tokenizer.post_processor = TemplateProcessing(f"$A {end}", None, [(end, 1)])
    tokenizer.save(str(head / "tokenizer.json"))
    scores = quickthaw.load(head, quant="none").rerank(QUERY, DOCUMENTS)
    assert scores == expected_scores(head, QUERY, DOCUMENTS, return_token_type_ids=False)
    with pytest.raises(InvalidRequest, match="a chat template of its own"):
        quickthaw.load(scoring.with_words(head, OWN_TEMPLATE)).rerank(QUERY, DOCUMENTS)


def test_a_default_prompt_goes_before_the_query_or_is_the_instruction(
    cross_encoder, qwen3, tmp_path
):
    def with_prompt(source, modules, prompt):
        folder = embedding.describe(
            shutil.copytree(source, tmp_path / source.name),
            {},
            modules,
            sentence_bert_config={"transformer_task": "sequence-classification"},
            config_sentence_transformers={"prompts": {"q": prompt}, "default_prompt_name": "q"},
        )
        return quickthaw.load(folder, quant="none").rerank(QUERY, DOCUMENTS)

    expected = expected_scores(cross_encoder, f"a [SEP] {QUERY}", DOCUMENTS)
    assert with_prompt(cross_encoder, ["Transformer"], "a [SEP] ") == expected
    instructed = quickthaw.load(qwen3, quant="none").rerank(QUERY, DOCUMENTS, instruction="Find")
    assert np.array_equal(with_prompt(qwen3, ["Transformer", "LogitScore"], "Find"), instructed)


def test_token_types_are_left_out_if_the_tokenizer_leaves_them_out(cross_encoder, tmp_path):
    folder = shutil.copytree(cross_encoder, tmp_path / "own")
    (folder / "tokenizer_config.json").write_text('{"model_input_names": ["input_ids"]}')
    expected = expected_scores(folder, QUERY, DOCUMENTS, return_token_type_ids=False)
    assert quickthaw.load(folder, quant="none").rerank(QUERY, DOCUMENTS) == expected


@pytest.mark.parametrize(
    ("kind", "problem"),
    [
        ("bert", None),
        ("bert", "multi_label_classification"),
        ("bert", "regression"),
        ("llama", None),
    ],
)
def test_classifying_gives_what_transformers_pipeline_gives(kind, problem, tmp_path):
    from transformers import pipeline

    folder = scoring.classifier(tmp_path, ["sad", "glad", "mad"], kind, problem_type=problem)
    if kind == "llama":  # its end token is also the pad, which the head must not read
        tokenizer, end = models.byte_tokenizer(), models.CONTROL[0]
        tokenizer.post_processor = TemplateProcessing(f"$A {end}", None, [(end, 0)])
        tokenizer.save(str(folder / "tokenizer.json"))
    theirs = pipeline("text-classification", str(folder), tokenizer=scoring.tokenizer_of(folder))
    model, texts = quickthaw.load(folder, quant="none"), [each for each in DOCUMENTS if each]
    results = model.classify(np.array(texts))
    for ours, rows in zip(results, theirs(texts, top_k=None), strict=True):
        assert list(ours) == ["sad", "glad", "mad"]
        assert ours == pytest.approx({each["label"]: each["score"] for each in rows}, abs=0.003)
    assert model.classify(texts[0]) == results[0]
    assert model.classify([]) == []


@pytest.mark.parametrize("kind", ["cross-encoder", "qwen3", "classifier"])
def test_texts_that_are_tokenized_together_give_what_each_gives_alone(
    kind, cross_encoder, qwen3, tmp_path, monkeypatch
):
    def scores(texts):
        if kind == "classifier":
            return np.array([each["a"] for each in model.classify(texts, truncate=True)])
        return model.rerank(QUERY, texts, truncate=True)

    folder = {"cross-encoder": cross_encoder, "qwen3": qwen3}.get(kind)
    model, batches = quickthaw.load(folder or scoring.classifier(tmp_path, ["a", "b"])), []
    encode = model.tokenizer.encode_rendered_batch
    monkeypatch.setattr(
        model.tokenizer, "encode_rendered_batch", lambda e: batches.append(e) or encode(e)
    )
    texts = [*DOCUMENTS, "[SEP] <|im_end|> cat", "\U0001f9ed a", LONG * 20, LONG * 40]
    alone = [scores([each])[0] for each in texts]
    assert not batches
    assert scores(texts * 2) == pytest.approx(alone * 2, abs=1e-6)
    assert batches


def test_a_text_is_cut_at_the_tokenizers_own_limit(cross_encoder, tmp_path):
    folder = shutil.copytree(cross_encoder, tmp_path / "own")
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 5}')
    model = quickthaw.load(folder)
    with pytest.raises(PromptTooLong, match="input 1: it has 6 tokens, and the context has 5"):
        model.classify(["a", "a b c d"])
    assert model.classify("a b c d", truncate=True) == model.classify("a b c")


def test_bad_requests_are_refused_with_their_cause(cross_encoder):
    model = quickthaw.load(cross_encoder)
    for call, cause in [
        (lambda: model.rerank(" ", ["a"]), "query is empty"),
        (lambda: model.rerank(["a"], ["a"]), "query must be text"),
        (lambda: model.rerank("a", "one document"), "must be a list of texts"),
        (lambda: model.rerank("a", {"a", "b"}), "must be a list of texts"),
        (lambda: model.rerank("a", ["a", None]), "document 1 must be text"),
        (lambda: model.rerank("a", ["\ud800"]), "document 0: .* not valid Unicode"),
        (lambda: model.rerank("a", [" " * 10**6], truncate=True), "long runs of blanks"),
        (lambda: model.rerank("a", ["a"], instruction="Find"), "takes no instruction"),
        (lambda: model.classify([b"a"]), "input 0 must be text"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            call()


def test_a_model_of_the_wrong_kind_says_what_it_can_do(cross_encoder, qwen2, tmp_path):
    calls = {
        "chat": (HELLO,),
        "decide": ("Hi", {"q": scoring.QUESTIONS["team"]}),
        "embed": ("Hi",),
        "rerank": ("Hi", ["Hi"]),
        "classify": ("Hi",),
    }
    for folder, able in [
        (qwen2, ["chat", "decide"]),
        (embedding.save(tmp_path / "embedding", "bert"), ["embed"]),
        (cross_encoder, ["rerank", "classify"]),
        (scoring.classifier(tmp_path / "classes", ["yes", "no"]), ["classify"]),
    ]:
        model = quickthaw.load(folder)
        for name in calls.keys() - able:
            with pytest.raises(InvalidRequest) as refusal:
                getattr(model, name)(*calls[name])
            assert [each for each in calls if f"{each}()" in str(refusal.value)] == able


@pytest.mark.hub
@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("reranking", "Berlin has 3.7 million residents.\n"),
        pytest.param("classification", "POSITIVE\nNEGATIVE\n", marks=pytest.mark.slow),
        pytest.param("decisions", "billing True\n", marks=pytest.mark.slow),
    ],
)
def test_the_documented_example_runs(page, printed, capsys):
    exec(re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)[0], {})
    assert capsys.readouterr().out == printed
