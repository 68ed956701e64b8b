import json
import os
import shutil
import tracemalloc

import msgpack
import pytest

import quickthaw
from quickthaw import QuickthawError, registry
from quickthaw.artifact import records
from quickthaw.artifact.origin import Origin
from quickthaw.contracts import scratch
from quickthaw.plugins.build.build import Build
from quickthaw.plugins.build.inputs import Inputs
from quickthaw.plugins.sources import local
from quickthaw.plugins.stores.folder import FolderStore
from support import HELLO, TYPES, cli, error, models


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def export(source, quant, folder, threads=2):
    return Build(Inputs(Origin.parse(str(source))), quant).export(folder, threads)


def test_load_builds_then_restores_from_the_store_then_maps_the_weight_cache(qwen2, cache):
    built = quickthaw.load(qwen2)
    shutil.rmtree(cache / "images")
    restored, mapped = quickthaw.load(qwen2), quickthaw.load(built.artifact)
    assert [each.cache for each in (built, restored, mapped)] == ["miss", "store", "local"]
    assert error(mapped.logits(HELLO), built.logits(HELLO)) == 0


@pytest.mark.parametrize("quant", [*TYPES, "none"])
def test_the_backends_agree(qwen2, quant, soak):
    def logits(backend):
        return quickthaw.load(qwen2, quant=quant, backend=backend).logits(HELLO)

    pytest.importorskip("triton")
    torch, cpu = logits("torch"), logits("cpu")
    assert error(cpu, torch) < 0.025  # int8 activations
    if soak > 1 or quant in ("q4_0", "q5k", "none"):  # the kernels' tests interpret every layout
        assert error(logits("triton"), torch) < 0.01
    bits = 16 if quant == "none" else int(quant[1])
    exact = quickthaw.load(qwen2, quant="none", backend="torch").logits(HELLO)
    assert error(torch, exact) < 5 / 2**bits


@pytest.mark.parametrize("quant", ["q4_0", "q4k", "q6k"])
def test_the_bytes_are_the_same_on_1_thread_and_on_8(tmp_path, quant):
    source = models.save(tmp_path / "model", "qwen2", intermediate_size=8192)
    export(source, quant, tmp_path / "one", threads=1)
    moved = source.rename(tmp_path / "moved")
    export(moved, quant, tmp_path / "eight", threads=8)
    assert contents(tmp_path / "one") == contents(tmp_path / "eight")


@pytest.mark.parametrize(
    ("quant", "width", "layers", "vocabulary"),
    [
        ("q4_0", 256, "q4_0", "q6k"),
        ("q4k", 256, "q4k", "q6k"),
        ("q5k", 256, "q5k", "q8_0"),
        ("q6k", 256, "q6k", "q8_0"),
        ("q4k", 96, "q4_1", "q8_0"),
        ("q5k", 96, "q5_1", "q8_0"),
        ("q6k", 96, "q8_0", "q8_0"),
        ("q4k", 80, "bf16", "bf16"),
        (None, 96, "q8_0", "q8_0"),
    ],
)
def test_embeddings_get_a_larger_type_and_odd_widths_a_fallback(
    tmp_path, quant, width, layers, vocabulary
):
    source = models.save(tmp_path / "model", "qwen2", hidden_size=width)
    tensors = export(source, quant, tmp_path / "out").tensors
    assert tensors["model.layers.1.mlp.up_proj.weight"].encoding == layers
    assert tensors["model.layers.1.mlp.down_proj.weight"].encoding == (quant or "q8_0")
    assert tensors["model.embed_tokens.weight"].encoding == vocabulary
    assert tensors["lm_head.weight"].encoding == vocabulary
    assert next(iter(tensors)) == "model.embed_tokens.weight"


