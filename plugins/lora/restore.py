"""Downloads an adapter's factors, and hands them to a model's backend as they arrive."""

from collections.abc import Iterator, Mapping
from contextlib import closing

import numpy as np

from quickthaw import Lora, Model, QuickthawError, Store, registry
from quickthaw.artifact.manifest import Manifest
from quickthaw.contracts.quantization import Floats
from quickthaw.contracts.step import Factors, LoraRunner
from quickthaw.graph.ir import Value
from quickthaw.plugins.build.tensors import column_order
from quickthaw.restore.download import Download, Repair

from .artifact import FACTORS_FILE, Description, factor_names
from .base_weights import read_parts
from .fitting import check_tokenizer, match_modules


def restore(
    model: Model, backend: str, adapter: str, store: Store, manifest: Manifest, repair: Repair
) -> Lora:
    """Returns the adapter, loaded and verified. `backend` and `adapter` are names, for errors."""
    runtime, description = model.runtime, Description.of(manifest)
    if not isinstance(runtime.runner, LoraRunner):
        raise QuickthawError(
            f"the {backend} backend cannot apply the adapter {adapter} for each request; "
            "use another --backend, or merge it into its base with --adapter"
        )
    if manifest.size > runtime.spare_bytes:
        raise QuickthawError(
            f"the adapter {adapter} has {manifest.size / 2**20:,.0f} MB, and its base leaves "
            f"{runtime.spare_bytes / 2**20:,.0f} MB; give it more memory, or use --adapter"
        )
    # Planning the reads of one file is quicker than planning those of hundreds of factors.
    whole_file = manifest._replace(documents=[FACTORS_FILE], tensors={})
    with closing(Download(store, whole_file, repair)) as download:
        download.start()
        nodes = match_modules(adapter, manifest, runtime.architecture, runtime.graph)
        embeds = runtime.architecture.embeds
        check_tokenizer(adapter, manifest, runtime.tokenizer, runtime.documents, embeds)
        factors = _factors(model, download, manifest, description.scales, nodes)
        weights, size = runtime.runner.load_lora(factors)
    return Lora(manifest.key, manifest.digest, size, runtime.graph, weights)


def _factors(
    model: Model,
    download: Download,
    manifest: Manifest,
    scales: Mapping[str, float],
    nodes: Mapping[str, list[Value]],
) -> Iterator[Factors]:
    # A look-up in the registry takes longer than decoding a factor.
    encodings = {
        n: registry.quantizations[n] for n in {t.encoding for t in manifest.tensors.values()}
    }
    for module, scale in scales.items():
        stored = (manifest.tensors[name] for name in factor_names(module))
        a, b = (encodings[each.encoding].decode(read_parts(download, each)) for each in stored)
        b = b * np.float32(scale)
        for node in nodes[module]:
            yield Factors(node, _in_column_order(model, node, a), b)


def _in_column_order(model: Model, node: Value, a: Floats) -> Floats:
    """Reorders A's columns where the base's matrix has its own reordered, as with GPTQ."""
    if not (stored := column_order(node)):
        return a
    model.wait()  # the order is among the base's weights
    order = model.runtime.tensors[stored.name].data.view(np.float32)
    return a.take(order.astype(np.intp), axis=1)
