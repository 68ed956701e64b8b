"""The multimodal Gemma 3 and Gemma 4, and Mistral 3's mmproj, against transformers."""

import functools
import shutil
import threading

import numpy as np
import pytest
from tokenizers import Tokenizer

import quickthaw
from quickthaw import InvalidRequest, QuickthawError
from quickthaw.handlers.sdk.check_architecture import check
from quickthaw.restore.restore import Restore
from support import HELLO, cli, error, mmproj, models, seeing
from support.seeing import chat, noise

FEW = {"max_tokens": 4, "ignore_eos": True, "temperature": 0}
CHAT = chat(noise(301, 170), noise(30, 90, 1))
# As E2B and E4B are: causal, with per-layer embeddings and shared KV caches.
SMALL = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 275}
SMALL |= {"use_bidirectional_attention": None, "num_kv_shared_layers": 2}
SMALL |= {"use_double_wide_mlp": True}
KINDS = [*seeing.GEMMA_TEXTS, "gemma4:small"]


def each_kind(quick, kinds=KINDS):
    """Runs a test for each kind, of which all but those in `quick` count as slow."""
    cases = [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in kinds]
    return pytest.mark.parametrize("kind", cases)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @functools.cache
    def saved(name):
        kind, _, is_small = name.partition(":")
        return seeing.save(tmp_path_factory.mktemp(kind), kind, **(SMALL if is_small else {}))

    return saved


@pytest.fixture(scope="module")
def expected(folder):
    return functools.cache(lambda kind: seeing.oracle(folder(kind), CHAT, 4))


def exact(source, backend="torch", **options):
    return quickthaw.load(source, quant="none", backend=backend, **options)


def with_budget(source, target, tokens):
    shutil.copytree(source, target)
    models.edit_json(target / "preprocessor_config.json", max_soft_tokens=tokens)
    return target


@each_kind(KINDS)
def test_results_match_transformers(folder, expected, kind):
    logits, tokens = expected(kind)
    for backend, most in (("torch", 1e-4), ("cpu", 5e-3)):
        model = exact(folder(kind), backend)
        assert error(model.logits(CHAT), logits) < most
        assert model.chat(CHAT, **FEW).token_ids == tokens


@each_kind([])
def test_the_triton_backend_gives_the_same_result(folder, kind, triton_tolerance):
    asked = chat(noise(90, 60), text="")
    ours, theirs = (exact(folder(kind), name).logits(asked) for name in ("triton", "torch"))
    assert error(ours, theirs) < triton_tolerance


@each_kind(["gemma4"], ["gemma4", "gemma4_unified"])
def test_an_image_may_be_longer_than_a_step(folder, tmp_path, kind):
    large, asked = with_budget(folder(kind), tmp_path / "large", 560), chat(noise(90, 60))
    logits, tokens = seeing.oracle(large, asked, 4)
    assert len(logits) > 2 * 256
    for backend, most in (("torch", 1e-4), ("cpu", 5e-3)):
        model = exact(large, backend)
        assert model.chat(asked, **FEW).token_ids == tokens
        assert error(model.logits(asked), logits) < most


@pytest.mark.slow
def test_an_image_may_be_longer_than_a_step_on_triton(folder, tmp_path):
    pytest.importorskip("triton")
    large = with_budget(folder("gemma4_unified"), tmp_path / "large", 280)
    logits, tokens = seeing.oracle(large, asked := chat(noise(90, 60), text=""), 4)
    model = exact(large, "triton")
    assert model.chat(asked, **FEW).token_ids == tokens
    assert error(model.logits(asked), logits) < 1e-4