def test_a_builds_memory_does_not_grow_with_the_layers(tmp_path, monkeypatch):
    monkeypatch.setattr("quickthaw.plugins.formats.uqff_writer._SHARD_BYTES", 1 << 20)
    peaks = []
    for layers in (4, 4, 24):  # the first warms the imports up
        folder = tmp_path / str(len(peaks))
        source = models.save(folder, "llama", num_hidden_layers=layers, intermediate_size=1024)
        tracemalloc.start()
        export(source, "q8_0", folder / "out", threads=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 5e6  # of 20 MB more weights


@pytest.mark.parametrize("settled", [True, False], ids=["noted", "within a tick"])
def test_a_checkpoint_overwritten_in_place_is_built_again(checkpoint, monkeypatch, cache, settled):
    if settled:
        monkeypatch.setattr(local, "_COARSEST_TICK_NS", 0)
    old = quickthaw.load(checkpoint)
    assert (cache / "sources").exists() == settled
    weights = checkpoint / "model.safetensors"
    before = weights.stat()
    with weights.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\x00\x40")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    new = quickthaw.load(checkpoint)
    assert new.cache == "miss"
    assert error(new.logits(HELLO), old.logits(HELLO)) > 0


def test_the_key_follows_the_recipe_the_documents_and_the_encoders(checkpoint, monkeypatch):
    def key(quant="q4_0"):
        return quickthaw.load(checkpoint, quant=quant).artifact

    keys = [key(), key("q4_1")]
    monkeypatch.setattr(registry.quantizations["q5k"], "revision", 99)
    assert key("Q4_0") == keys[0]
    monkeypatch.setattr(registry.quantizations["q6k"], "revision", 99)  # the embedding's type
    keys.append(key())
    models.edit_json(checkpoint / "generation_config.json", eos_token_id=5)
    keys.append(key())
    assert len(set(keys)) == 4


def test_a_checkpoint_that_changes_during_its_build_is_not_published(checkpoint, tmp_path):
    build = Build(Inputs(Origin.parse(str(checkpoint))), None)
    models.edit_tensors(checkpoint, lambda tensors: tensors["model.norm.weight"].add_(1))
    with pytest.raises(QuickthawError, match="changed during the build"):
        build.upload(FolderStore(str(tmp_path / "store")), 1, before_write=lambda: None)
    assert not (tmp_path / "store").exists()


def test_a_folder_that_is_gone_is_answered_from_the_store(checkpoint):
    built = quickthaw.load(checkpoint)
    shutil.rmtree(checkpoint)
    assert quickthaw.load(checkpoint).artifact == built.artifact


def test_a_damaged_ref_is_reported_by_ls_and_mended_by_build(qwen2, cache):
    key = quickthaw.load(qwen2).artifact
    (cache / "store/refs/notes.txt").write_text("not ours")
    min((cache / "store/refs").iterdir()).write_bytes(b"?")
    listing = cli("ls")
    assert key in listing.stdout
    assert listing.stderr.count("is corrupt") == 1
    cli("build", qwen2)
    assert cli("ls").stderr == ""


def test_a_manifest_is_checked_and_versioned(qwen2, cache):
    key = quickthaw.load(qwen2).artifact
    path = cache / "store/artifacts" / key / "manifest.msgpack"
    fields = msgpack.unpackb(path.read_bytes())
    assert fields["version"] == 1
    path.write_bytes(msgpack.packb(fields | {"chunk_bytes": 5}))
    with pytest.raises(QuickthawError, match=r"manifest.msgpack .* is corrupt"):
        quickthaw.load(key)
    del fields["checksum"]
    path.write_bytes(records.pack(1, fields | {"added by a later release": 1}))
    assert quickthaw.load(key).cache == "store"
    with pytest.raises(QuickthawError, match="not the one that was published"):
        quickthaw.load(qwen2, build=False)
    path.write_bytes(records.pack(2, {}))
    with pytest.raises(QuickthawError, match=r"version 2.*upgrade"):
        quickthaw.load(qwen2)


def test_scratch_cleanup_keeps_folders_that_are_in_use(tmp_path):
    with scratch.scratch_folder(tmp_path) as living:
        dead = living.with_name(living.name + "x")
        dead.mkdir()
        with scratch.scratch_folder(tmp_path):
            assert living.exists()
            assert not dead.exists()
    assert not living.exists()


def test_out_never_overwrites(qwen2, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.json").write_text(json.dumps("mine"))
    with pytest.raises(QuickthawError, match="not empty"):
        export(qwen2, None, tmp_path / "out")
    assert contents(tmp_path / "out") == {"notes.json": b'"mine"'}
