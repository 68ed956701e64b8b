"""Builds an artifact from a checkpoint, and publishes it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol, cast

from blake3 import blake3

from .. import defaults, machine, registry, weights
from ..checkpoint import Tensor
from ..engine.prompt import Prompter
from ..errors import NotFound, QuickthawError, writing_to
from ..graph import Graph
from ..store import Store
from . import manifest, records, refs
from .manifest import Entry, File, Manifest, Part
from .origin import Origin
from .quantize import quantize
from .recipe import KEEP, Recipe
from .scratch import scratch_folder


class ArtifactFormat(Protocol):
    revision: int

    def write(
        self,
        folder: Path,
        stem: str,
        documents: Mapping[str, str],
        tensors: Iterable[tuple[str, Tensor]],
    ) -> Mapping[str, Mapping[str, tuple[str, int, str, int]]]:
        """Write the files, and say where each part of each tensor went, as `Part`'s fields."""


class Build:
    """One checkpoint under one recipe. Making this reads no weights from a remote source."""

    def __init__(self, origin: Origin, quant: str | None) -> None:
        self._snapshot, self._checkpoint = origin.open()
        self._format = cast(ArtifactFormat, registry.formats[defaults.ARTIFACT_FORMAT])
        self._recipe = Recipe.choose(quant, self._checkpoint.quantized)
        self._recipe_fields = self._recipe.fields() | {"writer": self._format.revision}
        self._source = self._identity()
        self.documents = dict(sorted(self._checkpoint.documents.items()))
        self.key = records.digest(self._source, self.documents, self._recipe_fields)
        # Naming the default quantization and leaving it out are one request, with two refs.
        is_default = self._recipe == Recipe.choose(None, self._checkpoint.quantized)
        spellings = [self._recipe.quant, None] if is_default else [quant]
        self._names = [refs.Name(origin.name, origin.revision, each) for each in spellings]

    def expected_size(self, graph: Graph) -> int:
        if self._recipe.quant == KEEP:
            return sum(self._snapshot.files[file] for file in self._checkpoint.weight_files)
        return self._recipe.size(graph)

    def find(self, store: Store) -> Manifest | None:
        """The artifact, if the store has it already; the refs then lead to it."""
        try:
            found = Manifest.read(store, self.key)
        except NotFound:
            return None
        ref = refs.Ref(self._names[0], self.key, found.digest)
        if refs.read(store, ref.name) != ref:
            self._write_refs(store, found)
        return found

    def publish(self, store: Store, threads: int) -> Manifest:
        parent = machine.cache_folder() / "builds"
        with writing_to(parent), scratch_folder(parent) as folder:
            built = self._write(folder, threads)
            for file in built.files:
                store.write(manifest.object_key(self.key, file), folder / file)
        store.write(manifest.object_key(self.key, manifest.FILE_NAME), built.pack())
        self._write_refs(store, built)
        return built

    def export(self, out: Path, threads: int) -> Manifest:
        """Write the artifact as the folder `out`, which appears whole or not at all."""
        with writing_to(out, "choose another --out"):
            out = out.resolve()
            if out.exists() and any(out.iterdir()):
                raise QuickthawError(f"{out} is not empty; remove it, or choose another --out")
            with scratch_folder(out.parent) as scratch:
                folder = scratch / "artifact"
                folder.mkdir()
                built = self._write(folder, threads)
                (folder / manifest.FILE_NAME).write_bytes(built.pack())
                folder.replace(out)
        return built

    def _identity(self) -> str:
        notes = machine.cache_folder() / "sources"
        return self._snapshot.identity(self._checkpoint.weight_files, notes)

    def _write(self, folder: Path, threads: int) -> Manifest:
        # Refuse a model that could never answer before fetching its weights.
        weights.describe(self.documents)
        Prompter(self.documents)
        graph, tensors = weights.account(self.documents, self._checkpoint.tensors())
        plan = self._recipe.plan(graph, {name: each.encoding for name, each in tensors.items()})
        places = self._format.write(
            folder, self._recipe.quant, self.documents, quantize(tensors, plan, threads)
        )
        if self._identity() != self._source:
            raise QuickthawError(f"{self._snapshot.name} changed during the build; try again")
        entries = {
            name: Entry(each.shape, plan[name], {k: Part(*v) for k, v in places[name].items()})
            for name, each in tensors.items()
        }
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        return Manifest(
            key=self.key,
            source=self._source,
            recipe=self._recipe_fields,
            chunk_bytes=manifest.CHUNK_BYTES,
            files={path.relative_to(folder).as_posix(): _hashed(path) for path in paths},
            documents=list(self.documents),
            tensors=entries,
        )

    def _write_refs(self, store: Store, built: Manifest) -> None:
        for name in reversed(self._names):  # `find` looks at the first, so that goes last
            refs.write(store, refs.Ref(name, built.key, built.digest))


def _hashed(path: Path) -> File:
    with path.open("rb") as file:
        chunks = iter(lambda: file.read(manifest.CHUNK_BYTES), b"")
        return File(path.stat().st_size, [blake3(chunk).digest() for chunk in chunks])
