"""Computes a prefix with an artifact that is being built, and writes it among its files."""

import mmap
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from blake3 import blake3

from quickthaw import Layout, QuickthawError, defaults, registry
from quickthaw.artifact.manifest import Manifest, object_key
from quickthaw.contracts.backend import Backend, Demand
from quickthaw.contracts.checkpoint import row_count
from quickthaw.contracts.step import PAGE_TOKENS, Packed
from quickthaw.engine.batch import ScheduledSequence, Stage, step_of, whole_prompts
from quickthaw.engine.tracing import trace_model
from quickthaw.graph.ir import Graph
from quickthaw.restore.download import Download
from quickthaw.restore.packed_model import PackedModel
from quickthaw.restore.restore import Restore
from quickthaw.restore.weight_cache import WeightFile

from .description import Description, PrefixRunner


def describe(graph: Graph, tokens: Sequence[int], kv_type: str) -> Description:
    """Describes a prefix before the weights are known. Raises if the model cannot store one."""
    backend, layout = _backend(kv_type), Layout()

    def size(shape: tuple[int, ...]) -> int:
        is_vector = len(shape) == 1
        return (
            4 * shape[0] if is_vector else backend.packed_size(layout, row_count(shape), shape[-1])
        )

    # The runner never runs, so all its weights are one mapping of zeros, which takes no memory.
    largest = max(size(weight.shape) for weight in graph.weights.values())
    zeros = mmap.mmap(-1, largest, mmap.MAP_PRIVATE, mmap.PROT_READ)
    weights = {
        name: Packed(layout, shape, np.frombuffer(zeros, np.uint8, size(shape)))
        for name, shape in graph.weights.values()
    }
    runner = backend.start(graph, weights, pages=1, threads=1)
    assert isinstance(runner, PrefixRunner)
    return Description.of(_file_name(blake3()), tokens, graph, runner)


def write_prefix(
    folder: Path, manifest: Manifest, tokens: Sequence[int], kv_type: str, threads: int
) -> dict[str, Any]:
    """Writes the prefix's file, and returns its description for the manifest."""
    backend = _backend(kv_type)
    packed, pages = PackedModel(manifest, backend), len(tokens) // PAGE_TOKENS
    with TemporaryDirectory() as root:
        # The artifact is in no store yet, so a link makes one of its folder.
        (link := Path(root, object_key(manifest.key, ""))).parent.mkdir()
        link.symlink_to(folder.absolute())
        download = Download(registry.stores[defaults.STORE](root), manifest)
        documents = download.documents()
        graph = trace_model(documents, manifest.tensors)[1]
        try:
            backend.place(Demand(graph, packed.sizes, len(tokens), len(tokens)))
        except QuickthawError as error:
            raise QuickthawError(f"a build with --prefix runs the model, and {error}") from error
        restore = Restore(packed, documents, download, WeightFile(), None)
        restore.progress.wait()
    runner = backend.start(graph, packed.tensors(restore.content), pages, threads)
    assert isinstance(runner, PrefixRunner)

    sequence = ScheduledSequence(list(tokens), observed=len(tokens) - 1, table=list(range(pages)))
    for chunks in whole_prompts([sequence]):
        if not np.isfinite(runner.run(step_of(chunks, Stage(), None))).all():
            raise QuickthawError(
                "the model's activations overflow on the prefix; check the checkpoint"
            )
    pieces, hasher = [runner.state(sequence.slot), *map(runner.page, range(pages))], blake3()
    for piece in pieces:
        hasher.update(piece.data)
    with (folder / (name := _file_name(hasher))).open("wb") as file:
        file.writelines(piece.data for piece in pieces)
    return Description.of(name, tokens, graph, runner).fields()


def _file_name(content: blake3) -> str:
    """Names the file by its content, since two builds of one key can compute different bytes."""
    return f"prefix-{content.hexdigest(6)}.bin"


def _backend(kv_type: str) -> Backend:
    backend = registry.backends[defaults.PLAIN_BACKEND].with_kv_type(kv_type)
    if obstacle := backend.obstacle():
        raise QuickthawError(f"--prefix needs the {backend.name} backend, but {obstacle}")
    return backend
