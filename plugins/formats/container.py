"""The safetensors container, which holds both dense checkpoints and UQFF shards.

The library validates a file. Its bytes are then read directly, which releases the GIL, keeps no
mapped pages in memory, and needs no numpy type for bfloat16.
"""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from quickthaw import Parts, QuickthawError, Tensor

from .documents import LFS_POINTER, lfs_pointer

_DENSE = {"BF16": "bf16", "F16": "f16", "F32": "f32"}


class Entry(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int  # in the file
    size: int

    def rows(self, count: int, start: int, stop: int) -> NDArray[np.uint8]:
        """The bytes from row `start` to row `stop`, taking the entry to be `count` rows."""
        rows = np.empty((stop - start, self.size // count), np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.start + start * rows.shape[1])
            if file.readinto(rows.data) != rows.nbytes:
                raise QuickthawError(f"{self.path} was truncated while being read; try again")
        return rows

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        """For the plain types: U32 is u4, F16 is f2."""
        return np.dtype(f"{self.dtype[0].lower()}{int(self.dtype[1:]) // 8}")

    def values(self) -> NDArray[Any]:
        return self.rows(1, 0, 1).view(self.numpy_dtype).reshape(self.shape)


def file_entries(path: Path) -> dict[str, Entry]:
    try:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER.encode():
                raise lfs_pointer(path)
            with safe_open(path, "numpy"):
                file.seek(0)
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(length))
    except SafetensorError as error:
        raise QuickthawError(
            f"{path} is truncated or corrupt ({error}); download it again"
        ) from error
    except OSError as error:
        raise QuickthawError(f"cannot read {path} ({error}); check its permissions") from error
    header.pop("__metadata__", None)
    return {
        name: Entry(path, field["dtype"], tuple(field["shape"]), 8 + length + start, stop - start)
        for name, field in header.items()
        for start, stop in [field["data_offsets"]]
    }


def read_entries(paths: Iterable[Path], may_repeat: tuple[str, ...] = ()) -> dict[str, Entry]:
    """The entries of several files, pooled. Only names with a prefix in `may_repeat` may."""
    entries: dict[str, Entry] = {}
    for path in paths:
        for name, entry in file_entries(path).items():
            if name in entries and not name.startswith(may_repeat):
                raise QuickthawError(
                    f"the tensor {name} is in both {entries[name].path.name} and {path.name}; "
                    "remove the file that does not belong"
                )
            entries[name] = entry
    return entries


def dense_tensor(entry: Entry) -> Tensor:
    def read(start: int, stop: int) -> Parts:
        return {"weight": entry.rows(math.prod(entry.shape[:-1]), start, stop)}

    # Any other type is an error only if the model turns out to need the tensor.
    return Tensor(entry.shape, _DENSE.get(entry.dtype, entry.dtype), read)