def test_batching_and_preemption_change_no_bit(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("quickthaw.restore.budget._CACHED_CONTEXTS", 1)
    large = with_budget(folder("gemma4"), tmp_path / "large", 280)
    chats = [HELLO, *(chat(noise(60, 60, seed)) for seed in range(3))]
    options = FEW | {"max_tokens": 40, "logprobs": 0}
    model, alone = (quickthaw.load(large, context=640) for _ in range(2))
    streams = [model.stream(each, **options) for each in chats]
    for stream in streams * 40:
        next(stream, None)
    logprobs = [alone.chat(each, **options).logprobs for each in chats]
    assert [each.finish().logprobs for each in streams] == logprobs


@pytest.mark.parametrize("kind", ["gemma4", "gemma4_unified"])
def test_a_cached_prefix_may_end_inside_an_image(folder, kind, monkeypatch):
    model, options = quickthaw.load(folder(kind)), FEW | {"logprobs": 0}
    first, policy = model.chat(CHAT, **options), model.runtime.scheduler._pages
    match = policy.match
    monkeypatch.setattr(policy, "match", lambda tokens, scope: match(tokens[:64], scope))
    again = model.chat(CHAT, **options)
    assert (again.cached_tokens, again.logprobs) == (64, first.logprobs)


def test_the_line_breaks_around_an_image_join_those_of_the_text(folder, tmp_path):
    copy = shutil.copytree(folder("gemma3"), tmp_path / "copy")
    tokenizer = Tokenizer.from_file(str(copy / "tokenizer.json"))
    tokenizer.add_tokens(["\n\n", "\n\n\n", "\n\n\n\n"])  # as Gemma's vocabulary has them
    tokenizer.save(str(copy / "tokenizer.json"))
    asked = chat(noise(60, 60), noise(60, 60, 1), text="\nWell?")
    assert error(exact(copy).logits(asked), seeing.oracle(copy, asked, 1)[0]) < 1e-4


def test_a_user_cannot_spell_an_image(folder):
    model, marks = quickthaw.load(folder("gemma3")), "<start_of_image><image_soft_token>"
    plain, spelled = (model.chat(chat(noise(9, 9), text=each), **FEW) for each in ("", marks))
    assert spelled.prompt_tokens == plain.prompt_tokens + len(marks)


def test_gemma4_sizes_images_as_transformers_does(folder):
    from transformers.models.gemma4.image_processing_pil_gemma4 import (
        get_aspect_ratio_preserving_size,
    )

    model, random = quickthaw.load(folder("gemma4")), np.random.default_rng(0)
    vision, unbounded = model.runtime.vision_encoder.vision, quickthaw.Pixels(None, None, 1e9, 1e9)
    for width, height in [(1, 1), (999, 1), (1, 80), *random.integers(1, 400, (40, 2)).tolist()]:
        picture = vision.prepare(noise(width, height), unbounded, model.tokenizer)
        columns, rows = picture.patches[0].rows[:, -2:].max(0) + 1
        assert (4 * rows, 4 * columns) == get_aspect_ratio_preserving_size(height, width, 4, 280, 2)


@pytest.mark.parametrize(
    ("bounds", "tokens"),
    [
        ({}, 64),
        ({"min_pixels": 100 * 64}, 121),
        ({"max_pixels": 30 * 64}, 25),
        ({"max_pixels": 9}, 1),
    ],
)
def test_a_request_chooses_gemma4s_budget(folder, bounds, tokens):
    model = quickthaw.load(folder("gemma4"))
    assert len(model.logits(chat(noise(50, 50), text="", **bounds))) == tokens + 5


@each_kind([*seeing.GEMMA_TEXTS, "mistral3"], [*KINDS, "mistral3"])
def test_a_gguf_with_its_mmproj_matches_transformers(folder, tmp_path, kind):
    source = shutil.copytree(folder(kind), tmp_path / "source")
    models.edit_json(source / "preprocessor_config.json", max_soft_tokens=...)  # GGUF has no key
    asked = chat(noise(200, 90))
    ours = exact(mmproj.convert(source, tmp_path)).logits(asked)
    assert error(ours, seeing.oracle(source, asked, 1)[0]) < 1e-4


def test_an_older_mmproj_and_a_vocabulary_without_the_image_token(folder, expected, tmp_path):
    def swap(keys, tensors):
        for up in [name for name in tensors if "ffn_up" in name]:
            down = up.replace("ffn_up", "ffn_down")
            tensors[up], tensors[down] = tensors[down], tensors[up]

    source = shutil.copytree(folder("gemma3"), tmp_path / "source")
    file = source / "tokenizer.json"
    file.write_text(file.read_text().replace("<image_soft_token>", "<unused>"))
    logits = exact(mmproj.convert(source, tmp_path, swap)).logits(CHAT)
    assert error(logits, expected("gemma3")[0]) < 1e-4


def test_only_its_own_mmproj_is_read(folder, tmp_path, caplog):
    (other := tmp_path / "other").mkdir()
    file, _ = mmproj.convert(folder("gemma3"), tmp_path), mmproj.convert(folder("gemma4"), other)
    own = quickthaw.load(file).artifact
    shutil.copy(other / "mmproj-f32.gguf", tmp_path / "mmproj-other.gguf")
    assert quickthaw.load(file).artifact == own
    shutil.copy(tmp_path / "mmproj-f32.gguf", twin := tmp_path / "mmproj-twin.gguf")
    with pytest.raises(QuickthawError, match="several projectors"):
        quickthaw.load(file)
    twin.unlink()
    (tmp_path / "mmproj-f32.gguf").unlink()
    assert not quickthaw.load(file).runtime.vision_encoder
    assert "mmproj-other.gguf, which is another model's" in caplog.text


@each_kind(["gemma4"])
def test_quickthaw_check_passes(folder, kind):
    report = check(str(folder(kind)))
    assert report.first_failure is None
    passed = [each.name for each in report.stages if each.verdict == "ok"]
    assert {"preprocessing", "the tower's rows, in order"} <= {*passed}


@each_kind(["gemma4:small"])
def test_an_exported_artifact_is_the_same_model(folder, expected, kind, tmp_path):
    cli("build", folder(kind), "--out", tmp_path / "out")
    built, exported = (quickthaw.load(e).logits(CHAT) for e in (folder(kind), tmp_path / "out"))
    assert error(exported, built) == 0 < error(built, expected(kind)[0]) < 0.1


def test_text_is_answered_before_the_tower_has_arrived(folder, monkeypatch):
    warm, gate, restore = (
        quickthaw.load(folder("gemma4:small")),
        threading.Event(),
        Restore._restore,
    )
    monkeypatch.setattr("quickthaw.plugins.stores.weight_cache.find", lambda *_: None)
    monkeypatch.setattr(
        Restore,
        "_restore",
        lambda own, name: ("vision" not in name or gate.wait(60)) and restore(own, name),
    )
    cold = quickthaw.load(folder("gemma4:small"), wait=False)
    assert cold.chat(HELLO, **FEW).token_ids == warm.chat(HELLO, **FEW).token_ids
    assert not cold.wait(0)
    gate.set()
    assert cold.chat(CHAT, **FEW).token_ids == warm.chat(CHAT, **FEW).token_ids


def test_audio_is_refused_by_name(folder):
    part = {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}
    with pytest.raises(InvalidRequest, match="input_audio"):
        quickthaw.load(folder("gemma4")).chat([{"role": "user", "content": [part]}])
