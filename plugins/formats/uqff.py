"""UQFF 1.2, the format of mistral.rs and of our artifacts. docs/artifacts.md has the layout."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from quickthaw import Checkpoint, Format, QuickthawError, Snapshot, Tensor

from .documents import read_documents

RESIDUAL = "residual.safetensors"

_SHARD = re.compile(r"(.*?)(?:-(\d+))?\.uqff")


class Uqff(Format):
    revision = 1  # also raised whenever `write` starts to give other bytes

    def open(self, snapshot: Snapshot) -> Checkpoint | None:
        shards = _shards(snapshot)
        if not shards:
            return None
        if RESIDUAL not in snapshot.files:
            raise QuickthawError(f"{RESIDUAL} is missing from {snapshot.name}; download it")

        def tensors() -> dict[str, Tensor]:
            from .uqff_reader import read_tensors

            return read_tensors([snapshot.fetch(name) for name in shards], snapshot.fetch(RESIDUAL))

        return Checkpoint(read_documents(snapshot), [*shards, RESIDUAL], tensors, quantized=True)

    def write(
        self,
        folder: Path,
        stem: str,
        documents: Mapping[str, str],
        tensors: Iterable[tuple[str, Tensor]],
    ) -> Mapping[str, Mapping[str, tuple[str, int, str, int]]]:
        from .uqff_writer import write_artifact

        return write_artifact(folder, stem, documents, tensors)


def is_shard(snapshot: Snapshot, name: str) -> bool:
    """By its name or, where that says nothing, by a mark in its header."""
    if name.endswith((".uqff", ".json", ".safetensors")):
        return name.endswith(".uqff")
    with snapshot.fetch(name).open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return b'"uqff.version.major"' in file.read(min(length, 1 << 24))


def _shards(snapshot: Snapshot) -> Sequence[str]:
    sets: dict[str, list[str]] = {}
    for name in sorted(snapshot.files):
        if match := _SHARD.fullmatch(name):
            sets.setdefault(match[1], []).append(name)
    if chosen := snapshot.chosen:
        if not is_shard(snapshot, chosen):
            return []
        return next((shards for shards in sets.values() if chosen in shards), [chosen])
    if len(sets) > 1:
        firsts = ", ".join(shards[0] for shards in sets.values())
        raise QuickthawError(
            f"{snapshot.name} holds several quantizations; give the local path of one of {firsts}"
        )
    return next(iter(sets.values()), [])


FORMAT = Uqff()
