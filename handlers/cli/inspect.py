"""`quickthaw inspect` describes a model from its files' headers, and builds nothing."""

import json
import math
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, cast

from quickthaw import Command, NotFound, QuickthawError, Tensor, config, defaults, registry
from quickthaw.artifact.finder import NameFinder
from quickthaw.artifact.manifest import Manifest, StoredTensor, is_key
from quickthaw.contracts.checkpoint import json_document
from quickthaw.contracts.store import Store
from quickthaw.engine.tracing import main_task, trace_model
from quickthaw.errors import printable
from quickthaw.graph import nodes
from quickthaw.graph.ir import Graph, Tower
from quickthaw.infra import routes
from quickthaw.plugins.build.build import ArtifactFormat
from quickthaw.plugins.build.calibrated import Calibrated
from quickthaw.plugins.build.commands.naming import SOURCE_OPTIONS, named_origin
from quickthaw.plugins.build.default_names import ARTIFACT_FORMAT
from quickthaw.plugins.build.gpu import compiling_backend
from quickthaw.plugins.build.inputs import MODEL, Inputs
from quickthaw.plugins.build.inventory import base_of
from quickthaw.plugins.build.recipe import Recipe, weight_bytes
from quickthaw.plugins.build.tensors import match_tensors
from quickthaw.restore import budget
from quickthaw.restore.download import Download

from .matrix_types import type_lines

_QUOTED_CONTEXT = 4096
_CALIBRATIONS = {
    "own text": "on text that the model writes itself",
    "file": "on a file of text or chats",
    "imatrix": "from an importance matrix",
}
_RANDOM_WORDS = "on built-in prompts and random words, since an embedding model cannot write"


class InspectCommand(Command):
    summary = "describe a checkpoint or an artifact"
    load_options = (*SOURCE_OPTIONS, "backend", "devices", "kernels", "context", "kv_type")

    def run(self, arguments: Namespace) -> None:
        """Prints every fact that it can find, and then fails if the model could not run."""
        report = _Report(arguments)
        if arguments.json:
            print(json.dumps(report.facts | {"problems": report.problems, "notes": report.notes}))
        else:
            for label, text in _lines(report):
                print(printable(f"{label:<13} {text}"))
        if report.problems:
            raise QuickthawError(report.problems[0])


