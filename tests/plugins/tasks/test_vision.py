"""Tests multimodal models against transformers, and how images are cached, batched and served."""

import functools
import json
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image, ImageDraw, ImageFont

import quickthaw
from quickthaw import InvalidRequest, ops
from quickthaw.artifact.stores import open_store
from quickthaw.handlers.api import Service
from quickthaw.handlers.app.models.served import ServedModels
from quickthaw.handlers.sdk.check_architecture import check
from quickthaw.plugins.build.build import read_manifest
from quickthaw.restore.restore import Restore
from support import HELLO, ROOT, cli, error, jobs, models, quantizers, seeing, servers, serving
from support.mistral_rs import mistralrs
from support.seeing import chat, data_url, noise, saved

FEW = {"max_tokens": 6, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda kind: seeing.save(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture
def model(folder):
    return quickthaw.load(folder("qwen2_5_vl"))


@pytest.mark.parametrize("sizes", [[(301, 170)], [(20, 90), (700, 500)]], ids=["one", "two"])
@pytest.mark.parametrize("kind", seeing.KINDS)
def test_results_match_transformers(folder, kind, sizes):
    asked = chat(*(noise(*size, seed) for seed, size in enumerate(sizes)))
    logits, tokens = seeing.oracle(folder(kind), asked, 6)
    for backend, most in (("torch", 1e-4), ("cpu", 5e-3)):
        model = quickthaw.load(folder(kind), quant="none", backend=backend)
        assert error(model.logits(asked), logits) < most
        assert model.chat(asked, **FEW).token_ids == tokens


def test_the_triton_backend_gives_the_same_results(folder, triton_tolerance):
    asked = chat(noise(60, 60), text="")
    theirs, ours = (
        quickthaw.load(folder("qwen2_5_vl"), backend=name).logits(asked)
        for name in ("torch", "triton")
    )
    assert error(ours, theirs) < triton_tolerance


@pytest.mark.parametrize("kind", seeing.KINDS)
def test_the_tower_is_quantized_and_an_exported_artifact_is_the_same_model(folder, kind, tmp_path):
    cli("build", folder(kind), "--out", tmp_path / "out")
    asked = chat(noise(90, 60))
    built, exported, exact = (
        quickthaw.load(each, quant=quant).logits(asked)
        for each, quant in ((folder(kind), None), (tmp_path / "out", None), (folder(kind), "none"))
    )
    assert error(exported, built) == 0 < error(built, exact) < 0.1
    stored = read_manifest(tmp_path / "out/manifest.msgpack").tensors
    own = (each for name, each in stored.items() if re.search(r"vis.*(qkv|q_proj).weight", name))
    assert {each.encoding for each in own} == {"q8_0"}


def test_tower_activations_beyond_float16_do_not_overflow(folder, tmp_path):
    def swell(tensors):
        name = next(each for each in tensors if each.endswith("blocks.2.mlp.down_proj.weight"))
        tensors[name] *= 1e6

    models.edit_tensors(large := shutil.copytree(folder("qwen2_5_vl"), tmp_path / "large"), swell)
    asked = chat(noise(90, 60))
    ours = quickthaw.load(large, quant="none").logits(asked)
    assert error(ours, seeing.oracle(large, asked, 1)[0]) < 5e-3


def test_a_batch_of_images_and_text_changes_no_answer(model, folder):
    chats = [HELLO, *(chat(noise(40 * n, 200, n)) for n in range(1, 6)), HELLO]
    alone = [quickthaw.load(folder("qwen2_5_vl")).chat(each, **FEW).token_ids for each in chats]
    with ThreadPoolExecutor(7) as pool:
        assert list(pool.map(lambda each: model.chat(each, **FEW).token_ids, chats)) == alone


def test_an_image_is_encoded_once_and_is_not_taken_for_another(model, monkeypatch):
    encoder = model.runtime.vision_encoder
    encoded, encode = [], encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda *a: encoded.append(1) or encode(*a))
    first, again, other = (model.chat(chat(noise(280, 280, n)), **FEW) for n in (0, 0, 1))
    assert (len(encoded), again.token_ids) == (2, first.token_ids)
    assert other.cached_tokens < 3 < 96 <= again.cached_tokens
    model.chat(chat(*[noise(60, 60)] * 3), **FEW)
    assert len(encoded) == 3


def test_large_pages_share_the_context(folder):
    model = quickthaw.load(folder("qwen2_5_vl"), context=256)
    assert (
        150 < model.chat(chat(*(noise(500, 700, n) for n in range(3))), **FEW).prompt_tokens < 250
    )


def test_a_preempted_sequence_with_images_gives_the_same_answer(folder, monkeypatch):
    monkeypatch.setattr("quickthaw.restore.budget._CACHED_CONTEXTS", 1)
    model, options = quickthaw.load(folder("qwen2_vl"), context=224), FEW | {"max_tokens": 40}
    chats = [chat(noise(200, 250, seed)) for seed in range(3)]
    alone = [model.chat(each, logprobs=0, **options).logprobs for each in chats]
    streams = [model.stream(each, logprobs=0, **options) for each in chats]
    for stream in streams * 40:
        next(stream, None)
    assert [each.finish().logprobs for each in streams] == alone


def test_text_is_answered_before_the_tower_has_arrived(model, folder, monkeypatch):
    gate, restore = threading.Event(), Restore._restore
    monkeypatch.setenv("QUICKTHAW_IMAGES_GB", "0")
    monkeypatch.setattr("quickthaw.plugins.stores.weight_cache.find", lambda *_: None)
    monkeypatch.setattr(
        Restore,
        "_restore",
        lambda own, name: ("visual" not in name or gate.wait(60)) and restore(own, name),
    )
    cold = quickthaw.load(folder("qwen2_5_vl"), wait=False)
    assert cold.chat(HELLO, **FEW).text == model.chat(HELLO, **FEW).text
    assert not cold.wait(0)
    gate.set()
    assert cold.chat(chat(noise(60, 60)), **FEW).text == model.chat(chat(noise(60, 60)), **FEW).text


def test_a_request_bounds_the_pixels_and_cannot_spell_a_placeholder(model):
    def tokens(**options):
        return model.chat(chat(noise(280, 280), **options), max_tokens=1).prompt_tokens

    assert tokens() - tokens(max_pixels=4 * 28 * 28) == 100 - 4
    assert tokens(max_pixels=28 * 28) == tokens(image_url={"max_pixels": 28 * 28})
    assert tokens(text="<|image_pad|>") == tokens(text="") + len("<|image_pad|>")
    with pytest.raises(InvalidRequest, match="max_pixels"):
        tokens(min_pixels=10**6, max_pixels=10**9)
    with pytest.raises(InvalidRequest, match="200 times"):
        model.chat(chat(noise(402, 2)))


def test_the_api_takes_data_urls_and_refuses_files_and_bad_images(folder, qwen2, tmp_path):
    def send(service, url):
        parts = [{"type": "image_url", "image_url": {"url": url}}]
        return jobs.send(
            service, jobs.CHAT, {"messages": [{"role": "user", "content": parts}], **FEW}
        )

    service, content = Service(ServedModels.of(str(folder("qwen2_vl")))), saved(noise(90, 60))
    (file := tmp_path / "secret.png").write_bytes(content)
    expected = service.models.only.model().chat(chat(file, text=""), **FEW).text
    assert send(service, data_url(content))[1]["choices"][0]["message"]["content"] == expected
    item = {"role": "user", "content": [{"type": "input_image", "image_url": data_url(content)}]}
    response = jobs.send(service, "/v1/responses", {"input": [item], **FEW})[1]
    assert response["output"][0]["content"][0]["text"] == expected
    for asked, url, message in [
        (service, str(file), "must be a data URL"),
        (service, file.as_uri(), "must be a data URL"),
        (service, data_url(content[:-200]), "truncated"),
        (service, data_url(b"<svg/>"), "no known format"),
        (service, data_url(saved(Image.new("1", (9000, 9000)))), "over 67,108,864 pixels"),
        (service, data_url(saved(Image.new("1", (15000, 15000)))), "over 67,108,864 pixels"),
        (Service(ServedModels.of(str(qwen2))), data_url(content), "reads only text"),
    ]:
        status, reply, _ = send(asked, url)
        assert (status, message in reply["error"]["message"]) == (400, True), reply


@pytest.mark.hub
def test_smolvlm_reads_a_printed_word(tmp_path):
    image = Image.new("RGB", (600, 150), "white")
    ImageDraw.Draw(image).text((40, 20), "PENGUIN", "black", ImageFont.load_default(96))
    image.save(tmp_path / "word.png")
    flags = "--image", tmp_path / "word.png", "--context", 192  # which holds one tile, for speed
    output = cli("run", seeing.SMOL, "What does it say?", *flags, "--json")
    assert "penguin" in json.loads(output.stdout)["text"].lower()


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen2_5_vl"])
def test_mistral_rs_opens_our_artifact(folder, kind, tmp_path):
    cli("build", folder(kind), "--quant", "q4k", "--out", out := tmp_path / "out")
    answer = mistralrs(out, None, HELLO, "MultimodalPlain", from_uqff="q4k-0.uqff")["ids"]
    model = quickthaw.load(out, backend="torch")
    prompt = model.tokenizer.encode("<|im_start|>Hello there<|im_end|><|im_start|>")
    logits = model.logits(prompt + answer[:-1])[len(prompt) - 1 :]
    assert (logits.max(axis=1) - logits[range(8), answer]).max() < 0.1


def test_urls_are_fetched_only_from_the_operators_places(folder, s3_store, monkeypatch):
    class Handler(servers.QuietHandler):
        def do_GET(self):
            asked.append(self.path)
            self.reply(302 if "moved" in self.path else 200, content, {"Location": "/open/a"})

    def answer(url):
        parts = [{"type": "image_url", "image_url": {"url": url}}]
        body = {"messages": [{"role": "user", "content": parts}], **FEW}
        reply = jobs.send(service, jobs.CHAT, body)[1]
        return reply.get("choices") or reply["error"]["message"]

    service, content, asked = (
        Service(ServedModels.of(str(folder("qwen2_vl")))),
        saved(noise(60, 60)),
        [],
    )
    open_store(s3_store).write("a.png", content)
    with servers.serving(Handler) as web:
        assert "must be a data URL" in answer(f"{web}/open/a")
        monkeypatch.setenv("QUICKTHAW_IMAGE_URLS", f"{web}/open, s3://{servers.BUCKET}/")
        assert "QUICKTHAW_IMAGE_ALLOW" in answer(f"{web}/open/a")
        monkeypatch.setenv("QUICKTHAW_IMAGE_ALLOW", "127.0.0.1")
        assert answer(f"{web}/open/a") == answer(f"{s3_store}/a.png") == answer(data_url(content))
        assert "answers 302" in answer(f"{web}/open/moved")
        assert "does not exist" in answer(f"{s3_store}/absent.png")
        for path in ("opened/a", "open/../shut", "open/%2e%2e/shut", "open/..#", "open/..;/shut"):
            assert "must be a data URL" in answer(f"{web}/{path}")
    assert asked == ["/open/a", "/open/moved"]


@pytest.mark.hub
@pytest.mark.slow
def test_the_example_extracts_a_documents_fields(tmp_path, monkeypatch):
    image, font = Image.new("RGB", (512, 256), "white"), ImageFont.load_default(40)
    ImageDraw.Draw(image).text(
        (30, 30), "INVOICE\nCustomer: Maria\nTotal: 250", "black", font, spacing=24
    )
    image.save(tmp_path / "invoice.png")
    fields = {"customer": {"type": "string"}, "total": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    command = [sys.executable, ROOT / "examples/extract.py", *sorted(tmp_path.glob("*.*"))]
    monkeypatch.setenv("QUICKTHAW_CONTEXT", "400")  # which holds few tiles, for speed
    monkeypatch.setenv("QUICKTHAW_WEBHOOK_SECRET", jobs.secret("a"))
    monkeypatch.setenv("QUICKTHAW_WEBHOOK_ALLOW", "127.0.0.1")
    expected = {"customer": "Maria", "total": 250}
    assert json.loads(subprocess.check_output(command)) == expected
    with jobs.receiver() as receiver, serving.serve(tmp_path, seeing.SMOL) as server:
        subprocess.check_call([*command, "--server", server.url, "--webhook", receiver.url])
        servers.wait_until(receiver.accepted)
    result = receiver.accepted()[0]["data"]["result"]
    assert json.loads(result["choices"][0]["message"]["content"]) == expected


@pytest.mark.parametrize(("kind", "is_old"), [("qwen2_vl", 0), ("qwen2_vl", 1), ("qwen2_5_vl", 0)])
def test_a_gguf_reads_images_only_with_its_mmproj(folder, kind, is_old, tmp_path):
    file, asked = seeing.to_gguf_files(folder(kind), tmp_path, is_old), chat(noise(300, 170))
    original = quickthaw.load(folder(kind), quant="none")
    assert error(quickthaw.load(file, quant="none").logits(asked), original.logits(asked)) < 1e-3
    (tmp_path / "mmproj-f32.gguf").unlink()
    blind = quickthaw.load(file, quant="none")
    assert error(blind.logits(HELLO), original.logits(HELLO)) < 1e-3
    with pytest.raises(InvalidRequest, match="reads only text"):
        blind.chat(asked)


def test_ollamas_projector_layer_is_loaded(folder, tmp_path, monkeypatch):
    file, layers = seeing.to_gguf_files(folder("qwen2_5_vl"), tmp_path), []
    (blobs := tmp_path / "ollama/blobs").mkdir(parents=True)
    for kind, source, digit in (("model", file, "a"), ("projector", "mmproj-f32.gguf", "b")):
        shutil.copy(tmp_path / source, blobs / f"sha256-{digit * 64}")
        layers.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digit * 64}"}
        )
    (tags := tmp_path / "ollama/manifests/registry.ollama.ai/library/eyes").mkdir(parents=True)
    (tags / "latest").write_text(json.dumps({"layers": layers}))
    monkeypatch.setenv("OLLAMA_MODELS", str(blobs.parent))
    asked = chat(noise(60, 60))
    assert error(*(quickthaw.load(each).logits(asked) for each in ("ollama:eyes", file))) == 0


