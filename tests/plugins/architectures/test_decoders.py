"""The variants of Llama's decoder, against transformers and llama.cpp."""

import functools

import numpy as np
import pytest

import quickthaw
from quickthaw.artifact.origin import Origin
from quickthaw.engine.tracing import trace_model
from quickthaw.handlers.sdk.harness import Harness
from quickthaw.plugins.build.build import read_manifest
from quickthaw.plugins.build.importance import match_importance
from quickthaw.plugins.build.inputs import Inputs
from quickthaw.plugins.build.tensors import match_tensors
from support import adapters, decoders, error, hybrids, imatrices, models, to_gguf

IDS = np.random.default_rng(0).integers(3, 259, 40).tolist()
each_family = pytest.mark.parametrize("family", decoders.FAMILIES)
HYBRIDS = {"granite_hybrid": "granite", "nemotron_h": "nemotron"}
with_hybrids = pytest.mark.parametrize("family", [*decoders.FAMILIES, *HYBRIDS])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @functools.cache
    def save(family):
        own = tmp_path_factory.mktemp(family)
        return (
            hybrids.save(own, HYBRIDS[family]) if family in HYBRIDS else decoders.save(own, family)
        )

    return save


@pytest.fixture(scope="module")
def expected(folder):
    return functools.cache(lambda family: models.oracle_logits(folder(family), IDS))


def exact(source, backend="torch", **options):
    return quickthaw.load(source, quant="none", backend=backend, **options)


@with_hybrids
def test_quickthaw_check_passes(conformance, folder, family):
    """The check covers prefill, cached decoding and batches, on `torch` and `cpu`."""
    conformance.architecture(folder(family))


@pytest.mark.slow
@with_hybrids
def test_the_triton_backend_gives_the_same_result(folder, expected, family, triton_tolerance):
    inputs = Inputs(Origin.parse(str(folder(family))))
    harness = Harness("triton", *match_tensors(inputs.documents, inputs.tensors()))
    rows = [harness.step((IDS[:14], 0)), harness.step((IDS[:15], 14), (IDS[:1], 0))]
    assert error(np.concatenate(rows), expected(family)[[*range(15), 0]]) < triton_tolerance


@each_family
def test_a_gguf_conversion_matches_transformers_and_llama_cpp(folder, expected, tmp_path, family):
    model = exact(path := decoders.to_gguf_file(folder(family), tmp_path / "model.gguf"))
    assert error(model.logits(IDS), expected(family)) < 2e-5
    ids, theirs = to_gguf.llama_cpp_logits(path)
    assert error(model.logits(ids)[-1], theirs) < 0.01


def test_an_early_mixtral_gguf_has_a_matrix_for_each_expert(folder, expected, tmp_path):
    def unstack(keys, tensors):
        for name in [name for name in tensors if "_exps" in name]:
            for index, each in enumerate(tensors.pop(name)):
                tensors[name.replace("_exps", f".{index}")] = each

    path = decoders.to_gguf_file(folder("mixtral"), tmp_path / "model.gguf", unstack)
    assert error(exact(path).logits(IDS), expected("mixtral")) < 2e-5


def test_an_olmo2_gguf_matches_transformers(tmp_path):
    saved = models.save(tmp_path / "model", "olmo2", "float32", **decoders.SHAPE)
    path = decoders.to_gguf_file(saved, tmp_path / "model.gguf")
    assert error(exact(path).logits(IDS), models.oracle_logits(saved, IDS)) < 2e-5


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("glm4", "rope.dimension_sections", [2, 3, 3, 0]),
        ("gpt_oss", "rope.freq_base_swa", 10.0),
        ("granite", "rope.scaling.finetuned", False),
        ("lfm2", "attention.sliding_window", 8),
        ("lfm2_moe", "expert_gating_func", 1),
    ],
)
def test_a_valid_gguf_that_cannot_be_run_is_told_how_to_add_it(
    folder, tmp_path, family, key, value
):
    def edit(keys, tensors):
        keys[f"{{}}.{key}"] = value

    with pytest.raises(quickthaw.QuickthawError, match=f"cannot run.*{key}.*--plugin FILE"):
        quickthaw.load(decoders.to_gguf_file(folder(family), tmp_path / "model.gguf", edit))


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "mamba"},
        {"hidden_act": "laplace"},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        {"model_type": "llama"},  # which has no use for the checkpoint's biases
        {"model_type": "phi3"},
    ],
    ids=str,
)
def test_a_checkpoint_that_cannot_be_run_is_told_how_to_add_it(checkpoint, changes):
    models.edit_json(checkpoint / "config.json", **changes)
    with pytest.raises(quickthaw.QuickthawError, match=r"decoders\.md.*--plugin FILE") as refusal:
        quickthaw.load(checkpoint)
    assert "correct" not in str(refusal.value)
    assert "use one of" not in str(refusal.value)


@pytest.mark.parametrize(
    ("family", "name"),
    [("lfm2_moe", "model.layers.1.mlp.gate.weight"), ("ministral3", "model.query_scales.weight")],
)
def test_an_architecture_keeps_a_matrix_dense(command, folder, expected, tmp_path, family, name):
    command("build", folder(family), "--quant", "q8_0", "--out", tmp_path / "out")
    stored = read_manifest(tmp_path / "out/manifest.msgpack").tensors
    assert stored[name].encoding == "f16"
    assert stored["model.layers.1.self_attn.q_proj.weight"].encoding == "q8_0"
    rows = zip(quickthaw.load(tmp_path / "out").logits(IDS), expected(family), strict=True)
    assert np.median([error(*pair) for pair in rows]) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4", "gpt_oss", "lfm2_moe", "ministral3"])
def test_a_calibrated_build_is_close_to_transformers(folder, expected, tmp_path, family):
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over a lazy dog. " * 9)
    model = quickthaw.load(folder(family), quant="q5_0", calibrate=text)
    rows = zip(model.logits(IDS), expected(family), strict=True)
    assert np.median([error(*pair) for pair in rows]) < 0.3


@pytest.mark.parametrize("family", ["glm4", "lfm2"])
def test_an_adapter_fits_interleaved_rope_and_renamed_weights(folder, tmp_path, family):
    tuned, ids = adapters.train(folder(family), adapter := tmp_path / "adapter"), adapters.IDS
    assert error(exact(folder(family), adapter=adapter).logits(ids), tuned) < 1e-4
    model = exact(folder(family))
    assert error(model.logits(ids, lora=model.load_lora(adapter)), tuned) < 1e-4


def test_an_importance_matrix_fits_renamed_weights(folder, tmp_path):
    entries = {"blk.0.shortconv.in_proj.weight": np.ones(64), "blk.0.ffn_down.weight": np.ones(96)}
    file = imatrices.write(tmp_path / "imatrix.gguf", entries)
    inputs = Inputs(Origin.parse(str(folder("lfm2")), amendments={"imatrix": str(file)}))
    matched = match_tensors(inputs.documents, inputs.tensors())
    found = match_importance(
        inputs.overrides["imatrix"], trace_model(inputs.documents)[0], *matched
    )
    assert {*found} == {f"model.layers.0.{each}_proj.weight" for each in ("conv.in", "mlp.down")}
