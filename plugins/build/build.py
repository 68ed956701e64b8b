"""Builds an artifact from a checkpoint, in a store or a folder."""

import logging
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, Protocol, cast

from blake3 import blake3

from quickthaw import defaults, machine, registry
from quickthaw.artifact import manifest, records
from quickthaw.artifact.manifest import File, Manifest, Place, StoredTensor
from quickthaw.contracts.checkpoint import Tensor
from quickthaw.contracts.scratch import scratch_folder
from quickthaw.contracts.store import Store
from quickthaw.engine.tracing import main_task, trace_model
from quickthaw.errors import NotFound, QuickthawError, writing_to
from quickthaw.graph.ir import Graph

from . import plugin_requirements, unreproducible
from .calibrated import Calibrated, Prepared
from .default_names import ARTIFACT_FORMAT
from .inputs import Inputs
from .parallel import ordered_map
from .quantize import quantize
from .recipe import Recipe, weight_bytes
from .tensors import match_tensors

_UPLOADS = 4
_MOST_GROWTH = 32  # from one bit a weight to float32


class ArtifactFormat(Protocol):
    """Describes the format plugin that writes artifacts."""

    revision: int

    def write(
        self,
        folder: Path,
        stem: str,
        documents: Mapping[str, str],
        tensors: Iterable[tuple[str, Tensor]],
    ) -> Mapping[str, Mapping[str, tuple[str, int, str, int]]]:
        """Writes the files, and returns where each part of each tensor is, as `Place`'s fields."""

    def unportable(self, encodings: Iterable[str]) -> list[str]:
        """Returns those of the encodings that mistral.rs cannot read."""


class BuildJob(ABC):
    """Builds one artifact, of a model or an adapter. Its key is known before it starts."""

    key: str
    spellings: list[str | None]  # each --quant whose ref leads to it
    fingerprints: dict[str, str]
    is_reproducible = True  # if not, another machine may build other bytes under the same key

    def check_fits(self, check: Callable[[Mapping[str, str], int], None]) -> None:  # noqa: B027
        """Calls `check` with a model's documents and its expected size."""

    def upload(self, store: Store, threads: int, before_write: Callable[[], object]) -> Manifest:
        """Builds the artifact and writes it to the store, with its manifest last."""
        parent = machine.cache_folder() / "builds"
        with writing_to(parent), scratch_folder(parent) as folder:

            def send(file: str) -> None:
                before_write()
                store.write(manifest.object_key(self.key, file), folder / file)

            def send_all(files: Iterable[str]) -> None:
                list(ordered_map(send, files, _UPLOADS, ahead=_UPLOADS))

            built = self._write(folder, threads)
            if not self.is_reproducible:
                return unreproducible.publish(store, built, folder, send_all, before_write)
            send_all(built.files)
            # Keep an equivalent manifest from another release, since pins and refs hold its digest.
            with suppress(NotFound, records.Damaged):
                if _describes_same_files(stored := Manifest.read(store, self.key), built, folder):
                    return stored
            send(manifest.FILE_NAME)
        return built

    @abstractmethod
    def _write(self, folder: Path, threads: int) -> Manifest:
        """Writes the artifact's files and its manifest."""