@pytest.mark.parametrize("kind", seeing.KINDS)
def test_multimodal_architectures_pass_the_conformance_check(conformance, folder, kind):
    conformance.architecture(folder(kind))


@pytest.mark.parametrize(
    ("target", "wrong", "stage"),
    [
        ("CLIP", {"image_mean": [0.4] * 3, "image_std": [0.3] * 3}, "preprocessing"),
        ("Qwen25Tower.segments", lambda *_: 0, "attention, into model.visual.blocks.0.attn.proj"),
        ("ops.gelu", ops.silu, "silu, into model.visual.merger.mlp.2"),
    ],
    ids=range(3),
)
def test_check_finds_a_towers_first_fault(folder, monkeypatch, target, wrong, stage):
    monkeypatch.setattr(f"quickthaw.plugins.architectures.qwen2_vl.{target}", wrong)
    assert check(str(folder("qwen2_5_vl"))).first_failure.name.endswith(stage)


@pytest.mark.parametrize(
    ("settings", "writer"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, quantizers.awq),
        (None, functools.partial(quantizers.gptq, sym=True, act_order=True)),
    ],
    ids=["awq", "gptq with no settings"],
)
def test_a_quantized_text_model_with_a_dense_tower_matches_transformers(
    folder, tmp_path, settings, writer
):
    def writer_of(module):
        return module.endswith("_proj") and "visual" not in module and writer

    packed, dense = quantizers.quantize(folder("qwen2_5_vl"), tmp_path, settings, writer_of)
    ours = quickthaw.load(packed, backend="torch").logits(asked := chat(noise(90, 60)))
    assert error(ours, seeing.oracle(dense, asked, 1)[0]) < 1e-3
