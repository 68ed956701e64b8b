"""Checks an architecture against a reference stage by stage, and then for self-consistency."""

import json
import math
import tempfile
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from quickthaw import Architecture, QuickthawError, Tensor, json_document, machine, registry
from quickthaw.artifact.origin import Origin
from quickthaw.contracts.quantization import Floats
from quickthaw.contracts.step import STEP_TOKENS
from quickthaw.engine.tracing import trace_model
from quickthaw.graph.ir import Graph, Value
from quickthaw.graph.nodes import Attention, Experts, Rope
from quickthaw.plugins.build.build import ArtifactFormat
from quickthaw.plugins.build.default_names import ARTIFACT_FORMAT, QUANTS
from quickthaw.plugins.build.inputs import Inputs
from quickthaw.plugins.build.quantize import quantize
from quickthaw.plugins.build.recipe import Recipe
from quickthaw.plugins.build.tensors import match_tensors

from . import check_tower, config_defaults, consistency, harness, reference, thresholds
from .harness import Harness
from .report import Report, expect, relative_error
from .tolerance import EXACT, ROUNDED, Limits

# Rounding makes a token in a near tie choose another expert. This share of the tokens may do so.
_REROUTED_IF_EXACT, _REROUTED_IF_ROUNDED = 0.05, 0.25
_CONFIG = "config.json"

Documents = Mapping[str, str]


def check(
    model: str, folder: Path | None = None, record: bool = False, tolerance: float | None = None
) -> Report:
    """Checks the model's architecture against the reference in `folder`.

    With `record`, transformers first fills the folder. With no folder, it records a temporary
    reference.
    """
    inputs, report = Inputs(Origin.parse(model)), Report()
    documents: Documents = inputs.documents
    if trace_model(documents)[0].transcribes:
        raise QuickthawError("check cannot run a speech model; measure it with `verify --audio`")
    found, (backend, *others) = inputs.tensors(), harness.backends()
    match_tensors(documents, found)  # its errors come before the slow recording
    most = tolerance or (EXACT if backend == "torch" else ROUNDED)
    with tempfile.TemporaryDirectory() as scratch:
        if record or not folder:
            _record(inputs, folder := folder or Path(scratch, "reference"))
        arrays, notes = reference.read(folder), reference.read_notes(folder)
        if tolerance or backend != "torch":
            notes = reference.Notes(defaults=notes.defaults)
        if (defaults := reference.read_lowered(folder)) is not None:
            documents = _lower_thresholds(report, documents, defaults)
        architecture = trace_model(documents)[0]
        graph, stored = match_tensors(documents, found)
        tensors = {name: harness.dense(tensor) for name, tensor in stored.items()}
        ids = _ids(arrays[reference.IDS], graph, architecture.context_length)
        logits = None
        with report.stage("the forward pass"):
            stages = list(reference.stages(architecture, graph, arrays))
            seen = _forward(backend, graph, tensors, ids, {value for _, value, _ in stages})
            logits = seen[graph.output]
            allowed = Limits(most, notes.noise), _spared(graph, backend)
            _compare_stages(report, graph, stages, seen, arrays, *allowed)
            for name in reference.unmatched_names(architecture, graph, arrays):
                report.skip(f"{name}.npy", "it is named for no layer and no module with weights")
            _note_untried_weights(report, architecture, graph, found, tensors)
            _note_untried_lengths(report, documents, graph, len(ids), architecture.context_length)
        if logits is None:
            return report
        if tower := graph.tower:
            with report.stage("the tower"):
                place = folder / check_tower.FOLDER
                of_tower = Limits(most, notes.tower_noise)
                check_tower.check(report, documents, tower, tensors, place, of_tower)
        runner = Harness(backend, graph, tensors)
        if not runner.encoder:
            with report.stage(title := "cached against uncached"):
                report.compare(title, consistency.in_pieces(runner, ids), logits, most)
        with report.stage(title := "batched against alone"):
            report.compare(title, *consistency.batched_and_alone(runner, ids), most)
        for other in others:
            with report.stage(title := f"{other} against {backend}"):
                runner, rounded = Harness(other, graph, tensors), max(most, ROUNDED)
                limits = rounded, _spared(graph, other)
                report.compare(title, consistency.in_pieces(runner, ids), logits, *limits)
                both = consistency.batched_and_alone(runner, ids)
                report.compare(f"batched against alone on {other}", *both, *limits)
        if not others:
            report.skip("backend against backend", "only one runs here; install torch")
        with report.stage(title := "the UQFF round trip"):
            trip = _round_trip(documents, graph, stored, Path(scratch))
            before, after = (Harness([backend, *others][-1], *each).step((ids, 0)) for each in trip)
            report.compare(title, after, before, 0)
        if notes.defaults:
            with report.stage("the defaults of config.json"):
                config_defaults.check(report, inputs.documents, notes.defaults)
    return report