class Build(BuildJob):
    """Builds one checkpoint under one recipe. Creating it downloads no weights."""

    def __init__(self, inputs: Inputs, quant: str | None) -> None:
        self._inputs = inputs
        self._snapshot, self._checkpoint = inputs.snapshot, inputs.checkpoint
        self._format = cast(ArtifactFormat, registry.formats[ARTIFACT_FORMAT])
        self._recipe = Recipe.of(inputs, quant)
        self._source, self.fingerprints = self._identity()
        self._calibrated = Calibrated.of(inputs, self._recipe)
        self.is_reproducible = not (self._calibrated or inputs.supplements)
        chosen = self._recipe.fields() | (self._calibrated.fields() if self._calibrated else {})
        self._size = self._calibrated and self._calibrated.size
        self._recipe_fields = chosen | {
            "reader": [registry.formats[inputs.format].revision, self._checkpoint.revision],
            "writer": self._format.revision,
            **({"inputs": self.fingerprints} if self.fingerprints else {}),
            **plugin_requirements.key_fields(inputs, chosen["encoders"]),
        }
        stored = dict(sorted(self._checkpoint.documents.items()))
        self.key = records.digest(self._source, stored, self._recipe_fields)
        # Naming the default quantization and leaving it out are one request, with two refs.
        is_default = self._recipe.quant == self._checkpoint.default_quant and not self._size
        self.spellings = [self._recipe.quant, None] if is_default else [quant]

    @property
    def documents(self) -> dict[str, str]:
        return self._inputs.documents

    def check_fits(self, check: Callable[[Mapping[str, str], int], None]) -> None:
        check(self.documents, self.expected_size())

    def check_options(self) -> None:
        """Refuses a prefix or a calibration that cannot work, without fetching any weights."""
        self._inputs.prepare_supplements()
        if self._calibrated:
            self._calibrated.check_early(trace_model(self.documents)[1], self._recipe_fields)

    def expected_size(self) -> int:
        """Estimates the bytes of the artifact's weights, without reading any."""
        return min(self._planned_size(), self._size) if self._size else self._planned_size()

    def _planned_size(self) -> int:
        graph = trace_model(self.documents)[1]
        stored = sum(self._snapshot.files[file] for file in self._checkpoint.weight_files)
        if self._recipe.keeps_any:
            return stored
        # The cap keeps a config that claims impossible sizes from being reported as low memory.
        return min(weight_bytes(graph, self._recipe.plan(graph, {})), _MOST_GROWTH * stored)

    def export(self, out: Path, threads: int) -> Manifest:
        """Writes the artifact as the folder `out`, which appears complete or not at all."""
        with writing_to(out, "choose another --out"):
            out = out.resolve()
            if out.exists() and any(out.iterdir()):
                raise QuickthawError(f"{out} is not empty; remove it, or choose another --out")
            with scratch_folder(out.parent) as scratch:
                folder = scratch / "artifact"
                folder.mkdir()
                built = self._write(folder, threads)
                if out.exists():
                    shutil.copymode(out, folder)
                folder.replace(out)
        return built

    def _identity(self) -> tuple[str, dict[str, str]]:
        """Returns the identity of the weights and, with overrides, each input's fingerprint."""
        roles = self._inputs.origins if self._inputs.overrides else ()
        return self._inputs.source(), {role: self._inputs.fingerprint(role) for role in roles}

    def _write(self, folder: Path, threads: int) -> Manifest:
        # Refuse a model that could never answer before fetching its weights.
        task = registry.tasks[main_task(trace_model(self.documents)[0])]
        registry.engine_parts[defaults.TOKENIZER](self.documents)
        original = self._checkpoint.documents
        replaced = [name for name, text in self.documents.items() if text != original.get(name)]
        task.check_model(self.documents, replaced)
        for warning in self._inputs.warnings:
            logging.getLogger("quickthaw").warning("%s", warning)
        self.check_options()
        self._verify_export()
        graph, tensors = match_tensors(self.documents, self._inputs.tensors())
        plan = self._recipe.plan(graph, {name: each.encoding for name, each in tensors.items()})
        plan, places = self._write_tensors(folder, graph, tensors, plan, threads)
        fields = self._manifest_fields(tensors, plan, places)
        built = write_manifest(folder, fields, manifest.CHUNK_BYTES)
        for supplement in self._inputs.supplements:
            (folder / manifest.FILE_NAME).unlink()
            fields["recipe"] = {**built.recipe, **supplement.add_to(folder, built, threads)}
            built = write_manifest(folder, fields, manifest.CHUNK_BYTES)
        if self._calibrated:
            self._calibrated.check_result(built, folder)
        return built

    def _write_tensors(
        self,
        folder: Path,
        graph: Graph,
        tensors: Mapping[str, Tensor],
        plan: Mapping[str, str],
        threads: int,
    ) -> tuple[dict[str, str], dict[str, dict[str, Place]]]:
        """Writes all but the manifest, and returns each tensor's encoding and its parts' places."""
        fields, stem = self._recipe_fields, str(self._recipe_fields["quant"])
        preparing: AbstractContextManager[Prepared] = nullcontext(Prepared(tensors, plan))
        if self._calibrated:
            preparing = self._calibrated.prepared(graph, tensors, plan, fields, threads)
        with preparing as (tensors, plan, importance):
            encoded = quantize(tensors, plan, threads, importance)
            places = self._format.write(folder, stem, self.documents, encoded)
        renamed = unreproducible.name_by_content(folder, stem) if self._calibrated else {}
        return dict(plan), {
            name: {k: Place(renamed.get(v[0], v[0]), *v[1:]) for k, v in parts.items()}
            for name, parts in places.items()
        }

    def _manifest_fields(
        self,
        tensors: Mapping[str, Tensor],
        plan: Mapping[str, str],
        places: Mapping[str, dict[str, Place]],
    ) -> dict[str, Any]:
        """Describes the tensors that were written, unless their source has changed meanwhile."""
        if self._identity() != (self._source, self.fingerprints):
            raise QuickthawError(f"{self._snapshot.name} changed during the build; try again")
        return {
            "key": self.key,
            "source": self._source,
            "recipe": self._recipe_fields,
            "plugins": plugin_requirements.required_plugins(self.documents, plan.values()),
            "documents": list(self.documents),
            "tensors": {
                name: StoredTensor(tensor.shape, plan[name], places[name])
                for name, tensor in tensors.items()
            },
        }

    def _verify_export(self) -> None:
        """Verifies a checkpoint that `build --out` wrote, against the manifest beside it.

        UQFF has no checksums of its own.
        """
        if manifest.FILE_NAME not in self._snapshot.files:
            return
        exported = read_manifest(self._snapshot.fetch(manifest.FILE_NAME))
        for name in exported.files.keys() & self._checkpoint.weight_files:
            if _hashed(self._snapshot.fetch(name), exported.chunk_bytes) != exported.files[name]:
                raise QuickthawError(
                    f"{name} in {self._snapshot.name} is truncated or corrupt; copy it again or, "
                    f"if it was changed on purpose, delete {manifest.FILE_NAME}"
                )


