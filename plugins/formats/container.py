"""The safetensors container, which holds both dense checkpoints and UQFF shards."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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
    name: str
    dtype: str
    shape: tuple[int, ...]

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """A range of the first axis, or everything."""
        import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)

        # Opened for each read: the pages of a mapping that stayed open would pile up in memory.
        with _opened(self.path) as file:
            if stop is None:
                return np.asarray(file.get_tensor(self.name))
            return np.asarray(file.get_slice(self.name)[start:stop])


def read_entries(paths: Iterable[Path], may_repeat: str | None = None) -> dict[str, Entry]:
    """The entries of several files, pooled. Names that start with `may_repeat` may."""
    entries: dict[str, Entry] = {}
    for path in paths:
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                if name in entries and not (may_repeat and name.startswith(may_repeat)):
                    raise QuickthawError(
                        f"the tensor {name} is in both {entries[name].path.name} and {path.name}; "
                        "remove the file that does not belong"
                    )
                view = file.get_slice(name)
                entries[name] = Entry(path, name, view.get_dtype(), tuple(view.get_shape()))
    return entries


def dense_tensor(entry: Entry) -> Tensor:
    def read(start: int, stop: int) -> Parts:
        values = entry.read(start, stop) if len(entry.shape) > 1 else entry.read()
        return {"weight": values.reshape(-1, math.prod(entry.shape[-1:])).view(np.uint8)}

    # Any other type is an error only if the model turns out to need the tensor.
    return Tensor(entry.shape, _DENSE.get(entry.dtype, entry.dtype), read)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        with path.open("rb") as raw:
            if raw.read(len(LFS_POINTER)) == LFS_POINTER.encode():
                raise lfs_pointer(path) from error
        raise QuickthawError(
            f"{path} is truncated or corrupt ({error}); download it again"
        ) from error
    except OSError as error:
        raise QuickthawError(f"cannot read {path} ({error}); check its permissions") from error