def _record(inputs: Inputs, folder: Path) -> None:
    if not (find_spec("transformers") and find_spec("torch")):
        raise QuickthawError(
            "recording a reference needs transformers and torch; install them, or give --reference"
        )
    snapshot, checkpoint = inputs.snapshot, inputs.checkpoint
    beside = [name for name in snapshot.files if name.endswith(".json")]
    paths = [snapshot.fetch(name) for name in (*checkpoint.weight_files, *beside)]
    config, lowered, defaults = json_document(inputs.documents, _CONFIG), None, None
    if inputs.format == "gguf":  # transformers makes a config of its own from such a file
        model = paths[0]
    else:
        defaults = reference.default_thresholds(model := paths[0].parent, config)
        lowered = thresholds.lowered(thresholds.with_defaults(config, defaults))
    architecture, graph = trace_model(_with_config(inputs.documents, lowered or config))
    kind = bool(graph.tower), architecture.embeds
    network = reference.load(model, *kind, None if lowered == config else lowered)
    ids = reference.random_ids(graph.vocabulary, architecture.context_length)
    noise = reference.record(network, ids, folder, *kind)
    reference.mark_lowered(folder, defaults)
    tower_noise = check_tower.record(model, folder / check_tower.FOLDER) if graph.tower else {}
    if inputs.format == "gguf" or "quantization_config" in config:
        notes = reference.Notes()  # transformers may dequantize with less precision
    else:
        notes = reference.Notes(noise, tower_noise, reference.default_values(model, config))
    reference.save_notes(folder, notes)


def _with_config(documents: Documents, config: Mapping[str, Any]) -> Documents:
    return {**documents, _CONFIG: json.dumps(config)}


def _lower_thresholds(
    report: Report, documents: Documents, defaults: Mapping[str, int]
) -> Documents:
    """Returns the documents as the reference had them, and checks the defaults that this hides."""
    config = json_document(documents, _CONFIG)
    for key, value in defaults.items():
        with report.stage(f"the default of {key}"):
            stated = _with_config(documents, thresholds.with_defaults(config, {key: value}))
            expect(_positional(stated) == _positional(documents), f"it should be {value}")
    config = thresholds.with_defaults(config, defaults)
    for key, value in dict.fromkeys(thresholds.found(config)):
        if (low := thresholds.lowered_value(value)) != value:
            report.note(key, f"it is tried as {low} in place of {value}, here and in the reference")
    return _with_config(documents, thresholds.lowered(config))


def _positional(documents: Documents) -> list[object]:
    """Returns each window and each RoPE of a model."""
    nodes = trace_model(documents)[1].nodes
    windows = [node.window for node in nodes if isinstance(node, Attention)]
    return [*windows, *(node.rotary for node in nodes if isinstance(node, Rope))]


def _spared(graph: Graph, backend: str) -> float:
    if not any(isinstance(node, Experts) for node in graph.nodes):
        return 0
    return _REROUTED_IF_EXACT if backend == "torch" else _REROUTED_IF_ROUNDED


def _forward(
    backend: str, graph: Graph, tensors: Mapping[str, Tensor], ids: list[int], wanted: set[Value]
) -> dict[Value, Floats]:
    """Returns the rows of the output and of the `wanted` values."""
    seen: dict[Value, Floats] = {}
    tapped = harness.with_taps(graph, lambda v, rows: v in wanted and seen.update({v: rows}))
    seen[graph.output] = Harness(backend, tapped, tensors).step((ids, 0))
    return seen