class _Report:
    """Collects facts about the artifact if the store has it, or else about the checkpoint."""

    def __init__(self, arguments: Namespace) -> None:
        self.facts: dict[str, Any] = {}
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.embeds = self._transcribes = False
        self._config = config.LoadConfig.read(**arguments.load_options)
        quant, store = self._config.quant, self._config.store
        if is_key(arguments.model):
            self._add_artifact(store, Manifest.read(store, arguments.model))
            return
        origin = named_origin(arguments)
        is_calibrated = self._config.overrides.keys() & defaults.CALIBRATING
        if quant or is_calibrated or not origin.is_at_hand:
            with suppress(NotFound):
                self._add_artifact(store, NameFinder(store, origin, quant, None).look())
                return
        self._add_checkpoint(Inputs(origin, outline=True), quant)

    def _add_artifact(self, store: Store, manifest: Manifest) -> None:
        documents = Download(store, manifest, weights=False).documents()
        self.facts |= {
            "artifact": manifest.key,
            "digest": manifest.digest,
            "source": manifest.source,
            "format": "artifact",
            "bytes": manifest.size,
        }
        if base := base_of(manifest):
            ranks = {each.shape[0] for n, each in manifest.tensors.items() if n.endswith("lora_A")}
            self.facts |= {"format": "LoRA adapter", "base": str(base), "rank": max(ranks)}
            return self._add_tensors(manifest.tensors)
        if "mtp" in manifest.recipe:
            self.facts["format"] = "MTP head"
            return self._add_tensors(manifest.tensors)
        if prefix := manifest.recipe.get("prefix"):
            size = manifest.files[prefix["file"]].size
            facts = {"tokens": len(prefix["tokens"]), "kv_type": prefix["kv_type"], "bytes": size}
            self.facts["stored_prefix"] = facts
        self._add_documents(documents)
        _, graph = trace_model(documents, manifest.tensors)
        self._add_tensors(manifest.tensors)
        plan = {name: tensor.encoding for name, tensor in manifest.tensors.items()}
        self._add_recipe(manifest.recipe, "calibrate" in manifest.recipe.get("inputs", ()))
        self._add_unportable(plan)
        self._add_memory(documents, graph, plan)

    def _add_checkpoint(self, inputs: Inputs, quant: str | None) -> None:
        size = sum(inputs.snapshot.files[file] for file in inputs.checkpoint.weight_files)
        self.facts |= {role: origin.name for role, origin in inputs.origins.items()}
        self.facts = {"checkpoint": self.facts.pop(MODEL), **self.facts}
        self.facts |= {"format": inputs.format, "bytes": size}
        documents = inputs.documents
        self._add_documents(documents)
        with self._noting_problem():
            inputs.prepare_supplements()
        with self._noting_problem():
            found = dict(inputs.tensors())
            self._add_tensors(found)  # these facts are reported even if the rest fails
            if not inputs.are_at_hand():  # comparing tied tensors would download them
                for alias, original in trace_model(documents)[0].tied.items():
                    if original in found:
                        found.pop(alias, None)
            graph, tensors = match_tensors(documents, found)
            self._add_tensors(tensors)
            recipe = Recipe.of(inputs, quant)
            plan = recipe.plan(graph, {name: each.encoding for name, each in tensors.items()})
            calibrated = Calibrated.of(inputs, recipe)
            fields = recipe.fields() | (calibrated.fields() if calibrated else {})
            self._add_recipe(fields, "calibrate" in inputs.origins)
            if "size" in self.facts:
                self.notes.append("--size chooses the types in the build; inspect again after it")
            elif quant or calibrated or len(inputs.origins) > 1:
                for name, encoding in plan.items():
                    self.facts["tensors"][name]["becomes"] = encoding
                self._add_unportable(plan)
            if calibrated:
                calibrated.check_early(graph, fields)
            self._add_memory(documents, graph, plan)

    def _add_recipe(self, recipe: Mapping[str, Any], has_samples: bool) -> None:
        self.facts["quant"] = recipe["quant"]
        if calibration := recipe.get("calibration"):
            text = "file" if has_samples else "own text"
            self.facts["calibration"] = "imatrix" if calibration["method"] == "imatrix" else text
            self.facts |= {"size": calibration["size"]} if "size" in calibration else {}

    def _add_unportable(self, plan: Mapping[str, str]) -> None:
        writer = cast(ArtifactFormat, registry.formats[ARTIFACT_FORMAT])
        self.facts["unportable"] = writer.unportable(plan.values())

    def _add_documents(self, documents: Mapping[str, str]) -> None:
        with self._noting_problem():
            self.facts["architecture"] = json_document(documents, "config.json").get("model_type")
            architecture, graph = trace_model(documents)
            self.facts |= {"layers": graph.layers, "vocabulary": graph.vocabulary}
            self.facts["context"] = architecture.context_length
            self.embeds, self._transcribes = architecture.embeds, architecture.transcribes
            if isinstance(graph, Tower):  # a tower's `layers` counts its stages
                self.facts["layers"] = len(nodes.caches(graph))
            facts = dict(registry.tasks[main_task(architecture)].inspect(documents))
            if error := facts.pop("template_error", None):
                (self.problems if "chat_template" in self.facts else self.notes).append(error)
            self.notes += [facts.pop("note")] if "note" in facts else []
            self.facts |= facts

    def _add_tensors(self, tensors: Mapping[str, Tensor | StoredTensor]) -> None:
        self.facts |= {
            "parameters": sum(math.prod(tensor.shape) for tensor in tensors.values()),
            "encodings": dict(Counter(each.encoding for each in tensors.values()).most_common()),
            "tensors": {
                name: {"shape": tensor.shape, "encoding": tensor.encoding}
                for name, tensor in tensors.items()
            },
        }

    def _add_memory(
        self, documents: Mapping[str, str], graph: Graph, plan: Mapping[str, str]
    ) -> None:
        with self._noting_problem():
            backend = self._config.set_up_backend()
            size = min(weight_bytes(graph, plan), self.facts.get("size", math.inf))
            tokens = self._config.context or min(self.facts["context"], _QUOTED_CONTEXT)
            items = sum(cache.token_items for cache in nodes.caches(graph))
            shares = {"weights": size, "cache": round(tokens * items * backend.kv_item_bytes)}
            shares["overhead"] = backend.overhead
            self.facts["memory"] = {"total": sum(shares.values()), **shares, "tokens": tokens}
            is_zip = routes.fits_zip(size + self._transcribes * routes.AUDIO_BYTES)
            self.facts["cold_start"] = routes.compare(size, is_zip=is_zip)
            fit = budget.fit(documents, plan, size, backend, self._config.context)
            if fit.placement.description:
                self.facts["devices"] = fit.placement.description
        if self._config.kernels:
            layouts = {name: registry.quantizations[each].layout for name, each in plan.items()}
            check = compiling_backend().check_kernels
            with self._noting_problem():
                targets = check(self._config.store, self._config.kernels, graph, layouts)
                self.facts["kernels"] = ", ".join(targets)

    @contextmanager
    def _noting_problem(self) -> Iterator[None]:
        """Records a `QuickthawError` of the block as a problem, and carries on."""
        try:
            yield
        except QuickthawError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))


def _lines(report: _Report) -> Iterator[tuple[str, str]]:
    for label, value in report.facts.items():
        if label == "encodings":
            yield label, ", ".join(f"{count} {name}" for name, count in value.items())
        elif label == "tensors":
            for title, key in (("matrices", "encoding"), ("become", "becomes")):
                types = {n: t[key] for n, t in value.items() if key in t and t["shape"][1:]}
                yield from (("" if i else title, line) for i, line in enumerate(type_lines(types)))
        elif label == "calibration":
            is_random = report.embeds and value == "own text"
            yield label, _RANDOM_WORDS if is_random else _CALIBRATIONS[value]
        elif label == "size":
            yield label, f"at most {value:,} bytes"
        elif label == "unportable":
            if value:
                yield "mistral.rs", f"cannot open the artifact, since it uses {', '.join(value)}"
        elif label == "cold_start":
            yield from routes.lines(value)
        elif label == "stored_prefix":
            stored = f"{value['bytes'] / 1e6:,.1f} MB, with a KV cache of {value['kv_type']}"
            yield "prefix", f"{value['tokens']:,} tokens in {stored}"
        elif label == "memory":
            mb = {share: f"{size / 2**20:,.0f} MB" for share, size in value.items()}
            cache = f"{mb['cache']} for {value['tokens']:,} tokens of context"
            yield (
                label,
                f"{mb['total']}: {mb['weights']} of weights, {cache}, {mb['overhead']} to run",
            )
        else:
            yield label, f"{value:,}" if isinstance(value, int) else str(value)
    yield from (("note", note) for note in report.notes)
    yield from (("problem", problem) for problem in report.problems)
