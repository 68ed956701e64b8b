"""Tests `--draft mtp`: the head's logits against torch, its artifact, and unchanged answers."""

import functools
import json
import random
import shutil
import weakref

import pytest

import quickthaw
from quickthaw import QuickthawError
from quickthaw.artifact.manifest import Manifest
from quickthaw.config import store as open_store
from quickthaw.handlers.sdk import tiny
from quickthaw.plugins.decoding import draft_proposer
from support import cli, drafts, error, families, models, mtp, remote, seeing
from support.drafts import draft_model

PROMPT = random.Random(0).choices(range(3, 259), k=25)
OPTIONS = {"max_tokens": 60, "ignore_eos": True, "temperature": 2, "seed": 1, "logprobs": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @functools.cache
    def save(kind):
        place = tmp_path_factory.mktemp("model")
        if kind in seeing.QWEN3_TEXTS:
            return mtp.add_head(seeing.save(place, kind))
        family = "qwen3_5_moe" if kind == "moe" else "qwen3_5"
        return mtp.add_head(families.save(place, family, tie_word_embeddings=kind == "tied"))

    return save


@pytest.fixture
def always_drafting(monkeypatch):
    for name in ("_CHANCE_TO_KEEP", "_CHANCE_TO_ADD"):
        monkeypatch.setattr(draft_proposer, name, 0)


def loaded(source, draft="mtp", **settings):
    return drafts.loaded(source, draft, **settings)


def record_guesses(model):
    """Returns a list that gets the tokens, the draft so far and the logits of each head's guess."""
    guesses, runner = [], draft_model(model).runner
    follow, extend = runner.follow, runner.extend

    def following(sequence, tokens, most):
        if (logits := follow(sequence, tokens, most)) is not None:
            guesses.append((list(tokens), [], logits.copy()))
        return logits

    def extending(sequence, token):
        tokens, draft, _ = guesses[-1]
        guesses.append((tokens, [*draft, token], (logits := extend(sequence, token)).copy()))
        return logits

    runner.follow, runner.extend = following, extending
    return guesses


def check_guesses(guesses, folder, most, first=0):
    """Checks some of the guesses, from all along the answer and both early and late in a draft."""
    oracle, early = mtp.oracle(folder), [each for each in guesses if len(each[1]) < 3]
    chosen = early[:: max(1, len(early) // 15 * 3 + 1)] + early[-3:]
    assert {len(draft) for _, draft, _ in chosen} == {0, 1, 2}
    for tokens, draft, logits in chosen:
        assert error(logits, oracle(tokens, draft, first)) < most


@pytest.mark.parametrize(
    ("kind", "backend", "most"),
    [
        ("dense", "cpu", 2e-3),
        ("tied", "torch", 2e-5),
        ("moe", "torch", 2e-5),
        ("qwen3_5", "torch", 2e-5),
        ("qwen3_5_moe", "torch", 2e-5),
    ],
)
def test_the_heads_logits_match_torch_through_chunks_and_rejections(
    folder, always_drafting, kind, backend, most
):
    model = loaded(folder(kind), backend=backend, quant="none")
    guesses = record_guesses(model)
    model.complete(PROMPT * 11, **OPTIONS | {"max_tokens": 20, "temperature": 5})
    check_guesses(guesses, folder(kind), most)


def test_a_gguf_files_head_matches_torch(folder, always_drafting, tmp_path):
    path = mtp.to_gguf_file(folder("dense"), tmp_path / "model.gguf", tmp_path / "copy")
    guesses = record_guesses(model := loaded(path, quant="none"))
    model.complete(PROMPT, **OPTIONS | {"max_tokens": 8})
    check_guesses(guesses, folder("dense"), 2e-3)


def smallest(place):
    shape = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 32, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 1, "num_key_value_heads": 1, "tie_word_embeddings": False}
    shape |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    shape |= {"layer_types": ["linear_attention", "full_attention"]}
    return mtp.add_head(families.save(place, "qwen3_5", **shape))


def test_the_head_runs_on_triton(always_drafting, tmp_path):
    pytest.importorskip("triton")
    folder = smallest(tmp_path)
    options = OPTIONS | {"max_tokens": 6, "logprobs": None}
    expected = loaded(folder, None, quant="none").complete([5, 6, 7], **options)
    guesses = record_guesses(model := loaded(folder, backend="triton", quant="none"))
    assert model.complete([5, 6, 7], **options).token_ids == expected.token_ids
    check_guesses(guesses, folder, 1e-4)


def test_a_pinned_restore_leaves_the_head_nothing_to_share(tmp_path, monkeypatch, request):
    pytest.importorskip("triton")
    from support import cuda

    request.addfinalizer(cuda.forget)
    cuda.install(monkeypatch, [90])
    monkeypatch.setenv("QUICKTHAW_PINNED_RESTORE", "on")
    with pytest.raises(QuickthawError, match=r"no copy of .*; unset QUICKTHAW_PINNED_RESTORE"):
        loaded(folder := smallest(tmp_path), backend="triton")
    monkeypatch.delenv("QUICKTHAW_PINNED_RESTORE")
    assert draft_model(loaded(folder, backend="triton")).runner


def test_dropping_a_model_frees_it_and_its_head_at_once(folder):
    with drafts.without_collector():
        model = loaded(folder("dense"))
        model.complete(PROMPT, **OPTIONS | {"max_tokens": 8})
        held = [*map(weakref.ref, (drafts.weights_of(model), draft_model(model).runner))]
        del model
        assert [each() is None for each in held] == [True, True]


def test_a_next_turn_continues_the_heads_cache_but_another_salt_does_not(folder, always_drafting):
    model, few = loaded(folder("dense"), quant="none"), OPTIONS | {"max_tokens": 8}
    again = [*PROMPT * 4, *model.complete(PROMPT * 4, **few).token_ids, 9, 10]
    guesses = record_guesses(model)
    assert model.complete(again, **few).cached_tokens >= 64
    check_guesses(guesses, folder("dense"), 2e-3)

    def as_another(**options):
        context = quickthaw.TaskContext(cache_salt="another")
        return model.task("generate").stream(again, few | options, context).finish()

    as_another(speculate=False)  # now the model has cached the prompt, and the head has not
    guesses.clear()
    cached = as_another().cached_tokens
    assert cached >= 64
    check_guesses(guesses, folder("dense"), 2e-3, first=cached)


def test_the_head_starts_after_the_first_token_and_sees_only_later_ones(folder, always_drafting):
    model = quickthaw.load(folder("dense"), draft="mtp", backend="cpu", quant="none")
    stream = model.stream(PROMPT, **OPTIONS | {"max_tokens": 12})
    next(stream.deltas)
    assert not draft_model(model).has_started
    model.wait_for_draft()
    guesses = record_guesses(model)
    stream.finish()
    check_guesses(guesses, folder("dense"), 2e-3, first=len(guesses[0][0]) - 2)


@pytest.mark.parametrize("kind", ["dense", "moe"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_the_head_saves_steps_and_changes_no_token_or_logprob(folder, kind, temperature):
    options = OPTIONS | {"temperature": temperature, "presence_penalty": 2}
    expected = loaded(folder(kind), None, quant="q4_k_m").complete(PROMPT, **options)
    model, steps = loaded(folder(kind), quant="q4_k_m"), []
    run = model.runtime.runner.run
    model.runtime.runner.run = lambda step: steps.append(step) or run(step)
    answer = model.complete(PROMPT, **options)
    assert (answer.token_ids, answer.logprobs) == (expected.token_ids, expected.logprobs)
    assert len(steps) < 50


@pytest.mark.parametrize("count", [2, 6])
def test_answers_that_share_steps_and_a_full_cache_stay_the_same(
    folder, always_drafting, count, monkeypatch
):
    monkeypatch.setattr("quickthaw.restore.budget._CACHED_CONTEXTS", 2)
    prompts, plain = [PROMPT[n:] for n in range(count)], loaded(folder("dense"), None)
    expected = [plain.complete(each, **OPTIONS).logprobs for each in prompts]
    model = loaded(folder("dense"), context=96)
    draft_model(model).runner._pages.pages = 2  # less than one answer needs
    guesses, streams = record_guesses(model), [model.stream(each, **OPTIONS) for each in prompts]
    for stream in streams * 60:
        next(stream, None)
    assert [each.finish().logprobs for each in streams] == expected
    assert guesses
    model.wait_for_draft()


def test_the_head_drafts_after_an_image(folder, always_drafting):
    chat, options = seeing.chat(seeing.noise(90, 90)), OPTIONS | {"max_tokens": 10}
    guesses = record_guesses(model := loaded(folder("qwen3_5")))
    expected = loaded(folder("qwen3_5"), None).chat(chat, **options)
    assert model.chat(chat, **options).logprobs == expected.logprobs
    assert guesses
    model.wait_for_draft()


def test_the_head_is_a_small_artifact_of_its_own(folder, tmp_path):
    source, store = folder("dense"), tmp_path / "store"
    key = cli("build", source, "--store", store).stdout.strip()
    with pytest.raises(QuickthawError, match="--draft mtp, and building is turned off"):
        loaded(source, store=store, build=False)
    again, head = cli("build", source, "--store", store, "--draft", "mtp").stdout.split()
    assert again == key == loaded(source, store=store, build=False).artifact
    tensors = Manifest.read(open_store(store), head := head.removeprefix("draft=")).tensors
    assert {name.partition(".")[0] for name in tensors} == {"mtp"}
    assert "--draft mtp" in cli("ls", "--store", store).stdout

    with pytest.raises(QuickthawError, match="a key names no checkpoint"):
        loaded(key, store=store)
    assert draft_model(loaded(key, head, store=store)).runner
    with pytest.raises(QuickthawError, match="the head of a model with another"):
        loaded(tiny.checkpoint(tmp_path / "llama"), head, store=store)
    with pytest.raises(QuickthawError, match="is an MTP head; give it as --draft"):
        quickthaw.load(head, store=store)
    assert "MTP head" in cli("inspect", head, "--store", store).stdout
    assert "is an MTP head" in cli("promote", source, head, "--store", store, ok=False).stderr


def test_a_remote_models_head_is_built_once_and_then_found_by_its_name(folder, plugin, tmp_path):
    plugin(source := remote.Remote(shutil.copytree(folder("dense"), tmp_path / "model")))
    loaded(remote.NAME)
    shutil.rmtree(source.folder)
    assert draft_model(loaded(remote.NAME, build=False)).runner


def test_the_head_shares_an_embedding_that_arrives_on_demand(folder, always_drafting, monkeypatch):
    monkeypatch.setattr("quickthaw.restore.assembly._LEAST_TABLE_CHUNKS", 0)
    model = quickthaw.load(folder("dense"), draft="mtp", backend="cpu", quant="none", wait=False)
    model.wait_for_draft()
    assert model.wait(0)
    guesses = record_guesses(model)
    model.complete(PROMPT, **OPTIONS | {"max_tokens": 8})
    check_guesses(guesses, folder("dense"), 2e-3)


def without_head(folder):
    models.edit_tensors(folder, lambda all: [all.pop(n) for n in list(all) if "mtp" in n])


def with_two_layers(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 2}))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (without_head, "has no multi-token prediction head"),
        (with_two_layers, "mtp_num_hidden_layers above 1"),
        (tiny.checkpoint, "no multi-token prediction head for 'llama'"),
    ],
)
def test_a_checkpoint_without_a_usable_head_is_reported(folder, tmp_path, caplog, spoil, cause):
    spoil(copy := shutil.copytree(folder("dense"), tmp_path / "model"))
    model = quickthaw.load(copy, draft="mtp")
    with pytest.raises(QuickthawError, match=cause):
        model.wait_for_draft()
    assert len(model.complete([5, 6], **OPTIONS).token_ids) == 60
    assert caplog.text.count("is not used") == 1
