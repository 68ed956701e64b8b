"""The manifest lists an artifact's files and tensors. Written last, it makes the artifact exist."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from blake3 import blake3

from .. import registry
from ..contracts.store import Store
from ..discovery import Registry, skipped
from ..errors import NotFound, QuickthawError
from . import records

VERSION = 1
FILE_NAME = "manifest.msgpack"
CHUNK_BYTES = 1 << 20
PLUGIN_KINDS: dict[str, Registry[Any]] = {
    "architecture": registry.architectures,
    "quantization": registry.quantizations,
}


class File(NamedTuple):
    size: int
    chunks: Sequence[bytes]  # BLAKE3 of each `chunk_bytes`


class Place(NamedTuple):
    """Says where in a file one array of a tensor's `Parts` is stored."""

    file: str
    offset: int
    dtype: str
    columns: int

    @property
    def row_bytes(self) -> int:
        # The size is parsed from a name such as "float16", since numpy has not loaded yet.
        return self.columns * int(re.sub(r"\D", "", self.dtype) or 8) // 8


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    encoding: str
    parts: Mapping[str, Place]


class Manifest(NamedTuple):
    key: str
    source: str
    recipe: Mapping[str, Any]
    chunk_bytes: int
    files: Mapping[str, File]
    documents: Sequence[str]  # the files that are text
    tensors: Mapping[str, StoredTensor]  # in the order of use
    plugins: Mapping[str, Mapping[str, str]]  # by kind and name, the packages that it needs
    digest: str  # BLAKE3 of the file. With the hashes above, it vouches for every byte

    @classmethod
    def parse(cls, content: bytes, where: str) -> "Manifest":
        record = records.unpack(VERSION, content, where)
        files = {name: records.known(File, file) for name, file in record["files"].items()}
        tensors = {
            name: StoredTensor(
                tuple(tensor["shape"]),
                tensor["encoding"],
                {part: records.known(Place, place) for part, place in tensor["parts"].items()},
            )
            for name, tensor in record["tensors"].items()
        }
        parsed = {"files": files, "tensors": tensors, "digest": blake3(content).hexdigest()}
        return records.known(Manifest, {"plugins": {}, **record, **parsed})

    @classmethod
    def read(cls, store: Store, key: str) -> "Manifest":
        path = object_key(key, FILE_NAME)

        def fetch() -> Manifest:
            found = cls.parse(store.read(path), f"{path} in {store.url}")
            if found.key != key:
                raise records.Damaged(f"{path} in {store.url} belongs to another artifact")
            return found

        try:
            return records.retry_if_damaged(fetch)
        except NotFound:
            raise NotFound(
                f"{store.url} has no artifact {key}; `quickthaw ls` lists those that it has"
            ) from None

    def check_plugins(self) -> None:
        """Refuses to run the artifact if it is no model, or a plugin that it needs is missing."""
        if lora := self.recipe.get("lora"):
            raise QuickthawError(
                f"the artifact {self.key} is a LoRA adapter, and no model; "
                f"give {lora['base']['model']} as the model, and this key as --lora"
            )
        if "mtp" in self.recipe:
            raise QuickthawError(f"the artifact {self.key} is an MTP head; give it as --draft")
        for kind, own in PLUGIN_KINDS.items():
            for name, package in self.plugins.get(kind, {}).items():
                if name not in own or own.third_party(name) != package:
                    is_file = package.endswith(".py")
                    remedy = "give it with --plugin" if is_file else "install it, or build again"
                    raise QuickthawError(
                        f"the artifact {self.key} needs the plugin {package}, for the {kind} "
                        f"{name!r}; {remedy}{skipped()}"
                    )

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


def is_key(name: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{32}", name))


def is_digest(name: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{64}", name))


def object_key(artifact: str, file: str) -> str:
    return f"artifacts/{artifact}/{file}"