def _compare_stages(
    report: Report,
    graph: Graph,
    stages: list[tuple[str, Value, str]],
    seen: Mapping[Value, Floats],
    arrays: Mapping[str, NDArray[Any]],
    limits: Limits,
    spared: float,
) -> None:
    """Compares each stage, and excuses one whose difference leaves no trace in a later output.

    A right model may reorder a module's rows, or apply a factor at another place.
    """
    for title, value, name in stages:
        both, limit = (reference.own_columns(value, seen[value]), arrays[name]), limits.of(name)
        report.compare(title, *both, limit, spared)
        if spared and report.stages[-1].verdict == "ok" and relative_error(*both) > limit:
            limits.loosen()  # other tokens attend to the one that chose another expert
    later = math.inf  # the least error among the later layers' outputs and the logits
    for back, (_, value, _) in enumerate(reversed(stages), 1):
        stage = report.stages[-back]
        error = math.inf if stage.error is None else stage.error
        if stage.verdict == "FAILED" and later <= limits.usual * min(error, 1) / 10:
            detail = "it differs, but later outputs agree, so the steps are only in another order"
            report.stages[-back] = stage._replace(verdict="skipped", detail=detail)
        if value is graph.output or value in graph.carried:
            later = min(later, error)


def _note_untried_weights(
    report: Report,
    architecture: Architecture,
    graph: Graph,
    found: Iterable[str],
    tensors: Mapping[str, Tensor],
) -> None:
    """Reports the biases and the norms whose values would hide a mistake."""
    unused = {architecture.renamed(name) for name in found} - graph.weights.keys()
    for name in sorted(unused):
        if f"{name.removesuffix('.bias')}.weight" in graph.weights:
            report.skip(name, "it is ignored or all zeros; a trained bias would need bias=True")
    vectors = (name for name, each in tensors.items() if not each.shape[1:] and each.shape[0] > 1)
    if flat := [name for name in vectors if not np.ptp(tensors[name].values(0, 1))]:
        more = f" and {len(flat) - 1} more" if flat[1:] else ""
        report.skip(flat[0] + more, "a constant vector hides mistakes; add noise to the checkpoint")


def _note_untried_lengths(
    report: Report, documents: Documents, graph: Graph, tokens: int, context: int
) -> None:
    """Reports the windows and thresholds within the context that the reference did not pass."""
    windows = (node.window for node in graph.nodes if isinstance(node, Attention))
    lengths = {window: "the window" for window in windows if window}
    lengths |= {value: key for key, value in thresholds.found(json_document(documents, _CONFIG))}
    for length, name in sorted(lengths.items()):
        if tokens <= length < context:
            report.skip(f"{name} of {length}", f"the reference has only {tokens} tokens")


def _ids(array: NDArray[Any], graph: Graph, context: int) -> list[int]:
    most = min(context, STEP_TOKENS)
    is_list = array.ndim == 1 and array.dtype.kind in "iu" and 4 <= len(array) <= most
    if not is_list or not 0 <= array.min() <= array.max() < graph.vocabulary:
        raise QuickthawError(
            f"{reference.IDS}.npy must be 4 to {most} integers below {graph.vocabulary}; save it so"
        )
    return list(array.tolist())


def _round_trip(
    documents: Mapping[str, str], graph: Graph, tensors: Mapping[str, Tensor], scratch: Path
) -> list[tuple[Graph, dict[str, Tensor]]]:
    """Returns the graph and tensors after quantizing, and again after export and reload."""
    quant = QUANTS[0]
    plan = Recipe(quant).plan(graph, {})
    quantized = dict(quantize(tensors, plan, machine.cores()))
    (folder := scratch / "artifact").mkdir()
    writer = cast(ArtifactFormat, registry.formats[ARTIFACT_FORMAT])
    writer.write(folder, quant, documents, quantized.items())
    again = Inputs(Origin.parse(str(folder)))
    return [(graph, quantized), match_tensors(again.documents, again.tensors())]