def _describes_same_files(stored: Manifest, built: Manifest, folder: Path) -> bool:
    """Says whether a stored manifest describes exactly the files that were just built."""
    files = {name: _hashed(folder / name, stored.chunk_bytes) for name in built.files}
    return stored == built._replace(
        chunk_bytes=stored.chunk_bytes, files=files, digest=stored.digest
    )


def _hashed(path: Path, chunk_bytes: int) -> File:
    with path.open("rb") as file:
        chunks = iter(lambda: file.read(chunk_bytes), b"")
        return File(path.stat().st_size, [blake3(chunk).digest() for chunk in chunks])


def write_manifest(folder: Path, fields: Mapping[str, Any], chunk_bytes: int) -> Manifest:
    """Hashes the files in a folder, and writes their manifest beside them."""
    paths = sorted(filter(Path.is_file, folder.rglob("*")))
    files = {path.relative_to(folder).as_posix(): _hashed(path, chunk_bytes) for path in paths}
    # The order of the fields decides the digest, which pins hold.
    first = {name: fields[name] for name in ("key", "source", "recipe")}
    record = first | {"chunk_bytes": chunk_bytes, "files": files} | dict(fields)
    (folder / manifest.FILE_NAME).write_bytes(records.pack(manifest.VERSION, record))
    return read_manifest(folder / manifest.FILE_NAME)


def read_manifest(path: Path) -> Manifest:
    return Manifest.parse(path.read_bytes(), str(path))
