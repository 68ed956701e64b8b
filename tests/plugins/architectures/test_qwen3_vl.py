"""Qwen3-VL, and Qwen3.5 with its tower, against transformers."""

import functools
import shutil

import pytest

import quickthaw
from quickthaw.handlers.sdk.check_architecture import check
from support import error, families, models, seeing

FEW = {"max_tokens": 6, "ignore_eos": True, "temperature": 0}
CHAT = seeing.chat(seeing.noise(301, 170), seeing.noise(30, 90, 1))
each_kind = pytest.mark.parametrize("kind", seeing.QWEN3_TEXTS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda kind: seeing.save(tmp_path_factory.mktemp(kind), kind))


@each_kind
def test_qwen3_vl_matches_transformers_from_safetensors_and_gguf(folder, tmp_path, kind):
    logits, tokens = seeing.oracle(folder(kind), CHAT, 6)
    path = seeing.to_qwen3_gguf_files(folder(kind), tmp_path)
    for source, backend, most in ((folder(kind), "torch", 1e-4), (path, "cpu", 1e-2)):
        model = quickthaw.load(source, quant="none", backend=backend)
        assert error(model.logits(CHAT), logits) < most
        assert model.chat(CHAT, **FEW).token_ids == tokens


@each_kind
def test_quickthaw_check_passes(folder, kind):
    assert check(str(folder(kind))).first_failure is None


def test_the_triton_backend_gives_the_same_result(folder, triton_tolerance):
    asked = seeing.chat(seeing.noise(60, 60), text="")
    theirs, ours = (
        quickthaw.load(folder("qwen3_vl"), backend=name).logits(asked)
        for name in ("torch", "triton")
    )
    assert error(ours, theirs) < triton_tolerance


def test_experts_that_are_stored_transposed_are_read(folder, tmp_path):
    def transpose(tensors):
        tensors.update({k: v.mT.contiguous() for k, v in tensors.items() if ".experts." in k})

    models.edit_tensors(
        copy := shutil.copytree(folder("qwen3_vl_moe"), tmp_path / "old"), transpose
    )
    old, new = (quickthaw.load(each).logits([5, 6, 7]) for each in (copy, folder("qwen3_vl_moe")))
    assert error(old, new) == 0


def test_a_second_turn_reuses_the_recurrent_state_after_images(folder):
    model, fresh = (quickthaw.load(folder("qwen3_5"), backend="cpu") for _ in range(2))
    asked = seeing.chat(seeing.noise(340, 340), text="What is in this picture, then?")
    model.chat(asked, **FEW)
    asked += [{"role": "assistant", "content": "Noise."}, {"role": "user", "content": "Why?"}]
    again, anew = (each.chat(asked, logprobs=0, **FEW) for each in (model, fresh))
    assert (again.cached_tokens, again.logprobs) == (96, anew.logprobs)


def test_another_models_projector_is_refused(folder, tmp_path):
    seeing.to_qwen3_gguf_files(folder("qwen3_5"), tmp_path)
    with pytest.raises(quickthaw.QuickthawError, match=r"mmproj.*another model's"):
        quickthaw.load(families.to_gguf_file(folder("qwen3_vl"), tmp_path / "model.gguf"))
